"""Loads and stores. A buffer that varies has the lanes of each entry side by side."""

import hashlib
from typing import Any

import numpy as np

from jaxopt_lectures.compiler.codegen.instructions import Function, Type, type_of
from jaxopt_lectures.compiler.ir.scalars import BOOL, INT64, Op
from jaxopt_lectures.compiler.ir.statements import Buffer
from jaxopt_lectures.compiler.passes.storage import Storage

_BYTE = np.dtype("uint8")  # What a boolean takes in memory.

Base = tuple[str, int] | None  # The part of an index that is not constant, and its lanes.


class Memory:
    """The function must have the pointers %scratch, and %argument0 and so on.

    Attributes:
        notes: Metadata for the loads and stores to come.
    """

    def __init__(self, f: Function, storage: Storage, varying: set[Any], lanes: int) -> None:
        self._f, self._storage, self._varying, self._lanes = f, storage, varying, lanes
        self._variables: dict[tuple[Buffer, int], str] = {}
        self.notes = ""

    def type(self, item: Any) -> Type:
        """Of an expression, or of a buffer's entry."""
        return type_of(item.dtype, self._lanes if item in self._varying else 1)

    def owner(self, buffer: Buffer) -> Buffer:
        return self._storage.owners.get(buffer, buffer)

    def is_guarded(self, buffer: Buffer) -> bool:
        return buffer in self._storage.guarded

    def load(self, buffer: Buffer, base: Base, offset: int) -> str:
        f, kind = self._f, self.type(buffer)
        if self._is_in_registers(buffer):
            return f.get(kind, self._variable(buffer, offset))
        stored = _as_stored(kind.dtype, max(kind.lanes, base[1] if base else 1))
        pointer, size = self._pointer(buffer, base, offset), str(kind.dtype.itemsize)
        if base is None or base[1] == 1:
            found = f.value(f"load {stored.text}, ptr {pointer}, align {size}{self.notes}")
        else:
            name = f"llvm.masked.gather.{stored.suffix}.v{stored.lanes}p0"
            found = f.call(
                name, stored.text, *self._all_lanes(pointer, size), (stored.text, "poison")
            )
        if kind.dtype == BOOL:
            return f.value(f"icmp ne {stored.text} {found}, zeroinitializer")
        return found

    def store(self, buffer: Buffer, base: Base, offset: int, value: str) -> None:
        f, kind = self._f, self.type(buffer)
        if self._is_in_registers(buffer):
            f.set(kind, self._variable(buffer, offset), value)
            return
        stored = _as_stored(kind.dtype, kind.lanes)
        value = f.operation(Op.CONVERT, stored, kind, value)
        pointer, size = self._pointer(buffer, base, offset), str(kind.dtype.itemsize)
        if base is None or base[1] == 1:
            f.do(f"store {stored.text} {value}, ptr {pointer}, align {size}{self.notes}")
        else:
            name = f"llvm.masked.scatter.{stored.suffix}.v{stored.lanes}p0"
            f.call(name, "void", (stored.text, value), *self._all_lanes(pointer, size))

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
            lane = f"{indices.text} <{', '.join(f'i64 {k}' for k in range(kind.lanes))}>"
        start = self.start(buffer, offset * step)
        return f.value(f"getelementptr {entry}, ptr {start}, {indices.text} {base[0]}, {lane}")

    def _all_lanes(self, pointers: str, alignment: str) -> list[tuple[str, str]]:
        mask = type_of(BOOL, self._lanes)
        vector = f"<{self._lanes} x ptr>"
        return [(vector, pointers), ("i32", alignment), (mask.text, mask.constant(True))]

    def _is_in_registers(self, buffer: Buffer) -> bool:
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
