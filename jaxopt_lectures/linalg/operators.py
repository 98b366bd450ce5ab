"""Linear systems whose matrix is known only by its products."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import jax.scipy.sparse.linalg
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
    uneven_signs,
    vecmat,
)
from jaxopt_lectures.linalg.saddle import solve_saddle
from jaxopt_lectures.linalg.svd import orthogonalise
from jaxopt_lectures.linalg.symmetric import pseudo_inverse
from jaxopt_lectures.linalg.tolerances import eps_of
from jaxopt_lectures.pytrees.trees import when

Operator = Callable[[jax.Array], jax.Array]

LARGEST_DENSE = 512
_MOST_ENTRIES = 2**24
_MOST_PRECONDITIONED = 200  # Products.
_ROUNDS, _PROBES = 5, 6  # Of `_estimated_units`.


def solve_symmetric(operator: Operator, rhs: jax.Array, basis: jax.Array | None) -> jax.Array:
    """A solution of Av = b for a positive semi-definite A, with derivatives of any order.

    Past `LARGEST_DENSE` unknowns A is never formed, and the answer is NaN if none is found.
    A `basis` W for which WᵀAW is better conditioned makes the answer more accurate.
    """

    def solve(operator: Operator, rhs: jax.Array) -> jax.Array:
        method = _by_factorisation if rhs.size <= LARGEST_DENSE else _by_iteration
        if basis is None:
            found = method(operator, rhs)
        else:
            weights = method(
                lambda v: vecmat(operator(matvec(basis, v)), basis), vecmat(rhs, basis)
            )
            found = matvec(basis, weights)
        return jnp.where(max_norm(rhs) == 0, 0, found)  # Even if A is not finite.

    return lax.custom_linear_solve(operator, rhs, solve, symmetric=True)


def solve_indefinite(
    operator: Operator, rhs: jax.Array, is_equality: jax.Array, balanced: bool
) -> jax.Array:
    """As `solve_symmetric`, for A = [H Bᵀ; B 0], with a `is_equality` flag for each row of B.

    An A that is already `balanced` is always formed. See `solve_saddle`.
    """
    order = rhs.size - is_equality.size

    def solve(operator: Operator, rhs: jax.Array) -> jax.Array:
        if not balanced and (order > LARGEST_DENSE or order * rhs.size > _MOST_ENTRIES):
            found = _by_iteration(operator, rhs, minres)
        else:
            rows = matrix_of(operator, rhs, order)
            units = jnp.ones_like(rhs) if balanced else equilibrate_saddle(rows)
            found = units * solve_saddle(
                rows * outer(units[:order], units), units * rhs, is_equality
            )
        return jnp.where(max_norm(rhs) == 0, 0, found)

    return lax.custom_linear_solve(operator, rhs, solve, symmetric=True)


def solve_general(operator: Operator, rhs: jax.Array) -> jax.Array:
    """As `solve_symmetric`, for any well-scaled A. A singular one gives the shortest solution."""

    def solve(operator: Operator, rhs: jax.Array) -> jax.Array:
        if rhs.size > LARGEST_DENSE:
            found = _checked_iteration(operator, rhs, gmres)
        else:
            table = jnp.column_stack([matrix_of(operator, rhs).T, rhs])
            values, directions, parts = orthogonalise(table, rhs.size)
            kept = values > tolerances.LEAST_SINGULAR_VALUE(eps_of(rhs)) * jnp.max(values)
            found = vecmat(kept * parts[:, 0] / jnp.where(kept, values, 1), directions)
        return jnp.where(max_norm(rhs) == 0, 0, found)

    return lax.custom_linear_solve(operator, rhs, solve, transpose_solve=solve)


def solve_regular(operator: Operator, rhs: jax.Array, is_near_identity: bool) -> jax.Array:
    """As `solve_symmetric`, for an A that is not singular, in any units. If it `is_near_identity`
    it is never formed, since a few products suffice."""

    def solve(operator: Operator, rhs: jax.Array) -> jax.Array:
        if is_near_identity or rhs.size > LARGEST_DENSE:
            found = _checked_iteration(operator, rhs, gmres)
        else:
            found = solve_square(matrix_of(operator, rhs).T, rhs)
        return jnp.where(max_norm(rhs) == 0, 0, found)

    return lax.custom_linear_solve(operator, rhs, solve, transpose_solve=solve)


def solve_preconditioned(
    operator: Operator, rhs: jax.Array, preconditioner: Callable[[jax.Array, bool], jax.Array]
) -> jax.Array:
    """As `solve_general`, by GMRES, where `preconditioner(b, transposed)` nearly solves it."""

    def solve(transposed: bool, operator: Operator, rhs: jax.Array) -> jax.Array:
        def method(operator: Operator, rhs: jax.Array, tol: float) -> jax.Array:
            return gmres(operator, rhs, tol, _MOST_PRECONDITIONED)

        found = _checked_iteration(lambda v: operator(preconditioner(v, transposed)), rhs, method)
        return jnp.where(max_norm(rhs) == 0, 0, preconditioner(found, transposed))

    return lax.custom_linear_solve(
        operator, rhs, functools.partial(solve, False), functools.partial(solve, True)
    )


def estimate_solution(
    operator: Operator, rhs: jax.Array, max_steps: int, is_symmetric: bool
) -> jax.Array:
    """The v with the least ‖Av − b‖ that so many products with A can find."""

    def solve(operator: Operator, rhs: jax.Array) -> jax.Array:
        method, size = minres if is_symmetric else gmres, or_one(max_norm(rhs))
        return size * method(operator, rhs / size, tolerances.KRYLOV_GOAL(eps_of(rhs)), max_steps)

    return lax.custom_linear_solve(operator, rhs, solve, solve, symmetric=is_symmetric)


def _by_factorisation(operator: Operator, rhs: jax.Array) -> jax.Array:
    matrix = matrix_of(operator, rhs)
    solution, definite = solve_positive_definite(matrix, rhs)
    return when(~definite, lambda: matvec(pseudo_inverse(matrix)[0], rhs), solution)


def _conjugate_gradients(operator: Operator, rhs: jax.Array, tol: float) -> jax.Array:
    return jax.scipy.sparse.linalg.cg(operator, rhs, tol=tol)[0]


def _by_iteration(
    operator: Operator, rhs: jax.Array, method: Callable[..., jax.Array] = _conjugate_gradients
) -> jax.Array:
    units = _estimated_units(operator, rhs)
    return units * _checked_iteration(lambda v: units * operator(units * v), units * rhs, method)


def _checked_iteration(
    operator: Operator, rhs: jax.Array, method: Callable[..., jax.Array]
) -> jax.Array:
    """What a Krylov `method` finds, or NaN if that is no solution."""
    size, eps = max_norm(rhs), eps_of(rhs)
    target = rhs / jnp.where(size == 0, 1, size)  # Keeps squares in range.
    found = method(operator, target, tolerances.KRYLOV_GOAL(eps))
    is_solved = max_norm(operator(found) - target) < tolerances.KRYLOV_FAILURE(eps)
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
