"""Fits blended emission lines to photon counts, with error bars.

Usage: python examples/fitted_spectrum.py [picture.png]
"""

import sys

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxopt_lectures as jl

WAVELENGTHS = np.linspace(6510, 6620, 220)
TRUTH = jl.em.SpectrumParams(
    centres=np.array([6548.0, 6563.0, 6583.0]),
    widths=np.array([4.0, 6.0, 4.0]),
    fluxes=np.array([800.0, 5000.0, 2400.0]),
    continuum=12.0,
)


def main(picture: str = "fitted_spectrum.png") -> float:
    rates = jl.em.Spectrum(WAVELENGTHS, 0 * WAVELENGTHS, 3).expected(TRUTH).sum(axis=1)
    counts = np.random.default_rng(0).poisson(rates)

    problem = jl.em.Spectrum(WAVELENGTHS, counts, num_lines=3)
    fit = jl.solve(problem).x
    errors = jl.standard_errors(problem, fit)
    for line in zip(fit.centres, errors.centres, fit.fluxes, errors.fluxes, strict=True):
        print("{:.1f} ± {:.1f} Å: {:.0f} ± {:.0f} photons".format(*line))

    figure, parts = Figure(figsize=(8, 4), layout="constrained"), problem.expected(fit)
    axes = figure.subplots()
    axes.step(WAVELENGTHS, counts, "0.6", where="mid")
    axes.plot(WAVELENGTHS, parts, "--")
    axes.plot(WAVELENGTHS, parts.sum(axis=1), "k")
    axes.set(xlabel="wavelength (Å)", ylabel="photons in a bin")
    figure.savefig(picture)
    return max(np.max(np.abs(a - b) / e) for a, b, e in zip(fit, TRUTH, errors, strict=True))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main(*sys.argv[1:2])
