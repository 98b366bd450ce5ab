"""Model-predictive control in a `scan`, with warm starts, beside a loop over OSQP.

A chain of masses on springs is brought to rest by limited forces, with limits on its positions. It
is pushed at random, so the active set keeps changing.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import osqp
import scipy.linalg
import scipy.sparse

import jaxopt_lectures as jl
from benchmarks import harness

TICKS, FORCE, REACH = 500, 0.5, 4.0


class Chain:
    """Over the horizon, the states are `coasting` @ state + `steering` @ forces."""

    def __init__(self, masses: int, horizon: int) -> None:
        one, zero = np.eye(masses), np.zeros((masses, masses))
        springs = np.eye(masses, k=1) + np.eye(masses, k=-1) - 2 * one
        rates = np.block([[zero, one, zero], [springs, zero, one], [zero, zero, zero]])
        self.drift, self.push = np.hsplit(scipy.linalg.expm(rates / 2)[: 2 * masses], [2 * masses])
        powers = [np.linalg.matrix_power(self.drift, k) for k in range(horizon + 1)]
        coasting = np.concatenate(powers[1:])
        steering = sum(
            np.kron(np.eye(horizon, k=-k), powers[k] @ self.push) for k in range(horizon)
        )
        is_position = np.arange(len(coasting)) % (2 * masses) < masses
        self.P, self.slope = steering.T @ steering + np.eye(masses * horizon), steering.T @ coasting
        self.moves, self.coasts = steering[is_position], coasting[is_position]
        self.noise = np.random.default_rng(0).normal(0, 0.15, (TICKS, 2 * masses))
        self.start, self.masses = np.repeat([2.0, 0], masses), masses


def ours(chain: Chain, is_warm: bool, start: jax.Array) -> jax.Array:
    def program(state: jax.Array) -> jl.QuadraticProgram:
        G, coast = np.concatenate([chain.moves, -chain.moves]), chain.coasts @ state
        h = REACH + jnp.concatenate([-coast, coast])
        bounds = jl.Bounds(-FORCE, FORCE)
        return jl.QuadraticProgram(chain.P, chain.slope @ state, G=G, h=h, bounds=bounds)

    def tick(carry: Any, noise: jax.Array) -> Any:
        state, last = carry
        plan = jl.solve(program(state), last if is_warm else None)
        force = plan.x[: chain.masses]
        return (chain.drift @ state + chain.push @ force + noise, plan), force

    return jax.lax.scan(tick, (start, jl.solve(program(start))), chain.noise)[1]


def peer(chain: Chain) -> Any:
    solver, limits = osqp.OSQP(), np.full(len(chain.P), FORCE)
    rows = scipy.sparse.csc_matrix(np.concatenate([chain.moves, np.eye(len(limits))]))
    widths = np.concatenate([np.full(len(chain.moves), REACH), limits])
    settings = {"eps_abs": 1e-6, "eps_rel": 1e-6, "verbose": False}
    solver.setup(scipy.sparse.csc_matrix(chain.P), 0 * limits, rows, -widths, widths, **settings)
    shifts = np.concatenate([chain.coasts, 0 * chain.slope])

    def run() -> np.ndarray:
        state, forces = chain.start, []
        for noise in chain.noise:
            shift = shifts @ state
            solver.update(q=chain.slope @ state, l=-widths - shift, u=widths - shift)
            forces.append(solver.solve(raise_error=True).x[: chain.masses].copy())
            state = chain.drift @ state + chain.push @ forces[-1] + noise
        return np.array(forces)

    return run


def row(masses: int, horizon: int) -> list[str]:
    chain = Chain(masses, horizon)
    warm, cold = (
        functools.partial(jax.jit(functools.partial(ours, chain, is_warm)), chain.start)
        for is_warm in (True, False)
    )
    found = harness.race({"peer": peer(chain), "warm": warm, "cold": cold}, patience=0.5)
    return [
        f"{masses} × {horizon}",
        *(f"{1e6 * seconds / TICKS:.0f} µs" for seconds, _ in found.values()),
        f"{found['peer'][0] / found['warm'][0]:.1f}×",
        f"{np.abs(found['warm'][1] - found['peer'][1]).max():.0e}",
    ]


if __name__ == "__main__":
    harness.start(__doc__)
    harness.print_table(
        ["masses × horizon", "OSQP", "warm", "cold", "speed, warm", "difference in force"],
        (row(*size) for size in [(1, 12), (2, 10), (4, 10)]),
    )
