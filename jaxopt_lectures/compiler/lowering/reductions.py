"""Reductions and products. The order of their terms follows from the shapes alone."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxopt_lectures.compiler.ir.indices import Index, Position, Shape, flatten
from jaxopt_lectures.compiler.ir.scalars import (
    Expr,
    as_magnitude,
    bits_of,
    constant,
    fma,
    from_parts,
    is_magnitude,
    parts,
)
from jaxopt_lectures.compiler.ir.statements import Write
from jaxopt_lectures.compiler.lowering.builder import Array, Builder, positions, writes_of
from jaxopt_lectures.compiler.lowering.elementwise import convert_array, scalar_rule
from jaxopt_lectures.compiler.lowering.interpreter import RULES, ArrayType, rule

Summand = tuple[Expr, ...]  # A scalar, or two whose product is fused with the sum.

_CHAIN = 4  # The fewest terms of an unrolled reduction that are worth a running total of their own.


def identity_of(op: str, dtype: np.dtype) -> Expr:
    if op in ("max", "min") and dtype.kind != "b":
        low, high = (-math.inf, math.inf)
        if dtype.kind in "iu":
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return constant(low if op == "max" else high, dtype)
    return constant(~dtype.type(0) if op == "and" else op in ("mul", "min"), dtype)


def _take_in(op: str, total: Expr | None, term: Summand) -> Expr:
    dtype = term[0].dtype
    if len(term) == 2 and total is not None and dtype.kind == "f":
        return fma(term[0], term[1], total)
    value = term[0] if len(term) == 1 else scalar_rule("mul", dtype)(*term)
    return value if total is None else scalar_rule(op, dtype)(total, value)


def _fold(op: str, terms: Sequence[Summand], is_whole: bool = True) -> Expr:
    count = min(max(len(terms) // _CHAIN, 1), 4)
    totals: list[Any] = [None] * count
    if is_whole and op == "add" and len(terms) > 1:  # XLA's sum of several −0 is +0.
        totals[0] = terms[0][0].like(0)
    for k, term in enumerate(terms):
        totals[k % count] = _take_in(op, totals[k % count], term)
    return functools.reduce(scalar_rule(op, totals[0].dtype), totals)


def reduce(
    b: Builder,
    out: ArrayType,
    op: str,
    reduced: Shape,
    term: Callable[[Position, Position], Summand],
    order: Sequence[int],
) -> Array:
    """Each entry of the result combines `term(its position, p)` over all p in the shape `reduced`.

    `order` sorts the result's axes, then those reduced, as the operand has them.
    """
    if 0 in reduced:
        return b.filled(out.shape, identity_of(op, out.dtype))
    rank, lengths = len(out.shape), (*out.shape, *reduced)
    looped = sorted(order[axis] for axis in b.looped(tuple(lengths[axis] for axis in order)))
    if not looped:
        entries = [
            _fold(op, [term(p, q) for q in positions(reduced)]) for p in positions(out.shape)
        ]
        return b.listed(out.shape, out.dtype, entries)
    outer = [axis for axis in looped if axis < rank]
    inner = [axis - rank for axis in looped if axis >= rank]
    buffer = b.buffer(math.prod(out.shape), out.dtype)

    def result(position: Position, counters: Sequence[Index]) -> list[Write]:
        given = dict(zip(inner, counters, strict=True))
        terms = [term(position, q) for q in positions(reduced, given)]
        address = flatten(position, out.shape)
        if not inner:
            return writes_of(buffer, address, _fold(op, terms))
        new = terms[0] if len(terms) == 1 else (_fold(op, terms, is_whole=False),)
        is_norm = op == "max" and is_magnitude(new[0])  # These compare as integers, more cheaply.
        starts = parts(constant(0, out.dtype) if is_norm else identity_of(op, out.dtype))
        totals = [Expr("accumulator", start.dtype, detail=start) for start in starts]
        old = as_magnitude(bits_of(totals[0]), out.dtype) if is_norm else from_parts(*totals)
        writes = writes_of(buffer, address, _take_in(op, old, new))
        for write, total in zip(writes, totals, strict=True):
            write.accumulator, write.is_sum = total, op == "add" and total.dtype.kind == "f"
        return writes

    def loops(count: int, tile: int, first: int) -> None:
        """`count` iterations of the last outer loop, each for `tile` results, from `first` on."""

        def body(counters: Sequence[Index]) -> list[Write]:
            given = dict(zip(outer, counters, strict=False))
            tiles = [
                given | {a: given[a] * tile + first + k for a in outer[-1:]} for k in range(tile)
            ]
            places = [place for one in tiles for place in positions(out.shape, one)]
            return [write for place in places for write in result(place, counters[len(outer) :])]

        extents = [*(lengths[a] for a in outer[:-1]), *[count] * bool(outer)]
        if count * tile or not outer:
            b.nest((*extents, *(reduced[a] for a in inner)), body, len(outer) if inner else None)

    last = lengths[outer[-1]] if outer else 1
    unrolled = math.prod(lengths) // math.prod(lengths[axis] for axis in looped)
    most = b.unrolling.row if outer and order[-1] == outer[-1] else b.unrolling.tile
    tile = max(most // unrolled, 1) if outer and inner else 1
    loops(last // tile, tile, 0)
    loops(1, last % tile, last - last % tile) if outer else None
    return b.in_buffer(buffer, out.shape, out.dtype)


def _reduction(op: str) -> Callable[..., Array]:
    def lower(b: Builder, out: ArrayType, x: Array, *, axes: Sequence[int]) -> Array:
        moved = [*(axis for axis in range(len(x.shape)) if axis not in axes), *sorted(axes)]
        order = sorted(range(len(moved)), key=moved.__getitem__)
        operands = x.factors if op == "add" and x.factors is not None else (x,)

        def term(kept: Position, reduced: Position) -> Summand:
            both = (*kept, *reduced)
            return tuple(operand.at(tuple(both[k] for k in order)) for operand in operands)

        return reduce(b, out, op, tuple(x.shape[axis] for axis in sorted(axes)), term, order)

    return lower


RULES.update({f"reduce_{op}": _reduction(op) for op in ("max", "min", "and", "or", "xor")})
RULES.update(reduce_sum=_reduction("add"), reduce_prod=_reduction("mul"))


@rule("dot_general")
def _dot_general(
    b: Builder, out: ArrayType, x: Array, y: Array, *, dimension_numbers: Any
) -> Array:
    summed, batched = dimension_numbers
    reduced = tuple(x.shape[axis] for axis in summed[0])
    rank, first_free = len(out.shape), len(batched[0])
    operands, sources = [], []  # For each axis of an operand, its place among all the axes.
    for operand, own_summed, own_batched in zip((x, y), summed, batched, strict=True):
        free = [a for a in range(len(operand.shape)) if a not in (*own_summed, *own_batched)]
        places = {axis: k for k, axis in enumerate(own_batched)}
        places |= {axis: first_free + k for k, axis in enumerate(free)}
        places |= {axis: rank + k for k, axis in enumerate(own_summed)}
        first_free += len(free)
        operand = convert_array(b, operand, out.dtype)
        is_reused = operand.size < math.prod(out.shape) * math.prod(reduced)
        operands.append(b.reusable(operand) if is_reused else operand)
        sources.append([places[axis] for axis in range(len(operand.shape))])

    def term(kept: Position, inner: Position) -> Summand:
        both = (*kept, *inner)
        factors = [
            z.at(tuple(both[k] for k in at)) for z, at in zip(operands, sources, strict=True)
        ]
        return (factors[0] & factors[1],) if out.dtype.kind == "b" else tuple(factors)

    # The loops follow the larger operand's axes, as those that make or use it do.
    larger_first = sources if x.size >= y.size else sources[::-1]
    order = list(dict.fromkeys([*larger_first[0], *larger_first[1]]))
    return reduce(b, out, "or" if out.dtype.kind == "b" else "add", reduced, term, order)
