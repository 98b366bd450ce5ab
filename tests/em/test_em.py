"""What holds for every model: the likelihood never falls, and the drivers serve them all."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lectures as jl
from jaxopt_lectures import Status, em
from tests import models
from tests.helpers import assert_close, assert_full_precision, assert_status
from tests.models import KEY, MODELS, VARIANTS

EVERY = [*MODELS, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in VARIANTS)]


def make(name, seed=0):
    return (MODELS | VARIANTS)[name](np.random.default_rng(seed))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize("accelerate", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_the_likelihood_never_falls(name, accelerate):
    solver = jl.EM(max_steps=60, accelerate=accelerate)
    for seed in range(6):
        problem = make(name, seed)
        result = jl.solve(problem, solver=solver, key=jax.random.key(seed), history=True)
        assert result.status in (Status.CONVERGED, Status.MAX_STEPS)
        assert np.max(np.diff(result.history.value)) < 1e-10
        assert result.value < result.history.value[0] and result.num_iterations > 0
        problem.check_start(result.x, "x")


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.sampled(5)
def test_the_result_is_stationary_and_a_gradient_method_stays_there(name):
    problem = make(name)
    if name == "latent":
        domains = {"weights": jl.transforms.Simplex(), "rates": jl.transforms.Positive()}
        problem = dataclasses.replace(problem, transform=domains)
    if isinstance(problem, em.StateSpace):  # Otherwise the first state's covariance tends to zero.
        problem = dataclasses.replace(problem, learn=["transition", "observation_cov"])
    if name == "several tracks":  # One series cannot pin down a larger model.
        problem = dataclasses.replace(problem, state_dim=1)
    fit = jl.solve(problem, solver=jl.EM(accelerate=True))
    assert_status(fit, Status.CONVERGED)
    polished = jl.solve(problem, fit.x, jl.LBFGS(max_steps=30))
    assert_close((polished.value, problem.value(fit.x)), (fit.value,) * 2, 1e-10)
    assert_close(polished.x, fit.x, 1e-5)


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.sampled(2)
def test_float32_stays_float32_and_lowers_for_cuda(name):
    def single(leaf):
        return leaf.astype(np.float32) if hasattr(leaf, "astype") and leaf.dtype == float else leaf

    def solve(problem):
        x0 = jax.tree.map(single, problem.initial(KEY))
        result = jl.solve(problem, x0, jl.EM(accelerate=True))
        return result.x, problem.posterior(result.x).log_likelihood

    exported = jax.export.export(jax.jit(solve), platforms=["cuda"])(
        jax.tree.map(single, make(name))
    )
    assert all(leaf.dtype == np.float32 for leaf in exported.out_avals[:-1])
    assert "callback" not in exported.mlir_module() and "lapack" not in exported.mlir_module()
    if name != "latent":
        assert_full_precision(exported.mlir_module())


def test_acceleration_cuts_the_sweeps_on_overlapping_components():
    rng = np.random.default_rng(0)
    data = rng.normal(size=(4, 1000)) + 1.5 * (rng.random((4, 1000)) < 0.4)
    problem = em.GaussianMixture(jl.each(data), 2, "diag")
    plain, fast = (
        jl.solve_batch(problem, solver=jl.EM(tol=1e-11, max_steps=10**5, accelerate=flag))
        for flag in (False, True)
    )
    assert plain.success.all() and fast.success.all() and np.all(fast.optimality <= 1e-11)
    assert np.all(3 * fast.num_steps < plain.num_steps) and np.all(fast.value < plain.value + 1e-6)


def test_restarts_differ_and_the_best_is_kept():
    problem = em.KMeans(np.random.default_rng(0).random((300, 2)), 7)
    best = jl.multistart(problem, 12, key=KEY)
    assert best.value == best.runs.value.min() < best.runs.value.max() and best.runs.success.all()
    assert_close(best.value, -problem.posterior(best.x).log_likelihood.sum())


@pytest.mark.exhaustive
def test_derivatives_with_respect_to_the_data_match_differences():
    points = models.blobs(np.random.default_rng(1), groups=2)
    x0 = em.GaussianMixture(points, 2).initial(KEY)

    @jax.jit
    def fitted(shift):
        data = points + shift * points[::-1] ** 2
        result = jl.solve(em.GaussianMixture(data, 2), x0)
        return result.x.weights[0] + result.x.covariances[1, 0, 1] + result.value / 100

    slope = (fitted(1e-5) - fitted(-1e-5)) / 2e-5
    assert_close(jax.jit(jax.grad(fitted))(0.0), slope, 1e-5)


def test_derivatives_follow_the_constraints_of_a_users_m_step():
    def share(extra):  # The weights are not free, so the likelihood's gradient is not zero.
        counts = jnp.array([3.0, 1.0]).at[0].add(extra)

        def e_step(p, counts):
            return None, counts @ jnp.log(p)

        model = em.LatentModel(e_step, lambda p, _, n: (p + n / n.sum()) / 2, counts)
        return jl.solve(model, jnp.array([0.5, 0.5])).x[0]

    assert_close((jax.grad(share)(0.0), jax.hessian(share)(0.0)), (1 / 16, -2 / 64))


def test_a_tiny_probability_that_is_growing_has_not_converged():
    def e_step(p, _):
        return p * jnp.array([1.0, 2.0]), jnp.log(p[0] + 2 * p[1])

    model = em.LatentModel(
        e_step, lambda p, s, _: s / s.sum(), None, transform=jl.transforms.Simplex()
    )
    result = jl.solve(model, np.array([1.0, 1e-40]))
    assert result.success and result.value == pytest.approx(-np.log(2))


def test_an_m_step_that_lowers_the_likelihood_stalls():
    model = em.LatentModel(lambda x, _: (None, -(x**2)), lambda x, *_: x - 0.75, None)
    result = jl.solve(model, 1.0)
    assert_status(result, Status.STALLED)
    assert result.x == 0.25


POINTS = np.arange(8.0).reshape(4, 2)
START = em.MixtureParams([0.5, 0.5], POINTS[:2], np.ones(2))


@pytest.mark.parametrize(
    ("problem", "x0", "message"),
    [
        (em.GaussianMixture(POINTS, 5), None, "`num_components` is 5, but there are only 4 points"),
        (em.KMeans(POINTS, 5), np.zeros((5, 2)), "`num_clusters` is 5"),
        (em.KMeans([[0, np.nan]], 1), None, r"`data\[0, 1\]` is nan"),
        (em.GaussianMixture([[0, np.nan]], 1), None, "column 1 of `data` is missing"),
        (em.GaussianMixture(POINTS, 2, weights=[1, 1, -1, 1]), None, r"`weights\[2\]` is -1"),
        (em.GaussianMixture(POINTS, 2), START, r"`x0.covariances` must have the shape \(2, 2, 2\)"),
        (em.GaussianMixture(POINTS, 2), POINTS, "must be of the form MixtureParams"),
        (em.GaussianMixture(POINTS, 2, "spherical"), START._replace(weights=[1, 1]), "sum to one"),
        (em.HiddenMarkov([[0], [3]], 2, "categorical", num_symbols=3), None, "range 0 to 2, .* 3"),
        (em.HiddenMarkov([0.5, 1], 2, "categorical"), None, "whole numbers"),
        (em.HiddenMarkov([[2], [-1]], 2, "poisson"), None, "no negative count"),
        (em.HiddenMarkov(POINTS, 2, lengths=[2, 2]), None, "not joined end to end"),
        (em.HiddenMarkov(POINTS[..., None], 2, lengths=[2, 2, 3, 1]), None, r"`lengths\[2\]` is 3"),
        (em.Spectrum([1, 2, 3], [4, -1, 0], 1), None, "no negative count"),
        (em.Spectrum([1, 3, 2], [4, 1, 0], 1), None, "rise or fall"),
        (em.SourceFusion([[1, 2], [np.nan, np.nan]]), None, "source 1 of `readings` is missing"),
        (em.LatentModel(print, print, None), None, "`x0` is needed"),
    ],
)
def test_bad_input_names_its_cause(problem, x0, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jl.solve(problem, x0)


def test_a_solver_of_another_family_refuses():
    with pytest.raises(TypeError, match="which `EM` solves"):
        jl.solve(em.KMeans(POINTS, 2), POINTS[:2], jl.LevenbergMarquardt())
    with pytest.raises(TypeError, match=r"only the problems of `jl\.em`"):
        jl.minimize(jnp.sum, POINTS, jl.EM())


@pytest.mark.parametrize(("emission", "wrong"), [("categorical", 2), ("poisson", -1)])
@pytest.mark.sampled(2)
def test_traced_bad_input_is_a_status(emission, wrong):
    x0 = em.MarkovParams(np.ones(1), np.eye(1), np.full((1, 1 + (wrong > 0)), 0.5))
    solve = jax.vmap(lambda data: jl.solve(em.HiddenMarkov(data, 1, emission), x0).status)
    assert solve(np.array([[0, 1], [0, wrong]])).tolist() == [Status.CONVERGED, Status.NOT_FINITE]


def test_a_drift_that_the_values_rounding_hides_is_no_convergence():
    points = np.random.default_rng(2).normal(size=20_000) + 1.5 * (np.arange(20_000) < 6000)
    found = []
    for unit in (1, 1e8):
        problem = em.GaussianMixture(np.float32(unit * points), 2, "diag")
        w, m, v = map(np.float64, jl.solve(problem, solver=jl.EM(accelerate=True)).x)
        x = em.MixtureParams(w / w.sum(), m / unit, v / unit**2)
        found.append(em.GaussianMixture(points, 2, "diag").value(x))
    assert abs(found[0] - found[1]) < 0.5


def test_lists_are_sequences_and_masks_are_gaps():
    assert em.HiddenMarkov([np.zeros(5)] * 3, 2).observations.shape == (3, 5, 1)
    masked = np.ma.masked_equal([1, -9999, 3], -9999)
    np.testing.assert_array_equal(em.GaussianMixture(masked, 1).data, [1, np.nan, 3])


def test_data_that_are_all_missing_give_no_fit():
    x0 = em.SpectrumParams([1.0], [1.0], [1.0], 1.0)
    assert_status(jl.solve(em.Spectrum([0, 1, 2], [np.nan] * 3, 1), x0), Status.NOT_FINITE)


def test_a_wild_source_does_not_lift_the_floor_of_the_others():
    noise = [1e4, 0.5, 1.0, 0.7, 0.8]
    readings = models.readings(np.random.default_rng(0), np.zeros(5), noise, 4000)[0]
    np.testing.assert_allclose(jl.solve(em.SourceFusion(readings)).x.noise, noise, rtol=0.1)
