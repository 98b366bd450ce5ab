"""One large problem: logistic regression on 20,000 × 200, beside Optimistix and SciPy.

Each peer runs at the loosest power of ten of its tolerance that brings the gradient below 1e-6.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import scipy.optimize
from jax import lax

import jaxopt_lectures as jl
from benchmarks import harness

TOL = 1e-6
Data = tuple[jax.Array, jax.Array]


def loss(weights: jax.Array, data: Data) -> jax.Array:
    features, signs = data
    return jnp.mean(jax.nn.softplus(-signs * (features @ weights))) + 5e-5 * jnp.sum(weights**2)


value_and_gradient = jax.jit(jax.value_and_grad(loss))


def make_data(rows: int = 20_000, columns: int = 200) -> Data:
    """Features whose scales span a decade, and labels from a planted model."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(rows, columns)) * np.logspace(0, -1, columns)
    logits = features @ rng.normal(size=columns) / 3 + rng.logistic(size=rows)
    return jnp.asarray(features), jnp.asarray(np.sign(logits))


def largest_gradient(weights: jax.Array, data: Data) -> float:
    return float(jnp.max(jnp.abs(value_and_gradient(weights, data)[1])))


def with_scipy(start: jax.Array, data: Data, tol: float) -> np.ndarray:
    return scipy.optimize.minimize(
        lambda weights: jax.device_get(value_and_gradient(weights, data)),
        np.asarray(start),
        jac=True,
        method="L-BFGS-B",
        options={"gtol": tol, "ftol": 0},
    ).x


@functools.partial(jax.jit, static_argnums=2)
def with_optimistix(start: jax.Array, data: Data, tol: float) -> jax.Array:
    return optx.minimise(loss, optx.LBFGS(tol, tol), start, data, max_steps=2000, throw=False).value


@jax.jit
def evaluations_alone(start: jax.Array, data: Data, count: jax.Array) -> jax.Array:
    def descend(_: jax.Array, weights: jax.Array) -> jax.Array:
        value, gradient = value_and_gradient(weights, data)
        return weights - value * gradient

    return lax.fori_loop(0, count, descend, start)


def tuned(peer: Callable[..., jax.Array], start: jax.Array, data: Data) -> Callable[[], jax.Array]:
    runs = [functools.partial(peer, start, data, 10.0**-digits) for digits in range(2, 13)]
    return next((run for run in runs if largest_gradient(run(), data) <= TOL), runs[-1])


def main() -> None:
    harness.start(__doc__)
    data = make_data()
    start = jnp.zeros(data[0].shape[1])
    ours = functools.partial(jl.minimize, loss, start, jl.LBFGS(tol=TOL), args=(data,))
    count = ours().num_evals
    peers = {
        "SciPy L-BFGS-B": tuned(with_scipy, start, data),
        "Optimistix L-BFGS": tuned(with_optimistix, start, data),
    }
    floor = f"its {count} evaluations alone"
    results = harness.race(
        peers | {"`LBFGS`": lambda: ours().x, floor: lambda: evaluations_alone(start, data, count)}
    )
    fastest = min(results[name][0] for name in peers)
    harness.print_table(
        ["call", "seconds", "speed", "gradient"],
        [
            (
                name,
                f"{seconds:.4f}",
                f"{fastest / seconds:.2f}×",
                "" if name == floor else f"{largest_gradient(weights, data):.1e}",
            )
            for name, (seconds, weights) in results.items()
        ],
    )


if __name__ == "__main__":
    main()
