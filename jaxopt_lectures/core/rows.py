"""Takes rows of data that may be sharded over devices, or too large to leave the host."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxopt_lectures.core.each import is_each
from jaxopt_lectures.pytrees.records import PyTree
from jaxopt_lectures.pytrees.trees import add, blank, is_float

T = TypeVar("T")

LARGEST_MAPPED = 2**26  # Bytes of a memory-mapped array that are still copied to the device.


class Streamed:
    """A NumPy array that a compiled loop reads from the host, some rows at a time."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.shape, self.ndim = array, array.shape, array.ndim
        self.dtype = jax.dtypes.canonicalize_dtype(array.dtype)

    def __hash__(self) -> int:
        return id(self.array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Streamed) and other.array is self.array

    def __len__(self) -> int:
        return len(self.array)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.array, dtype)

    def __getitem__(self, rows: jax.Array | slice) -> jax.Array:
        indices = jnp.arange(len(self))[rows] if isinstance(rows, slice) else rows
        return self._read(len(indices), lambda indices: indices, indices, 0)

    def reshape(self, *shape: int) -> "Streamed":
        return Streamed(self.array.reshape(shape))

    def run_of_rows(self, first: Any, length: int, axis: int) -> jax.Array:
        return self._read(length, lambda first: slice(first, first + length), first, axis)

    def _read(self, length: int, rows_of: Any, where: Any, axis: int) -> jax.Array:
        def read(where: Any) -> np.ndarray:
            index = (*[slice(None)] * axis, rows_of(np.asarray(where)))
            return np.asarray(self.array[index], self.dtype)

        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        found = jax.ShapeDtypeStruct(shape, self.dtype)
        return jax.pure_callback(read, found, where, vmap_method="sequential")


def streamed_if_large(data: PyTree) -> PyTree:
    """`data` with a `Streamed` for each large mapped file, and each array that would take over
    half of the device's memory."""

    def choose(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray) or leaf.nbytes <= LARGEST_MAPPED:
            return leaf
        room = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)
        return Streamed(leaf) if isinstance(leaf, np.memmap) or 2 * leaf.nbytes > room else leaf

    return jax.tree.map(choose, data, is_leaf=is_each)


def on_device(array: Any) -> Any:
    return array if isinstance(array, Streamed) else jnp.asarray(array)


def is_sharded(inputs: PyTree) -> bool:
    """Whether any array is known to lie on several devices."""
    return any(
        isinstance(leaf, jax.Array)
        and not isinstance(leaf, jax.core.Tracer)
        and leaf.sharding.num_devices > 1
        for leaf in jax.tree.leaves(inputs)
    )


def left_to_the_compiler(inputs: PyTree) -> PyTree:
    """The same shards, on a mesh whose axes are not explicit. Nothing is copied."""

    def convert(leaf: Any) -> Any:
        if is_sharded(leaf) and isinstance(old := leaf.sharding, NamedSharding):
            mesh = Mesh(
                old.mesh.devices, old.mesh.axis_names, (AxisType.Auto,) * old.mesh.devices.ndim
            )
            return jax.device_put(leaf, NamedSharding(mesh, old.spec))
        return leaf

    return jax.tree.map(convert, inputs) if is_sharded(inputs) else inputs


def stripes_for(count: int) -> int:
    """Into how many equal parts the devices may have divided `count` rows.

    A block takes its share from each part. If they are shards, no row then leaves its device.
    """
    return math.gcd(count, jax.device_count())


def block_of(array: Any, first: Any, length: int, stripes: int, axis: int = 0) -> jax.Array:
    """`length` rows from `first` on in each stripe, one stripe after another."""
    if isinstance(array, Streamed):
        starts = range(0, array.shape[axis], array.shape[axis] // stripes)
        return jnp.concatenate([array.run_of_rows(s + first, length, axis) for s in starts], axis)
    before, after = array.shape[:axis], array.shape[axis + 1 :]
    striped = jnp.reshape(array, (*before, stripes, array.shape[axis] // stripes, *after))
    block = lax.dynamic_slice_in_dim(striped, first, length, axis + 1)
    return block.reshape(*before, stripes * length, *after)


def by_index(function: Callable[[jax.Array], Any]) -> Any:
    """A function of a block's index, traced once. Derivatives recompute each block, and so need
    not store them all."""
    return jax.jit(jax.checkpoint(function, prevent_cse=False))


def fold_blocks(
    measure: Callable[[jax.Array], T],
    indices: jax.Array,
    merge: Callable[[T, T], T] = add,
    rest: Callable[[], T] | None = None,
) -> T:
    """The `merge` of `measure` over the `indices`, and then of any `rest`. Zeros must be neutral.

    A matrix of indices is merged row by row, which keeps a long sum accurate.
    """
    one = by_index(measure)
    shapes = one.eval_shape(jnp.int32(0))
    # Half precision could not add up many small parts.
    zero = jax.tree.map(lambda z: z + jnp.float32(0) if is_float(z) else z, blank(shapes))

    def total(indices: jax.Array) -> T:
        if not indices.ndim:
            return one(indices)
        return lax.scan(lambda sum_, part: (merge(sum_, total(part)), None), zero, indices)[0]

    found = total(indices) if rest is None else merge(total(indices), rest())
    return jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), found, shapes)


def rows_at(array: Any, indices: Any) -> jax.Array:
    if isinstance(array, Streamed):
        return array[indices]
    return jnp.take(array, indices, axis=0, mode="clip")
