"""Many solves at once."""

import functools
import numbers
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax

from jaxopt_lectures.api.arguments import (
    check_key,
    checked_derivative,
    checked_task,
    is_unrolled,
    manager_for,
    marked_if_many,
    without_claims_on_lost_data,
)
from jaxopt_lectures.api.debugging import pointing_at_nans
from jaxopt_lectures.api.restarts import best_of_starts, drawn_starts
from jaxopt_lectures.api.single import solve
from jaxopt_lectures.compiler.kernels import Request
from jaxopt_lectures.core.abilities import HasPopulation, HasSearchSpace, ability
from jaxopt_lectures.core.batch import Batch
from jaxopt_lectures.core.each import Each, batch_size, each, is_each
from jaxopt_lectures.core.options import check_choice, check_count
from jaxopt_lectures.core.problem import Problem
from jaxopt_lectures.core.result import MultistartResult, Result
from jaxopt_lectures.core.solver import Solver
from jaxopt_lectures.drivers.best import best_run
from jaxopt_lectures.drivers.chain import run_stages
from jaxopt_lectures.drivers.derivatives.implicit import Implicit, differentiable
from jaxopt_lectures.drivers.derivatives.unrolled import Unrolled, run_unrolled
from jaxopt_lectures.drivers.devices import chosen_devices, on_any_mesh
from jaxopt_lectures.drivers.engines import ENGINES, Engine, honouring_engine
from jaxopt_lectures.drivers.grids import over_grid
from jaxopt_lectures.drivers.lanes import map_each
from jaxopt_lectures.drivers.loop import Task
from jaxopt_lectures.drivers.observed import run_observed
from jaxopt_lectures.drivers.observer import Observer, ProgressBar
from jaxopt_lectures.drivers.schedule import BatchPlan, run_batch
from jaxopt_lectures.pytrees.records import PyTree, Scalar
from jaxopt_lectures.pytrees.trees import constant


@pointing_at_nans
@honouring_engine
@on_any_mesh
def solve_batch(
    problem: Problem,
    x0: PyTree = None,
    solver: Solver | None = None,
    *,
    starts: PyTree = None,
    where: Any = None,
    keep_state: bool = False,
    lanes: int | None = None,
    threads: int | None = None,
    **keywords: Any,
) -> Result:
    """Run many independent solves. Every field of the result gains the batch's axes.

    Args:
        problem: What to minimise. Here, in `x0` and in `solver`, whatever is wrapped in `each`
            has one entry per solve, and the rest is shared.
        x0: The start. The result of an earlier batch gives each solve a warm start.
        solver: As in `solve`.
        starts: Further starts, from which each problem keeps its best run: a count to draw within
            the bounds, or a pytree with a leading axis.
        where: Booleans in the shape of the batch. The other solves are `SKIPPED`.
        keep_state: Whether to return every solve's last state.
        lanes: How many solves advance side by side on a core or device. By default it follows from
            the backend and the problem's size.
        threads: How many CPU threads share the batch. By default one for each core.
        **keywords: Those of `solve`. Each solve gets its own split of `key`, unless that is
            wrapped in `each`. A `callback` sees the states of the whole batch, and may return one
            flag for each solve.
    """
    keywords |= {"keep_state": keep_state, "lanes": lanes, "threads": threads}
    call = varying_arguments(problem, x0, solver, keywords) | {"starts": starts}
    if starts is not None:
        _size_of(call, "x0")
    return over_grid(functools.partial(solve_rows, keywords), call, where)


def varying_arguments(
    problem: Problem, x0: PyTree, solver: Solver | None, keywords: dict[str, Any]
) -> dict[str, Any]:
    """Those of a call that may hold `each`."""
    call = {"problem": problem, "x0": marked_if_many(x0), "solver": solver}
    return call | {name: keywords.get(name) for name in ("tol", "key", "starts")}


def solve_rows(keywords: dict[str, Any], starts: PyTree = None, **call: Any) -> Result:
    """A batch along one axis. The `varying_arguments` in `call` overrule the `keywords`."""
    if starts is not None:
        is_observed = any(keywords.get(name) for name in ("callback", "progress", "checkpoint"))
        return best_of_starts(functools.partial(solve_rows, keywords), is_observed, starts, **call)
    problem, runs, rule, request = _batch(x0_name="x0", **keywords | call)
    return runs if rule is None else differentiable(problem, runs, rule, request)


def solve_one_or_many(
    problem: Problem, x0: PyTree, solver: Solver | None, **keywords: Any
) -> Result:
    """`solve`, or with `each` anywhere, `solve_batch`."""
    return (solve_batch if is_batch(problem, x0, solver, keywords) else solve)(
        problem, x0, solver, **keywords
    )


def is_batch(problem: Problem, x0: PyTree, solver: Solver | None, keywords: dict[str, Any]) -> bool:
    return batch_size(varying_arguments(problem, x0, solver, keywords)) is not None


@pointing_at_nans
@honouring_engine
@on_any_mesh
def multistart(
    problem: Problem, starts: PyTree, solver: Solver | None = None, **keywords: Any
) -> MultistartResult:
    """Solve from every start, and return the feasible run with the lowest finite value.

    Args:
        problem: What to minimise.
        starts: A pytree whose leaves have one start per entry of their first axis; or a count of
            the problem's own starts to draw, which `key` varies.
        solver: As in `solve`.
        **keywords: Those of `solve_batch`.

    Returns:
        The best run, with the whole batch as `runs` and its place there as `best_index`.
    """
    check_key(keywords.get("key"))
    if isinstance(starts, numbers.Integral):
        keywords["_drawn"] = int(starts)
        starts = drawn_starts(problem, solver, starts, keywords.get("key"))
    if batch_size({"problem": problem}) is not None:
        warnings.warn(
            "`problem` holds `each`, so `multistart` pairs start i with problem i, and returns the "
            "lowest value among different problems. To solve each problem, use `solve_batch`.",
            stacklevel=7,
        )
    return best_run(
        *_batch(problem, starts if is_each(starts) else each(starts), "starts", solver, **keywords)
    )


def _batch(
    problem: Problem,
    x0: PyTree,
    x0_name: str,
    solver: Solver | None,
    *,
    callback: Callable[[Any], Any] | None = None,
    callback_every: int | None = None,
    progress: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    derivative: Implicit | Unrolled | None = None,
    _drawn: int | None = None,
    **keywords: Any,
) -> tuple[Problem, Result, Implicit | None, Request | None]:
    """The staged problem; its runs; and the rule and the engine for any derivatives they lack."""
    rule = checked_derivative(derivative)
    observer = Observer.of(callback, callback_every, progress, checkpoint)
    task, plan, call = planned_batch(problem, x0, x0_name, solver, **keywords)
    if is_unrolled(rule, task, observer):
        return task.problem, map_each(Batch.of(task), None, run_unrolled), None, None
    solved, task = ability(task.solver, HasSearchSpace).restricted(task.problem), constant(task)
    if observer is None:
        runs = run_stages(task, lambda stage: run_batch(Batch.of(stage), plan), batched=True)
    else:
        # Starts that were drawn may round differently elsewhere, so their count stands for them.
        manager = manager_for(checkpoint, call | {x0_name: _drawn or x0})
        bar = ProgressBar(plan.size, "solve") if progress else None
        runs = run_observed(task, observer, bar, manager, plan.devices, plan.engine, plan)
    if runs.model_state is not None:
        solved = solved.with_model_state(Each(runs.model_state))
    runs = without_claims_on_lost_data(runs, task.problem)
    return solved, runs, rule if isinstance(rule, Implicit) else None, plan.request


def planned_batch(
    problem: Problem,
    x0: PyTree,
    x0_name: str,
    solver: Solver | None,
    *,
    keep_state: bool = False,
    lanes: int | None = None,
    threads: int | None = None,
    key: jax.Array | None = None,
    history: bool | Literal["x"] = False,
    tol: Scalar | None = None,
    max_steps: int | None = None,
    devices: Sequence[Any] | None = None,
    engine: Engine = "auto",
) -> tuple[Task, BatchPlan, dict[str, Any]]:
    """Also gives the arguments by which a checkpoint knows the call."""
    check_key(key)
    check_choice("engine", engine, ENGINES)
    lanes = None if lanes is None else check_count("lanes", lanes, 1)
    threads = None if threads is None else check_count("threads", threads, 1)
    x0 = marked_if_many(x0)
    call = {"problem": problem, x0_name: x0, "solver": solver, "tol": tol, "key": key}
    size = _size_of(call, x0_name)
    call |= {"history": history, "max_steps": max_steps, "keep_state": keep_state}
    if key is None and ability(solver, HasPopulation).is_random:
        key = jax.random.key(0)
    keys = key if key is None or is_each(key) else Each(jax.random.split(key, size))
    task = checked_task(
        problem, x0, x0_name, solver, keys, history, tol, max_steps, keep_state, size
    )
    return task, BatchPlan(size, lanes, threads, chosen_devices(devices, task), engine), call


def _size_of(call: dict[str, Any], x0_name: str) -> int:
    if (size := batch_size(call)) is None:
        raise ValueError(
            f"Nothing differs between the solves: wrap `{x0_name}`, or a part of `problem` or "
            "`solver`, in `each`."
        )
    return size
