"""A deep equilibrium model (Bai, Kolter and Koltun, 2019) learns to tell two spirals apart.

Its hidden state is the fixed point z = tanh(Wz + Ux + b). The gradient comes from that equation
alone, so it needs no memory of the iterations that found z.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_lectures as jl

WIDTH = 24


def cell(z: jax.Array, W: jax.Array, drive: jax.Array) -> jax.Array:
    return jnp.tanh(W @ z + drive)


def score(params: dict[str, jax.Array], point: jax.Array) -> jax.Array:
    W = 0.9 * params["W"] / jnp.linalg.norm(params["W"])  # A contraction has one fixed point.
    z = jl.fixed_point(cell, jnp.zeros(WIDTH), args=(W, params["U"] @ point + params["b"])).x
    return params["v"] @ z


def main(steps: int = 600) -> float:
    rng = np.random.default_rng(0)
    radii, labels = np.linspace(0.3, 2, 128), np.arange(128) % 2.0
    angles = 3 * radii + np.pi * labels
    points = radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    shapes = {"W": (WIDTH, WIDTH), "U": (WIDTH, 2), "b": (WIDTH,), "v": (WIDTH,)}
    scores = jax.vmap(score, (None, 0))

    def loss(params: dict[str, jax.Array]) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(scores(params, points), labels).mean()

    start = {name: jnp.asarray(rng.normal(size=shape)) for name, shape in shapes.items()}
    trained = jl.minimize(loss, start, jl.Optax(optax.adam(0.05), epochs=steps))
    accuracy = float(np.mean((scores(trained.x, points) > 0) == labels))
    print(f"The loss is {trained.value:.3f}, and {accuracy:.0%} of the points are on their side.")
    return accuracy


if __name__ == "__main__":
    main()
