"""Curve fits, with error bars."""

from collections.abc import Callable
from typing import Any

import jax

from jaxopt_lectures.api.arguments import take_fields
from jaxopt_lectures.api.batches import solve_batch, solve_rows, varying_arguments
from jaxopt_lectures.api.single import solve
from jaxopt_lectures.core.each import Each, batch_size
from jaxopt_lectures.core.solver import Solver
from jaxopt_lectures.drivers.engines import honouring_engine
from jaxopt_lectures.drivers.grids import over_grid
from jaxopt_lectures.fitting.curves.problem import CurveFit
from jaxopt_lectures.fitting.curves.result import FitResult
from jaxopt_lectures.fitting.error_bars import check_has_error_bars, error_bars
from jaxopt_lectures.pytrees.host import with_own_exceptions
from jaxopt_lectures.pytrees.records import PyTree
from jaxopt_lectures.pytrees.trees import constant


@with_own_exceptions
@honouring_engine
def curve_fit(
    model: Callable[..., Any],
    t: PyTree,
    y: PyTree,
    x0: PyTree = None,
    sigma: PyTree = None,
    *,
    solver: Solver | None = None,
    absolute_sigma: bool = False,
    starts: PyTree = None,
    where: Any = None,
    **keywords: Any,
) -> FitResult:
    """Fit `model(x, t, *args)` to `y`, with error bars. With `each` anywhere, fit a batch.

    Args:
        model: A pure function whose output is shaped like `y`.
        t: The independent variable: any pytree.
        y: The observations.
        x0: The first guess.
        sigma: The standard deviation of each observation; it broadcasts to `y`.
        solver: By default `LevenbergMarquardt`, or with `eq` or `ineq`, `SQP`.
        absolute_sigma: Take `sigma` at its word, where otherwise only its ratios matter and the
            error bars follow from the scatter of the residuals.
        starts: As in `solve_batch`, but also for one fit.
        where: As in `solve_batch`.
        **keywords: Those of `CurveFit`, and of `solve` or `solve_batch`.
    """
    problem = CurveFit(model, t, y, sigma, **take_fields(CurveFit, keywords))
    check_has_error_bars(problem)
    schedule = {name: keywords[name] for name in ("lanes", "threads", "engine") if name in keywords}

    def fit(starts: PyTree, **call: Any) -> FitResult:
        if batch_size(call | {"starts": starts}) is not None:
            result = solve_batch(starts=starts, **keywords | call)
        elif starts is not None:
            result = jax.tree.map(lambda rows: rows[0], solve_rows(keywords, starts, **call))
        else:
            result = solve(**keywords | call)
        x = Each(result.x) if result.status.ndim else result.x
        found = constant(error_bars(*constant((call["problem"], x)), absolute_sigma, **schedule))
        return FitResult(
            **vars(result),
            standard_errors=found.standard_errors,
            covariance=found.covariance,
            chi_square=found.chi_square,
            dof=found.dof,
            _num_points=found.num_points,
            _is_fixed=found.is_fixed,
            _is_on_bound=found.is_on_bound,
        )

    return over_grid(
        fit, varying_arguments(problem, x0, solver, keywords) | {"starts": starts}, where
    )
