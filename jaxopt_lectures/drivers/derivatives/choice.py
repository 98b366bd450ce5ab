"""Gives each run the derivative of the x that it returned, by the rule that its end calls for.

A run at a solution gets the implicit rule. One that the caller's own budget has ended is replayed,
and gets the unrolled one. Any other has failed, and gets NaN.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxopt_lectures.compiler.request import Request, kernels_allowed
from jaxopt_lectures.core.abilities import HasOptimizer
from jaxopt_lectures.core.batch import Batch
from jaxopt_lectures.core.each import Each
from jaxopt_lectures.core.problem import Problem
from jaxopt_lectures.core.result import Result
from jaxopt_lectures.core.settings import with_standard_settings
from jaxopt_lectures.core.solver import Solver, State, common_fields, may_halt
from jaxopt_lectures.core.status import Status
from jaxopt_lectures.drivers.chain import Chain
from jaxopt_lectures.drivers.derivatives.implicit import (
    Implicit,
    change_of_solution,
    is_near_solution,
    solution_in,
)
from jaxopt_lectures.drivers.derivatives.tangents import (
    NOT_DIFFERENTIABLE,
    Changes,
    Floats,
    by_solve,
    change_of,
    changes_in,
    floats_of,
    if_any,
    may_hold,
    tangent_like,
    undefined_where,
)
from jaxopt_lectures.drivers.derivatives.unrolled import Unrolled, replay
from jaxopt_lectures.drivers.engines import TracedFunction, call_once, if_possible
from jaxopt_lectures.drivers.loop import Task, run
from jaxopt_lectures.pytrees.records import record
from jaxopt_lectures.pytrees.trees import blank, is_traced

R = TypeVar("R", bound=Result)

_NO_SOLUTION = (
    Status.NOT_FINITE,
    Status.UNBOUNDED,
    Status.INFEASIBLE,
    Status.NOT_CONVEX,
    Status.NOT_SYMMETRIC,
)


@record
class _Inputs:
    """All that a result depends on.

    Attributes:
        problem: The task's, as the solver's results meet its conditions.
        rule: The implicit one.
        captured: The traced values that the solver closes over, as an optax optimiser may.
    """

    task: Task
    problem: Problem
    rule: Implicit
    captured: list[Any]


@dataclasses.dataclass(frozen=True)
class _Choice:
    """What is known before the run.

    Attributes:
        named: The class of the rule that the caller has asked for, if any.
        budget_ends: The statuses of a run that the caller has cut short.
        is_judged: Whether the judge decides the status, which accepts a minimum on a kink.
        has_last_word: Whether a run that the judge did not accept is far from any solution.
        replay: Takes a task, what it has captured, and a number of steps.
    """

    named: type | None
    budget_ends: tuple[Status, ...]
    is_judged: bool
    has_last_word: bool
    replay: Callable[[Any], Result]
    request: Request | None


@dataclasses.dataclass(frozen=True)
class Derivatives:
    """Those of the runs of a `task`, by the caller's `rule`. See `_Inputs` for `problem`."""

    task: Task
    problem: Problem
    rule: Implicit | Unrolled | None
    has_callback: bool
    is_default_solver: bool
    request: Request | None

    def of_row(self, index: jax.Array) -> "Derivatives":
        """For one solve of the batch."""
        if not (is_traced(self.task) or isinstance(self.task.solver, HasOptimizer)):
            return self
        batch = Batch.of((self.task, self.problem))
        task, problem = batch.inputs([jnp.asarray(leaf)[index] for leaf in batch.rows])
        return replace(self, task=task, problem=problem)

    def attached(self, result: R) -> R:
        """`result`, which has no derivatives yet, with them."""
        task = self.task
        function, captured = _replay_of(task)
        if not is_traced((task, captured)):
            return result
        last: Any = task.solver.stages[-1] if isinstance(task.solver, Chain) else task.solver
        ends = (Status.MAX_STEPS, Status.FINISHED) if _has_budget(last) else ()
        is_judged = may_halt(last) and getattr(last, "tol", None) is None
        choice = _Choice(
            named=None if self.rule is None else type(self.rule),
            budget_ends=ends or (Status.FINISHED,) * self.has_callback,
            is_judged=is_judged,
            has_last_word=is_judged and self.is_default_solver,
            replay=function,
            request=if_possible(self.request),
        )
        rule = self.rule if isinstance(self.rule, Implicit) else Implicit()
        inputs = _Inputs(task=task, problem=self.problem, rule=rule, captured=captured)
        return _returned(choice, inputs, result)


def _has_budget(solver: Solver) -> bool:
    """Whether the caller has said how long the run is, by `epochs` or by `max_steps`."""
    is_usual = solver.max_steps == getattr(type(solver), "max_steps", None)
    return not is_usual or getattr(solver, "epochs", None) is not None


def _replay(inputs: tuple[Task, list[Any], jax.Array]) -> Result:
    return replay(inputs[0], inputs[2])


def _replay_of(task: Task) -> tuple[Callable[[Any], Result], list[Any]]:
    """`_replay` with any tracers that an optimiser closes over made into inputs; and those."""
    may_capture = isinstance(task.solver, HasOptimizer)
    if not (may_capture and TracedFunction(run, Batch.of(task)).closes_over_tracer):
        return _replay, []
    closed, shapes = jax.make_jaxpr(lambda *xs: replay(*xs), return_shape=True)(
        Batch.of(task).one, jnp.int32(0)
    )

    def function(inputs: tuple[Task, list[Any], jax.Array]) -> Result:
        task, captured, steps = inputs
        found = jax.core.eval_jaxpr(closed.jaxpr, captured, *jax.tree.leaves(task), steps)
        return jax.tree.unflatten(jax.tree.structure(shapes), found)

    return function, list(closed.consts)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _returned(choice: _Choice, inputs: _Inputs, result: R) -> R:
    return result


@with_standard_settings
def _returned_jvp(choice: _Choice, primals: Any, tangents: Any) -> tuple[Result, Result]:
    with kernels_allowed(choice.request is not None):  # JAX may call this after the solve's end.
        result = _returned(choice, *primals)
        return result, _change(choice, primals[0], tangents[0], result)


_returned.defjvp(_returned_jvp, symbolic_zeros=True)


def _change(choice: _Choice, inputs: _Inputs, tangents: _Inputs, result: Result) -> Result:
    """The tangent of `result`."""
    is_solved, is_stepped, has_failed = _ends(choice, inputs, result)
    given, changes = (inputs.task, inputs.captured), changes_in((tangents.task, tangents.captured))
    moved = tangent_like(result, blank(floats_of(result)))
    if is_solved is not None:
        moved = replace(moved, **vars(_implied(choice, inputs, tangents, result, is_solved)))
    if not jax.tree.leaves(changes):
        return moved

    def replayed(moved: Result, is_wanted: jax.Array, fields: list[str]) -> Result:
        steps = jnp.where(is_wanted, result.num_steps, 0)
        arguments = (*given, Each(steps) if steps.ndim else steps)
        try:
            found = change_of(choice.replay, arguments, [*changes, None], is_wanted)
        except NOT_DIFFERENTIABLE:
            if choice.named is Unrolled:
                raise
            return _undefined(moved, is_wanted, fields, changes)
        pair = (_part(tree, fields) for tree in (tangent_like(result, found), moved))
        new = list(map(functools.partial(by_solve, is_wanted), *map(floats_of, pair)))
        return replace(moved, **tangent_like(_part(moved, fields), new))

    fields = [name for name in vars(result) if name not in ("state", "model_state", "history")]
    if is_stepped is not None:
        moved = replayed(moved, is_stepped, [*fields, "state", "model_state"])
    # The solver's memory belongs to its steps, and a solution says nothing of it.
    is_forgotten = jnp.ones_like(has_failed) if is_stepped is None else ~is_stepped
    moved = _undefined(moved, is_forgotten, ["state", "model_state"], changes)
    if result.history is not None:  # Apart, so that `jit` drops it unless it is used.
        moved = replayed(moved, result.status != Status.NOT_FINITE.value, ["history"])
        moved = _undefined(moved, result.status == Status.NOT_FINITE.value, ["history"], changes)
    if may_hold(has_failed):
        moved = _undefined(moved, has_failed, fields, changes, given)
    if isinstance(moved.state, State):
        moved = replace(moved, state=replace(moved.state, **common_fields(moved)))
    return moved


def _ends(choice: _Choice, inputs: _Inputs, result: Result) -> tuple[Any, Any, jax.Array]:
    """Which runs get the implicit rule, which the unrolled one, and which neither. None stands for
    a rule that no run can need."""

    def ended(*statuses: Status) -> jax.Array:
        return _is_among(result.status, statuses)

    if choice.named is Implicit:
        return ~ended(*_NO_SOLUTION), None, ended()
    if choice.named is Unrolled:
        return None, ~ended(Status.NOT_FINITE), ended(Status.NOT_FINITE)
    is_solved, is_stepped = ended(Status.CONVERGED), ended(*choice.budget_ends)
    is_open = ~(is_solved | is_stepped | ended(*_NO_SOLUTION))
    if not choice.has_last_word and may_hold(is_open):
        rows = (solution_in(result), is_open)
        arguments = (inputs.problem, inputs.task.x0, Each(rows) if is_open.ndim else rows)
        is_solved |= call_once(is_near_solution, jax.lax.stop_gradient(arguments), choice.request)
    return (
        is_solved if may_hold(is_solved) else None,
        is_stepped if choice.budget_ends and may_hold(is_stepped) else None,
        ~(is_solved | is_stepped),
    )


@functools.partial(jax.jit, static_argnums=1)
def _is_among(status: jax.Array, statuses: tuple[Status, ...]) -> jax.Array:
    return sum((status == own.value for own in statuses), jnp.zeros(status.shape, bool))


def _implied(
    choice: _Choice, inputs: _Inputs, tangents: _Inputs, result: Result, is_solved: jax.Array
) -> Any:
    solution, may_be_kink = solution_in(result), choice.named is None and choice.is_judged

    def change(changes: Changes) -> Floats:
        return change_of_solution(
            inputs.problem, changes, solution, is_solved, inputs.rule, choice.request, may_be_kink
        )

    if not jax.tree.leaves(changes := changes_in(tangents.problem)):
        return tangent_like(solution, blank(floats_of(solution)))
    may_be_idle = choice.named is None and choice.budget_ends and is_traced(is_solved)
    found = if_any(is_solved, change, changes) if may_be_idle else change(changes)
    return tangent_like(solution, found)


def _part(result: Result, fields: list[str]) -> dict[str, Any]:
    return {name: getattr(result, name) for name in fields}


def _undefined(
    moved: Result, condition: jax.Array, fields: list[str], changes: Changes, inputs: Any = None
) -> Result:
    if not (floats := floats_of(part := _part(moved, fields))):
        return moved
    found = undefined_where([condition] * len(floats), floats, changes, inputs)
    return replace(moved, **tangent_like(part, found))
