"""Searches within bounds, along the projected path of Bertsekas (1982)."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.core.box import Box
from jaxopt_lectures.linalg.products import dot
from jaxopt_lectures.problems.feasible_set import FeasibleSet, Iterate
from jaxopt_lectures.problems.flat_problem import FlatProblem
from jaxopt_lectures.pytrees.records import PyTree
from jaxopt_lectures.pytrees.trees import select
from jaxopt_lectures.smooth.geometry import Line, SearchDirection
from jaxopt_lectures.smooth.steps.rule import Decision, Trial

_DECREASE = 1e-4  # Armijo's constant for a trial that a bound has turned aside.
_SHORTEST_PROJECTED = 0.1  # Below this step, leave the projected path for its first corner.
_MOST_PASSES = 4


def allowed(feasible_set: FeasibleSet, here: Iterate, direction: jax.Array) -> jax.Array:
    """`direction` without its entries that cannot be followed."""
    if here.binding is None:
        return direction
    return without(here.binding | feasible_set.around(here).blocks(here.x, direction), direction)


def first_corner(box: Box, origin: Iterate, line: Line) -> jax.Array:
    """The step that just reaches the first bound."""
    steps = box.room(origin.x, line.direction) / jnp.abs(line.direction)
    first, formats = jnp.min(jnp.where(line.direction == 0, jnp.inf, steps)), jnp.finfo(steps.dtype)
    return jnp.maximum(first * (1 + 4 * formats.eps), formats.tiny)


def along_chord(
    feasible_set: FeasibleSet, origin: Iterate, tried: Iterate, line: Line
) -> tuple[Iterate, Line]:
    """`tried` and `line`, as if the move had been straight and no bound binding."""
    s, box = tried.x - origin.x, feasible_set.around(origin)
    gradient = feasible_set.arriving(origin, tried, tried.whole_gradient)
    # A variable that stayed on its bound shows no curvature, nor does an infinite slope there.
    stayed = (s == 0) & ((tried.x <= box.lower) | (tried.x >= box.upper) | origin.binding)
    silent = stayed | (tried.binding & jnp.isinf(gradient))
    gradient = jnp.where(silent, origin.gradient, gradient)
    gradient = jnp.where(tried.optimality < jnp.inf, gradient, jnp.nan)
    slope = dot(origin.gradient, s) / line.step
    chord = replace(line, direction=s / line.step, slope=slope, concavity=jnp.zeros_like(slope))
    return replace(tried, gradient=gradient), chord


def over_free_variables(
    flat: FlatProblem,
    here: Iterate,
    solve: Callable[[jax.Array | None], SearchDirection],
    memory: PyTree = None,
) -> SearchDirection:
    """`solve(binding)`, for a method that minimises a model over the other variables."""
    if flat.box is None:
        return solve(None)

    # The model may want a variable beyond its bound although the gradient does not.
    def again(carry: tuple[jax.Array, jax.Array, SearchDirection]) -> tuple[Any, ...]:
        left, binding, _ = carry
        proposal = solve(binding)
        outward = flat.limits.blocks(here.x, proposal.direction) & ~binding
        # Holding more variables than the gradient asks for proves nothing about a minimum.
        proposal = replace(proposal, is_converged=proposal.is_converged & (left == _MOST_PASSES))
        return jnp.where(jnp.any(outward), left - 1, 0), binding | outward, proposal

    start = (jnp.int32(_MOST_PASSES), here.binding, SearchDirection.unset(here, memory))
    return lax.while_loop(lambda carry: carry[0] > 0, again, start)[-1]


def without(binding: jax.Array | None, vector: jax.Array) -> jax.Array:
    return vector if binding is None else jnp.where(binding, 0, vector)


def judge_projected(decision: Decision, trial: Trial, line: Line, edge: jax.Array) -> Decision:
    """A search's `decision`, overruled if the trial lay at or past the first bound.

    The path has corners there, so no step need flatten its slope: a fair decrease is enough.
    """
    falls = trial.falls_by(_DECREASE) & ((trial.rise < 0) | (trial.step == edge))
    shorter = trial.step / 2
    step = jnp.where(shorter < _SHORTEST_PROJECTED, edge, jnp.maximum(shorter, edge))
    own = Decision(accept=falls, step=step, memory=line.search)
    return select((trial.step > edge) | ((trial.step == edge) & falls), own, decision)
