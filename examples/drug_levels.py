"""Fits an ODE model of a drug in the blood to each of many patients, with error bars.

The gut passes a dose to the blood, from which an enzyme that can saturate removes it.

Usage: python examples/drug_levels.py
"""

import time

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lectures as jl

HOURS = np.array([0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 10, 12, 16, 20, 24])
TYPICAL = {"absorption": 1.0, "capacity": 1.2, "saturation": 4.0}
NOISE = 0.05


def change(t: jax.Array, amounts: jax.Array, p: dict[str, jax.Array]) -> jax.Array:
    gut, blood = amounts
    absorbed, removed = p["absorption"] * gut, p["capacity"] * blood / (p["saturation"] + blood)
    return jnp.stack([-absorbed, absorbed - removed])


def level(p: dict[str, jax.Array], hours: jax.Array, dose: jax.Array) -> jax.Array:
    return diffrax.diffeqsolve(
        diffrax.ODETerm(change),
        diffrax.Tsit5(),
        t0=0.0,
        t1=hours[-1],
        dt0=0.1,
        y0=jnp.stack([dose, 0.0]),
        args=p,
        saveat=diffrax.SaveAt(ts=hours),
        stepsize_controller=diffrax.PIDController(rtol=1e-7, atol=1e-9),
    ).ys[:, 1]


def main(patients: int = 2000) -> float:
    rng = np.random.default_rng(0)
    truth = {name: value * rng.lognormal(0, 0.2, patients) for name, value in TYPICAL.items()}
    doses = rng.choice([8.0, 12.0, 16.0], patients)
    levels = jax.vmap(level, (0, None, 0))(truth, HOURS, doses)
    levels += NOISE * rng.normal(size=levels.shape)

    begin = time.perf_counter()
    fits = jl.curve_fit(
        level,
        HOURS,
        jl.each(levels),
        TYPICAL,
        args=(jl.each(doses),),
        sigma=NOISE,
        absolute_sigma=True,
        bounds=jl.Bounds(0.01, None),
        tol=1e-2,  # On the gradient of ½χ², and so a small part of an error bar.
    )
    print(f"{patients:,} fits in {time.perf_counter() - begin:.1f} s, compilation included.")
    print(fits.message)
    covered = []
    for name, values in fits.x.items():
        errors = fits.standard_errors[name]
        covered.append(np.mean(fits.success & (abs(values - truth[name]) < errors)))
        first = f"{values[0]:.3f} ± {errors[0]:.3f} (truly {truth[name][0]:.3f})"
        print(f"{name}: {first} in the first patient; {covered[-1]:.1%} lie within their error.")
    return float(np.mean(covered))


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
