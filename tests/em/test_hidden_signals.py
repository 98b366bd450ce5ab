"""State spaces, fused maps and spectra, against dense formulas and planted parameters."""

import jax
import numpy as np
import pytest
from scipy import linalg, stats

import jaxopt_lectures as jl
from jaxopt_lectures import em
from tests.helpers import assert_close
from tests.models import line_counts, readings, real, sweeps, walk, with_gaps

pytestmark = pytest.mark.slow


def joint_posterior(x, y):
    """The log-likelihood, and the mean and covariance of all states and then all observations."""
    (steps, size), (A, Q, C, R, m, P) = y.shape, x
    unroll = np.linalg.inv(np.eye(steps * len(A)) - np.kron(np.eye(steps, k=-1), A))
    lift = np.vstack([unroll, np.kron(np.eye(steps), C) @ unroll])
    mean = lift[:, : len(A)] @ m
    cov = lift @ linalg.block_diag(P, *[Q] * (steps - 1)) @ lift.T
    cov[-steps * size :, -steps * size :] += np.kron(np.eye(steps), R)
    seen, values = steps * len(A) + np.flatnonzero(~np.isnan(y)), y[~np.isnan(y)]
    gain = cov[:, seen] @ np.linalg.inv(among := cov[np.ix_(seen, seen)])
    log_likelihood = stats.multivariate_normal(mean[seen], among).logpdf(values)
    return log_likelihood, mean + gain @ (values - mean[seen]), cov - gain @ cov[seen]


def test_the_smoother_and_a_sweep_match_the_joint_gaussian():
    rng = np.random.default_rng(0)
    y, noise = with_gaps(rng, walk(rng, (12, 3)), 0.3), np.eye(3) + 0.4
    x = em.StateSpaceParams(
        rng.normal(size=(2, 2)) / 2,
        noise[:2, :2],
        rng.normal(size=(3, 2)),
        noise,
        np.ones(2),
        np.eye(2),
    )
    problem, (log_likelihood, mean, cov) = em.StateSpace(y, 2), joint_posterior(x, y)
    z, w = np.arange(24).reshape(12, 2), 24 + np.arange(36).reshape(12, 3)
    found = problem.posterior(x)
    assert_close((found.log_likelihood, found.mean), (log_likelihood, mean[z]), 1e-10)
    assert_close(found.covariance, cov[z[:, :, None], z[:, None]], 1e-10)
    assert_close(problem.filter(x).mean[4], joint_posterior(x, y[:5])[1][z[4]], 1e-10)

    def regress(after, before):
        second = cov + np.outer(mean, mean)
        pairs = ((after, after), (after, before), (before, before))
        aa, ab, bb = (second[a[:, :, None], b[:, None]].mean(0) for a, b in pairs)
        return ab @ np.linalg.inv(bb), aa - ab @ np.linalg.solve(bb, ab.T)

    seen = ~np.isnan(y).all(1)
    expected = (*regress(z[1:], z[:-1]), *regress(w[seen], z[seen]), mean[:2], cov[:2, :2])
    assert_close(tuple(sweeps(problem, x, 1)[0]), expected, 1e-9)


def test_the_nile():
    flow = real("Nile.csv")[:, 2:]
    problem = em.StateSpace(flow, 1, learn=("transition_cov", "observation_cov"))
    x0 = em.StateSpaceParams([[1]], [[100]], [[1]], [[100]], flow[0], [[1e11]])
    result = jl.solve(problem, x0)
    assert result.success and result.x.transition == 1 and result.x.initial_cov == 1e11
    assert_close((result.x.observation_cov, result.x.transition_cov), (15098.5, 1469.18), 1e-5)
    assert result.value - np.log(2 * np.pi * 1e11) / 2 == pytest.approx(632.545625, abs=1e-5)


def test_fusion_recovers_the_sources_and_knows_its_errors():
    bias, noise = np.array([3.0, -5, 0, 2]), np.array([0.5, 1, 3, 0.7])
    values, truth = readings(np.random.default_rng(0), bias, noise, 30_000)
    problem = em.SourceFusion(values.reshape(4, 100, 300))
    result = jl.solve(problem)
    errors = jl.standard_errors(problem, result.x)
    assert result.success and abs(result.x.bias.sum()) < 1e-12
    for found, planted, error in zip(result.x, (bias, noise), errors, strict=True):
        assert np.all(np.abs(found - planted) < 4 * error) and np.all(error < 0.02)
    fused, unseen = problem.posterior(result.x), np.isnan(values).all(0)
    scores = (fused.mean.ravel() - truth) / np.sqrt(fused.covariance.ravel())
    assert np.std(scores[~unseen]) == pytest.approx(1, abs=0.02)
    assert np.all(np.isnan(scores[unseen])) and np.all(fused.covariance.ravel()[unseen] == np.inf)


def test_two_sources_have_the_likelihood_of_their_difference():
    found = em.SourceFusion([[1.0, 4], [3, np.nan]]).value(em.FusionParams([0.5, -0.5], [3, 4]))
    assert_close(found, -stats.norm(1, 5).logpdf(-2), 1e-12)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.sampled(2)
def test_overlapping_lines_and_one_cut_by_the_edge_are_recovered(dtype):
    positions = np.linspace(6600, 6500, 500)
    parts = ([6502, 6540, 6545, 6580], [2, 2, 2.5, 0.8], [3e4, 8e4, 5e4, 2e3], 20)
    truth = em.SpectrumParams(*map(np.array, parts))
    for seed in range(3):
        counts = line_counts(np.random.default_rng(seed), positions, truth)
        problem = em.Spectrum(positions.astype(dtype), counts, 4)
        result = jl.solve(problem, key=jax.random.key(seed))
        assert result.success and np.abs(result.x.centres - truth.centres).max() < 0.15
        assert_close(result.x, truth, 0.08)
    rates = problem.expected(result.x).sum(1)
    assert_close(result.value, -stats.poisson.logpmf(counts, np.asarray(rates, float)).sum(), 1e-5)


@pytest.mark.exhaustive
def test_a_sloping_continuum_and_masked_bins():
    positions = np.linspace(0, 10, 200)
    truth = em.SpectrumParams(
        np.array([4.0]), np.array([0.5]), np.array([2e4]), 100 + 40 * positions
    )
    counts = line_counts(np.random.default_rng(0), positions, truth).astype(float)
    counts[75:82] = np.nan
    result = jl.solve(em.Spectrum(positions, counts, 1, num_knots=2))
    assert_close(result.x, truth._replace(continuum=np.array([100, 500])), 0.04)


@pytest.mark.exhaustive
def test_the_six_peaks_of_the_chromatogram():
    minutes, signal = real("sample_chromatogram.txt")[1200:2401].T
    result = jl.solve(em.Spectrum(minutes, np.maximum(signal, 0), 6))
    peaks = np.array([10.975, 13.442, 14.250, 15.700, 16.717, 17.458])
    assert result.success and np.abs(result.x.centres - peaks).max() < 0.06
