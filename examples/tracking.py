"""Tracks a moving target through noise and a blackout, and learns how noisy the sensor is.

Usage: python examples/tracking.py [picture.png]
"""

import sys

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxopt_lectures as jl

# The state is the position and the velocity, and the sensor sees the position.
GUESS = jl.em.StateSpaceParams(
    transition=np.eye(4) + np.eye(4, k=2),
    transition_cov=np.diag([0, 0, 1.0, 1.0]),
    observation=np.eye(2, 4),
    observation_cov=np.eye(2),
    initial_mean=np.zeros(4),
    initial_cov=1e4 * np.eye(4),
)


def main(picture: str = "tracking.png") -> tuple[float, float]:
    rng = np.random.default_rng(3)
    truth = np.cumsum(np.cumsum(0.2 * rng.normal(size=(150, 2)), axis=0), axis=0)
    readings = truth + 4 * rng.normal(size=truth.shape)
    readings[70:90] = np.nan

    problem = jl.em.StateSpace(readings, 4, learn=("transition_cov", "observation_cov"))
    fit = jl.solve(problem, GUESS, tol=1e-8)
    track = problem.posterior(fit.x)
    errors = [float(np.nanmean((y - truth) ** 2) ** 0.5) for y in (readings, track.mean[:, :2])]
    print(f"The sensor's noise is {np.sqrt(np.diag(fit.x.observation_cov)).round(1)}, and truly 4.")
    print(f"The readings are off by {errors[0]:.1f}, and the track by {errors[1]:.1f}.")

    figure = Figure(figsize=(9, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(*readings.T, ".", color="0.6", label="readings")
    left.plot(*truth.T, "k", label="truth")
    left.plot(*track.mean[:, :2].T, "C3", label="smoothed")
    left.legend()
    band = 2 * np.sqrt(track.covariance[:, 0, 0])
    right.fill_between(range(150), -band, band, alpha=0.3)
    right.plot(track.mean[:, 0] - truth[:, 0], "C3")
    right.set(xlabel="step", title="error in x, and two standard deviations")
    figure.savefig(picture)
    return errors[0], errors[1]


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main(*sys.argv[1:2])
