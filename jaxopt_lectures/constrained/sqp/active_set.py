"""Newton's step on an active set. Where a guess of that set is nearly right, it spares the QP."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.constrained.sqp.model import QuadraticModel
from jaxopt_lectures.constrained.sqp.subproblem import (
    ActiveSet,
    QPStep,
    elastic,
    on_bounds,
    tripling_from,
)
from jaxopt_lectures.core import tolerances
from jaxopt_lectures.linalg.products import dot, gram, matvec, max_norm, vecmat
from jaxopt_lectures.linalg.shifted import TriangularFactor, shift_until_definite, triangular_factor
from jaxopt_lectures.linalg.symmetric import decouple
from jaxopt_lectures.pytrees.records import record
from jaxopt_lectures.pytrees.trees import select, when

_PASSES = 4  # Of the method of multipliers. Each gains a factor of about γ.
_GUESSES = 4
_ROUNDING = 16  # In machine epsilons.


@record
class StepControls:
    """What earlier steps suggest for this one, in the model's units.

    Attributes:
        elastic_weight: Of the violation.
        damping: The first shift to try, if H needs one.
        radius: How far the model is likely to hold.
        tries_newton: If not, the step is the convex QP's alone, with a shift of at least `damping`.
        is_elastic: Whether the constraints are likely to be inconsistent.
    """

    elastic_weight: jax.Array
    damping: jax.Array
    radius: jax.Array
    tries_newton: jax.Array
    is_elastic: jax.Array


def _factor(model: QuadraticModel, active: ActiveSet, shift: jax.Array | float) -> TriangularFactor:
    """That of H + γAᵀA, which exists if H is positive definite along the constraints."""
    eps, identity = model.eps, jnp.eye(len(model.g), dtype=model.g.dtype)
    matrix = (
        model.H
        + tolerances.ACTIVE_SET_WEIGHT(eps) * gram(model.J.T * active.rows)
        + shift * identity
    )
    return triangular_factor(decouple(matrix * (1 + _ROUNDING * eps * identity), active.sides != 0))


def _newton(model: QuadraticModel, active: ActiveSet, damping: jax.Array) -> QPStep:
    """Newton's step, by the method of multipliers, to which dependent rows do no harm.

    If H is not definite along the constraints, it gets a shift that grows from `damping`.
    """

    def factorise(shift: jax.Array) -> tuple[jax.Array, jax.Array]:
        factor = _factor(model, active, shift)
        return factor.matrix, factor.exists

    grow, limit = tripling_from(damping), 1e3 / model.eps
    shift, matrix = shift_until_definite(
        factorise, model.H, 0 * damping, grow, limit, with_margin=True
    )
    factor, at_bound = TriangularFactor.of_factor(matrix), active.sides != 0
    gamma = tolerances.ACTIVE_SET_WEIGHT(model.eps) * active.rows.astype(model.c.dtype)

    def improve(_: Any, guess: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        d, multipliers, _ = guess
        c = model.c + matvec(model.J, d)
        gradient = _slope(model, d, multipliers + gamma * c, shift)
        move = -factor.backward(factor.forward(jnp.where(at_bound, 0, gradient)))
        return d + move, multipliers + gamma * (c + matvec(model.J, move)), move

    first = on_bounds(model, active.sides, jnp.zeros_like(model.g)), jnp.zeros_like(model.c)
    d, multipliers, last = lax.fori_loop(0, _PASSES, improve, (*first, first[0]))
    missed = max_norm(active.rows * (model.c + matvec(model.J, d)))
    is_damped = (shift > 0) | (2 * _PASSES * max_norm(last) > max_norm(d))
    return QPStep(
        d=d,
        multipliers=multipliers,
        active=active,
        violation_left=missed,
        shift=shift,
        is_damped=is_damped,
    )


def _slope(
    model: QuadraticModel, d: jax.Array, multipliers: jax.Array, shift: jax.Array
) -> jax.Array:
    return model.g + vecmat(d, model.H) + shift * d + vecmat(multipliers, model.J)


def _meets_constraints(model: QuadraticModel, step: QPStep) -> jax.Array:
    """Whether Newton's step met its constraints."""
    return (
        step.violation_left
        <= tolerances.HALF_THE_DIGITS(model.eps) * max_norm(step.d) + _ROUNDING * model.eps
    )


def _revised(model: QuadraticModel, step: QPStep) -> ActiveSet:
    """With the constraints that `step` breaks, and without those that pull the wrong way."""
    tiny, sides, d = _ROUNDING * model.eps, step.active.sides, step.d
    broken = model.c + matvec(model.J, d) > model.eps + tiny * max_norm(d)
    rows = model.is_equality | jnp.where(step.active.rows, step.multipliers >= -tiny, broken)
    pushes = (sides * _slope(model, d, step.multipliers, step.shift) <= tiny) | (
        model.lower == model.upper
    )
    crossed = (d > model.upper + tiny).astype(sides.dtype) - (d < model.lower - tiny)
    return ActiveSet(rows=rows, sides=jnp.where(sides == 0, crossed, sides * pushes))


def _is_downhill(model: QuadraticModel, d: jax.Array, elastic_weight: jax.Array) -> jax.Array:
    return dot(model.g, d) <= elastic_weight * model.violation(
        model.c
    ) + _ROUNDING * model.eps * max_norm(d)


def _from_guess(
    model: QuadraticModel, active: ActiveSet, controls: StepControls
) -> tuple[QPStep, jax.Array]:
    """Newton's step after a few revisions of the `active` set, and whether it solves the model."""

    def attempt(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        count, active, _, _ = carry
        step = _newton(model, active, controls.damping)
        revised, is_feasible = _revised(model, step), _meets_constraints(model, step)
        same = jnp.all(revised.rows == active.rows) & jnp.all(revised.sides == active.sides)
        modest = jnp.sum(jnp.abs(step.multipliers)) <= controls.elastic_weight
        is_right = (
            is_feasible & same & modest & _is_downhill(model, step.d, controls.elastic_weight)
        )
        count = jnp.where(is_feasible & ~same, count + 1, _GUESSES)
        return count, revised, replace(step, violation_left=0 * step.violation_left), is_right

    zero = jnp.zeros_like(controls.damping)
    none = QPStep(
        d=model.g,
        multipliers=model.c,
        active=active,
        violation_left=zero,
        shift=zero,
        is_damped=zero > 0,
    )
    start = (
        jnp.where(controls.tries_newton & ~controls.is_elastic, 0, _GUESSES),
        active,
        none,
        jnp.array(False),
    )
    return lax.while_loop(lambda carry: carry[0] < _GUESSES, attempt, start)[2:]


def _extended(model: QuadraticModel, step: QPStep, controls: StepControls) -> QPStep:
    """`step`, and then on along its active set for as long as the true model falls.

    The shift that makes H convex would otherwise keep steps short just where H curves downward.
    Trust-region methods follow negative curvature likewise: Nocedal and Wright (2006), chapter 4.
    """
    relaxed, count = model.relaxed(controls.elastic_weight), model.num_equalities
    d = jnp.append(step.d, step.violation_left - model.violation(model.c))
    room = jnp.concatenate(
        [-relaxed.c - matvec(relaxed.J, d), d - relaxed.lower, relaxed.upper - d]
    )
    z, level = model.both_ways(step.multipliers), step.violation_left == 0
    rows = jnp.concatenate([step.active.rows, step.active.rows[:count]])
    rows &= level | (z > room[: len(z)])
    active = ActiveSet(rows=rows, sides=jnp.append(step.active.sides, -level.astype(jnp.int8)))
    slope = relaxed.g + vecmat(d, relaxed.H)
    face = replace(relaxed, g=slope, c=0 * z, lower=0 * d, upper=0 * d)
    along_face = _newton(face, active, controls.damping)

    rates = jnp.concatenate([matvec(relaxed.J, along_face.d) * ~rows, -along_face.d, along_face.d])
    fall, curvature = -dot(slope, along_face.d), dot(along_face.d, vecmat(along_face.d, relaxed.H))
    length = jnp.min(jnp.where(rates > 0, room / rates, jnp.inf))
    length = jnp.minimum(length, jnp.where(curvature > 0, fall / curvature, jnp.inf))
    length = jnp.maximum(jnp.minimum(length, controls.radius / max_norm(along_face.d[:-1])), 0)
    onward = replace(
        step,
        d=step.d + length * along_face.d[:-1],
        violation_left=jnp.maximum(step.violation_left + length * along_face.d[-1], 0),
    )
    helps = (
        (fall > 0)
        & (length < jnp.inf)
        & _meets_constraints(face, along_face)
        & _is_downhill(model, onward.d, controls.elastic_weight)
    )
    return select(helps, onward, step)


def solve_subproblem(model: QuadraticModel, guess: ActiveSet, controls: StepControls) -> QPStep:
    """The step of SQP."""
    step, is_right = _from_guess(model, guess, controls)
    least_shift = jnp.where(controls.tries_newton, 0, controls.damping)
    step = when(
        ~is_right,
        lambda: elastic(model, controls.elastic_weight, least_shift, controls.damping),
        step,
    )
    step = when(
        controls.tries_newton & (step.shift > 0), lambda: _extended(model, step, controls), step
    )
    multipliers = jnp.where(model.is_equality, step.multipliers, jnp.maximum(step.multipliers, 0))
    return replace(step, multipliers=multipliers)
