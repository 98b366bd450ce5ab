"""Builds the program around a graph's code: for one call, or for lanes that take row after row.

If the graph is built around a `While`, rows take different times. Then the lanes share that loop,
and those that have finished take new rows while the others go on. If that loop goes round
in laps, each of which ends in a loop of its own, then they share the inner one.
"""

import math
from collections.abc import Sequence

from jaxopt_lectures.compiler.ir.arrays import (
    Block,
    Iota,
    Node,
    Part,
    Reshape,
    View,
    While,
    nodes_in,
)
from jaxopt_lectures.compiler.ir.scalars import BOOL, INT64, Expr, Op, constant, equal, select
from jaxopt_lectures.compiler.ir.statements import Buffer, Claim, Region, Transfer
from jaxopt_lectures.compiler.passes.hoisting import costly_invariants
from jaxopt_lectures.compiler.schedule.builder import Array, Builder
from jaxopt_lectures.compiler.schedule.control import Variables, is_stopped
from jaxopt_lectures.compiler.schedule.frame import Frame

# Refilling costs about three steps, however few lanes take part: it ends solves and begins others,
# and lanes that are out of phase each pay for a solve's last checks. It pays best when the steps
# that idle lanes have missed add up to that cost, as in Harris's (1913) economic order quantity.
_REFILL_COST = 3
_WAITED_COST = 12  # Likewise for the start of another lap.


class _Arguments:
    """The kernel's view of the caller's memory: the graph's parameters, and then its results."""

    def __init__(self, frame: Frame) -> None:
        self._builder, self._frame, uses = frame.builder, frame, frame.reads.counts(frame.block)
        self.inputs = {x: k for k, x in enumerate(frame.block.parameters) if x in uses}

    def buffer(self, place: int, like: Node | Array) -> Buffer:
        home = self._builder.region if isinstance(like, Array) else None  # Only outputs change.
        return self._builder.buffer(math.prod(like.shape), like.dtype, argument=place, home=home)

    def bind(self, node: Node, buffer: Buffer | None = None) -> None:
        """Let `node` be read from `buffer`; by default, straight from the caller's memory."""
        buffer = buffer or self.buffer(self.inputs[node], node)
        self._frame.bind([node], [self._builder.in_buffer(buffer, *node.type)])

    def outputs(self) -> list[tuple[Buffer, Array]]:
        graph = self._frame.block
        found = enumerate(self._frame.read(graph.results), len(graph.parameters))
        return [(self.buffer(place, x), x) for place, x in found if x.size]


def one_call(b: Builder, graph: Block) -> Region:
    """The graph, once."""
    with b.inside(Region()) as program:
        frame = Frame(b, graph)
        arguments = _Arguments(frame)
        for node in arguments.inputs:
            arguments.bind(node)
        frame.run(graph.nodes)
        for buffer, array in arguments.outputs():
            b.write(buffer, array)
    return program


class _Rows:
    """Moves rows between the caller's arrays and the lanes."""

    def __init__(self, b: Builder, frame: Frame, mapped: Sequence[bool], loop: Region) -> None:
        self._builder, self._arguments = b, _Arguments(frame)
        self._count = Expr(Op.ROW_COUNT, INT64)
        self._row = b.buffer(1, INT64, scope=loop)
        b.write(self._row, b.filled((), self._count))
        self._own = {}
        for var, place in self._arguments.inputs.items():
            if mapped[place]:
                self._own[var] = Variables(b, [var], scope=loop).buffers[0]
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
            (own, arguments.buffer(arguments.inputs[var], var)) for var, own in self._own.items()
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


def row_after_row(b: Builder, graph: Block, mapped: Sequence[bool], group: int) -> Region:
    """The graph, for each row of the `mapped` parameters. So many lanes in a `group` keep step."""
    with b.inside(Region()) as program:
        frame, loop = Frame(b, graph), Region()
        rows = _Rows(b, frame, mapped, loop)
        own = [x for x, has_rows in zip(graph.parameters, mapped, strict=True) if has_rows]
        loops = [node for node in graph.nodes if isinstance(node, While) and not node.always_ends]
        read = [x for node in loops for block in node.blocks for x in frame.reads.captured(block)]
        shared = set(costly_invariants(graph, own, read))
        frame.run(first := [node for node in graph.nodes if node in shared])
        frame.keep((node for node in first if not node.blocks), b.reusable)
        nodes = [node for node in graph.nodes if node not in shared]
        if loops:
            main = max(loops, key=lambda node: len(list(nodes_in(node.body))))
            _with_refills(frame, rows, loop, nodes, main, group)
            return program
        with b.loop(loop):
            rows.claim()
            rows.leave_if_done()
            with b.branch(rows.has_row):
                rows.fetch()
                frame.run(nodes)
                rows.deliver()
    return program


class _Stage:
    """The `nodes` around a `loop` that lanes share. Each lane runs those before it at its own time,
    so what is needed later is kept in variables. They last from one turn of their `scope` to the
    next, so their `home` lies outside it."""

    def __init__(
        self, frame: Frame, nodes: Sequence[Node], loop: While, scope: Region, home: Region
    ) -> None:
        self._frame, self._loop, place = frame, loop, nodes.index(loop)
        earlier, later = set(nodes[:place]), nodes[place + 1 :]
        parts = {x: None for x in later if isinstance(x, Part) and x.operands[0] in earlier}
        self._before, self._after = [*nodes[:place], *parts], [x for x in later if x not in parts]
        needed = {x for block in loop.blocks for x in frame.reads.captured(block)}
        needed.update(frame.block.results, *map(frame.reads.of, self._after))
        self._lasting: list[Node] = []
        self._views: list[Node] = []  # Each is made again from what it shows, which is no larger.
        for node in reversed(self._before):
            is_view = isinstance(node, Iota | Reshape | View) and _shows_all(node)
            if node in needed:
                (self._views if is_view else self._lasting).insert(0, node)
                needed.update(node.operands if is_view else ())
        self._kept = Variables(frame.builder, self._lasting, scope=scope, home=home)

    def enter(self) -> list[Array]:
        """The values that the loop starts with."""
        self._frame.run(self._before)
        self._kept.set_results(self._frame.read(self._lasting))
        return self._frame.read(self._loop.operands)

    def recall(self) -> None:
        """For the code that follows the branch in which lanes have entered."""
        pairs = zip(self._frame.read(self._lasting), self._kept.read(), strict=True)
        self._frame.bind(self._lasting, [old if old.is_constant else new for old, new in pairs])
        self._frame.run(self._views)

    def leave(self, ends: Sequence[Array]) -> None:
        self._frame.parts[self._loop] = ends
        self._frame.run(self._after)


def _inner_loop(main: While) -> While | None:
    """The loop that `main`'s body ends with, apart from the flag of its checks."""
    rest = [x for x in main.body.nodes if not isinstance(x, Part) and x.type != ((), BOOL)]
    return rest[-1] if rest and isinstance(rest[-1], While) and not rest[-1].always_ends else None


def _with_refills(
    frame: Frame, rows: _Rows, loop: Region, nodes: Sequence[Node], main: While, group: int
) -> None:
    """A lane is active in the shared loop, or waiting for another lap, or else idle. Only the state
    of an active lane lasts, so the others' values are in `final`."""
    b, inner, program = frame.builder, _inner_loop(main), frame.builder.region
    solve, shared = _Stage(frame, nodes, main, loop, program), inner or main
    state, final = (Variables(b, own.operands, scope=loop) for own in (shared, main))
    is_active, is_waiting, is_time, is_due = (b.buffer(1, BOOL, scope=loop) for _ in range(4))
    missed = b.buffer(1, INT64, scope=loop)

    def put(flag: Buffer, value: Expr | int, masked: bool = False) -> None:
        b.write(flag, b.filled((), flag.load(0).like(value)), masked=masked)

    def wait_if_unfinished() -> None:
        put(is_waiting, frame.evaluate(main.test, final.read())[0].item(), masked=True)

    for flag, first in (is_active, 0), (is_waiting, 0), (is_time, 1), (is_due, 1), (missed, 0):
        put(flag, first)
    with b.loop(loop):
        # Idle lanes take new rows.
        with b.branch(is_due.load(0)), b.branch(~is_active.load(0)):
            rows.claim()
            with b.branch(rows.has_row):
                rows.fetch()
                (final if inner else state).set_results(solve.enter())
                wait_if_unfinished() if inner else put(is_active, True, masked=True)
        rows.read_anew()
        solve.recall()
        rows.leave_if_done()

        # Waiting lanes begin their laps.
        around = Frame(b, main.body, frame) if inner else frame
        if inner:
            around.bind(main.body.parameters, final.read())
            lap = _Stage(around, main.body.nodes, inner, loop, program)
            with b.branch(is_time.load(0)), b.branch(is_waiting.load(0)):
                state.set_results(lap.enter())
                put(is_active, True, masked=True)
                put(is_waiting, False, masked=True)
            lap.recall()

        # Lanes leave the shared loop.
        with (
            b.branch(is_active.load(0)),
            b.branch(~around.evaluate(shared.test, state.read())[0].item()),
        ):
            if inner:
                lap.leave(state.read())
                final.assign(around.read(main.body.results), masked=True)
                wait_if_unfinished()
            else:
                final.set_results(state.read())
            put(is_active, False, masked=True)

        # Deliver the finished rows if it is time to refill, or else take a step.
        busy = _count_lanes(is_active.load(0))
        none_waits = equal(_count_lanes(is_waiting.load(0)), 0) if inner else constant(True, BOOL)
        put(missed, select(is_due.load(0), 0, missed.load(0) + (group - busy)))
        cost = select(none_waits, busy.like(_REFILL_COST * group), _WAITED_COST * group)
        put(is_time, equal(busy, 0) | (missed.load(0) >= cost))
        put(is_due, is_time.load(0) & none_waits)
        with b.branch(is_due.load(0)), b.branch(~is_active.load(0) & rows.has_row):
            solve.leave(final.read())
            rows.deliver()
        with b.branch(~is_time.load(0) & is_active.load(0)):
            state.assign(around.evaluate(shared.body, state.read()))


def _count_lanes(condition: Expr) -> Expr:
    """In how many lanes of the group it holds. All of them must get here."""
    return Expr(Op.COUNT_LANES, INT64, (condition,))


def _shows_all(view: Node) -> bool:
    return all(x.size <= view.size for x in view.operands)
