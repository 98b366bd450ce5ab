"""The distribution of greatest entropy with a given mean and variance, on a grid.

Its form is known: p(t) ∝ exp(−λ₁t − λ₂t²), where the λ are the moments' Lagrange multipliers.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lectures as jl

GRID = np.linspace(-3, 5, 41)


def negative_entropy(p: jax.Array, mean: float, variance: float) -> jax.Array:
    return jnp.sum(p * jnp.log(p))


def moments(p: jax.Array, mean: float, variance: float) -> dict[str, jax.Array]:
    return {
        "total": jnp.sum(p) - 1,
        "mean": p @ GRID - mean,
        "square": p @ GRID**2 - (variance + mean**2),
    }


def main(mean: float = 0.8, variance: float = 0.5) -> tuple[np.ndarray, np.ndarray]:
    uniform = np.full(len(GRID), 1 / len(GRID))
    result = jl.minimize(
        negative_entropy, uniform, args=(mean, variance), eq=moments, bounds=jl.Bounds(0)
    )
    prices = result.multipliers.eq
    known = np.exp(-1 - prices["total"] - prices["mean"] * GRID - prices["square"] * GRID**2)
    print(f"{result.message} It took {result.num_steps} steps.")
    print(f"λ₂ is {prices['square']:.4f}; for a Gaussian on the whole line, {0.5 / variance:.4f}.")
    print(f"p differs from its known form by at most {np.abs(result.x - known).max():.0e}.")
    return np.asarray(result.x), known


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
