"""Linear systems Av = b whose matrix is known only by its products.

Past `LARGEST_DENSE` unknowns A is not formed, and the answer is NaN if no iteration finds one.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.linalg import tolerances
from jaxopt_lectures.linalg.cholesky import solve_positive_definite
from jaxopt_lectures.linalg.equilibration import equilibrate_saddle, ruiz
from jaxopt_lectures.linalg.krylov.gmres import gmres
from jaxopt_lectures.linalg.krylov.minres import minres
from jaxopt_lectures.linalg.lu import solve_square
from jaxopt_lectures.linalg.products import (
    matrix_of,
    matvec,
    max_norm,
    or_one,
    outer,
    quick_max_norm,
    uneven_signs,
    vecmat,
)
from jaxopt_lectures.linalg.saddle import solve_saddle
from jaxopt_lectures.linalg.svd import orthogonalise
from jaxopt_lectures.linalg.symmetric import pseudo_inverse
from jaxopt_lectures.linalg.tolerances import Tolerance, eps_of
from jaxopt_lectures.pytrees.trees import when

Operator = Callable[[jax.Array], jax.Array]
LinearSolve = Callable[[Operator, jax.Array], jax.Array]  # From A and b to v.
_Krylov = Callable[[Operator, jax.Array, float], jax.Array]  # Likewise, to a tolerance.

LARGEST_DENSE = 512
_MOST_ENTRIES = 2**24
_FEW, _LARGEST_PLAIN = 16, 128  # Unknowns, between which plain iteration is tried;
_QUICK = 0.7  # and the least rate at which it must converge.
_ATTEMPTS = 3  # Of `_in_own_units`.
_MOST_PRECONDITIONED = 200  # Products.
_ROUNDS, _PROBES = 5, 6  # Of `_estimated_units`.


def solve_symmetric(operator: Operator, rhs: jax.Array, basis: jax.Array | None) -> jax.Array:
    """For a positive semi-definite A. A `basis` W for which WᵀAW is better conditioned makes the
    answer more accurate."""
    if basis is not None:
        weights = solve_symmetric(
            lambda v: vecmat(operator(matvec(basis, v)), basis), vecmat(rhs, basis), None
        )
        return matvec(basis, weights)
    if rhs.size > LARGEST_DENSE:
        return _balanced_iteration(_conjugate_gradients, operator, rhs)
    matrix = matrix_of(operator, rhs)
    solution, definite = solve_positive_definite(matrix, rhs)
    return when(~definite, lambda: matvec(pseudo_inverse(matrix)[0], rhs), solution)


def solve_first_by_products(
    operator: Operator, rhs: jax.Array, direct: Callable[[], LinearSolve]
) -> jax.Array:
    """By conjugate gradients, if they get down to rounding, as they do only for an A that is well
    conditioned. Otherwise by the `direct` solve."""

    def method(operator: Operator, rhs: jax.Array, _: float) -> jax.Array:
        return _conjugate_gradients(operator, rhs, eps_of(rhs), rhs.size)

    found = _balanced_iteration(method, operator, rhs, tolerances.KRYLOV_SUCCESS)
    return when(jnp.isnan(found).any(), lambda: direct()(operator, rhs), found)


def solve_indefinite(operator: Operator, rhs: jax.Array, is_equality: jax.Array) -> jax.Array:
    """For A = [H Bᵀ; B 0], with an `is_equality` flag for each row of B. See `solve_saddle`."""
    order = rhs.size - is_equality.size
    if order > LARGEST_DENSE or order * rhs.size > _MOST_ENTRIES:
        return _balanced_iteration(minres, operator, rhs)
    rows = matrix_of(operator, rhs, order)
    units = equilibrate_saddle(rows)
    return units * solve_saddle(rows * outer(units[:order], units), units * rhs, is_equality)


def solve_general(operator: Operator, rhs: jax.Array) -> jax.Array:
    """For any well-scaled A. A singular one gives the shortest solution."""
    if rhs.size > LARGEST_DENSE:
        return by_gmres(operator, rhs)
    table = jnp.column_stack([matrix_of(operator, rhs).T, rhs])
    values, directions, parts = orthogonalise(table, rhs.size)
    kept = values > tolerances.LEAST_SINGULAR_VALUE(eps_of(rhs)) * jnp.max(values)
    return vecmat(kept * parts[:, 0] / jnp.where(kept, values, 1), directions)


def solve_regular(operator: Operator, rhs: jax.Array) -> jax.Array:
    """For an A that is not singular, in any units."""
    if rhs.size > LARGEST_DENSE:
        return by_gmres(operator, rhs)
    return solve_square(matrix_of(operator, rhs).T, rhs)


def by_gmres(operator: Operator, rhs: jax.Array) -> jax.Array:
    return _checked_iteration(gmres, operator, rhs)


def solve_near_identity(operator: Operator, rhs: jax.Array) -> jax.Array:
    """For A = I − J, where J is mostly small. Plain iteration (Christianson, 1994) goes first if a
    step of GMRES would cost several products, and for as long as it converges quickly."""
    if not _FEW < rhs.size <= _LARGEST_PLAIN:
        return _in_own_units(operator, rhs)
    goal = tolerances.KRYLOV_GOAL(eps_of(rhs)) * max_norm(rhs)

    def iterate(carry: Any) -> Any:
        found, residual, _, limit = carry
        left = residual - operator(residual)
        return found + residual, left, quick_max_norm(left), _QUICK * limit

    found, left, error, _ = lax.while_loop(
        lambda carry: (carry[2] > goal) & (carry[2] <= carry[3]),
        iterate,
        (jnp.zeros_like(rhs), rhs, max_norm(rhs), 4 * max_norm(rhs)),
    )
    is_solved = (error <= goal) & (goal < jnp.inf) & _holds_by_entry(left, abs(rhs) + abs(found))
    return when(~is_solved, lambda: _in_own_units(operator, rhs), found)


def _holds_by_entry(residual: jax.Array, sizes: jax.Array) -> jax.Array:
    return jnp.all(abs(residual) <= tolerances.KRYLOV_ENTRY(eps_of(sizes)) * sizes)


def _in_own_units(operator: Operator, rhs: jax.Array) -> jax.Array:
    """GMRES is accurate only beside the largest entry. For A = I − J, each equation has the unit of
    its unknown, so an answer that fails in small entries shows the units for another attempt."""
    eps, size = eps_of(rhs), or_one(max_norm(rhs))
    rhs = rhs / size  # Keeps products in range.

    def attempt(carry: Any) -> Any:
        left, units, best = carry
        units *= or_one(max_norm(rhs / units))
        found = units * gmres(
            lambda v: operator(units * v) / units, rhs / units, tolerances.KRYLOV_GOAL(eps)
        )
        # Terms may cancel in Jv, but hardly do so under other signs as well.
        both = jnp.stack([found, found * uneven_signs(found)])
        image, _ = images = lax.map(operator, both)
        sizes = abs(rhs) + jnp.sum(abs(both - images), axis=0)
        error = max_norm((image - rhs) / units)
        # The second test alone would pass the huge answer that a singular A gives.
        is_fair = error < tolerances.KRYLOV_FAILURE(eps)
        is_exact = is_fair & _holds_by_entry(image - rhs, sizes)
        is_sound = (
            is_exact | (is_fair & (left == _ATTEMPTS)) | (error < tolerances.KRYLOV_ENTRY(eps))
        )
        agrees = abs(found - best) <= tolerances.KRYLOV_ENTRY(eps) * sizes
        best = jnp.where(is_sound & ~agrees, found, best)  # The first is the best in large entries.
        least = jnp.min(jnp.where(sizes > 0, sizes, jnp.inf))
        is_over = is_exact | ~jnp.isfinite(jnp.max(sizes))
        return jnp.where(is_over, 0, left - 1), jnp.maximum(sizes, least), best

    start = jnp.int32(_ATTEMPTS), jnp.ones_like(rhs), jnp.full_like(rhs, jnp.nan)
    return size * lax.while_loop(lambda carry: carry[0] > 0, attempt, start)[2]


def solve_preconditioned(operator: Operator, rhs: jax.Array, inverse: Operator) -> jax.Array:
    """By GMRES, for an A of which `inverse` is nearly that."""
    method = functools.partial(gmres, max_steps=_MOST_PRECONDITIONED)
    return inverse(_checked_iteration(method, lambda v: operator(inverse(v)), rhs))


def estimate_solution(
    operator: Operator, rhs: jax.Array, max_steps: int, is_symmetric: bool
) -> jax.Array:
    """The v with the least ‖Av − b‖ that so many products with A can find."""
    method, size = minres if is_symmetric else gmres, or_one(max_norm(rhs))
    return size * method(operator, rhs / size, tolerances.KRYLOV_GOAL(eps_of(rhs)), max_steps)


def _conjugate_gradients(
    operator: Operator, rhs: jax.Array, tol: float, max_steps: int | None = None
) -> jax.Array:
    from jax.scipy.sparse.linalg import cg

    return cg(operator, rhs, tol=tol, maxiter=max_steps)[0]


def _balanced_iteration(
    method: _Krylov,
    operator: Operator,
    rhs: jax.Array,
    allowed: Tolerance = tolerances.KRYLOV_FAILURE,
) -> jax.Array:
    units = _estimated_units(operator, rhs)
    return units * _checked_iteration(
        method, lambda v: units * operator(units * v), units * rhs, allowed
    )


def _checked_iteration(
    method: _Krylov,
    operator: Operator,
    rhs: jax.Array,
    allowed: Tolerance = tolerances.KRYLOV_FAILURE,
) -> jax.Array:
    """What the `method` finds, or NaN if that is no solution."""
    size, eps = or_one(max_norm(rhs)), eps_of(rhs)
    target = rhs / size  # Keeps squares in range.
    found = method(operator, target, tolerances.KRYLOV_GOAL(eps))
    is_solved = max_norm(operator(found) - target) < allowed(eps)
    return jnp.where(is_solved, size * found, jnp.nan)


def _estimated_units(operator: Operator, like: jax.Array) -> jax.Array:
    """Units u that give the rows of uAu like lengths, as products with random signs show them."""

    def row_lengths(units: jax.Array, done: jax.Array) -> jax.Array:
        def add_probe(index: jax.Array, total: jax.Array) -> jax.Array:
            probe = uneven_signs(like, done * _PROBES + index)
            return total + jnp.abs(units * operator(units * probe)) / _PROBES

        lengths = lax.fori_loop(0, _PROBES, add_probe, jnp.zeros_like(like))
        return jnp.where(lengths == 0, jnp.inf, lengths)  # An empty row gets the unit zero.

    return ruiz(row_lengths, jnp.ones_like(like), _ROUNDS)
