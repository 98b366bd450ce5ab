"""Passes over many points a block at a time, so that the work stays in cache."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.core.trees import blank

T = TypeVar("T")

# A block's widest array holds about this many numbers, in this range of points.
_CPU = (40_960, 256, 8192)
_ACCELERATOR = (2**24, 1024, 2**20)
_ONE_GROUP = 32  # More blocks than this are summed in groups, which keeps float32 accurate.


@dataclasses.dataclass(frozen=True)
class Block:
    """`size` points from `first` on. The last block overlaps others, and only its `fresh` count."""

    first: Any
    size: int
    fresh: jax.Array

    def of(self, array: Any, axis: int = 0) -> jax.Array:
        return lax.dynamic_slice_in_dim(jnp.asarray(array), self.first, self.size, axis)


@dataclasses.dataclass(frozen=True)
class Blocks:
    """`count` points, for work whose widest array has `width` numbers for each."""

    count: int
    width: int

    @property
    def _plan(self) -> tuple[int, int, int]:
        """The groups, the blocks in each, and the points in a block."""
        entries, fewest, most = _CPU if jax.default_backend() == "cpu" else _ACCELERATOR
        blocks = -(-self.count // min(max(entries // self.width, fewest), most))
        groups = 1 if blocks <= _ONE_GROUP else math.isqrt(blocks)
        members = -(-blocks // groups)
        return groups, members, -(-self.count // (groups * members))

    def _block(self, index: Any) -> Block:
        size = self._plan[2]
        first = jnp.minimum(index * size, self.count - size)
        return Block(first, size, first + jnp.arange(size, dtype=jnp.int32) >= index * size)

    def fold(self, measure: Callable[[Block], T], merge: Callable[[T, T], T] | None = None) -> T:
        """The sum of `measure` over the blocks, or its `merge`, to which zeros are neutral."""
        groups, members, size = self._plan
        if size == self.count:
            return measure(self._block(0))
        one = self._traced_once(measure)
        zero = blank(one.eval_shape(jnp.int32(0)))

        def total(part: Callable[[jax.Array], T], indices: jax.Array) -> T:
            return lax.scan(lambda sum_, i: ((merge or add)(sum_, part(i)), None), zero, indices)[0]

        indices = jnp.arange(groups * members, dtype=jnp.int32).reshape(groups, members)
        if groups == 1:
            return total(one, indices[0])
        return total(lambda group: total(one, group), indices)

    def map(self, compute: Callable[[Block], T]) -> T:
        """The outputs of `compute`, joined along their last axis, which is that of the points."""
        groups, members, size = self._plan
        if size == self.count:
            return compute(self._block(0))
        one = self._traced_once(compute)

        def write(table: T, index: jax.Array) -> tuple[T, None]:
            first = self._block(index).first
            place = lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, first, -1)  # noqa: E731
            return jax.tree.map(place, table, one(index)), None

        table = jax.tree.map(
            lambda part: jnp.zeros((*part.shape[:-1], self.count), part.dtype),
            one.eval_shape(jnp.int32(0)),
        )
        return lax.scan(write, table, jnp.arange(groups * members, dtype=jnp.int32))[0]

    def _traced_once(self, function: Callable[[Block], Any]) -> Any:
        # Derivatives recompute each block, and so need not store them all.
        return jax.jit(jax.checkpoint(lambda i: function(self._block(i)), prevent_cse=False))


def add(a: T, b: T) -> T:
    return jax.tree.map(jnp.add, a, b)
