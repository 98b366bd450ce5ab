"""Models as people write them, whose fits must not depend on the engine."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxopt_lectures as jl


def orbit(p, t):
    def anomaly(mean):
        def gap(angle):
            return angle - p[1] * jnp.sin(angle) - mean

        def newton(angle):
            return angle - gap(angle) / (1 - p[1] * jnp.cos(angle))

        return lax.while_loop(lambda angle: abs(gap(angle)) > 2e-6, newton, mean)

    return p[0] * jnp.cos(jax.vmap(anomaly)(t))


MODELS = {
    "a loop for each point": orbit,
    "a mask on NaN": lambda p, t: p[0] * ((t > 1) * jnp.sqrt(t - 1)) + p[1],
    "a mask that moves": lambda p, t: p[0] * ((t > p[1]) * (t - p[1]) ** 1.5),
    "the phase of a negative number": lambda p, t: p[0] * jnp.angle((t - 5) * (1 + 0j)) + p[1],
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("engine", ["kernel", "xla"])
@pytest.mark.parametrize("name", MODELS)
def test_a_fit_finds_the_truth(name, engine):
    t, truth = jnp.linspace(0, 6, 40), np.array([[2, 0.6], [1.8, 0.5], [2.5, 0.55]])
    curves = np.stack([MODELS[name](p, t) for p in jnp.asarray(truth)])
    fits = jl.curve_fit(MODELS[name], t, jl.each(curves), np.array([1.5, 0.48]), engine=engine)
    np.testing.assert_allclose(fits.x, truth, 1e-4)


def gaussian_process(p, t, y):
    covariance = jnp.exp(p[0] - (t[:, None] - t) ** 2 * jnp.exp(p[1]))
    lower = jnp.linalg.cholesky(covariance + jnp.exp(p[2]) * jnp.eye(len(t)))
    white = jax.scipy.linalg.solve_triangular(lower, y, lower=True)
    return white @ white / 2 + jnp.log(jnp.diag(lower)).sum()


def fit_one(t, y):
    return jl.minimize(gaussian_process, jnp.zeros(3), args=(t, y), engine="xla").x


def fit_batch(t, y):
    problem = jl.Objective(gaussian_process, args=(jl.each(t), jl.each(y)))
    return jl.solve_batch(problem, jnp.zeros(3), engine="xla").x


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about LAPACK")
@pytest.mark.parametrize(
    "fit",
    [fit_batch, jax.vmap(fit_one), jax.grad(lambda t, y: jax.vmap(fit_one)(t, y).sum())],
    ids=["batch", "vmap", "gradient"],
)
@pytest.mark.sampled(3)
def test_xla_never_gets_a_batch_of_factorisations(fit):
    """Two such calls at once deadlock on two cores."""
    text = jax.jit(fit).lower(*np.ones((2, 7, 65))).as_text()
    calls = [line for line in text.splitlines() if "custom_call @lapack" in line]
    assert calls and not [line for line in calls if re.search(r"<([2-9]|\d\d+)x\d+x\d+x", line)]
