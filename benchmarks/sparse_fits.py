"""Sparse least squares and equations, beside SciPy's `least_squares` with `jac_sparsity`.

SciPy gets the pattern, a jitted function, and at most 200 evaluations of it besides those of its
finite differences. Ours finds the pattern itself.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import jaxopt_lectures as jl
from benchmarks import harness


class Job(NamedTuple):
    function: Callable[..., jax.Array]
    start: np.ndarray
    args: tuple[Any, ...] = ()
    solve: Callable[..., jl.Result] = jl.least_squares


def smoother(size: int) -> Job:
    """A positive signal under noise, with a penalty on the second differences of its logarithm."""

    def residuals(x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.concatenate([jnp.exp(x) - y, 1000 * jnp.diff(x, 2)])

    noise = np.random.default_rng(0).normal(0, 0.1, size)
    return Job(residuals, np.zeros(size), (2 + np.sin(np.arange(size) / 200) + noise,))


def bratu(size: int) -> Job:
    """u″ + exp(u) = 0 on the unit interval, with u = 0 at both ends."""

    def residuals(u: jax.Array) -> jax.Array:
        return jnp.diff(jnp.pad(u, 1), 2) * (size + 1.0) ** 2 + jnp.exp(u)

    return Job(residuals, np.zeros(size), solve=jl.root)


def bundle(size: int, cameras: int = 20, views: int = 4) -> Job:
    """Cameras and points from their images. Nothing fixes the scene's place, turn or scale."""
    rng, points = np.random.default_rng(0), (size - 6 * cameras) // 3

    def residuals(x: jax.Array, camera: jax.Array, point: jax.Array, images: Any) -> jax.Array:
        poses, places = (
            x[: 6 * cameras].reshape(-1, 6)[camera],
            x[6 * cameras :].reshape(-1, 3)[point],
        )
        turn = poses[:, :3]  # Cayley's parameters.
        swept = jnp.cross(turn, places + jnp.cross(turn, places))
        seen = places + 2 * swept / (1 + jnp.sum(turn**2, 1, keepdims=True)) + poses[:, 3:]
        return (500 * seen[:, :2] / seen[:, 2:] - images).ravel()

    poses = rng.normal([0, 0, 0, 0, 0, 10], 0.3, (cameras, 6))
    truth = np.concatenate([poses.ravel(), rng.normal(size=3 * points)])
    pairs = (
        np.argsort(rng.random((points, cameras)))[:, :views].ravel(),
        np.arange(points).repeat(views),
    )
    images = np.reshape(residuals(truth, *pairs, 0.0), (-1, 2)) + rng.normal(
        size=(points * views, 2)
    )
    return Job(residuals, truth + rng.normal(0, 0.02, len(truth)), (*pairs, images))


def ours(job: Job) -> jl.Result:
    return job.solve(job.function, job.start, args=job.args, sparsity="auto")


def row(make: Callable[[int], Job]) -> list[str]:
    job, large = make(10_000), make(100_000)
    first = harness.seconds(lambda: ours(job))
    problem = jl.LeastSquares(job.function, job.args, sparsity="auto").staged(
        jnp.asarray(job.start)
    )
    function, options = (
        jax.jit(job.function),
        {"jac_sparsity": problem.sparsity.filled(), "max_nfev": 200},
    )
    found = harness.race({"ours": lambda: ours(job), "large": lambda: ours(large)}, patience=0.3)
    function(job.start, *job.args)
    peers = []
    seconds = harness.seconds(
        lambda: peers.append(
            optimize.least_squares(
                lambda x: np.array(function(x, *job.args)), job.start, x_scale="jac", **options
            )
        )
    )
    (time, result), slower = found["ours"], found["large"][0] / found["ours"][0]
    return [
        make.__name__,
        f"{seconds:.2f} s, cost {peers[0].cost:.8g}",
        f"{time:.3f} s, cost {result.value:.8g}",
        f"{seconds / time:.3g}×",
        f"{jl.Status(int(result.status)).name} in {result.num_steps}",
        f"{first:.1f} s",
        f"{slower:.1f}, {found['large'][1].num_steps} steps",
    ]


if __name__ == "__main__":
    harness.start(__doc__)
    header = [
        "10,000 unknowns",
        "SciPy",
        "ours",
        "speed",
        "steps",
        "first call",
        "time for ten times as many",
    ]
    harness.print_table(header, map(row, (smoother, bundle, bratu)))
