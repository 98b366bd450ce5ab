"""The outer loop of the methods that minimise one penalised objective after another."""

from dataclasses import KW_ONLY, replace
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.constrained.common import (
    InfeasibilityEvidence,
    check_problem_and_options,
    warm_multipliers,
)
from jaxopt_lectures.constrained.penalty.outer_iteration import InnerProgress, OuterIteration
from jaxopt_lectures.constrained.penalty.refinement import Refinement, refined
from jaxopt_lectures.constrained.penalty.scaling import SCALING_EVALS, scaling_at
from jaxopt_lectures.constrained.penalty.state import PenaltyState
from jaxopt_lectures.constrained.penalty.termination import (
    MILD_PENALTY,
    PenaltyTermination,
    Verdict,
    is_far,
    is_trapped,
)
from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.abilities import HasMultipliers, HasWarmStart, WarmStart
from jaxopt_lectures.core.flat import as_start
from jaxopt_lectures.core.problem import Multipliers, Solution
from jaxopt_lectures.core.solver import Method, is_running
from jaxopt_lectures.core.status import Status
from jaxopt_lectures.linalg.products import max_norm, or_one
from jaxopt_lectures.linalg.tolerances import Tolerance
from jaxopt_lectures.problems.constraints import Constraints
from jaxopt_lectures.problems.flat_problem import FlatProblem
from jaxopt_lectures.problems.function_problem import FunctionProblem
from jaxopt_lectures.pytrees.records import PyTree, spec
from jaxopt_lectures.pytrees.trees import get_row, select, when
from jaxopt_lectures.smooth.descent import DescentSolver, DescentState
from jaxopt_lectures.tracing.quirks import is_refused_mode
from jaxopt_lectures.training.choice import descent_method

_FIRST_PENALTY, _RESTART_PENALTY = 10.0, 1e4  # A run goes back to the latter after a setback.
_NEAR = 0.01  # Of the first perturbation.


@spec
class PenaltyMethod(Method, HasMultipliers, HasWarmStart):
    """A step is one of the `inner` solver, and may begin a new outer iteration."""

    inner: DescentSolver | None = None
    _: KW_ONLY
    max_steps: int = 100_000

    _updates_multipliers: ClassVar[bool]
    _goal: ClassVar[Tolerance]  # The relative error that ends a run.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.inner, DescentSolver | None):
            raise TypeError(
                f"`inner` must be a smooth solver, such as `LBFGS()`; got {self.inner!r}."
            )

    @property
    def _termination(self) -> PenaltyTermination:
        return PenaltyTermination(self, self._goal, self._updates_multipliers)

    def _inner(self, flat: FlatProblem) -> DescentSolver:
        return self.inner or descent_method(flat.reparametrisation, flat.view.size)

    def init(
        self, problem: FunctionProblem, x0: PyTree, key: jax.Array | None = None
    ) -> PenaltyState:
        check_problem_and_options(self, problem)
        problem.check_start(x0, "x0")
        x0 = as_start(x0)
        flat, constraints = FlatProblem(problem, x0), Constraints(problem, x0)
        x = flat.limits.clip(flat.vector(x0))
        typical_size = jnp.clip(or_one(max_norm(x)), 1e-6, 1)
        scaling, zero = scaling_at(flat, constraints, x, typical_size), jnp.int32(0)
        unknown = jnp.ones_like(typical_size)  # Until the inner solver has begun.
        outer = OuterIteration(
            multipliers=jnp.zeros_like(scaling.c),
            penalty=jnp.full_like(typical_size, _FIRST_PENALTY),
            scaling=scaling,
            anchor=x,
            first_gradient=unknown,
            error=unknown,
            follows_full_solve=jnp.array(False),
            num_repeats=zero,
        )
        inner = self._inner(flat).init(outer.problem(problem), x0)
        now = InnerProgress(flat, constraints, outer, inner)
        return PenaltyState(
            x=inner.x,
            value=now.value,
            aux=inner.aux.aux,
            status=self._termination.first_status(now),
            optimality=now.optimality,
            num_steps=zero,
            num_iterations=zero,
            num_evals=inner.num_evals + SCALING_EVALS,
            inner=inner,
            outer=replace(outer, first_gradient=inner.optimality, error=now.error),
            first_value=now.value,
            typical_size=typical_size,
            largest_x=max_norm(x),
            largest_c=jnp.abs(now.c),
            divergence_limit=tolerances.divergence_limit(x, flat.view.eps),
            infeasibility=InfeasibilityEvidence.at_start(jnp.max(now.violations)),
        )

    def warmed(
        self, problem: FunctionProblem, state: PenaltyState, previous: WarmStart
    ) -> PenaltyState:
        multipliers = warm_multipliers(problem, state.x, previous)
        if multipliers is None or not self._updates_multipliers:
            return state
        flat, constraints = FlatProblem(problem, state.x), Constraints(problem, state.x)
        outer = replace(state.outer, multipliers=multipliers)
        inner = self._inner(flat).init(outer.problem(problem), state.x)
        now = InnerProgress(flat, constraints, outer, inner)
        return replace(
            state,
            status=self._termination.first_status(now),
            optimality=now.optimality,
            num_evals=state.num_evals + inner.num_evals,
            inner=inner,
            outer=replace(outer, first_gradient=inner.optimality, error=now.error),
        )

    def advance(self, problem: FunctionProblem, state: PenaltyState) -> PenaltyState:
        flat, constraints = FlatProblem(problem, state.x), Constraints(problem, state.x)
        last = state.inner
        inner = self._inner(flat).step(state.outer.problem(problem), last)
        state = replace(
            state,
            inner=inner,
            num_steps=state.num_steps + 1,
            num_iterations=state.num_iterations + inner.num_iterations - last.num_iterations,
            num_evals=state.num_evals + inner.num_evals - last.num_evals,
        )
        now = InnerProgress(flat, constraints, state.outer, inner)
        is_over = self._termination.ends_outer_iteration(now)
        state = when(is_over, lambda: self._next_outer(flat, constraints, state, now), state)

        now = InnerProgress(flat, constraints, state.outer, state.inner)
        status = self._termination.status_after_step(state, now)
        x, aux = state.inner.x, state.inner.aux.aux
        return replace(
            state, x=x, value=now.value, aux=aux, optimality=now.optimality, status=status
        )

    def _next_outer(
        self, flat: FlatProblem, constraints: Constraints, state: PenaltyState, now: InnerProgress
    ) -> PenaltyState:
        """End the run, or go on as in Nocedal and Wright (2006), frameworks 17.1 and 17.3."""
        # Go back if the penalty was too weak to hold the run, and perturb a run that is trapped.
        escaped, trapped = is_far(state, now) | now.has_escaped, is_trapped(now)
        state = state.including(now, unless=escaped)
        evidence = state.infeasibility.after(jnp.max(now.violations), trapped)
        x = jnp.where(escaped, state.outer.anchor, now.x)
        # The second try stays near, under the same penalty: only the violation can lead it back.
        stays_near = evidence.tries > 0
        sizes = jnp.where(stays_near, _NEAR, 1) * state.outer.scaling.sizes
        x = jnp.where(trapped, evidence.perturbed(flat.limits, x, sizes), x)

        # Scale anew. The typical size inflates a tiny variable's units, so scale without it too.
        typical_sizes = jnp.stack([state.next_typical_size, jnp.zeros_like(state.typical_size)])
        scalings = lax.map(partial(scaling_at, flat, constraints, x), typical_sizes)
        scaling, own_scaling = (get_row(scalings, jnp.int32(which)) for which in range(2))

        # Test for a solution.
        refine = partial(self._refined, flat, constraints, state, now)
        verdict = self._termination.judge(
            state, now, scaling, own_scaling, evidence, escaped, refine
        )

        # Update the multipliers and the penalty, and minimise again.
        multipliers, penalty = self._updated(now, escaped, verdict)
        is_refined = verdict.refinement.has_converged
        x, multipliers, penalty = select(
            is_refined,
            (verdict.refinement.x, verdict.refinement.multipliers, flat.view.eps * now.extent),
            (x, multipliers, penalty),
        )
        outer = replace(
            state.outer,
            multipliers=multipliers * ~trapped,
            penalty=jnp.where(
                trapped, jnp.where(stays_near, now.outer.penalty, _RESTART_PENALTY), penalty
            ),
            scaling=scaling,
            anchor=x,
            follows_full_solve=~is_running(now.inner) & ~escaped & ~trapped,
            num_repeats=verdict.num_repeats,
        )
        inner = self._restarted(flat, outer, now, forgets=escaped | trapped)
        error = InnerProgress(flat, constraints, outer, inner).error
        onward = replace(
            state,
            inner=inner,
            outer=replace(outer, first_gradient=inner.optimality, error=error),
            typical_size=state.next_typical_size,
            infeasibility=evidence,
            num_evals=state.num_evals + inner.num_evals + 2 * SCALING_EVALS,
        )
        keeps_point = (verdict.status != Status.RUNNING.value) & ~is_refined
        return replace(select(keeps_point, state, onward), status=verdict.status)

    def _refined(
        self,
        flat: FlatProblem,
        constraints: Constraints,
        state: PenaltyState,
        now: InnerProgress,
        is_due: jax.Array,
    ) -> Refinement:
        """The refinement of the inner solver's point, if it is due and the functions allow it."""
        none = Refinement(x=now.x, multipliers=now.multipliers, has_converged=jnp.array(False))
        multipliers = self.multipliers(flat.problem, state)
        near = Solution(x=state.inner.x, value=now.value, aux=None, multipliers=multipliers)
        try:
            return when(is_due, lambda: refined(flat, constraints, near, now.outer.scaling), none)
        except (TypeError, ValueError) as error:  # They may have no second derivatives.
            if not is_refused_mode(error):
                raise
            return none

    def _updated(
        self, now: InnerProgress, escaped: jax.Array, verdict: Verdict
    ) -> tuple[jax.Array, jax.Array]:
        """The next multipliers and penalty."""
        outer, at_limit = now.outer, verdict.at_limit
        has_no_effect = (now.error > 0.9 * outer.error) & (now.moved < 1e-2)
        raised = jnp.where(escaped | has_no_effect, 100, 10)
        is_unfinished = is_running(now.inner) & ~now.is_accurate & ~escaped
        if not self._updates_multipliers:
            return outer.multipliers, jnp.where(at_limit | is_unfinished, 1, raised) * outer.penalty
        suffices = (now.has_progressed & ~escaped) | is_unfinished
        lowered = jnp.minimum(0.1, _RESTART_PENALTY / outer.penalty)
        lowered = jnp.where(verdict.blurs_x, MILD_PENALTY / 2 / outer.penalty, lowered)
        factor = jnp.where(verdict.is_too_stiff, lowered, jnp.where(suffices, 1, raised))
        return jnp.where(escaped, outer.multipliers, now.multipliers), factor * outer.penalty

    def _restarted(
        self, flat: FlatProblem, outer: OuterIteration, now: InnerProgress, forgets: jax.Array
    ) -> DescentState:
        """The inner solver at the start of `outer`, with the curvature that it has learned.

        The new gradient points across the constraints, where the curvature has grown with the
        penalties. A full step by the old one would overshoot by that factor.
        """
        growth = jnp.where(now.multipliers == 0, 1, outer.penalties / now.outer.penalties)
        last = now.inner
        last = replace(last, plan=replace(last.plan, needs_reset=last.plan.needs_reset | forgets))
        problem, start = outer.problem(flat.problem), flat.parameters(outer.anchor)
        return self._inner(flat)._resume(problem, last, start, jnp.max(growth, initial=1))

    def multipliers(self, problem: FunctionProblem, state: PenaltyState) -> Multipliers:
        flat, constraints = FlatProblem(problem, state.x), Constraints(problem, state.x)
        of_bounds = self._inner(flat).multipliers(state.outer.problem(problem), state.inner)
        now = InnerProgress(flat, constraints, state.outer, state.inner)
        return constraints.unravel(now.multipliers, of_bounds)
