"""Moves costly work that does not change in a loop, such as a model's fixed random numbers or the
transform of its data, to before that loop. Cheap work stays, since storing it would cost more."""

import functools
import math
from collections.abc import Callable, Iterable

import numpy as np

from jaxopt_lectures.compiler.ir.arrays import (
    Block,
    Linked,
    Map,
    Node,
    Part,
    Reads,
    Reduce,
    Scan,
    Switch,
    While,
    nodes_in,
    unknown,
)
from jaxopt_lectures.compiler.ir.scalars import Expr, Op, parts
from jaxopt_lectures.compiler.ir.statements import reachable

_COSTLY = 16  # Operations for each entry of the result.
_SLOW = (Op.DIV, Op.SQRT, Op.FMOD)


def hoist(block: Block) -> None:
    nodes = []
    for node in block.nodes:
        for inner in node.blocks:
            hoist(inner)
            if isinstance(node, While | Scan):
                nodes += _take_out(inner)
        nodes.append(node)
    block.nodes = nodes


def costly_invariants(
    block: Block, changing: Iterable[Node], stored: Iterable[Node] = ()
) -> list[Node]:
    """The nodes that depend on nothing `changing`, and are costly or would be `stored` anyway; with
    those that they need, in order."""
    reads, varies, fixed = Reads(), set(changing), []

    def visit(block: Block) -> None:
        for node in block.nodes:
            if varies.isdisjoint(reads.of(node)) and _always_ends(node):
                fixed.append(node)
                continue
            varies.add(node)
            for branch in node.branches if isinstance(node, Switch) else ():
                visit(branch)

    visit(block)
    needed = set(stored)
    for node in reversed(fixed):
        if node in needed or _is_costly(node):
            needed.update(reads.of(node), [node])
    return [x for x in fixed if x in needed or (isinstance(x, Part) and x.operands[0] in needed)]


def _take_out(body: Block) -> list[Node]:
    found = costly_invariants(body, body.parameters)
    moved = set(found)
    for block in [body, *(own for node in nodes_in(body) for own in node.blocks)] if moved else ():
        block.nodes = [node for node in block.nodes if node not in moved]
    return found


def _always_ends(node: Node) -> bool:
    """What might not is never run where the program would have skipped it."""
    may_go_on = isinstance(node, Linked) or (isinstance(node, While) and not node.always_ends)
    return not may_go_on and all(_always_ends(own) for block in node.blocks for own in block.nodes)


def _is_costly(node: Node) -> bool:
    if isinstance(node, Map):
        return _operations(node.function, tuple(x.dtype for x in node.operands)) >= _COSTLY
    return math.prod(node.reduced) >= _COSTLY if isinstance(node, Reduce) else bool(node.blocks)


@functools.lru_cache(maxsize=1024)
def _operations(function: Callable[..., Expr], dtypes: tuple[np.dtype, ...]) -> int:
    steps = reachable(parts(function(*map(unknown, dtypes))))
    return sum(_COSTLY if x.op in _SLOW else 1 for x in steps if x.args)
