"""Sequential quadratic programming."""

from dataclasses import KW_ONLY, replace
from typing import Literal

import jax
import jax.numpy as jnp

from jaxopt_lectures.conic.linear.size import check_size
from jaxopt_lectures.constrained.common import (
    InfeasibilityEvidence,
    check_problem_and_options,
    warm_multipliers,
)
from jaxopt_lectures.constrained.sqp.active_set import solve_subproblem
from jaxopt_lectures.constrained.sqp.errors import Errors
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
from jaxopt_lectures.constrained.sqp.subproblem import QPStep, least_squares_multipliers
from jaxopt_lectures.constrained.sqp.termination import SQPTermination
from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.abilities import HasMultipliers, HasWarmStart, WarmStart
from jaxopt_lectures.core.flat import as_start
from jaxopt_lectures.core.options import check_choice
from jaxopt_lectures.core.problem import Multipliers
from jaxopt_lectures.core.solver import Method
from jaxopt_lectures.linalg.products import max_norm, or_one
from jaxopt_lectures.problems.function_problem import FunctionProblem
from jaxopt_lectures.pytrees.records import PyTree, spec
from jaxopt_lectures.pytrees.trees import are_alike, select, when
from jaxopt_lectures.smooth.transformed_sets import multipliers_at

_ELASTIC_WEIGHT = 1e3  # Of the violation, in the model's units, at first.
_WEIGHT_GROWTH = 100  # With each restoration phase.
_SHORT = 1e-3  # After a step this short, the last Hessian still describes the function.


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

    def init(self, problem: FunctionProblem, x0: PyTree, key: jax.Array | None = None) -> SQPState:
        check_problem_and_options(self, problem)
        x0 = as_start(x0)
        nlp = NonlinearProgram(problem, x0)
        _check_program(nlp)
        here, zero = nlp.evaluate(nlp.flat.vector(x0)), jnp.int32(0)
        history = SQPHistory.begin(nlp, jnp.zeros_like(here.c), self.hessian == "bfgs")
        optimality = _optimality(nlp, here, history)
        return SQPState(
            x=nlp.flat.parameters(here.x),
            value=here.value,
            aux=here.aux,
            status=SQPTermination(self, nlp, self.hessian).first_status(here, optimality),
            optimality=optimality,
            num_steps=zero,
            num_iterations=zero,
            num_evals=zero + 1,
            here=here,
            history=history,
            typical=TypicalSizes.at(here),
            divergence_limit=tolerances.divergence_limit(here.x, nlp.eps),
            elastic_weight=jnp.full_like(optimality, _ELASTIC_WEIGHT),
            infeasibility=InfeasibilityEvidence.at_start(
                jnp.max(nlp.constraints.violations(here.c))
            ),
            perturbs=jnp.array(False),
            departures=zero,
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

        # Measure the errors in the KKT conditions, and decide what follows.
        typical = typical.including(there)
        termination = SQPTermination(self, nlp, self.hessian)
        is_fresh = is_short & ~_have_shrunk(state.history.multipliers, history.multipliers, units)
        errors = termination.errors(there, history, is_fresh * jnp.abs(hessian), typical)
        error = jnp.where(history.in_restoration, errors.stationarity, errors.lenient)
        state = replace(
            state,
            num_steps=state.num_steps + 1,
            num_iterations=state.num_iterations + found.accepted,
            num_evals=state.num_evals + found.trials,
            here=there,
            history=history.with_error(
                error, -merit.rise(here, there) > merit.noise(here), step, nlp.eps
            ),
            typical=typical,
        )
        return self._concluded(termination, state, model, units, step, errors, found.met_non_finite)

    def _concluded(
        self,
        termination: SQPTermination,
        state: SQPState,
        model: QuadraticModel,
        units: Units,
        step: QPStep,
        errors: Errors,
        met_non_finite: jax.Array,
    ) -> SQPState:
        """Begin or end a restoration phase if need be, check a solution, and set the status."""
        nlp, here, history = termination.nlp, state.here, state.history
        phase = phase_change(
            history,
            model,
            step,
            here.c / units.c,
            is_feasible=termination.is_feasible(errors),
            is_stuck=termination.is_stuck(history),
            is_far=state.is_far,
        )
        violation = jnp.max(nlp.constraints.violations(here.c))
        evidence = state.infeasibility.after(violation, phase.is_trapped)
        gives_up = phase.is_trapped & evidence.is_settled

        # A change of phase, or a perturbation, makes the history worthless.
        restarts = (phase.begins | phase.ends | phase.is_trapped | state.perturbs) & ~gives_up
        will_restore = phase.begins | (history.in_restoration & ~phase.ends)
        blank = SQPHistory.begin(nlp, jnp.where(will_restore, units.c, 0), self.hessian == "bfgs")
        next_history = select(restarts, blank, history)

        last_optimality, optimality = state.optimality, _optimality(nlp, here, next_history)
        state = replace(state, optimality=optimality, infeasibility=evidence)
        may_end = ~history.in_restoration & ~restarts
        converged = may_end & termination.meets_kkt(state, errors, last_optimality)
        check = termination.second_order(state, model, units, step, converged)
        departs = check.is_concave | check.has_fallen
        status = termination.status(
            state,
            errors,
            may_end=may_end & ~departs,
            converged=converged,
            falls_short=check.promises_fall,
            gives_up=gives_up,
            met_non_finite=met_non_finite,
        )
        weight = jnp.where(phase.begins, _WEIGHT_GROWTH, 1) * state.elastic_weight
        here = select(check.has_fallen, check.there, here)
        departed = next_history.after_departure(nlp.sides(here.x))
        next_history = select(check.has_fallen, departed, next_history)
        return replace(
            state,
            x=nlp.flat.parameters(here.x),
            value=here.value,
            aux=here.aux,
            status=status,
            optimality=_optimality(nlp, here, next_history),
            num_evals=state.num_evals + check.num_evals,
            here=here,
            history=next_history,
            elastic_weight=jnp.minimum(weight, 1 / nlp.eps),
            perturbs=phase.is_trapped | check.is_concave,
            departures=state.departures + departs,
        )

    def multipliers(self, problem: FunctionProblem, state: SQPState) -> Multipliers:
        nlp, here, history = NonlinearProgram(problem, state.x), state.here, state.history
        of_bounds = Multipliers()
        if problem.bounds is not None:
            slope = here.lagrangian_gradient(history.objective_weight, history.multipliers)
            of_bounds = multipliers_at(nlp.flat, here.x, slope)
        return nlp.constraints.unravel(history.multipliers, of_bounds)


def _check_program(nlp: NonlinearProgram) -> None:
    reparametrisation, size = nlp.flat.reparametrisation, nlp.flat.view.size
    if reparametrisation.has_transform or reparametrisation.has_kinks:
        raise ValueError(
            "`SQP` takes no transform, and no Laplace prior or other with a kink. "
            "Use `AugmentedLagrangian`."
        )
    # The elastic QP has one more variable, and two inequalities for each equality.
    rows = len(nlp.constraints.is_equality) + nlp.constraints.num_equalities
    check_size(size + 1, 0, rows, nlp.constraints.dtype.itemsize, "SQP", "`AugmentedLagrangian`")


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


def _have_shrunk(old: jax.Array, new: jax.Array, units: Units) -> jax.Array:
    """Whether a Hessian with the `old` multipliers may be far steeper than with the `new` ones."""
    return max_norm(old * units.c) > 10 * max_norm(new * units.c) + _SHORT * units.f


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
