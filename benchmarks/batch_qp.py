"""A batch of small quadratic programs, beside vmapped qpax."""

import functools
import multiprocessing
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qpax

import jaxopt_lectures as jl
from benchmarks.harness import print_table, race, start

COUNT, VARIABLES, INEQUALITIES, EQUALITIES = 1024, 16, 32, 4


def random_programs() -> tuple[jax.Array, ...]:
    """P, q, A, b, G and h, for strictly convex programs with an interior."""
    rng = np.random.default_rng(0)
    root, A, G = (
        rng.normal(size=(COUNT, rows, VARIABLES)) for rows in (VARIABLES, EQUALITIES, INEQUALITIES)
    )
    q, inside = rng.normal(size=(2, COUNT, VARIABLES))
    P = root @ root.mT / VARIABLES + np.eye(VARIABLES) / 10
    b = np.einsum("kij,kj->ki", A, inside)
    h = np.einsum("kij,kj->ki", G, inside) + rng.uniform(0.1, 1, (COUNT, INEQUALITIES))
    return tuple(map(jnp.asarray, (P, q, A, b, G, h)))


@jax.vmap
def kkt_error(data: tuple[jax.Array, ...], x: jax.Array, y: jax.Array, z: jax.Array) -> jax.Array:
    P, q, A, b, G, h = data
    slack = h - G @ x
    parts = [P @ x + q + A.T @ y + G.T @ z, A @ x - b, jnp.minimum(slack, 0), z * slack]
    return jnp.max(jnp.abs(jnp.concatenate([*parts, jnp.minimum(z, 0)])))


def ours(data: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    result = jl.solve_batch(jl.QuadraticProgram(*map(jl.each, data)))
    return result.x, result.multipliers.eq, result.multipliers.ineq


@jax.jit
@jax.vmap
def peer(data: tuple[jax.Array, ...]) -> Any:
    x, _, z, y, *_ = qpax.solve_qp(*data)
    return x, y, z


def measure(
    contenders: dict[str, Any], data: tuple[jax.Array, ...]
) -> dict[str, tuple[float, float]]:
    """Each one's time and largest KKT error."""
    found = race({name: functools.partial(solve, data) for name, solve in contenders.items()})
    return {name: (t, float(kkt_error(data, *out).max())) for name, (t, out) in found.items()}


def measure_peer() -> dict[str, tuple[float, float]]:
    """In a process of its own, with more threads: with few, its batched LAPACK calls deadlock."""
    os.environ["NPROC"] = str(max(8, os.cpu_count() or 1))
    return measure({"qpax": peer}, random_programs())


if __name__ == "__main__":
    start(__doc__)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        found = pool.apply(measure_peer)
    found |= measure({"`solve_batch`": ours, "inside `jit`": jax.jit(ours)}, random_programs())
    print_table(
        ["solver", "time", "speed", "largest KKT error"],
        (
            [name, f"{t:.3f} s", f"{found['qpax'][0] / t:.2f}×", f"{error:.0e}"]
            for name, (t, error) in found.items()
        ),
    )
