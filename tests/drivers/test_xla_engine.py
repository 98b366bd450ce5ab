"""With `engine="xla"` no kernel runs, not even inside a step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lectures as jl
from jaxopt_lectures import em
from jaxopt_lectures.compiler.calls import launching
from jaxopt_lectures.drivers import engines

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about the CPU's kernels"),
]

POINTS, KEY = np.random.default_rng(0).normal(size=(20_000, 2)), jax.random.key(0)


def nested(x):
    return (jl.minimize(lambda y: jnp.cosh(y - x), 0.0).x - 2) ** 2


CALLS = {
    "k-means": lambda **how: jl.solve(em.KMeans(POINTS, 3), key=KEY, max_steps=2, **how),
    "mixture": lambda **how: jl.solve(em.GaussianMixture(POINTS, 3), key=KEY, max_steps=2, **how),
    "Markov": lambda **how: jl.solve(em.HiddenMarkov(POINTS, 2), key=KEY, max_steps=2, **how),
    "formula": lambda **how: jl.symbolic_regression(
        POINTS[:20, 0], POINTS[:20, 1], key=KEY, population=32, generations=1, **how
    ),
    "inner solve": lambda **how: jl.minimize(nested, 0.0, jl.CMAES(max_steps=2), key=KEY, **how),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.sampled(4)
def test_no_kernel_is_sought(name, monkeypatch):
    class Sought(BaseException):
        pass

    def find_kernel(*_):
        raise Sought

    for module in (launching, engines):
        monkeypatch.setattr(module, "find_kernel", find_kernel)
    with pytest.raises(Sought):
        CALLS[name]()
    CALLS[name](engine="xla")
