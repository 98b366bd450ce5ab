"""One solve."""

import dataclasses
import os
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
    take_fields,
    without_claims_on_lost_data,
)
from jaxopt_lectures.api.debugging import pointing_at_nans
from jaxopt_lectures.core.abilities import HasPopulation, HasSearchSpace, ability, step_budget
from jaxopt_lectures.core.each import batch_size
from jaxopt_lectures.core.options import check_choice
from jaxopt_lectures.core.problem import Problem
from jaxopt_lectures.core.result import Result
from jaxopt_lectures.core.solver import Solver
from jaxopt_lectures.drivers.chain import run_stages
from jaxopt_lectures.drivers.derivatives.implicit import Implicit, differentiable
from jaxopt_lectures.drivers.derivatives.unrolled import Unrolled, run_unrolled
from jaxopt_lectures.drivers.devices import Devices, chosen_devices, on_any_mesh
from jaxopt_lectures.drivers.engines import ENGINES, Engine, honouring_engine, request_for
from jaxopt_lectures.drivers.loop import Task
from jaxopt_lectures.drivers.observed import run_observed
from jaxopt_lectures.drivers.observer import Observer, ProgressBar
from jaxopt_lectures.drivers.schedule import run_single, single_request
from jaxopt_lectures.problems.least_squares import LeastSquares
from jaxopt_lectures.problems.objective import Objective
from jaxopt_lectures.pytrees.records import PyTree, Scalar
from jaxopt_lectures.pytrees.trees import constant
from jaxopt_lectures.training.streaming import run_streamed, stream_of


@pointing_at_nans
@honouring_engine
@on_any_mesh
def solve(
    problem: Problem,
    x0: PyTree = None,
    solver: Solver | None = None,
    *,
    key: jax.Array | None = None,
    history: bool | Literal["x"] = False,
    tol: Scalar | None = None,
    max_steps: int | None = None,
    callback: Callable[[Any], Any] | None = None,
    callback_every: int | None = None,
    progress: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    devices: Sequence[Any] | None = None,
    engine: Engine = "auto",
    derivative: Implicit | Unrolled | None = None,
) -> Result:
    """Run `solver` on `problem` from `x0` to the end, in one compiled loop.

    Args:
        problem: What to minimise.
        x0: The start: a pytree of real or complex numbers. By default the problem's own, such
            as the centre of finite bounds. An earlier result gives a warm start.
        solver: By default the best that honours the whole problem: see "Choosing a solver".
        key: A random key, for solvers and functions that use one.
        history: True records the value, optimality and evaluations after each step; `"x"` also
            records the point.
        tol: The default solver's `tol`.
        max_steps: The default solver's `max_steps`.
        callback: Called on the host with the state: after the first step, about once a second,
            and at the end. If it returns True, the run ends `FINISHED`.
        callback_every: Call it after every so many steps instead.
        progress: Whether to show a progress bar.
        checkpoint: A folder to resume from, and to save to as often as a callback would be
            called, unless that would take over a twentieth of the time.
        devices: Those that share out a population, or a batch. By default all local ones, outside
            `jit`; pass `jax.devices()` for several hosts, or inside `jit`.
        engine: `"kernel"` compiles the whole solve to native code, and raises if it cannot.
            `"xla"` leaves it to XLA, and `"auto"` takes the faster that can run: see `explain`.
        derivative: How to differentiate the result: `Implicit()`, the default, or `Unrolled()`.
    """
    options: dict[str, Any] = {"tol": tol, "key": key, "history": history, "max_steps": max_steps}
    observer = Observer.of(callback, callback_every, progress, checkpoint)
    rule, call = checked_derivative(derivative), {"problem": problem, "x0": x0, "solver": solver}
    if (stream := stream_of(problem, x0, solver)) is not None:
        task, _ = single_task(
            stream.first_problem, x0, stream.solver, **options, devices=devices, engine=engine
        )
        manager = manager_for(checkpoint, call | options | {"problem": stream.first_problem})
        return run_streamed(stream, task, observer, progress, manager, engine)
    task, spread = single_task(problem, x0, solver, **options, devices=devices, engine=engine)
    if is_unrolled(rule, task, observer):
        return run_unrolled(task)
    solved = ability(task.solver, HasSearchSpace).restricted(task.problem)
    task, request = constant(task), request_for(engine)
    if observer is None:
        own = single_request(task, engine)
        result = run_stages(task, lambda stage: run_single(stage, own), batched=False)
    else:
        manager = manager_for(checkpoint, call | options)
        bar = ProgressBar(step_budget(task.solver, task.problem), "step") if progress else None
        result = run_observed(task, observer, bar, manager, spread, engine)
    result = without_claims_on_lost_data(result, task.problem)
    if isinstance(rule, Unrolled):
        return result
    return differentiable(solved.with_model_state(result.model_state), result, rule, request)


def minimize(
    fun: Callable[..., Any], x0: PyTree, solver: Solver | None = None, **keywords: Any
) -> Result:
    """Minimise `fun(x, *args)` from `x0`. Takes the keywords of `Objective` and of `solve`."""
    return solve(Objective(fun, **take_fields(Objective, keywords)), x0, solver, **keywords)


def least_squares(
    residuals: Callable[..., Any], x0: PyTree, solver: Solver | None = None, **keywords: Any
) -> Result:
    """Minimise ½‖`residuals(x, *args)`‖². Takes the keywords of `LeastSquares` and of `solve`."""
    problem = LeastSquares(residuals, **take_fields(LeastSquares, keywords))
    return solve(problem, x0, solver, **keywords)


def single_task(
    problem: Problem,
    x0: PyTree,
    solver: Solver | None,
    *,
    key: jax.Array | None = None,
    history: bool | Literal["x"] = False,
    tol: Scalar | None = None,
    max_steps: int | None = None,
    devices: Sequence[Any] | None = None,
    engine: Engine = "auto",
) -> tuple[Task, Devices]:
    """Also gives the devices that the solver spreads its work over."""
    check_key(key)
    check_choice("engine", engine, ENGINES)
    call = {"problem": problem, "x0": marked_if_many(x0), "solver": solver, "tol": tol, "key": key}
    if batch_size(call) is not None:
        raise ValueError(
            "`each`, or the result of a batch, makes a batch: call `solve_batch`, not `solve`."
        )
    task = checked_task(problem, x0, "x0", solver, key, history, tol, max_steps, keep_state=True)
    chosen = chosen_devices(devices, task)
    population = ability(task.solver, HasPopulation)
    spread = population.spread_over(chosen, devices is not None) if chosen else None
    if spread is None and devices is not None:
        raise ValueError(
            "`devices` share out a batch or a population, and this solve has neither. To spread a "
            "`FiniteSum` or an EM problem, shard its data."
        )
    return (task, ()) if spread is None else (dataclasses.replace(task, solver=spread), chosen)
