"""The shortest path between round obstacles. Each way round is a local minimum, so start often."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lectures as jl

START, GOAL, WAYPOINTS = np.array([0.0, 0.0]), np.array([10.0, 0.0]), 12
CENTRES, RADII = (
    np.array([[2.5, 0.3], [5.0, -0.9], [7.5, 0.6], [5.0, 2.2]]),
    np.array([1, 1.2, 1, 1]),
)


def whole_path(waypoints: jax.Array) -> jax.Array:
    return jnp.concatenate([START[None], waypoints, GOAL[None]])


def effort(waypoints: jax.Array) -> jax.Array:
    """Least for a short path in even strides."""
    return jnp.sum(jnp.diff(whole_path(waypoints), axis=0) ** 2)


def intrusions(waypoints: jax.Array) -> jax.Array:
    """Positive where a waypoint, or the middle of a stride, is inside an obstacle."""
    path = whole_path(waypoints)
    points = jnp.concatenate([waypoints, (path[1:] + path[:-1]) / 2])
    return RADII**2 - jnp.sum((points[:, None] - CENTRES) ** 2, axis=-1)


def main(count: int = 64) -> jl.MultistartResult:
    along = np.linspace(0, 1, WAYPOINTS + 2)[1:-1]
    waves = np.sin(np.pi * np.outer([1, 2, 3], along))
    sideways = np.random.default_rng(0).normal(size=(count, 3)) @ waves
    starts = START + along[:, None] * (GOAL - START) + sideways[..., None] * [0, 1]

    best = jl.multistart(jl.Objective(effort, ineq=intrusions), starts)
    efforts = np.unique(np.round(best.runs.value[best.runs.success], 4))
    length = np.linalg.norm(np.diff(whole_path(best.x), axis=0), axis=1).sum()
    print(best.runs.message)
    print(f"They found {len(efforts)} routes. The best is {length:.3f} long.")
    return best


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
