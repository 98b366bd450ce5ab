"""The one step that all smooth methods share: try a point, take it or not, and plan the next.

A method supplies directions, and a step rule decides on trials. A run that gets no further halts.
"""

import abc
from dataclasses import KW_ONLY, field, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.abilities import (
    HasMultipliers,
    HasWarmStart,
    WarmStart,
)
from jaxopt_lectures.core.flat import as_start
from jaxopt_lectures.core.options import check_scalars
from jaxopt_lectures.core.problem import Multipliers
from jaxopt_lectures.core.solver import HALTED, Method, OpenTol, has_halted
from jaxopt_lectures.core.status import Status
from jaxopt_lectures.judge.halting import LastVerdict, Patience, status_after_step
from jaxopt_lectures.judge.minimum import (
    Verdict,
    judge_minimum,
    judge_users_steps,
    no_verdict,
)
from jaxopt_lectures.judge.probes import NOISE_MARGIN, Surface
from jaxopt_lectures.linalg.products import dot, max_norm, or_one
from jaxopt_lectures.problems.feasible_set import FeasibleSet, Iterate
from jaxopt_lectures.problems.flat_problem import FlatProblem, refuse_kinks
from jaxopt_lectures.problems.function_problem import FunctionProblem, check_function_problem
from jaxopt_lectures.pytrees.records import PyTree, Scalar, spec
from jaxopt_lectures.pytrees.trees import are_alike, select, when
from jaxopt_lectures.smooth import endings
from jaxopt_lectures.smooth.geometry import Line, Move, SearchDirection
from jaxopt_lectures.smooth.projection import allowed, along_chord, first_corner, judge_projected
from jaxopt_lectures.smooth.state import DescentState, point_of, published
from jaxopt_lectures.smooth.steps.rule import StepRule, conformed
from jaxopt_lectures.smooth.steps.wolfe import WolfeSearch
from jaxopt_lectures.smooth.trial import crosses_kink, is_contradicted, move_of, trial_of

_SHRUNK = 0.01  # Until its step is so short, a model goes by slopes, however large the value.
_PATIENCE = 10  # Iterations that change neither the value nor the least gradient.
_MOST_EVALS = 4  # Times the budget of steps: then the judge ceases to help a run on.
_ROUNDING = 32  # In machine epsilons: the error that a chain of operations may build up.


@spec
class DescentSolver(Method, HasMultipliers, HasWarmStart):
    """A method that moves along one direction after another."""

    # Whether the method sees the Hessian, and so needs no curvature from its moves.
    _second_order: ClassVar[bool] = False
    _takes_kinks: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def _rule(self) -> StepRule: ...

    @property
    def may_halt(self) -> bool:
        return isinstance(self.tol, OpenTol | None)

    @property
    def _has_model(self) -> bool:
        """Whether its own steps minimise a quadratic model that it builds at each point."""
        return self._second_order

    def _arrears(self, memory: PyTree) -> jax.Array | int:
        """The products of those searches for the model's minimum that have run out of them."""
        return 0

    def _first_direction(self, flat: FlatProblem, here: Iterate) -> SearchDirection:
        """The first direction: by default steepest descent, by about one unit."""
        return replace(SearchDirection.steepest(here), memory=self._empty_memory(here.x))

    def _empty_memory(self, x: jax.Array) -> PyTree:
        return None

    @abc.abstractmethod
    def _next_direction(
        self, flat: FlatProblem, here: Iterate, memory: PyTree, move: Move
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

    def _evaluate(self, flat: FlatProblem, x: jax.Array) -> Iterate:
        gradient, (value, aux), by_product = self._differentiate(flat, x)
        return replace(FeasibleSet(flat).point(x, value, gradient, aux), by_product=by_product)

    def init(
        self, problem: FunctionProblem, x0: PyTree, key: jax.Array | None = None
    ) -> DescentState:
        self._check(problem)
        check_scalars("solver", self)
        problem.check_start(x0, "x0")
        flat = FlatProblem(problem, x0 := as_start(x0))
        self._check_flat_problem(flat)
        feasible_set, zero = FeasibleSet(flat), jnp.int32(0)
        x, evals = feasible_set.start(flat.vector(x0))
        here = self._evaluate(flat, x)
        proposal = self._first_direction(flat, here)
        line = self._begin_search(flat, here, proposal, self._rule.init(0 * here.optimality))
        status = self._status(
            here,
            proposal,
            zero,
            (feasible_set.is_empty, Status.INFEASIBLE),
            (here.value == -jnp.inf, Status.UNBOUNDED),
            (~here.is_finite, Status.NOT_FINITE),
            (feasible_set.falls_at_limit(here, here.value), Status.UNBOUNDED),
        )
        fields = published(flat, here)
        if flat.reparametrisation.has_transform:
            fields["x"] = select(here.is_finite, fields["x"], x0)
        return DescentState(
            **fields,
            status=status,
            num_steps=zero,
            num_iterations=zero,
            num_evals=evals + 1,
            memory=proposal.memory,
            # `vmap` steps a finished solve too, and some functions raise if x is not finite.
            line=replace(line, direction=jnp.where(here.is_finite, line.direction, 0)),
            needs_reset=jnp.array(True),
            is_blocked=jnp.array(False),
            patience=Patience.fresh(here.x),
            verdict=LastVerdict.none(here.value, here.x),
            divergence_limit=tolerances.divergence_limit(here.x, flat.eps_at(here.value)),
        )

    def advance(self, problem: FunctionProblem, state: DescentState) -> DescentState:
        """The line-search iteration of Nocedal and Wright (2006), chapter 3, a trial at a time."""
        flat, line, rule = FlatProblem(problem, state.x), state.line, self._rule
        feasible_set, origin, eps = (
            FeasibleSet(flat),
            point_of(flat, state),
            flat.eps_at(state.value),
        )
        size = jnp.abs(origin.value).astype(origin.x.dtype)
        through_x = jnp.sum(jnp.abs(origin.gradient * origin.x))
        noise = min(_ROUNDING * eps, 2**-6) * (size + through_x)
        noise += NOISE_MARGIN * state.verdict.noise_at(origin.value)

        # Try the next point. If a bound bent the path, the rule sees the straight chord to it.
        tried = seen = self._evaluate(flat, feasible_set.moved(origin, line.step * line.direction))
        path, is_projected = line, jnp.array(False)
        if flat.box is not None:
            corner = first_corner(feasible_set.around(origin), origin, line)
            seen, chord = along_chord(feasible_set, origin, tried, line)
            path = select(is_projected := line.step >= corner, chord, line)
        trial = trial_of(path, origin, seen, noise)

        # Let the rule decide whether to move there.
        decision = conformed(rule, rule.judge(line.search, trial), line.search, line.step)
        if flat.box is not None and rule.searches:
            decision = judge_projected(decision, trial, line, corner)
        runs_away = not problem.is_bounded_below and endings.is_running_away(state, tried, trial)
        is_suspect = self.without_tol(
            lambda: rule.searches and endings.meets_windfall(state, trial)
        )
        accepted = (decision.accept & jnp.logical_not(is_suspect)) | runs_away
        here = select(accepted, replace(tried, by_product=None), origin)

        # Learn from the move and begin a new search, or else go on with this one.
        flags = {"is_projected": is_projected, "needs_reset": state.needs_reset}
        move = move_of(line, origin, seen, trial.rise, accepted=accepted, **flags, eps=eps)
        proposal = self._next_direction(flat, here, state.memory, move)
        onward, needs_reset = self._next_search(flat, here, proposal, move, decision.memory)
        retry = replace(line, step=decision.step, search=decision.memory)

        # Halt if the steps are lost in rounding or in noise, or have long brought nothing.
        steps, iterations = state.num_steps + 1, state.num_iterations + accepted
        matters = jnp.abs(trial.rise) > jnp.minimum(noise, tolerances.NO_MOVE(eps) * through_x)
        patience = state.patience.after(here.optimality, matters)
        patience = select(accepted, patience, state.patience)
        is_blind = (not self._has_model) | (~accepted & (line.step < _SHRUNK))
        least_fall = eps * through_x + is_blind * tolerances.VANISHED(eps) * size
        is_lost = -line.step * line.mean_slope() <= least_fall
        is_lost &= (accepted | (decision.step <= line.step)) & ~is_projected
        halts = is_lost | is_suspect | (patience.idle_steps >= _PATIENCE)
        halts |= ~accepted & (is_contradicted(trial) | ~jnp.isfinite(decision.step * line.slope))
        is_fit = self._has_model and not self._second_order
        is_due = endings.is_due(state, here, eps, rule.searches, is_fit)
        halts |= self.without_tol(
            lambda: (
                (~accepted & crosses_kink(trial) & (trial.rise < endings.ALL_BUT**2 * size))
                | (accepted & is_due & jnp.logical_not(proposal.saddle))
            )
        )
        status = self._status(
            here,
            replace(proposal, is_converged=proposal.is_converged & accepted),
            steps,
            ((tried.value == -jnp.inf) | runs_away, Status.UNBOUNDED),
            (rule.has_diverged(line.search, trial), Status.NOT_FINITE),
            halts=halts,
        )
        new = replace(
            state,
            **published(flat, here),
            status=endings.unless_unbounded(feasible_set, here, state.verdict, status),
            num_steps=steps,
            num_iterations=iterations,
            num_evals=state.num_evals + 1,
            memory=proposal.memory,
            line=select(accepted, onward, retry),
            needs_reset=needs_reset,
            is_blocked=state.is_blocked | ~tried.is_finite,
            patience=patience,
        )
        # With a `tol` the verdict takes no evaluation, so it need not wait.
        return (
            new if self.may_halt else when(has_halted(new), lambda: self.judged(problem, new), new)
        )

    def _status(
        self,
        here: Iterate,
        proposal: SearchDirection,
        num_steps: jax.Array,
        *failures: tuple[jax.Array | bool, Status],
        halts: jax.Array | bool = False,
    ) -> jax.Array:
        optimality = jnp.where(proposal.saddle, jnp.inf, here.reported_optimality)
        return status_after_step(
            self, optimality, num_steps, *failures, halts=halts, is_exact=proposal.is_converged
        )

    def _begin_search(
        self, flat: FlatProblem, here: Iterate, proposal: SearchDirection, search: PyTree
    ) -> Line:
        zero = jnp.zeros_like(here.optimality)
        multiplier = self._rule.first_step(search, zero + proposal.guess)
        direction = multiplier * allowed(FeasibleSet(flat), here, proposal.direction)
        return Line(
            direction=direction,
            multiplier=multiplier,
            slope=dot(here.gradient, direction),
            concavity=proposal.concavity * multiplier * multiplier,
            step=zero + 1,
            search=self._rule.begin(search, zero),
        )

    def _next_search(
        self,
        flat: FlatProblem,
        here: Iterate,
        proposal: SearchDirection,
        move: Move,
        search: PyTree,
    ) -> tuple[Line, jax.Array]:
        """The search after a `move`, and whether the method must then forget its memory."""
        line, needs_reset = (
            self._begin_search(flat, here, proposal, search),
            move.needs_reset & ~move.usable,
        )

        def without_curvature() -> tuple[Line, jax.Array]:
            """Nothing gives the step a length, so go twice as far as last time."""
            keeps = line.descends() & ~needs_reset
            direction = jnp.where(keeps, line.direction / line.multiplier, -here.gradient)
            guess = or_one(2 * max_norm(move.s) / max_norm(direction))
            longer = SearchDirection(direction=direction, guess=guess)
            return self._begin_search(flat, here, longer, search), ~keeps

        is_sound = line.descends() & (move.usable | self._second_order)
        return lax.cond(move.accepted & ~is_sound, without_curvature, lambda: (line, needs_reset))

    def _is_stranded(self, state: DescentState, verdict: Verdict) -> jax.Array:
        """Whether the run should end for want of a better start."""
        return jnp.array(False)

    def judged(self, problem: FunctionProblem, state: DescentState) -> DescentState:
        flat = FlatProblem(problem, state.x)
        feasible_set, origin = FeasibleSet(flat), point_of(flat, state)
        judge = judge_minimum if self._rule.searches else judge_users_steps
        # A run that has missed Newton's steps may lie in a flat valley, which takes long to probe.
        arrears = self._arrears(state.memory)
        follows_newton = self._has_model and (arrears == 0) & ~endings.is_creeping(state)
        surface, work = (
            Surface(feasible_set, follows_newton=follows_newton),
            state.num_steps + arrears,
        )
        # In noise the value changes for ever, so only a new low is a gain.
        lowest = replace(
            origin, value=jnp.minimum(origin.value, state.verdict.value).astype(origin.value.dtype)
        )
        verdict = self.by_tol(
            lambda: judge(surface, origin, state.verdict, work),
            lambda _: replace(no_verdict(lowest, state.verdict, state.is_blocked), point=origin),
        )
        is_stranded = self._is_stranded(state, verdict)
        here, is_solution = (
            select(is_stranded, origin, verdict.point),
            verdict.is_minimum & ~verdict.is_plateau,
        )
        status = verdict.last.status(
            self, here.reported_optimality, state.num_steps, is_solution, verdict.is_blocked
        )
        is_spent = state.num_evals // _MOST_EVALS > jnp.maximum(self.max_steps, Method.max_steps)
        gives_up = is_stranded | (is_spent & (status == Status.RUNNING.value))
        status = jnp.where(gives_up, Status.STALLED.value, status)
        is_new = verdict.asks_again & (status == Status.RUNNING.value)
        status = jnp.where(is_new & self._rule.searches, HALTED, status)
        # Start afresh along the judge's next step, in the units of a gradient as methods expect.
        guess = or_one(max_norm(verdict.step) / or_one(here.optimality))
        newton = {"direction": verdict.step / guess, "guess": guess}
        steepest = SearchDirection.steepest(here)
        is_downhill = dot(here.gradient, verdict.step) < 0
        onward = select(is_downhill, replace(steepest, **newton), steepest)
        return replace(
            state,
            **published(flat, here),
            status=endings.unless_unbounded(feasible_set, here, state.verdict, status),
            num_evals=state.num_evals + verdict.num_evals,
            line=self._begin_search(flat, here, onward, state.line.search),
            needs_reset=jnp.array(True),
            is_blocked=jnp.array(False),
            patience=Patience.fresh(here.x),
            verdict=verdict.last,
        )

    def multipliers(self, problem: FunctionProblem, state: DescentState) -> Multipliers:
        flat = FlatProblem(problem, state.x)
        return FeasibleSet(flat).multipliers(point_of(flat, state).x, state.gradient)

    def resumed(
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
        self, problem: FunctionProblem, new: DescentState, old: DescentState, stiffening: Scalar = 1
    ) -> DescentState:
        """The first state `new`, with a direction from the memory of `old` if that descends."""
        flat, no = FlatProblem(problem, new.x), jnp.array(False)
        here, flags = point_of(flat, new), {"accepted": no, "is_projected": no, "needs_reset": no}
        move = move_of(new.line, here, here, 0 * here.optimality, **flags, eps=flat.view.eps)
        proposal = self._next_direction(flat, here, old.memory, move)
        if not self._has_model:
            proposal = replace(proposal, guess=proposal.guess / stiffening)
        line = self._begin_search(flat, here, proposal, old.line.search)
        resumed = replace(new, memory=proposal.memory, line=line, needs_reset=no)
        return select(~old.needs_reset & line.descends(), resumed, new)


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
    return state.memory, state.line.search
