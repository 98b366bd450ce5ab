"""Primitives that are written in JAX, in terms of others that have rules."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from jaxopt_lectures.compiler.ir.scalars import Unsupported
from jaxopt_lectures.compiler.lowering.builder import Array, Builder
from jaxopt_lectures.compiler.lowering.interpreter import RULES, evaluate_function

_LARGEST_ORDER = 64  # Beyond this, a blocked factorisation is faster.
_LONGEST_PLAIN_SUM = 128
_LONGEST_SORT = 128  # The sort compares all pairs.


def decomposition(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a function of the operands, and of the parameters as keywords."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def lower(b: Builder, out: Any, *xs: Array, **parameters: Any) -> Any:
            kinds = out if isinstance(out, list) else [out]

            def typed(*operands: jax.Array) -> list[jax.Array]:
                found = jax.tree.leaves(function(*operands, **parameters))
                return [y.astype(kind.dtype) for y, kind in zip(found, kinds, strict=True)]

            found = evaluate_function(b, typed, xs)
            return found if isinstance(out, list) else found[0]

        lower.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
        RULES[name] = lower
        return function

    return register


@decomposition("call_hi_primitive")
def _expand(*xs: jax.Array, _prim: Any) -> Any:
    """On the newest JAX, an operation that knows how to write itself out."""
    return _prim.expand(*_prim.in_tree.unflatten(xs))


def _first_extreme(extreme: Callable[..., jax.Array], x: jax.Array, *, axes: Any) -> jax.Array:
    """NaN counts as the most extreme."""
    (axis,) = axes
    is_extreme = (x == extreme(x, axis, keepdims=True)) | (x != x)
    places = lax.broadcasted_iota(np.int32, x.shape, axis)
    return jnp.min(jnp.where(is_extreme, places, x.shape[axis] - 1), axis)


decomposition("argmax")(functools.partial(_first_extreme, jnp.max))
decomposition("argmin")(functools.partial(_first_extreme, jnp.min))


def _cumulative(combine: Callable[..., Any], x: jax.Array, *, axis: int, reverse: bool) -> Any:
    rows = jnp.moveaxis(jnp.flip(x, axis) if reverse else x, axis, 0)
    later = lax.scan(lambda total, row: (combine(total, row),) * 2, rows[0], rows[1:])[1]
    found = jnp.moveaxis(jnp.concatenate([rows[:1], later]), 0, axis)
    return jnp.flip(found, axis) if reverse else found


@decomposition("cumsum")
def _cumulative_sum(x: jax.Array, *, axis: int, reverse: bool) -> Any:
    if x.dtype in (np.float32, np.complex64) and x.shape[axis] > _LONGEST_PLAIN_SUM:
        x = x.astype(np.promote_types(x.dtype, np.float64))  # Or its rounding would pile up.
    return _cumulative(lax.add, x, axis=axis, reverse=reverse)


_CUMULATIVE: dict[str, Callable[..., Any]] = {
    "cumprod": lax.mul,
    "cummax": lax.max,
    "cummin": lax.min,
    "cumlogsumexp": jnp.logaddexp,
}
for _name, _combine in _CUMULATIVE.items():
    decomposition(_name)(functools.partial(_cumulative, _combine))


@decomposition("reduce")
def _reduce(*xs: jax.Array, computation: Any, jaxpr: Any, dimensions: Any) -> Any:
    operands, starts = xs[: len(xs) // 2], xs[len(xs) // 2 :]
    kept = [n for axis, n in enumerate(operands[0].shape) if axis not in dimensions]
    count = math.prod(operands[0].shape[axis] for axis in dimensions)
    rows = [
        jnp.moveaxis(x, dimensions, range(len(dimensions))).reshape(count, *kept) for x in operands
    ]
    combine = jaxpr_as_fun(jaxpr)
    for _ in kept:
        combine = jax.vmap(combine)
    first = [jnp.broadcast_to(start, kept) for start in starts]
    return lax.scan(lambda totals, row: (combine(*totals, *row), None), first, rows)[0]


@decomposition("sort")
def _sort(*xs: jax.Array, dimension: int, is_stable: bool, num_keys: int) -> Any:
    """An entry's rank is the number of those that come before it. NaN comes last."""
    if (length := xs[0].shape[dimension]) > _LONGEST_SORT or any(map(jnp.iscomplexobj, xs)):
        raise Unsupported(f"it uses `sort` on over {_LONGEST_SORT} entries, or on complex ones")
    rows, places = [jnp.moveaxis(x, dimension, -1) for x in xs], jnp.arange(length, dtype=np.int32)
    precedes = places[:, None] < places
    for key in reversed(rows[:num_keys]):
        a, b = key[..., :, None], key[..., None, :]
        is_less, is_tie = (a < b) | ((a == a) & (b != b)), (a == b) | ((a != a) & (b != b))
        precedes = is_less | (is_tie & precedes)
    ranks = jnp.sum(precedes, axis=-2, dtype=np.int32)
    moved = [jnp.put_along_axis(row, ranks, row, -1, inplace=False) for row in rows]
    return [jnp.moveaxis(row, -1, dimension) for row in moved]


@decomposition("conv_general_dilated")
def _convolve(
    x: jax.Array,
    weights: jax.Array,
    *,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
) -> jax.Array:
    """A sum over the window's places, each a product of a shifted input."""
    if feature_group_count > 1 or batch_group_count > 1:
        raise Unsupported("it uses the primitive `conv_general_dilated` with groups")
    x, weights = (
        x.transpose(dimension_numbers.lhs_spec),
        weights.transpose(dimension_numbers.rhs_spec),
    )
    edges = [(low, high, gap - 1) for (low, high), gap in zip(padding, lhs_dilation, strict=True)]
    x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), *edges])
    window, gaps = weights.shape[2:], np.array(rhs_dilation)
    span = tuple(map(int, np.maximum(np.array(x.shape[2:]) - (np.array(window) - 1) * gaps, 0)))
    strided = (..., *(slice(None, None, stride) for stride in window_strides))

    def term(corner: jax.Array, own: jax.Array) -> jax.Array:
        part = lax.dynamic_slice(x, (0, 0, *corner), (*x.shape[:2], *span))[strided]
        return jnp.einsum("bi...,oi->bo...", part, own)

    corners = np.indices(window).reshape(len(window), -1).T * gaps
    taps = jnp.moveaxis(weights.reshape(*weights.shape[:2], -1), -1, 0)
    start = jnp.zeros_like(term(corners[0], taps[0]))
    found = lax.scan(lambda total, tap: (total + term(*tap), None), start, (corners, taps))[0]
    return found.transpose(np.argsort(dimension_numbers.out_spec))


def _on_matrices(name: str, function: Callable[..., Any], *xs: jax.Array) -> Any:
    if jnp.iscomplexobj(xs[0]) or max(xs[0].shape[-2:]) > _LARGEST_ORDER:
        raise Unsupported(
            f"it uses `{name}` on a {xs[0].dtype} matrix of order {max(xs[0].shape[-2:])}, and a "
            f"kernel takes real ones up to order {_LARGEST_ORDER}"
        )
    for _ in xs[0].shape[:-2]:
        function = jax.vmap(function)
    return function(*xs)


def _row(matrix: jax.Array, k: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(matrix, k, keepdims=False, allow_negative_indices=False)


def _with_row(matrix: jax.Array, k: jax.Array, row: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(matrix, row, k, 0, allow_negative_indices=False)


@decomposition("cholesky")
def _cholesky(matrices: jax.Array) -> jax.Array:
    """Golub and Van Loan (2013), section 4.2.5. Without a factor, the lower triangle is NaN."""

    def factor(matrix: jax.Array) -> jax.Array:
        places = jnp.arange(len(matrix))

        def step(k: jax.Array, upper: jax.Array) -> jax.Array:
            row = _row(matrix.T, k) - jnp.sum(_row(upper.T, k)[:, None] * upper, axis=0)
            return _with_row(upper, k, jnp.where(places >= k, row / jnp.sqrt(_row(row, k)), 0))

        upper = lax.fori_loop(0, len(matrix), step, jnp.zeros_like(matrix))
        return jnp.tril(jnp.where(upper[-1, -1] > 0, upper.T, jnp.nan))

    return _on_matrices("cholesky", factor, matrices)


@decomposition("triangular_solve")
def _triangular_solve(
    matrices: jax.Array,
    right: jax.Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> jax.Array:
    def solve(matrix: jax.Array, rhs: jax.Array) -> jax.Array:
        is_turned, places = transpose_a == left_side, jnp.arange(len(matrix))
        matrix, rhs = matrix.T if is_turned else matrix, rhs if left_side else rhs.T
        is_lower = lower != is_turned

        def substitute(found: jax.Array, k: jax.Array) -> tuple[jax.Array, None]:
            row = _row(matrix, k)
            known = jnp.where(places < k if is_lower else places > k, row, 0)
            rest = _row(rhs, k) - jnp.sum(known[:, None] * found, axis=0)
            return _with_row(found, k, rest if unit_diagonal else rest / _row(row, k)), None

        found = lax.scan(substitute, jnp.zeros_like(rhs), places, reverse=not is_lower)[0]
        return found if left_side else found.T

    return _on_matrices("triangular_solve", solve, matrices, right)


@decomposition("lu")
def _lu(matrices: jax.Array) -> Any:
    """Gaussian elimination with partial pivoting: Golub and Van Loan (2013), section 3.4.4."""

    def factor(matrix: jax.Array) -> Any:
        rows, columns = map(jnp.arange, matrix.shape)

        def swapped(x: jax.Array, j: jax.Array, k: jax.Array) -> jax.Array:
            return _with_row(_with_row(x, j, _row(x, k)), k, _row(x, j))

        def eliminate(carry: tuple[jax.Array, jax.Array], k: jax.Array) -> Any:
            pivot = jnp.argmax(jnp.where(rows >= k, jnp.abs(_row(carry[0].T, k)), -1))
            a, order = (swapped(x, k, pivot) for x in carry)
            row, column = _row(a, k), _row(a.T, k)
            factors = (column / jnp.where(_row(row, k) == 0, 1, _row(row, k)))[:, None]
            new = jnp.where(columns > k, a - factors * row, jnp.where(columns == k, factors, a))
            return (jnp.where(rows[:, None] > k, new, a), order), pivot

        (a, order), pivots = lax.scan(eliminate, (matrix, rows), jnp.arange(min(matrix.shape)))
        return a, pivots, order

    return _on_matrices("lu", factor, matrices)
