"""Loads and stores. A buffer that varies has the lanes of each entry side by side."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxopt_lectures.compiler.codegen.instructions import Function, Type, type_of
from jaxopt_lectures.compiler.ir.scalars import BOOL, INT64, Op
from jaxopt_lectures.compiler.ir.statements import Buffer
from jaxopt_lectures.compiler.passes.storage import Storage
from jaxopt_lectures.compiler.passes.vectors import Vector

_WORD = np.dtype("int32")
_BYTE = np.dtype("uint8")  # What a boolean takes in memory.

# The part of an index that is not constant; its lanes; and its stride along a loop's vector.
Base = tuple[str, int, int] | None
_MOST_SHUFFLED = 4  # Up to this stride, a vector is picked from one wider load.


class Memory:
    """The function must have the pointers %scratch, and %argument0 and so on.

    Attributes:
        strides: Those of the loop that runs along a vector, while one does: see `Vector`.
    """

    def __init__(self, f: Function, storage: Storage, varying: set[Any], lanes: int) -> None:
        self._f, self._storage, self._varying, self._lanes = f, storage, varying, lanes
        self._variables: dict[tuple[Buffer, int], str] = {}
        self.strides: dict[Any, int] = {}
        self._in_vector: set[Any] = set()
        self._width = 1

    @contextlib.contextmanager
    def along(self, vector: Vector, width: int) -> Iterator[None]:
        self.strides, self._in_vector, self._width = vector.strides, vector.varying, width
        yield
        self.strides, self._in_vector, self._width = {}, set(), 1

    def type(self, item: Any) -> Type:
        """Of an expression, or of a buffer's entry."""
        if item in self._in_vector:
            return type_of(item.dtype, self._width)
        return type_of(item.dtype, self._lanes if item in self._varying else 1)

    def type_at(self, buffer: Buffer, base: Base) -> Type:
        """Of what a load or a store there moves."""
        lanes = 1 if base is None else self._width if base[2] else base[1]
        return type_of(buffer.dtype, max(self.type(buffer).lanes, lanes))

    def owner(self, buffer: Buffer) -> Buffer:
        return self._storage.owners.get(buffer, buffer)

    def is_guarded(self, buffer: Buffer) -> bool:
        return buffer in self._storage.guarded

    def load(self, buffer: Buffer, base: Base, offset: int) -> str:
        f, kind = self._f, self.type_at(buffer, base)
        if self.is_in_registers(buffer):
            return f.get(kind, self._variable(buffer, offset))
        stored, size = _as_stored(kind.dtype, kind.lanes), str(kind.dtype.itemsize)
        if (
            base is not None
            and kind.lanes > 1
            and 0 < abs(base[2]) <= _MOST_SHUFFLED
            and base[2] != 1
        ):
            span = base[2] * (kind.lanes - 1)
            wide, first = _as_stored(kind.dtype, abs(span) + 1).text, min(span, 0)
            pointer = self._pointer(buffer, base, offset + first)
            found = f.value(f"load {wide}, ptr {pointer}, align {size}")
            places = type_of(_WORD, kind.lanes)
            picks = f"{places.text} {places.steps(base[2], -first)}"
            found = f.value(f"shufflevector {wide} {found}, {wide} poison, {picks}")
        elif (apart := self._apart(buffer, base, offset)) is None:
            found = f.value(
                f"load {stored.text}, ptr {self._pointer(buffer, base, offset)}, align {size}"
            )
        else:
            name = f"llvm.masked.gather.{stored.suffix}.v{stored.lanes}p0"
            found = f.call(name, stored.text, *apart, (stored.text, "poison"))
        if kind.dtype == BOOL:
            return f.value(f"icmp ne {stored.text} {found}, zeroinitializer")
        return found

    def store(self, buffer: Buffer, base: Base, offset: int, value: str) -> None:
        f, kind = self._f, self.type_at(buffer, base)
        if self.is_in_registers(buffer):
            f.set(kind, self._variable(buffer, offset), value)
            return
        stored = _as_stored(kind.dtype, kind.lanes)
        value = f.operation(Op.CONVERT, stored, kind, value)
        if (apart := self._apart(buffer, base, offset)) is None:
            pointer = self._pointer(buffer, base, offset)
            f.do(f"store {stored.text} {value}, ptr {pointer}, align {kind.dtype.itemsize}")
        else:
            name = f"llvm.masked.scatter.{stored.suffix}.v{stored.lanes}p0"
            f.call(name, "void", (stored.text, value), *apart)

    def in_lane(self, buffer: Buffer, index: str, lane: str) -> tuple[str, str]:
        """The type of one lane's part of an entry, and a pointer to it."""
        kind, element = self.type(buffer), _as_stored(buffer.dtype, 1).text
        if kind.lanes > 1:
            index = self._f.value(
                f"add i64 {self._f.value(f'mul i64 {index}, {kind.lanes}')}, {lane}"
            )
        start = self.start(buffer)
        return element, self._f.value(f"getelementptr inbounds {element}, ptr {start}, i64 {index}")

    def start(self, buffer: Buffer, skipped: int = 0) -> str:
        """A pointer to the first entry, or so many bytes beyond."""
        owner = self.owner(buffer)
        if owner.table is not None:
            origin = self._table(owner.table)
        elif owner.argument is not None:
            origin = f"%argument{owner.argument}"
            self._f.module.arguments.add(owner.argument)
        else:
            origin = "%scratch"
        skipped += self._storage.offsets.get(owner, 0)
        return (
            self._f.value(f"getelementptr i8, ptr {origin}, i64 {skipped}") if skipped else origin
        )

    def _pointer(self, buffer: Buffer, base: Base, offset: int) -> str:
        f, kind = self._f, self.type(buffer)
        element, step = _as_stored(kind.dtype, 1).text, kind.lanes * kind.dtype.itemsize
        if base is None:
            return self.start(buffer, offset * step)
        indices = type_of(INT64, base[1])
        entry = f"[{kind.lanes} x {element}]"
        lane = "i64 0"
        if base[1] > 1 and kind.lanes > 1:
            lane = f"{indices.text} {indices.steps(1)}"
        start = self.start(buffer, offset * step)
        return f.value(f"getelementptr {entry}, ptr {start}, {indices.text} {base[0]}, {lane}")

    def _apart(self, buffer: Buffer, base: Base, offset: int) -> list[tuple[str, str]] | None:
        """The pointers, alignment and mask of a gather or a scatter; None if the entries adjoin."""
        lanes = self.type_at(buffer, base).lanes
        if base is None or lanes == 1 or (base[1] == 1 and base[2] in (0, 1)):
            return None
        pointers, indices = self._pointer(buffer, base, offset), type_of(INT64, lanes)
        if base[2]:
            steps = f"{indices.text} {indices.steps(base[2] * buffer.dtype.itemsize)}"
            pointers = self._f.value(f"getelementptr i8, ptr {pointers}, {steps}")
        mask, size = type_of(BOOL, lanes), str(buffer.dtype.itemsize)
        return [(f"<{lanes} x ptr>", pointers), ("i32", size), (mask.text, mask.constant(True))]

    def is_in_registers(self, buffer: Buffer) -> bool:
        return (
            buffer.argument is None and buffer.table is None and buffer not in self._storage.owners
        )

    def _variable(self, buffer: Buffer, offset: int) -> str:
        if (buffer, offset) not in self._variables:
            self._variables[buffer, offset] = self._f.variable(self.type(buffer))
        return self._variables[buffer, offset]

    def _table(self, values: np.ndarray) -> str:
        data, definitions = values.tobytes(), self._f.module.definitions
        name = f"@table{hashlib.sha256(data).hexdigest()[:24]}"
        if name not in definitions:
            escaped = "\\" + data.hex("\\")
            definitions[name] = (
                f'{name} = private constant [{len(data)} x i8] c"{escaped}", align 64'
            )
        return name


def _as_stored(dtype: np.dtype, lanes: int) -> Type:
    return type_of(_BYTE if dtype == BOOL else dtype, lanes)
