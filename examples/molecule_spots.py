"""Locates single molecules from a few hundred photons each.

Each is a Gaussian spot on 7 × 7 pixels with Poisson noise, many of whose counts are zero. Maximum
likelihood reaches the Cramér–Rao bound there (Smith, Joseph, Rieger and Lidke, 2010).
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lectures as jl

PIXELS = np.mgrid[-3.0:4, -3.0:4]
TRUTH = {"background": 0.8, "photons": 400.0, "width": 1.1, "x": 0.2, "y": -0.3}
GUESS = {"background": 1.0, "photons": 300.0, "width": 1.0, "x": 0.0, "y": 0.0}
LOWER = {"background": 1e-3, "photons": 0, "width": 0.3}


def spot(p: dict[str, Any], pixels: Any, library: Any = jnp) -> Any:
    squares = ((pixels[0] - p["x"]) ** 2 + (pixels[1] - p["y"]) ** 2) / p["width"] ** 2
    return p["background"] + p["photons"] * library.exp(-squares / 2) / (
        2 * np.pi * p["width"] ** 2
    )


def record(count: int) -> np.ndarray:
    return (
        np.random.default_rng(0).poisson(spot(TRUTH, PIXELS, np), (count, 7, 7)).astype(np.uint16)
    )


def fit(frames: np.ndarray, noise: str = "poisson") -> jl.FitResult:
    return jl.curve_fit(spot, PIXELS, jl.each(frames), GUESS, noise=noise, bounds=jl.Bounds(LOWER))


def main(count: int = 20_000) -> tuple[float, float]:
    frames, problem = record(count), jl.CurveFit(spot, PIXELS, spot(TRUTH, PIXELS), noise="poisson")
    bound = jl.standard_errors(problem, TRUTH)["x"]
    fits = fit(frames)
    print(fits.report())
    ratios = [float(own.x["x"].std() / bound) for own in (fits, fit(frames, "gaussian"))]
    print(f"\nThe Cramér–Rao bound on x is {bound:.4f} pixels.")
    print(f"The fits scatter {ratios[0]:.2f} times that, and least squares {ratios[1]:.2f}.")
    return float(fits.success.mean()), ratios[0]


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
