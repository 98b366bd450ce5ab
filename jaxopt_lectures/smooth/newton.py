"""Newton's method with a dense Hessian."""

from dataclasses import replace
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.options import check_dense_size
from jaxopt_lectures.linalg.cholesky import solve_positive_definite
from jaxopt_lectures.linalg.eigen import eigh
from jaxopt_lectures.linalg.equilibration import equilibrate
from jaxopt_lectures.linalg.products import diagonal, dot, matvec, max_norm, outer, vecmat
from jaxopt_lectures.linalg.symmetric import decouple
from jaxopt_lectures.problems.flat_problem import FlatProblem
from jaxopt_lectures.pytrees.records import spec
from jaxopt_lectures.pytrees.trees import when
from jaxopt_lectures.smooth.descent import LineSearchSolver
from jaxopt_lectures.smooth.geometry import Iterate, Move, Precision, SearchDirection
from jaxopt_lectures.smooth.termination.newton_check import is_negligible
from jaxopt_lectures.smooth.transformed_sets import feasible_set_of

_LONGEST_UNTRUSTED = 10  # In units of |x| + 1: the longest step where H is not positive definite.


@spec
class Newton(LineSearchSolver):
    """d = −H⁻¹g. A convex quadratic takes one iteration.

    Where H is not positive definite, its eigenvalues are replaced by their sizes, and the step
    also follows the most negative curvature, so the method leaves saddles and maxima even where
    the gradient is zero. An iteration costs n Hessian–vector products and n³ operations.
    Nocedal and Wright (2006), sections 3.3 and 3.4.
    """

    _second_order: ClassVar[bool] = True
    _most_axes: ClassVar[int] = 64

    def _first_direction(
        self, flat: FlatProblem, here: Iterate, precision: Precision
    ) -> SearchDirection:
        check_dense_size("Newton", here.x, instead="NewtonCG")
        return _newton_direction(flat, here, precision, jnp.zeros_like(here.x))

    def _next_direction(
        self, flat: FlatProblem, here: Iterate, precision: Precision, memory: None, move: Move
    ) -> SearchDirection:
        return when(
            move.accepted,
            lambda: _newton_direction(flat, here, precision, move.s),
            SearchDirection.unset(here),
        )


def _newton_direction(
    flat: FlatProblem, here: Iterate, precision: Precision, last_move: jax.Array
) -> SearchDirection:
    hessian = flat.hessian(here.x)

    def solve(binding: jax.Array | None) -> SearchDirection:
        if binding is None:
            return _minimise_model(hessian, here, precision, last_move)
        free = replace(here, gradient=jnp.where(binding, 0, here.gradient))
        return _minimise_model(decouple(hessian, binding), free, precision, last_move)

    return feasible_set_of(flat).reduced(here, solve, SearchDirection.unset(here))


def _minimise_model(
    hessian: jax.Array, here: Iterate, precision: Precision, last_move: jax.Array
) -> SearchDirection:
    g, scale = here.gradient, jnp.abs(here.x) + 1
    direction, convex = solve_positive_definite(hessian, -g)
    relative_length = max_norm(direction / scale)
    # Rounding x and the move to it would cause a gradient this large, and the step that it calls
    # for is negligible. After a very long move, one more iteration is worth its while.
    inexact = scale + jnp.minimum(jnp.abs(last_move), 1e3 * scale)
    rounding = 4 * g.size**0.5 * precision.eps * vecmat(inexact, jnp.abs(hessian))
    is_converged = jnp.all(jnp.abs(g) <= rounding) & (
        max_norm(direction / (jnp.abs(here.x) + precision.probe)) < precision.probe
    )
    effects = dot(diagonal(hessian), (precision.eps * scale) ** 2)
    # Far from the origin, the floor of a valley passes those tests too. So the step must also gain
    # nothing, or be the mere error of the last one, as on a quadratic.
    is_converged &= is_negligible(-dot(g, direction) / 2, effects, here.value, precision.eps) | (
        max_norm(direction) < precision.probe * jnp.minimum(max_norm(last_move), 1)
    )
    if here.binding is not None:  # Beside a bound near zero, x·log x takes tiny but growing steps.
        is_converged &= ~jnp.any((direction * here.x > 0) & (jnp.abs(direction) > jnp.abs(here.x)))
    newton = replace(
        SearchDirection.unset(here),
        direction=direction,
        guess=jnp.minimum(1, 1 / (precision.eps * relative_length)),
        is_converged=is_converged,
    )
    return when(~convex, lambda: _safeguarded(hessian, here, precision), newton)


def _safeguarded(hessian: jax.Array, here: Iterate, precision: Precision) -> SearchDirection:
    """The step for |H|, lengthened along the most negative curvature."""
    hessian = jnp.where(jnp.isfinite(hessian), hessian, 0)
    units = equilibrate(hessian)
    values, vectors = eigh(hessian * outer(units, units))
    sizes = jnp.maximum(jnp.abs(values), tolerances.LEAST_CURVATURE(precision.eps))
    weights = -matvec(vectors, units * here.gradient) / sizes

    scale = jnp.abs(here.x) + 1
    saddle = jnp.min(values) < -precision.probe
    lowest = jnp.arange(values.size) == jnp.argmin(values)
    # Go as far along it as along the rest; or a whole unit, once the rest has nothing to offer.
    unit_length = 1 / max_norm(units * vecmat(lowest.astype(units.dtype), vectors) / scale)
    length = max_norm(weights)
    length = jnp.where(length < precision.probe * unit_length, unit_length, length)
    weights = jnp.where(saddle & lowest, jnp.where(weights < 0, -length, length), weights)

    direction = units * vecmat(weights, vectors)
    return replace(
        SearchDirection.unset(here),
        direction=direction,
        guess=jnp.minimum(1, _LONGEST_UNTRUSTED / max_norm(direction / scale)),
        concavity=jnp.minimum(dot(values * weights, weights), 0),
        saddle=saddle,
    )
