"""Uncertainty on a bound and away from the mode, and its derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lectures as jl
from tests.helpers import assert_close


def bell(x, centre):
    return jnp.sum((x - centre) ** 2) / 2


@pytest.mark.sampled(2)
def test_the_derivatives_of_a_fits_statistics_beside_a_fit_that_fails(precision):
    steps, noise = np.arange(1.0, 5), np.array([2.0, -1, 0, 0])  # The two are orthogonal.

    def outputs(spread):
        y = jl.each(jnp.stack([spread * (steps + noise), np.nan * steps]))
        fits = jl.curve_fit(lambda p, t: p * t, spread * steps, y, 0.5, absolute_sigma=True)
        return jnp.array([fits.chi_square[0], fits.covariance[0, 0, 0], *fits.standard_errors])

    assert_close(jax.jacrev(outputs)(1.0), np.array([10, -2 / 30, -(30**-0.5), np.nan]), 1e-4)


POSITIVE = jl.transforms.Positive()
FLOORS = {
    "bound": {"bounds": jl.Bounds({"floor": 0})},
    "transform": {"transform": {"height": None, "floor": POSITIVE}},
    "inequality": {"ineq": lambda p: -p["floor"], "bounds": jl.Bounds({"floor": -1})},
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("floor", ["bound", "transform"])
def test_a_background_of_no_counts(precision, floor):
    is_lit = np.arange(30) < 5
    counts, options = 40.0 * is_lit, {"noise": "poisson", **FLOORS[floor]}

    def model(p, is_lit):
        return p["height"] * is_lit + p["floor"]

    fit = jl.curve_fit(model, is_lit, counts, {"height": 30.0, "floor": 1.0}, **options)
    assert np.isnan(fit.standard_errors["floor"]) and "on a bound" in fit.report()
    assert_close(fit.propagate(lambda p: 2 * p["height"])[1], 2 * 8**0.5, 1e-3)
    assert np.isnan(fit.propagate(lambda p: p["height"] + p["floor"])[1])
    lower, upper = jl.profile_intervals(jl.CurveFit(model, is_lit, counts, **options), fit)
    # The 25 dark bins cost the floor each, and the limit is where that adds up to ½.
    assert_close((lower["floor"], 50 * upper["floor"]), (0, 1), 5e-3)


@pytest.mark.parametrize("floor", FLOORS)
def test_only_a_floor_that_binds_has_no_standard_error(floor):
    t = np.array([0.0, 0, 1, 1])
    y, start = jl.each(np.array([[-1.0], [1.0]]) + 3 * t), {"height": 1.0, "floor": 0.5}
    fits = jl.curve_fit(
        lambda p, t: p["height"] * t + p["floor"], t, y, start, absolute_sigma=True, **FLOORS[floor]
    )
    assert_close(fits.standard_errors, {"floor": np.array([np.nan, 0.5**0.5]), "height": 1.0})


def test_no_profile_interval_around_a_point_that_is_no_minimiser():
    lower, upper = jl.profile_intervals(jl.Objective(bell, 3.0), np.zeros(2))
    assert np.isnan(lower).all() and np.isnan(upper).all()


def test_laplace_needs_the_mode(precision):
    problem = jl.Objective(bell, 3.0)
    with pytest.raises(ValueError, match="no minimiser: the mode"):
        jl.laplace(problem, 0.0)
    found = jl.laplace(problem, jl.each([2.95, 2.0]))
    assert_close(found.mean, np.array([3, np.nan]), 1e-6)
    assert_close(found.log_evidence, np.array([np.log(2 * np.pi) / 2, np.nan]), 1e-6)


def test_laplace_keeps_clear_of_bounds_and_edges(precision):
    for centre in (-1.0, 0.0, 1.0):
        with pytest.raises(ValueError, match="on a bound"):
            jl.laplace(jl.Objective(bell, centre, bounds=jl.Bounds(0)), max(centre, 0.0))
    with pytest.raises(ValueError, match="edge of a transform"):
        jl.laplace(jl.Objective(bell, 0.0, transform=POSITIVE), 1e-5)
    clear = jl.laplace(jl.Objective(bell, 4.0, bounds=jl.Bounds(0)), 4.0)
    assert_close(clear.covariance, 1.0, 1e-6)


def test_the_derivative_of_the_evidence_beside_a_posterior_that_is_refused():
    def evidence(scale):
        problem = jl.Objective(lambda x, sign: sign * bell(x / scale, 0), jl.each([1.0, -1.0]))
        return jl.laplace(problem, np.zeros(2)).log_evidence

    assert_close(jax.jacrev(evidence)(2.0), np.array([0.5, np.nan]))


@pytest.mark.parametrize("function", [jl.profile_intervals, jl.curvature])
def test_what_has_no_derivative_says_so(function):
    with pytest.raises(ValueError, match="cannot be differentiated"):
        jax.jacfwd(lambda centre: function(jl.Objective(bell, centre), 1.0))(1.0)


def test_a_variance_that_underflows_is_no_error_of_zero():
    t, y = np.float32([1, 2, 3]), np.float32([1, 3, 2])
    fit = jl.curve_fit(lambda p, t: np.float32(1e25) * p * t, t, y, np.float32(1e-25))
    assert fit.success and np.isnan(fit.standard_errors)
