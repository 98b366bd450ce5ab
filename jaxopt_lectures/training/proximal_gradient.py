"""The accelerated proximal gradient method."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.abilities import WarmStart
from jaxopt_lectures.core.flat import as_start
from jaxopt_lectures.core.options import check_scalars
from jaxopt_lectures.core.problem import Multipliers
from jaxopt_lectures.linalg.products import dot
from jaxopt_lectures.problems.flat_problem import FlatProblem
from jaxopt_lectures.problems.function_problem import FunctionProblem, check_function_problem
from jaxopt_lectures.problems.nonsmooth.composite import Composite
from jaxopt_lectures.pytrees.records import PyTree, record, spec
from jaxopt_lectures.pytrees.trees import select
from jaxopt_lectures.smooth.descent import DescentSolver
from jaxopt_lectures.smooth.geometry import Iterate, Move, Precision, SearchDirection
from jaxopt_lectures.smooth.quasi_newton.pairs import CurvaturePairs
from jaxopt_lectures.smooth.steps.backtracking import BacktrackingSearch
from jaxopt_lectures.smooth.steps.rule import StepRule
from jaxopt_lectures.training import fista

_GROWTH = 1.05  # The most that the step size grows in an iteration.
_STABLE_ZEROS = 5  # Iterations with the same zeros after which quasi-Newton steps take over.
_PAIRS = 20


@record
class Momentum:
    """The last direction looked ahead by `extrapolation`, and so by `gradient_change`.

    Attributes:
        theta: Nesterov's sequence, which is 1 after a restart.
        step_sizes: One for each variable. Between restarts they keep their ratios.
    """

    theta: jax.Array
    step_sizes: jax.Array
    extrapolation: jax.Array
    gradient_change: jax.Array


@record
class ProximalMemory:
    """`scales` estimates the inverse Hessian's diagonal."""

    momentum: Momentum
    scales: jax.Array
    pairs: CurvaturePairs
    same_zeros_count: jax.Array


@spec
class ProximalGradient(DescentSolver):
    """x ← shrink(v − t∇f(v)) from v = x + β(x − x_old): FISTA (Beck and Teboulle, 2009).

    It takes a Laplace prior or another `ProximalPrior`, and gives exact zeros. A variable stops at
    zero before it changes sign, so the value is smooth along each move and backtracking keeps it
    falling. The momentum restarts when it points uphill or a step was shortened. Each variable has
    a step size of its own, and while the zeros stay the same the other variables take L-BFGS
    steps. Without these two, correlated or badly scaled data would take many times the steps.

    It treats the penalties `L1` and `ElasticNet` as such priors. With any other `penalty` it is
    plain FISTA with restarts and one adaptive step size.
    """

    _: KW_ONLY
    max_steps: int = 100_000

    _takes_kinks: ClassVar[bool] = True

    def _check(self, problem: Any) -> None:
        check_function_problem(problem, takes_models=True, takes_penalty=True)

    def init(self, problem: FunctionProblem, x0: PyTree, key: jax.Array | None = None) -> Any:
        self._check(problem)
        if not _has_penalty(problem := _simplified(problem, x0)):
            return super().init(problem, x0, key)
        check_scalars("solver", self)
        composite = Composite(problem, x0 := as_start(x0))
        self._check_flat_problem(composite.smooth)
        return fista.first_state(self, composite, x0)

    def advance(self, problem: FunctionProblem, state: Any) -> Any:
        if not _has_penalty(problem := _simplified(problem, state.x)):
            return super().advance(problem, state)
        return fista.next_state(self, Composite(problem, state.x), state)

    def warmed(self, problem: FunctionProblem, state: Any, previous: WarmStart) -> Any:
        return super().warmed(_simplified(problem, state.x), state, previous)

    def multipliers(self, problem: FunctionProblem, state: Any) -> Multipliers:
        problem = _simplified(problem, state.x)
        return Multipliers() if _has_penalty(problem) else super().multipliers(problem, state)

    @property
    def _rule(self) -> StepRule:
        return BacktrackingSearch()

    def _empty_memory(self, x: jax.Array) -> ProximalMemory:
        zeros = jnp.zeros_like(x)
        rest = Momentum(
            theta=jnp.ones((), x.dtype),
            step_sizes=zeros,
            extrapolation=zeros,
            gradient_change=zeros,
        )
        return ProximalMemory(
            momentum=rest,
            scales=zeros + 1,
            pairs=CurvaturePairs.empty(x, _PAIRS),
            same_zeros_count=jnp.int32(0),
        )

    def _next_direction(
        self,
        flat: FlatProblem,
        here: Iterate,
        precision: Precision,
        memory: ProximalMemory,
        move: Move,
    ) -> SearchDirection:
        scales, pairs = _rescaled(memory.scales, move), memory.pairs.after(move)
        same_zeros = here.binding is None or jnp.all(here.binding == move.origin.binding)
        same_zeros_count = jnp.where(same_zeros, memory.same_zeros_count + 1, 0)

        as_planned = (move.line.step == 1) & (move.line.multiplier == 1)
        carries_on = as_planned & ~move.needs_reset & (memory.same_zeros_count < _STABLE_ZEROS)
        direction, momentum = _accelerate(memory.momentum, here.gradient, move, scales, carries_on)
        direction = jnp.where(
            same_zeros_count < _STABLE_ZEROS, direction, -pairs.times(here.gradient, scales)
        )

        momentum, same_zeros_count = select(
            move.accepted, (momentum, same_zeros_count), (memory.momentum, memory.same_zeros_count)
        )
        memory = ProximalMemory(
            momentum=momentum, scales=scales, pairs=pairs, same_zeros_count=same_zeros_count
        )
        return SearchDirection(direction=direction, memory=memory)


def _has_penalty(problem: Any) -> bool:
    return getattr(problem, "penalty", None) is not None


def _simplified(problem: FunctionProblem, x: PyTree) -> FunctionProblem:
    return problem._with_penalty_as_prior(x) if _has_penalty(problem) else problem


def _accelerate(
    old: Momentum, gradient: jax.Array, move: Move, scales: jax.Array, carries_on: jax.Array
) -> tuple[jax.Array, Momentum]:
    """The direction v − x − t∇f(v). ∇f(v) is extrapolated, which spares an evaluation."""
    step, change, t = move.s - old.extrapolation, move.y - old.gradient_change, old.step_sizes
    # The restart test of O'Donoghue and Candès (2015).
    carries_on &= dot(step, move.s / t) >= 0
    # t must stay below the inverse of the curvature that the last gradient step met.
    most_growth = dot(step, step / t) / dot(step, change)
    t = jnp.where(
        carries_on, t * jnp.where(most_growth > 0, jnp.minimum(most_growth, _GROWTH), 1), scales
    )

    theta = jnp.where(carries_on, old.theta, 1)
    next_theta = (1 + jnp.sqrt(1 + 4 * theta**2)) / 2
    beta = (theta - 1) / next_theta
    new = Momentum(
        theta=next_theta, step_sizes=t, extrapolation=beta * move.s, gradient_change=beta * move.y
    )
    return new.extrapolation - t * (gradient + new.gradient_change), new


def _rescaled(scales: jax.Array, move: Move) -> jax.Array:
    """The diagonal of the BFGS update, after sizing (Gilbert and Lemaréchal, 1989)."""
    s, y = move.s, move.y
    curvatures = dot(y / move.sy, scales * y) / scales
    pushed = curvatures * s
    curvatures += y / move.sy * y - pushed / dot(s, pushed) * pushed
    return jnp.where(
        move.usable & (curvatures > 0) & (curvatures < jnp.inf), 1 / curvatures, scales
    )
