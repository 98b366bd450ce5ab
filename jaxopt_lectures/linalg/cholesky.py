"""Symmetric positive definite matrices: factors, their triangular systems, and determinants."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.linalg.lapack import SMALL_ORDER, library_call
from jaxopt_lectures.linalg.products import diagonal, dot, matmul, vecmat
from jaxopt_lectures.pytrees.trees import get_row, set_row


def solve_positive_definite(matrix: jax.Array, rhs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A⁻¹b by Cholesky's method, and whether A is positive definite beyond rounding."""
    if (order := len(rhs)) <= SMALL_ORDER:
        table = eliminate(matrix, rhs[:, None])
        upper, half = table[:, :order], table[:, order]
    else:
        upper = (lower := large_factor(matrix)).T
        half = solve_lower(lower, rhs)
    return back_substitute(upper, half), is_definite(matrix, diagonal(upper))


def is_definite(matrix: jax.Array, pivots: jax.Array) -> jax.Array:
    """Whether the diagonal of A's factor shows it to be positive definite beyond rounding."""
    rounding = 4 * len(matrix) ** 0.5 * jnp.finfo(matrix.dtype).eps * diagonal(matrix)
    return jnp.all(pivots**2 > rounding)  # A negative pivot has become NaN.


@jax.custom_jvp
def cholesky(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """L and L⁻¹ for A = LLᵀ in the last two axes. They hold NaN unless A is positive definite."""
    if matrix.ndim > 2:
        return jax.vmap(cholesky)(matrix)
    order = len(matrix)
    matrix, identity = (matrix + matrix.T) / 2, jnp.eye(order, dtype=matrix.dtype)
    if order > SMALL_ORDER:
        return (lower := large_factor(matrix)), solve_lower(lower, identity)
    table = eliminate(matrix, identity)
    return table[:, :order].T, table[:, order:]


@cholesky.defjvp
def _cholesky_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[Any, Any]:
    lower, inverse = cholesky(*primals)
    with jax.default_matmul_precision("highest"):
        whitened = inverse @ (tangents[0] + tangents[0].mT) @ inverse.mT / 2
        half = (jnp.tril(whitened) + jnp.tril(whitened, -1)) / 2  # L⁻¹ dL.
        return (lower, inverse), (lower @ half, -half @ inverse)


def divide(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """BA⁻¹ for a positive semi-definite A, whose diagonal is raised by its own rounding."""
    variances = diagonal(matrix)
    rounding = 4 * len(matrix) * jnp.finfo(matrix.dtype).eps * variances
    whitener = cholesky(matrix + jnp.diag(jnp.where(variances == 0, 1, rounding)))[1]
    return matmul(matmul(rows, whitener.T), whitener)


def solve_lower(lower: jax.Array, rhs: jax.Array, transposed: int = 0) -> jax.Array:
    """L⁻¹B, or L⁻ᵀB, for a lower triangular L."""
    from jax.scipy.linalg import solve_triangular

    solve = functools.partial(solve_triangular, trans=transposed, lower=True)
    return library_call(solve, lower, rhs)


def back_substitute(triangle: jax.Array, rhs: jax.Array) -> jax.Array:
    """R⁻¹b for an upper triangular R."""
    order = len(rhs)
    if order > SMALL_ORDER:
        return solve_lower(triangle.T, rhs, 1)

    def substitute(done: jax.Array, solution: jax.Array) -> jax.Array:
        row, known = get_row((triangle, rhs), j := order - 1 - done)
        return set_row(solution, j, (known - dot(row, solution)) / get_row(row, j))

    return lax.fori_loop(0, order, substitute, jnp.zeros_like(rhs))


def log_determinant(lower: jax.Array) -> jax.Array:
    """ln det LLᵀ."""
    return 2 * jnp.sum(jnp.log(jnp.diagonal(lower, axis1=-2, axis2=-1)), axis=-1)


def large_factor(matrix: jax.Array) -> jax.Array:
    """L alone, from the library."""
    return library_call(functools.partial(jnp.linalg.cholesky, symmetrize_input=False), matrix)


def eliminate(matrix: jax.Array, rhs: jax.Array) -> jax.Array:
    """[R | R⁻ᴴB], by factoring A = RᴴR row by row with B alongside. Each row is written once:
    Golub and Van Loan (2013), section 4.2.5."""
    given = jnp.concatenate([matrix, rhs], axis=1)
    columns = jnp.arange(given.shape[1])

    def next_row(j: jax.Array, table: jax.Array) -> jax.Array:
        row = get_row(given, j) - vecmat(get_row(table.T, j).conj(), table)
        return set_row(table, j, jnp.where(columns >= j, row / jnp.sqrt(get_row(row, j).real), 0))

    return lax.fori_loop(0, len(matrix), next_row, jnp.zeros_like(given))
