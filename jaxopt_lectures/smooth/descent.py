"""The one step that all smooth methods share: try a point, judge it, and plan the next.

A method supplies directions and a step rule judges trials; `termination` says when to end.
"""

import abc
from dataclasses import KW_ONLY, field, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.core.abilities import (
    HasMultipliers,
    HasWarmStart,
    WarmStart,
)
from jaxopt_lectures.core.flat import as_start
from jaxopt_lectures.core.options import check_scalars
from jaxopt_lectures.core.problem import Multipliers
from jaxopt_lectures.core.solver import Method, State
from jaxopt_lectures.core.status import Status
from jaxopt_lectures.problems.flat_problem import FlatProblem, refuse_kinks
from jaxopt_lectures.problems.function_problem import FunctionProblem, check_function_problem
from jaxopt_lectures.pytrees.records import PyTree, Scalar, record, spec
from jaxopt_lectures.pytrees.trees import are_alike, select
from jaxopt_lectures.smooth.feasible_set import judge_projected
from jaxopt_lectures.smooth.geometry import Iterate, Move, Precision, SearchDirection, TrialOutcome
from jaxopt_lectures.smooth.planning import TrialPlan, TrialPlanner
from jaxopt_lectures.smooth.steps.rule import StepRule, conformed
from jaxopt_lectures.smooth.steps.wolfe import WolfeSearch
from jaxopt_lectures.smooth.termination.monitor import ProgressMonitor
from jaxopt_lectures.smooth.termination.newton_check import NewtonCheck
from jaxopt_lectures.smooth.termination.status import first_status, status_after_trial
from jaxopt_lectures.smooth.transformed_sets import feasible_set_of, multipliers_at
from jaxopt_lectures.smooth.trial import move_of, trial_of


@record
class DescentState(State):
    """Adds the flat `gradient` at x, the method's `memory` and the `plan`.

    Under a transform it keeps the `free` variables too, which x would give back only roughly.
    """

    free: jax.Array | None
    gradient: jax.Array
    memory: PyTree
    plan: TrialPlan


@spec
class DescentSolver(Method, HasMultipliers, HasWarmStart):
    """A method that moves along one direction after another."""

    # Whether the method sees the Hessian, and so needs no curvature from its moves.
    _second_order: ClassVar[bool] = False
    _takes_kinks: ClassVar[bool] = False
    # See `NewtonCheck`, whose probes take n² operations each. A dense method can afford more.
    _most_axes: ClassVar[int] = 32

    @property
    @abc.abstractmethod
    def _rule(self) -> StepRule: ...

    @property
    def _has_model(self) -> bool:
        """Whether its own steps minimise a quadratic model that it builds at each point."""
        return self._second_order

    def _first_direction(
        self, flat: FlatProblem, here: Iterate, precision: Precision
    ) -> SearchDirection:
        """The first direction: by default steepest descent, by about one unit."""
        return replace(SearchDirection.steepest(here), memory=self._empty_memory(here.x))

    def _empty_memory(self, x: jax.Array) -> PyTree:
        return None

    @abc.abstractmethod
    def _next_direction(
        self, flat: FlatProblem, here: Iterate, precision: Precision, memory: PyTree, move: Move
    ) -> SearchDirection:
        """The direction after `move`. Only its memory counts unless the move was accepted."""

    def _check(self, problem: Any) -> None:
        check_function_problem(problem, takes_models=True)

    def _check_flat_problem(self, flat: FlatProblem) -> None:
        name = type(self).__name__
        if flat.problem.has_key:
            hint = ", or use `Optax`" if flat.kinks is None else ""
            raise ValueError(
                f"`{name}` compares values, so it cannot take a function with `has_key`. Pass one "
                f"fixed key through `args`{hint}."
            )
        if not self._takes_kinks:
            refuse_kinks(name, flat)

    def _differentiate(self, flat: FlatProblem, x: jax.Array) -> tuple[jax.Array, PyTree, PyTree]:
        """The gradient, `(value, aux)`, and any by-product that the method wants kept."""
        return *flat.gradient_and_output(x), None

    def _evaluate(self, flat: FlatProblem, x: jax.Array) -> tuple[Iterate, PyTree]:
        x = flat.view.ravel(flat.view.unravel(x))  # Rounds each entry to its own dtype.
        gradient, (value, aux), by_product = self._differentiate(flat, x)
        return replace(feasible_set_of(flat).point(x, value, gradient), by_product=by_product), aux

    def init(
        self, problem: FunctionProblem, x0: PyTree, key: jax.Array | None = None
    ) -> DescentState:
        self._check(problem)
        check_scalars("solver", self)
        problem.check_start(x0, "x0")
        x0 = as_start(x0)
        flat = FlatProblem(problem, x0)
        self._check_flat_problem(flat)
        feasible_set, has_transform = feasible_set_of(flat), flat.reparametrisation.has_transform
        here, aux = self._evaluate(flat, feasible_set.enter(flat.vector(x0)))
        precision = _precision(flat, here)
        monitor = ProgressMonitor.start(
            here, feasible_set.unit(here.x), precision, has_tol=self.tol is not None
        )
        proposal = self._first_direction(flat, here, precision)
        search = self._rule.init(jnp.zeros_like(here.optimality))
        is_checked = self.tol is None and self._rule.searches
        is_checked &= here.x.size <= self._most_axes or not self._has_model
        x = flat.parameters(here.x)
        line = TrialPlanner(self._rule, feasible_set, here, precision).begin_search(
            proposal, search, monitor
        )
        # `vmap` steps a finished solve too, and some functions raise at a point that is not finite.
        line = replace(line, direction=jnp.where(here.is_finite, line.direction, 0))
        return DescentState(
            x=select(here.is_finite, x, x0) if has_transform else x,
            free=here.x if has_transform else None,
            value=here.value,
            aux=aux,
            status=first_status(self, feasible_set, here, proposal),
            optimality=here.reported_optimality,
            num_steps=jnp.int32(0),
            num_iterations=jnp.int32(0),
            num_evals=jnp.int32(1),
            gradient=_whole_gradient(here),
            memory=proposal.memory,
            plan=TrialPlan(
                line=line,
                monitor=monitor,
                needs_reset=jnp.array(True),
                newton_check=NewtonCheck.blank(here.x, self._most_axes) if is_checked else None,
            ),
        )

    def advance(self, problem: FunctionProblem, state: DescentState) -> DescentState:
        """The line-search iteration of Nocedal and Wright (2006), chapter 3, a trial at a time."""
        flat = FlatProblem(problem, state.x)
        outcome = self._try_point(flat, state, may_be_unbounded=not problem.is_bounded_below)
        here, precision = outcome.here, outcome.precision
        move = move_of(
            state.plan,
            outcome.origin,
            outcome.tried_point,
            outcome.trial,
            outcome.accepted,
            outcome.is_projected,
            precision,
        )
        proposal = self._next_direction(flat, here, precision, state.memory, move)
        planner = TrialPlanner(self._rule, feasible_set_of(flat), here, precision)
        steps, iterations = state.num_steps + 1, state.num_iterations + outcome.accepted
        plan, verdict = self._plan_next_trial(
            planner, state.plan, outcome, move, proposal, steps, iterations
        )
        return DescentState(
            x=flat.parameters(here.x),
            free=None if state.free is None else here.x,
            value=here.value,
            aux=select(outcome.accepted, outcome.aux, state.aux),
            status=status_after_trial(
                self, planner.feasible_set, state.plan.monitor, outcome, proposal, verdict, steps
            ),
            optimality=here.reported_optimality,
            num_steps=steps,
            num_iterations=iterations,
            num_evals=state.num_evals + 1,
            gradient=_whole_gradient(here),
            memory=proposal.memory,
            plan=plan,
        )

    def _try_point(
        self, flat: FlatProblem, state: DescentState, may_be_unbounded: bool
    ) -> TrialOutcome:
        """Evaluate the planned point, and let the step rule judge it."""
        feasible_set, line, monitor = feasible_set_of(flat), state.plan.line, state.plan.monitor
        origin = _point(flat, state)
        precision = _precision(flat, origin)
        tried, aux = self._evaluate(flat, feasible_set.along(origin, line))
        # If a bound bent the path, the rule judges the straight chord to the point instead.
        tried_point, chord = feasible_set.along_chord(origin, tried, line)
        trial = trial_of(chord, origin, tried_point, precision, state.plan.newton_check)
        decision = self._rule.judge(line.search, trial)
        decision = conformed(self._rule, decision, line.search, line.step)
        edge = feasible_set.edge(origin, line)
        if edge is not None and self._rule.searches:
            decision = judge_projected(decision, trial, line, edge)
        runs_away = monitor.runs_away(tried, trial.rise) & may_be_unbounded
        accepted = (decision.accept | runs_away) & ~monitor.probing
        return TrialOutcome(
            origin=origin,
            tried_point=tried_point,
            here=select(accepted, replace(tried, by_product=None), origin),
            aux=aux,
            trial=trial,
            decision=decision,
            accepted=accepted,
            is_projected=jnp.array(False) if edge is None else line.step >= edge,
            is_unbounded=(tried.value == -jnp.inf) & ~monitor.probing | runs_away,
            has_diverged=self._rule.has_diverged(line.search, trial) & ~monitor.probing,
            precision=precision,
        )

    def _plan_next_trial(
        self,
        planner: TrialPlanner,
        last: TrialPlan,
        outcome: TrialOutcome,
        move: Move,
        proposal: SearchDirection,
        num_steps: jax.Array,
        num_iterations: jax.Array,
    ) -> tuple[TrialPlan, jax.Array]:
        """A new search after a move, or else another step along this one. Also gives the verdict
        of the stopping rule, whose work is rare and so lies behind branches."""
        line, monitor, decision = last.line, last.monitor, outcome.decision
        onward = planner.begin_search(proposal, decision.memory, monitor)
        retry = replace(line, step=decision.step, search=decision.memory)
        plan = TrialPlan(
            line=select(outcome.accepted, onward, retry),
            monitor=monitor.after_trial(outcome, line),
            needs_reset=move.needs_reset & ~move.usable,
            newton_check=last.newton_check,
        )
        check, running = last.newton_check, jnp.int32(Status.RUNNING)
        is_due = jnp.array(False) if check is None else check.is_due(num_iterations)
        halted = monitor.cannot_move(outcome, line, self.tol) | plan.monitor.out_of_patience
        halted |= is_due & outcome.accepted
        has_direction = onward.descends() & (move.usable | self._second_order)
        is_interim = is_due & monitor.has_fallen(outcome.here, outcome.precision)

        def replan() -> tuple[TrialPlan, jax.Array]:
            recovered = planner.recover(plan, onward.descends() & ~plan.needs_reset, line.distance)
            replanned = select(halted, planner.probe(plan), recovered)
            after_probe = planner.after_probe(
                last, outcome.tried_point, outcome.is_finite, self.tol, is_interim
            )
            return select(monitor.probing, after_probe, (replanned, running))

        is_rare = monitor.probing | halted | (outcome.accepted & ~has_direction)
        if check is None:
            return lax.cond(is_rare, replan, lambda: (plan, running))
        found = lax.cond(is_rare & ~check.is_under_way, replan, lambda: (plan, running))
        # The same check, taken from `found` so that a kernel can update its matrix in place.
        last = replace(last, newton_check=found[0].newton_check)
        return lax.cond(
            check.is_under_way,
            lambda: planner.after_check_probe(last, outcome.tried_point, num_steps, is_interim),
            lambda: found,
        )

    def multipliers(self, problem: FunctionProblem, state: DescentState) -> Multipliers:
        flat = FlatProblem(problem, state.x)
        if flat.problem.bounds is None:
            return Multipliers()
        return multipliers_at(flat, _point(flat, state).x, state.gradient)

    def _resume(
        self, problem: FunctionProblem, state: DescentState, x: PyTree, stiffening: Scalar = 1
    ) -> DescentState:
        """Start anew at `x` with what the method has learned, maybe on another function, whose
        curvature along the first direction is `stiffening` times the old one's."""
        return self._with_curvature(problem, self.init(problem, x), state, stiffening)

    def warmed(self, problem: Any, state: Any, previous: WarmStart) -> Any:
        old = previous.state
        is_own = isinstance(old, DescentState) and isinstance(state, DescentState)
        if self._has_model or not is_own or not are_alike(_learned(old), _learned(state)):
            return state
        return select(previous.is_usable, self._with_curvature(problem, state, old), state)

    def _with_curvature(
        self,
        problem: FunctionProblem,
        new: DescentState,
        state: DescentState,
        stiffening: Scalar = 1,
    ) -> DescentState:
        """The first state `new`, with a direction from the memory of `state` if that descends."""
        flat = FlatProblem(problem, new.x)
        here = _point(flat, new)
        precision, line, no = _precision(flat, here), new.plan.line, jnp.array(False)
        plan = replace(new.plan, needs_reset=state.plan.needs_reset)
        trial = trial_of(line, here, here, precision, None)
        move = move_of(plan, here, here, trial, no, no, precision)
        proposal = self._next_direction(flat, here, precision, state.memory, move)
        if not self._has_model:
            proposal = replace(proposal, guess=proposal.guess / stiffening)
        planner = TrialPlanner(self._rule, feasible_set_of(flat), here, precision)
        onward = planner.begin_search(proposal, state.plan.line.search, plan.monitor)
        resumed = replace(new, memory=proposal.memory, plan=replace(plan, line=onward))
        return select(~state.plan.needs_reset & onward.descends(), resumed, new)


@spec
class LineSearchSolver(DescentSolver):
    """A method that takes any step rule as `line_search`."""

    _: KW_ONLY
    line_search: StepRule = field(default_factory=WolfeSearch)

    _wolfe_curvature: ClassVar[float] = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.line_search, StepRule):
            raise TypeError(
                "`line_search` must be a step rule, such as `WolfeSearch()` or `FixedStep(0.1)`; "
                f"got {self.line_search!r}."
            )

    @property
    def _rule(self) -> StepRule:
        return self.line_search.suited_to(self._wolfe_curvature)


def _learned(state: DescentState) -> PyTree:
    return state.memory, state.plan.line.search


def _point(flat: FlatProblem, state: DescentState) -> Iterate:
    if state.free is not None:
        return feasible_set_of(flat).point(state.free, state.value, state.gradient)
    point = feasible_set_of(flat).point(flat.view.ravel(state.x), state.value, state.gradient)
    return replace(point, optimality=state.optimality)


def _whole_gradient(point: Iterate) -> jax.Array:
    return point.gradient if point.whole_gradient is None else point.whole_gradient


def _precision(flat: FlatProblem, point: Iterate) -> Precision:
    return Precision.of(flat.view.eps, point.value)
