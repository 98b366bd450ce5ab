"""A smooth map from all space onto a box, so that a Gaussian need not know about bounds.

It is the identity but near the bounds, where a parabola of width 2·`margin` meets each bound with
zero slope. Beyond that it is mirrored. A minimum on a bound becomes an ordinary one.
"""

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.box import Box


def fold(box: Box, margin: jax.Array, u: jax.Array) -> jax.Array:
    low, high = box.lower - margin, box.upper + margin
    width = jnp.where(box.fixed, 1, high - low)
    below, above = jnp.remainder(low - u, 2 * width), jnp.remainder(u - high, 2 * width)
    u = jnp.where(u < low, low + jnp.minimum(below, 2 * width - below), u)
    u = jnp.where(u > high, high - jnp.minimum(above, 2 * width - above), u)
    x = jnp.where(u < box.lower + margin, box.lower + (u - low) * ((u - low) / (4 * margin)), u)
    x = jnp.where(u > box.upper - margin, box.upper - (high - u) * ((high - u) / (4 * margin)), x)
    return jnp.where(box.fixed, box.lower, box.clip(x))


def unfold(box: Box, margin: jax.Array, x: jax.Array, near: jax.Array) -> jax.Array:
    """A point close to `near` that folds onto `x`."""
    low, high = box.lower - margin, box.upper + margin
    u = jnp.where(x < box.lower + margin, low + 2 * jnp.sqrt(margin * (x - box.lower)), x)
    u = jnp.where(x > box.upper - margin, high - 2 * jnp.sqrt(margin * (box.upper - x)), u)
    return jnp.where(near < low, 2 * low - u, jnp.where(near > high, 2 * high - u, u))
