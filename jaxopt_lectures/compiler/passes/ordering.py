"""Reads parts of an array before it is updated, so that the update can be made in place."""

from jaxopt_lectures.compiler.ir.arrays import Block, Node, Reads, overwritten

_FEW = 16  # Entries, which cost little to copy.


def read_first(block: Block, reads: Reads | None = None) -> None:
    reads = reads or Reads()
    for node in block.nodes:
        for inner in node.blocks:
            read_first(inner, reads)
    for update in list(block.nodes):
        old = {x for x in overwritten(update) if x.size > _FEW and reads.counts(block)[x] > 1}
        if old:
            place = block.nodes.index(update)
            block.nodes[place:] = _readers_first(block.nodes[place:], old, reads)


def _readers_first(nodes: list[Node], old: set[Node], reads: Reads) -> list[Node]:
    """The first of the `nodes` overwrites what is `old`."""
    dependent = {nodes[0]}
    for node in nodes:
        if not dependent.isdisjoint(reads.of(node)):
            dependent.add(node)
    early: set[Node] = set()
    for node in reversed(nodes):
        if node in early or not (node in dependent or old.isdisjoint(node.operands)):
            early.update(reads.of(node), [node])
    return sorted(nodes, key=lambda node: node not in early)
