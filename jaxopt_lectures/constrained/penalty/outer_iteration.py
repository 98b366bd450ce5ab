"""One inner minimisation of a penalty method, and how it went."""

import jax
import jax.numpy as jnp

from jaxopt_lectures.constrained.common import ratio
from jaxopt_lectures.constrained.penalty.scaling import PenaltyScaling
from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.solver import is_running
from jaxopt_lectures.core.status import Status
from jaxopt_lectures.linalg.products import max_norm, or_one
from jaxopt_lectures.problems.constraints import Constraints
from jaxopt_lectures.problems.feasible_set import FeasibleSet
from jaxopt_lectures.problems.flat_problem import FlatProblem
from jaxopt_lectures.problems.function_problem import FunctionProblem
from jaxopt_lectures.problems.lagrangian import Lagrangian
from jaxopt_lectures.pytrees.records import record
from jaxopt_lectures.smooth.state import DescentState

_PROGRESS = 0.25  # The part of its error that an outer iteration may leave.


@record
class OuterIteration:
    """Its penalties are `penalty`·f/c², in the units of the `scaling`.

    Attributes:
        anchor: Where it began, with a gradient of size `first_gradient`.
        error: What it must improve on.
        follows_full_solve: Whether the one before ran its inner solver to the end.
        stiffening: By how much its penalties exceed the last ones; infinite after a setback.
    """

    multipliers: jax.Array
    penalty: jax.Array
    scaling: PenaltyScaling
    anchor: jax.Array
    first_gradient: jax.Array
    error: jax.Array
    follows_full_solve: jax.Array
    stiffening: jax.Array

    @property
    def penalties(self) -> jax.Array:
        return self.penalty * (self.scaling.f / self.scaling.c) / self.scaling.c

    def problem(self, original: FunctionProblem) -> Lagrangian:
        return Lagrangian.of(original, self.multipliers, self.penalties)


class InnerProgress:
    """Where the `inner` solver is in an outer iteration.

    Attributes:
        multipliers: Those for which the inner gradient is the Lagrangian's.
        error: The relative violation, or slack in an inequality that has a multiplier.
        slope: The Lagrangian's free gradient, relative to its terms.
        moved: How far x is from the anchor, relative to its size.
    """

    def __init__(
        self,
        flat: FlatProblem,
        constraints: Constraints,
        outer: OuterIteration,
        inner: DescentState,
    ) -> None:
        self.outer, self.inner, self.eps = outer, inner, flat.view.eps
        self.x = flat.view.ravel(inner.x) if inner.free is None else inner.free
        self.c, scaling, equal = inner.aux.c, outer.scaling, constraints.is_equality
        estimates = outer.multipliers + outer.penalties * self.c
        self.multipliers = jnp.where(equal, estimates, jnp.maximum(estimates, 0))
        effective = jnp.where(
            equal, self.c, jnp.maximum(self.c, -outer.multipliers / outer.penalties)
        )
        self.error = max_norm(effective / scaling.c)
        self.violations = constraints.violations(self.c)
        self.optimality = constraints.optimality(self.c, self.multipliers, inner.optimality)
        self.point = FeasibleSet(flat).point(self.x, inner.value, inner.gradient, inner.aux)
        terms = scaling.f + max_norm(self.multipliers * scaling.lengths)
        self.slope = max_norm(self.point.gradient * scaling.sizes) / terms
        self.moved = ratio(jnp.abs(self.x - outer.anchor), scaling.sizes)

    def ended(self, status: Status) -> jax.Array:
        return self.inner.status == status.value

    @property
    def is_feasible(self) -> jax.Array:
        growth = jnp.maximum(max_norm(self.x / or_one(self.outer.scaling.sizes)), 1)
        error = ratio(self.violations, self.outer.scaling.c * growth)
        return error <= tolerances.ACCEPTABLE_ERROR(self.eps)

    @property
    def penalty_dominates(self) -> jax.Array:
        return self.outer.penalty >= tolerances.DOMINANT_PENALTY(self.eps)

    @property
    def is_trapped(self) -> jax.Array:
        """Whether x seems to be a stationary point of the violation, outside the constraints."""
        stays_put = self.is_stagnant & (self.moved < tolerances.NO_MOVE(self.eps))
        return self.penalty_dominates & stays_put & ~self.is_feasible

    @property
    def has_escaped(self) -> jax.Array:
        """Whether the penalty was too weak to keep the run near the constraints."""
        before = jnp.maximum(self.outer.error, 1)
        left_domain = ~is_running(self.inner) & ~(self.slope <= 1) & (self.error > before)
        return self.ended(Status.UNBOUNDED) | (self.error > 1e3 * before) | left_domain

    @property
    def has_progressed(self) -> jax.Array:
        return self.error <= _PROGRESS * self.outer.error

    @property
    def is_stagnant(self) -> jax.Array:
        return self.outer.follows_full_solve & (self.error >= self.outer.error / 2)

    @property
    def is_accurate(self) -> jax.Array:
        """Whether the gradient is too small to change `error` much, and far below its start."""
        return (self.slope <= self.error / 2) & (
            self.inner.optimality <= self.outer.first_gradient / 10
        )
