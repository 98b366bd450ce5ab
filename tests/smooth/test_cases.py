"""Small inputs that optimisers are known to get wrong, for every smooth solver."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lectures as jl
from jaxopt_lectures import Status
from tests.helpers import (
    SMOOTH_METHODS,
    assert_close,
    assert_solved,
    assert_status,
    bowl,
    rosenbrock,
)

every_method = pytest.mark.parametrize("method", SMOOTH_METHODS)


@pytest.mark.parametrize("method", [jl.BFGS, jl.LBFGS])  # The contract suite covers the rest.
def test_huge_and_tiny_scales(method):
    result = jl.minimize(bowl, np.zeros(2), method(), args=(1e12,))
    assert_solved(result, [1, -2])
    assert result.value == pytest.approx(bowl(np.asarray(result.x), 1e12), abs=1e-12)

    result = jl.minimize(bowl, np.zeros(2, np.float32), method(), args=(1e-8,))
    assert_solved(result, [1, -2], tol=1e-3)


@every_method
@pytest.mark.sampled(3)
def test_trial_outside_the_domain(method):
    for start in (3.0, 300.0, 1e-9):
        result = jl.minimize(lambda x: 100 * (x - jnp.log(x)), start, method())
        assert_solved(result, 1.0)
        assert_close(result.value, 100.0, 1e-14)


def double_well(v):
    return v[0] ** 4 / 4 - v[0] ** 2 / 2 + v[1] ** 2


@pytest.mark.parametrize("method", [jl.Newton, jl.NewtonCG])
@pytest.mark.parametrize("tol", [None, 1e-8])
def test_second_order_methods_leave_a_saddle(method, tol):
    for start in ([0.0, 1.0], [0.0, 0.0]):
        result = jl.minimize(double_well, np.array(start), method(tol=tol))
        assert_status(result, Status.CONVERGED)
        assert_close((np.abs(result.x), result.value), (np.array([1, 0]), -0.25))


@pytest.mark.parametrize("method", [jl.BFGS, jl.LBFGS])
@pytest.mark.sampled(2)
def test_a_symmetric_start_does_not_end_at_a_saddle(method):
    def fun(v):  # Has a saddle where v₀ = v₁.
        return double_well(jnp.array([v[0] - v[1], 0])) + jnp.cosh(v[0] + v[1] - 1 / 3) + v[2] ** 4

    result = jl.minimize(lambda v: fun(v) + (v[2] - 0.7) ** 2, np.ones(3), method())
    assert_status(result, Status.CONVERGED)
    assert_close(abs(result.x[0] - result.x[1]), 1.0, 1e-6)


def test_float32_start_with_float64_data():
    c = np.array([1.0, -2.0])
    result = jl.minimize(lambda v, c: jnp.sum((v - c) ** 2), np.zeros(2, np.float32), args=(c,))
    assert_solved(result, c, tol=1e-6)
    assert result.x.dtype == np.float32


@pytest.mark.parametrize("start", [np.array([2, 3]), (2, 3), [2, True]])
@pytest.mark.sampled(3)
def test_integer_start(start):
    result = jl.minimize(lambda v: (v[0] - 0.5) ** 2 + (v[1] + 1.25) ** 2, start)
    assert_status(result, Status.CONVERGED)
    assert_close(np.array(result.x), np.array([0.5, -1.25]))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.sampled(2)
def test_half_precision_start(dtype):
    result = jl.minimize(bowl, jnp.zeros(2, dtype))
    assert result.x.dtype == dtype
    assert_status(result, Status.CONVERGED)
    assert_close(np.asarray(result.x, float), np.array([1, -2]), 4 * float(jnp.finfo(dtype).eps))


def test_pytrees_under_vmap():
    def fit(y):
        t = jnp.arange(4.0)
        return jl.minimize(lambda p: jnp.sum((p["a"] * t + p["b"] - y) ** 2), {"a": 0, "b": 0})

    result = jax.vmap(fit)(jnp.array([[1, 3, 5, 7], [3, 2, 1, 0], [0, 0.5, 1, 1.5]]))
    assert result.status.shape == (3,)
    assert_solved(result, {"a": np.array([2, -1, 0.5]), "b": np.array([1, 3, 0])})


@pytest.mark.parametrize(
    "rule",
    [
        jl.BoldDriver(1e-3),
        jl.WolfeSearch(),
        jl.BacktrackingSearch(),
        jl.DoublingSearch(),
        jl.BisectionSearch(tol=1e-3),
    ],
    ids=lambda rule: type(rule).__name__,
)
@pytest.mark.sampled(3)
def test_a_negative_loss_gives_the_same_decisions(rule):
    problem = jl.Objective(lambda x, shift: rosenbrock(x) + shift, jl.each([0.0, -1000.0]))
    solver = jl.GradientDescent(line_search=rule, max_steps=40)
    runs = jl.solve_batch(problem, np.array([-1.2, 1.0]), solver, history="x")
    assert runs.num_iterations[0] == runs.num_iterations[1] > 3
    assert_close(runs.history.x[0], runs.history.x[1], 1e-6)


@pytest.mark.parametrize("method", [jl.BFGS, jl.LBFGS, jl.Newton])
def test_variables_far_from_unit_scale(method):
    for units in ([1e-9, 1e-9], [1e7, 1e7], [1e4, 1e-6]):
        units = np.array(units)
        start = np.array([-1.2, 1.0]) * units
        result = jl.minimize(lambda x, u: rosenbrock(x / u), start, method(), args=(units,))
        assert_status(result, Status.CONVERGED)
        assert_close(result.x / units, np.ones(2), 1e-5)


def test_a_tolerance_below_rounding_is_not_claimed():
    def fun(x):
        return jnp.sum(jnp.cosh(x - jnp.arange(5) / 7) + x / 3 * jnp.roll(x, 1))

    result = jl.minimize(fun, np.ones(5), tol=1e-30)
    assert_status(result, Status.STALLED)
    assert result.optimality < 1e-14 and result.num_steps < 200


@pytest.mark.parametrize("method", [jl.BFGS, jl.LevenbergMarquardt])
def test_a_tolerance_below_the_noise_ends_stalled_soon_and_stays_near(method):
    def residuals(x):
        noise = jax.lax.stop_gradient(1e-6 * jnp.sin(1e12 * jnp.sum(x) + jnp.arange(4)))
        exact = jnp.concatenate([x - 1, 2 * x - 2.01])
        return jnp.where(jnp.max(abs(x - 1)) < 0.5, exact + noise, jnp.nan)

    starts = jl.each(np.random.default_rng(0).uniform(0.9, 1.1, (64, 2)))
    runs = jl.least_squares(residuals, starts, method(tol=1e-14))
    assert_status(runs, Status.STALLED)
    assert_close(runs.x, np.full((64, 2), 1.004), 1e-4)
    assert runs.num_steps.max() < 200


def test_a_wrong_gradient_is_no_success():
    @jax.custom_jvp
    def fun(x):
        return bowl(x)

    fun.defjvp(lambda x, dx: (fun(*x), -jax.grad(bowl)(*x) @ dx[0]))
    assert_status(jl.minimize(fun, np.zeros(2)), Status.STALLED)


def test_a_loop_that_needs_forward_mode():
    def square_root(a):
        return jax.lax.while_loop(
            lambda r: abs(r * r - a) > 1e-14, lambda r: (r + a / r) / 2, a + 1
        )

    assert_solved(jl.minimize(lambda a: (square_root(a) - 1.5) ** 2, 3.0), 2.25)


@pytest.mark.parametrize("method", [jl.BFGS, jl.LBFGS])
def test_a_flat_minimum_of_zero_ends(method):
    def fun(v):
        return (
            (v[0] ** 2 + v[1] ** 3 - v[2] ** 4) ** 2 + (v[0] * v[1] - v[2] * v[1]) ** 2 + v @ v**5
        )

    result = jl.minimize(fun, np.array([3.0, 2.0, 1.0]), method())
    assert_solved(result, [0, 0, 0], 1e-4)
    assert result.num_steps < 2500


def test_an_overflow_in_the_method_is_not_blamed_on_the_function():
    """Separable data have no best classifier, and the inverse curvature grows without end."""
    X = np.random.default_rng(0).normal(size=(60, 10))
    result = jl.minimize(
        lambda w: jnp.logaddexp(0, -np.sign(X[:, 0]) * (X @ w)).mean(), np.ones(10)
    )
    assert result.status != jl.Status.NOT_FINITE and result.value < 1e-300
