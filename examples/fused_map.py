"""Fuses four biased, noisy and partial surveys into one map with its uncertainty.

Usage: python examples/fused_map.py [picture.png]
"""

import sys

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxopt_lectures as jl

BIAS, NOISE = np.array([1.5, -2.0, 0.8, -0.3]), np.array([0.15, 0.3, 0.25, 1.5])


def main(picture: str = "fused_map.png") -> tuple[float, float]:
    east, north = np.meshgrid(*[np.linspace(-1, 1, 80)] * 2)
    truth = 2 * np.sin(4 * east) * np.cos(3 * north) + north
    covers = np.array([east < 0.3, east + north > -0.3, north < 0.1, east**2 + north**2 < 1.5])
    errors = BIAS + NOISE * np.random.default_rng(0).normal(size=(80, 80, 4))
    readings = np.where(covers, truth + np.moveaxis(errors, 2, 0), np.nan)

    problem = jl.em.SourceFusion(readings)
    fit = jl.solve(problem)
    fused, plain = problem.posterior(fit.x), np.nanmean(readings, axis=0)
    off = [float(np.mean((found - truth) ** 2) ** 0.5) for found in (plain, fused.mean)]
    print(f"Biases {np.round(fit.x.bias, 2)} and noise {np.round(fit.x.noise, 2)}.")
    print(f"The plain mean is off by {off[0]:.2f}, and the fused map by {off[1]:.2f}.")

    maps = {f"survey {index}": values for index, values in enumerate(readings)}
    maps |= {"truth": truth, "plain mean": plain, "fused": fused.mean}
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    panels = figure.subplots(2, 4, subplot_kw={"xticks": [], "yticks": []}).ravel()
    for axes, (name, values) in zip(panels, maps.items(), strict=False):
        axes.imshow(values, vmin=-4, vmax=4)
        axes.set_title(name)
    figure.colorbar(panels[-1].imshow(np.sqrt(fused.covariance), cmap="Greys", vmin=0))
    panels[-1].set_title("standard deviation")
    figure.savefig(picture)
    return off[0], off[1]


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main(*sys.argv[1:2])
