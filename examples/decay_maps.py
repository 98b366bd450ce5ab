"""Fits a decay to every pixel of a synthetic image series, and draws the parameter maps.

Usage: python examples/decay_maps.py [picture.png]
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jaxopt_lectures as jl

TIMES = np.linspace(0, 8, 32)
NOISE = 0.03


def decay(p: dict[str, jax.Array], t: jax.Array) -> jax.Array:
    return p["amplitude"] * jnp.exp(-t / p["lifetime"]) + p["background"]


def simulate(side: int) -> tuple[np.ndarray, np.ndarray]:
    """A curve for each pixel, one of them dead, and the true lifetimes."""
    across, down = (axis.reshape(-1, 1) for axis in np.meshgrid(*[np.linspace(-1, 1, side)] * 2))
    spots = np.sin(5 * across) * np.sin(5 * down) > 0.5
    truth = {
        "amplitude": 0.4 + np.exp(-2 * (across**2 + down**2)),
        "lifetime": np.where(spots, 2.5, 1.2 + 0.4 * across),
        "background": 0.1,
    }
    curves = decay(truth, TIMES) + NOISE * np.random.default_rng(0).normal(size=(side**2, 32))
    return np.array(curves.at[side**2 // 3].set(np.nan)), truth["lifetime"].ravel()


def main(picture: str = "decay_maps.png", side: int = 256) -> float:
    curves, lifetimes = simulate(side)
    guess = {"amplitude": 1.0, "lifetime": 1.0, "background": 0.0}
    bounds = jl.Bounds({"amplitude": 0, "lifetime": 0.05, "background": 0}, 20)
    begin = time.perf_counter()
    fits = jl.curve_fit(
        decay, TIMES, jl.each(curves), guess, sigma=NOISE, absolute_sigma=True, bounds=bounds
    )
    good, error = np.asarray(fits.success), fits.standard_errors["lifetime"]
    covered = np.mean((np.abs(fits.x["lifetime"] - lifetimes) < error)[good])
    print(f"{side**2:,} fits in {time.perf_counter() - begin:.1f} s, compilation included.")
    print(fits.message)
    print(f"{covered:.1%} of the lifetimes lie within one standard error of the truth.")

    maps = {name: fits.x[name] for name in guess} | {"standard error of the lifetime": error}
    figure = Figure(figsize=(9, 7.5), layout="constrained")
    for axes, (name, values) in zip(figure.subplots(2, 2).flat, maps.items(), strict=True):
        figure.colorbar(axes.imshow(np.where(good, values, np.nan).reshape(side, side)))
        axes.set(title=name, xticks=[], yticks=[])
    figure.savefig(picture)
    print(f"Drew the maps in {picture}.")
    return float(covered)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main(*sys.argv[1:2])
