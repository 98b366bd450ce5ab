"""Indices as affine sums, so that two equal addresses are seen to be equal."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from jaxopt_lectures.compiler.ir.scalars import (
    INT64,
    Constant,
    Expr,
    clamp,
    constant,
    convert,
    minimum,
)


@dataclasses.dataclass(frozen=True)
class Affine:
    """Σ coefficient · variable + offset, for variables that are int64 expressions."""

    terms: tuple[tuple[Expr, int], ...]
    offset: int = 0

    def __add__(self, other: "Index") -> "Affine":
        if isinstance(other, Affine):
            terms = sorted(self.terms + other.terms, key=lambda term: term[0].number)
            return Affine(tuple(terms), self.offset + other.offset)
        return Affine(self.terms, self.offset + int(other))

    def __mul__(self, factor: int) -> "Affine":
        terms = tuple((variable, int(factor) * own) for variable, own in self.terms)
        return Affine(terms, self.offset * int(factor))

    __radd__ = __add__


T = TypeVar("T")

Index: TypeAlias = int | Affine
Position: TypeAlias = tuple[Index, ...]
Shape: TypeAlias = tuple[int, ...]


def index_of(x: Expr) -> Index:
    """An int64 that is known to be in range."""
    return int(x.value) if isinstance(x, Constant) else Affine(((x, 1),))


def clamped_index(x: Expr, highest: int) -> Index:
    """Any integer, moved into the range from 0 to `highest`."""
    if highest == 0:
        return 0
    highest = min(highest, np.iinfo(x.dtype).max)
    return index_of(
        convert(minimum(x, highest) if x.dtype.kind == "u" else clamp(0, x, highest), INT64)
    )


def base_and_offset(index: Index) -> tuple[Expr | None, int]:
    """The part that is known only when the kernel runs, and the rest."""
    if not isinstance(index, Affine):
        return None, int(index)
    first, *rest = (variable * coefficient for variable, coefficient in index.terms)
    return sum(rest, first), index.offset


def as_expression(index: Index) -> Expr:
    base, offset = base_and_offset(index)
    return constant(offset, INT64) if base is None else base + offset


def flatten(position: Sequence[Index], shape: Shape) -> Index:
    """The place of an entry in row-major order."""
    address: Index = 0
    for axis, index in enumerate(position):
        address = address + index * math.prod(shape[axis + 1 :])
    return address


def replaced(values: Sequence[T], axis: int, new: T) -> tuple[T, ...]:
    return (*values[:axis], new, *values[axis + 1 :])
