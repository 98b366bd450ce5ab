"""Trains a layer whose output is the solution of a quadratic program.

The layer projects its input onto a polygon. It sees only inputs and their projections, and learns
the polygon's sides by gradient descent through the solves.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_lectures as jl


def layer(polygon: dict[str, Any], inputs: jax.Array) -> jax.Array:
    """For each input v, the x with Gx ≤ h that minimises ½‖x − v‖²."""
    normals = jnp.stack([jnp.cos(polygon["angles"]), jnp.sin(polygon["angles"])], axis=1)
    program = jl.QuadraticProgram(np.eye(2), jl.each(-inputs), G=normals, h=polygon["distances"])
    return jl.solve_batch(program).x


def loss(polygon: dict[str, Any], inputs: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.mean((layer(polygon, inputs) - targets) ** 2)


def main(steps: int = 300) -> float:
    truth = {"angles": np.array([0.3, 1.9, 2.8, 4.6]), "distances": np.array([1, 0.6, 1.4, 0.8])}
    polygon = {"angles": jnp.arange(4.0) * np.pi / 2, "distances": jnp.ones(4)}
    inputs = 2 * jax.random.normal(jax.random.key(0), (64, 2))
    targets, adam = layer(truth, inputs), optax.adam(0.03)

    @jax.jit
    def step(polygon: Any, state: Any) -> Any:
        value, gradient = jax.value_and_grad(loss)(polygon, inputs, targets)
        updates, state = adam.update(gradient, state)
        return optax.apply_updates(polygon, updates), state, value

    state = adam.init(polygon)
    for done in range(steps):
        polygon, state, value = step(polygon, state)
        if done % 50 == 0:
            print(f"step {done:3}: loss {value:.1e}")
    error = max(float(np.abs(polygon[name] - truth[name]).max()) for name in truth)
    print(f"The sides are right to {error:.0e}.")
    return error


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
