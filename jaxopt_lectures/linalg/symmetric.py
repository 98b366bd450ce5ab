"""Symmetric matrices that may be singular or badly scaled."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import jax.scipy.sparse.linalg
from jax import lax

from jaxopt_lectures.core.trees import when
from jaxopt_lectures.linalg.cholesky import solve_positive_definite
from jaxopt_lectures.linalg.eigen import eigh
from jaxopt_lectures.linalg.products import matmul, matrix_of, matvec, max_norm, outer

Operator = Callable[[jax.Array], jax.Array]

_LARGEST_DENSE = 512


def solve_symmetric(operator: Operator, rhs: jax.Array) -> jax.Array:
    """A solution of Av = b for a positive semi-definite A, with derivatives of any order.

    Past 512 unknowns, A is never formed.
    """

    def solve(operator: Operator, rhs: jax.Array) -> jax.Array:
        method = _by_factorisation if rhs.size <= _LARGEST_DENSE else _by_iteration
        size = max_norm(rhs)  # Keeps squares in range.
        return jnp.where(size == 0, 0, size * method(operator, rhs / size))

    return lax.custom_linear_solve(operator, rhs, solve, symmetric=True)


def _by_factorisation(operator: Operator, rhs: jax.Array) -> jax.Array:
    matrix = matrix_of(operator, rhs)
    solution, definite = solve_positive_definite(matrix, rhs)
    return when(~definite, lambda: matvec(pseudo_inverse(matrix)[0], rhs), solution)


def _by_iteration(operator: Operator, rhs: jax.Array) -> jax.Array:
    size, tol = max_norm(operator(rhs)), float(jnp.finfo(rhs.dtype).eps) ** 0.75
    return jax.scipy.sparse.linalg.cg(lambda v: operator(v) / size, rhs, tol=tol)[0] / size


def detach(matrix: jax.Array, held: jax.Array) -> jax.Array:
    """`matrix` with the rows and columns of the `held` variables taken from the identity."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return jnp.where(held[:, None] | held[None, :], identity, matrix)


def equilibrate(matrix: jax.Array) -> jax.Array:
    """Units u that give every non-zero row of uAu a largest entry near 1 (Ruiz, 2001)."""
    largest = max_norm(matrix)
    units = jnp.full(len(matrix), jnp.where(largest > 0, 1 / jnp.sqrt(largest), 1))
    for _ in range(4):
        rows = jnp.max(jnp.abs(matrix * units[:, None]), axis=0) * units
        units /= jnp.sqrt(jnp.where(rows > 0, rows, 1))
    return units


def pseudo_inverse(matrix: jax.Array, definite: bool = False) -> tuple[jax.Array, jax.Array]:
    """A generalised inverse, and which variables have a part in the directions left out of it.

    Those are the directions whose curvature is rounding, and with `definite` the negative ones.
    """
    units = equilibrate(matrix)
    values, vectors = eigh(matrix * outer(units, units))
    rounding = 8 * len(matrix) ** 0.5 * jnp.finfo(matrix.dtype).eps * max_norm(values)
    left_out = (values if definite else jnp.abs(values)) <= rounding
    return from_spectrum(values, vectors, left_out, units)


def from_spectrum(
    values: jax.Array, vectors: jax.Array, left_out: jax.Array, units: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """As `pseudo_inverse`, for a matrix that in these `units` has the given eigenpairs."""
    kept = jnp.where(left_out[:, None], 0, vectors)
    weighted = kept / jnp.where(left_out, 1, values)[:, None]
    missing = 1 - jnp.sum(kept**2, axis=0) > jnp.finfo(values.dtype).eps ** (2 / 3)
    return matmul(weighted.T, kept) * outer(units, units), missing
