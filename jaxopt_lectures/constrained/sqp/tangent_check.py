"""Tells a solution from a saddle, or from the floor of a valley, where SQP's Hessian cannot.

It is the smooth solvers' check of Newton's step, for the Lagrangian along the active constraints.
Nocedal and Wright (2006), sections 12.5 and 15.3.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.constrained.sqp.model import Evaluation, NonlinearProgram
from jaxopt_lectures.constrained.sqp.subproblem import ActiveSet
from jaxopt_lectures.core import tolerances
from jaxopt_lectures.linalg.products import dot, matvec, max_norm, outer, vecmat
from jaxopt_lectures.pytrees.records import record
from jaxopt_lectures.pytrees.trees import get_row, select, when
from jaxopt_lectures.smooth.geometry import Iterate
from jaxopt_lectures.smooth.termination.conjugate_directions import ConjugateAxes
from jaxopt_lectures.smooth.termination.newton_check import NewtonCheck

_SHORTEST = 1e-6  # Of Newton's step, the least part that is tried.
_STILL_STEEP = 0.1  # Of a slope, the part that shows that it has not been passed.


@record
class TangentCheck:
    """What the probes found.

    Attributes:
        step: Newton's, along the active constraints.
        promises_fall: Whether that should gain more than rounding.
        has_fallen: Whether it did, or a part of it. `there` is where.
    """

    is_concave: jax.Array
    step: jax.Array
    promises_fall: jax.Array
    has_fallen: jax.Array
    there: Evaluation
    num_evals: jax.Array

    @classmethod
    def none(cls, here: Evaluation) -> "TangentCheck":
        no = jnp.array(False)
        return cls(
            is_concave=no,
            step=jnp.zeros_like(here.x),
            promises_fall=no,
            has_fallen=no,
            there=here,
            num_evals=jnp.int32(0),
        )


@record
class _Progress:
    """The next evaluation is at `offset`. Once the probes are over, that is `alpha` of the step."""

    found: TangentCheck
    check: NewtonCheck
    offset: jax.Array
    alpha: jax.Array


def check_tangents(
    nlp: NonlinearProgram,
    here: Evaluation,
    multipliers: jax.Array,
    active: ActiveSet,
    typical_size: jax.Array,
    stops_if_concave: jax.Array,
) -> TangentCheck:
    """Probe along conjugate tangents, and then backtrack along Newton's step."""
    x, eps, one = here.x, nlp.eps, jnp.ones((), here.x.dtype)
    scale, slope = jnp.abs(x) + typical_size, here.lagrangian_gradient(one, multipliers)
    # At a cusp the multipliers grow without limit, and the model's units hide that a bound holds.
    small = tolerances.NEGLIGIBLE_SLOPE(eps) * max_norm(here.gradient * scale)
    is_free = (active.sides == 0) & ~(nlp.box.blocks(x, -slope) & (abs(slope) * scale > small))

    def lagrangian(point: Evaluation) -> Iterate:
        gradient = point.lagrangian_gradient(one, multipliers) * is_free
        value = point.value.astype(x.dtype) + dot(multipliers, point.c)
        return Iterate(x=point.x, value=value, gradient=gradient, optimality=one)

    origin = lagrangian(here)
    value_size = abs(origin.value) + dot(
        jnp.abs(multipliers), matvec(jnp.abs(here.jacobian), jnp.abs(x))
    )

    def advance(last: _Progress) -> _Progress:
        there = nlp.evaluate(x + last.offset)
        probed = select(jnp.any(there.x != x), lagrangian(there), origin)
        check, measured = last.check.after(origin, probed, scale, eps, last.found.num_evals)
        model = check.directions.model
        is_concave = measured.is_concave & stops_if_concave
        # Along a flat direction, the slope's rounding promises a fall far beyond the bounds.
        most_fall = dot(jnp.abs(origin.gradient), jnp.abs(nlp.box.clip(x + model.step) - x))
        is_real = check.is_real(value_size, eps) & (most_fall > 8 * check.noise(value_size, eps))
        is_real &= ~is_concave
        found = replace(last.found, is_concave=is_concave, step=model.step, promises_fall=is_real)
        probing = _Progress(
            found=found,
            check=replace(check, is_under_way=~measured.is_last & ~is_concave),
            offset=jnp.where(measured.is_last, model.step, measured.next_probe),
            alpha=last.alpha,
        )
        least = jnp.maximum(last.alpha * last.check.fall / 8, last.check.noise(value_size, eps))
        has_fallen = there.is_finite & (origin.value - probed.value > least)
        found = replace(last.found, has_fallen=has_fallen, there=there)
        searching = replace(last, found=found, offset=last.offset / 4, alpha=last.alpha / 4)
        new = select(last.check.is_under_way, probing, searching)
        return replace(new, found=replace(new.found, num_evals=last.found.num_evals + 1))

    def goes_on(now: _Progress) -> jax.Array:
        could_show = now.alpha * now.check.fall > now.check.noise(value_size, eps)
        searches = could_show & ~now.found.is_concave & ~now.found.has_fallen
        return now.check.is_under_way | (searches & (now.alpha > _SHORTEST))

    inward = jnp.where(x - nlp.box.lower > nlp.box.upper - x, -one, one) * is_free
    tangents = _tangents(inward * tolerances.NEAREST_PROBE(eps) * scale, here, active, eps)
    axes = replace(ConjugateAxes.begin(x)[0], directions=tangents)
    check = replace(
        NewtonCheck.blank(x, most_axes=x.size),
        directions=axes,
        value_noise=0 * one,
        is_under_way=jnp.array(True),
    )
    start = _Progress(found=TangentCheck.none(here), check=check, offset=tangents[0], alpha=one)
    return lax.while_loop(goes_on, advance, start).found


def check_edges(
    nlp: NonlinearProgram,
    here: Evaluation,
    multipliers: jax.Array,
    typical_size: jax.Array,
    is_due: jax.Array,
) -> TangentCheck:
    """Probe inward from the bounds that variables are at, although their slopes lead away.

    A huge curvature can make such a slope look like rounding, and yet vanish a little farther in,
    as that of x·log x does.
    """
    x, one, none = here.x, jnp.ones((), here.x.dtype), TangentCheck.none(here)
    slope = here.lagrangian_gradient(one, multipliers)
    terms = jnp.abs(here.gradient) + vecmat(jnp.abs(multipliers), jnp.abs(here.jacobian))
    offset = -jnp.sign(slope) * tolerances.FINITE_DIFFERENCE(nlp.eps) * typical_size
    is_at_edge = nlp.box.clip(x - offset) != x - offset
    offset *= is_at_edge & (jnp.abs(slope) > tolerances.NEGLIGIBLE_SLOPE(nlp.eps) * terms)

    def probe() -> TangentCheck:
        there = nlp.evaluate(x + offset)
        onward = there.lagrangian_gradient(one, multipliers) / slope
        falls = there.is_finite & jnp.any((there.x != x) & (onward > _STILL_STEEP))
        return replace(none, has_fallen=falls, there=there, num_evals=jnp.int32(1))

    return when(is_due & jnp.any(offset != 0), probe, none)


def _tangents(lengths: jax.Array, here: Evaluation, active: ActiveSet, eps: float) -> jax.Array:
    """The axes, a row each. Every active constraint eliminates one, which leaves a row of zeros."""

    def eliminate(rows: jax.Array, normal: jax.Array) -> tuple[jax.Array, None]:
        rates = matvec(rows, normal)
        pivot = jnp.argmax(jnp.abs(rates))
        rate, row = get_row((rates, rows), pivot)
        is_independent = abs(rate) > tolerances.HALF_THE_DIGITS(eps) * max_norm(normal * lengths)
        return rows - outer(jnp.where(is_independent, rates / rate, 0), row), None

    return lax.scan(eliminate, jnp.diag(lengths), here.jacobian * active.rows[:, None])[0]
