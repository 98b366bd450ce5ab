"""Removes the nodes that no result depends on, and what loops and branches carry for nothing."""

import itertools
from collections.abc import Iterator

from jaxopt_lectures.compiler.ir.arrays import (
    Block,
    Compound,
    Foreign,
    Node,
    Part,
    Scan,
    Switch,
    While,
    nodes_in,
)

Slot = tuple[Compound, int]  # One of its results.


def prune(graph: Block) -> None:
    slots: dict[Node, Slot] = {}
    waiting: list[Node | Slot] = list(graph.results)
    for node in nodes_in(graph):
        if isinstance(node, While | Scan):
            for block in node.blocks:
                carried = block.parameters[: len(node.operands)]
                slots.update((x, (node, k)) for k, x in enumerate(carried))
        elif isinstance(node, Part) and isinstance(node.operands[0], Compound):
            slots[node] = node.operands[0], node.index
        if any(isinstance(x, Foreign) and x.equation.effects for x in _with_insides(node)):
            waiting.append(node)
    live: set[Node | Slot] = set()
    while waiting:
        if (item := waiting.pop()) not in live:
            live.add(item)
            waiting += _needs_of_slot(*item) if isinstance(item, tuple) else _needs(item, slots)
    _keep(graph, live)


def _with_insides(node: Node) -> Iterator[Node]:
    yield node
    for block in node.blocks:
        yield from nodes_in(block)


def _needs(node: Node, slots: dict[Node, Slot]) -> list[Node | Slot]:
    if node in slots:
        return [slots[node]]
    if isinstance(node, While | Scan):
        return list(node.test.results) if isinstance(node, While) else []
    return list(node.operands)


def _needs_of_slot(node: Compound, k: int) -> list[Node | Slot]:
    if isinstance(node, While | Scan):
        return [node, node.body.results[k], *node.operands[k : k + 1]]
    return [node, *(block.results[k] for block in node.blocks)]


def _keep(block: Block, live: set[Node | Slot]) -> None:
    block.nodes = [node for node in block.nodes if node in live]
    places: dict[Node, list[int]] = {}
    for node in block.nodes:
        if isinstance(node, While | Scan | Switch):
            flags = [(node, k) in live for k in range(len(node.types))]
            places[node] = list(itertools.accumulate(flags, initial=0))
            _narrow(node, flags)
        elif isinstance(node, Part) and node.operands[0] in places:
            node.index = places[node.operands[0]][node.index]
        for inner in node.blocks:
            _keep(inner, live)


def _narrow(node: While | Scan | Switch, flags: list[bool]) -> None:
    node.types = list(itertools.compress(node.types, flags))
    for block in node.branches if isinstance(node, Switch) else [node.body]:
        block.results = list(itertools.compress(block.results, flags))
    if not isinstance(node, Switch):
        carried = flags[: len(node.operands)]
        node.operands = tuple(itertools.compress(node.operands, carried))
        for block in node.blocks:
            block.parameters = list(itertools.compress(block.parameters, [*carried, True]))
