"""Square systems, by Gaussian elimination with partial pivoting."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg

from jaxopt_lectures.linalg.lapack import library_call
from jaxopt_lectures.linalg.products import diagonal, or_one
from jaxopt_lectures.linalg.tolerances import eps_of


def solve_square(matrix: jax.Array, rhs: jax.Array) -> jax.Array:
    """A⁻¹b, whatever the units of A's rows and columns. A pivot of zero is raised to rounding, so
    a singular A gives a finite answer: a huge one, unless the equations agree."""
    rows = 1 / or_one(jnp.max(jnp.abs(matrix), axis=1))
    columns = 1 / or_one(jnp.max(jnp.abs(matrix) * rows[:, None], axis=0))
    scaled, target = matrix * rows[:, None] * columns, rows * rhs
    if len(rhs) == 1:
        return columns * target / (scaled[0] + _raise(scaled[0]))
    return columns * library_call(_eliminate, scaled, target)


def _raise(pivots: jax.Array) -> jax.Array:
    return (pivots == 0) * jnp.asarray(eps_of(pivots), pivots.dtype)


def _eliminate(matrix: jax.Array, rhs: jax.Array) -> jax.Array:
    factors, pivots = jax.scipy.linalg.lu_factor(matrix)
    factors += jnp.diag(_raise(diagonal(factors)))
    return jax.scipy.linalg.lu_solve((factors, pivots), rhs)
