"""The covariance of fitted parameters."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.each import one_solve
from jaxopt_lectures.core.flat import FlatView, as_start, start_shapes
from jaxopt_lectures.core.options import check_dense_size
from jaxopt_lectures.drivers.derivatives.tangents import as_function_of, without_derivative
from jaxopt_lectures.drivers.engines import entry_point
from jaxopt_lectures.fitting.linearisation import FlatResiduals
from jaxopt_lectures.inference.points import at_points, nears_edge, staged_at
from jaxopt_lectures.linalg.eigen import eigh
from jaxopt_lectures.linalg.equilibration import equilibrate
from jaxopt_lectures.linalg.inverses import inverse_of_curvature, inverse_of_gram
from jaxopt_lectures.linalg.operators import LARGEST_DENSE
from jaxopt_lectures.linalg.products import diagonal, matmul, matvec, norm, or_one, outer, sandwich
from jaxopt_lectures.linalg.sparse.matrix import column_norms, rescaled
from jaxopt_lectures.linalg.symmetric import decouple, either
from jaxopt_lectures.linalg.tolerances import eps_of
from jaxopt_lectures.problems.constraints import Constraints
from jaxopt_lectures.problems.flat_problem import FlatProblem
from jaxopt_lectures.problems.function_problem import FunctionProblem, check_function_problem
from jaxopt_lectures.problems.least_squares import SumOfSquares
from jaxopt_lectures.problems.reparametrisation import Reparametrisation
from jaxopt_lectures.pytrees.records import PyTree, record
from jaxopt_lectures.pytrees.trees import constant, is_traced

_LEAST_FREEDOM = 1e-3  # With fewer degrees of freedom, nothing is left to estimate the noise from.
_TOUCHING = 1e-2  # An inequality is active within this part of its own standard error.


def covariance(problem: FunctionProblem, x: PyTree) -> jax.Array:
    """The covariance of the minimiser `x`, over its leaves flattened in order.

    For least squares it is (JᵀJ)⁻¹ times RSS / (m − n), or if the problem has `absolute_sigma`,
    (JᵀJ)⁻¹ alone. A prior adds its curvature to JᵀJ, and n then counts only what the data
    determine. Equalities confine it to their tangent plane. For other problems it is the inverse
    Hessian (of the sum, for a `FiniteSum`). It is zero for a fixed parameter, infinite for one
    that nothing determines, and NaN for one that rests on a bound or an inequality.

    `x` may be a result. It and `problem` may hold `each`, which adds the batch's axes.
    """
    return at_points(error_bars, problem, x).covariance


def standard_errors(problem: FunctionProblem, x: PyTree) -> PyTree:
    """The square roots of the diagonal of `covariance`, shaped like `x`.

    For a large `LeastSquares` with a `sparsity`, they come from its sparse factor alone.
    """
    return at_points(functools.partial(error_bars, may_be_sparse=True), problem, x).standard_errors


@record
class ErrorBars:
    """See `FitResult`.

    Attributes:
        unbounded: The covariance if there were no bounds.
        noise: The factor by which the scatter has widened them.
    """

    standard_errors: PyTree
    covariance: jax.Array
    unbounded: jax.Array
    noise: jax.Array
    is_fixed: jax.Array
    is_on_bound: jax.Array
    chi_square: jax.Array | None = None
    num_points: jax.Array | None = None
    dof: jax.Array | None = None


def check_has_error_bars(problem: Any) -> None:
    is_fit = isinstance(problem, SumOfSquares)
    check_function_problem(problem, takes_models=True, takes_constraints=is_fit)


@entry_point
def error_bars(
    problem: FunctionProblem, x: PyTree, may_be_sparse: bool = False, **schedule: Any
) -> ErrorBars:
    """For one solve, or a batch along one axis. The keywords are those of a `Plan`."""
    check_has_error_bars(problem)
    staged, plan = staged_at(problem, x, **schedule)
    is_sparse = may_be_sparse and _suits_sparse_algebra(*one_solve((staged, x)))
    if is_sparse:
        return plan.map(_of_sparse, without_derivative("Sparse error bars", (staged, x)))
    found = plan.map(_of_one, constant((staged, x)))
    if not is_traced((staged, x)):
        return found
    is_valid = ~jnp.isnan(found.unbounded).any((-2, -1))
    return as_function_of(_of_one, (staged, x), found, is_valid)


@jax.jit
def _of_one(inputs: tuple[FunctionProblem, PyTree]) -> ErrorBars:
    flat = FlatProblem(inputs[0], x := as_start(inputs[1]))
    problem, point = flat.problem, flat.limits.clip(flat.vector(x))
    check_dense_size("covariance", point, name="x")
    fixed, noise, statistics = flat.frozen(point), jnp.ones((), point.dtype), {}
    if isinstance(problem, SumOfSquares):
        at = flat.parameters(point)
        count = jnp.sum(~problem.is_left_out(at), dtype=jnp.int32)
        gaussian = FlatProblem(problem.with_gaussian_noise(at), x)
        matrix, unknown, noise, free = _from_jacobian(
            gaussian, point, fixed, problem.is_noise_known, count
        )
        statistics = {
            "chi_square": problem.chi_square_at(at),
            "num_points": count,
            "dof": count - free,
        }
    else:
        matrix, unknown = inverse_of_curvature(
            decouple(problem.num_terms * flat.hessian(point), fixed)
        )
    failed = ~jnp.isfinite(problem.value(flat.parameters(point))) | jnp.isnan(matrix).any()
    is_on_bound = _is_on_bound(*constant((problem, x, point, matrix, noise))) & ~fixed
    if flat.reparametrisation.has_transform:
        jacobian = flat.parameter_jacobian(point) * ~fixed
        matrix = matmul(jacobian, matmul(matrix, jacobian.T))
        fixed, unknown = jnp.all(jacobian == 0, axis=1), jnp.any((jacobian != 0) & unknown, axis=1)
    matrix = jnp.where(either(fixed), 0, jnp.where(either(unknown), jnp.inf, matrix))
    if problem.eq is None:  # Any other variance of zero has underflowed.
        failed |= jnp.any((diagonal(matrix) == 0) & ~fixed & ~is_on_bound) & (noise > 0)
    matrix = jnp.where(failed, jnp.nan, matrix)
    # The guard keeps the square root's derivative finite, so that it cannot spoil the others.
    is_plain = (variances := diagonal(matrix)) > 0
    errors = jnp.where(
        is_plain, jnp.sqrt(jnp.where(is_plain, variances, 1)), jnp.sqrt(constant(variances))
    )
    return ErrorBars(
        standard_errors=flat.view.unravel(jnp.where(is_on_bound, jnp.nan, errors)),
        covariance=jnp.where(either(is_on_bound) & ~either(fixed), jnp.nan, matrix),
        unbounded=matrix,
        noise=noise,
        is_fixed=fixed,
        is_on_bound=is_on_bound,
        **statistics,
    )


def _is_on_bound(
    problem: FunctionProblem, x: PyTree, z: jax.Array, covariance: jax.Array, noise: jax.Array
) -> jax.Array:
    """Which entries rest on a bound, at the edge of a transform or on an inequality. Their
    estimates do not scatter as the `covariance` of the free variables says."""
    flat = FlatProblem(problem, x)
    found = (z <= flat.limits.lower) | (z >= flat.limits.upper)
    if flat.reparametrisation.has_transform and not problem.is_constrained:
        gradient = problem.num_terms * flat.gradient(z) / or_one(noise) ** 2
        found |= nears_edge(flat, z, -matvec(covariance, gradient))
    if problem.ineq is not None:
        constraints = Constraints(problem, x)
        slopes, c = flat.jacobian(lambda z: (constraints(flat.parameters(z)),) * 2, z, True)
        errors = jnp.sqrt(jnp.sum(slopes * matmul(slopes, covariance), axis=1))
        is_active = (c >= -_TOUCHING * errors) & ~constraints.is_equality
        found |= jnp.any((slopes != 0) & is_active[:, None], axis=0)
    return found


def _suits_sparse_algebra(problem: Any, x: PyTree) -> bool:
    x = start_shapes(x)
    is_sparse = isinstance(problem, SumOfSquares) and problem.sparsity is not None
    if not is_sparse or FlatView(x).size <= LARGEST_DENSE:
        return False
    own = Reparametrisation(problem, x)
    return not problem.is_constrained and own.is_gaussian and not own.has_transform


@jax.jit
def _of_sparse(inputs: tuple[SumOfSquares, PyTree]) -> ErrorBars:
    """As `_of_one`, but with no covariance, and no derivatives."""
    from jaxopt_lectures.linalg.sparse.normal import NormalEquations

    problem, x = inputs[0], as_start(inputs[1])
    flat = FlatProblem(problem, x)
    point, flat_residuals = flat.limits.clip(flat.vector(x)), FlatResiduals(flat)
    jacobian = flat_residuals.linearise(point, is_sparse=True)[2].columns.T
    fixed = flat.frozen(point)
    normal = NormalEquations(rescaled(jacobian, None, ~fixed))
    variances = jnp.where(fixed, 0, normal.inverse_diagonal())
    count, noise = len(jacobian) - flat_residuals.prior_rows, jnp.ones((), point.dtype)
    if not problem.is_noise_known:
        of_prior = column_norms(rescaled(jacobian, jnp.arange(len(jacobian)) >= count, None)) ** 2
        priors_part = jnp.sum(jnp.where(of_prior > 0, of_prior * variances, 0))
        freedom = count - jnp.sum(~fixed) + priors_part
        noise = _noise_of(flat_residuals, point, jnp.int32(count), freedom)
        variances = jnp.where(~fixed & (freedom < _LEAST_FREEDOM), jnp.inf, variances)
    errors = jnp.where(jnp.isinf(variances), jnp.inf, noise * jnp.sqrt(variances))
    is_on_bound = ((point <= flat.limits.lower) | (point >= flat.limits.upper)) & ~fixed
    return ErrorBars(
        standard_errors=flat.view.unravel(jnp.where(is_on_bound, jnp.nan, errors)),
        covariance=jnp.zeros(0),
        unbounded=jnp.zeros(0),
        noise=noise,
        is_fixed=fixed,
        is_on_bound=is_on_bound,
    )


def _from_jacobian(
    flat: FlatProblem, x: jax.Array, fixed: jax.Array, is_noise_known: bool, count: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """The covariance, what it leaves undetermined, the noise, and the count of free parameters."""
    flat_residuals = FlatResiduals(flat)
    columns = jnp.where(fixed[:, None], 0, flat_residuals.linearise(x)[2].columns)
    own = columns.shape[1] - flat_residuals.prior_rows
    if not flat.reparametrisation.is_gaussian:
        columns = jnp.concatenate([columns[:, :own], _prior_columns(flat, x, fixed)], axis=1)
    normals, free = _normals(flat, x, fixed), jnp.sum(~fixed, dtype=jnp.int32)
    if is_noise_known:
        inverse, unknown, rank = _inverse_along(columns, normals)
        return inverse, unknown, jnp.ones((), x.dtype), free - rank
    # The parameters that the data determine: those that are free, less the prior's part in them.
    determined = free.astype(x.dtype)
    if columns.shape[1] > own or normals is not None:
        (inverse, _, rank), prior = _inverse_along(columns, normals), columns[:, own:]
        determined -= rank + jnp.sum(prior * matmul(inverse, prior))
    noise = _noise_of(flat_residuals, x, count, freedom := count - determined)
    inverse, unknown, rank = _inverse_along(columns / jnp.where(noise == 0, 1, noise), normals)
    unknown |= freedom < _LEAST_FREEDOM
    return jnp.where(noise == 0, 0, inverse), unknown, noise, free - rank


def _noise_of(flat_residuals: FlatResiduals, x: jax.Array, count: Any, freedom: Any) -> jax.Array:
    """Huber's (1981) estimate from `count` points. Without a robust loss it is √(RSS / freedom)."""
    residuals = flat_residuals(x)
    own = residuals.size - flat_residuals.prior_rows
    slope, weight = (rows[:own] for rows in flat_residuals.influence(residuals))
    mean_weight = (jnp.sum(weight) - (own - count)) / jnp.maximum(count, 1)
    is_exact = jnp.all(slope == 0)
    size = norm(jnp.where(is_exact, 1, slope)) / jnp.sqrt(mean_weight)
    return jnp.where(is_exact, 0, size / jnp.sqrt(jnp.maximum(freedom, 1))).astype(x.dtype)


def _normals(flat: FlatProblem, x: jax.Array, fixed: jax.Array) -> jax.Array | None:
    """The gradients of the equalities, a column each."""
    if flat.problem.eq is None:
        return None
    constraints = Constraints(flat.problem, flat.parameters(x))

    def equalities(z: jax.Array) -> tuple[jax.Array, None]:
        return constraints(flat.parameters(z))[: constraints.num_equalities], None

    return jnp.where(fixed[:, None], 0, flat.jacobian(equalities, x, forward_first=True)[0].T)


def _inverse_along(columns: jax.Array, normals: jax.Array | None) -> tuple[Any, Any, Any]:
    """(JᵀJ)⁻¹ within the plane Ax = 0 of these `normals`, what it leaves undetermined, and the rank
    of A. With M = (JᵀJ + AᵀA)⁻¹ it is M − MAᵀ(AMAᵀ)⁺AM (Silvey, 1959), here as a product."""
    if normals is None:
        return *inverse_of_gram(columns), jnp.int32(0)
    lengths = or_one(norm(columns))
    normals /= or_one(norm(normals / lengths[:, None], axis=0))
    inverse, unknown = inverse_of_gram(jnp.concatenate([columns, normals], axis=1))
    middle = inverse_of_curvature(sandwich(normals.T, inverse))[0]
    across = matmul(inverse, sandwich(normals, middle))
    within = sandwich(jnp.eye(len(columns), dtype=across.dtype) - across, inverse)
    rank = jnp.round(jnp.sum(diagonal(across))).astype(jnp.int32)
    # What the equalities alone determine has only rounding left.
    is_pinned = diagonal(within) <= eps_of(within) * diagonal(inverse)
    return jnp.where(either(is_pinned), 0, within), unknown, rank


def _prior_columns(flat: FlatProblem, x: jax.Array, fixed: jax.Array) -> jax.Array:
    """B, where BBᵀ is the positive part of the priors' curvature in the natural parameters."""
    view = flat.view
    energy = jax.hessian(lambda v: flat.reparametrisation.energy(view.unravel(v)).astype(x.dtype))
    jacobian = flat.parameter_jacobian(x) * ~fixed
    curvature = sandwich(jacobian.T, energy(view.ravel(flat.parameters(x))))
    units = equilibrate(curvature)
    values, vectors = eigh(curvature * outer(units, units))
    root = jnp.where(values > 0, jnp.sqrt(jnp.where(values > 0, values, 1)), 0)
    return vectors.T * root / units[:, None]
