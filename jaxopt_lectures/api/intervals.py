"""Uncertainty beyond the error bars: profile intervals and the bootstrap."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxopt_lectures.api.arguments import check_key, marked_if_many
from jaxopt_lectures.api.batches import solve_batch
from jaxopt_lectures.api.defaults import default_solver
from jaxopt_lectures.core.batch import Batch
from jaxopt_lectures.core.data import as_setting
from jaxopt_lectures.core.each import (
    Each,
    at_rows,
    batch_size,
    each,
    is_each,
    one_solve,
    unmarked,
    varying,
)
from jaxopt_lectures.core.flat import FlatView, as_start, start_shapes
from jaxopt_lectures.core.options import check_choice, check_count, check_number
from jaxopt_lectures.core.result import Result
from jaxopt_lectures.core.solver import Solver
from jaxopt_lectures.drivers.devices import on_any_mesh
from jaxopt_lectures.drivers.engines import ENGINES, Engine, honouring_engine
from jaxopt_lectures.drivers.grids import batch_shape, over_grid, with_shape
from jaxopt_lectures.drivers.lanes import map_each
from jaxopt_lectures.drivers.schedule import BatchPlan, map_batch
from jaxopt_lectures.fitting.error_bars import ErrorBars, error_bars
from jaxopt_lectures.inference.profile import profile_limits
from jaxopt_lectures.problems.function_problem import FunctionProblem, check_function_problem
from jaxopt_lectures.problems.least_squares import SumOfSquares
from jaxopt_lectures.pytrees.host import with_own_exceptions
from jaxopt_lectures.pytrees.records import PyTree
from jaxopt_lectures.pytrees.trees import constant, is_traced
from jaxopt_lectures.tracing.staging import full_precision

_MOST_FREEDOM = 4096  # Beyond so many degrees, Student's t is taken to be normal.


@with_own_exceptions
@honouring_engine
@on_any_mesh
def profile_intervals(
    problem: FunctionProblem,
    x: PyTree,
    level: float = 0.6827,
    *,
    absolute_sigma: bool = False,
    solver: Solver | None = None,
    engine: Engine = "auto",
) -> tuple[PyTree, PyTree]:
    """The lower and upper limit of each parameter, from the profile likelihood.

    A limit is infinite if the profile never rises far enough, and at a bound if that comes first.

    Args:
        problem: A fit, or a negative log-likelihood. It may hold `each`.
        x: Its minimiser, or the result that holds it.
        level: The probability that an interval covers the true value.
        absolute_sigma: As in `curve_fit`. Without it, a fit's limits come from the F-test.
        solver: For the other parameters, while one is held.
        engine: As in `solve`.
    """
    check_function_problem(problem, takes_constraints=isinstance(problem, SumOfSquares))
    check_number("level", level, 0, 1)
    check_choice("engine", engine, ENGINES)

    def limits(problem: Any, x: PyTree) -> tuple[PyTree, PyTree]:
        size, shapes = batch_size({"problem": problem, "x": x}), start_shapes(one_solve(x), "x")
        with full_precision():
            problem = problem.started_at(x).staged(shapes)
        errors = error_bars(problem, x, absolute_sigma, engine=engine)
        is_known = not isinstance(problem, SumOfSquares) or problem._is_noise_known(absolute_sigma)
        quantiles = _quantiles(float(level), 0 if is_known else _MOST_FREEDOM)
        scales = _scales(errors, quantiles, problem._count)
        method = solver or default_solver(one_solve(problem), shapes)
        # A batch has a lane for each fit, and a single fit one for each limit.
        sides = np.arange(2 * FlatView(shapes).size, dtype=np.int32)
        own = (*map(Each, scales), sides) if size else (*scales, Each(sides[:, None]))
        batch = Batch.of((problem, method, x, *own))
        found = map_batch(profile_limits, batch, BatchPlan(size or len(sides), engine=engine))
        return _lower_and_upper(found, unmarked(x), size is not None)

    return constant(over_grid(limits, *_solved(constant(problem), constant(x))))


@functools.lru_cache(maxsize=16)
def _quantiles(level: float, most: int) -> np.ndarray:
    """Of Student's t for 0, 1, 2, … degrees of freedom, and last of the normal distribution."""
    student = special.stdtrit(np.arange(most), (1 + level) / 2)
    return np.append(np.nan_to_num(student, nan=np.inf), special.ndtri((1 + level) / 2))


@jax.jit
def _scales(errors: ErrorBars, quantiles: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The `spread` and the `rise` of `profile_limits`."""
    dof = jnp.zeros(errors.noise.shape, int) if errors.dof is None else errors.dof
    quantile = quantiles[jnp.clip(dof, 0, len(quantiles) - 1)].astype(errors.noise.dtype)
    spread = jnp.where(
        errors.covariance == 0, 0, errors.covariance * quantile[..., None, None] ** 2
    )
    rise = jnp.where(quantile == jnp.inf, jnp.inf, (quantile * errors.noise) ** 2 / (2 * count))
    return spread, rise.astype(spread.dtype)


@functools.partial(jax.jit, static_argnums=2)
def _lower_and_upper(limits: jax.Array, x: PyTree, is_batch: bool) -> tuple[PyTree, PyTree]:
    def of_one(limits: jax.Array, x: PyTree) -> tuple[PyTree, PyTree]:
        view, pairs = FlatView(as_start(x)), limits.reshape(-1, 2)
        return view.unravel(pairs[:, 0]), view.unravel(pairs[:, 1])

    return (jax.vmap(of_one) if is_batch else of_one)(limits, x)


@with_own_exceptions
def bootstrap(
    problem: FunctionProblem, x: PyTree, key: jax.Array, count: int, **keywords: Any
) -> Result:
    """Solve `count` resampled copies of `problem`, as one batch.

    A fit resamples its weighted residuals, or with Poisson noise draws new counts from the fitted
    curve. A `FiniteSum` resamples its examples. If `problem` is a batch, the copies lie along the
    axis after its own.

    Args:
        problem: A `CurveFit`, a `LeastSquares` or a `FiniteSum`.
        x: Its minimiser, or the result that holds it.
        key: A random key.
        count: How many copies.
        **keywords: Those of `solve_batch`, such as `solver`.
    """
    check_function_problem(problem, takes_constraints=True, takes_penalty=True)
    check_key(key)
    check_count("count", count, 1)

    def refit(problem: Any, x: PyTree) -> Result:
        size = batch_size({"problem": problem, "x": x})
        with full_precision():
            problem = problem.started_at(x).staged(start_shapes(one_solve(x), "x"))
        problem, x = at_rows((problem, x), np.repeat(np.arange(size or 1), count))
        keys = Each(jax.random.split(key, (size or 1) * count))
        fields = map_each(Batch.of((problem, x, keys)), None, _resampled)
        copies = replace(problem, **{name: Each(rows) for name, rows in fields.items()})
        runs = solve_batch(copies, x, **keywords)
        return runs if size is None else with_shape(runs, (size, count))

    return over_grid(refit, *_solved(problem, x))


def _resampled(inputs: tuple[FunctionProblem, PyTree, jax.Array]) -> dict[str, Any]:
    problem, x, key = inputs
    return problem._resampled(as_start(x), key)


def _solved(problem: Any, x: PyTree) -> tuple[dict[str, PyTree], Any]:
    """The arguments, with an x for each solve of a batch; and which of those were not skipped."""
    x = marked_if_many(x)
    if isinstance(result := unmarked(x), Result):
        x = x.holding(result.x) if is_each(x) else result.x
    if (shape := batch_shape({"problem": problem})) and not any(varying(x)):
        x = each(x, len(shape))
    call = {"problem": problem, "x": as_setting("x", x)}
    if not is_each(x) or is_traced(x):
        return call, None
    is_nan = [np.isnan(leaf).reshape(len(leaf), -1).any(axis=1) for leaf in jax.tree.leaves(x)]
    return call, ~np.any(is_nan, axis=0).reshape(batch_shape(call)) if np.any(is_nan) else None
