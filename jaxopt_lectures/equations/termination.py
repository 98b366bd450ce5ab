"""When a residual is zero as far as the dtype can tell, and the status that follows."""

import jax
import jax.numpy as jnp

from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.solver import Method
from jaxopt_lectures.core.status import Status, first_that_holds
from jaxopt_lectures.linalg.products import max_norm, or_one

ROUNDING = 4  # Machine epsilons.
_NOISE_MARGIN = 8
_PATIENCE = 10  # Steps of a fixed-point iteration without a lower residual.


def typical_size(x0: jax.Array) -> jax.Array:
    """The size that each variable counts as having near zero."""
    return jnp.minimum(or_one(jnp.abs(x0)), 1)


def resolution(x: jax.Array, typical: jax.Array, eps: float) -> jax.Array:
    """The least change of each variable that matters. A solution at zero would have none."""
    return eps * (jnp.abs(x) + eps * typical)


def status_of(
    method: Method,
    optimality: jax.Array,
    num_steps: jax.Array | int,
    *,
    is_solution: jax.Array | bool,
    is_stuck: jax.Array | bool = False,
    not_finite: jax.Array | bool = False,
    is_infeasible: jax.Array | bool = False,
) -> jax.Array:
    """A point that `is_solution` to working precision may still miss the user's `tol`."""
    return first_that_holds(
        (is_infeasible, Status.INFEASIBLE),
        (not_finite, Status.NOT_FINITE),
        (is_solution if method.tol is None else optimality <= method.tol, Status.CONVERGED),
        (is_stuck, Status.STALLED),
        (num_steps >= method.max_steps, Status.MAX_STEPS),
    )


def is_short_move(
    move: jax.Array,
    x: jax.Array,
    typical: jax.Array,
    slopes: tuple[jax.Array, jax.Array],
    eps: float,
) -> jax.Array:
    """Whether the equations are all but linear over it. A start may be small by chance, so a move
    that is short only beside 1 counts too, if their `slopes` at its two ends agree."""
    short = tolerances.NO_MOVE(eps)
    agree = max_norm(slopes[1] - slopes[0]) <= short * max_norm(slopes[0])
    return max_norm(move / (jnp.abs(x) + jnp.where(agree, 1, typical))) <= short


def noise_shown(change: jax.Array, first_slope: jax.Array, last_slope: jax.Array) -> jax.Array:
    """The part of each equation's `change` over a step that its slopes at the two ends cannot
    explain. Over a short step, that is its rounding error."""
    unexplained = jnp.abs(change - (first_slope + last_slope) / 2)
    return jnp.fmax(unexplained - jnp.abs(last_slope - first_slope), 0)


def is_root(
    f: jax.Array, rounding: jax.Array, noise: jax.Array, first_terms: jax.Array, eps: float
) -> jax.Array:
    """Whether each equation is within the effect of `rounding` x, and its own `noise`.

    This is the backward error of Oettli and Prager (1964), so it depends on no units.
    """
    terms = first_terms + rounding / eps
    credible = jnp.minimum(_NOISE_MARGIN * noise, tolerances.CREDIBLE_NOISE(eps) * terms)
    return jnp.all(jnp.abs(f) <= ROUNDING * rounding + credible)


def is_underflowing(f: jax.Array) -> jax.Array:
    """Whether f is about to round to zero, as it also does along an asymptote such as exp(−x)."""
    limits = jnp.finfo(f.dtype)
    return (max_norm(f) > 0) & (max_norm(f) < limits.tiny / limits.eps)


def is_continuous(
    gap: jax.Array, wider_gap: jax.Array, first_gap: jax.Array, eps: float
) -> jax.Array:
    """Whether the `gap` between the values at the ends of the narrowest bracket shows a root.

    It has then shrunk with the bracket, or is rounding. At a jump it stays, and at a pole it grows.
    """
    is_rounding = (gap <= tolerances.BRACKET_NOISE(eps) * first_gap) & (gap <= 16 * wider_gap)
    return jnp.isfinite(gap) & ((gap <= wider_gap / 2) | is_rounding)


def credible_residual(x0: jax.Array, first_residual: jax.Array, eps: float) -> jax.Array:
    """The most that may pass for rounding. Iterates that drift away must not earn more by their
    own size, or x + 1 would have a fixed point."""
    fallen = tolerances.FALLEN_RESIDUAL(eps) * first_residual
    return fallen + tolerances.MAP_ROUNDING(eps) * max_norm(x0)


def fixed_point_verdict(
    x: jax.Array,
    residual: jax.Array,
    typical: jax.Array,
    stagnant_steps: jax.Array,
    credible: jax.Array,
    eps: float,
) -> tuple[jax.Array, jax.Array]:
    """Whether x is a fixed point to rounding; and whether more steps would not improve on that.

    An entry of the map may sum terms as large as the largest variable. So the residual is held to
    the rounding of that, and each entry to half its own digits unless it has ceased to fall.
    """
    least, size = resolution(x, typical, eps), max_norm(residual)
    is_sharp = size <= ROUNDING * jnp.max(least)
    is_sharp &= jnp.all(tolerances.HALF_THE_DIGITS(eps) * jnp.abs(residual) <= least)
    is_level = size <= tolerances.MAP_ROUNDING(eps) * jnp.max(jnp.abs(x) + typical)
    is_level &= stagnant_steps >= _PATIENCE
    return (is_sharp | is_level) & (size <= credible), is_level
