"""Checks a problem and a point, for the functions that look at its derivatives there."""

from jaxopt_lectures.core.each import batch_size
from jaxopt_lectures.core.flat import as_start, start_shapes
from jaxopt_lectures.problems.function_problem import FunctionProblem, check_function_problem
from jaxopt_lectures.pytrees.records import PyTree
from jaxopt_lectures.tracing.staging import full_precision


def staged_at(problem: FunctionProblem, x: PyTree) -> tuple[FunctionProblem, PyTree]:
    check_function_problem(problem, takes_models=True)
    if batch_size({"problem": problem, "x": x}) is not None:
        raise ValueError("`each` has no meaning here. For many points, use `jax.vmap`.")
    problem.check_start(x, "x")
    with full_precision():
        return problem.started_at(x).staged(start_shapes(x, "x")), as_start(x)
