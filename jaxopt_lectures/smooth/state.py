"""The state of a smooth method, and the point at which it stands."""

from dataclasses import replace
from typing import Any

import jax

from jaxopt_lectures.core.solver import State
from jaxopt_lectures.judge.halting import LastVerdict, Patience
from jaxopt_lectures.problems.feasible_set import FeasibleSet, Iterate
from jaxopt_lectures.problems.flat_problem import FlatProblem
from jaxopt_lectures.pytrees.records import PyTree, record
from jaxopt_lectures.smooth.geometry import Line


@record
class DescentState(State):
    """Adds the flat `gradient` at x, the method's `memory`, and the `line` being searched.

    Attributes:
        free: Under a transform, the free variables, which x would give back only roughly.
        needs_reset: Whether the method has yet to learn from a move since it last started.
        is_blocked: Whether it has met a value that is not finite since then.
    """

    free: jax.Array | None
    gradient: jax.Array
    memory: PyTree
    line: Line
    needs_reset: jax.Array
    is_blocked: jax.Array
    patience: Patience
    verdict: LastVerdict
    divergence_limit: jax.Array


def published(flat: FlatProblem, here: Iterate) -> dict[str, Any]:
    """The fields of a state that stands `here`."""
    return {
        "x": flat.parameters(here.x),
        "free": here.x if flat.reparametrisation.has_transform else None,
        "value": here.value,
        "aux": here.aux,
        "optimality": here.reported_optimality,
        "gradient": here.raw_gradient,
    }


def point_of(flat: FlatProblem, state: DescentState) -> Iterate:
    x = flat.view.ravel(state.x) if state.free is None else state.free
    point = FeasibleSet(flat).point(x, state.value, state.gradient, state.aux)
    return replace(point, optimality=state.optimality) if state.free is None else point
