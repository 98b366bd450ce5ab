"""Seeded data for each model of `jl.em`, and the real data sets."""

import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import poisson

import jaxopt_lectures as jl
from jaxopt_lectures import em

KEY = jax.random.key(0)


def real(name):
    path = pathlib.Path(os.environ.get("JAXOPT_LECTURES_DATA", "missing"), "real", name)
    if not path.exists():
        pytest.skip("JAXOPT_LECTURES_DATA holds no data")
    return np.loadtxt(path, delimiter=",", skiprows=1)


def blobs(rng, count=120, size=2, groups=3):
    centres = 2.5 * rng.normal(size=(groups, size))
    noise = rng.normal(size=(count, size)) @ (np.eye(size) + 0.3 * rng.normal(size=(size, size)))
    return centres[rng.integers(groups, size=count)] + noise


def with_gaps(rng, values, share=0.2):
    return np.where(rng.random(values.shape) < share, np.nan, values)


def states(rng, sequences=3, steps=40, count=3):
    return np.cumsum(rng.random((sequences, steps, 1)) < 0.2, axis=1) % count


def walk(rng, shape=(40, 2)):
    return np.cumsum(rng.normal(size=shape), axis=-2) + rng.normal(size=shape)


def readings(rng, bias, noise, cells):
    truth = 10 * rng.normal(size=cells)
    values = truth + np.c_[bias] + np.c_[noise] * rng.normal(size=(len(bias), cells))
    return with_gaps(rng, values, 0.3), truth


def line_counts(rng, positions, x):
    u = (positions[:, None] - x.centres) / x.widths
    density = np.exp(-(u**2) / 2) / (np.sqrt(2 * np.pi) * x.widths) @ x.fluxes
    return rng.poisson(density * np.abs(np.gradient(positions)) + x.continuum)


def poisson_e_step(x, counts):
    logs = jnp.log(x["weights"]) + poisson.logpmf(counts[:, None], x["rates"])
    return jax.nn.softmax(logs), jax.nn.logsumexp(logs, axis=1)


def poisson_m_step(x, shares, counts):
    return {"weights": shares.mean(0), "rates": counts @ shares / shares.sum(0)}


def poisson_start(key, counts):
    return {"weights": jnp.full(2, 0.5), "rates": counts.mean() * jax.random.uniform(key, (2,)) * 2}


_PRIOR = em.MixtureParams(jl.priors.Dirichlet(3.0), None, jl.priors.Wishart(5.0, 0.5))
_BINS = np.linspace(0, 10, 60)
_LINES = em.SpectrumParams(np.array([0.5, 5]), np.array([0.6, 1]), np.array([500, 900]), 4.0)
LENGTHS = np.array([40, 17, 1])

MODELS = {
    "hard k-means": lambda rng: em.KMeans(blobs(rng), 4),
    "soft k-means": lambda rng: em.KMeans(blobs(rng), 3, 1.5),
    "mixture": lambda rng: em.GaussianMixture(
        with_gaps(rng, blobs(rng)), 3, weights=rng.random(120), prior=_PRIOR
    ),
    "hidden Markov": lambda rng: em.HiddenMarkov(
        with_gaps(rng, rng.normal(2 * states(rng) * [1, -1])), 3, lengths=LENGTHS
    ),
    "state space": lambda rng: em.StateSpace(with_gaps(rng, walk(rng)), 2),
    "fusion": lambda rng: em.SourceFusion(readings(rng, [1, -1, 0], [1, 2, 1.5], 200)[0]),
    "spectrum": lambda rng: em.Spectrum(_BINS, line_counts(rng, _BINS, _LINES), 2),
    "latent": lambda rng: em.LatentModel(
        poisson_e_step, poisson_m_step, rng.poisson([3, 6] * 50), initializer=poisson_start
    ),
}
VARIANTS = {
    "Poisson chain": lambda rng: em.HiddenMarkov(rng.poisson(1 + 4 * states(rng)), 3, "poisson"),
    "symbols": lambda rng: em.HiddenMarkov(
        states(rng) + rng.integers(2, size=(3, 40, 1)), 3, "categorical", LENGTHS, 4
    ),
    "several tracks": lambda rng: em.StateSpace(walk(rng, (3, 40, 1)), 2, lengths=LENGTHS),
} | {
    form: lambda rng, form=form: em.GaussianMixture(
        with_gaps(rng, blobs(rng)), 3, form, prior=_PRIOR
    )
    for form in ("diag", "spherical", "tied")
}


def sweeps(problem, x0, count):
    """The parameters after each of `count` sweeps."""
    result = jl.solve(problem, x0, jl.EM(tol=0.0, max_steps=count), history="x")
    return [jax.tree.map(lambda rows, i=i: rows[i + 1], result.history.x) for i in range(count)]
