"""The one door through which users' arrays come in."""

from typing import Any

import jax
import numpy as np

from jaxopt_lectures.core.each import from_pandas, is_each, tables_as_arrays
from jaxopt_lectures.core.inputs.precision import (
    are_lost_integers,
    check_fits_float32,
    lost_in_float32,
)
from jaxopt_lectures.core.inputs.ragged import MISPLACED, Ragged
from jaxopt_lectures.linalg.sparse.matrix import SparseMatrix, are_sparse
from jaxopt_lectures.pytrees.records import PyTree


def as_data(name: str, data: PyTree, checks: bool = True) -> PyTree:
    """`data` as JAX can take it: lists of numbers and pandas objects become arrays too. It `checks`
    that float32 can hold their differences."""
    return None if data is None else _convert(name, tables_as_arrays(data), False, checks)


def as_arguments(name: str, tree: PyTree) -> PyTree:
    """Likewise for a tree that may hold anything. Only its NumPy arrays change."""
    return _convert(name, tree, wide_integers=jax.enable_x64.value)


def as_setting(name: str, tree: PyTree) -> PyTree:
    """Likewise for a start or a limit, whose rounding to float32 loses no measurement."""
    return _convert(name, jax.tree.map(from_pandas, tree), wide_integers=False, checks=False)


def _convert(
    name: str, tree: PyTree, wide_integers: bool, checks: bool = True, is_batch: bool = False
) -> PyTree:
    def convert(path: Any, node: Any) -> Any:
        where = name + jax.tree_util.keystr(path)
        if isinstance(node, Ragged):
            raise TypeError(f"`{where}` cannot be ragged. {MISPLACED}")
        if is_each(node):
            value = SparseMatrix.of(node.value) if are_sparse(node.value) else node.value
            return node.holding(_convert(where, value, wide_integers, checks, is_batch=True))
        array = _plain(where, node, wide_integers) if isinstance(node, np.ndarray) else node
        if checks:
            check_fits_float32(f"`{where}`", array, is_batch)
        return array

    if isinstance(tree, np.ndarray | jax.Array):
        return convert((), tree)
    return jax.tree.map_with_path(convert, tree, is_leaf=is_each)


def _plain(where: str, array: np.ndarray, wide_integers: bool) -> np.ndarray:
    """In this machine's byte order, with NaN under any mask."""
    if array.dtype.kind in "mM":
        raise TypeError(
            f"`{where}` holds dates or durations, but must hold numbers. Choose an origin and a "
            "unit, as in `(t - t[0]) / np.timedelta64(1, 'D')`."
        )
    if array.dtype.kind in "OSUT" or array.dtype.names:
        raise TypeError(
            f"`{where}` must be a number or hold numbers, but has the dtype {array.dtype}. Leave "
            "out columns of text, turn dates into numbers as in "
            "`(t - t.min()) / np.timedelta64(1, 'D')`, and convert the rest with `.astype(float)`."
        )
    array = array.view()  # JAX may hold a float32 copy of this very object, and use it in float64.
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if np.ma.isMaskedArray(array):
        array = np.ma.filled(array * 1.0, np.nan) if np.ma.is_masked(array) else np.asarray(array)
    if array.dtype.kind not in "iu" or array.itemsize <= 4 or wide_integers:
        return array
    # Without float64, JAX would silently wrap timestamps and the like round to 32 bits.
    is_wide = max(-int(array.min(initial=0)), array.max(initial=0)) >= 2**31
    return array.astype(float) if is_wide else array


def as_measurements(name: str, data: PyTree) -> PyTree:
    """`as_data`, for numbers that are sure to become floats even if they are integers."""
    for leaf in jax.tree.leaves(data := as_data(name, data)):
        if are_lost_integers(leaf, is_each(data)):
            raise lost_in_float32(f"`{name}`")
    return data
