"""Walks a block, and schedules each node."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from jaxopt_lectures.compiler.ir import arrays
from jaxopt_lectures.compiler.ir.arrays import Block, Node, Reads, Table, overwritten
from jaxopt_lectures.compiler.ir.scalars import constant
from jaxopt_lectures.compiler.ir.statements import table_of
from jaxopt_lectures.compiler.schedule.builder import Array, Builder

F = TypeVar("F", bound=Callable[..., Any])

# Each takes the frame, the node and its operands. A compound gives a list.
_SCHEDULES: dict[type[Node], Callable[..., Any]] = {}

_MOST_COST = 48  # Of an array that is not stored: bounds the depth of Python's recursion.


def schedules(kind: type[Node]) -> Callable[[F], F]:
    def register(function: F) -> F:
        _SCHEDULES[kind] = function
        return function

    return register


class Frame:
    """The values of one block's nodes, and of those around it.

    Attributes:
        parts: The results of each compound.
    """

    def __init__(self, b: Builder, block: Block, outer: "Frame | None" = None) -> None:
        self.builder, self.block = b, block
        self.reads: Reads = outer.reads if outer else Reads()
        self._tables: dict[Node, Array] = outer._tables if outer else {}
        self._values: dict[Node, Array] = {}
        self.parts: dict[Node, Sequence[Array]] = {}
        self._uses = self.reads.counts(block)
        self._at_risk = {x for node in block.nodes for x in overwritten(node) if b.looped(x.shape)}
        if outer:
            self.bind(captured := self.reads.captured(block), outer.read(captured))

    def read(self, nodes: Iterable[Node]) -> list[Array]:
        return [self._table(x) if isinstance(x, Table) else self._values[x] for x in nodes]

    def bind(self, nodes: Iterable[Node], found: Iterable[Array]) -> None:
        for node, array in zip(nodes, found, strict=True):
            is_dear = self._uses[node] > 1 or array.cost > _MOST_COST
            self._values[node] = self.builder.reusable(array) if is_dear else array

    def keep(self, nodes: Iterable[Node], stored: Callable[[Array], Array]) -> None:
        """From now on, read these in a form that is `stored`."""
        for node in nodes:
            if not isinstance(node, Table):
                self._values[node] = stored(self._values[node])

    def run(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if isinstance(node, arrays.Part):
                self.bind([node], [self.parts[node.operands[0]][node.index]])
                continue
            found = _SCHEDULES[type(node)](self, node, *self.read(node.operands))
            if isinstance(node, arrays.Compound):
                self.parts[node] = found
            else:
                self.bind([node], [self._safe_from_updates(node, found)])

    def evaluate(self, inner: Block, arguments: Sequence[Array] = ()) -> list[Array]:
        """The results of a block within this one."""
        frame = Frame(self.builder, inner, self)
        frame.bind(inner.parameters, arguments)
        frame.run(inner.nodes)
        return frame.read(inner.results)

    def _safe_from_updates(self, node: Node, array: Array) -> Array:
        """Arrays are read as late as possible. But a small part of a large one that is updated is
        read at once, or the update could not be made in place."""
        sizes = [x.size for x in node.operands if x in self._at_risk]
        if not sizes or isinstance(node, arrays.Update | arrays.Scatter):
            return array
        is_stored = array.buffer is not None and not isinstance(node, arrays.Reshape)
        if node.size < max(sizes) and not is_stored:
            return self.builder.snapshot(array)
        if not is_stored:
            self._at_risk.add(node)
        return array

    def _table(self, node: Table) -> Array:
        if node not in self._tables:
            b = self.builder
            if not math.prod(node.shape):
                self._tables[node] = b.listed(node.shape, node.dtype, [])
            elif node.values.ndim:
                self._tables[node] = b.in_buffer(table_of(node.values), *node.type)
            else:
                self._tables[node] = b.filled(node.shape, constant(node.values, node.dtype))
        return self._tables[node]
