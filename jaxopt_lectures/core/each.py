"""The marker for inputs that differ between the solves of a batch."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxopt_lectures.pytrees.records import PyTree, spec

T = TypeVar("T")


@spec
class Each:
    """A pytree whose leaves have one entry per solve along their first axis."""

    value: PyTree

    def holding(self, value: PyTree) -> "Each":
        """The marker of the same batch, around other contents."""
        return dataclasses.replace(self, value=value)


@spec
class EachOfGrid(Each):
    """Its first axis stands for several, of this `shape`, which the results get back."""

    shape: tuple[int, ...]


def each(value: PyTree, axes: int = 1) -> Any:
    """Mark `value` as having one entry per solve, along the first axis of each of its arrays.

    It may stand anywhere in the problem, the start or the solver, and makes the call a batch.
    A list of plain numbers, or of such lists, counts as one array, and so does a pandas object.

    Args:
        value: An array, or a pytree of arrays.
        axes: How many leading axes count the solves, such as 3 for the voxels of a volume. The
            results have the same leading axes.
    """
    if has_each(value):
        raise ValueError(
            "`each` cannot hold another `each`. For a batch with two axes, use `each(y, axes=2)`."
        )
    if isinstance(axes, bool) or not isinstance(axes, numbers.Integral) or axes < 1:
        raise ValueError(f"`axes` must be a positive int, got {axes!r}.")
    if isinstance(value, list) and _differ_in_length(value):
        raise ValueError(
            "`each` takes arrays with a row for each solve, but this is a list of arrays of "
            "different lengths. For curves or data sets that differ in length, use `ragged`."
        )
    value = tables_as_arrays(value)
    if axes == 1:
        return Each(value)
    shapes = sorted({np.shape(leaf) for leaf in jax.tree.leaves(value)})
    if len({shape[:axes] for shape in shapes}) != 1 or len(shapes[0]) < axes:
        raise ValueError(
            f"With `axes={axes}`, the arrays must share {axes} leading axes: {shapes}."
        )
    grid = shapes[0][:axes]
    rows = jax.tree.map(lambda leaf: leaf.reshape(math.prod(grid), *leaf.shape[axes:]), value)
    return EachOfGrid(rows, grid)


def _differ_in_length(items: list[Any]) -> bool:
    are_arrays = all(_is_table(own) or (hasattr(own, "__array__") and own.shape) for own in items)
    return are_arrays and len(set(map(len, items))) > 1


def is_pandas(leaf: Any) -> bool:
    return hasattr(leaf, "to_numpy")


def from_pandas(leaf: Any) -> Any:
    """The values of a Series or a DataFrame, with NaN for missing numbers; or else `leaf`."""
    if not is_pandas(leaf):
        return leaf
    array = leaf.to_numpy()
    if array.dtype != object or not hasattr(leaf, "dtypes"):
        return array
    # Columns of mixed or nullable kinds come as objects, even if all are numbers.
    is_numeric = all(dtype.kind in "biuf" for dtype in np.ravel(leaf.dtypes))
    return leaf.to_numpy(dtype=float, na_value=np.nan) if is_numeric else array


def tables_as_arrays(tree: PyTree) -> PyTree:
    """`tree` with an array for each list of plain numbers, or of such lists, and for each pandas
    object."""
    if isinstance(tree, np.ndarray | jax.Array):
        return tree
    return jax.tree.map(
        lambda node: np.asarray(node) if _is_table(node) else from_pandas(node),
        tree,
        is_leaf=_is_table,
    )


def _is_table(node: Any) -> bool:
    if isinstance(node, list | tuple) and all(isinstance(item, numbers.Number) for item in node):
        return isinstance(node, list) or bool(node)
    return isinstance(node, list) and all(map(_is_table, node))


is_each: Callable[[Any], bool] = Each.__instancecheck__  # Quicker than a function in Python.


def has_each(tree: PyTree) -> bool:
    return any(map(is_each, jax.tree.leaves(tree, is_leaf=is_each)))


def unmarked(tree: T) -> T:
    """`tree` with the contents of every `Each` in its place."""
    return _with_contents(tree, lambda contents: contents)


def _with_contents(tree: T, convert: Callable[[PyTree], PyTree]) -> T:
    nodes, structure = jax.tree.flatten(tree, is_leaf=is_each)
    if not any(map(is_each, nodes)):
        return tree
    return jax.tree.unflatten(structure, [convert(n.value) if is_each(n) else n for n in nodes])


def at_rows(tree: T, rows: Any) -> T:
    """The batch of these solves of `tree`, along one axis."""

    def picked(node: Any) -> Any:
        own = jax.tree.map(lambda leaf: leaf[rows], node.value)
        return Each(own) if isinstance(node, EachOfGrid) else node.holding(own)

    return jax.tree.map(lambda node: picked(node) if is_each(node) else node, tree, is_leaf=is_each)


def first_solve(tree: T) -> T:
    """`tree` as the first solve sees it."""
    return unmarked(at_rows(tree, 0))


def varying(tree: PyTree) -> list[bool]:
    """For each leaf of `tree`, whether it differs between the solves."""
    nodes = jax.tree.leaves(tree, is_leaf=is_each)
    return [is_each(node) for node in nodes for _ in jax.tree.leaves(node)]


def one_solve(tree: T) -> T:
    """`tree` as a single solve sees it, with shapes in place of whatever differs between solves."""
    return _with_contents(tree, lambda contents: jax.tree.map(without_first_axis, contents))


def without_first_axis(leaf: Any) -> Any:
    if not hasattr(leaf, "shape"):
        return leaf
    return _row_of(jax.typeof(leaf.data if isinstance(leaf, np.ma.MaskedArray) else leaf))


@functools.lru_cache(maxsize=256)
def _row_of(kind: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(kind.shape[1:], kind.dtype, weak_type=kind.weak_type)


def batch_size(arguments: dict[str, PyTree]) -> int | None:
    """The length that all `each` in the named arguments share, or None if there is no `each`."""
    marked = [own.value for own in jax.tree.leaves(arguments, is_leaf=is_each) if is_each(own)]
    sizes = {(*getattr(leaf, "shape", ()), 0)[0] for leaf in jax.tree.leaves(marked)}
    if len(sizes) < 2 and 0 not in sizes:  # Paths are slow to list, and only errors need them.
        return min(sizes, default=None)
    lengths: dict[str, int] = {}
    for name, tree in arguments.items():
        for outer, node in jax.tree.leaves_with_path(tree, is_leaf=is_each):
            if not is_each(node):
                continue
            for inner, leaf in jax.tree.leaves_with_path(node.value):
                where = name + jax.tree_util.keystr((*outer, *inner))
                if not getattr(leaf, "shape", ()):
                    raise ValueError(
                        f"`{where}` must be an array with one entry per solve along its first "
                        f"axis, got {leaf!r}."
                    )
                lengths[where] = leaf.shape[0]
    for where, length in lengths.items():
        if length == 0:
            raise ValueError(f"The batch is empty: the first axis of `{where}` has length 0.")
    found = ", ".join(f"`{where}` has {length}" for where, length in lengths.items())
    raise ValueError(f"Leading axes differ, but all must count the solves: {found}.")
