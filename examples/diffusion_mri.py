"""Maps of diffusion and perfusion from a simulated MRI volume, in one call.

Each voxel follows the two-compartment model of Le Bihan et al. (1988). A mask leaves out the air,
some samples are lost to motion, and every voxel is fitted from several starts.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lectures as jl

B_VALUES = np.array([0, 5, 10, 20, 30, 45, 60, 80, 110, 150, 200, 300, 400, 600, 800, 1000.0])
NOISE = 0.005
GUESS = {"signal": 1.0, "fraction": 0.1, "diffusion": 1e-3, "perfusion": 0.02}
LOWER = {"fraction": 0, "diffusion": 0, "perfusion": 5e-3}
UPPER = {"fraction": 0.5, "diffusion": 4e-3, "perfusion": 0.2}


def decay(p: dict[str, Any], b: Any, library: Any = jnp) -> Any:
    tissue, blood = (library.exp(-b * p[rate]) for rate in ("diffusion", "perfusion"))
    return p["signal"] * ((1 - p["fraction"]) * tissue + p["fraction"] * blood)


def scan(side: int) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """The volume, with the samples along its last axis; the mask; and the true maps."""
    rng, (x, y, z) = np.random.default_rng(0), np.mgrid[(slice(-1, 1, side * 1j),) * 3]
    is_lesion, mask = (x - 0.3) ** 2 + y**2 + z**2 < 0.15, x**2 + y**2 + z**2 < 0.9
    truth = {
        "signal": 1.0 * mask,
        "fraction": np.where(is_lesion, 0.25, 0.12),
        "diffusion": np.where(is_lesion, 6e-4, 1.2e-3),
        "perfusion": 0.03 + 0.01 * y,
    }
    volume = decay({name: own[..., None] for name, own in truth.items()}, B_VALUES, np)
    volume += rng.normal(0, NOISE, volume.shape)
    return np.where(rng.random(volume.shape) < 0.02, np.nan, volume), mask, truth


def fit(volume: np.ndarray, mask: np.ndarray, starts: int | None = 3) -> jl.FitResult:
    options = {"absolute_sigma": True, "nan_policy": "omit", "bounds": jl.Bounds(LOWER, UPPER)}
    voxels = jl.each(volume, axes=3)
    return jl.curve_fit(decay, B_VALUES, voxels, GUESS, NOISE, where=mask, starts=starts, **options)


def main(side: int = 32) -> tuple[float, float]:
    volume, mask, truth = scan(side)
    fits = fit(volume, mask)
    print(fits.report())
    misses = np.abs(fits.x["diffusion"] - truth["diffusion"]) / fits.standard_errors["diffusion"]
    covered = float(np.mean(misses[fits.success] < 1))
    print(f"\nThe map has the shape {misses.shape}, and {covered:.1%} of its error bars cover.")
    return float(fits.success[mask].mean()), covered


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
