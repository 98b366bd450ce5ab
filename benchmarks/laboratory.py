"""A laboratory's fits, cold and warm, beside loops over SciPy and iminuit.

The jobs are `examples/diffusion_mri.py` and `examples/molecule_spots.py`; the profile intervals of
the latter; and a fit with errors in t. A peer's loop is timed on a sample, and scaled up.
"""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from iminuit import Minuit
from scipy import optimize

import jaxopt_lectures as jl
from benchmarks import harness
from examples import diffusion_mri as mri
from examples import molecule_spots as spots

SAMPLE = 100


def voxel_by_scipy(samples: np.ndarray) -> None:
    def model(b: np.ndarray, *p: float) -> np.ndarray:
        return mri.decay(dict(zip(mri.GUESS, p, strict=True)), b, np)

    lower = [mri.LOWER.get(name, -np.inf) for name in mri.GUESS]
    upper = [mri.UPPER.get(name, np.inf) for name in mri.GUESS]
    guess = list(mri.GUESS.values())
    optimize.curve_fit(
        model, mri.B_VALUES, samples, guess, bounds=(lower, upper), nan_policy="omit"
    )


def spot_by_minuit(counts: np.ndarray) -> Minuit:
    def cost(p: np.ndarray) -> float:
        mean = spots.spot(dict(zip(spots.GUESS, p, strict=True)), spots.PIXELS, np)
        return 2 * np.sum(mean - counts * np.log(mean))

    peer = Minuit(cost, list(spots.GUESS.values()))
    peer.limits = [(spots.LOWER.get(name), None) for name in spots.GUESS]
    return peer.migrad()


def row(
    job: str, count: int, ours: Callable[[], Any], peer: Callable[[Any], Any], rows: Any
) -> list[str]:
    cold, warm = harness.seconds(ours), min(harness.seconds(ours) for _ in range(3))
    begin = time.perf_counter()
    for own in rows[:SAMPLE]:
        peer(own)
    loop = (time.perf_counter() - begin) * count / len(rows[:SAMPLE])
    return [
        job,
        f"{count:,}",
        f"{loop:.3g} s",
        *(f"{t:.3g} s, {loop / t:.3g}×" for t in (cold, warm)),
    ]


def rows() -> Any:
    for side in (15, 64):
        jax.clear_caches()
        volume, mask, _ = mri.scan(side)
        yield row(
            "diffusion maps",
            mask.sum(),
            lambda v=volume, m=mask: mri.fit(v, m, None),
            voxel_by_scipy,
            volume[mask],
        )
    frames = spots.record(100_000)
    yield row("spots", len(frames), lambda: spots.fit(frames), spot_by_minuit, frames)
    frames, bounds = frames[:10_000], jl.Bounds(spots.LOWER)
    fits, peers = spots.fit(frames), list(map(spot_by_minuit, frames[:SAMPLE]))
    problem = jl.CurveFit(spots.spot, spots.PIXELS, jl.each(frames), noise="poisson", bounds=bounds)
    yield row(
        "their profiles",
        len(frames),
        lambda: jl.profile_intervals(problem, fits),
        Minuit.minos,
        peers,
    )


def errors_in_t(count: int) -> list[str]:
    exact, noise = np.linspace(0, 4, count), np.random.default_rng(0).normal(0, 0.05, (2, count))
    t, y = exact + noise[0], 3 * np.exp(-exact) + noise[1]

    def fit() -> jl.FitResult:
        return jl.curve_fit(
            lambda p, t: p[0] * jnp.exp(-p[1] * t), t, y, np.ones(2), 0.05, sigma_t=0.05
        )

    seconds, found = harness.race({"fit": fit}, patience=0.3)["fit"]
    return [f"{count:,}", f"{1000 * seconds:.1f} ms", jl.Status(int(found.status)).name]


if __name__ == "__main__":
    harness.start(__doc__)
    harness.print_table(["job", "fits", "the peer's loop", "first call", "later calls"], rows())
    harness.print_table(
        ["points with errors in t", "time", "status"], map(errors_in_t, (1500, 15_000, 150_000))
    )
