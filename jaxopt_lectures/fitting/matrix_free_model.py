"""Minimises ‖r + Jp‖ within a trust region, from products with J and Jᵀ alone."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.fitting.linearisation import FlatResiduals, LinearModel
from jaxopt_lectures.linalg.krylov.truncated_cg import truncated_cg
from jaxopt_lectures.linalg.products import dot, generic_vector, norm
from jaxopt_lectures.problems.feasible_set import Iterate
from jaxopt_lectures.pytrees.records import Scalar
from jaxopt_lectures.smooth.projection import without

_PROBES = 16  # Estimates each column's length to about a sixth.
_MOST_PRODUCTS = 500  # In one subproblem, which also never takes more than 5n.
_RTOL = 1e-3


@dataclasses.dataclass(frozen=True)
class MatrixFreeModel(LinearModel):
    """The model gᵀp + ½pᵀJᵀJp, where `normal` multiplies by JᵀJ."""

    gradient: jax.Array
    normal: Callable[[jax.Array], jax.Array]

    @classmethod
    def of(
        cls, flat_residuals: FlatResiduals, here: Iterate, binding: jax.Array | None
    ) -> "MatrixFreeModel":
        residuals, pull_back = jax.vjp(flat_residuals, here.x)
        # Transposing Jᵀ needs no forward mode, which a `custom_vjp` would refuse.
        push_forward = jax.linear_transpose(lambda u: pull_back(u)[0], residuals)
        weight = flat_residuals.influence(residuals)[1]

        def normal(v: jax.Array) -> jax.Array:
            return without(binding, pull_back(weight * push_forward(without(binding, v))[0])[0])

        def add_probe(index: jax.Array, total: jax.Array) -> jax.Array:
            noise = 12**0.5 * (generic_vector(residuals, index) - 0.5)  # Mean 0, variance 1.
            return total + pull_back(jnp.sqrt(weight) * noise)[0] ** 2

        squares = lax.fori_loop(0, _PROBES, add_probe, jnp.zeros_like(here.x)) / _PROBES
        norms = without(binding, jnp.sqrt(squares))
        unknown = jnp.array(False)
        return cls(norms, unknown, unknown, without(binding, here.gradient), normal)

    def rise(self, step: jax.Array) -> jax.Array:
        return dot(step, self.gradient + self.normal(step) / 2)

    def step(self, units: jax.Array, radius: Scalar) -> jax.Array:
        """A low point with ‖Dp‖ ≤ `radius` for D = diag(`units`), by conjugate gradients."""
        return self.step_and_arrears(units, radius, jnp.int32(0))[0]

    def step_and_arrears(
        self, units: jax.Array, radius: Scalar, arrears: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        max_steps = min(_MOST_PRODUCTS, 5 * units.size)
        units = jnp.where(units > 0, units, 1)
        size = norm(self.gradient / units)  # Keeps squares in range.
        size = jnp.where(size > 0, size, 1)
        found = truncated_cg(
            lambda v: self.normal(v / units) / units,
            self.gradient / units / size,
            radius / size,
            _RTOL,
            max_steps,
        )
        return size * found.point / units, found.added_to(arrears, max_steps)
