"""Checks the arguments that all the drivers share, and makes a `Task` of them."""

import dataclasses
import numbers
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_lectures.api.defaults import default_solver
from jaxopt_lectures.core.abilities import (
    HasOptimizer,
    HasSearchSpace,
    WarmStart,
    ability,
    step_budget,
)
from jaxopt_lectures.core.data import as_setting, is_lost_in_float32
from jaxopt_lectures.core.each import Each, each, is_each, one_solve
from jaxopt_lectures.core.problem import Problem
from jaxopt_lectures.core.result import Result
from jaxopt_lectures.core.solver import Solver
from jaxopt_lectures.core.status import Status
from jaxopt_lectures.drivers.checkpoints.manager import CheckpointManager
from jaxopt_lectures.drivers.derivatives.implicit import Implicit
from jaxopt_lectures.drivers.derivatives.unrolled import Unrolled, may_be_differentiated
from jaxopt_lectures.drivers.history import check_history_fits
from jaxopt_lectures.drivers.loop import Task
from jaxopt_lectures.drivers.observer import Observer
from jaxopt_lectures.pytrees.records import PyTree, Scalar, Static, check_pytree
from jaxopt_lectures.tracing.staging import full_precision

_FROM_SCIPY = {
    "method": "Pass a solver object, as in `solver=jl.BFGS()`.",
    "jac": "Derivatives come from autodiff.",
    "constraints": "Pass functions as `eq`, which must be zero, and `ineq`, at most zero.",
    "p0": "The first guess is `x0`.",
}


def checked_task(
    problem: Problem,
    x0: PyTree,
    x0_name: str,
    solver: Solver | None,
    key: Any,
    history: bool | str,
    tol: Scalar | None,
    max_steps: int | None,
    keep_state: bool,
    solves: int = 1,
) -> Task:
    check_problem(problem)
    if isinstance(x0, Solver):
        raise TypeError(f"`{x0_name}` is a solver. Pass it third, or as `solver=`.")
    space, (x0, previous) = ability(solver, HasSearchSpace), _start_and_rest(x0)
    if x0 is None:
        x0 = space.own_starts(problem, None, key)
    x0 = as_setting(x0_name, x0)
    if history not in (False, True, "x"):
        raise ValueError(f'`history` must be False, True or "x", got {history!r}.')
    shapes = space.start_shapes(one_solve(x0), x0_name)
    if x0 is not None:
        problem.check_start(x0, x0_name)
        problem = problem.started_at(x0)
    is_default = solver is None
    solver = _choose_solver(solver, problem, shapes, tol=tol, max_steps=max_steps)
    if is_default and isinstance(solver, HasOptimizer):  # Its learning rate has run down to zero.
        previous = jax.tree.map(
            lambda old: dataclasses.replace(old, state=None),
            previous,
            is_leaf=lambda node: isinstance(node, WarmStart),
        )
    optimizer = ability(solver, HasOptimizer)
    with full_precision(optimizer.needs_full_precision):
        staged = problem.staged(shapes, optimizer.batch_sizes)
    if history:
        check_history_fits(shapes, step_budget(solver, staged), history, solves)
    return Task(
        problem=staged,
        x0=x0,
        solver=solver,
        key=key,
        history=Static(history),
        keep_state=Static(bool(keep_state)),
        previous=previous,
    )


def _start_and_rest(x0: PyTree) -> tuple[PyTree, Any]:
    """If `x0` is a result, its x and a `WarmStart`; both in `each` if it was."""
    if is_each(x0) and isinstance(x0.value, Result):
        x, rest = _start_and_rest(x0.value)
        return x0.holding(x), Each(rest)
    if not isinstance(x0, Result):
        return x0, None
    return x0.x, WarmStart(**{f.name: getattr(x0, f.name) for f in dataclasses.fields(WarmStart)})


def marked_if_many(x0: PyTree) -> PyTree:
    """The result of a batch has a start for each solve."""
    axes = jnp.ndim(x0.status) if isinstance(x0, Result) else 0
    return each(x0, axes) if axes else x0


def checked_derivative(derivative: Any) -> Implicit | Unrolled:
    if not isinstance(derivative, Implicit | Unrolled | None):
        raise TypeError(f"`derivative` must be `Implicit()` or `Unrolled()`, got {derivative!r}.")
    return derivative or Implicit()


def is_unrolled(derivative: Implicit | Unrolled, task: Task, observer: Observer | None) -> bool:
    """Whether the run must keep what the derivatives of its steps need."""
    if not (isinstance(derivative, Unrolled) and may_be_differentiated(task)):
        return False
    if observer is not None:
        raise ValueError(
            "`Unrolled` takes no `callback`, `progress` or `checkpoint`. Use `history` instead."
        )
    return True


def check_key(key: Any) -> None:
    if isinstance(key, numbers.Number):
        raise TypeError(f"`key` must be a random key, such as `jax.random.key({key})`; got {key}.")


def check_problem(problem: Any) -> None:
    if not isinstance(problem, Problem):
        hint = " Wrap a function as `Objective(fun)`." if callable(problem) else ""
        raise TypeError(f"`problem` must be a problem, got {problem!r}.{hint}")
    check_pytree("problem", problem)


def _choose_solver(
    solver: Solver | None, problem: Problem, shapes: PyTree, **options: Any
) -> Solver:
    options = {name: value for name, value in options.items() if value is not None}
    if solver is None:
        return default_solver(one_solve(problem), shapes, **options)
    if not isinstance(solver, Solver):
        hint = " Wrap an optax optimiser as `Optax(optimizer)`." * hasattr(solver, "update")
        raise TypeError(
            f"`solver` must be a solver object, such as `BFGS()`; got {solver!r}.{hint}"
        )
    check_pytree("solver", solver)
    if options:
        name = next(iter(options))
        raise ValueError(f"`{name}` is for the default solver. Set it on your `solver` instead.")
    return solver


def take_fields(kind: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    for name in keywords.keys() & _FROM_SCIPY:
        raise TypeError(f"There is no `{name}` here, unlike in SciPy. {_FROM_SCIPY[name]}")
    names = [field.name for field in dataclasses.fields(kind)]
    return {name: keywords.pop(name) for name in names if name in keywords}


def manager_for(folder: Any, call: dict[str, Any]) -> CheckpointManager | None:
    return None if folder is None else CheckpointManager(folder, call)


def without_claims_on_lost_data(result: Result, problem: Problem) -> Result:
    """A solution of what float32 has left of the staged `problem` is none of the user's."""
    if not is_lost_in_float32(problem):
        return result
    claims = result.status == Status.CONVERGED.value
    return dataclasses.replace(
        result, status=jnp.where(claims, Status.STALLED.value, result.status)
    )
