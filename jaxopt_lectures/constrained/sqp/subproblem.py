"""The minimum of an SQP model, as a convex QP that always has a solution."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxopt_lectures.conic.interior_point import InteriorPoint
from jaxopt_lectures.conic.quadratic import QuadraticProgram
from jaxopt_lectures.constrained.sqp.model import QuadraticModel
from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.solver import has_halted
from jaxopt_lectures.drivers.derivatives.implicit import implied, solution_in
from jaxopt_lectures.drivers.loop import Progress, Task
from jaxopt_lectures.linalg.cholesky import solve_positive_definite
from jaxopt_lectures.linalg.products import gram, matvec, max_norm, norm, or_one, vecmat
from jaxopt_lectures.linalg.shifted import shift_until_definite
from jaxopt_lectures.linalg.symmetric import decouple
from jaxopt_lectures.linalg.tolerances import eps_of
from jaxopt_lectures.problems.bounds import Bounds
from jaxopt_lectures.pytrees.records import record
from jaxopt_lectures.pytrees.trees import constant

_QP_STEPS = 40


@record
class ActiveSet:
    """The `rows` that hold as equalities; and −1, 0 or 1 for each variable's bound."""

    rows: jax.Array
    sides: jax.Array


@record
class QPStep:
    """The step `d` leaves the model's constraints broken by `violation_left`. H got the `shift`.
    It `is_damped` if it falls short of Newton's, by that or because H is all but singular."""

    d: jax.Array
    multipliers: jax.Array
    active: ActiveSet
    violation_left: jax.Array
    shift: jax.Array
    is_damped: jax.Array


def on_bounds(model: QuadraticModel, sides: jax.Array, d: jax.Array) -> jax.Array:
    return jnp.where(sides < 0, model.lower, jnp.where(sides > 0, model.upper, d))


def elastic(
    model: QuadraticModel, elastic_weight: jax.Array, shift: jax.Array, damping: jax.Array
) -> QPStep:
    """Elastic mode: Nocedal and Wright (2006), section 18.3, with the largest violation as the
    penalty. The relaxed model's minimum is the model's own, if that has modest multipliers."""
    H, shift = _convexified(model, shift, damping)
    relaxed = replace(model, H=H).relaxed(elastic_weight)
    size, lower, upper = len(model.g), relaxed.lower, relaxed.upper
    bounds = Bounds(lower, upper if model.has_bounds else None)
    program = QuadraticProgram(relaxed.H, relaxed.g, G=relaxed.J, h=-relaxed.c, bounds=bounds)
    task = Task(problem=constant(program), x0=None, solver=InteriorPoint(max_steps=_QP_STEPS))

    def step(progress: Progress) -> Progress:
        progress = task.stepped(progress)
        return task.judged_if(progress, has_halted(progress.state))

    # The derivative of the outer steps needs that of this solution, and not of the way to it.
    run = task.report(jax.lax.while_loop(task.goes_on, step, task.begin()))
    found = implied(program, solution_in(run))

    # Of each slack and its multiplier, the smaller stands for zero.
    x, m = found.x, found.multipliers
    sides = jnp.where(m.lower > x - lower, -1, jnp.where(m.upper > upper - x, 1, 0))
    sides = jnp.where(lower == upper, -1, sides).astype(jnp.int8)
    z, violation_left = model.net(m.ineq), x[size] - lower[size]
    slack = violation_left - model.c - matvec(model.J, x[:size])
    rows = model.is_equality | (z > slack)
    return QPStep(
        d=on_bounds(model, sides[:size], x[:size]),
        multipliers=jnp.where(rows, z, 0),
        active=ActiveSet(rows=rows, sides=sides[:size]),
        violation_left=jnp.where(m.lower[size] > 1e-3 * elastic_weight, 0, violation_left),
        shift=shift,
        is_damped=shift > 0,
    )


def tripling_from(damping: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """How a shift of the Hessian grows."""
    return lambda shift: jnp.maximum(3 * shift, damping)


def _convexified(
    model: QuadraticModel, shift: jax.Array, damping: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """H + δI, and δ: `shift` if that makes it definite, and otherwise `damping` or more."""
    identity = jnp.eye(len(model.g), dtype=model.g.dtype)
    H = decouple(model.H, model.lower == model.upper)

    def factorise(shift: jax.Array) -> tuple[None, jax.Array]:
        # With half the shift, so that the whole leaves a margin.
        return None, solve_positive_definite(H + shift / 2 * identity, model.g)[1]

    limit = 4 * len(H) * max_norm(H) + damping
    shift = shift_until_definite(factorise, None, shift, tripling_from(damping), limit)[0]
    return H + shift * identity, shift


def _free_part(model: QuadraticModel, active: ActiveSet) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Aᵀ for the active rows and free variables, with rows of length 1; those lengths; and AᵀA."""
    columns = model.J.T * active.rows * (active.sides == 0)[:, None]
    lengths = or_one(norm(columns, axis=0))
    ridge = tolerances.NORMAL_RIDGE(eps_of(lengths)) * jnp.eye(len(columns), dtype=lengths.dtype)
    return columns / lengths, lengths, gram(columns / lengths) + ridge


def least_squares_multipliers(
    model: QuadraticModel, active: ActiveSet, slope: jax.Array
) -> jax.Array:
    """The change of the active multipliers that leaves least of the Lagrangian's `slope`."""
    columns, lengths, normal = _free_part(model, active)
    return (
        -vecmat(solve_positive_definite(normal, slope * (active.sides == 0))[0], columns) / lengths
    )


def second_order_correction(
    model: QuadraticModel, active: ActiveSet, excess: jax.Array
) -> jax.Array:
    """The shortest move of the free variables that takes `excess` off the active constraints."""
    columns, lengths, normal = _free_part(model, active)
    return -solve_positive_definite(normal, matvec(columns, excess / lengths))[0]
