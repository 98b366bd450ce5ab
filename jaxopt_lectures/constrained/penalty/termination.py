"""When an outer iteration of a penalty method ends, and when the whole run does."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxopt_lectures.constrained.common import (
    InfeasibilityEvidence,
    guarded,
    ratio,
)
from jaxopt_lectures.constrained.penalty.outer_iteration import InnerProgress
from jaxopt_lectures.constrained.penalty.refinement import Refinement
from jaxopt_lectures.constrained.penalty.scaling import PenaltyScaling
from jaxopt_lectures.constrained.penalty.state import PenaltyState
from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.solver import Method, is_running
from jaxopt_lectures.core.status import Status, first_that_holds
from jaxopt_lectures.linalg.products import dot, max_norm
from jaxopt_lectures.linalg.tolerances import Tolerance

_PATIENCE = 3  # See `OuterIteration.num_repeats`.
MILD_PENALTY = 100.0
_LEAST_EXTENT = 64  # In machine epsilons. The dtype cannot place x within a smaller problem.
_COARSE = 1e-3  # The errors for x's own sizes must be below this, in any precision.


@dataclasses.dataclass(frozen=True)
class Verdict:
    """On an outer iteration.

    Attributes:
        at_limit: Whether the constraints hold as well as they are going to.
        is_too_stiff: Whether they do, but the inner solver could not reach a stationary point.
        blurs_x: Whether only a mild penalty would let it.
        num_repeats: As in `OuterIteration`.
        refinement: What to end with, if it has converged.
    """

    status: jax.Array
    at_limit: jax.Array
    is_too_stiff: jax.Array
    blurs_x: jax.Array
    num_repeats: jax.Array
    refinement: Refinement


@dataclasses.dataclass(frozen=True)
class PenaltyTermination:
    """The tests of a `method` that aims at the relative error `goal`."""

    method: Method
    goal: Tolerance
    updates_multipliers: bool

    def _goal(self, now: InnerProgress) -> jax.Array | float:
        """Without multipliers it lies far above rounding, so it must not grow with the origin."""
        if self.updates_multipliers:
            return self.goal(now.eps)
        return self.goal(now.eps) * now.extent

    def _blurs_x(self, now: InnerProgress) -> jax.Array:
        """Whether the penalty hides the solution: see `refinement`."""
        return now.outer.penalty > now.extent**2 / (16 * now.eps)

    def _within_tol(self, now: InnerProgress) -> jax.Array | bool:
        return self.method.tol is not None and now.optimality <= self.method.tol

    def first_status(self, now: InnerProgress) -> jax.Array:
        return first_that_holds(
            (now.ended(Status.NOT_FINITE) | now.ended(Status.INFEASIBLE), now.inner.status),
            (self._within_tol(now), Status.CONVERGED),
            (self.method.max_steps == 0, Status.MAX_STEPS),
        )

    def status_after_step(self, state: PenaltyState, now: InnerProgress) -> jax.Array:
        return first_that_holds(
            (self._within_tol(now), Status.CONVERGED),
            (~is_running(state), state.status),
            (state.num_steps >= self.method.max_steps, Status.MAX_STEPS),
        )

    def ends_outer_iteration(self, now: InnerProgress) -> jax.Array:
        """One that makes progress may end before its inner solver, unless it could be the last."""
        early = now.is_accurate & now.has_progressed & (now.error > self._goal(now))
        is_long = now.inner.num_steps >= 500 + 10 * len(now.x) ** 0.5
        is_over = ~is_running(now.inner) | early | is_long
        if self.method.tol is not None:
            return is_over & (now.optimality > self.method.tol)
        return is_over | self._is_stationary(now)

    def _is_stationary(self, now: InnerProgress) -> jax.Array:
        """A stiff penalty makes any point near the constraints look stationary to the inner solver,
        so the gradient must be small too.

        The gradient of so stiff a function can grow again while its value stays within rounding.
        So an outer iteration that repeats a finished one need not run to its end.
        """
        is_repeat = (now.outer.num_repeats > 0) & (not self.updates_multipliers)
        is_small = now.slope <= tolerances.NEGLIGIBLE_SLOPE(now.eps)
        return (now.ended(Status.CONVERGED) | is_repeat) & is_small

    def _is_at_limit(
        self, state: PenaltyState, now: InnerProgress, own_scaling: PenaltyScaling
    ) -> jax.Array:
        # λᵀc is the error of the value. It shows a violation that the scaling makes look small.
        gap = ratio(dot(abs(now.multipliers), abs(now.c)), _value_scale(state, now))
        hidden = jnp.minimum(gap, now.error * tolerances.HIDDEN_VIOLATION(now.eps))
        error = guarded(
            jnp.maximum(now.error, hidden), ratio(now.violations, state.largest_c), now.eps
        )
        at_goal = (error <= self._goal(now)) & (self.method.tol is None)
        at_goal |= now.error <= 16 * now.eps
        is_acceptable = error <= tolerances.ACCEPTABLE_ERROR(now.eps)
        if self.updates_multipliers:
            is_acceptable &= now.error <= tolerances.CONSTRAINT_ROUNDING(now.eps)
        # A constraint on a variable that tends to zero has no size, and is left with rounding.
        allowed = _COARSE * (own_scaling.lengths + state.largest_c / 10) + 64 * now.eps
        return jnp.all(now.misses <= allowed) & (at_goal | (is_acceptable & now.is_stagnant))

    def judge(
        self,
        state: PenaltyState,
        now: InnerProgress,
        scaling: PenaltyScaling,
        own_scaling: PenaltyScaling,
        evidence: InfeasibilityEvidence,
        escaped: jax.Array,
        refine: Callable[[jax.Array], Refinement],
    ) -> Verdict:
        """On an outer iteration. `scaling` is new, and `own_scaling` is for x's own sizes."""
        outer, eps = state.outer, now.eps
        had_right_scale = state.next_typical_size > state.typical_size / 10
        had_right_scale &= jnp.all(outer.scaling.c <= 10 * scaling.c)
        at_limit = self._is_at_limit(state, now, own_scaling) & had_right_scale & ~escaped
        own_slope = now.slope_in(own_scaling, _value_scale(state, now) / 10)
        stationary = self._is_stationary(now) & (now.growth < 10)
        stationary &= own_slope <= max(tolerances.NEGLIGIBLE_SLOPE(eps), _COARSE)
        # A point with no multipliers may only seem free: one rounding away, the penalty is a wall.
        is_blurred, binds = self._blurs_x(now), jnp.any(now.multipliers != 0)
        needs_refining = at_limit & is_blurred & (binds | stationary)
        refinement = refine(needs_refining & (self.method.tol is None))
        is_blurred &= binds & (outer.penalty > MILD_PENALTY)
        is_resolved = (now.extent > _LEAST_EXTENT * eps) | ~binds
        stationary &= ~is_blurred
        is_too_stiff = at_limit & ~stationary
        is_repeat = is_too_stiff & ~is_running(now.inner) & (now.moved < 1e-3)
        num_repeats = jnp.where(is_repeat, outer.num_repeats + 1, 0)

        at_rest = (at_limit & stationary) | (num_repeats >= _PATIENCE)
        is_unbounded = is_far(state, now) | (now.ended(Status.UNBOUNDED) & _penalty_dominates(now))
        gives_up = is_trapped(now) & evidence.is_settled
        status = first_that_holds(
            (is_unbounded & now.is_feasible, Status.UNBOUNDED),
            (refinement.has_converged & is_resolved, Status.CONVERGED),
            (at_rest & stationary & is_resolved & (self.method.tol is None), Status.CONVERGED),
            (at_rest & now.ended(Status.NOT_FINITE), Status.NOT_FINITE),
            (at_rest | (outer.penalty > tolerances.LARGEST_PENALTY(eps)), Status.STALLED),
            (gives_up & evidence.refuted, Status.STALLED),
            (gives_up, Status.INFEASIBLE),
        )
        return Verdict(status, at_limit, is_too_stiff, is_blurred, num_repeats, refinement)


def is_far(state: PenaltyState, now: InnerProgress) -> jax.Array:
    """Whether x has left for infinity."""
    return max_norm(now.x) > state.divergence_limit


def is_trapped(now: InnerProgress) -> jax.Array:
    """Whether x seems to be a stationary point of the violation, outside the constraints."""
    stays_put = now.is_stagnant & (now.moved < tolerances.NO_MOVE(now.eps))
    return _penalty_dominates(now) & stays_put & ~now.is_feasible


def _penalty_dominates(now: InnerProgress) -> jax.Array:
    return now.outer.penalty >= tolerances.DOMINANT_PENALTY(now.eps)


def _value_scale(state: PenaltyState, now: InnerProgress) -> jax.Array:
    return (abs(now.value) + abs(now.value - state.first_value)).astype(now.x.dtype)
