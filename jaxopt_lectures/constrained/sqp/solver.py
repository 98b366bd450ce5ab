"""Sequential quadratic programming."""

from dataclasses import KW_ONLY, replace
from typing import Literal

import jax
import jax.numpy as jnp

from jaxopt_lectures.conic.linear.size import check_size
from jaxopt_lectures.constrained.common import (
    InfeasibilityEvidence,
    check_problem_and_options,
    is_long_run,
    ratio,
    refuse_reparametrisation,
    warm_multipliers,
)
from jaxopt_lectures.constrained.sqp.active_set import solve_subproblem
from jaxopt_lectures.constrained.sqp.history import SQPHistory
from jaxopt_lectures.constrained.sqp.model import (
    Evaluation,
    NonlinearProgram,
    QuadraticModel,
    TypicalSizes,
    Units,
    units_at,
)
from jaxopt_lectures.constrained.sqp.restoration import phase_change
from jaxopt_lectures.constrained.sqp.search import search
from jaxopt_lectures.constrained.sqp.state import SQPState
from jaxopt_lectures.constrained.sqp.subproblem import ActiveSet, QPStep, least_squares_multipliers
from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.abilities import HasMultipliers, HasWarmStart, WarmStart
from jaxopt_lectures.core.flat import as_start
from jaxopt_lectures.core.options import check_choice
from jaxopt_lectures.core.problem import Multipliers
from jaxopt_lectures.core.solver import Method
from jaxopt_lectures.core.status import Status
from jaxopt_lectures.judge.constraints import judge_constrained
from jaxopt_lectures.judge.halting import LastVerdict, Patience, status_after_step
from jaxopt_lectures.linalg.products import dot, matvec, max_norm, or_one
from jaxopt_lectures.problems.feasible_set import FeasibleSet
from jaxopt_lectures.problems.function_problem import FunctionProblem
from jaxopt_lectures.problems.lagrangian import LagrangianParts
from jaxopt_lectures.pytrees.records import PyTree, spec
from jaxopt_lectures.pytrees.trees import are_alike, select, when

_ELASTIC_WEIGHT = 1e3  # Of the violation, in the model's units, at first.
_WEIGHT_GROWTH = 100  # With each restoration phase.
_FLAT_VALLEY = 2**16  # Evaluations. After a damped step, the judge may spend so many to find one.
_SHORT = 1e-3  # After a step this short, the last Hessian still describes the function.
_PATIENCE = {"exact": 3, "bfgs": 6}  # Steps without progress, after which a run is stuck.


@spec
class SQP(Method, HasMultipliers, HasWarmStart):
    """Each step minimises a quadratic model under the linearised constraints, and searches there.

    Nocedal and Wright (2006), algorithm 18.3. Its algebra is dense, and grows as n³.

    Attributes:
        hessian: The Lagrangian's: `"exact"`, or `"bfgs"`, which needs only first derivatives.
    """

    _: KW_ONLY
    max_steps: int = 1000
    hessian: Literal["exact", "bfgs"] = "exact"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("hessian", self.hessian, ("exact", "bfgs"))

    @property
    def may_halt(self) -> bool:
        return True

    def init(self, problem: FunctionProblem, x0: PyTree, key: jax.Array | None = None) -> SQPState:
        check_problem_and_options(self, problem)
        x0 = as_start(x0)
        nlp = NonlinearProgram(problem, x0)
        _check_program(nlp)
        x, evals = FeasibleSet(nlp.flat).start(
            nlp.flat.vector(x0), lambda x: nlp.evaluate(x).is_finite
        )
        here, zero = nlp.evaluate(x), jnp.int32(0)
        history = SQPHistory.begin(nlp, jnp.zeros_like(here.c), self.hessian == "bfgs")
        optimality = _optimality(nlp, here, history)
        failures = (nlp.box.is_empty, Status.INFEASIBLE), (~here.is_finite, Status.NOT_FINITE)
        return SQPState(
            x=nlp.flat.parameters(here.x),
            value=here.value,
            aux=here.aux,
            status=status_after_step(self, optimality, zero, *failures),
            optimality=optimality,
            num_steps=zero,
            num_iterations=zero,
            num_evals=evals + 1,
            here=here,
            history=history,
            typical=TypicalSizes.at(here),
            divergence_limit=tolerances.divergence_limit(here.x, nlp.eps),
            elastic_weight=jnp.full_like(optimality, _ELASTIC_WEIGHT),
            infeasibility=InfeasibilityEvidence.at_start(
                jnp.max(nlp.constraints.violations(here.c))
            ),
            perturbs=jnp.array(False),
            verdict=LastVerdict.none(here.value, here.x),
        )

    def warmed(self, problem: FunctionProblem, state: SQPState, previous: WarmStart) -> SQPState:
        """With the multipliers, the active set that they imply, and any estimate of the Hessian."""
        if (multipliers := warm_multipliers(problem, state.x, previous)) is None:
            return state
        sides, history = NonlinearProgram(problem, state.x).sides(state.here.x), state.history
        active = replace(history.active, rows=history.active.rows | (multipliers > 0), sides=sides)
        history = replace(history, multipliers=multipliers, active=active)
        if isinstance(previous.state, SQPState):
            old = previous.state.history.bfgs_hessian
            if old is not None and are_alike(old, history.bfgs_hessian):
                history = replace(history, bfgs_hessian=old)
        return select(previous.is_usable, replace(state, history=history), state)

    def advance(self, problem: FunctionProblem, state: SQPState) -> SQPState:
        """Line-search SQP: Nocedal and Wright (2006), algorithm 18.3."""
        nlp, here, history = NonlinearProgram(problem, state.x), state.here, state.history

        # Model the Lagrangian by a quadratic, and minimise that under the linearised constraints.
        hessian = history.bfgs_hessian
        if hessian is None:
            hessian = nlp.hessian(here.x, history.objective_weight, history.multipliers)
        model, units, typical = _scaled_model(nlp, state, hessian)
        controls, sizes = history.controls(state.elastic_weight), typical.sizes(nlp, here.x)
        step = solve_subproblem(model, history.active, controls)
        step = select(state.perturbs, _perturbation(nlp, state, step, units, sizes), step)

        # Search along that step for a lower value of the merit function.
        merit = history.merit(nlp, here, units, step, controls.elastic_weight)
        alpha = jnp.minimum(1, history.step_limit / max_norm(step.d * units.x / or_one(sizes)))
        ceiling = state.infeasibility.ceiling(jnp.max(nlp.constraints.violations(here.c)))
        ceiling = jnp.where(history.in_restoration, jnp.inf, ceiling)
        found = search(merit, here, model, units, step, alpha, state.perturbs, ceiling)
        there, is_short = found.evaluation, found.alpha * max_norm(step.d) < _SHORT

        # Update the multipliers, and any estimate of the Hessian.
        history = history.after(here, units, step, merit, found, alpha)
        history = _with_refitted_multipliers(nlp, there, history, units, step, is_short)

        # Take stock.
        error, fell = (
            _error(nlp, there, history, units),
            -merit.rise(here, there) > merit.noise(here),
        )
        state = replace(
            state,
            num_steps=state.num_steps + 1,
            num_iterations=state.num_iterations + found.accepted,
            num_evals=state.num_evals + found.trials,
            here=there,
            history=replace(history, patience=history.patience.after(error, fell, share=0.5)),
            typical=typical.including(there),
        )
        has_arrived = error <= jnp.where(fell, nlp.eps, tolerances.NEAREST_PROBE(nlp.eps))
        return self._concluded(nlp, state, model, units, step, has_arrived)

    def _concluded(
        self,
        nlp: NonlinearProgram,
        state: SQPState,
        model: QuadraticModel,
        units: Units,
        step: QPStep,
        has_arrived: jax.Array,
    ) -> SQPState:
        """Begin or end a restoration phase if need be, and halt if the run gets no further."""
        here, history, eps = state.here, state.history, nlp.eps
        violations = nlp.constraints.violations(here.c)
        terms = matvec(abs(here.jacobian), state.typical.sizes(nlp, here.x, high=1))
        is_feasible = ratio(violations, terms) <= tolerances.ACCEPTABLE_ERROR(eps)
        is_stuck = history.patience.idle_steps >= _PATIENCE[self.hessian]
        flags = {"is_feasible": is_feasible, "is_stuck": is_stuck, "is_far": state.is_far}
        phase = phase_change(history, model, step, here.c / units.c, **flags)
        evidence = state.infeasibility.after(jnp.max(violations), phase.is_trapped)
        gives_up = phase.is_trapped & evidence.is_settled
        is_least_violation = history.patience.least_error <= tolerances.STATIONARY_VIOLATION(eps)

        # A change of phase, or a perturbation, makes the history worthless.
        restarts = (phase.begins | phase.ends | phase.is_trapped | state.perturbs) & ~gives_up
        will_restore = phase.begins | (history.in_restoration & ~phase.ends)
        blank = SQPHistory.begin(nlp, jnp.where(will_restore, units.c, 0), self.hessian == "bfgs")
        is_long = is_long_run(state.num_steps)
        halts = has_arrived | is_stuck | is_long | state.verdict.has_vanished(here.value, eps)
        halts &= is_feasible & ~history.in_restoration & ~restarts
        state = _published(nlp, replace(state, history=select(restarts, blank, history)))
        status = status_after_step(
            self,
            jnp.where(history.in_restoration | restarts, jnp.inf, state.optimality),
            state.num_steps,
            (state.is_far & is_feasible, Status.UNBOUNDED),
            (gives_up & ~evidence.refuted & is_least_violation, Status.INFEASIBLE),
            (gives_up, Status.STALLED),
            halts=halts,
        )
        weight = jnp.where(phase.begins, _WEIGHT_GROWTH, 1) * state.elastic_weight
        return replace(
            state,
            status=status,
            elastic_weight=jnp.minimum(weight, 1 / eps),
            infeasibility=evidence,
            perturbs=phase.is_trapped,
        )

    def judged(self, problem: FunctionProblem, state: SQPState) -> SQPState:
        nlp, here, history = NonlinearProgram(problem, state.x), state.here, state.history
        gradient = here.lagrangian_gradient(history.objective_weight, history.multipliers)
        value = here.value + dot(history.multipliers, here.c)
        parts = LagrangianParts(cost=here.value, aux=here.aux, c=here.c)
        point = FeasibleSet(nlp.flat).point(here.x, value, gradient, parts)
        spare = jnp.maximum(_FLAT_VALLEY - state.num_evals, 0)
        found = judge_constrained(
            nlp.flat,
            nlp.constraints,
            point,
            history.multipliers,
            state.verdict,
            state.num_steps + history.is_damped * spare // 8,
            self.hessian == "exact" and ~history.is_damped,
        )
        verdict, rows = found.verdict, (found.multipliers > 0) | nlp.constraints.is_equality
        history = replace(
            history,
            multipliers=found.multipliers,
            active=ActiveSet(rows=rows, sides=nlp.sides(verdict.point.x)),
            patience=Patience.fresh(here.x),
        )
        state = _published(nlp, replace(state, here=nlp.evaluate(verdict.point.x), history=history))
        status = verdict.last.status(
            self, state.optimality, state.num_steps, verdict.is_minimum, verdict.is_blocked
        )
        evals = state.num_evals + verdict.num_evals + 1
        return replace(state, status=status, num_evals=evals, verdict=verdict.last)

    def multipliers(self, problem: FunctionProblem, state: SQPState) -> Multipliers:
        nlp, here, history = NonlinearProgram(problem, state.x), state.here, state.history
        slope = here.lagrangian_gradient(history.objective_weight, history.multipliers)
        of_bounds = FeasibleSet(nlp.flat).multipliers(here.x, slope)
        return nlp.constraints.unravel(history.multipliers, of_bounds)


def _published(nlp: NonlinearProgram, state: SQPState) -> SQPState:
    here, optimality = state.here, _optimality(nlp, state.here, state.history)
    x = nlp.flat.parameters(here.x)
    return replace(state, x=x, value=here.value, aux=here.aux, optimality=optimality)


def _error(nlp: NonlinearProgram, here: Evaluation, history: SQPHistory, units: Units) -> jax.Array:
    """That of the KKT conditions, in the model's units. Restoration asks only for stationarity."""
    slope = here.lagrangian_gradient(history.objective_weight, history.multipliers)
    misses = nlp.constraints.misses(here.c, history.multipliers) * history.objective_weight
    stationarity = max_norm(nlp.projected(here.x, slope) * units.x) / units.f
    return jnp.maximum(stationarity, max_norm(misses / units.c))


def _check_program(nlp: NonlinearProgram) -> None:
    refuse_reparametrisation("SQP", nlp.flat)
    size = nlp.flat.view.size
    # The elastic QP has one more variable, and two inequalities for each equality.
    rows = len(nlp.constraints.is_equality) + nlp.constraints.num_equalities
    check_size(
        size + 1,
        0,
        rows,
        nlp.constraints.dtype.itemsize,
        "SQP",
        "`Barrier` or `AugmentedLagrangian`",
    )


def _optimality(nlp: NonlinearProgram, here: Evaluation, history: SQPHistory) -> jax.Array:
    slope = nlp.projected(
        here.x,
        here.lagrangian_gradient(jnp.ones_like(history.objective_weight), history.multipliers),
    )
    return nlp.constraints.optimality(here.c, history.multipliers, max_norm(slope))


def _scaled_model(
    nlp: NonlinearProgram, state: SQPState, hessian: jax.Array
) -> tuple[QuadraticModel, Units, TypicalSizes]:
    """The model, its units, and the typical sizes, whose `at_zero` the first step sets."""
    here, history, is_first = state.here, state.history, state.num_steps == 0
    gradient = history.objective_weight * here.gradient
    typical = select(is_first, state.typical.with_size_at_zero(here, hessian), state.typical)
    units = units_at(nlp, here, gradient, hessian, typical, is_first)
    in_restoration = Units(x=units.x, c=history.restoration_units, f=jnp.ones_like(units.f))
    units = select(history.in_restoration, in_restoration, units)
    return QuadraticModel.of(nlp, here, gradient, hessian, units), units, typical


def _perturbation(
    nlp: NonlinearProgram, state: SQPState, step: QPStep, units: Units, sizes: jax.Array
) -> QPStep:
    """In place of `step`, a short one in a direction of no symmetry, to leave a saddle."""
    x = state.here.x
    d = (state.infeasibility.perturbed(nlp.box, x, sizes) - x) / or_one(units.x)
    return replace(step, d=d, active=replace(step.active, sides=0 * step.active.sides))


def _with_refitted_multipliers(
    nlp: NonlinearProgram,
    there: Evaluation,
    history: SQPHistory,
    units: Units,
    step: QPStep,
    is_short: jax.Array,
) -> SQPHistory:
    """The least-squares multipliers at `there`: Nocedal and Wright (2006), section 18.3.

    They replace the QP's after a short step, if their signs are right. They also do after a shift
    of the Hessian, which inflates the QP's, and through them the next Hessian and its shift; and
    after a step that stopped short of a bound, on which the QP's rely.
    """
    aimed_at = history.active.sides
    reached = replace(history.active, sides=aimed_at * (nlp.sides(there.x) != 0))
    are_wrong = (step.shift * max_norm(step.d) > _SHORT) | jnp.any(reached.sides != aimed_at)
    are_wrong &= history.elastic_steps == 0

    def refitted() -> SQPHistory:
        slope = there.lagrangian_gradient(history.objective_weight, history.multipliers)
        model = QuadraticModel.of(nlp, there, slope, jnp.diag(0 * slope), units)
        change = least_squares_multipliers(model, reached, model.g)
        found = (history.multipliers + change * units.f / units.c) * jnp.any(there.gradient != 0)
        signed = jnp.where(nlp.constraints.is_equality, found, jnp.maximum(found, 0))
        fits = jnp.all(jnp.isfinite(found)) & (jnp.all(signed == found) | are_wrong)
        return replace(history, multipliers=jnp.where(fits, signed, history.multipliers))

    return when((is_short | are_wrong) & ~history.in_restoration, refitted, history)
