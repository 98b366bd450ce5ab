"""Meta-learning: find the weights from which a 1-40-40-1 network learns any sine wave quickly.

MAML (Finn, Abbeel and Levine, 2017) differentiates a few steps of gradient descent with respect to
their start. Implicit MAML (Rajeswaran et al., 2019) ties the inner problem to those weights by a
spring instead, and differentiates its solution.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxopt_lectures as jl

SIZES, TASKS, SHOTS, SPRING = (1, 40, 40, 1), 8, 10, 2.0
SGD = optax.sgd(0.01)


def error(layers: Any, t: jax.Array, y: jax.Array) -> jax.Array:
    hidden = t[:, None]
    for weights, bias in layers[:-1]:
        hidden = jnp.tanh(hidden @ weights + bias)
    return jnp.mean(((hidden @ layers[-1][0] + layers[-1][1])[:, 0] - y) ** 2)


def by_maml(meta: Any, t: jax.Array, y: jax.Array) -> Any:
    return jl.minimize(
        error, meta, jl.Optax(SGD, epochs=3), args=(t, y), derivative=jl.Unrolled()
    ).x


def by_implicit_maml(meta: Any, t: jax.Array, y: jax.Array) -> Any:
    def tied(layers: Any) -> jax.Array:
        stretch = optax.tree.norm(optax.tree.sub(layers, meta), squared=True)
        return error(layers, t, y) + SPRING * stretch / 2

    # The rule assumes a minimum. L-BFGS comes near one, but the Hessian there may be indefinite:
    # damp it, and cap its solve.
    rule = jl.Implicit(max_steps=10, damping=1.0)
    return jl.minimize(tied, meta, jl.LBFGS(tol=1e-3, max_steps=16), derivative=rule).x


def meta_train(adapt: Callable[..., Any], steps: int) -> tuple[float, float]:
    """The error on new tasks after adapting to them, before and after meta-training."""

    def task_error(meta: Any, key: jax.Array) -> jax.Array:
        draws = jax.random.uniform(key, (2 + 2 * SHOTS,))
        t = 10 * draws[2:] - 5
        y = (0.1 + 4.9 * draws[0]) * jnp.sin(t + jnp.pi * draws[1])
        return error(adapt(meta, t[:SHOTS], y[:SHOTS]), t[SHOTS:], y[SHOTS:])

    def meta_error(meta: Any, key: jax.Array, tasks: int = TASKS) -> jax.Array:
        return jax.vmap(task_error, (None, 0))(meta, jax.random.split(key, tasks)).mean()

    start = [
        (jax.random.normal(jax.random.key(k), (m, n)) / m**0.5, jnp.zeros(n))
        for k, (m, n) in enumerate(itertools.pairwise(SIZES))
    ]
    solver = jl.Optax(optax.adam(0.003), epochs=steps)
    found = jl.minimize(meta_error, start, solver, has_key=True, key=jax.random.key(7))
    held_out = jax.jit(lambda meta: meta_error(meta, jax.random.key(99), 200))
    return float(held_out(start)), float(held_out(found.x))


def main(steps: int = 1500) -> list[tuple[float, float]]:
    errors = [meta_train(adapt, steps) for adapt in (by_maml, by_implicit_maml)]
    for name, (before, after) in zip(("MAML", "Implicit MAML"), errors, strict=True):
        print(f"{name}: the error on a new task falls from {before:.2f} to {after:.2f}.")
    return errors


if __name__ == "__main__":
    main()
