"""Saddles, plateaus, kinks and noise, in both precisions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from jax.experimental.ode import odeint
from jax.scipy.special import gammaln

import jaxopt_lectures as jl
from jaxopt_lectures.judge.bundle import Bundle
from tests.helpers import assert_close, assert_solved, assert_status

pytestmark = pytest.mark.usefixtures("precision")


def peak(p, t):
    return p[0] * jnp.exp(-(((t - p[1]) / p[2]) ** 2) / 2) + jnp.sum(p[3:])


def test_a_run_leaves_a_maximum_even_if_it_has_no_curvature():
    found = jl.minimize(lambda x: (x[0] ** 2 - 1) ** 2 + (x[1] ** 4 - 1) ** 2, np.zeros(2))
    assert found.success and np.allclose(abs(found.x), 1, 1e-3)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("background", [[], [0.5]])
def test_a_peak_guessed_beyond_the_data_is_no_fit(background):
    t, truth = np.linspace(4000, 5000, 50), np.array([2, 4500, 80, *background])
    guesses = np.stack([np.ones_like(truth), 1.02 * truth])
    fits = jl.curve_fit(peak, t, np.asarray(peak(truth, t)), jl.each(guesses))
    assert fits.success[1] and np.all(fits.value[fits.success] < 1e-6)


def test_a_parameter_that_the_model_does_not_use_does_no_harm():
    y = np.array([1.0, 2, 6])
    assert_solved(jl.least_squares(lambda p: p[0] - y, np.ones(2)), [3, 1], 1e-4)


def test_a_valley_that_is_bent_and_far_from_the_origin():
    def residuals(x):
        u = x - 1500
        return jnp.append(3 * (u[1:] - u[:-1] ** 3), 1 - u[0])

    starts = 1500 - np.random.default_rng(1).random((32, 3))
    runs = jl.solve(jl.LeastSquares(residuals), jl.each(starts), jl.Newton())
    assert runs.success.mean() > 0.9 and abs(runs.x - 1501)[runs.success].max() < 0.02


def test_least_absolute_deviations_match_a_linear_program():
    rng = np.random.default_rng(0)
    A, y = rng.normal(size=(16, 20, 3)), rng.standard_t(2, (16, 20))
    runs = jl.minimize(lambda w, A, y: abs(A @ w - y).sum(), np.zeros(3), args=jl.each((A, y)))
    duals = [
        scipy.optimize.linprog(b, A_eq=a.T, b_eq=np.zeros(3), bounds=(-1, 1))
        for a, b in zip(A, y, strict=True)
    ]
    assert_status(runs, jl.Status.CONVERGED)
    assert_close(
        runs.value, -np.array([dual.fun for dual in duals]), 4000 * np.finfo(runs.x.dtype).eps
    )


def test_fits_of_an_interpolated_template_succeed_on_its_knots():
    knots, t = np.linspace(-6, 6, 13), np.linspace(-4, 4, 9)

    def shifted(shift, t):
        return jnp.interp(t - shift, knots, np.exp(-(knots**2) / 2))

    curves = np.exp(-(t**2) / 2) + np.random.default_rng(0).normal(size=(64, 9)) / 5
    fits = jl.curve_fit(shifted, t, jl.each(curves), 0.3)
    assert fits.success.all() and np.sum(abs(fits.x) < 1e-4) > 4


def test_the_bundle_finds_the_nearest_point_of_a_hull():
    corners = np.random.default_rng(0).normal(size=(4, 3)) + 0.5
    bundle, including = Bundle.of(jnp.asarray(corners[0])), jax.jit(Bundle.including)
    for _ in range(8):
        bundle = including(bundle, corners[np.argmin(corners @ bundle.slope)], 0.0)
    weights = scipy.optimize.nnls(np.vstack([corners.T, np.ones(4)]), [0, 0, 0, 1])[0]
    assert_close(bundle.slope, weights @ corners / weights.sum(), 1e-4)


def test_a_likelihood_that_rounding_swamps_toward_its_best():
    """The counts are Poisson's, so half of the negative binomials have no finite best size."""

    def cost(p, y):
        size, log_odds = jnp.exp(p[1]), p[0] - p[1]
        ways = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
        return jnp.sum((y + size) * (jnp.logaddexp(p[0], p[1]) - p[1]) - y * log_odds - ways)

    counts = np.random.default_rng(1).poisson(5, (256, 20))
    runs = jl.minimize(cost, np.ones(2), args=(jl.each(1.0 * counts),))
    mean, sizes = counts.mean(1, keepdims=True), np.geomspace(1, 1e6, 200)[:, None, None]
    best = -scipy.stats.nbinom.logpmf(counts, sizes, sizes / (sizes + mean)).sum(2).max(0)
    assert runs.success.mean() > 0.97 and runs.num_steps.max() < 400
    assert np.quantile(abs(runs.value - best), 0.95) < 0.2


@pytest.mark.slow
def test_fits_through_an_adaptive_integrator_end_at_its_tolerance():
    def logistic(p, t):
        return odeint(lambda y, _, p: p[0] * y * (1 - y / p[1]), 0.1, t, p, rtol=1e-4, atol=1e-4)

    t = np.linspace(0, 8, 15)
    curves = 2 / (1 + 19 * np.exp(-t)) + np.random.default_rng(0).normal(size=(16, 15)) / 50
    fits = jl.curve_fit(logistic, t, jl.each(curves), np.array([0.9, 1.8]), max_steps=40)
    assert_solved(fits, np.tile([1, 2], (16, 1)), 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [jl.SQP(), jl.AugmentedLagrangian()], ids=repr)
@pytest.mark.sampled(2)
def test_a_run_leaves_a_bound_where_the_slope_is_infinite(solver):
    """One of the limits is infinite too."""
    problem = jl.Objective(
        lambda x: -jnp.sum(jnp.sqrt(x)),
        ineq=lambda x: x[0] + 2 * x[1] - jnp.array([6, jnp.inf]),
        bounds=jl.Bounds(0),
    )
    starts = np.stack(np.meshgrid(*[[-1, 0, 0.1, 3, 9]] * 2), -1).reshape(-1, 2)
    assert_solved(jl.solve(problem, jl.each(starts), solver), np.tile([4, 1], (25, 1)), 2e-3)


def test_an_answer_far_smaller_than_its_start_under_a_constraint():
    goal = np.array([5e-9, 2e-9])
    found = jl.minimize(
        lambda x: jnp.sum((x - goal) ** 2), np.ones(2), ineq=lambda x: x.sum() - 3e-9
    )
    assert found.success and np.allclose(1e9 * found.x, [3, 0], atol=0.01)


def test_functions_that_only_tend_to_a_solution():
    maps = (lambda x: jnp.hypot(x, 1), lambda x: x + jnp.exp(-x), lambda x: 2 - 1 / x + (x - 1) / 9)
    problem = jl.FixedPoint(lambda x, k: jax.lax.switch(k, maps, x), (jl.each(np.arange(3)),))
    for solver in (jl.Anderson(max_steps=500), jl.Dogleg()):
        assert jl.solve(problem, 1.5, solver).success.tolist() == [False, False, True]


def test_anderson_goes_where_plain_iteration_does():
    """Toward the steady state of a model of growth, and not to the one at zero."""
    found = jl.fixed_point(
        lambda k: k + (jnp.sqrt(k) - k / 2) / 5, jl.each(np.geomspace(1e-6, 99, 9))
    )
    assert_solved(found, np.full(9, 4), 1e-4)


def test_a_steep_logistic_written_the_textbook_way():
    def step(p, t):
        return p[0] / (1 + jnp.exp(p[1] * (p[2] - t)))

    t, truth = np.arange(400.0), np.array([3, 0.6, 250])
    fit = jl.curve_fit(step, t, step(truth, t), np.array([2, 0.1, 230]))
    assert_solved(fit, truth, 1e-3)
    assert np.all(fit.standard_errors < 1e-3)


def test_many_variables_of_which_some_nearly_touch_their_bounds():
    rng = np.random.default_rng(0)
    rows, best = rng.normal(size=(300, 150)), 10 ** rng.uniform(-5, 0, 150)
    misses = np.linalg.svd(rows)[0][:, 150:] @ rng.normal(0, 3, 150)
    y = rows @ best + misses
    found = jl.minimize(lambda x: jnp.sum((rows @ x - y) ** 2), np.ones(150), bounds=jl.Bounds(0))
    assert_solved(found, best, 1e-3)
    assert found.num_evals < 500
