"""The primal-dual barrier method."""

from dataclasses import KW_ONLY, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxopt_lectures.constrained.barrier import phases
from jaxopt_lectures.constrained.barrier.interior import BarrierProblem, BarrierUnits, Interior
from jaxopt_lectures.constrained.barrier.memory import LimitedMemory
from jaxopt_lectures.constrained.barrier.model import BarrierModel
from jaxopt_lectures.constrained.barrier.newton import NewtonStep, newton_step
from jaxopt_lectures.constrained.barrier.search import Filter, Found, barrier_value, search
from jaxopt_lectures.constrained.barrier.state import BarrierState, Restoration
from jaxopt_lectures.constrained.common import (
    InfeasibilityEvidence,
    check_problem_and_options,
    is_long_run,
    perturbed_point,
    refuse_reparametrisation,
    warm_multipliers,
)
from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.abilities import HasMultipliers, HasSparseSteps, HasWarmStart, WarmStart
from jaxopt_lectures.core.flat import as_start
from jaxopt_lectures.core.options import check_choice
from jaxopt_lectures.core.problem import Multipliers
from jaxopt_lectures.core.solver import HALTED, Method
from jaxopt_lectures.core.status import Status
from jaxopt_lectures.judge.constraints import (
    KKTVerdict,
    can_eliminate,
    judge_constrained,
    judge_penalised,
)
from jaxopt_lectures.judge.halting import LastVerdict, Patience, status_after_step
from jaxopt_lectures.judge.newton import first_move, has_settled
from jaxopt_lectures.judge.probes import NOISE_MARGIN
from jaxopt_lectures.linalg.products import dot, max_norm, norm, or_one
from jaxopt_lectures.linalg.sparse.matrix import adjoint_times
from jaxopt_lectures.problems.feasible_set import FeasibleSet
from jaxopt_lectures.problems.function_problem import FunctionProblem, check_function_problem
from jaxopt_lectures.problems.lagrangian import LagrangianParts
from jaxopt_lectures.problems.sparsity.kkt import KKTPoint, kkt_pattern
from jaxopt_lectures.pytrees.records import PyTree, spec
from jaxopt_lectures.pytrees.trees import select

_MOST_PROBED = 64  # Variables, and constraints. Up to so many, the judge eliminates the latter.
_PENALTY = 1e6  # In the units. Beyond that, it probes the Lagrangian with this penalty.
_PATIENCE = {"exact": 3, "lbfgs": 6}  # Steps without progress, after which a run is stuck.
_NUDGE = 1e-3  # Of the size of x, off a saddle.


@spec
class Barrier(Method, HasMultipliers, HasWarmStart, HasSparseSteps):
    """Each step is Newton's, for a problem in which a logarithmic barrier of weight μ stands for
    the bounds and inequalities; and μ falls to zero. Wächter and Biegler (2006).

    It finds which variables each constraint and each second derivative involve, and its algebra is
    sparse. So it suits problems of any size, such as trajectories.

    Attributes:
        hessian: The Lagrangian's: `"exact"`, or `"lbfgs"`, which needs only first derivatives.
    """

    _: KW_ONLY
    max_steps: int = 3000
    hessian: Literal["exact", "lbfgs"] = "exact"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("hessian", self.hessian, ("exact", "lbfgs"))

    @property
    def may_halt(self) -> bool:
        return True

    def with_patterns(self, problem: Any, x: PyTree) -> Any:
        check_function_problem(problem, takes_constraints=True)
        return problem.with_kkt_pattern(kkt_pattern(problem, x, self.hessian == "exact"))

    def init(
        self, problem: FunctionProblem, x0: PyTree, key: jax.Array | None = None
    ) -> BarrierState:
        check_problem_and_options(self, problem)
        nlp = BarrierProblem(problem, x0 := as_start(x0))
        refuse_reparametrisation("Barrier", nlp.flat)
        x = nlp.box.clip(nlp.flat.vector(x0))
        sizes = jnp.minimum(
            or_one(nlp.box.upper - nlp.box.lower), jnp.minimum(or_one(100 * max_norm(x)), 1)
        )
        x, rows = nlp.inside(x, phases.COLD, sizes), jnp.zeros(nlp.count, x.dtype)
        point, zero, none = nlp.at(x, rows), rows[0], jnp.int32(0)
        optimality = nlp.constraints.optimality(point.c, rows, max_norm(nlp.free(point.gradient)))
        failures = (nlp.box.is_empty, Status.INFEASIBLE), (~point.is_finite, Status.NOT_FINITE)
        sides = nlp.present.astype(x.dtype)
        return BarrierState(
            x=nlp.flat.parameters(x),
            value=point.value,
            aux=point.aux,
            status=status_after_step(self, optimality, none, *failures),
            optimality=optimality,
            num_steps=none,
            num_iterations=none,
            num_evals=none + 1,
            mu=zero,
            at=Interior(x=x, y=rows[: nlp.num_equalities], s=sides, z=0 * sides),
            binds=sides < 0,
            units=BarrierUnits(x=sizes, f=zero + 1, c=rows + 1),
            margin=zero + phases.COLD,
            filter=Filter.empty(zero),
            restoration=Restoration(softness=rows, first=zero, mu=zero),
            memory=LimitedMemory.empty(x, zero) if self.hessian == "lbfgs" else None,
            shift=zero,
            is_shifted=jnp.array(False),
            last_move=zero + first_move(nlp.eps),
            patience=Patience.fresh(x),
            allowed=rows,
            promise=zero,
            has_arrived=jnp.array(False),
            multipliers=rows,
            gradient=0 * x,
            infeasibility=InfeasibilityEvidence.at_start(
                jnp.max(nlp.constraints.violations(point.c))
            ),
            divergence_limit=tolerances.divergence_limit(x, nlp.eps),
            verdict=LastVerdict.none(point.value, x),
        )

    def warmed(
        self, problem: FunctionProblem, state: BarrierState, previous: WarmStart
    ) -> BarrierState:
        """With the multipliers, close to the bounds that hold, and with a small μ."""
        nlp, found = BarrierProblem(problem, state.x), previous.multipliers
        multipliers = warm_multipliers(problem, state.x, previous)
        if multipliers is None and problem.is_constrained:
            return state
        gradient = 0 * state.at.x
        if found.lower is not None:
            gradient = nlp.flat.view.ravel(found.lower) - nlp.flat.view.ravel(found.upper)
        multipliers = state.multipliers if multipliers is None else multipliers
        warm = phases.restarted(
            nlp, state, nlp.flat.vector(as_start(previous.x)), multipliers, gradient, phases.WARM
        )
        return select(previous.is_usable, warm, state)

    def advance(self, problem: FunctionProblem, state: BarrierState) -> BarrierState:
        """Algorithm A of Wächter and Biegler (2006)."""
        nlp = BarrierProblem(problem, state.x)
        state, model = phases.modelled(nlp, state, self.hessian == "exact")
        restores, units = model.is_restoring, state.units

        # Lower μ if its barrier problem is solved, or if the run gets no further with it.
        last_mu = jnp.where(restores, state.restoration.mu, state.mu)
        error = model.kkt_error(model.at, model.point)
        mu = model.lowered(last_mu, error, state.patience.idle_steps >= _PATIENCE[self.hessian])
        is_new = mu < last_mu
        filter = select(
            is_new & ~restores, Filter.empty(state.filter.first_violation), state.filter
        )

        # Find Newton's step, and search along it for a point that the filter admits.
        is_careful = state.verdict.value != state.verdict.first_value
        step = newton_step(model, mu, state.shift, state.memory, is_careful)
        found = search(model, mu, step, filter, error)
        grows = ~restores & ~found.is_by_value
        here = (
            model.violation(model.point.c, model.at.s),
            barrier_value(model, model.point, model.at.s, mu),
        )
        filter = select(grows, filter.including(*here, units.f), filter)

        # Take stock.
        move = max_norm(step.direction.change.x / model.sizes)
        is_settled, last_move = has_settled(move, state.last_move, nlp.eps)
        promise = _promise(model, step, found) - model.least_gain
        is_spent = (promise <= 0) & ~restores
        binds = found.at.binds(model.at, state.binds)
        is_left = ~is_spent | ~_is_complementary(model, model.at, state.binds)
        patience = select(is_new & is_left, Patience.fresh(mu), state.patience)
        whole = model.dual_unit * jnp.maximum(error, model.centring_error(model.at, mu))
        # Once the value is spent, only x can still improve.
        whole = jnp.where(is_spent, tolerances.VANISHED(nlp.eps) * move, whole)
        is_leaving = (step.shift > 0) & (move > nlp.eps)  # A plateau's rim gains little at first.
        patience = patience.after(whole, (found.has_gained & ~is_spent) | is_leaving, share=0.5)
        idle_steps = jnp.where(found.accepted, patience.idle_steps, _PATIENCE[self.hessian])
        state = replace(
            state,
            num_steps=state.num_steps + 1,
            num_iterations=state.num_iterations + found.accepted,
            num_evals=state.num_evals + found.trials,
            mu=jnp.where(restores, state.mu, mu),
            restoration=replace(state.restoration, mu=mu),
            at=found.at,
            binds=binds,
            filter=filter,
            memory=state.memory and state.memory.after(*_secant(model, found)),
            shift=jnp.where(step.shift > 0, step.shift, state.shift),
            is_shifted=step.shift > 0,
            last_move=last_move,
            patience=replace(patience, idle_steps=idle_steps),
            allowed=model.allowed,
            promise=promise + _held_back(model, step),
            has_arrived=is_settled & is_spent & _is_complementary(model, found.at, binds),
        )
        return self._concluded(model, _published(nlp, state, found.point), step, found, error)

    def _concluded(
        self,
        model: BarrierModel,
        state: BarrierState,
        step: NewtonStep,
        found: Found,
        error: jax.Array,
    ) -> BarrierState:
        """Begin or end a restoration phase if need be, and halt if the run gets no further."""
        nlp, restores, mu = model.nlp, model.is_restoring, state.restoration.mu
        is_feasible = jnp.all(abs(nlp.residuals(found.point.c, found.at.s)) <= model.allowed)
        is_stuck = state.patience.idle_steps >= _PATIENCE[self.hessian]
        is_late = (mu <= tolerances.HALF_THE_DIGITS(nlp.eps) * state.units.f) | ~jnp.any(
            nlp.present
        )
        is_long = is_long_run(state.num_steps)
        has_vanished = state.verdict.has_vanished(state.value, nlp.eps)
        halts = state.has_arrived | (is_late & (is_stuck | is_long | has_vanished))
        is_exact = state.has_arrived & step.is_strict & found.accepted & (not self._eliminates(nlp))

        state, gives_up = phases.switched(
            model, state, found, is_feasible, is_stuck, is_late, error
        )
        slope = model.slope(model.at, model.point, model.sizes)
        is_least = ~state.infeasibility.refuted & (
            slope <= tolerances.STATIONARY_VIOLATION(nlp.eps)
        )
        has_left = state.is_far & is_feasible
        status = status_after_step(
            self,
            jnp.where(restores, jnp.inf, state.optimality),
            state.num_steps,
            (has_left & (state.value < state.verdict.first_value), Status.UNBOUNDED),
            (gives_up & is_least, Status.INFEASIBLE),
            (gives_up | has_left, Status.STALLED),
            halts=halts & is_feasible & ~restores,
            is_exact=is_exact & is_feasible,
        )
        # Only a judge that eliminates the constraints can mend what a longer move would break.
        snaps = state.binds & (_is_tight(model, found.at) | self._eliminates(nlp))
        on_bounds = nlp.flat.parameters(nlp.on_bounds(found.at.x, snaps))
        is_final = self.without_tol(lambda: status == Status.CONVERGED.value) | (status == HALTED)
        return replace(state, status=status, x=select(is_final, on_bounds, state.x))

    def judged(self, problem: FunctionProblem, state: BarrierState) -> BarrierState:
        nlp = BarrierProblem(problem, state.x)
        found = self._verdict(nlp, state, nlp.flat.vector(state.x))
        verdict, point = found.verdict, found.verdict.point
        x = nlp.flat.parameters(point.x)
        optimality = nlp.constraints.optimality(point.aux.c, found.multipliers, point.optimality)
        gradient = (
            0 * point.x
            if point.binding is None
            else jnp.where(point.binding, point.raw_gradient, 0)
        )
        is_minimum = verdict.is_minimum & ~state.is_shifted  # The inertia has shown a way down.
        status = verdict.last.status(
            self, optimality, state.num_steps, is_minimum, verdict.is_blocked
        )
        state = replace(
            state,
            x=x,
            value=nlp.flat.problem.with_prior(lambda _: (point.aux.cost, None))(x)[0],
            aux=point.aux.aux,
            optimality=optimality,
            status=jnp.where(verdict.asks_again & (status == Status.RUNNING.value), HALTED, status),
            num_evals=state.num_evals + verdict.num_evals + 1,
            multipliers=found.multipliers,
            gradient=gradient,
            verdict=verdict.last,
        )
        # Few probes cannot find the way down from a saddle, but a run that is nudged will.
        is_saddle = state.is_shifted & (not self._eliminates(nlp))
        nudge = is_saddle * _NUDGE * jnp.maximum(abs(point.x), state.units.x)
        x = perturbed_point(nlp.box, point.x, nudge, state.num_steps)
        return phases.restarted(
            nlp, state, x, found.multipliers, gradient, tolerances.HALF_THE_DIGITS(nlp.eps)
        )

    def _eliminates(self, nlp: BarrierProblem) -> bool:
        """Whether the judge should eliminate the constraints, which is dense work."""
        if self.hessian == "lbfgs":
            return can_eliminate(nlp.flat, nlp.constraints)
        return max(nlp.size, nlp.count) <= _MOST_PROBED

    def _verdict(self, nlp: BarrierProblem, state: BarrierState, x: jax.Array) -> KKTVerdict:
        flat, multipliers, is_exact = nlp.flat, state.multipliers, self.hessian == "exact"
        run = state.verdict, state.num_steps, is_exact
        point = nlp.at(x, multipliers)
        parts = LagrangianParts(cost=point.value, aux=point.aux, c=point.c)
        here = FeasibleSet(flat).point(
            x, point.value + dot(multipliers, point.c), point.gradient, parts
        )
        if self._eliminates(nlp):
            return judge_constrained(flat, nlp.constraints, here, multipliers, *run)

        # The penalty blunts the probes. So they may find a lower point, or show noise; but only
        # Newton's step can tell that no more is to be gained than that noise.
        penalties = _PENALTY * state.units.f / state.units.c / state.units.c
        found = judge_penalised(flat, nlp.constraints, x, multipliers, penalties, *run)
        verdict, holds = (
            found.verdict,
            jnp.all(nlp.constraints.violations(point.c) <= state.allowed),
        )
        is_spent = (state.promise <= NOISE_MARGIN * verdict.last.noise) | (
            verdict.point.aux.cost == 0
        )
        is_minimum = verdict.is_minimum & holds & is_spent & (state.has_arrived | is_exact)
        level = NOISE_MARGIN * verdict.last.noise + verdict.rounding
        stays = verdict.is_minimum | (verdict.point.value >= here.value - 2 * level)
        own = KKTVerdict(verdict=replace(verdict, point=here), multipliers=multipliers)
        found = select(stays, own, found)
        return replace(found, verdict=replace(found.verdict, is_minimum=is_minimum))

    def multipliers(self, problem: FunctionProblem, state: BarrierState) -> Multipliers:
        nlp, of_bounds = BarrierProblem(problem, state.x), Multipliers()
        if problem.bounds is not None:
            lower, upper = (
                nlp.flat.view.unravel(jnp.maximum(g, 0)) for g in (state.gradient, -state.gradient)
            )
            of_bounds = Multipliers(lower=lower, upper=upper)
        return nlp.constraints.unravel(state.multipliers, of_bounds)


def _secant(model: BarrierModel, found: Found) -> tuple[jax.Array, jax.Array]:
    """The step, and the change of the gradient along it at the new multipliers."""
    change = model.nlp.multipliers(found.at) - model.multipliers
    before = model.point.gradient + adjoint_times(model.matrix.jacobian, change)
    return found.at.x - model.at.x, model.nlp.free(found.point.gradient - before)


def _is_tight(model: BarrierModel, at: Interior) -> jax.Array:
    lengths = model.nlp.joined(model.sizes, model.nlp.inequalities(model.reach))
    return at.s <= tolerances.NEAREST_PROBE(model.nlp.eps) * lengths


def _is_complementary(model: BarrierModel, at: Interior, binds: jax.Array) -> jax.Array:
    """Whether each side has lost its slack or its multiplier."""
    nlp, units, eps = model.nlp, model.units, model.nlp.eps
    is_loose = at.z * nlp.side_units(units) <= tolerances.HALF_THE_DIGITS(eps) * units.f
    return jnp.all(jnp.where(binds, _is_tight(model, at), is_loose))


def _promise(model: BarrierModel, step: NewtonStep, found: Found) -> jax.Array:
    """About what the value has yet to gain."""
    nlp, at = model.nlp, found.at
    slope = nlp.free(model.point.gradient + nlp.push(model.at.z))
    gain = dot(at.s, at.z) + abs(dot(slope, step.direction.change.x))
    residuals = nlp.residuals(found.point.c, at.s)
    beyond = jnp.maximum(abs(residuals) - model.residual_noise, 0)
    return gain + dot(abs(model.multipliers), beyond) + abs(dot(model.multipliers, residuals))


def _held_back(model: BarrierModel, step: NewtonStep) -> jax.Array:
    """Unless the step `is_strict`, the Hessian's rounding may have set its length. It then shows
    only a slope, and this is what that may gain over the size of x, up to the value itself."""
    nlp, dx = model.nlp, step.direction.change.x
    length, size = (norm(jnp.sqrt(abs(model.matrix.diagonal)) * own) for own in (dx, model.at.x))
    along = dot(nlp.free(model.point.gradient + nlp.push(model.at.z)), dx) / or_one(length)
    gain = size * jnp.minimum(abs(along), model.rounding * length)
    return ~step.is_strict * jnp.minimum(gain, abs(model.point.value).astype(gain.dtype))


def _published(nlp: BarrierProblem, state: BarrierState, point: KKTPoint) -> BarrierState:
    """A side that does not bind has no multiplier, so its own counts as an error."""
    at, binds = state.at, state.binds
    kept = replace(at, z=jnp.where(binds, at.z, 0))
    multipliers, push = nlp.multipliers(kept), nlp.push(kept.z)
    slope = jnp.maximum(
        max_norm(nlp.free(point.gradient + push)),
        jnp.max(at.z * jnp.where(binds, at.s, 1), initial=0),
    )
    return replace(
        state,
        x=nlp.flat.parameters(at.x),
        value=point.value,
        aux=point.aux,
        optimality=nlp.constraints.optimality(point.c, multipliers, slope),
        multipliers=multipliers,
        gradient=jnp.where(nlp.box.fixed, point.gradient, -push),
    )
