"""A constraint matrix whose bounds are kept apart."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_lectures.linalg.products import gram
from jaxopt_lectures.linalg.sparse.matrix import Matrix, adjoint_times, is_sparse, rescaled, times
from jaxopt_lectures.pytrees.trees import get_row


@dataclasses.dataclass(frozen=True)
class ConstraintMatrix:
    """C: general rows, and below them a diagonal matrix for each side on which x is bounded.

    Attributes:
        stored: The general rows, transposed. They may be sparse.
        diagonals: One row for each side. There may be none.
        units: Factors of the general rows and of the columns. Sparse rows are stored without them,
            so that the solves of a batch can share one copy.
    """

    stored: Matrix
    diagonals: jax.Array
    units: tuple[Any, Any] = (None, None)

    @property
    def columns(self) -> Matrix:
        """The general rows, transposed and with their units."""
        return rescaled(self.stored, *self.units[::-1])

    @property
    def num_general(self) -> int:
        return self.stored.shape[1]

    def __len__(self) -> int:
        return self.num_general + self.diagonals.size

    def dense(self) -> jax.Array:
        return jnp.concatenate([self.columns.T, *map(jnp.diag, self.diagonals)])

    def row(self, place: jax.Array) -> jax.Array:
        """One of a dense C."""
        of_box = self._sides(jnp.arange(len(self)) == place) * self.diagonals
        left, right = self.units
        general, unit = get_row((self.stored.T, left), jnp.minimum(place, self.num_general - 1))
        general = _product(unit, _product(right, general))
        return jnp.where(place < self.num_general, general, jnp.sum(of_box, axis=0))

    def _sides(self, z: jax.Array) -> jax.Array:
        return z[self.num_general :].reshape(self.diagonals.shape)

    def times(self, x: jax.Array) -> jax.Array:
        """Cx."""
        left, right = self.units
        general = _product(left, adjoint_times(self.stored, _product(right, x)))
        return jnp.concatenate([general, (self.diagonals * x).ravel()])

    def adjoint(self, z: jax.Array) -> jax.Array:
        """Cᵀz."""
        left, right = self.units
        general = _product(right, times(self.stored, _product(left, z[: self.num_general])))
        return general + jnp.sum(self.diagonals * self._sides(z), axis=0)

    def gram(self) -> jax.Array:
        """CᵀC."""
        return gram(self.columns) + jnp.diag(jnp.sum(self.diagonals**2, axis=0))

    def with_units(self, left: jax.Array, right: jax.Array | None = None) -> "ConstraintMatrix":
        """diag(left) C diag(right), for factors that are not negative."""
        diagonals = self.diagonals * rescaled(self._sides(left), None, right)
        units = _product(self.units[0], left[: self.num_general]), _product(self.units[1], right)
        return ConstraintMatrix(self.stored, diagonals, units)

    def rescaled(self, left: jax.Array, right: jax.Array | None = None) -> "ConstraintMatrix":
        """The same, with dense rows multiplied out."""
        new = self.with_units(left, right)
        return new if is_sparse(self.stored) else ConstraintMatrix(new.columns, new.diagonals)

    def __abs__(self) -> "ConstraintMatrix":
        return ConstraintMatrix(abs(self.stored), abs(self.diagonals), self.units)


def _product(a: Any, b: Any) -> Any:
    """None stands for ones."""
    return b if a is None else a if b is None else a * b
