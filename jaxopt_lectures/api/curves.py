"""Curve fits, with error bars."""

from collections.abc import Callable
from typing import Any

from jaxopt_lectures.api.arguments import marked_if_many, take_fields
from jaxopt_lectures.api.batches import solve_batch
from jaxopt_lectures.api.single import solve
from jaxopt_lectures.core.each import batch_size, each
from jaxopt_lectures.core.result import FitResult
from jaxopt_lectures.core.solver import Solver
from jaxopt_lectures.fitting.curves import curve_problem
from jaxopt_lectures.fitting.error_bars import error_bars
from jaxopt_lectures.problems.least_squares import LeastSquares
from jaxopt_lectures.pytrees.records import PyTree
from jaxopt_lectures.pytrees.trees import constant


def curve_fit(
    model: Callable[..., Any],
    t: PyTree,
    y: PyTree,
    x0: PyTree,
    sigma: PyTree = None,
    *,
    solver: Solver | None = None,
    absolute_sigma: bool = False,
    **keywords: Any,
) -> FitResult:
    """Fit `model(x, t, *args)` to `y`, with error bars. With `each` anywhere, fit a batch.

    Args:
        model: A pure function whose output is shaped like `y`.
        t: The independent variable: any pytree.
        y: The observations.
        x0: The first guess.
        sigma: The standard deviation of each observation; it broadcasts to `y`.
        solver: By default `LevenbergMarquardt`.
        absolute_sigma: Take `sigma` at its word, where otherwise only its ratios matter and the
            error bars follow from the scatter of the residuals.
        **keywords: Those of `LeastSquares`, and of `solve` or `solve_batch`.
    """
    problem = curve_problem(model, t, y, sigma, **take_fields(LeastSquares, keywords))
    inputs = {
        "t": t,
        "y": y,
        "sigma": sigma,
        "x0": marked_if_many(x0),
        "problem": problem,
        "solver": solver,
    }
    batched = batch_size(inputs | {name: keywords.get(name) for name in ("tol", "key")}) is not None
    result = (solve_batch if batched else solve)(problem, x0, solver, **keywords)
    x = each(result.x) if batched else result.x
    schedule = {name: keywords[name] for name in ("lanes", "threads", "engine") if name in keywords}
    errors, matrix = constant(error_bars(*constant((problem, x)), absolute_sigma, **schedule))
    return FitResult(**vars(result), standard_errors=errors, covariance=matrix)
