"""Tunes a ridge weight by gradient, through the solve that fits the model.

The outer objective is the error on held-out data, and each of its evaluations runs an inner solve.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lectures as jl

Data = tuple[np.ndarray, np.ndarray]


def make_data(examples: int = 40, features: int = 30) -> tuple[Data, Data]:
    """Barely more training examples than features, so that an unpenalised fit overfits."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6 * examples, features))
    y = X @ rng.normal(size=features) / 3 + rng.normal(size=len(X))
    return (X[:examples], y[:examples]), (X[examples:], y[examples:])


def penalised(weights: jax.Array, ridge: jax.Array, data: Data) -> jax.Array:
    X, y = data
    return jnp.sum((X @ weights - y) ** 2) + ridge * jnp.sum(weights**2)


def held_out_error(log_ridge: jax.Array, training: Data, held_out: Data) -> jax.Array:
    X, y = held_out
    fit = jl.minimize(penalised, jnp.zeros(X.shape[1]), args=(jnp.exp(log_ridge), training))
    return jnp.mean((X @ fit.x - y) ** 2)


def main() -> tuple[float, float]:
    training, held_out = make_data()
    tuned = jl.minimize(held_out_error, 0.0, args=(training, held_out), tol=1e-7)
    ridge = float(jnp.exp(tuned.x))
    print(f"By gradient: ridge {ridge:.3f}, error {tuned.value:.5f}, {tuned.num_evals} solves.")

    grid = np.logspace(-2, 3, 2000)
    weights = jax.vmap(lambda ridge: jl.linear_regression(*training, ridge))(grid)
    errors = np.mean((weights @ held_out[0].T - held_out[1]) ** 2, axis=1)
    best = float(grid[errors.argmin()])
    print(f"On a grid:   ridge {best:.3f}, error {errors.min():.5f}, {len(grid):,} solves.")
    return ridge, best


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
