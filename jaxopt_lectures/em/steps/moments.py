"""Weighted means and scatter, gathered block by block with no cancellation."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_lectures.em.steps.blocks import Blocks, DataBlock
from jaxopt_lectures.em.steps.probabilities import is_empty, ratio
from jaxopt_lectures.pytrees.records import record
from jaxopt_lectures.pytrees.trees import constant

_OUTLYING = 8.0  # Standard deviations beyond which a value has no say in the data's spread.


@record
class Moments:
    """Those of several groups, along the leading axes.

    Attributes:
        count: The total weight.
        shift: The mean, less a reference point that all blocks share.
        scatter: Σ w (x − mean)(x − mean)ᵀ, or only its diagonal.
    """

    count: jax.Array
    shift: jax.Array
    scatter: jax.Array

    def mean(self, reference: jax.Array) -> jax.Array:
        """A group with no weight stays at its `reference`, as a constant."""
        return jnp.where(
            is_empty(self.count)[..., None], constant(reference), reference + self.shift
        )

    def merge(self, other: "Moments") -> "Moments":
        """Chan, Golub and LeVeque (1979)."""
        count, gap = self.count + other.count, other.shift - self.shift
        share = ratio(other.count, count)[..., None]
        weighted = self.count[..., None] * share * gap
        full = self.scatter.ndim > gap.ndim
        between = weighted[..., None] * gap[..., None, :] if full else weighted * gap
        return Moments(
            count=count,
            shift=self.shift + share * gap,
            scatter=self.scatter + other.scatter + between,
        )


def spread(points: jax.Array, weights: jax.Array | None, dtype: jnp.dtype) -> jax.Array:
    """Each column's variance, without NaN and gross outliers: the scale of its variance floor.

    A constant column gets its square, or one if that is zero.
    """
    (points, weights), size = constant((points, weights)), math.prod(points.shape[1:])

    def read(block: DataBlock) -> tuple[jax.Array, jax.Array]:
        own = block.of(points).astype(dtype).reshape(block.size, -1)
        return own, block.is_new * (1 if weights is None else block.of(weights))

    return spread_over(Blocks(len(points), size), read, size, dtype)


def spread_over(
    blocks: Blocks, read: Callable[[DataBlock], tuple[jax.Array, Any]], size: int, dtype: jnp.dtype
) -> jax.Array:
    """The same, where `read` gives a block's points, of `size` numbers, and their weights."""

    def measure(centre: jax.Array, radius: jax.Array | float) -> tuple[jax.Array, jax.Array]:
        def of(block: DataBlock) -> Moments:
            points, weight = read(block)
            offsets = points.T - centre[:, None]
            inside = jnp.abs(offsets) <= jnp.reshape(radius, (-1, 1))
            weight, offsets = jnp.where(inside, weight, 0), jnp.where(inside, offsets, 0)
            count = jnp.sum(weight, axis=1, dtype=dtype)
            shift = ratio(jnp.sum(weight * offsets, axis=1, dtype=dtype), count)[:, None]
            scatter = jnp.sum(weight * (offsets - shift) ** 2, axis=1, dtype=dtype)
            return Moments(count=count, shift=shift, scatter=scatter[:, None])

        found = blocks.fold(of, Moments.merge)
        return centre + found.shift[:, 0], ratio(found.scatter[:, 0], found.count)

    mean, whole = measure(jnp.zeros(size, dtype), jnp.inf)
    varies = lambda variance: variance > (4 * jnp.finfo(dtype).eps * mean) ** 2  # noqa: E731
    bulk = measure(mean, _OUTLYING * jnp.sqrt(whole))[1]
    variance = jnp.where(varies(bulk), bulk, whole)
    return jnp.where(varies(variance), variance, jnp.where(mean == 0, 1, mean**2))
