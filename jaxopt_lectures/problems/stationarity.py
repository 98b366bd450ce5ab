"""The optimality conditions of a function within bounds, with its priors and transforms."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.problem import Conditions, Multipliers, Solution
from jaxopt_lectures.linalg.operators import LARGEST_DENSE, LinearSolve, solve_first_by_products
from jaxopt_lectures.linalg.qr import whitening
from jaxopt_lectures.linalg.sparse.matrix import rescaled
from jaxopt_lectures.linalg.sparse.normal import NormalEquations
from jaxopt_lectures.problems.flat_problem import FlatProblem
from jaxopt_lectures.problems.function_problem import FunctionProblem
from jaxopt_lectures.problems.sparsity.colouring import sparse_jacobian
from jaxopt_lectures.pytrees.records import PyTree
from jaxopt_lectures.pytrees.trees import constant

_MANY = 64  # With fewer variables, the Hessian takes no more products than an iteration does.
_MOST_ENTRIES = 2**26  # In a Jacobian that is formed only for the sake of accuracy.


class Stationarity(Conditions):
    """z holds the free variables. An entry that a bound holds follows it; one on a kink, at a
    transform's limit or redundant stays still; and the others' gradient is zero."""

    is_symmetric: ClassVar[bool] = True

    def __init__(self, problem: FunctionProblem, near: Solution) -> None:
        flat = self._flat = FlatProblem(problem, near.x)
        z = self._z = flat.vector(near.x)
        self._binding, self._bounded = None, problem.bounds is not None
        self._has_multipliers = near.multipliers.lower is not None
        if (box := flat.box) is None:
            return
        self._binding, self._rest = flat.frozen(z), constant(z)
        if flat.reparametrisation.has_transform:
            at_edge = (flat.slope(z) != 0) & ((z < box.lower + 1) | (z > box.upper - 1))
            self._binding |= at_edge
            # An entry at the edge moves with that edge; a redundant one keeps step with the others.
            self._rest = jnp.where(at_edge, self._rest, z)
        if flat.kinks is not None:
            self._binding |= (z == 0) & flat.kinks.present
        if self._bounded:
            self._below, self._above = _binding_sides(flat, near)
            self._binding |= self._below | self._above
            self._rest = jnp.where(self._below | box.fixed, box.lower, self._rest)
            self._rest = jnp.where(self._above, box.upper, self._rest)

    @property
    def unknowns(self) -> jax.Array:
        return self._z

    @property
    def is_free(self) -> jax.Array | bool:
        """Which entries of z nothing holds."""
        return self._binding is None or ~self._binding

    def _point(self, z: jax.Array) -> jax.Array:
        return z if self._binding is None else jnp.where(self._binding, self._rest, z)

    def parameters(self, z: jax.Array) -> PyTree:
        return self._flat.parameters(self._point(z))

    def residual(self, z: jax.Array) -> jax.Array:
        gradient = self._flat.gradient(self._point(z))
        if self._binding is None:
            return gradient
        return jnp.where(self._binding, z - constant(z), gradient)

    def linear_solve(self) -> LinearSolve:
        """What lies on a kink stays still, which often leaves few variables."""
        if self._flat.kinks is None or not _MANY < self._z.size <= LARGEST_DENSE:
            return super().linear_solve()
        return functools.partial(solve_first_by_products, direct=super().linear_solve)

    def solution(self, z: jax.Array) -> Solution:
        flat, z = self._flat, self._point(z)
        x = flat.parameters(z)
        value, aux = flat.problem.evaluate(x)
        multipliers = Multipliers()
        if self._has_multipliers:
            gradient = flat.least_subgradient(z, flat.gradient(z))
            multipliers = Multipliers(
                lower=flat.view.unravel(jnp.where(self._below, gradient, 0)),
                upper=flat.view.unravel(jnp.where(self._above, -gradient, 0)),
            )
        return Solution(x=x, value=value, aux=aux, multipliers=multipliers)


def _binding_sides(flat: FlatProblem, near: Solution) -> tuple[jax.Array, jax.Array]:
    """Which entries the lower and the upper bounds hold."""
    sides = (near.multipliers.lower, near.multipliers.upper)
    if sides[0] is not None:
        return flat.view.ravel(sides[0]) > 0, flat.view.ravel(sides[1]) > 0
    # A search without derivatives has no multipliers, and comes only close to a bound.
    z, box = flat.vector(constant(near.x)), flat.box
    assert box is not None
    gradient = constant(flat.gradient(z))
    close = tolerances.HALF_THE_DIGITS(flat.view.eps) * (
        jnp.abs(z) + jnp.minimum(box.upper - box.lower, 1)
    )
    binds = (box.room(z, -gradient) <= 16 * close) & (flat.slope(z) == 0)
    return binds & (gradient > 0), binds & (gradient < 0)


class FitStationarity(Stationarity):
    """The Hessian of a fit squares the Jacobian's condition number, and J = QR undoes that."""

    def _residuals(self, z: jax.Array) -> tuple[jax.Array, None]:
        problem: Any = self._flat.problem
        x = self._flat.parameters(z)
        rows = [problem.flat_residuals(x)[0], *self._flat.reparametrisation.prior_residuals(x)]
        return jnp.concatenate(rows), None

    def preconditioner(self) -> Callable[[jax.Array, bool], jax.Array] | None:
        """(JᵀJ)⁻¹, for a large sparse J."""
        flat, z = self._flat, constant(self._z)
        if getattr(flat.problem, "sparsity", None) is None or z.size <= LARGEST_DENSE:
            return None
        jacobian = constant(sparse_jacobian(self._residuals, z, flat.residual_pattern(z))[0])
        is_free = jnp.broadcast_to(self.is_free, z.shape)
        normal = NormalEquations(rescaled(jacobian, None, is_free))
        return lambda rhs, _: jnp.where(is_free, normal.solve(rhs), rhs)

    def basis(self) -> jax.Array | None:
        flat, z, residuals = self._flat, constant(self._z), self._residuals
        count = jax.eval_shape(residuals, z)[0].size
        if z.size > min(count, LARGEST_DENSE) or count * z.size > _MOST_ENTRIES:
            return None
        columns = constant(flat.jacobian(residuals, z, forward_first=True)[0]).T.astype(z.dtype)
        if (
            flat.reparametrisation.has_transform
        ):  # Near an edge the curvature is the transform's, about |g|.
            bends = jnp.where(flat.slope(z) == 0, 0, jnp.sqrt(jnp.abs(flat.gradient(z))))
            columns = jnp.concatenate([columns, jnp.diag(constant(bends))], axis=1)
        return whitening(
            columns if self._binding is None else jnp.where(self._binding[:, None], 0, columns)
        )
