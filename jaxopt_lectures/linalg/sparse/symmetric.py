"""Sparse symmetric systems, by the factor of a shifted matrix and refinement."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lectures.linalg.products import dot, max_norm, uneven_signs
from jaxopt_lectures.linalg.sparse.ldl import Factor, factorise, substitute
from jaxopt_lectures.linalg.sparse.matrix import SparseMatrix, symmetric_times
from jaxopt_lectures.pytrees.records import Scalar, record
from jaxopt_lectures.pytrees.tight import run_tight, unset
from jaxopt_lectures.pytrees.trees import get_row, set_row, when

_MOST_ATTEMPTS, _GROWTH = 3, 100  # Of the shifts.
_MOST_CORRECTIONS, _BEST = 25, 1e-11  # The latter is a part of the right-hand side.
_GAIN = 0.99  # A correction must shrink the residual to this share.


@record
class SymmetricSystem:
    """The matrix K with this `upper` triangle, and the `factor` of K + diag(`shifts`)."""

    upper: SparseMatrix
    shifts: jax.Array
    factor: Factor

    @classmethod
    def indefinite(cls, upper: SparseMatrix, shifts: jax.Array) -> Self:
        return cls(upper=upper, shifts=shifts, factor=factorise(upper, shifts, False))

    @classmethod
    def quasi_definite(cls, upper: SparseMatrix, shifts: jax.Array, is_tested: Any = False) -> Self:
        """The small `shifts` must make it so (Vanderbei, 1995). Without pivoting, a factor is
        stable only with large enough ones. So they grow if a pivot has the wrong sign, or if the
        factor `is_tested` on a generic vector and fails."""

        def attempt(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            left, own, _ = carry
            own = jnp.where(left == _MOST_ATTEMPTS, own, _GROWTH * own)
            fails = (factor := factorise(upper, own, True)).num_replaced > 0
            if is_tested is not False:
                fails = when(is_tested & ~fails, lambda: _is_unstable(upper, own, factor), fails)
            return jnp.where(fails, left - 1, 0), own, factor

        start = jnp.int32(_MOST_ATTEMPTS), shifts, blank_factor(upper, shifts)
        _, shifts, factor = lax.while_loop(lambda carry: carry[0] > 0, attempt, start)
        return cls(upper=upper, shifts=shifts, factor=factor)

    def solve(
        self, rhs: jax.Array, goal: Scalar = 0.0, is_checked: Any = True, share: float = 0
    ) -> jax.Array:
        """K⁻¹b, corrected until no residual exceeds `goal`, or their length is that `share` of b's.
        Unless it `is_checked`, the first residual is taken to be that of the shifts alone."""
        with jax.enable_x64(True):
            limits = jnp.asarray(goal, rhs.dtype), max(share, _BEST)
            return run_tight(_solve, self, rhs, limits, is_checked)


def _is_unstable(upper: SparseMatrix, shifts: jax.Array, factor: Factor) -> jax.Array:
    with jax.enable_x64(True):
        x = substitute(upper.pattern, factor, rhs := uneven_signs(shifts).astype(float))
        return ~(max_norm(symmetric_times(upper, x) + shifts * x - rhs) < 1)


def blank_factor(upper: SparseMatrix, shifts: jax.Array) -> Factor:
    """For a loop to begin with."""
    shapes = jax.eval_shape(functools.partial(factorise, keeps_signs=True), upper, shifts)
    return unset(shapes)


@jax.jit
def _solve(system: SymmetricSystem, rhs: jax.Array, limits: Any, is_checked: Any) -> jax.Array:
    target, (goal, share) = rhs.astype(float), limits
    x = substitute(system.upper.pattern, system.factor, target)
    is_due = (max_norm(system.shifts * x) > goal) | (system.factor.num_replaced > 0) | is_checked
    return when(is_due, lambda: _corrected(system, target, x, goal, share), x).astype(rhs.dtype)


def _corrected(
    system: SymmetricSystem, rhs: jax.Array, x: jax.Array, goal: Scalar, share: Scalar
) -> jax.Array:
    """By conjugate residuals (Eisenstat, Elman and Schultz, 1983), while they gain."""
    whole, residual = dot(rhs, rhs), rhs - symmetric_times(system.upper, x)

    def misses(residual: jax.Array) -> jax.Array:
        return (dot(residual, residual) > share**2 * whole) & (max_norm(residual) > goal)

    def correct(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        _, count, x, residual, earlier = carry

        def orthogonalise(k: jax.Array, new: jax.Array) -> jax.Array:
            old = get_row(earlier, k)
            return new - dot(new[1], old[1]) * old

        direction = substitute(system.upper.pattern, system.factor, residual)
        pair = jnp.stack([direction, symmetric_times(system.upper, direction)])
        pair = lax.fori_loop(np.int32(0), count, orthogonalise, pair)
        pair *= lax.rsqrt(dot(pair[1], pair[1]))
        step = dot(residual, pair[1])
        last, residual = dot(residual, residual), residual - step * pair[1]
        gains = dot(residual, residual) < _GAIN**2 * last
        goes_on = gains & misses(residual) & (count + 1 < _MOST_CORRECTIONS)
        x = jnp.where(gains, x + step * pair[0], x)
        return goes_on, count + 1, x, residual, set_row(earlier, count, pair)

    def iterate() -> jax.Array:
        earlier = unset(jax.ShapeDtypeStruct((_MOST_CORRECTIONS, 2, len(x)), x.dtype))
        start = True, np.int32(0), x, residual, earlier
        return lax.while_loop(lambda carry: carry[0], correct, start)[2]

    return when(misses(residual), iterate, x)
