"""The outer loop of the methods that minimise one penalised objective after another."""

from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxopt_lectures.constrained.common import ACCEPTABLE, Doubt, box_of, check, horizon, ratio
from jaxopt_lectures.constrained.gauge import EVALUATIONS, Gauge, gauge_at
from jaxopt_lectures.core.constraints import Constraints
from jaxopt_lectures.core.derivatives import Surface
from jaxopt_lectures.core.flat import as_start
from jaxopt_lectures.core.function_problem import FunctionProblem
from jaxopt_lectures.core.lagrangian import Lagrangian
from jaxopt_lectures.core.problem import Multipliers
from jaxopt_lectures.core.records import PyTree, record, spec
from jaxopt_lectures.core.solver import Method, State, is_running
from jaxopt_lectures.core.status import Status, first_that_holds
from jaxopt_lectures.core.trees import select, when
from jaxopt_lectures.linalg.products import dot, max_norm
from jaxopt_lectures.smooth.descent import DescentSolver
from jaxopt_lectures.training.choice import descent_method

_FIRST_STIFFNESS = 10.0
_PROGRESS = 0.25  # The part of its error that a round may leave.
_ROUGHLY = 1e-2  # A round that makes progress ends when its gradient has shrunk by this factor.
_STATIONARY = 0.33  # The largest relative gradient of the Lagrangian at a solution, as a power of ε.
_PATIENCE = 3
_HOPELESS = -0.5  # From this power of ε on, a stiffness that moves nothing shows infeasibility.


@record
class Round:
    """One inner minimisation, with the penalties `stiffness`·f/c² in the units of the `gauge`.

    It began at `anchor`, with a gradient of size `slope`, and must improve on `error`. That is
    `exact` if the round before ran to its end. `idle` counts the rounds that were feasible but did
    not end at a stationary point.
    """

    multipliers: jax.Array
    stiffness: jax.Array
    gauge: Gauge
    anchor: jax.Array
    error: jax.Array
    exact: jax.Array
    idle: jax.Array
    slope: jax.Array

    @property
    def penalties(self) -> jax.Array:
        return self.stiffness * (self.gauge.f / self.gauge.c) / self.gauge.c


@record
class PenaltyState(State):
    """`inner` is the inner solver's state in the present round. The rest is private."""

    inner: Any
    round: Round
    first_value: jax.Array
    floor: jax.Array
    horizon: jax.Array
    doubt: Doubt


@spec
class PenaltyMethod(Method):
    """A step is one of the `inner` solver, and may begin a new round."""

    inner: DescentSolver | None = None

    _updates_multipliers: ClassVar[bool]
    _goal: ClassVar[float]  # The relative error that ends a run, as a power of ε.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.inner, DescentSolver | None):
            raise TypeError(f"`inner` must be a smooth solver, such as `LBFGS()`; got {self.inner!r}.")

    def _inner(self, surface: Surface) -> DescentSolver:
        return self.inner or descent_method(surface.chart, surface.view.size)

    def init(self, problem: FunctionProblem, x0: PyTree, key: jax.Array | None = None) -> PenaltyState:
        check(self, problem)
        problem.check_start(x0, "x0")
        x0 = as_start(x0)
        surface, constraints = Surface(problem, x0), Constraints(problem, x0)
        x = box_of(surface).clip(surface.vector(x0))
        floor = jnp.where(0 < (largest := max_norm(x)), jnp.clip(largest, 1e-6, 1), 1)
        zeros, stiffness = jnp.zeros(len(constraints.is_equality), x.dtype), jnp.full_like(floor, _FIRST_STIFFNESS)
        inner, round_ = self._begin(surface, constraints, x, floor, zeros, stiffness)
        value, optimality = _value(surface, inner), _optimality(constraints, inner, round_)
        failed = (inner.status == Status.NOT_FINITE.value) | (inner.status == Status.INFEASIBLE.value)
        return PenaltyState(
            x=inner.x,
            value=value,
            aux=inner.aux.aux,
            status=first_that_holds(
                (failed, inner.status),
                (optimality <= (0 if self.tol is None else self.tol), Status.CONVERGED),
                (self.max_steps == 0, Status.MAX_STEPS),
            ),
            optimality=optimality,
            num_steps=jnp.int32(0),
            num_iterations=jnp.int32(0),
            num_evals=inner.num_evals + EVALUATIONS,
            inner=inner,
            round=round_,
            first_value=value,
            floor=floor,
            horizon=horizon(x, surface.view.eps),
            doubt=Doubt.none(x.dtype),
        )

    def _begin(
        self, surface: Surface, constraints: Constraints, x: jax.Array, floor: jax.Array, multipliers: jax.Array, stiffness: jax.Array, last: Any = None,
    ) -> tuple[Any, Round]:
        gauge = gauge_at(surface, constraints, x, floor)
        round_ = Round(multipliers=multipliers, stiffness=stiffness, gauge=gauge, anchor=x, error=stiffness, exact=jnp.array(False), idle=jnp.int32(0), slope=stiffness)
        solver, problem, start = self._inner(surface), _subproblem(surface.problem, round_), surface.parameters(x)
        inner = solver.init(problem, start) if last is None else solver._resume(problem, last, start)
        return inner, replace(round_, error=_error(constraints, round_, inner.aux.c), slope=inner.optimality)

    def _advance(self, problem: FunctionProblem, state: PenaltyState) -> PenaltyState:
        surface, constraints = Surface(problem, state.x), Constraints(problem, state.x)
        last, round_ = state.inner, state.round
        inner = self._inner(surface).step(_subproblem(problem, round_), last)
        state = replace(
            state,
            inner=inner,
            num_steps=state.num_steps + 1,
            num_iterations=state.num_iterations + inner.num_iterations - last.num_iterations,
            num_evals=state.num_evals + inner.num_evals - last.num_evals,
        )
        errors = [round_.error, _error(constraints, round_, inner.aux.c)]
        progress = errors[1] <= _PROGRESS * errors[0]
        rough = (inner.optimality <= _ROUGHLY * round_.slope) & (errors[1] > surface.view.eps**self._goal)
        over = ~is_running(inner) | (rough & progress) | (inner.num_steps >= 500 + 10 * surface.view.size**0.5)
        state = when(over, lambda: self._next_round(surface, constraints, state, errors), state)

        inner = state.inner
        optimality = _optimality(constraints, inner, state.round)
        status = first_that_holds(
            (self.tol is not None and optimality <= self.tol, Status.CONVERGED),
            (~is_running(state), state.status),
            (state.num_steps >= self.max_steps, Status.MAX_STEPS),
        )
        return replace(state, x=inner.x, value=_value(surface, inner), aux=inner.aux.aux, optimality=optimality, status=status)

    def _next_round(
        self, surface: Surface, constraints: Constraints, state: PenaltyState, errors: list[jax.Array]
    ) -> PenaltyState:
        """End the run, or begin another round."""
        inner, round_, eps = state.inner, state.round, surface.view.eps
        x, c, gauge = surface.vector(inner.x), inner.aux.c, round_.gauge
        multipliers, violations = _estimates(constraints, inner, round_), constraints.violations(c)
        ended = lambda status: inner.status == status.value
        growth = jnp.maximum(max_norm(x / jnp.where(gauge.sizes > 0, gauge.sizes, 1)), 1)
        feasible = ratio(violations, gauge.c * growth) <= eps**ACCEPTABLE
        far = ended(Status.UNBOUNDED) | (max_norm(x) > state.horizon)
        moved = ratio(jnp.abs(x - round_.anchor), gauge.sizes)
        progress = errors[1] <= _PROGRESS * errors[0]

        # λᵀc is the error of the value. It shows a violation that the gauge makes look small.
        value = _value(surface, inner)
        gap = ratio(dot(abs(multipliers), abs(c)), abs(value) + abs(value - state.first_value)).astype(x.dtype)
        error = jnp.maximum(errors[1], jnp.minimum(gap, errors[1] / eps**0.4))
        stagnant = round_.exact & (errors[1] >= errors[0] / 2)
        at_limit = (error <= eps**self._goal) & (self.tol is None)
        at_limit |= (errors[1] <= 16 * eps) | ((error <= eps**ACCEPTABLE) & stagnant)
        # A stiff penalty makes any point near the constraints look stationary to the inner solver.
        slope = surface.least_subgradient(x, inner.gradient)
        slope = jnp.where(box_of(surface).blocks(x, -slope), 0, slope) * gauge.sizes
        terms = gauge.f + max_norm(multipliers * gauge.lengths)
        stationary = ended(Status.CONVERGED) & (max_norm(slope) <= eps**_STATIONARY * terms) & (growth < 10)
        fails = at_limit & ~is_running(inner) & ~stationary
        idle = jnp.where(fails & (moved < 1e-3), round_.idle + 1, 0)
        at_rest = (at_limit & stationary) | (idle >= _PATIENCE)
        hopeless = (round_.stiffness >= eps**_HOPELESS) & stagnant & (moved < eps**0.25)
        trapped = hopeless & ~feasible
        doubt = select(trapped, state.doubt.after(jnp.max(violations)), state.doubt)
        status = first_that_holds(
            (far & feasible, Status.UNBOUNDED),
            (at_rest & stationary & (self.tol is None), Status.CONVERGED),
            (at_rest & ended(Status.NOT_FINITE), Status.NOT_FINITE),
            (at_rest | (round_.stiffness > eps**-1.5), Status.STALLED),
            (trapped & doubt.is_settled, Status.INFEASIBLE),
        )

        # A penalty too weak to hold the run is raised, and the round is taken again.
        escaped = far | (errors[1] > 1e3 * jnp.maximum(errors[0], 1))
        factor = jnp.where(escaped | (errors[1] > 0.9 * errors[0]) & (moved < 1e-2), 100, 10)
        if self._updates_multipliers:
            factor = jnp.where(fails, 0.1, jnp.where(progress | at_limit, 1, factor))
            multipliers = jnp.where(escaped, round_.multipliers, multipliers)
        else:
            factor, multipliers = jnp.where(at_limit, 1, factor), round_.multipliers
        x = jnp.where(trapped, doubt.kicked(box_of(surface), x, gauge.sizes), jnp.where(escaped, round_.anchor, x))
        stiffness = jnp.where(trapped, 1e4, factor * round_.stiffness)
        floor = jnp.clip(max_norm(x), state.floor, 1)
        exact = ~is_running(inner) & ~escaped & ~trapped
        inner, round_ = self._begin(surface, constraints, x, floor, multipliers * ~trapped, stiffness, inner)
        # A round that was cut short may have met the constraints by luck.
        error = jnp.maximum(round_.error, ~exact * 3 * _ROUGHLY * errors[0])
        round_ = replace(round_, error=error, exact=exact, idle=idle)
        onward = replace(
            state, inner=inner, round=round_, floor=floor, doubt=doubt, num_evals=state.num_evals + inner.num_evals + EVALUATIONS,
        )
        return select(status == Status.RUNNING.value, onward, replace(state, status=status))

    def _multipliers(self, problem: FunctionProblem, state: PenaltyState) -> Multipliers:
        constraints, solver = Constraints(problem, state.x), self._inner(Surface(problem, state.x))
        of_bounds = solver._multipliers(_subproblem(problem, state.round), state.inner)
        return constraints.unravel(_estimates(constraints, state.inner, state.round), of_bounds)

    def _violation(self, problem: FunctionProblem, state: PenaltyState) -> jax.Array:
        return jnp.max(Constraints(problem, state.x).violations(state.inner.aux.c))


def _subproblem(problem: FunctionProblem, round_: Round) -> Lagrangian:
    return Lagrangian.of(problem, round_.multipliers, round_.penalties)


def _estimates(constraints: Constraints, inner: Any, round_: Round) -> jax.Array:
    """The multipliers for which the inner gradient is the Lagrangian's."""
    estimates = round_.multipliers + round_.penalties * inner.aux.c
    return jnp.where(constraints.is_equality, estimates, jnp.maximum(estimates, 0))


def _error(constraints: Constraints, round_: Round, c: jax.Array) -> jax.Array:
    """The relative violation, or slack in an inequality that has a multiplier."""
    felt = jnp.where(constraints.is_equality, c, jnp.maximum(c, -round_.multipliers / round_.penalties))
    return max_norm(felt / round_.gauge.c)


def _optimality(constraints: Constraints, inner: Any, round_: Round) -> jax.Array:
    return constraints.optimality(inner.aux.c, _estimates(constraints, inner, round_), inner.optimality)


def _value(surface: Surface, inner: Any) -> jax.Array:
    return surface.problem._with_prior(lambda _: (inner.aux.cost, None))(inner.x)[0]
