"""Decides where each expression is computed: as late as its users allow, so that a branch which is
not taken costs nothing, but outside any loop in which it does not change (Click, 1995).

A *place* lies just before a statement, and is the list of indices that leads to it. Inside a nest,
each loop adds a zero. A load is repeated at every place that needs it.
"""

import collections
import dataclasses
from collections.abc import Sequence

from jaxopt_lectures.compiler.ir.scalars import Expr, Op
from jaxopt_lectures.compiler.ir.statements import Branch, Load, Loop, Nest, Region

Place = tuple[int, ...]

_NEVER_HOISTED = 2**30


@dataclasses.dataclass
class Placement:
    """What is computed at each place, in order, and what is loaded there."""

    computed: dict[Place, list[Expr]]
    loaded: dict[Place, set[Load]]


def inside(place: Place, loops: int) -> Place:
    """The place within so many loops of the nest at `place`."""
    return place + (0,) * loops


def place_expressions(program: Region, expressions: Sequence[Expr]) -> Placement:
    found = Placement(collections.defaultdict(list), collections.defaultdict(set))
    latest: dict[Expr, Place] = {}
    loops: set[Place] = set()
    depths: dict[object, int] = {}  # The shortest place at which each thing is known.

    def use(x: Expr, place: Place) -> None:
        if isinstance(x, Load):
            found.loaded[place].add(x)
            for base in x.args:
                use(base, place)
        elif (other := latest.setdefault(x, place)) != place:
            latest[x] = _before_both(other, place)

    def visit(region: Region, around: Place) -> None:
        depths[region] = len(around) + 1
        for k, statement in enumerate(region.statements):
            place = (*around, k)
            if isinstance(statement, Branch):
                use(statement.condition, place)
                visit(statement.body, place)
            elif isinstance(statement, Loop):
                loops.add(place)
                visit(statement.body, place)
            elif isinstance(statement, Nest):
                for level, counter in enumerate(statement.counters):
                    loops.add(inside(place, level))
                    depths[counter] = len(place) + level + 1
                innermost = inside(place, len(statement.counters))
                for write in statement.writes:
                    use(write.value, innermost)
                    if write.accumulator is not None:
                        depths[write.accumulator] = len(innermost)
                    if write.base is not None:
                        is_plain = write.accumulator is None
                        use(
                            write.base,
                            innermost if is_plain else inside(place, statement.kept or 0),
                        )

    visit(program, ())
    for x in expressions:
        if x not in depths:
            own = _NEVER_HOISTED if x.op in (Op.IS_STOPPED, Op.COUNT_LANES) else 1
            if isinstance(x, Load):
                own = depths.get(x.buffer.scope or x.buffer.home, 1)
            depths[x] = max([own, *[depths[arg] for arg in x.args]])
    for x in reversed(expressions):
        if x.op not in (Op.LOAD, Op.CONSTANT, Op.COUNTER, Op.ACCUMULATOR):
            place = latest[x]
            for length in range(depths[x], len(place)):
                if place[:length] in loops:
                    place = place[:length]
                    break
            found.computed[place].append(x)
            for arg in x.args:
                use(arg, place)
    for computed in found.computed.values():
        computed.reverse()
    return found


def _before_both(a: Place, b: Place) -> Place:
    for k, (i, j) in enumerate(zip(a, b, strict=False)):
        if i != j:
            return (*a[:k], min(i, j))
    return min(a, b)
