"""The minimum residual method (Paige and Saunders, 1975), for a symmetric, indefinite operator."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.linalg.products import dot, norm


def minres(
    operator: Callable[[jax.Array], jax.Array],
    rhs: jax.Array,
    tol: float,
    max_steps: int | None = None,
) -> jax.Array:
    """Runs to a residual of `tol`·‖rhs‖, or for `max_steps` products: by default 10n.

    Lanczos vectors v make the operator tridiagonal, Givens rotations make that triangular, and x
    moves along the directions w that this leaves. Each pair holds the last but one, and the last.
    """

    def iterate(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        count, residual, x, beta, (v0, v1), (w0, w1), (cos0, cos1), (sin0, sin1) = carry
        image = operator(v1) - beta * v0
        alpha = dot(v1, image)
        image -= alpha * v1
        next_beta = norm(image)
        pivot = cos1 * alpha - cos0 * sin1 * beta
        length = jnp.hypot(pivot, next_beta)
        length = jnp.where(length == 0, jnp.inf, length)  # A singular operator ends the iteration.
        cos, sin = pivot / length, next_beta / length
        w = (v1 - (sin1 * alpha + cos0 * cos1 * beta) * w1 - sin0 * beta * w0) / length
        v = image / jnp.where(next_beta > 0, next_beta, 1)
        pairs = (v1, v), (w1, w), (cos1, cos), (sin1, sin)
        return count + 1, -sin * residual, x + cos * residual * w, next_beta, *pairs

    max_steps = max_steps or 10 * rhs.size
    size, zeros = norm(rhs), jnp.zeros_like(rhs)
    zero, one = jnp.zeros_like(size), jnp.ones_like(size)
    first = rhs / jnp.where(size > 0, size, 1)
    start = (
        jnp.int32(0),
        size,
        zeros,
        zero,
        (zeros, first),
        (zeros, zeros),
        (one, one),
        (zero, zero),
    )
    return lax.while_loop(
        lambda carry: (carry[0] < max_steps) & (jnp.abs(carry[1]) > tol * size), iterate, start
    )[2]
