"""Instructions for one solve on a warp, whose threads take the place of a CPU's vector.

They deal out the turns of the loop that would run along the vector, and all repeat the rest. So
they agree on every branch outside those loops. They share the scratch memory, but need not keep
step, so they wait for one another before anything in it changes.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from jaxopt_lectures.compiler.codegen.emitter import Emitter
from jaxopt_lectures.compiler.codegen.instructions import Type, type_of
from jaxopt_lectures.compiler.codegen.memory import Base
from jaxopt_lectures.compiler.ir.scalars import INT64, Op
from jaxopt_lectures.compiler.ir.statements import Buffer, Claim, Nest
from jaxopt_lectures.compiler.passes.placement import Place
from jaxopt_lectures.compiler.passes.vectors import Vector, vector_of

WARP = 32  # Threads.
EVERY_THREAD = ("i32", "-1")

_WORD = type_of(np.dtype("uint32"), 1)


class WarpEmitter(Emitter):
    """The function must also have %thread, the thread's place in its warp."""

    _is_dealt = False  # Whether the threads are in a loop that they have dealt out.

    def _vector_of(self, nest: Nest, place: Place) -> Vector | None:
        found = vector_of(nest, place, self._placement, 8 * WARP)
        if found is None or not nest.is_ordered:
            return found
        # Out of step, one thread's write could meet another's from a different turn or place.
        is_apart = len(nest.writes) == 1 or not any(write.combine for write in nest.writes)
        return found if is_apart and found.level == len(nest.counters) - 1 else None

    def _widths(self, nest: Nest) -> Iterator[tuple[int, int, int]]:
        """Each thread has scalars, so one stretch does."""
        assert self._vector is not None
        yield 0, nest.counters[self._vector.level].extent, 1

    def _turns(self, nest: Nest, level: int) -> Iterator[None]:
        counter, is_along = nest.counters[level], self._vector and self._vector.level == level
        loop = self._entries(counter.extent) if is_along else self._f.count(0, counter.extent)
        with loop as self._values.names[counter]:
            yield

    @contextlib.contextmanager
    def _entries(self, size: int) -> Iterator[str]:
        f = self._f
        self._wait()
        self._is_dealt = True
        with f.when(f.value(f"icmp slt i64 %thread, {size}")), f.count("%thread", size, WARP) as k:
            yield k
        self._is_dealt = False
        self._wait()

    def _merged(self, op: Op, kind: Type, parts: str) -> str:
        """Pairs of threads swap their parts, ever farther apart, and all end with the same bits."""
        for level in range(WARP.bit_length() - 1):
            parts = self._f.operation(op, kind, kind, parts, self._swapped(kind, parts, 1 << level))
        return parts

    def _swapped(self, kind: Type, value: str, distance: int) -> str:
        f, bits = self._f, type_of(np.dtype(f"u{kind.dtype.itemsize}"), 1)
        how = Op.BITCAST if kind.dtype.kind == "f" else Op.CONVERT
        value = f.operation(how, bits, kind, value)

        def swap(word: str) -> str:
            arguments = [("i32", own) for own in (word, str(distance), str(WARP - 1))]
            return f.call("llvm.nvvm.shfl.sync.bfly.i32", "i32", EVERY_THREAD, *arguments)

        found = f.operation(
            Op.CONVERT, bits, _WORD, swap(f.operation(Op.CONVERT, _WORD, bits, value))
        )
        if kind.dtype.itemsize == 8:
            high = swap(f.value(f"trunc i64 {f.value(f'lshr i64 {value}, 32')} to i32"))
            high = f.value(f"shl i64 {f.value(f'zext i32 {high} to i64')}, 32")
            found = f.value(f"or i64 {found}, {high}")
        return f.operation(how, kind, bits, found)

    def _store(self, buffer: Buffer, base: Base, offset: int, value: str, masked: bool) -> None:
        if not (self._is_dealt or self._memory.is_in_registers(buffer)):
            self._wait()  # All then store the same value, so none need wait again to read it.
        super()._store(buffer, base, offset, value, masked)

    def _claim(self, claim: Claim) -> None:
        self._wait()
        super()._claim(claim)

    def _next_share(self) -> str:
        f, word = self._f, type_of(INT64, 1)
        f.set(word, first := f.variable(word), "0")
        with f.when(f.value("icmp eq i64 %thread, 0")):
            f.set(word, first, super()._next_share())
        return self._merged(Op.OR, word, f.get(word, first))

    def _wait(self) -> None:
        self._f.call("llvm.nvvm.bar.warp.sync", "void", EVERY_THREAD)
