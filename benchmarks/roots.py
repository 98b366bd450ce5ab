"""A million bracketed roots beside SciPy, and an equilibrium layer beside Optimistix."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from scipy.optimize import elementwise

import jaxopt_lectures as jl
from benchmarks import harness

ORBITS, EXAMPLES, WIDTH = 1_000_000, 32, 32


def kepler(anomaly: Any, mean: Any, eccentricity: Any, library: Any = jnp) -> Any:
    return anomaly - eccentricity * library.sin(anomaly) - mean


def bracketed_roots() -> None:
    orbits = np.random.default_rng(0).uniform(0, [[np.pi], [0.99]], (2, ORBITS))
    args = tuple(orbits.astype(jnp.result_type(float)))
    in_numpy, ends = functools.partial(kepler, library=np), np.array([0, 4], args[0].dtype)
    found = harness.race(
        {
            "SciPy": lambda: elementwise.find_root(in_numpy, tuple(ends), args=args).x,
            "`root`": lambda: jl.root(kepler, bracket=(0, 4), args=jl.each(args)).x,
        }
    )
    harness.print_table(
        ["Kepler's equation by", "time", "speed", "largest residual"],
        (
            [
                name,
                f"{1000 * seconds:.0f} ms",
                f"{found['SciPy'][0] / seconds:.1f}×",
                f"{np.abs(in_numpy(np.asarray(x), *args)).max():.0e}",
            ]
            for name, (seconds, x) in found.items()
        ),
    )


def layer(z: jax.Array, args: Any) -> jax.Array:
    weights, inputs = args
    return jnp.tanh(weights @ z + inputs)


def ours(*args: jax.Array) -> jax.Array:
    return jl.fixed_point(layer, jnp.zeros(WIDTH), args=(args,)).x


def peer(*args: jax.Array) -> jax.Array:
    solver = optx.FixedPointIteration(*[harness.by_precision(1e-12, 1e-6)] * 2)
    return optx.fixed_point(layer, solver, jnp.zeros(WIDTH), args, throw=False).value


def unrolled(*args: jax.Array) -> jax.Array:
    return jax.lax.fori_loop(0, 300, lambda _, z: layer(z, args), jnp.zeros(WIDTH))


def equilibrium_layer() -> None:
    rng = np.random.default_rng(0)
    weights, inputs = rng.normal(size=(WIDTH, WIDTH)), rng.normal(size=(EXAMPLES, WIDTH))
    data = jnp.asarray(0.9 * weights / np.linalg.norm(weights, 2)), jnp.asarray(inputs)

    def step(solve: Any) -> Any:
        gradient = jax.grad(lambda *data: jnp.sum(jax.vmap(solve, (None, 0))(*data) ** 2))
        return functools.partial(jax.jit(gradient), *data)

    exact = step(unrolled)()
    found = harness.race({"Optimistix": step(peer), "`fixed_point`": step(ours)})
    harness.print_table(
        ["the layer by", "time", "speed", "error of the gradient"],
        (
            [
                name,
                f"{1000 * seconds:.2f} ms",
                f"{found['Optimistix'][0] / seconds:.1f}×",
                f"{np.abs(gradient - exact).max() / np.abs(exact).max():.0e}",
            ]
            for name, (seconds, gradient) in found.items()
        ),
    )


if __name__ == "__main__":
    harness.start(__doc__)
    bracketed_roots()
    equilibrium_layer()
