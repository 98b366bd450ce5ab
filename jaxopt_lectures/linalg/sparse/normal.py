"""The damped normal equations of a sparse matrix, as an augmented system: Björck (1996)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lectures.linalg.products import or_one
from jaxopt_lectures.linalg.sparse.fill import check_factor_fits
from jaxopt_lectures.linalg.sparse.inverse import inverse_diagonal
from jaxopt_lectures.linalg.sparse.matrix import Pattern, SparseMatrix, column_norms, rescaled
from jaxopt_lectures.linalg.sparse.ordering import AugmentedPattern
from jaxopt_lectures.linalg.sparse.symmetric import SymmetricSystem
from jaxopt_lectures.linalg.tolerances import eps_of
from jaxopt_lectures.pytrees.host import on_host

_SHIFT = 1e-14  # Times the root of the entries in a column: just above float64's rounding there.
# Rounding J turns its null space into singular values of about ε. The factor damps all below the
# first of these many ε. Refinement brings back those whose gradient is above the second, in units
# of a typical residual, and so leaves the null space alone.
_CLEAR, _ROUNDING = 128, 4


@functools.lru_cache(maxsize=4)
def _augmented(pattern: Pattern) -> Pattern:
    (count, size), found = pattern.shape, AugmentedPattern(pattern)
    check_factor_fits(
        found, f"{size:,} variables, {count:,} residuals and {len(pattern.rows):,} non-zeros"
    )
    return found


class NormalEquations:
    """As [D Jᵀ; J −I], for the diagonal `damping` D. A column of zeros gets the answer zero."""

    def __init__(self, jacobian: SparseMatrix, damping: jax.Array | float = 0.0) -> None:
        norms = column_norms(jacobian)
        self._units, ones = (
            jnp.where(norms > 0, 1 / or_one(norms), 0),
            jnp.ones(len(jacobian), norms.dtype),
        )
        diagonal = jnp.where(norms > 0, damping * self._units * self._units, 1)
        values = jnp.concatenate([diagonal, -ones, rescaled(jacobian, None, self._units).values])
        self._upper = SparseMatrix(values, _augmented(jacobian.pattern))
        shifts = _SHIFT * np.sqrt(1 + np.bincount(jacobian.pattern.columns, minlength=len(norms)))
        self._shifts = jnp.concatenate([shifts.astype(norms.dtype), 0 * ones])
        least = (self._shifts > 0) * (_CLEAR * eps_of(norms)) ** 2
        self._system = SymmetricSystem.quasi_definite(self._upper, jnp.maximum(self._shifts, least))

    def solve(self, gradient: jax.Array | float, residuals: jax.Array | float = 0.0) -> jax.Array:
        """(JᵀJ + D)⁻¹(`gradient` + Jᵀ`residuals`)."""
        size = len(self._units)
        rhs = jnp.concatenate([self._units * gradient, self._shifts[size:] + residuals])
        share = _ROUNDING * eps_of(rhs) / len(rhs) ** 0.5
        return self._units * self._system.solve(rhs, share=share)[:size]

    def inverse_diagonal(self) -> jax.Array:
        """That of (JᵀJ + D)⁻¹. An entry that grows as the shift shrinks is infinite."""
        pattern, size = self._upper.pattern, len(self._units)

        def of(values: np.ndarray, shifts: np.ndarray) -> np.ndarray:
            near, far = (inverse_diagonal(pattern, values, k * shifts)[:size] for k in (10, 100))
            return np.where(near > 2 * far, np.inf, near + (near - far) / 9)

        found = on_host(
            of, jax.ShapeDtypeStruct((size,), self._units.dtype), self._upper.values, self._shifts
        )
        return jnp.where(self._units > 0, found * self._units * self._units, jnp.inf)
