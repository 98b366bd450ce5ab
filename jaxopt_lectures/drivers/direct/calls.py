"""Runs a jitted function of a solve's inputs as a kernel. A single solve is linked to the user's
functions if it can be, and otherwise compiled together with them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jaxopt_lectures.compiler.footprint import footprint
from jaxopt_lectures.compiler.request import Request
from jaxopt_lectures.core.abilities import HasPopulation
from jaxopt_lectures.core.batch import Batch
from jaxopt_lectures.core.problem import Problem
from jaxopt_lectures.core.solver import Method, Solver
from jaxopt_lectures.drivers.direct.callees import compiled_callee
from jaxopt_lectures.drivers.direct.compiled import Compiled, Signature, compiled
from jaxopt_lectures.drivers.loop import Task
from jaxopt_lectures.drivers.segments import Segment
from jaxopt_lectures.pytrees.records import PyTree, Static
from jaxopt_lectures.tracing.caches import MOST_PROGRAMS, bounded, once_a_call
from jaxopt_lectures.tracing.links import ORDERS

_FORCED = Request(is_forced=True, is_compact=True)


@dataclasses.dataclass(frozen=True)
class Ready:
    """A kernel with its `operands`, and with the `links` that `DirectCall` takes."""

    compiled: Compiled
    operands: list[Any]
    threads: int | None = None
    links: dict[int, Any] = dataclasses.field(default_factory=dict)
    device: Any = None

    def run(self, rows: int | None, is_brief: bool) -> PyTree:
        found = self.compiled
        arrays = found.call(found.operands(self.operands), rows, self.threads, self.links, is_brief)
        return found.outputs(arrays, self.device)


def fused(function: Any, batch: Batch, request: Request) -> Ready | None:
    request = request if batch.rows else dataclasses.replace(request, is_awaited=True)
    found = compiled(Signature.of(function, batch, request))
    return found and Ready(found, batch.leaves, request.threads)


def linked_up(function: Any, inputs: PyTree) -> Ready | None:
    """For a single solve. `inputs` are a task, a segment or a problem, or begin with one."""
    links: list[Any] = []

    def with_stand_ins(problem: Any, solver: Solver | None) -> Any:
        is_suited = isinstance(problem, Problem) and not isinstance(solver, HasPopulation)
        if not (found := is_suited and once_a_call((Static(problem), "linked"), problem.linked)):
            return problem
        links.extend(found[1])
        return found[0]

    inputs = _with_problem(inputs, with_stand_ins)
    if not links or any(footprint(link.callee.program).calls_host for link in links):
        return None
    batch = Batch.of(with_numbers_as_data(inputs, opens_tol=True))
    signature = Signature.of(function, batch, _FORCED)
    callees = tuple(link.callee for link in links)
    if not (found := _linked(signature, callees)):
        return None
    own = {place: callee.bound(links[place // ORDERS].operands) for place, callee in found[1]}
    return Ready(found[0], batch.leaves, links=own)


@bounded
@functools.lru_cache(maxsize=MOST_PROGRAMS)
def _linked(signature: Signature, callees: tuple[Any, ...]) -> tuple[Compiled, list[Any]] | None:
    def callee(place: int) -> Any:
        slot, order = divmod(place, ORDERS)
        return compiled_callee(callees[slot], order + 1, signature.settings)

    try:  # The function comes first, since it is the quicker to refuse.
        solver = callee(0) and compiled(signature)
        links = [(place, callee(place)) for place in solver.call.kernel.links] if solver else []
    except (TypeError, ValueError, NotImplementedError):
        return None  # If the fault is the caller's, it is raised again without stand-ins.
    is_whole = solver and not solver.with_prelude and all(own for _, own in links)
    return (solver, links) if is_whole else None


def _with_task(inputs: Any, change: Callable[[Any], Any]) -> Any:
    if type(inputs) is tuple:
        return _with_task(inputs[0], change), *inputs[1:]
    if isinstance(inputs, Segment):
        return dataclasses.replace(inputs, task=change(inputs.task))
    return change(inputs)


def _with_problem(inputs: Any, change: Callable[[Any, Solver | None], Any]) -> Any:
    def of(own: Any) -> Any:
        if isinstance(own, Task):
            return dataclasses.replace(own, problem=change(own.problem, own.solver))
        return change(own, None)

    return _with_task(inputs, of)


def with_numbers_as_data(inputs: Any, opens_tol: bool = False) -> Any:
    """See `Method`. A history has a row for each step, and so needs to know how many."""

    def of(task: Any) -> Any:
        if not (isinstance(task, Task) and isinstance(task.solver, Method)) or task.history.value:
            return task
        return dataclasses.replace(task, solver=task.solver.with_numbers_as_data(opens_tol))

    return _with_task(inputs, of)
