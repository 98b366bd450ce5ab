"""Profile intervals and the bootstrap."""

import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import pytest
from scipy import optimize, stats

import jaxopt_lectures as jl
from tests.fitting.test_laboratory import GUESS, TRUTH, T, decay, flat, noisy
from tests.helpers import assert_close


def test_a_fit_with_unknown_noise_has_the_limits_of_lmfits_f_test():
    y = noisy()
    fitter = lmfit.Minimizer(
        lambda p: decay(p.valuesdict(), T, np) - y, lmfit.create_params(**GUESS)
    )
    peer = lmfit.conf_interval(fitter, fitter.minimize(), sigmas=[0.95])
    ends = jl.profile_intervals(jl.CurveFit(decay, T, y), jl.curve_fit(decay, T, y, GUESS).x, 0.95)
    assert_close(
        ends, tuple({name: peer[name][side][1] for name in TRUTH} for side in (0, 2)), 1e-4
    )


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_limits_that_are_infinite_on_a_bound_or_at_the_edge_of_the_domain(dtype):
    def cost(x):
        return (
            (1 - jnp.exp(-x[0])) ** 2 / 4
            + (x[1] - x[0]) ** 2
            + 0 * x[2]
            + x[3] ** 2
            + 0 * jnp.log(x[3] + 0.5)
        )

    with jax.enable_x64(dtype == np.float64):
        problem = jl.Objective(cost, bounds=jl.Bounds([None, None, -3, None], None))
        lower, upper = jl.profile_intervals(problem, np.zeros(4, dtype), 2 * stats.norm.cdf(1) - 1)
    first = -np.log(1 + 2**0.5)
    assert_close((lower[::2], lower[3]), (np.array([first, -3]), -0.5), 5e-3)
    assert_close(upper, np.array([np.inf, np.inf, np.inf, 0.5**0.5]), 5e-3)


def test_a_mean_of_examples_with_a_transform_under_jit():
    waits, level = np.array([0.5, 1.0, 2.5, 4.0]), 2 * stats.norm.cdf(2) - 1
    problem = jl.FiniteSum(
        lambda r, w: r * w - jnp.log(r), waits, transform=jl.transforms.Positive()
    )
    expected = [
        optimize.brentq(lambda r: 8 * r - 4 * np.log(2 * r) - 6, *ends)
        for ends in ((0.01, 0.5), (0.5, 9))
    ]
    assert_close(
        jax.jit(lambda x: jl.profile_intervals(problem, x, level))(0.5), tuple(expected), 1e-6
    )


def test_intervals_cover_at_their_level():
    y = jl.each(noisy(4000)[:, ::3])  # Eight points, for which the errors alone cover too little.
    fits = jl.curve_fit(decay, T[::3], y, GUESS)
    lower, upper = map(flat, jl.profile_intervals(jl.CurveFit(decay, T[::3], y), fits.x, 0.9))
    assert_close(np.mean((lower < flat(TRUTH)) & (flat(TRUTH) < upper), axis=0), 0.9, 0.008)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("noise", ["gaussian", "poisson"])
def test_the_bootstrap_scatters_as_the_errors_say(noise):
    y = noisy(2) if noise == "gaussian" else 1.0 * np.random.default_rng(0).poisson(50 * noisy(2))
    y[0, 4], options = np.nan, {"noise": noise, "nan_policy": "omit", "fixed": "offset"}
    y = jl.each(y if noise == "poisson" else 50 * y)
    fits = jl.curve_fit(decay, T, y, {"height": 100, "offset": 25, "rate": 1}, **options)
    runs = jl.bootstrap(jl.CurveFit(decay, T, y, **options), fits, jax.random.key(0), 1000)
    assert runs.success.shape == (2, 1000) and runs.success.all()
    np.testing.assert_allclose(flat(runs.x).std(axis=1), flat(fits.standard_errors), 0.1)


def test_a_finite_sum_resamples_its_examples_and_an_objective_has_none():
    data = np.random.default_rng(0).normal(size=50)
    runs = jl.bootstrap(
        jl.FiniteSum(lambda x, a: (x - a) ** 2, data), data.mean(), jax.random.key(0), 1000
    )
    assert runs.x.std() == pytest.approx(data.std() / 50**0.5, rel=0.1)
    with pytest.raises(TypeError, match="no data to resample"):
        jl.bootstrap(jl.Objective(jnp.square), 0.0, jax.random.key(0), 10)
