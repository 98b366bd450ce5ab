"""Model-predictive control of a fleet of carts: one batch of quadratic programs at every tick.

Each cart must stop at the origin, with a limited force and under a speed limit. Each plan
is a warm start for the next, which mostly needs no interior-point step at all.
"""

import jax
import numpy as np

import jaxopt_lectures as jl

TICK, HORIZON, FORCE, SPEED = 0.25, 12, 1.0, 1.5
DRIFT, PUSH = np.array([[1, TICK], [0, 1]]), np.array([TICK**2 / 2, TICK])

# The planned states (position, speed) are COASTING @ state + STEERING @ forces.
COASTING = np.concatenate([np.linalg.matrix_power(DRIFT, t + 1) for t in range(HORIZON)])
STEERING = np.zeros((2 * HORIZON, HORIZON))
for t in range(HORIZON):
    STEERING[2 * t :, t] = np.concatenate([PUSH, COASTING @ PUSH])[: 2 * (HORIZON - t)]


def plan(states: np.ndarray, last: jl.Result | None) -> jl.Result:
    """Minimise ½‖planned states‖² + ‖forces‖²/20. Only q and h differ between the carts."""
    coast = states @ COASTING.T
    return jl.solve_batch(
        jl.QuadraticProgram(
            P=STEERING.T @ STEERING + np.eye(HORIZON) / 10,
            q=jl.each(coast @ STEERING),
            G=np.concatenate([STEERING[1::2], -STEERING[1::2]]),
            h=jl.each(np.concatenate([SPEED - coast[:, 1::2], SPEED + coast[:, 1::2]], axis=1)),
            bounds=jl.Bounds(-FORCE, FORCE),
        ),
        last,
    )


def main(carts: int = 256, ticks: int = 60) -> tuple[float, float, float]:
    states, fastest = np.random.default_rng(0).uniform([-5, -1], [5, 1], (carts, 2)), 0.0
    plans, steps = None, []
    for _ in range(ticks):
        plans = plan(states, plans)
        steps.append(plans.num_steps.mean())
        assert plans.success.all(), plans.message
        states = states @ DRIFT.T + np.outer(plans.x[:, 0], PUSH)
        fastest = max(fastest, np.abs(states[:, 1]).max())
    farthest = np.abs(states).max()
    print(f"{carts} carts end within {farthest:.0e} of rest; the top speed was {fastest:.6f}.")
    print(f"A plan took {steps[0]:.1f} steps from cold, and {np.mean(steps[1:]):.2f} when warm.")
    return farthest, fastest, np.mean(steps[1:]) / steps[0]


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
