"""A constraint matrix whose bounds are kept apart."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxopt_lectures.linalg.products import gram
from jaxopt_lectures.linalg.sparse.matrix import Matrix, adjoint_times, rescaled, times


@dataclasses.dataclass(frozen=True)
class ConstraintMatrix:
    """C: general rows, and below them a diagonal matrix for each side on which x is bounded.

    Attributes:
        columns: The general rows, transposed. They may be sparse.
        diagonals: One row for each side, or None.
    """

    columns: Matrix
    diagonals: jax.Array | None

    @property
    def num_general(self) -> int:
        return self.columns.shape[1]

    def __len__(self) -> int:
        return self.num_general + (0 if self.diagonals is None else self.diagonals.size)

    def dense(self) -> jax.Array:
        sides = [] if self.diagonals is None else map(jnp.diag, self.diagonals)
        return jnp.concatenate([self.columns.T, *sides])

    def _sides(self, z: jax.Array) -> jax.Array:
        return z[self.num_general :].reshape(-1, len(self.columns))

    def times(self, x: jax.Array) -> jax.Array:
        """Cx."""
        dense = adjoint_times(self.columns, x)
        if self.diagonals is None:
            return dense
        return jnp.concatenate([dense, (self.diagonals * x).ravel()])

    def adjoint(self, z: jax.Array) -> jax.Array:
        """Cᵀz."""
        dense = times(self.columns, z[: self.num_general])
        if self.diagonals is None:
            return dense
        return dense + jnp.sum(self.diagonals * self._sides(z), axis=0)

    def gram(self) -> jax.Array:
        """CᵀC."""
        if self.diagonals is None:
            return gram(self.columns)
        return gram(self.columns) + jnp.diag(jnp.sum(self.diagonals**2, axis=0))

    def rescaled(self, left: jax.Array, right: jax.Array | None = None) -> "ConstraintMatrix":
        """diag(left) C diag(right)."""
        return ConstraintMatrix(
            rescaled(self.columns, right, left[: self.num_general]),
            None
            if self.diagonals is None
            else self.diagonals * (self._sides(left) * (1 if right is None else right)),
        )

    def __abs__(self) -> "ConstraintMatrix":
        return ConstraintMatrix(
            abs(self.columns), None if self.diagonals is None else abs(self.diagonals)
        )
