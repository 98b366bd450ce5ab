"""Newton's method on the KKT equations, for an answer that a stiff penalty has left inexact.

Rounding x moves it across the constraints, which under the penalty ρ costs as much as √ρ times that
distance along them. The KKT equations hold no ρ. Nocedal and Wright (2006), section 18.1.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.constrained.common import ratio
from jaxopt_lectures.constrained.penalty.scaling import PenaltyScaling
from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.problem import Solution
from jaxopt_lectures.linalg.operators import solve_indefinite
from jaxopt_lectures.problems.constraints import Constraints
from jaxopt_lectures.problems.flat_problem import FlatProblem
from jaxopt_lectures.problems.lagrangian import KKTConditions
from jaxopt_lectures.pytrees.records import record
from jaxopt_lectures.tracing.linear_map import linear_map

_MOST_STEPS = 8
_ROUNDING = 4  # A step of so many machine epsilons is the last.


@record
class Refinement:
    """A flat point and its multipliers, and whether they meet the KKT conditions."""

    x: jax.Array
    multipliers: jax.Array
    has_converged: jax.Array


def refined(
    flat: FlatProblem, constraints: Constraints, near: Solution, scaling: PenaltyScaling
) -> Refinement:
    """On the constraints and bounds that have multipliers at `near`."""
    conditions, count = KKTConditions(flat.problem, near), flat.view.size
    sizes, rounding = scaling.sizes, _ROUNDING * flat.view.eps

    def newton(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        steps, z, first, _ = carry
        jacobian, residual = linear_map(conditions.residual, z), conditions.residual(z)
        step = solve_indefinite(jacobian, residual, conditions.is_equality, balanced=False)
        step = step.at[:count].multiply(conditions.is_free)
        length = ratio(jnp.abs(step[:count]), sizes)
        z = jnp.concatenate([flat.limits.clip((z - step)[:count]), (z - step)[count:]])
        return steps + 1, z, jnp.where(steps == 0, length, first), length

    unknown = jnp.full((), jnp.inf, sizes.dtype)
    _, z, first, last = lax.while_loop(
        lambda carry: (carry[0] < _MOST_STEPS) & (carry[3] > rounding),
        newton,
        (jnp.int32(0), conditions.unknowns, unknown, unknown),
    )
    x, multipliers = z[:count], z[count:]
    c = constraints(flat.parameters(x))
    is_slack = (multipliers == 0) & (c <= 0)
    has_right_set = jnp.all(constraints.is_equality | (multipliers > 0) | is_slack)
    has_settled = last <= jnp.maximum(first / 16, rounding)
    # The steps also vanish on a bound, or where a constraint has no slope.
    is_met = ratio(constraints.violations(c), scaling.c) <= tolerances.ACCEPTABLE_ERROR(
        flat.view.eps
    )
    has_converged = has_right_set & has_settled & is_met
    return Refinement(x=x, multipliers=multipliers, has_converged=has_converged)
