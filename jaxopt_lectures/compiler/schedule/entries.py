"""Nodes whose entries each come from places that are known beforehand. They need no loop of their
own, and are fused with whatever reads them."""

import functools
import math
from collections.abc import Callable, Sequence

from jaxopt_lectures.compiler.ir.arrays import Iota, Join, Map, Reshape, View, unknown
from jaxopt_lectures.compiler.ir.indices import (
    Affine,
    Index,
    Position,
    Shape,
    as_expression,
    flatten,
    replaced,
)
from jaxopt_lectures.compiler.ir.scalars import Expr, convert
from jaxopt_lectures.compiler.schedule.builder import Array, Builder, positions
from jaxopt_lectures.compiler.schedule.frame import Frame, schedules

_LARGEST_FOLDED = 512  # Entries of a constant array that is computed while compiling.


@schedules(Map)
def _map(frame: Frame, node: Map, *xs: Array) -> Array:
    b, function, fills = frame.builder, node.function, [x.fill for x in xs]
    if all(fill is not None for fill in fills):
        return b.filled(node.shape, function(*fills))
    if not b.looped(node.shape) and all(x.entries is not None for x in xs):
        return b.listed(*node.type, list(map(function, *(x.entries or () for x in xs))))
    if (same := _unchanged_operand(function, xs)) is not None:
        return same
    readers = [x.at for x in xs]

    def at(position: Position) -> Expr:
        return function(*[read(position) for read in readers])

    if all(x.is_constant for x in xs) and node.size <= _LARGEST_FOLDED:
        return b.listed(*node.type, list(map(at, positions(node.shape))))
    return b.array(*node.type, at, 1 + sum(x.cost for x in xs))


def _unchanged_operand(function: Callable[..., Expr], xs: Sequence[Array]) -> Array | None:
    """The operand that is also the result, as in x · 1, if there is one."""
    if len(xs) == 1 or all(x.fill is None for x in xs):
        return None
    samples = [unknown(x.dtype) if x.fill is None else x.fill for x in xs]
    found = function(*samples)
    return next((x for x, sample in zip(xs, samples, strict=True) if sample is found), None)


@schedules(Iota)
def _iota(frame: Frame, node: Iota) -> Array:
    def at(position: Position) -> Expr:
        return convert(as_expression(position[node.axis]), node.dtype)

    return frame.builder.array(*node.type, at, is_constant=True)


def view(
    b: Builder, x: Array, shape: Shape, source: Callable[[Position], Sequence[Index]]
) -> Array:
    """The array whose entry at a position is that of `x` at `source(position)`."""
    if x.fill is not None:
        return b.filled(shape, x.fill)
    x = b.reusable(x) if math.prod(shape) > x.size else x
    at = x.at
    return b.array(
        shape, x.dtype, lambda p: at(tuple(source(p))), x.cost, is_constant=x.is_constant
    )


@schedules(View)
def _view(frame: Frame, node: View, x: Array) -> Array:
    def source(position: Position) -> list[Index]:
        found = []
        for start, terms in node.indices:
            index: Index = start
            for axis, step in terms:
                index = position[axis] * step + index
            found.append(index)
        return found

    return view(frame.builder, x, node.shape, source)


@schedules(Reshape)
def _reshape(frame: Frame, node: Reshape, x: Array) -> Array:
    b, shape = frame.builder, node.shape
    if x.entries is not None:
        return b.listed(shape, x.dtype, x.entries, buffer=x.buffer)
    old, new = ([axis for axis, n in enumerate(s) if n != 1] for s in (x.shape, shape))
    if x.buffer is None and [x.shape[axis] for axis in old] == [shape[axis] for axis in new]:
        moved = dict(zip(old, new, strict=True))
        axes = [moved.get(axis) for axis in range(len(x.shape))]
        return view(b, x, shape, lambda p: [0 if axis is None else p[axis] for axis in axes])
    if x.fill is not None:
        return b.filled(shape, x.fill)
    buffer = b.stored(x).buffer
    assert buffer is not None
    return b.in_buffer(buffer, shape, x.dtype)


@schedules(Join)
def _join(frame: Frame, node: Join, *xs: Array) -> Array:
    b, axis, pieces = frame.builder, node.axis, list(zip(xs, node.places, strict=True))
    if axis in b.looped(node.shape):
        buffer = b.buffer(node.size, node.dtype)

        def address(first: int, stride: int, p: Position) -> Index:
            return flatten(replaced(p, axis, p[axis] * stride + first), node.shape)

        for piece, place in pieces:
            b.write(buffer, piece, functools.partial(address, *place))
        return b.in_buffer(buffer, *node.type)

    owners = {
        first + k * stride: (piece, k)
        for piece, (first, stride) in pieces
        for k in range(piece.shape[axis])
    }

    def at(position: Position) -> Expr:
        index = position[axis]
        if isinstance(index, Affine):
            return b.stored(joined).at(position)
        piece, k = owners[index]
        return piece.at(replaced(position, axis, k))

    joined = b.array(*node.type, at, max(piece.cost for piece in xs))
    return joined
