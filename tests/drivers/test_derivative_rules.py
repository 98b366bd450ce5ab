"""`Unrolled`, and the options of `Implicit`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lectures as jl
from tests.helpers import assert_close

pytestmark = pytest.mark.slow

UNROLLED = {"derivative": jl.Unrolled()}


def parabola(x, target):
    return (x - target) ** 2 / 2


def bent(x, a):
    return jnp.stack([x[0] - a, 3 * (x[1] - x[0] ** 2), jnp.log(x[1] + 2) / 4])


def squares(x, a):
    return jnp.sum(bent(x, a) ** 2) / 2


SGD = {
    "hyperparams": lambda rate: jl.Optax(optax.sgd, hyperparams={"learning_rate": rate}, epochs=3),
    "closure": lambda rate: jl.Optax(optax.sgd(rate), epochs=3),
    "FixedStep": lambda rate: jl.GradientDescent(line_search=jl.FixedStep(rate), max_steps=3),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", SGD)
def test_three_steps_of_descent(name):
    def end(start, target, rate):
        return jl.minimize(parabola, start, SGD[name](rate), args=(target,), **UNROLLED).x

    assert_close(jax.grad(end, (0, 1, 2))(0.0, 2.0, 0.1), (0.729, 0.271, 4.86))
    if name == "closure":  # Now nothing else is traced.
        assert_close(jax.grad(end, 2)(0.0, 2.0, 0.1), 4.86)
        assert_close(jax.hessian(end, 2)(0.0, 2.0, 0.1), -10.8)


START = np.array([-1.0, 2.0])
RUNS = {
    "BFGS": lambda x, a, **k: jl.minimize(squares, x, jl.BFGS(max_steps=6), args=a, **k),
    "LBFGS to its end": lambda x, a, **k: jl.minimize(squares, x, jl.LBFGS(), args=a, **k),
    "Adam": lambda x, a, **k: jl.minimize(
        squares, x, jl.Optax(optax.adam(0.1), epochs=30), args=a, **k
    ),
    "LM": lambda x, a, **k: jl.least_squares(bent, x, args=a, max_steps=3, **k),
    "Newton": lambda x, a, **k: jl.minimize(squares, x, jl.Newton(max_steps=3), args=a, **k),
    "Anderson": lambda x, a, **k: jl.fixed_point(
        lambda x: jnp.cos(a * x[::-1]), x, max_steps=4, **k
    ),
    "Dogleg": lambda x, a, **k: jl.root(lambda x: bent(x, a)[:2], x, max_steps=2, **k),
    "SQP": lambda x, a, **k: jl.minimize(
        squares, x, args=a, ineq=lambda x, a: x @ x - a, max_steps=2, **k
    ),
    "external": lambda x, a, **k: jl.minimize(
        jl.external(lambda x, a: np.sum((x - a) ** 2 * [1, 3])), x, args=a, max_steps=2, **k
    ),
    "FISTA": lambda x, a, **k: jl.minimize(
        squares, x, args=a, penalty=jl.penalties.GroupLasso(a / 5), max_steps=9, **k
    ),
}


SLOW = (
    "BFGS",
    "LBFGS to its end",
    "LM",
    "Newton",
    "SQP",
    "external",
)  # Forward mode through their loops.


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name in SLOW)) for name in RUNS]
)
def test_steps_match_finite_differences(name):
    def end(p, **keywords):
        return RUNS[name](p[:2], p[2], **keywords).x @ np.array([1, 2.0])

    point = np.append(START, 0.8)
    value, slopes = jax.value_and_grad(end)(point, **UNROLLED)
    assert_close(value, end(point))
    assert_close(
        slopes, np.array([(end(point + h) - end(point - h)) / 2e-5 for h in 1e-5 * np.eye(3)]), 1e-5
    )


def test_a_float32_batch_with_runs_of_different_lengths_and_a_failure():
    def ends(rates):
        solver = jl.Anderson(0, tol=0.1)
        found = jl.fixed_point(
            lambda x, r: r * x, np.float32(1), solver, args=jl.each(rates), **UNROLLED
        )
        return found.x.sum(), found.num_steps

    rates = np.float32([0.5, 0.8, np.nan])
    slopes, steps = jax.grad(ends, has_aux=True)(rates)
    assert steps.tolist() == [3, 4, 0]
    assert_close(slopes, np.float32([3 * 0.5**2, 4 * 0.8**3, np.nan]), 1e-6)


def test_memory_grows_more_slowly_than_the_steps():
    def bytes_for(steps):
        def end(x):
            solver = jl.Anderson(0, max_steps=steps)
            return jl.fixed_point(lambda x: jnp.sin(x) + x / 9, x, solver, **UNROLLED).x.sum()

        return (
            jax.jit(jax.grad(end))
            .lower(np.ones(5000))
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert bytes_for(10_000) < 15 * bytes_for(100)


def quadratic(x, curvatures, b):
    return x @ (curvatures * x) / 2 - b @ x


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_damping_and_a_cap_on_the_linear_solve(dtype):
    curvatures, ones = np.arange(1, 5, dtype=dtype), np.ones(4, dtype)

    def slopes(**options):
        rule = jl.Implicit(**options)
        return jax.grad(
            lambda b: jl.minimize(quadratic, ones, args=(curvatures, b), derivative=rule).x.sum()
        )(ones)

    assert_close(slopes(damping=2), 1 / (curvatures + 2), 1e-5)
    assert_close(slopes(max_steps=1), ones * curvatures.sum() / (curvatures @ curvatures), 1e-5)
    assert_close(slopes(max_steps=9), 1 / curvatures, 1e-5)


def test_a_capped_solve_is_finite_where_the_hessian_is_indefinite_and_singular():
    curvatures, solver = np.arange(-300.0, 300), jl.Optax(optax.sgd(1e-3), epochs=2)

    def end(b):
        rule = jl.Implicit(max_steps=10)
        return jl.minimize(quadratic, 0 * b, solver, args=(curvatures, b), derivative=rule).x.sum()

    slopes = jax.grad(end)(np.ones(600))
    assert np.linalg.norm(curvatures * slopes - 1) < 0.5 * 600**0.5


def test_damping_of_a_fixed_point():
    def end(b):
        return jl.fixed_point(lambda x: x / 2 + b, 0.0, derivative=jl.Implicit(3, damping=1.5)).x

    assert_close(jax.grad(end)(1.0), 0.5)


def test_wrong_rules():
    with pytest.raises(TypeError, match="`Implicit\\(\\)` or `Unrolled"):
        jl.minimize(jnp.square, 1.0, derivative="unrolled")
    with pytest.raises(ValueError, match="damping"):
        jl.Implicit(damping=-1)
