"""`root`: systems by `Dogleg`, and brackets by `Chandrupatla`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jaxopt_lectures as jl
from jaxopt_lectures import Status
from tests.helpers import assert_close, assert_solved, assert_status

BOTH = pytest.mark.parametrize("dtype", [np.float64, np.float32])


def cubic(x):
    """|f| has a local minimum of 0.91, and Newton's method has a cycle."""
    return x**3 - 2 * x + 2


def pick(x, which, functions):
    """Several functions as one, so that they share a compiled solve."""
    return jax.lax.switch(which, functions, x).astype(x.dtype)


def roots_of(functions, starts, dtype, **options):
    which = jl.each(np.arange(len(functions)))
    starts = None if starts is None else jl.each(np.array(starts, dtype))
    return jl.root(pick, starts, args=(which, tuple(functions)), **options)


@BOTH
def test_every_start_leaves_the_false_minimum_of_a_cubic(dtype):
    found = jl.root(cubic, jl.each(np.linspace(-5, 5, 101, dtype=dtype)))
    assert_solved(found, np.full(101, np.roots([1, 0, -2, 2]).real.min()), 8 * np.finfo(dtype).eps)


@BOTH
def test_what_is_no_root_is_no_success(dtype):
    far = 1e3 if dtype == np.float32 else 1e9
    functions = [
        lambda x: x**2 + 1,
        lambda x: x**2 + 1e-10,
        lambda x: 1e-20 * (x**2 + 1),
        lambda x: (x - far) ** 2 + 1,
        lambda x: jnp.exp(-x),
        lambda x: jnp.exp(-100 * x**2),
        lambda x: 1 / x,
        lambda x: x + jnp.where(x > 0, 0.01, -0.01),
        lambda x: jnp.sqrt(x) + 1,
        lambda x: jnp.cbrt(abs(x)) + 1e-3,
    ]
    found = roots_of(functions, [0.7] * len(functions), dtype)
    assert not found.success.any(), found.status
    assert_close(found.value[0], 0.5)


@BOTH
def test_awkward_roots(dtype):
    cases = [
        (lambda x: x**2 - 1, 0, 1),  # No slope at the start.
        (lambda x: x**2, 1, 0),
        (lambda x: x**2 - 2 * x + 1, 3, 1),  # Its terms cancel.
        (lambda x: jnp.exp(x) - 1 - 1e-3, 1, np.log1p(1e-3)),
        (jnp.arctan, 50, 0),
        (jnp.log, 20, 1),
        (lambda x: 1e-15 * (x**2 - 4), 1, 2),
        (lambda x: (1e9 * x) ** 2 - 4, 1, 2e-9),
        (jnp.cbrt, 1, 0),
    ]
    functions, starts, answers = zip(*cases, strict=True)
    found = roots_of(functions, starts, dtype)
    assert found.success.all(), found.status
    np.testing.assert_allclose(abs(found.x), answers, 4 * np.finfo(dtype).eps ** 0.5, 1e-11)


@BOTH
def test_the_units_of_equations_and_variables_do_not_matter(dtype):
    rng, decades = np.random.default_rng(0), 8 if dtype == np.float64 else 3
    matrices = (np.eye(3) + rng.normal(size=(200, 3, 3)) / 5).astype(dtype)
    rows, units = (10 ** rng.uniform(-decades, decades, (2, 200, 3))).astype(dtype)

    def fun(x, matrix, rows, units):
        u = matrix @ (x / units - 1.25)
        return rows * (u + jnp.sin(u) / 2)

    found = jl.root(fun, np.zeros(3, dtype), args=jl.each((matrices, rows, units)))
    assert found.success.all()
    assert_close(found.x / units, np.full((200, 3), 1.25), 1e3 * np.finfo(dtype).eps)


def test_bounds_pick_a_root_and_are_never_crossed():
    def fun(x, lower, upper):
        circle = jnp.stack([x @ x - 2, x[0] - x[1]])
        return jnp.where(jnp.all((lower <= x) & (x <= upper)), circle, 0)

    box = jl.each(np.array([-3.0, 0, 2])), jl.each(np.array([0.0, 3, 3]))
    found = jl.root(fun, np.array([0.5, -2]), args=box, bounds=jl.Bounds(*box))
    assert found.status.tolist() == [Status.CONVERGED, Status.CONVERGED, Status.STALLED]
    assert_close(found.x, np.array([[-1.0, -1], [1, 1], [2, 2]]))


def bratu(u, strength):
    """−Δu = λeᵘ on a square, by finite differences."""
    p = jnp.pad(u, 1)
    laplacian = p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * u
    return laplacian * (len(u) + 1) ** 2 + strength * jnp.exp(u)


def test_a_large_system_and_its_derivative_are_matrix_free():
    def peak(strength):
        found = jl.root(bratu, np.zeros((39, 39)), args=(strength,))
        assert found.state.here.jacobian is None
        return found.x.max(), found.status

    (height, status), slope = jax.value_and_grad(peak, has_aux=True)(6.0)
    assert status == Status.CONVERGED and abs(height - 0.797) < 1e-3  # Published for a fine grid.
    assert_close(slope, (peak(6.0001)[0] - peak(5.9999)[0]) / 2e-4, 1e-6)


@BOTH
def test_derivatives_of_a_badly_scaled_root(dtype):
    def solution(a):
        def fun(x):
            return jnp.stack([1e6 * (x[0] ** 3 - a), 1e-6 * (1e4 * x[1] - x[0] ** 2)])

        return 1e4 * jl.root(fun, np.ones(2, dtype)).x[1]  # a^⅔.

    assert_close(jax.grad(solution)(dtype(8)), 1 / 3, 1e3 * np.finfo(dtype).eps)
    assert_close(jax.hessian(solution)(dtype(8)), -1 / 72, 1e3 * np.finfo(dtype).eps)


def kepler(anomaly, mean, eccentricity):
    return anomaly - eccentricity * jnp.sin(anomaly) - mean


@BOTH
def test_keplers_equation_in_a_batch_with_its_derivative(dtype):
    mean, e = np.random.default_rng(0).uniform(0, [[np.pi], [0.999]], (2, 2000)).astype(dtype)

    def solve(mean):
        found = jl.root(kepler, bracket=(dtype(4), dtype(0)), args=(jl.each(mean), jl.each(e)))
        return found.x.sum(), found

    slopes, found = jax.grad(solve, has_aux=True)(mean)
    exact = scipy.optimize.newton(
        lambda x: x - e * np.sin(x) - mean, np.full(2000, 3.0), maxiter=99
    )
    assert_solved(found, exact, 100 * np.finfo(dtype).eps)
    assert found.x.dtype == dtype and found.num_evals.mean() < 11
    np.testing.assert_allclose(slopes, 1 / (1 - e * np.cos(exact)), 1e3 * np.finfo(dtype).eps)


@BOTH
def test_what_a_bracket_may_hold(dtype):
    cases = [
        (jnp.tan, 1, 2, Status.STALLED),
        (lambda x: 1 / x, -1, 2, Status.STALLED),
        (lambda x: jnp.where(x > 0.3, x + 1, x - 1), -1, 2, Status.STALLED),
        (lambda x: x**2 + 1, -1, 2, Status.INFEASIBLE),
        (jnp.sqrt, -1, 2, Status.NOT_FINITE),
        (lambda x: x - 1, 1, 2, 1.0),
        (jnp.log, 0, 5, 1.0),
        (lambda x: jnp.cbrt(x - 0.3), -1, 2, 0.3),
        (lambda x: jnp.tanh(1e3 * (x - 0.3)), -1, 2, 0.3),
        (lambda x: (x - 0.3) ** 3, -1, 2, 0.3),
        (lambda x: jnp.exp(x) - 1 - 1e-3, -1, 2, np.log1p(1e-3)),
        (lambda x: 1e-30 * (x - 1e-9), 0, 1e6, 1e-9),
        (jnp.sin, -1, 2, 0.0),
    ][: None if dtype == np.float64 else -2]
    functions, a, b, expected = zip(*cases, strict=True)
    found = roots_of(
        functions, None, dtype, bracket=jl.each((np.array(a, dtype), np.array(b, dtype)))
    )
    for x, status, wanted in zip(found.x, found.status, expected, strict=True):
        if isinstance(wanted, Status):
            assert status == wanted
        else:
            assert status == Status.CONVERGED and np.isclose(
                x, wanted, 1e3 * np.finfo(dtype).eps, 1e-99
            )


def test_a_bracket_takes_tol_a_start_and_another_solver():
    loose = jl.root(cubic, bracket=(-3, 3), tol=0.1)
    assert_status(loose, Status.CONVERGED)
    assert 1e-9 < loose.optimality <= 0.1
    exact = jl.root(cubic, bracket=(-3, 3), solver=jl.Dogleg())
    assert jl.root(cubic, exact, bracket=(-3, 3)).num_steps <= 3


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: jl.root(jnp.sum, np.ones(3)), "1 real numbers for 3 unknowns"),
        (lambda: jl.root(cubic), "start `x0`, or a `bracket`"),
        (lambda: jl.root(cubic, bracket=(np.zeros(3), 1)), "wrap a vector in `each`"),
        (lambda: jl.root(cubic, bracket=(0, np.inf)), "finite"),
        (lambda: jl.root(cubic, np.ones(2), bracket=(0, 1)), "one real number"),
        (lambda: jl.root(cubic, 1.0, jl.Chandrupatla()), "needs a `bracket`"),
        (lambda: jl.root(cubic, 1.0, jl.LevenbergMarquardt()), "`Dogleg` solves"),
        (lambda: jl.root(cubic, 1.0, jl.Anderson()), "takes `FixedPoint`"),
        (lambda: jl.minimize(cubic, 1.0, jl.Dogleg()), "not `Objective`"),
        (lambda: jl.fixed_point(jnp.sum, np.ones(2)), "shaped like x"),
    ],
)
def test_wrong_calls(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
