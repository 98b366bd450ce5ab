"""From a jaxpr to its finished graph, and to what must be computed before that can run."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxopt_lectures.compiler import decompositions  # noqa: F401  It registers rules.
from jaxopt_lectures.compiler.footprint import remembered
from jaxopt_lectures.compiler.ir.arrays import (
    Block,
    Foreign,
    Node,
    Parameter,
    Part,
    Table,
    nodes_in,
)
from jaxopt_lectures.compiler.ir.refusal import Unsupported
from jaxopt_lectures.compiler.ir.verifier import check_graph
from jaxopt_lectures.compiler.lowering.interpreter import OPAQUE, Lowering, Origin, type_of
from jaxopt_lectures.compiler.passes.blocking import block_products
from jaxopt_lectures.compiler.passes.hoisting import hoist
from jaxopt_lectures.compiler.passes.ordering import read_first
from jaxopt_lectures.compiler.passes.pruning import prune
from jaxopt_lectures.core.settings import with_standard_settings
from jaxopt_lectures.tracing.fingerprint import array_key
from jaxopt_lectures.tracing.quirks import bind

_LARGEST_WRITTEN, _FEW = 2**22, 40  # Bytes of a table; entries of one that is unrolled.
VERIFIES = False  # Whether to check the code after each pass, as the tests do.


@dataclasses.dataclass(frozen=True)
class Translation:
    """A `graph` whose parameters are the jaxpr's inputs, and then the `prelude`'s results.

    Attributes:
        prelude: What no kernel can compute but no loop changes, such as the data's eigenvalues;
            and large tables.
        obstacles: Why the graph cannot run, if so.
        blocked: The entries of the largest matrix that it reads once, where XLA would twice.
    """

    graph: Block
    prelude: tuple[Origin, ...]
    obstacles: tuple[str, ...]
    blocked: int = 0

    @functools.cached_property
    def tables(self) -> dict[Origin, np.ndarray]:
        return {own: own.sources[0] for own in self.prelude if own.equation is None}

    def mapped(self, inputs: Sequence[bool]) -> list[bool]:
        """For each parameter, whether it has rows."""
        steps = [_steps([origin]) for origin in self.prelude]
        return [*inputs, *(any(inputs[s.place] for s in own if _is_input(s)) for own in steps)]

    @staticmethod
    def computed(origins: Sequence[Origin], inputs: Sequence[Any]) -> list[jax.Array]:
        """The values of part of a prelude, in JAX."""
        values: dict[Origin, Any] = {}
        outputs: dict[Any, list[Any]] = {}
        for step in _steps(origins):
            if step.equation is None:
                values[step] = step.sources[0] if step.sources else inputs[step.place]
                continue
            if (key := (id(step.equation), step.sources)) not in outputs:
                outputs[key] = bind(step.equation, [values[source] for source in step.sources])
            values[step] = outputs[key][step.place]
        return [values[origin] for origin in origins]


def _is_input(origin: Origin) -> bool:
    return origin.equation is None and not origin.sources


def _steps(origins: Sequence[Origin]) -> list[Origin]:
    """These and all their sources, each after its own."""
    done: dict[Origin, None] = {}
    waiting = list(origins)
    while waiting:
        sources = waiting[-1].sources if waiting[-1].equation else ()
        if missing := [source for source in sources if source not in done]:
            waiting += missing
        else:
            done[waiting.pop()] = None
    return list(done)


def translate(closed: Any, platform: str) -> Translation:
    """Raises `Unsupported`, with every obstacle, if no kernel can run it."""
    found = remembered(closed, ("graph", platform), lambda: _translate(closed, platform))
    if found.obstacles:
        raise Unsupported("; and ".join(found.obstacles))
    return found


@with_standard_settings
def _translate(closed: Any, platform: str) -> Translation:
    g = Lowering(platform)
    with g.inside(list(map(type_of, closed.in_avals))) as graph:
        for k, (x, aval) in enumerate(zip(graph.parameters, closed.in_avals, strict=True)):
            g.origins[x, getattr(aval, "dtype", None)] = Origin(None, (), k)
        graph.results = g.evaluate(closed, graph.parameters)
    _verified(graph, prune)
    prelude = _take_out_prelude(graph, {x: origin for (x, _), origin in g.origins.items()})
    _verified(graph, prune)
    if obstacles := _obstacles(graph):
        return Translation(Block([], [], []), (), obstacles)
    _verified(graph, hoist)
    blocked = _verified(graph, block_products)
    _verified(graph, read_first)
    return Translation(graph, prelude, (), blocked)


def _verified(graph: Block, rewrite: Any) -> Any:
    found = rewrite(graph)
    if VERIFIES:
        check_graph(graph)
    return found


def _take_out_prelude(graph: Block, origins: dict[Node, Origin]) -> tuple[Origin, ...]:
    """Make a parameter of each result of a foreign node that has an origin, and of each table that
    is not to be written out in the kernel's text."""
    blocks = [graph, *(own for x in nodes_in(graph) for own in x.blocks)]
    read = [x for node in nodes_in(graph) for x in node.operands]
    inputs: dict[Node, Node] = {}
    parameters: dict[Any, tuple[Node, Origin]] = {}
    for x in dict.fromkeys([*read, *(x for block in blocks for x in block.results)]):
        if isinstance(x, Part) and isinstance(x.operands[0], Foreign):
            if x in origins and x.dtype != OPAQUE:
                inputs[x] = Parameter(x.type, ())
                parameters[x] = inputs[x], origins[x]
        elif isinstance(x, Table) and _is_passed(x.values):
            new = Parameter(x.type, ()), Origin(None, (np.ascontiguousarray(x.values),), 0)
            inputs[x] = parameters.setdefault((x.type, array_key(x.values)), new)[0]
    for block in blocks if inputs else ():
        block.results = [inputs.get(x, x) for x in block.results]
        for node in block.nodes:
            node.operands = tuple(inputs.get(x, x) for x in node.operands)
    graph.parameters += [x for x, _ in parameters.values()]
    return tuple(origin for _, origin in parameters.values())


def _is_passed(table: np.ndarray) -> bool:
    """The indices of a sparse pattern are of this dtype. Passing them keeps the code short."""
    return table.nbytes > _LARGEST_WRITTEN or (table.dtype == np.uint32 and table.size > _FEW)


def _obstacles(graph: Block) -> tuple[str, ...]:
    lines: dict[str, dict[str, None]] = {}
    for node in nodes_in(graph):
        if isinstance(node, Foreign):
            lines.setdefault(node.reason, {})[node.line] = None
    read = [*graph.results, *(x for node in nodes_in(graph) for x in node.operands)]
    if not lines and any(x.dtype == OPAQUE for x in read):
        return ("it passes on an array of a dtype that kernels lack",)
    places = {reason: ", ".join(filter(None, own)) for reason, own in lines.items()}
    return tuple(f"{reason} (at {at})" if at else reason for reason, at in places.items())
