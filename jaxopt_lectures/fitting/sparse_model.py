"""Minimises ‖r + Jp‖ within a trust region, from sparse factorisations."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lectures.fitting.linearisation import Linearisation, LinearModel
from jaxopt_lectures.judge.fits import is_at_minimum, is_solved_to_rounding
from jaxopt_lectures.linalg.products import dot, norm, or_one
from jaxopt_lectures.linalg.sparse.matrix import (
    SparseMatrix,
    adjoint_times,
    column_norms,
    rescaled,
    times,
)
from jaxopt_lectures.linalg.sparse.normal import NormalEquations
from jaxopt_lectures.linalg.tolerances import eps_of
from jaxopt_lectures.pytrees.records import Scalar
from jaxopt_lectures.pytrees.trees import when

_SLACK = 1.25  # A step may exceed the radius by this factor.
_MOST_FACTORISATIONS = 10  # In the search for λ.


@dataclasses.dataclass(frozen=True)
class SparseModel(LinearModel):
    """The model ½‖r + Jp‖², and its minimum `newton`."""

    jacobian: SparseMatrix
    residuals: jax.Array
    normal: NormalEquations
    newton: jax.Array

    @classmethod
    def of(
        cls, linear: Linearisation, x: jax.Array, binding: jax.Array | None, eps: float
    ) -> "SparseModel":
        jacobian, residuals = (
            rescaled(linear.columns.T, None, None if binding is None else ~binding),
            linear.residuals,
        )
        norms, normal = column_norms(jacobian), NormalEquations(jacobian)
        # Where J lacks full rank, the rounding of r would move x far along its null space. A second
        # solve, for only the part of r that can be removed, has far less rounding.
        newton = normal.solve(0.0, times(jacobian, normal.solve(0.0, -residuals)))
        change = times(jacobian, newton)
        left = adjoint_times(jacobian, residuals + change)
        is_converged = is_solved_to_rounding(left, norms, linear.residual_norm, eps)
        is_converged &= is_at_minimum(change, newton, norms, x, linear.residual_norm, eps)
        return cls(norms, jnp.array(False), is_converged, jacobian, residuals, normal, newton)

    def rise(self, step: jax.Array) -> jax.Array:
        change = times(self.jacobian, step)
        return dot(change, self.residuals + change / 2)

    def step(self, units: jax.Array, radius: Scalar) -> jax.Array:
        """By Newton's method on 1/‖Dp‖ as a function of λ, which rises to its root (Moré, 1978)."""
        units = or_one(units)

        def raised(damping: Scalar, normal: NormalEquations, step: jax.Array) -> jax.Array:
            length = norm(units * step)
            direction = units * (units * step / length)
            slope = dot(direction, normal.solve(direction))
            least = 2 * damping + eps_of(np.float64)  # The factor has those digits in any dtype.
            return jnp.fmax(damping + (length / radius - 1) / slope, least)

        def is_too_long(step: jax.Array) -> jax.Array:
            return ~(norm(units * step) <= _SLACK * radius)

        def damped(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            count, damping, _ = carry
            normal = NormalEquations(self.jacobian, damping * units**2)
            step = normal.solve(0.0, -self.residuals)
            goes_on = is_too_long(step) & (count + 1 < _MOST_FACTORISATIONS)
            damping = when(goes_on, lambda: raised(damping, normal, step), damping)
            return jnp.where(goes_on, count + 1, _MOST_FACTORISATIONS), damping, step

        def search() -> jax.Array:
            start = jnp.int32(0), raised(0.0, self.normal, self.newton), self.newton
            return lax.while_loop(lambda carry: carry[0] < _MOST_FACTORISATIONS, damped, start)[2]

        step = when(is_too_long(self.newton), search, self.newton)
        return step / jnp.maximum(norm(units * step) / (_SLACK * radius), 1)
