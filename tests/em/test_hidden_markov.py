"""Hidden Markov models, against hmmlearn and published values."""

import jax
import numpy as np
import pytest
from hmmlearn import hmm

import jaxopt_lectures as jl
from jaxopt_lectures import em
from tests.helpers import assert_close
from tests.models import KEY, LENGTHS, real, states, sweeps

pytestmark = pytest.mark.slow

DENSE = 0.7 * np.eye(3) + 0.1
ONWARD = np.array([[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]])


def peer_and_data(emission, rng, hidden):
    """hmmlearn's model, its names for the emission's parameters, a start for them, and data."""
    options = {"n_iter": 1, "init_params": ""}
    if emission == "gaussian":
        start = em.GaussianParams(rng.normal(size=(3, 2)), np.array([4 * np.eye(2)] * 3))
        peer = hmm.GaussianHMM(3, "full", covars_prior=0, **options)
        return peer, ("means_", "covars_"), start, rng.normal(hidden * [2, -1])
    if emission == "poisson":
        counts = rng.poisson(hidden * [30, 1] + 1)
        return hmm.PoissonHMM(3, **options), ("lambdas_",), rng.uniform(1, 30, (3, 2)), counts
    symbols = hidden + rng.integers(2, size=hidden.shape)
    return hmm.CategoricalHMM(3, **options), ("emissionprob_",), rng.dirichlet([3] * 4, 3), symbols


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("emission", "steps", "count"),
    [("gaussian", 3001, 3), ("poisson", 40, 18), ("categorical", 40, 3)],
)
def test_each_sweep_is_that_of_hmmlearn(emission, steps, count):
    rng, lengths = np.random.default_rng(0), np.resize([steps, *LENGTHS[1:]], count)
    peer, names, start, padded = peer_and_data(emission, rng, states(rng, count, steps))
    live = np.arange(steps) < lengths[:, None]
    joined, padded = padded[live], np.where(live[..., None], padded, -7)
    problem, names = (
        em.HiddenMarkov(padded, 3, emission, lengths),
        ("startprob_", "transmat_", *names),
    )
    for transition in (DENSE, ONWARD):
        x0 = em.MarkovParams(np.array([0.6, 0.4, 0]), transition, start)
        for name, value in zip(names, jax.tree.leaves(x0), strict=True):
            setattr(peer, name, value)
        for x in sweeps(problem, x0, 2):
            peer.fit(joined, lengths)
            assert_close(jax.tree.leaves(x), [getattr(peer, name) for name in names], 1e-7)
        found, path = problem.posterior(x), problem.viterbi(x)
        assert_close(found.log_likelihood.sum(), peer.score(joined, lengths))
        assert_close(found.probabilities[live], peer.predict_proba(joined, lengths))
        np.testing.assert_array_equal(path[live], peer.predict(joined, lengths))
        assert np.all(path[~live] == -1) and np.all(found.labels[~live] == -1)


@pytest.mark.parametrize(
    ("value", "rates"),
    [(328.527483, [13.1338, 19.7132, 29.7097]), (341.878701, [15.4208, 26.0182])],
)
@pytest.mark.sampled(2)
def test_earthquakes(value, rates):
    result = jl.solve(em.HiddenMarkov(real("earthquakes.csv")[:, 1:], len(rates), "poisson"))
    assert result.success and result.value == pytest.approx(value, abs=1e-6)
    assert_close(np.sort(result.x.emission[:, 0]), np.array(rates), 1e-5)


def test_structural_zeros_stay_exact():
    x0 = em.MarkovParams(*(np.float32(part) for part in ([1, 0, 0], ONWARD, DENSE)))
    problem = em.HiddenMarkov([0, 0, 1, 1, 2, 2], 3, "categorical")
    with jax.enable_x64(False):
        assert problem.value(x0) == pytest.approx(3.623916, abs=1e-5)
        assert problem.viterbi(x0).tolist() == [0, 0, 1, 1, 2, 2]
        after = sweeps(problem, x0, 1)[0].transition
    assert_close(
        after, np.array([[0.494428, 0.505572, 0], [0, 0.475488, 0.524512], [0, 0, 1]]), 1e-5
    )
    assert np.all(after[ONWARD == 0] == 0)


def test_a_state_that_underflows_can_still_explain_the_rest():
    # Leaving state 0 is e^5000 times likelier at first, but staying is the better path.
    emission = em.GaussianParams([[0.0], [100.0]], np.ones((2, 1, 1)))
    x = em.MarkovParams([1.0, 0], [[0.5, 0.5], [0, 1]], emission)
    found = em.HiddenMarkov([0.0, 100, 0, 0], 2).posterior(x)
    assert_close(found.log_likelihood, -5000 - 2 * np.log(2 * np.pi) - 3 * np.log(2))
    assert found.labels.tolist() == [0] * 4


@pytest.mark.exhaustive
def test_a_million_steps_in_float32_with_a_state_that_is_never_visited():
    emission = em.GaussianParams(np.float32([[-1], [2], [1e4]]), np.ones((3, 1, 1), np.float32))
    transition = np.float32([[0.9, 0.1, 0], [0.2, 0.8, 0], [0.3, 0.3, 0.4]])
    truth = em.MarkovParams(np.float32([0.5, 0.5, 0]), transition, emission)
    with jax.enable_x64(False):
        observed, path = em.HiddenMarkov([0.0], 3).sample(truth, KEY, 10**6)
        x0 = truth._replace(transition=np.float32(DENSE))
        result = jl.solve(em.HiddenMarkov(observed, 3), x0, max_steps=8)
    assert np.mean(np.asarray(path)) == pytest.approx(1 / 3, abs=0.005) and np.isfinite(
        result.value
    )
    assert_close(result.x.transition[:2], transition[:2], 0.005)
    assert_close((result.x.emission, result.x.transition.sum(1)), (emission, np.ones(3)), 0.01)


def test_a_start_allows_for_an_event_that_its_sample_missed():
    counts = np.zeros((700, 100, 1))
    counts[1, 1] = 1
    model = em.HiddenMarkov(counts, 2, "poisson")
    assert np.isfinite(model.value(model.initial()))
