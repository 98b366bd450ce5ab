"""Twenty sweeps of EM from the same start, beside scikit-learn, hmmlearn and dynamax."""

import importlib.util
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lectures as jl
from benchmarks.harness import in_fresh_process, peak_mebibytes, print_table, race, seconds, start

SWEEPS = 20
SOLVER = jl.EM(tol=0.0, max_steps=SWEEPS)
Contenders = dict[str, Callable[[], Any]]  # Each returns the means.


def blobs(count: int, size: int, groups: int, distance: float, seed: int = 0) -> np.ndarray:
    """Unit Gaussians whose centres lie about `distance` apart."""
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=(groups, size)) * distance / np.sqrt(2 * size)
    points = rng.normal(size=(count, size))
    for part in np.array_split(points, 1 + count // 100_000):  # With no second copy.
        part += centres[rng.integers(groups, size=len(part))]
    return points


def ours(problem: Any, x0: Any) -> Any:
    result = jl.solve(problem, x0, SOLVER)
    assert result.num_steps == SWEEPS
    return result.x


def mixture(count: int = 100_000) -> Contenders:
    from sklearn.mixture import GaussianMixture

    points = blobs(count, 8, 8, 5.0)
    x0 = jl.em.MixtureParams(np.full(8, 1 / 8), points[:8], np.tile(np.eye(8), (8, 1, 1)))
    peer = GaussianMixture(
        8,
        tol=0,
        reg_covar=0,
        max_iter=SWEEPS,
        init_params="random_from_data",
        weights_init=x0.weights,
        means_init=x0.means,
        precisions_init=x0.covariances,
    )
    return {
        "ours": lambda: ours(jl.em.GaussianMixture(points, 8), x0).means,
        "scikit-learn": lambda: peer.fit(points).means_,
    }


def k_means(count: int = 100_000, size: int = 16, clusters: int = 32) -> Contenders:
    from sklearn.cluster import KMeans

    points = blobs(count, size, clusters, 5.0)
    peer = KMeans(clusters, init=points[:clusters], n_init=1, tol=0, max_iter=SWEEPS)
    return {
        "ours": lambda: ours(jl.em.KMeans(points, clusters), points[:clusters]),
        "scikit-learn": lambda: peer.fit(points).cluster_centers_,
    }


def markov(size: int, sequences: int = 100, steps: int = 1000) -> Contenders:
    rng = np.random.default_rng(0)
    centres = 1.5 * rng.normal(size=(4, size))
    states = np.cumsum(
        rng.integers(1, 4, (sequences, steps)) * (rng.random((sequences, steps)) < 0.1), 1
    )
    observed = centres[states % 4] + rng.normal(size=(sequences, steps, size))
    emission = jl.em.GaussianParams(observed[0, :4], np.tile(np.eye(size), (4, 1, 1)))
    x0 = jl.em.MarkovParams(np.full(4, 0.25), 0.6 * np.eye(4) + 0.1, emission)

    def by_hmmlearn() -> np.ndarray:
        from hmmlearn.hmm import GaussianHMM

        peer = GaussianHMM(
            4,
            "full",
            covars_prior=0,
            n_iter=SWEEPS,
            tol=-np.inf,
            init_params="",
            implementation="scaling",
        )
        peer.startprob_, peer.transmat_, (peer.means_, peer.covars_) = x0
        return peer.fit(observed.reshape(-1, size), [steps] * sequences).means_

    found = {"ours": lambda: ours(jl.em.HiddenMarkov(observed, 4), x0).emission.means}
    if importlib.util.find_spec("hmmlearn"):
        found["hmmlearn"] = by_hmmlearn
    return found | by_dynamax(observed, x0)


def by_dynamax(observed: np.ndarray, x0: Any) -> Contenders:
    try:
        from dynamax.hidden_markov_model import GaussianHMM as Peer
    except (ImportError, AttributeError):  # It does not always import on the newest JAX.
        return {}
    peer, x0 = Peer(4, observed.shape[-1]), jax.tree.map(jnp.asarray, x0)
    params, fixed = peer.initialize(
        initial_probs=x0.initial,
        transition_matrix=x0.transition,
        emission_means=x0.emission.means,
        emission_covariances=x0.emission.covariances,
    )
    fit = jax.jit(lambda params, data: peer.fit_em(params, fixed, data, None, SWEEPS, False)[0])
    return {"dynamax": lambda: fit(params, observed).emissions.means}


def speeds() -> Iterator[list[str]]:
    workloads = {
        "mixture, 100,000 × 8, 8 full components": mixture,
        "k-means, 100,000 × 16, 32 clusters": k_means,
        "k-means, 20,000 × 128, 64 clusters": lambda: k_means(20_000, 128, 64),
        "HMM, 100 × 1,000 steps, 4 states, d = 1": lambda: markov(1),
        "the same, d = 3": lambda: markov(3),
        "HMM, 1 × 100,000 steps, d = 1": lambda: markov(1, 1, 100_000),
    }
    for name, contenders in workloads.items():
        try:
            outcomes = race(contenders())
        except ModuleNotFoundError as error:
            yield [name, f"needs {error.name}"]
            continue
        time, means = outcomes.pop("ours")
        for peer, (peer_time, found) in outcomes.items():
            times = [f"{1e3 * t:.0f} ms" for t in (time, peer_time)]
            yield [
                name,
                peer,
                *times,
                f"{peer_time / time:.2g}×",
                f"{np.abs(means - found).max():.0e}",
            ]


def accelerations() -> Iterator[list[str]]:
    """To a gain of 1e-10 a point, on ten data sets each."""
    for groups, size, distance in [(2, 1, 1.5), (3, 2, 2.0), (4, 5, 2.0)]:
        data = np.stack([blobs(2000, size, groups, distance, seed) for seed in range(100, 110)])
        plain, fast = (
            jl.solve_batch(
                jl.em.GaussianMixture(jl.each(data), groups),
                solver=jl.EM(tol=1e-10, max_steps=100_000, accelerate=accelerate),
            )
            for accelerate in (False, True)
        )
        ratios = plain.num_steps / fast.num_steps
        yield [
            f"{groups} components in {size}-D",
            *(f"{np.median(run.num_steps):.0f}" for run in (plain, fast)),
            f"{np.median(ratios):.0f}× ({ratios.min():.1f}× to {ratios.max():.0f}×)",
            f"{np.sum(fast.value < plain.value + 1e-3)} of {len(data)}",
        ]


def scale(count: int) -> list[str]:
    """The peak memory counts from when the data have been made, and covers the start too."""
    points = blobs(count, 8, 8, 5.0)
    before = peak_mebibytes()
    problem, solver = jl.em.GaussianMixture(points, 8), jl.EM(max_steps=5)
    x0 = jax.block_until_ready(jl.solve(problem, solver=solver).x)
    time = min(seconds(lambda: jl.solve(problem, x0, solver)) for _ in range(2))
    return [f"{count:,}", f"{time:.2f} s", f"{peak_mebibytes() - before:.0f} MiB"]


if __name__ == "__main__":
    start(__doc__)
    warnings.filterwarnings("ignore", "Best performing initialization did not converge")
    rows = (in_fresh_process(scale, count) for count in (10**6, 10**7))
    print_table(["points", "5 sweeps", "memory beyond the data"], rows)
    print_table(["workload", "peer", "ours", "peer", "speed", "means differ by"], speeds())
    print_table(["mixture", "plain sweeps", "accelerated", "ratio", "as likely"], accelerations())
