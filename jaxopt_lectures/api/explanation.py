"""Says what a call would run on."""

import dataclasses
from typing import Any

from jaxopt_lectures.api.arguments import checked_derivative
from jaxopt_lectures.api.batches import is_batch, planned_batch
from jaxopt_lectures.api.single import single_task
from jaxopt_lectures.core.batch import Batch
from jaxopt_lectures.core.problem import Problem
from jaxopt_lectures.core.settings import with_standard_settings
from jaxopt_lectures.core.solver import Solver
from jaxopt_lectures.drivers.chain import Chain
from jaxopt_lectures.drivers.engines import Explanation
from jaxopt_lectures.drivers.observer import Observer
from jaxopt_lectures.drivers.schedule import explain_task
from jaxopt_lectures.pytrees.records import PyTree
from jaxopt_lectures.pytrees.trees import constant

_OF_OBSERVERS = ("callback", "callback_every", "progress", "checkpoint")


@with_standard_settings
def explain(
    problem: Problem, x0: PyTree = None, solver: Solver | None = None, **keywords: Any
) -> Explanation:
    """What `solve` would run on, or with `each` anywhere `solve_batch`, without running it.

    It takes their arguments. For `multistart` or `jax.vmap`, wrap what is mapped in `each`. For a
    `Chain` it describes the first stage that has no kernel, or else the last.

    Returns:
        An object with `engine`, `lanes`, `threads` and `reason`, which prints as a sentence.
    """
    Observer.of(*(keywords.pop(name, None) for name in _OF_OBSERVERS))
    checked_derivative(keywords.pop("derivative", None))
    keywords = {name: own for name, own in keywords.items() if name not in ("starts", "where")}
    plan = None
    if not is_batch(problem, x0, solver, keywords):
        task, engine = (
            single_task(problem, x0, solver, **keywords)[0],
            keywords.get("engine", "auto"),
        )
    else:
        task, plan, _ = planned_batch(problem, x0, "x0", solver, **keywords)
        engine = plan.engine
    for stage in task.solver.stages if isinstance(task.solver, Chain) else [task.solver]:
        batch = Batch.of(dataclasses.replace(constant(task), solver=stage))
        found = explain_task(batch, plan, engine)
        if found.engine == "xla":
            break
    return found
