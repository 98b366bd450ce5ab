"""Gaps, volumes, kinds of noise, parameters by name, and reports."""

import shutil

import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import pytest
from iminuit import Minuit
from scipy import optimize

import jaxopt_lectures as jl
from jaxopt_lectures import Status
from tests.helpers import ROOT, assert_close, assert_solved

pytestmark = pytest.mark.slow

T = np.linspace(0, 4, 24)
TRUTH, GUESS = {"height": 3.0, "offset": 0.5, "rate": 1.2}, {"height": 1, "offset": 0, "rate": 1}


def decay(p, t, library=jnp):
    return p["height"] * library.exp(-p["rate"] * t) + p["offset"]


def noisy(*shape, seed=0):
    return decay(TRUTH, T, np) + 0.05 * np.random.default_rng(seed).normal(size=(*shape, len(T)))


def flat(tree):
    return np.stack(jax.tree.leaves(tree), axis=-1)


def by_lmfit(y, fixed=(), start=GUESS):
    parameters = lmfit.Parameters()
    for name, value in start.items():
        parameters.add(name, value, vary=name not in fixed)
    return lmfit.minimize(
        lambda p: (decay(p.valuesdict(), T, np) - y) / 0.05,
        parameters,
        nan_policy="omit",
        ftol=1e-14,
        xtol=1e-14,
    )


def test_a_fixed_parameter_may_differ_between_fits():
    offsets, start = np.array([0.4, 0.6]), GUESS | {"offset": jl.each([0.4, 0.6])}
    fit = jl.curve_fit(decay, T, jl.each(noisy(2)), start, fixed=["offset"])
    assert fit.success.all() and np.array_equal(fit.x["offset"], offsets)


@pytest.mark.parametrize("fixed", [(), ("offset",)])
def test_values_errors_and_statistics_are_those_of_lmfit(fixed):
    y, start = noisy(), GUESS | {"offset": 0.4}
    y[[3, 10]] = np.nan
    fit = jl.curve_fit(decay, T, y, start, 0.05, nan_policy="omit", fixed=fixed)
    peer = by_lmfit(y, fixed, start)
    assert_solved(fit, peer.params.valuesdict(), 1e-6)
    assert_close(
        flat(fit.standard_errors), np.array([p.stderr or 0 for p in peer.params.values()]), 1e-5
    )
    assert_close(
        (fit.chi_square, fit.dof, fit.aic, fit.bic), (peer.chisqr, peer.nfree, peer.aic, peer.bic)
    )
    assert_close(fit.correlation[0, 2], peer.params["height"].correl["rate"], 1e-4)
    assert fit.names == list(fit.to_dataframe().index) == list(TRUTH)
    assert ("fixed" in fit.report()) == bool(fixed) and "height, rate" in fit.report()


def test_a_volume_with_a_mask_gaps_and_restarts():
    y, mask = noisy(3, 4, 2), np.arange(24).reshape(3, 4, 2) % 5 > 0
    y[0, 0, 1, 7], y[0, 1, 0, 2:] = np.nan, np.nan
    sigma = np.where(mask, 0.05, 0)  # What the mask leaves out need not be valid.
    options = {"nan_policy": "omit", "bounds": jl.Bounds({"rate": 0}, {"rate": 900})}
    y_each, sigma_each, bad = jl.each(y, axes=3), jl.each(sigma, axes=3), GUESS | {"rate": 800}
    fits = jl.curve_fit(decay, T, y_each, bad, sigma_each, where=mask, starts=4, **options)
    assert fits.covariance.shape == (3, 4, 2, 3, 3) and fits[..., 1].status.shape == (3, 4)
    np.testing.assert_array_equal(fits.status == Status.SKIPPED, ~mask)
    assert np.isnan(flat(fits.x)[~mask]).all() and np.isnan(flat(fits.standard_errors)[~mask]).all()
    assert fits.success.sum() == mask.sum() - 1 and fits[0, 1, 0].status == Status.NOT_FINITE
    assert_solved(fits[0, 0, 1], by_lmfit(y[0, 0, 1]).params.valuesdict(), 1e-6)
    assert fits.dof[0, 0, 1] == 20 and "5 SKIPPED" in fits.report()
    table = fits.to_dataframe()
    assert table.loc[0, 0, 1]["rate_error"] == fits.standard_errors["rate"][0, 0, 1]
    assert table["status"].iloc[0] == "SKIPPED" and len(list(fits)) == 3
    lower, upper = jl.profile_intervals(jl.CurveFit(decay, T, y_each, sigma_each, **options), fits)
    np.testing.assert_array_equal(
        (lower["rate"] < fits.x["rate"]) & (fits.x["rate"] < upper["rate"]), fits.success
    )
    with pytest.raises(IndexError):
        fits[3]


def test_starts_and_where_under_jit_and_grad():
    def ends(tilts, where):
        problem = jl.Objective(lambda x, tilt: (x**2 - 1) ** 2 + tilt * x, jl.each(tilts, axes=2))
        found = jl.solve_batch(problem, starts=jnp.array([-2.0, 2.0]), where=where)
        return jnp.nansum(found.value), found

    tilts, where = np.array([[0.1, -0.1], [-0.2, 0.3]]), np.array([[True, True], [True, False]])
    slopes, found = jax.jit(jax.grad(ends, has_aux=True))(tilts, where)
    assert found.status[1, 1] == Status.SKIPPED and np.all(found.x[where] * tilts[where] < 0)
    assert_close(slopes, np.where(where, found.x, 0))


def test_one_fit_keeps_its_best_start():
    def wave(p, t):
        return jnp.sin(p[0] * t) + p[1]

    bounds = jl.Bounds([0, -np.inf], [15, np.inf])
    fit = jl.curve_fit(
        wave,
        T,
        np.sin(9 * T) + 1,
        np.array([1.0, 1.0]),
        bounds=bounds,
        starts=32,
        fixed=[False, True],
    )
    assert_solved(fit, [9, 1])


def test_poisson_fits_are_those_of_minuit_with_fisher_errors():
    counts = (
        np.random.default_rng(0)
        .poisson(4 * decay(TRUTH | {"offset": 0.1}, T, np))
        .astype(np.uint16)
    )
    problem = jl.CurveFit(decay, T, counts, noise="poisson")
    fit = jl.curve_fit(decay, T, counts, GUESS, noise="poisson")

    def cost(v):
        mean = decay(dict(zip(TRUTH, v, strict=True)), T, np)
        return 2 * np.sum(mean - counts - counts * np.log(mean / np.maximum(counts, 1)))

    peer = Minuit(cost, [10, 0.5, 1.0])
    peer.tol, peer.limits[1] = 1e-6, (1e-3, None)
    peer.migrad().minos(0, 2)
    assert (counts == 0).sum() > 2
    assert_close((flat(fit.x), fit.chi_square), (np.array(peer.values), peer.fval), 1e-4)
    J = flat(jax.jacfwd(decay)(fit.x, T))
    assert_close(fit.covariance, np.linalg.inv(J.T / decay(fit.x, T) @ J))
    ends = np.stack([flat(end) - flat(fit.x) for end in jl.profile_intervals(problem, fit)], 1)
    assert_close(ends[::2], np.array([[m.lower, m.upper] for m in peer.merrors.values()]), 5e-3)


@pytest.mark.parametrize("is_batch", [False, True])
def test_a_full_covariance_with_a_gap_is_scipys(is_batch):
    covariance, y = 0.05**2 * 0.6 ** abs(np.subtract.outer(range(24), range(24))), noisy()
    y[5], kept = np.nan, np.arange(24) != 5
    fit = jl.curve_fit(
        decay,
        T,
        jl.each(y[None]) if is_batch else y,
        GUESS,
        covariance=covariance,
        nan_policy="omit",
    )
    x, matrix = optimize.curve_fit(
        lambda t, a, b, c: a * np.exp(-c * t) + b,
        T[kept],
        y[kept],
        sigma=covariance[kept][:, kept],
        ftol=1e-14,
    )
    assert_close((flat(fit.x).squeeze(), fit.covariance.squeeze()), (x, matrix), 1e-6)


def test_the_line_of_pearson_and_york():
    """York, Evensen, Martínez and Delgado (2004)."""
    t = [0, 0.9, 1.8, 2.6, 3.3, 4.4, 5.2, 6.1, 6.5, 7.4]
    y = [5.9, 5.4, 4.4, 4.6, 3.5, 3.7, 2.8, 2.8, 2.4, 1.5]
    sigma_t = np.array([1000, 1000, 500, 800, 200, 80, 60, 20, 1.8, 1]) ** -0.5
    sigma = np.array([1, 1.8, 4, 8, 20, 20, 70, 70, 100, 500]) ** -0.5
    fit = jl.curve_fit(
        lambda p, t: p[0] + p[1] * t,
        t,
        y,
        np.array([5.0, -1]),
        sigma,
        sigma_t=sigma_t,
        absolute_sigma=True,
    )
    assert_solved(fit, [5.47991, -0.480533], 2e-6)
    assert_close(
        (fit.standard_errors, fit.chi_square / fit.dof),
        (np.array([0.29497, 0.057985]), 1.48329),
        2e-5,
    )


@pytest.mark.sampled(2)
@pytest.mark.parametrize("variables", [1, 2])
def test_errors_in_t_give_the_fit_of_all_the_shifts_and_its_derivative(variables):
    rng = np.random.default_rng(1)
    t = np.stack([T, np.cos(3 * T)], 1)[:, :variables]

    def model(p, t):
        return decay(p, t[:, 0]) * (1 + t[:, 1:].sum(1) / 4)

    def joint(x, y):
        return (model(x[0], t + 0.1 * x[1]) - y) / 0.05, x[1]

    def ours(y):
        fit = jl.curve_fit(model, t, y, GUESS, 0.05, sigma_t=0.1)
        return fit.x["rate"], fit

    def whole(y):
        fit = jl.least_squares(joint, (GUESS, 0 * t), args=y)
        return fit.x[0]["rate"], fit.x

    y = model(TRUTH, t + 0.1 * rng.normal(size=t.shape)) + 0.05 * rng.normal(size=24)
    (slopes, fit), (expected, x) = (jax.grad(f, has_aux=True)(y) for f in (ours, whole))
    assert_solved(fit, x[0], 1e-6)
    assert_close(
        (slopes, fit.standard_errors),
        (expected, jl.standard_errors(jl.LeastSquares(joint, y), x)[0]),
        1e-5,
    )


def test_each_data_set_has_its_own_sigma():
    fit = jl.curve_fit(
        lambda p, t: [p, p], None, [np.zeros(2), np.ones(2)], 0.0, [1, 0.5], absolute_sigma=True
    )
    assert_close((fit.x, fit.standard_errors), (0.8, 0.1**0.5))


def test_an_equality_gives_the_errors_of_eliminating_a_parameter():
    def reduced(p):
        return p | {"offset": 3.5 - p["height"]}

    y = noisy()
    tied = jl.curve_fit(
        decay, T, y, GUESS, eq=lambda p: p["height"] + p["offset"] - 3.5, ineq=lambda p: -p["rate"]
    )
    fit = jl.curve_fit(lambda p, t: decay(reduced(p), t), T, y, {"height": 1, "rate": 1})
    assert_close((tied.x, tied.standard_errors), fit.propagate(reduced), 1e-6)
    assert tied.dof == fit.dof == 22


def test_the_report_flags_a_bound_and_what_is_not_determined():
    bounds = jl.Bounds(upper={"offset": 0.3})
    fit = jl.curve_fit(decay, T, noisy(), GUESS | {"idle": np.ones(1)}, bounds=bounds)
    notes = {"height": "", "idle[0]": "not determined", "offset": "on a bound", "rate": ""}
    assert fit.to_dataframe()["note"].to_dict() == notes and "on a bound" in fit.report()
    _, (known, unknown) = fit.propagate(lambda p: (2 * p["rate"], p["idle"]))
    assert np.isclose(known, 2 * fit.standard_errors["rate"]) and unknown == np.inf


def test_a_problem_with_fixed_parameters_steps_by_hand():
    problem, solver = jl.CurveFit(decay, T, noisy(), fixed={"rate": True}), jl.LevenbergMarquardt()
    state = jax.jit(lambda: solver.step(problem, solver.init(problem, GUESS)))()
    assert state.x["rate"] == 1 and state.x["height"] != 1


def test_a_checkpoint_of_a_fit_of_format_2_resumes(tmp_path):
    shutil.copy(ROOT / "tests/fixtures/format_2/curve_fit.npz", tmp_path / "checkpoint.npz")
    seen = []
    fit = jl.curve_fit(
        lambda p, t, c: p[0] * jnp.exp(-p[1] * t) + c,
        np.arange(8.0),
        4 / 2 ** np.arange(8.0) + 1,
        np.ones(2),
        args=(1.0,),
        checkpoint=tmp_path,
        callback=seen.append,
    )
    assert seen[0].num_steps == 3
    assert_solved(fit, [4, np.log(2)])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"noise": "poisson", "y": noisy() - 1}, "negative"),
        ({"noise": "poisson", "y": jl.each(noisy(2) - 1)}, "negative"),
        ({"noise": "poisson", "sigma": 0.1}, "leave out `sigma`"),
        ({"noise": "gauss"}, "`noise`"),
        ({"covariance": np.ones((24, 24))}, "`covariance` must be positive definite"),
        ({"covariance": np.eye(3)}, "`covariance` has the shape"),
        ({"sigma": np.ones((24, 24))}, "as `covariance`"),
        ({"fixed": ["ofset"]}, "'ofset'"),
        ({"fixed": {"ofset": True}}, "'ofset'"),
        ({"fixed": {"offset": 0.5}}, "value from `x0`"),
        ({"bounds": jl.Bounds({"ofset": 0})}, "'ofset'"),
        (
            {"y": jl.each(noisy(2, 3), axes=2), "where": np.ones((3, 2), bool)},
            "`where` has the shape",
        ),
        (
            {"y": jl.each(noisy(2, 3), axes=2), "sigma": jl.each(np.ones((3, 2)), axes=2)},
            "same leading",
        ),
        ({"where": np.ones(3, bool)}, "nothing is wrapped"),
        ({"starts": 4}, "finite `bounds`"),
        ({"starts": np.ones((4, 3))}, "shaped like `x0`"),
        ({"sigma_t": np.ones(3)}, "`sigma_t` has the shape"),
        ({"sigma_t": 0.1, "model": lambda p, t: jnp.cumsum(decay(p, t))}, "its own t"),
        ({"model": lambda p, t: decay(p, t, np)}, "jl.external"),
    ],
)
def test_bad_input_is_named(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jl.curve_fit(**{"model": decay, "t": T, "y": noisy(), "x0": GUESS} | options)
