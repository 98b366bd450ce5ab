"""Builds the program around a jaxpr's code: for one call, or for lanes that take row after row.

If the jaxpr is built around a `while`, rows take different times. Then the lanes share that loop,
and those that have finished take new rows while the others go on.
"""

import math
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxopt_lectures.compiler.ir.scalars import BOOL, INT64, Expr, equal, select
from jaxopt_lectures.compiler.ir.statements import Buffer, Claim, Region, Transfer
from jaxopt_lectures.compiler.lowering.builder import Array, Builder
from jaxopt_lectures.compiler.lowering.control import (
    Variables,
    is_stopped,
)
from jaxopt_lectures.compiler.lowering.interpreter import (
    ArrayType,
    Frame,
    evaluate,
    type_of,
    variables,
)
from jaxopt_lectures.tracing.rewriting import runs_at_most_once, while_operands

# Refilling costs about three steps, however few lanes take part: it ends solves and begins others,
# and lanes that are out of phase each pay for a solve's last checks. It pays best when the steps
# that idle lanes have missed add up to that cost, as in Harris's (1913) economic order quantity.
_REFILL_COST = 3


class _Arguments:
    """The kernel's view of the caller's memory: the jaxpr's inputs, and then its outputs."""

    def __init__(self, b: Builder, frame: Frame) -> None:
        self._builder, self._frame = b, frame
        self.inputs = {v: k for k, v in enumerate(frame.jaxpr.invars) if v in frame.uses}

    def buffer(self, place: int, kind: ArrayType | Array) -> Buffer:
        home = self._builder.region if isinstance(kind, Array) else None  # Only outputs change.
        return self._builder.buffer(math.prod(kind.shape), kind.dtype, argument=place, home=home)

    def bind(self, var: Any, buffer: Buffer | None = None) -> None:
        """Let `var` be read from `buffer`; by default, straight from the caller's memory."""
        kind = type_of(var)
        buffer = buffer or self.buffer(self.inputs[var], kind)
        self._frame.bind([var], [self._builder.in_buffer(buffer, kind.shape, kind.dtype)])

    def outputs(self) -> list[tuple[Buffer, Array]]:
        first, arrays = len(self._frame.jaxpr.invars), self._frame.read(self._frame.jaxpr.outvars)
        return [(self.buffer(first + k, x), x) for k, x in enumerate(arrays) if x.size]


def one_call(b: Builder, closed: Any) -> Region:
    """The jaxpr, once."""
    with b.inside(Region()) as program:
        frame = Frame(b, closed)
        arguments = _Arguments(b, frame)
        for var in arguments.inputs:
            arguments.bind(var)
        frame.run(frame.equations)
        for buffer, array in arguments.outputs():
            b.write(buffer, array)
    return program


class _Rows:
    """Moves rows between the caller's arrays and the lanes."""

    def __init__(self, b: Builder, frame: Frame, mapped: Sequence[bool], loop: Region) -> None:
        self._builder, self._arguments = b, _Arguments(b, frame)
        self._count = Expr("row_count", INT64)
        self._row = b.buffer(1, INT64, scope=loop)
        b.write(self._row, b.filled((), self._count))
        self._own = {}
        for var, place in self._arguments.inputs.items():
            if mapped[place]:
                self._own[var] = Variables(b, [type_of(var)], scope=loop).buffers[0]
            else:
                self._arguments.bind(var)

    @property
    def has_row(self) -> Expr:
        return self._row.load(0) < self._count

    def claim(self) -> None:
        self._builder.add(Claim, self._row, writing=[self._row])

    def leave_if_done(self) -> None:
        is_done = equal(_count_lanes(self.has_row), 0) | is_stopped()
        with self._builder.branch(is_done, exits=True):
            pass

    def fetch(self) -> None:
        arguments = self._arguments
        pairs = [
            (own, arguments.buffer(arguments.inputs[var], type_of(var)))
            for var, own in self._own.items()
        ]
        self._builder.add(Transfer, self._row, pairs, writing=list(self._own.values()))
        self.read_anew()

    def read_anew(self) -> None:
        """Let later code share no expression with earlier code, which may have seen other rows."""
        self._row.forget_loads()
        for var, own in self._own.items():
            own.forget_loads()
            self._arguments.bind(var, own)

    def deliver(self) -> None:
        pairs = []
        for target, array in self._arguments.outputs():
            pairs.append((target, self._builder.buffer(array.size, array.dtype)))
            self._builder.write(pairs[-1][1], array)
        self._builder.add(Transfer, self._row, pairs, writing=())


def row_after_row(b: Builder, closed: Any, mapped: Sequence[bool], group: int) -> Region:
    """The jaxpr, for each row of the `mapped` inputs. So many lanes in a `group` keep step."""
    with b.inside(Region()) as program:
        frame, loop = Frame(b, closed), Region()
        rows = _Rows(b, frame, mapped, loop)
        if (main := _main_loop(frame.equations)) is not None:
            _with_refills(b, frame, rows, loop, main, group)
            return program
        with b.loop(loop):
            rows.claim()
            rows.leave_if_done()
            with b.branch(rows.has_row):
                rows.fetch()
                frame.run(frame.equations)
                rows.deliver()
    return program


def _with_refills(
    b: Builder, frame: Frame, rows: _Rows, loop: Region, main: int, group: int
) -> None:
    before, eqn, after = frame.equations[:main], frame.equations[main], frame.equations[main + 1 :]
    for_test, for_body, start = while_operands(
        eqn.invars, eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    )
    later = [*for_test, *for_body, *(v for e in after for v in e.invars), *frame.jaxpr.outvars]
    needed = set(variables(later))
    lasting = [var for e in before for var in e.outvars if var in needed]
    kept, state, final = (
        Variables(b, list(map(type_of, names)), scope=loop) for names in (lasting, start, start)
    )
    is_active, is_due, missed = (b.buffer(1, dtype, scope=loop) for dtype in (BOOL, BOOL, INT64))

    def put(flag: Buffer, value: Expr | int, masked: bool = False) -> None:
        b.write(flag, b.filled((), flag.load(0).like(value)), masked=masked)

    put(is_active, False)
    put(is_due, True)
    put(missed, 0)
    with b.loop(loop):
        with b.branch(is_due.load(0)), b.branch(~is_active.load(0)):
            rows.claim()
            with b.branch(rows.has_row):
                rows.fetch()
                frame.run(before)
                kept.set_results(frame.read(lasting))
                state.set_results(frame.read(start))
                put(is_active, True, masked=True)
        pairs = zip(frame.read(lasting), kept.read(), strict=True)
        frame.bind(lasting, [old if old.is_constant else new for old, new in pairs])
        rows.read_anew()
        rows.leave_if_done()

        with b.branch(is_active.load(0)):
            test = evaluate(b, eqn.params["cond_jaxpr"], frame.read(for_test) + state.read())
            with b.branch(~test[0].item()):
                final.set_results(state.read())
                put(is_active, False, masked=True)

        busy = _count_lanes(is_active.load(0))
        put(missed, select(is_due.load(0), 0, missed.load(0) + (group - busy)))
        put(is_due, equal(busy, 0) | (missed.load(0) >= _REFILL_COST * group))
        with b.branch(is_due.load(0)), b.branch(~is_active.load(0) & rows.has_row):
            frame.bind(eqn.outvars, final.read())
            frame.run(after)
            rows.deliver()
        with b.branch(~is_due.load(0) & is_active.load(0)):
            state.assign(evaluate(b, eqn.params["body_jaxpr"], frame.read(for_body) + state.read()))


def _count_lanes(condition: Expr) -> Expr:
    """In how many lanes of the group it holds. All of them must get here."""
    return Expr("count_lanes", INT64, (condition,))


def _main_loop(equations: Sequence[JaxprEqn]) -> int | None:
    """The place of the largest `while`."""

    def size(eqn: JaxprEqn) -> int:
        return 1 + sum(size(e) for inner in jaxprs_in_params(eqn.params) for e in inner.eqns)

    loops = [
        k
        for k, eqn in enumerate(equations)
        if eqn.primitive.name == "while"
        and not (eqn.params["cond_jaxpr"].out_avals[0].shape or runs_at_most_once(**eqn.params))
    ]
    return max(loops, key=lambda k: size(equations[k]), default=None)
