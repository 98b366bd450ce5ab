"""A million starts and a million fits in float32, beside Optimistix, at several lane counts."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lectures as jl
from benchmarks import harness

PEER = "Optimistix, `jit(vmap(...))`"


def sweep(
    title: str, ours: Any, peer: Any, inputs: tuple[jax.Array, ...], judge: Any, small: bool
) -> None:
    """`judge` describes the accuracy of the answers."""
    contenders = {PEER: peer}
    for engine in ("kernel", "xla"):
        for lanes in (None, 4) if small else (None, 2**14, 2**18, 2**20):
            name = f'`engine="{engine}"`' + (f", {lanes:,} lanes" if lanes else "")
            contenders[name] = jax.jit(functools.partial(ours, engine=engine, lanes=lanes))
    contenders["defaults, outside `jit`"] = ours
    runs = {name: functools.partial(function, *inputs) for name, function in contenders.items()}
    found, count = harness.race(runs, patience=0 if small else 0.3), len(inputs[0])
    harness.print_table(
        [f"{count:,} {title}", "seconds", "solves a second", "speed", "accuracy"],
        (
            [name, f"{t:.4f}", f"{count / t:,.0f}", f"{found[PEER][0] / t:.1f}×", judge(x)]
            for name, (t, x) in found.items()
        ),
    )


def starts(small: bool) -> None:
    from benchmarks import multistart  # It needs Optimistix, which the checks do not.

    inputs = multistart.workload(16 if small else 1_000_000, uneven=False)

    def judge(x: jax.Array) -> str:
        return f"{multistart.share_solved(x, inputs[1]):.1%} reach {multistart.gradient_bound():g}"

    sweep("starts", multistart.ours, jax.jit(jax.vmap(multistart.peer)), inputs, judge, small)


def fits(small: bool) -> None:
    from benchmarks import batch_fit

    curves = jnp.asarray(batch_fit.make_curves(16 if small else 1_000_000))

    def judge(x: jax.Array) -> str:
        return f"largest gradient {batch_fit.largest_gradient(x, curves):.0e}"

    sweep("fits", batch_fit.ours, batch_fit.with_optimistix, (curves,), judge, small)


def blocks(small: bool) -> None:
    """Logistic regression as a `FiniteSum`, with its default block and with others."""
    rng, count = np.random.default_rng(0), 64 if small else 2**20
    X = jnp.asarray(rng.normal(size=(count, 64)))
    data = X, jnp.sign(X[:, 0] + rng.normal(size=count))

    def loss(w: jax.Array, example: Any) -> jax.Array:
        return jax.nn.softplus(-example[1] * (example[0] @ w))

    def solve(size: int | None) -> jax.Array:
        problem = jl.FiniteSum(loss, data, block_size=size)
        return jl.solve(problem, jnp.zeros(64), jl.LBFGS(tol=0.0, max_steps=10)).value

    sizes = (None, 16) if small else (None, 2**11, 2**14, 2**18, 2**20)
    found = harness.race({size: functools.partial(solve, size) for size in sizes}, patience=0)
    harness.print_table(
        [f"`block_size` for {count:,} × 64", "seconds for 10 steps"],
        ([size or "default", f"{t:.4f}"] for size, (t, _) in found.items()),
    )


def models(small: bool) -> None:
    """Those of the real models that compile quickly, at default settings."""
    from benchmarks import models, real_models

    makers = real_models.rician, real_models.reconvolution, real_models.robust_regression
    harness.print_table(
        models.HEADER,
        (
            [make.__name__, *models.compare(make(8 if small else 2**16))[1]]
            for make in makers[: 1 if small else None]
        ),
    )


def sparse_batches(small: bool) -> None:
    """Problems of predictive control, and trajectories from starts that differ."""
    from benchmarks import control_programs, trajectory_models

    count, pendulum = 4 if small else 4096, trajectory_models.MODELS["pendulum"]
    starts = pendulum.start(40) + np.random.default_rng(0).normal(0, 0.01, (count, 40, 3))
    calls = {
        "control, 12 × 4 × 30": [
            control_programs.program(*control_programs.problems(12, 4, 30, count))
        ],
        "pendulum, 120 variables": [pendulum.problem(40), jl.each(starts)],
    }
    _both_engines(f"{count:,} sparse problems", calls)


def warps(small: bool) -> None:
    """Solves too large for a thread. `"auto"` may take warps once they pass here, and gain."""
    rng, count = np.random.default_rng(0), 2 if small else 4096
    X, t = rng.normal(size=(200, 50)), np.linspace(0, 4, 1024)
    labels = np.sign(X[:, 0] + rng.normal(size=(count, 200)))
    curves = 3 * np.exp(-t) + rng.normal(0, 0.1, (count, 1024))

    def loss(w: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.sum(jax.nn.softplus(-y * (X @ w))) + w @ w

    def residuals(p: jax.Array, y: jax.Array) -> jax.Array:
        return p[0] * jnp.exp(-p[1] * t) + p[2] - y

    calls = {
        "logistic regression, 200 × 50": [jl.Objective(loss, jl.each(labels)), np.zeros(50)],
        "a decay of 1,024 points": [jl.LeastSquares(residuals, jl.each(curves)), np.ones(3)],
    }
    _both_engines(f"{count:,} larger solves", calls)


def _both_engines(title: str, calls: dict[str, list[Any]]) -> None:
    rows = []
    for name, call in calls.items():
        runs = {
            engine: functools.partial(jl.solve_batch, *call, engine=engine)
            for engine in ("kernel", "xla")
        }
        (own, ours), (other, theirs) = harness.race(runs, patience=0).values()
        np.testing.assert_allclose(np.median(ours.value), np.median(theirs.value), 1e-3)
        shares = f"{ours.success.mean():.1%}", f"{theirs.success.mean():.1%}"
        rows.append([name, f"{own:.3f}", shares[0], f"{other:.3f}", shares[1]])
    harness.print_table([title, "kernel, seconds", "converged", "XLA, seconds", "converged"], rows)


PARTS: dict[str, Callable[[bool], None]] = {
    part.__name__: part for part in (starts, fits, blocks, models, warps, sparse_batches)
}
