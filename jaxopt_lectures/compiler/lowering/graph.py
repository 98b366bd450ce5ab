"""Builds a graph of arrays. It folds constants, shares repeats, and checks each node's types."""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxopt_lectures.compiler.ir.arrays import (
    ArrayType,
    Block,
    Compound,
    Join,
    Map,
    Node,
    Parameter,
    Part,
    Reshape,
    Stride,
    Table,
    View,
    unknown,
)
from jaxopt_lectures.compiler.ir.indices import Shape, replaced
from jaxopt_lectures.compiler.ir.scalars import BOOL, Constant, Expr, constant, parts
from jaxopt_lectures.compiler.ir.verifier import check_node

T = TypeVar("T")


def fill_of(x: Node) -> Any:
    """The number that all its entries are known to be, or None."""
    return x.values[()] if isinstance(x, Table) and not x.values.ndim else None


@functools.cache
def _attributes(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


@functools.lru_cache(maxsize=2048)
def _result_dtype(function: Callable[..., Expr], dtypes: tuple[np.dtype, ...]) -> np.dtype:
    return function(*map(unknown, dtypes)).dtype


class GraphBuilder:
    """Appends nodes to the present `block`.

    Attributes:
        failed: Whether an error check has failed so far; None where none may.
    """

    def __init__(self) -> None:
        self.block = Block([], [], [])
        self.failed: Node | None = None
        self._in_block: dict[Hashable, Any] = {}
        self._fills: dict[Hashable, Node] = {}

    @contextlib.contextmanager
    def inside(self, kinds: Sequence[ArrayType] = ()) -> Iterator[Block]:
        """A new block, with parameters of these types."""
        outer = self.block, self._in_block
        self.block, self._in_block = Block([Parameter(kind, ()) for kind in kinds], [], []), {}
        try:
            yield self.block
        finally:
            self.block, self._in_block = outer

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """`make()`, unless this block has already made something for the `key`."""
        if key not in self._in_block:
            self._in_block[key] = make()
        return self._in_block[key]

    def add(self, node: Node) -> Node:
        if not node.size:
            return self.filled(node.type, 0)
        kind: Any = type(node)
        key = (kind, *[getattr(node, name) for name in _attributes(kind)])
        return self.once(key, lambda: self._append(node))

    def add_compound(self, node: Compound) -> list[Node]:
        self._append(node)
        return [self._append(Part(kind, (node,), k)) for k, kind in enumerate(node.types)]

    def _append(self, node: Node) -> Node:
        check_node(node)
        self.block.nodes.append(node)
        return node

    def fail_if(self, condition: Node) -> None:
        assert self.failed is not None
        is_first = self.failed is self.flag(False)
        self.failed = condition if is_first else self.map(operator.or_, self.failed, condition)

    # Constants and functions of entries.

    def filled(self, kind: ArrayType, value: Any) -> Node:
        values = np.asarray(value, kind.dtype)
        return self._fills.setdefault((kind, values.tobytes()), Table(kind, (), values))

    def flag(self, value: bool) -> Node:
        return self.filled(ArrayType((), BOOL), value)

    def map(self, function: Callable[..., Expr], *xs: Node, is_fusable: bool = False) -> Node:
        """`function` of the entries of `xs`, which are scalars or have as many axes as the rest."""
        shape = xs[0].shape
        if any(x.shape != shape for x in xs):
            shape = np.broadcast_shapes(*(x.shape for x in xs))
            xs = tuple(self.broadcast(x, shape) for x in xs)
        kind = ArrayType(shape, _result_dtype(function, tuple(x.dtype for x in xs)))
        if all(fill_of(x) is not None for x in xs):
            found = parts(function(*(constant(fill_of(x), x.dtype) for x in xs)))
            if len(values := [x.value for x in found if isinstance(x, Constant)]) == len(found):
                return self.filled(kind, np.array(values).view(kind.dtype)[0])
        return self.add(Map(kind, xs, function, is_fusable))

    def rounded(self, x: Node) -> Node:
        """The same, such that no sum is fused with it."""
        return self.map(x.function, *x.operands) if isinstance(x, Map) and x.is_fusable else x

    # Entries in other places.

    def view(self, x: Node, shape: Shape, indices: Sequence[Stride]) -> Node:
        """`indices` has one for each axis of `x`."""
        kind = ArrayType(tuple(map(int, shape)), x.dtype)
        if fill_of(x) is not None:
            return self.filled(kind, fill_of(x))
        indices = tuple(
            Stride(int(start), tuple((a, int(step)) for a, step in terms if shape[a] > 1))
            for start, terms in indices
        )
        same = tuple(Stride(0, ((axis, 1),) * (n > 1)) for axis, n in enumerate(x.shape))
        return x if (kind, indices) == (x.type, same) else self.add(View(kind, (x,), indices))

    def broadcast(self, x: Node, shape: Shape, axes: Sequence[int] | None = None) -> Node:
        """`axes` says where those of `x` go. By default they stay."""
        pairs = zip(range(len(x.shape)) if axes is None else axes, x.shape, strict=True)
        return self.view(x, shape, [Stride(0, ((axis, 1),) * (n != 1)) for axis, n in pairs])

    def strided(self, x: Node, shape: Shape, starts: Any, steps: Any = None) -> Node:
        pairs = enumerate(zip(starts, steps or [1] * len(shape), strict=True))
        return self.view(x, shape, [Stride(start, ((a, step),)) for a, (start, step) in pairs])

    def section(self, x: Node, axis: int, first: int, length: int) -> Node:
        starts = replaced([0] * len(x.shape), axis, first)
        return self.strided(x, replaced(x.shape, axis, length), starts)

    def transposed(self, x: Node, order: Sequence[int]) -> Node:
        return self.broadcast(x, tuple(x.shape[a] for a in order), np.argsort(order).tolist())

    def reshaped(self, x: Node, shape: Shape) -> Node:
        kind = ArrayType(tuple(shape), x.dtype)
        if fill_of(x) is not None and x.size == math.prod(shape):
            return self.filled(kind, fill_of(x))
        return x if kind == x.type else self.add(Reshape(kind, (x,)))

    def joined(self, kind: ArrayType, axis: int, pieces: Sequence[tuple[Node, int, int]]) -> Node:
        """The array made of `pieces`, each with its first place along `axis` and its stride."""
        pieces = [piece for piece in pieces if piece[0].size]
        if len(pieces) == 1:
            return pieces[0][0]
        return self.add(Join(kind, tuple(p[0] for p in pieces), axis, tuple(p[1:] for p in pieces)))

    def padded(self, x: Node, value: Node, edges: Sequence[Sequence[int]]) -> Node:
        """For each axis, `edges` has the entries to add before, after and between, as `lax.pad`."""
        for axis, edge in enumerate(edges):
            low, high, gap = map(int, edge)
            count, first = x.shape[axis], max(low, 0)
            end = first + count + max(count - 1, 0) * gap
            blanks = [(first, 0, 1), (max(high, 0), end, 1)]
            blanks += [(max(count - 1, 0), first + k + 1, gap + 1) for k in range(gap)]
            pieces = [
                (self.broadcast(value, replaced(x.shape, axis, n)), start, stride)
                for n, start, stride in blanks
            ]
            whole = ArrayType(replaced(x.shape, axis, end + max(high, 0)), x.dtype)
            x = self.joined(whole, axis, [(x, first, gap + 1), *pieces])
            x = self.section(x, axis, first - low, end - first + low + high)
        return x
