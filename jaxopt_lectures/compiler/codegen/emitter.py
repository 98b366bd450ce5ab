"""Instructions for statements. A branch runs under a mask, and is skipped if no lane takes it."""

import collections
import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jaxopt_lectures.compiler.codegen.expressions import Expressions, Machine, any_lane
from jaxopt_lectures.compiler.codegen.instructions import Function, Module, Type, type_of
from jaxopt_lectures.compiler.codegen.memory import Base, Memory
from jaxopt_lectures.compiler.ir.scalars import BOOL, INT64, Constant, Expr, Op
from jaxopt_lectures.compiler.ir.statements import (
    Branch,
    Buffer,
    Call,
    Claim,
    Copy,
    Load,
    Loop,
    Nest,
    Region,
    Transfer,
    Write,
)
from jaxopt_lectures.compiler.passes.placement import Place, Placement, inside
from jaxopt_lectures.compiler.passes.storage import Storage
from jaxopt_lectures.compiler.passes.vectors import Vector, vector_of

# A longer sum is taken in blocks of about the root of its length, to keep its rounding small.
_LONGEST_PLAIN_SUM = 128

Totals = dict[tuple[Write, Type], str]  # The variables of the reductions that are under way.

_STRETCH = 64  # Entries of a row that are moved at a time.


class Emitter:
    """Writes the body of a function that has the values which `Memory` names, and for a batch
    %rows, the count of rows; %next, a pointer to the first that nobody has claimed; and %share, how
    many of them to claim at once."""

    def __init__(
        self, placement: Placement, storage: Storage, varying: set[Any], machine: Machine
    ) -> None:
        self._f, self._placement, self._machine = Function(Module()), placement, machine
        self._memory = Memory(self._f, storage, varying, machine.lanes)
        self._values = Expressions(self._f, self._memory, machine)
        self._flags = type_of(BOOL, machine.lanes)
        self._is_divergent = False  # Whether lanes may disagree on the innermost branch.
        self._loops: list[tuple[str, str]] = []  # The variable with each one's mask, and its end.
        self._vector: Vector | None = None  # That of the nest at hand.

    def function(self, program: Region) -> Function:
        self.region(program, ())
        self._f.do("ret void")
        return self._f

    def region(self, region: Region, around: Place) -> None:
        for k, statement in enumerate(region.statements):
            place = (*around, k)
            if isinstance(statement, Nest):
                self._vector = self._vector_of(statement, place) if statement.counters else None
                self._nest(statement, place, 0)
                continue
            self._compute(place)
            if isinstance(statement, Branch):
                self._branch(statement, place)
            elif isinstance(statement, Loop):
                self._loop(statement, place)
            elif isinstance(statement, Copy):
                self._copy(statement)
            elif isinstance(statement, Call):
                self._call(statement)
            elif isinstance(statement, Claim):
                self._claim(statement)
            else:
                self._transfer(statement)

    # Control flow.

    def _branch(self, branch: Branch, place: Place) -> None:
        f, values, flags = self._f, self._values, self._flags
        outer = values.mask, self._is_divergent
        self._is_divergent = self._memory.type(branch.condition).lanes > 1
        is_taken = values.get(branch.condition)
        if self._is_divergent:
            values.mask = f.operation(Op.AND, flags, flags, values.mask, is_taken)
            is_taken = any_lane(f, flags.lanes, values.mask)
        with f.when(is_taken):
            self.region(branch.body, place)
            if branch.exits:
                variable, end = self._loops[-1]
                is_over = "true"
                if self._is_divergent:
                    f.set(
                        flags,
                        variable,
                        left := f.operation(Op.XOR, flags, flags, outer[0], values.mask),
                    )
                    is_over = f.value(f"xor i1 {any_lane(f, flags.lanes, left)}, true")
                f.leave_if(is_over, end)
        values.mask, self._is_divergent = outer
        if branch.exits:
            values.mask = f.get(flags, self._loops[-1][0])

    def _loop(self, loop: Loop, place: Place) -> None:
        f, outer, variable = self._f, self._values.mask, self._f.variable(self._flags)
        f.set(self._flags, variable, outer)
        with f.forever() as end:
            self._loops.append((variable, end))
            self._values.mask = f.get(self._flags, variable)
            self.region(loop.body, place)
            self._loops.pop()
        self._values.mask = outer

    # Nests.

    def _vector_of(self, nest: Nest, place: Place) -> Vector | None:
        size = self._machine.loop_bytes
        return vector_of(nest, place, self._placement, size) if size else None

    def _nest(self, nest: Nest, place: Place, level: int) -> None:
        """The part of `nest` that lies within so many of its loops."""
        if level == len(nest.counters):
            self._compute(inside(place, level), nest.writes)
            return
        self._compute(inside(place, level))
        reductions = [w for w in nest.writes if w.accumulator is not None and level == nest.kept]
        if not reductions:
            for _ in self._turns(nest, level):
                self._nest(nest, place, level + 1)
            return
        totals: Totals = {}
        for _ in self._widths(nest) if self._is_reduced(nest) else [None]:
            totals |= self._starts(reductions)
        self._reduce(nest, place, level, totals)
        self._values.move_on()
        for write in reductions:
            self._store_result(write, totals, self._is_reduced(nest))

    def _is_reduced(self, nest: Nest) -> bool:
        """Whether its vector runs along the terms of its reductions."""
        return self._vector is not None and self._vector.level >= (nest.kept or 0)

    def _widths(self, nest: Nest) -> Iterator[tuple[int, int, int]]:
        """The stretches of the loop along the vector. Each has its own types while it lasts."""
        assert self._vector is not None
        for stretch in self._vector.stretches(nest.counters[self._vector.level].extent):
            with self._memory.along(self._vector, stretch[2]):
                yield stretch

    def _turns(self, nest: Nest, level: int) -> Iterator[None]:
        """The loop at this `level`, whose body is written once for each width of its vector."""
        counter, is_along = nest.counters[level], self._vector and self._vector.level == level
        for stretch in self._widths(nest) if is_along else [(0, counter.extent, 1)]:
            with self._f.count(*stretch) as self._values.names[counter]:
                yield

    def _reduce(self, nest: Nest, place: Place, level: int, totals: Totals) -> None:
        """The loops of the reductions from this `level` on."""
        f, counter = self._f, nest.counters[level]
        terms = math.prod(c.extent for c in nest.counters[nest.kept or 0 :])
        sums = [write for write, _ in totals if write.is_sum]
        is_plain = not sums or terms <= _LONGEST_PLAIN_SUM or self._is_reduced(nest)
        if is_plain or level + 1 < len(nest.counters):
            for _ in self._turns(nest, level):
                if level + 1 == len(nest.counters):
                    self._take_in(nest, place, totals)
                else:
                    self._compute(inside(place, level + 1))
                    self._reduce(nest, place, level + 1, totals)
            return
        length = max(math.isqrt(terms), _LONGEST_PLAIN_SUM // 2)
        with f.count(0, counter.extent, length) as first:
            end = f.value(f"add i64 {first}, {length}")
            end = f.call("llvm.smin.i64", "i64", ("i64", end), ("i64", str(counter.extent)))
            parts = self._starts(sums)
            with f.count(first, end) as self._values.names[counter]:
                self._take_in(nest, place, totals | parts)
            for (write, kind), part in parts.items():
                both = f.get(kind, totals[write, kind]), f.get(kind, part)
                f.set(kind, totals[write, kind], f.operation(Op.ADD, kind, kind, *both))

    def _take_in(self, nest: Nest, place: Place, totals: Totals) -> None:
        """One term of each reduction."""
        f, values = self._f, self._values
        own = {
            key: total
            for key, total in totals.items()
            if key[1] == self._memory.type(key[0].accumulator)
        }
        for (write, kind), total in own.items():
            assert write.accumulator is not None
            values.names[write.accumulator] = f.get(kind, total)
        self._compute(inside(place, len(nest.counters)), nest.writes)
        for (write, kind), total in own.items():
            f.set(kind, total, values.get(write.value, kind.lanes))

    def _starts(self, reductions: Sequence[Write]) -> Totals:
        totals = {}
        for write in reductions:
            assert write.accumulator is not None
            kind = self._memory.type(write.accumulator)
            totals[write, kind] = variable = self._f.variable(kind)
            self._f.set(kind, variable, kind.constant(write.accumulator.start))
        return totals

    def _store_result(self, write: Write, totals: Totals, is_reduced: bool) -> None:
        f, base = self._f, self._values.base(write.base)
        kind = self._memory.type_at(write.buffer, base)
        parts = [
            (own, f.get(own, total)) for (other, own), total in totals.items() if other is write
        ]
        if is_reduced:
            assert write.op is not None
            found, *rest = (self._merged(write.op, *part) for part in parts)
            found = f.operation(write.op, kind, kind, found, *rest) if rest else found
        else:
            ((own, found),) = parts
            found = f.splat(kind, found) if kind.lanes > own.lanes else found
        self._store(write.buffer, base, write.offset, found, False)

    def _merged(self, op: Op, kind: Type, parts: str) -> str:
        """The result of a reduction that ran along the vector."""
        return self._f.reduced(op, kind, parts)

    def _compute(self, place: Place, writes: Sequence[Write] = ()) -> None:
        """The expressions at `place`, and each of the `writes` as soon as it has its operands."""
        values, memory = self._values, self._memory
        values.move_on()
        waiting = collections.deque(write for write in writes if write.accumulator is None)
        unread = collections.defaultdict(list)
        for load in sorted(self._placement.loaded.get(place, ()), key=_number) if waiting else ():
            unread[memory.owner(load.buffer)].append(load)
        computed = self._placement.computed.get(place, [])
        for old in computed:  # The rest of a vector's loop is written out again.
            values.names.pop(old, None)
        for x in [*computed, None]:
            while waiting and (x is None or self._is_ready(waiting[0], unread)):
                self._write(waiting.popleft(), unread)
            if x is not None:
                values.compute(x)

    def _overwritten(self, write: Write, unread: dict[Buffer, list[Load]]) -> list[Load]:
        """The loads at this place that may read what `write` replaces."""
        base = () if write.base is None else (write.base,)
        loads = unread.get(self._memory.owner(write.buffer), ())
        return [x for x in loads if x.args != base or x.offset == write.offset]

    def _is_ready(self, write: Write, unread: dict[Buffer, list[Load]]) -> bool:
        def is_known(x: Expr) -> bool:
            if isinstance(x, Load):
                return all(map(is_known, x.args))
            return isinstance(x, Constant) or x in self._values.names

        return all(map(is_known, write.operands)) and all(
            map(is_known, self._overwritten(write, unread))
        )

    def _write(self, write: Write, unread: dict[Buffer, list[Load]]) -> None:
        for load in self._overwritten(write, unread):
            self._values.get(load)
        kind = self._memory.type_at(write.buffer, base := self._values.base(write.base))
        value = self._values.get(write.value, kind.lanes)
        if write.combine is not None:
            old = self._memory.load(write.buffer, base, write.offset)
            value = self._f.operation(write.combine, kind, kind, old, value)
        self._store(write.buffer, base, write.offset, value, write.masked)

    def _store(self, buffer: Buffer, base: Base, offset: int, value: str, masked: bool) -> None:
        if (masked and self._is_divergent) or self._memory.is_guarded(buffer):
            kind, old = self._memory.type(buffer), self._memory.load(buffer, base, offset)
            value = self._f.operation(Op.SELECT, kind, kind, self._values.mask, value, old)
        self._memory.store(buffer, base, offset, value)

    def _entries(self, size: int) -> contextlib.AbstractContextManager[str]:
        """A loop whose turns may come in any order."""
        return self._f.count(0, size)

    def _copy(self, copy: Copy) -> None:
        f, memory = self._f, self._memory
        if memory.owner(copy.target) is memory.owner(copy.source):
            return
        kind, size = memory.type(copy.target), min(copy.target.size, copy.source.size)
        if self._machine.loop_bytes:
            ends = (("ptr", memory.start(own)) for own in (copy.target, copy.source))
            count = ("i64", str(size * kind.dtype.itemsize))
            f.call("llvm.memmove.p0.p0.i64", "void", *ends, count, ("i1", "false"))
            return
        with self._entries(size) as index:
            value = memory.load(copy.source, (index, 1, 0), 0)
            if kind.lanes > memory.type(copy.source).lanes:
                value = f.splat(kind, value)
            self._store(copy.target, (index, 1, 0), 0, value, copy.masked)

    def _call(self, call: Call) -> None:
        """`targets/running.py` describes the table of links, and their jobs."""
        f = self._f
        f.module.links.add(call.place)

        def word(words: str, place: int) -> str:
            return f.value(f"getelementptr ptr, ptr {words}, i64 {place}")

        job = f.value(f"load ptr, ptr {word(f.value('load ptr, ptr %next'), call.place)}")
        for place, buffer in enumerate((call.source, call.target), 4):
            f.do(f"store ptr {self._memory.start(buffer)}, ptr {word(job, place)}")
        with f.when(f.value(f"call i1 {f.value(f'load ptr, ptr {job}')}(ptr {job})")):
            f.do(f"store i64 1, ptr {word(job, 1)}")

    # Rows.

    @contextlib.contextmanager
    def _each_active_lane(self) -> Iterator[str]:
        f, flags, word = self._f, self._flags, type_of(INT64, 1)
        if flags.lanes == 1:
            yield "0"
            return
        bits = f.value(f"bitcast {flags.text} {self._values.mask} to i{flags.lanes}")
        f.set(word, left := f.variable(word), f.value(f"zext i{flags.lanes} {bits} to i64"))
        with f.forever() as end:
            bits = f.get(word, left)
            f.leave_if(f.value(f"icmp eq i64 {bits}, 0"), end)
            f.set(word, left, f.value(f"and i64 {bits}, {f.value(f'sub i64 {bits}, 1')}"))
            yield f.call("llvm.cttz.i64", "i64", ("i64", bits), ("i1", "true"))

    def _next_share(self) -> str:
        """The first of its rows."""
        return self._f.value("atomicrmw add ptr %next, i64 %share monotonic")

    def _claim(self, claim: Claim) -> None:
        f, word = self._f, type_of(INT64, 1)
        following, end = f.variable(word), f.variable(word)  # The rows that this group has in hand.
        with self._each_active_lane() as lane:
            with f.when(f.value(f"icmp eq i64 {f.get(word, following)}, {f.get(word, end)}")):
                f.set(word, following, first := self._next_share())
                f.set(word, end, f.value(f"add i64 {first}, %share"))
            row = f.get(word, following)
            f.set(word, following, f.value(f"add i64 {row}, 1"))
            f.set(word, self._memory.in_lane(claim.target, "0", lane)[1], row)

    def _transfer(self, transfer: Transfer) -> None:
        """The lanes share each line of the cache, so all take their turn at a stretch of a long
        array before any goes on."""
        stretch, rests = _STRETCH if self._flags.lanes > 1 else math.inf, []
        for pair in transfer.pairs:
            rest = int(pair[0].size % stretch)
            if whole := pair[0].size - rest:
                with self._f.count(0, whole, _STRETCH) as first:
                    self._move(transfer.row, [(pair, first, _STRETCH)])
            rests += [(pair, str(whole), rest)] * bool(rest)
        self._move(transfer.row, rests)

    def _move(self, rows: Buffer, parts: Sequence[tuple[Sequence[Buffer], str, int]]) -> None:
        """Each part has a target and a source, its first entry, and its length."""
        f, memory = self._f, self._memory
        with self._each_active_lane() as lane:
            row = f.get(type_of(INT64, 1), memory.in_lane(rows, "0", lane)[1])
            for pair, first, length in parts:
                start = f.value(f"mul i64 {row}, {pair[0].size}")
                with self._entries(length) as count:
                    k = f.value(f"add i64 {first}, {count}")
                    in_row = f.value(f"add i64 {start}, {k}")
                    (element, target), (_, source) = (
                        memory.in_lane(x, k if x.argument is None else in_row, lane) for x in pair
                    )
                    f.do(
                        f"store {element} {f.value(f'load {element}, ptr {source}')}, ptr {target}"
                    )


def _number(x: Expr) -> int:
    return x.number
