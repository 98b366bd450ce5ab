"""The one path of a call, on which a single solve is a batch of one.

What few calls need is imported only by those.
"""

import functools
import numbers
from typing import Any

from jaxopt_lectures.api.arguments import Arguments, planned, varying_arguments
from jaxopt_lectures.api.options import Options
from jaxopt_lectures.api.restarts import best_of_starts, drawn_starts
from jaxopt_lectures.core.abilities import HasSearchSpace, ability
from jaxopt_lectures.core.each import batch_size, each, is_each
from jaxopt_lectures.core.problem import Problem
from jaxopt_lectures.core.result import MultistartResult, Result
from jaxopt_lectures.core.solver import Solver
from jaxopt_lectures.drivers.best import best_run
from jaxopt_lectures.drivers.chain import run_stages
from jaxopt_lectures.drivers.derivatives.choice import Derivatives
from jaxopt_lectures.drivers.devices import is_under_trace
from jaxopt_lectures.drivers.engines import entry_point
from jaxopt_lectures.drivers.grids import over_grid
from jaxopt_lectures.drivers.loop import Task
from jaxopt_lectures.pytrees.records import PyTree
from jaxopt_lectures.pytrees.trees import constant


@entry_point
def run_all(problem: Problem, x0: PyTree, solver: Solver | None, **keywords: Any) -> Result:
    """One solve, or a batch of any shape."""
    options = Options(**keywords)
    arguments = varying_arguments(options, problem, x0, solver) | {"starts": options.starts}
    return over_grid(
        functools.partial(_run_rows, options), arguments, options.where, options.is_observed
    )


@entry_point
def run_starts(
    problem: Problem, starts: PyTree, solver: Solver | None, **keywords: Any
) -> MultistartResult:
    """One problem from many starts."""
    options, count = Options(**keywords), None
    if isinstance(starts, numbers.Integral):
        count, starts = int(starts), drawn_starts(problem, solver, starts, options.key)
    starts = starts if is_each(starts) else each(starts)
    arguments = varying_arguments(options, problem, starts, solver, "starts")
    return best_run(*_run(options, arguments, count))


def _run_rows(options: Options, starts: PyTree = None, **arguments: Any) -> Result:
    """One solve, or a batch along one axis."""
    if starts is not None:
        solve = functools.partial(_run_rows, options)
        return best_of_starts(solve, options.is_observed, starts, **arguments)
    runs, derivatives = _run(options, arguments)
    return derivatives.attached(runs)


def _run(
    options: Options, arguments: Arguments, drawn: int | None = None
) -> tuple[Result, Derivatives]:
    size, given = batch_size(arguments), arguments
    stream = None if size else _stream(given["problem"], given["x0"], given["solver"])
    if stream is not None:
        given = given | {"problem": stream.first_problem}
        arguments = given | {"solver": stream.solver}
    task, plan = planned(options, arguments, size)
    manager = _manager(options, given | {"starts": drawn} if drawn else given, size is not None)
    if stream is not None:
        from jaxopt_lectures.training.streaming import run_streamed

        runs = run_streamed(stream, task, options.observer, manager, plan)
    elif options.is_observed:
        from jaxopt_lectures.drivers.observed import run_observed

        runs = run_observed(constant(task), options.observer, manager, plan)
    elif given["solver"] is None and (solver := _working_set(task, options, size)):
        from jaxopt_lectures.training.working_set import run_working_set

        runs = run_working_set(solver, task, plan)
    else:
        runs = run_stages(constant(task), plan.run, size is not None)
    solved = ability(task.solver, HasSearchSpace).restricted(task.problem)
    if runs.model_state is not None:
        solved = solved.with_model_state(plan.own(runs.model_state))
    derivatives = Derivatives(
        task=task,
        problem=solved,
        rule=options.derivative,
        has_callback=options.callback is not None,
        is_default_solver=given["solver"] is None,
        request=plan.request,
    )
    return runs, derivatives


def _working_set(task: Task, options: Options, size: int | None) -> Any:
    """A batch is better off sharing its matrix, and any traced solve may be part of one."""
    is_plain = size is None and options.max_steps is None and not options.history
    if not is_plain or getattr(task.problem, "prior", None) is None or is_under_trace(task):
        return None
    from jaxopt_lectures.training.working_set import working_set_for

    return working_set_for(task)


def _stream(problem: Any, x0: PyTree, solver: Any) -> Any:
    if not getattr(problem, "batched", False):
        return None
    from jaxopt_lectures.training.streaming import stream_of

    return stream_of(problem, x0, solver)


def _manager(options: Options, arguments: Arguments, is_batch: bool) -> Any:
    """Saved files know their call by these names and values, so neither may change. Starts that
    were drawn may round differently elsewhere, so their count stands for them."""
    if options.checkpoint is None:
        return None
    from jaxopt_lectures.drivers.checkpoints.manager import CheckpointManager

    call = arguments | {"history": options.history, "max_steps": options.max_steps}
    if is_batch:
        call["keep_state"] = options.keep_state or False
    return CheckpointManager(options.checkpoint, call)
