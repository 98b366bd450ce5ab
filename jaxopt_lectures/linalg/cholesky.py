"""Linear systems with a symmetric positive definite matrix."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax

from jaxopt_lectures.core.trees import get_row, set_row
from jaxopt_lectures.linalg.lapack import SMALL_ORDER, library_call
from jaxopt_lectures.linalg.products import diagonal, dot, outer


def solve_positive_definite(matrix: jax.Array, rhs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A⁻¹b by Cholesky's method, and whether A is positive definite beyond rounding."""
    if len(rhs) <= SMALL_ORDER:
        solution, pivots = _solve_small(matrix, rhs)
    else:
        solution, pivots = library_call(_solve_large, matrix, rhs)
    rounding = 4 * len(rhs) ** 0.5 * jnp.finfo(rhs.dtype).eps * diagonal(matrix)
    return solution, jnp.all(pivots**2 > rounding)  # A negative pivot has become NaN.


def _solve_large(matrix: jax.Array, rhs: jax.Array) -> tuple[jax.Array, jax.Array]:
    lower = jnp.linalg.cholesky(matrix, symmetrize_input=False)
    return jax.scipy.linalg.cho_solve((lower, True), rhs), diagonal(lower)


def _solve_small(matrix: jax.Array, rhs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Factor A = RᵀR row by row, with b as a last column, which leaves R⁻ᵀb there."""
    order = len(rhs)
    columns = jnp.arange(order + 1)

    def eliminate(j: jax.Array, table: jax.Array) -> jax.Array:
        row = get_row(table, j)
        row = jnp.where(columns >= j, row / jnp.sqrt(get_row(row, j)), 0)
        return set_row(table - outer(row[:order], row), j, row)

    table = lax.fori_loop(0, order, eliminate, jnp.concatenate([matrix, rhs[:, None]], axis=1))

    def substitute(done: jax.Array, solution: jax.Array) -> jax.Array:
        j = order - 1 - done
        row = get_row(table, j)
        return set_row(solution, j, (row[order] - dot(row[:order], solution)) / get_row(row, j))

    return lax.fori_loop(0, order, substitute, jnp.zeros_like(rhs)), diagonal(table[:, :order])
