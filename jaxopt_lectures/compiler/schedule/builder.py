"""Arrays as functions from a position to a scalar, and the statements that store them.

A small array is a list of scalars, so its slices and constants cost nothing. A large one stays a
function until it must be stored, which fuses it with its consumer. Its short axes are then
unrolled and its long ones become loops. A new loop joins an earlier one of the same extents if it
needs nothing from that but values of the same iteration, which it then takes without a load.
"""

import contextlib
import dataclasses
import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxopt_lectures.compiler.ir.indices import (
    Affine,
    Index,
    Position,
    Shape,
    base_and_offset,
    flatten,
    index_of,
)
from jaxopt_lectures.compiler.ir.scalars import (
    Constant,
    Expr,
    from_parts,
    parts,
)
from jaxopt_lectures.compiler.ir.statements import (
    Branch,
    Buffer,
    Copy,
    Counter,
    Loop,
    Nest,
    Region,
    Statement,
    Write,
    table_of,
)

Reader = Callable[[Position], Expr]


@dataclasses.dataclass(frozen=True)
class Unrolling:
    """An array is small if it has at most `entries`, along axes no longer than `axis`.

    A loop's body holds at most `axis` entries of a large one. A reduction works on so many results
    at once that none waits for the last: on a `tile` of them, or on a `row` if they are adjacent.
    A product of matrices works on a `square` with that side, or a `panel` wide along a row.
    A large array's `last` axis is unrolled only up to this length, since a vector may run along it.
    """

    entries: int = 40
    axis: int = 16
    tile: int = 8
    row: int = 8
    square: int = 4
    panel: int = 4
    last: int = 16


def along_loops(axis: int) -> Unrolling:
    """For a kernel with one lane, whose vectors run along its loops."""
    return Unrolling(axis=axis, row=1, tile=4, panel=1, last=3)


@dataclasses.dataclass(frozen=True, eq=False)
class Array:
    """`at(position)` gives an entry.

    Attributes:
        cost: The operations that `at` repeats with every call.
        entries: All of them in row-major order, if they are known.
        buffer: What holds them in that order, if anything.
        fill: The one scalar that they all are, if so.
        is_constant: Whether it depends on no argument.
    """

    shape: Shape
    dtype: np.dtype
    at: Reader
    cost: int = 0
    entries: Sequence[Expr] | None = None
    buffer: Buffer | None = None
    fill: Expr | None = None
    is_constant: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def item(self) -> Expr:
        return self.at((0,) * len(self.shape))


def positions(shape: Shape, counters: Mapping[int, Index] | None = None) -> Iterator[Position]:
    """All of them in row-major order, but for the axes that have `counters`."""
    given = counters or {}
    return itertools.product(*([given[a]] if a in given else range(n) for a, n in enumerate(shape)))


def writes_of(buffer: Buffer, address: Index, value: Expr, **options: Any) -> list[Write]:
    """A complex number takes two places."""
    pieces = parts(value)
    base, offset = base_and_offset(address * len(pieces))
    return [Write(buffer, base, offset + k, piece, **options) for k, piece in enumerate(pieces)]


class Builder:
    """Appends statements to the present `region`."""

    def __init__(self, unrolling: Unrolling) -> None:
        self.region = Region()
        self.unrolling = unrolling
        self._clock = itertools.count(1)
        self._stored: ChainMap[Hashable, Buffer] = ChainMap()  # In the regions that are open.
        self._values: dict[Nest, dict[Hashable, Expr]] = {}  # What each writes in an iteration.
        self._at_hand: dict[Hashable, Expr] = {}  # Those of the nest that is being joined.

    # Arrays.

    def looped(self, shape: Shape) -> list[int]:
        """The axes that become loops: none for a small array, or else all but the shortest."""
        size, limit = math.prod(shape), self.unrolling
        if size == 0 or (size <= limit.entries and max(shape, default=0) <= limit.axis):
            return []
        axes, unrolled = sorted(range(len(shape)), key=lambda axis: (shape[axis], -axis)), 1
        if shape[-1] > limit.last:
            axes.sort(key=lambda axis: axis == len(shape) - 1)
        while len(axes) > 1 and (unrolled := unrolled * shape[axes[0]]) <= limit.axis:
            axes.pop(0)
        return sorted(axes)

    def array(
        self, shape: Shape, dtype: np.dtype, at: Reader, cost: int = 0, **facts: Any
    ) -> Array:
        if self.looped(shape):
            return Array(shape, dtype, at, cost, **facts)
        return self.listed(shape, dtype, [at(position) for position in positions(shape)], **facts)

    def filled(self, shape: Shape, value: Expr) -> Array:
        entries = None if self.looped(shape) else [value] * math.prod(shape)
        known = all(isinstance(part, Constant) for part in parts(value))
        return Array(
            shape, value.dtype, lambda _: value, entries=entries, fill=value, is_constant=known
        )

    def listed(self, shape: Shape, dtype: np.dtype, entries: Sequence[Expr], **facts: Any) -> Array:
        def at(position: Position) -> Expr:
            address = flatten(position, shape)
            if not isinstance(address, Affine):
                return entries[address]
            fixed = {a: i for a, i in enumerate(position) if not isinstance(i, Affine)}
            first, *rest = (entries[flatten(p, shape)] for p in positions(shape, fixed))  # type: ignore[index]
            if all(entry is first for entry in rest):
                return first
            return self.load(facts.get("buffer") or self._spill(entries), address, dtype)

        facts["is_constant"] = all(isinstance(entry, Constant) for entry in entries)
        if entries and all(entry is entries[0] for entry in entries):
            facts["fill"] = entries[0]
        return Array(shape, dtype, at, entries=entries, **facts)

    def in_buffer(self, buffer: Buffer, shape: Shape, dtype: np.dtype) -> Array:
        return self.array(
            shape,
            dtype,
            lambda position: self.load(buffer, flatten(position, shape), dtype),
            buffer=buffer,
            is_constant=buffer.table is not None,
        )

    def reusable(self, array: Array) -> Array:
        """The same, such that reading an entry twice repeats no work."""
        return self.stored(array) if array.cost else array

    def stored(self, array: Array) -> Array:
        """The same, in a buffer."""
        if array.buffer is not None:
            return array
        if array not in self._stored:
            self._stored[array] = self.buffer(array.size, array.dtype)
            self.write(self._stored[array], array)
        return self.in_buffer(self._stored[array], array.shape, array.dtype)

    def snapshot(self, array: Array) -> Array:
        """The same, read now, so that what it was made from may be overwritten."""
        if array.is_constant:
            return array
        self.write(buffer := self.buffer(array.size, array.dtype), array)
        return self.in_buffer(buffer, array.shape, array.dtype)

    # Memory.

    def buffer(self, size: int, dtype: np.dtype, **facts: Any) -> Buffer:
        if dtype.kind == "c":
            size, dtype = 2 * size, np.finfo(dtype).dtype
        facts.setdefault("home", self.region)
        return Buffer(dtype, size, **facts)

    def load(self, buffer: Buffer, address: Index, dtype: np.dtype) -> Expr:
        if dtype.kind == "c":
            return from_parts(*(self.load(buffer, address * 2 + k, buffer.dtype) for k in (0, 1)))
        found = self._at_hand.get((buffer, *base_and_offset(address))) if self._at_hand else None
        return buffer.load(address) if found is None else found

    def _spill(self, entries: Sequence[Expr]) -> Buffer:
        """Memory for scalars that a loop is about to index, written as early as it can be."""
        pieces = tuple(piece for entry in entries for piece in parts(entry))
        if pieces not in self._stored:
            if all(isinstance(piece, Constant) for piece in pieces):
                buffer = table_of(np.array([c.value for c in pieces if isinstance(c, Constant)]))
            else:
                buffer = self.buffer(len(pieces), pieces[0].dtype)
                buffer.ready = math.floor(max(piece.ready for piece in pieces)) + 0.5
                writes = [Write(buffer, None, k, piece) for k, piece in enumerate(pieces)]
                self.region.statements.append(Nest(buffer.ready, (), writes))
            self._stored[pieces] = buffer
        return self._stored[pieces]

    # Statements.

    def add(self, kind: Callable[..., Statement], *fields: Any, writing: Sequence[Buffer]) -> Any:
        """Append a statement of that kind."""
        statement = kind(next(self._clock), *fields)
        self.region.statements.append(statement)
        for buffer in writing:
            buffer.ready = statement.time
        return statement

    def write(
        self,
        target: Buffer,
        array: Array,
        address: Callable[[Position], Index] | None = None,
        masked: bool = False,
    ) -> None:
        """Store each entry at its `address`; by default in row-major order."""
        if address is None and array.buffer is not None and self.looped(array.shape):
            self.add(Copy, target, array.buffer, masked, writing=[target])
            return
        place = address or (lambda position: flatten(position, array.shape))
        self.for_each(
            array.shape, lambda at: writes_of(target, place(at), array.at(at), masked=masked)
        )

    def copy(self, target: Buffer, array: Array) -> None:
        """As `write`, for a target that will be partly overwritten: no loop takes its values."""
        self.write(target, self.stored(array) if self.looped(array.shape) else array)

    def assign(self, targets: Sequence[Buffer], arrays: Sequence[Array], masked: bool) -> None:
        """Overwrite all `targets` at once with arrays that may read them."""
        pairs = [(t, a) for t, a in zip(targets, arrays, strict=True) if a.buffer is not t]
        small = [(t, a) for t, a in pairs if not self.looped(a.shape)]
        large = [(t, a, self.buffer(a.size, a.dtype)) for t, a in pairs if self.looped(a.shape)]
        for _, array, temporary in large:
            self.write(temporary, array)
        self.nest(
            (),
            lambda _: [
                write
                for target, array in small
                for k, position in enumerate(positions(array.shape))
                for write in writes_of(target, k, array.at(position), masked=masked)
            ],
        )
        for target, _, temporary in large:
            self.add(Copy, target, temporary, masked, writing=[target])

    def for_each(
        self, shape: Shape, body: Callable[[Position], list[Write]], is_ordered: bool = False
    ) -> None:
        axes = self.looped(shape)

        def writes(counters: Sequence[Index]) -> list[Write]:
            given = dict(zip(axes, counters, strict=True))
            return [write for position in positions(shape, given) for write in body(position)]

        self.nest(tuple(shape[axis] for axis in axes), writes, is_ordered=is_ordered)

    def nest(
        self,
        extents: Shape,
        body: Callable[[Sequence[Index]], list[Write]],
        kept: int | None = None,
        is_ordered: bool = False,
    ) -> None:
        """Loops around the writes that `body` gives for their counters. See `Nest`."""
        nest = None if is_ordered or not extents else self._last_nest(extents, kept)
        writes = [] if nest is None else self._evaluate(body, nest.counters, self._values[nest])
        if nest is None or not all(_can_join(write, nest) for write in writes):
            counters = tuple(map(Counter, extents))
            writes = self._evaluate(body, counters, {})
            nest = self.add(Nest, counters, [], kept, is_ordered, writing=())
            self._values[nest] = {}
        assert nest is not None
        nest.writes += writes
        nest.kept = nest.kept if kept is None else kept
        for write in writes:
            write.buffer.ready = max(write.buffer.ready, nest.time)
            if write.accumulator is None and not write.masked:
                self._values[nest][write.buffer, write.base, write.offset] = write.value

    def _last_nest(self, extents: Shape, kept: int | None) -> Nest | None:
        for nest in reversed(self.region.statements):
            if (
                isinstance(nest, Nest)
                and tuple(counter.extent for counter in nest.counters) == extents
                and (kept is None or nest.kept in (None, kept))
                and not nest.is_ordered
            ):
                return nest
        return None

    def _evaluate(
        self,
        body: Callable[[Sequence[Index]], list[Write]],
        counters: Sequence[Expr],
        at_hand: dict[Hashable, Expr],
    ) -> list[Write]:
        outer, self._at_hand = self._at_hand, at_hand
        writes = body([index_of(counter) for counter in counters])
        self._at_hand = outer
        return writes

    @contextlib.contextmanager
    def inside(self, region: Region) -> Iterator[Region]:
        outer, self.region, self._stored = self.region, region, self._stored.new_child()
        yield region
        region.statements.sort(key=lambda statement: statement.time)
        self.region, self._stored = outer, self._stored.parents

    def branch(self, condition: Expr, exits: bool = False) -> Any:
        """`with` this, statements go into the branch."""
        return self.inside(self.add(Branch, condition, Region(), exits, writing=()).body)

    def loop(self, body: Region) -> Any:
        return self.inside(self.add(Loop, body, writing=()).body)


def _can_join(write: Write, nest: Nest) -> bool:
    return write.buffer.ready <= nest.time and all(x.ready < nest.time for x in write.operands)
