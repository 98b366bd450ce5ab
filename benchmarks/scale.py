"""How the multi-start workload grows, and what watching or saving a run costs."""

import contextlib
import io
import os
import signal
import tempfile
import threading
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_lectures as jl
from benchmarks.harness import in_fresh_process, peak_mebibytes, print_table, race, start


def rosenbrock(x: jax.Array) -> jax.Array:
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def starts(count: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(-2, 2, (count, 10))


def solve(points: np.ndarray, **keywords: Any) -> jax.Array:
    return jl.multistart(jl.Objective(rosenbrock), points, jl.BFGS(tol=1e-6), **keywords).runs.x


def added_memory(keywords: dict[str, Any]) -> float:
    """The starts and the results included, over a process that has solved 4,096."""
    with contextlib.redirect_stderr(io.StringIO()):
        solve(starts(4096), **keywords).block_until_ready()
        before = peak_mebibytes()
        solve(starts(200_000), **keywords).block_until_ready()
    return peak_mebibytes() - before


def saved(points: np.ndarray) -> jax.Array:
    with tempfile.TemporaryDirectory() as folder:
        return solve(points, checkpoint=folder)


def wait_for_interrupt(delay: float) -> float:
    """In one endless solve, `delay` seconds after its first step."""
    sent = []
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.

    def interrupt() -> None:
        sent.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGINT)

    timer = threading.Timer(delay, interrupt)
    with contextlib.suppress(KeyboardInterrupt):
        jl.minimize(
            rosenbrock,
            jnp.zeros(1000),
            jl.Optax(optax.adam(1e-7), max_steps=10**9),
            callback=lambda _: timer.ident or timer.start(),
        )
    return time.perf_counter() - sent[0]


if __name__ == "__main__":
    start(__doc__)
    memory = [f"{in_fresh_process(added_memory, k):.0f} MiB" for k in ({}, {"progress": True})]
    print_table(["200,000 starts add", "with `progress`"], [memory])
    few, many, most = starts(20_000), starts(200_000), starts(2_000_000)
    with contextlib.redirect_stderr(io.StringIO()):
        times = race(
            {
                "20,000 starts": lambda: solve(few),
                "200,000 starts": lambda: solve(many),
                "those with `progress`": lambda: solve(many, progress=True),
                "those with `checkpoint`": lambda: saved(many),
                "2,000,000 starts": lambda: solve(most),
                "these with `progress`": lambda: solve(most, progress=True),
                "these with `checkpoint`": lambda: saved(most),
            }
        )
    print_table(["run", "seconds"], [[name, f"{t:.2f}"] for name, (t, _) in times.items()])
    wait = max(map(wait_for_interrupt, np.linspace(1, 1.25, 8)))
    print(f"Ctrl-C was answered in {wait:.2f} s at most.")
