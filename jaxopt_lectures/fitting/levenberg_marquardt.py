"""The Levenberg–Marquardt method."""

import functools
from dataclasses import KW_ONLY, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.options import check_choice
from jaxopt_lectures.fitting.dense_model import DenseModel
from jaxopt_lectures.fitting.linearisation import (
    FlatResiduals,
    LinearModel,
    check_least_squares,
    check_priors,
)
from jaxopt_lectures.fitting.matrix_free_model import MatrixFreeModel
from jaxopt_lectures.judge.minimum import Verdict
from jaxopt_lectures.linalg.choice import LINEAR_SOLVERS, LinearSolver, choose_linear_solver
from jaxopt_lectures.linalg.products import norm
from jaxopt_lectures.linalg.tolerances import eps_of
from jaxopt_lectures.problems.feasible_set import Iterate
from jaxopt_lectures.problems.flat_problem import FlatProblem
from jaxopt_lectures.pytrees.records import PyTree, record, spec
from jaxopt_lectures.pytrees.trees import when
from jaxopt_lectures.smooth.descent import DescentSolver
from jaxopt_lectures.smooth.geometry import Move, SearchDirection
from jaxopt_lectures.smooth.projection import over_free_variables
from jaxopt_lectures.smooth.state import DescentState
from jaxopt_lectures.smooth.steps.rule import StepRule
from jaxopt_lectures.smooth.trust_region import RETRY, next_radius

_SHORT_STEP_LIMIT = 0.25
_EXACT = 0.01  # The step limit doubles after each step whose fall was predicted this well.
_LOOSEN = 16
_MOST_ATTEMPTS = 32


@record
class ScaledTrustRegion:
    """The trust region ‖Dp‖ ≤ `radius`, and the rise `predicted` for the step in hand.

    Attributes:
        units: The diagonal of D.
        sizes: The greatest size that each parameter has had; infinite if it began at zero.
        step_limit: A limit on the root mean square of p / `sizes`.
        radius: Zero until the model has given it a scale.
        arrears: See `DescentSolver`.
    """

    units: jax.Array
    sizes: jax.Array
    step_limit: jax.Array
    radius: jax.Array
    predicted: jax.Array
    arrears: jax.Array


@spec
class LevenbergMarquardt(DescentSolver):
    """Solve (JᵀJ + λD²)p = −Jᵀr, with the least λ that keeps ‖Dp‖ ≤ Δ (Moré, 1978).

    D holds the greatest length that each column of J has had, so the parameters' units do not
    matter, and Δ follows the ratio of actual to predicted decrease. Unlike Moré's, this D also
    keeps a step short beside each parameter's own size, for as long as the problem looks nonlinear.

    Attributes:
        linear_solver: `"dense"` (QR), `"sparse"`, or `"matrix_free"` (conjugate gradients on
            products with J). `"auto"` is sparse past 64 variables if the problem has a `sparsity`,
            and otherwise matrix-free past 512 variables, or 2²⁶ entries in J.
    """

    _: KW_ONLY
    linear_solver: LinearSolver = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("linear_solver", self.linear_solver, LINEAR_SOLVERS)

    @property
    def _rule(self) -> StepRule:
        return RETRY

    @property
    def _has_model(self) -> bool:
        return True

    def _check(self, problem: Any) -> None:
        check_least_squares(self, problem)

    def _check_flat_problem(self, flat: FlatProblem) -> None:
        super()._check_flat_problem(flat)
        check_priors(self, flat)

    def _linear_solver(self, flat: FlatProblem, x: jax.Array) -> LinearSolver:
        return choose_linear_solver(
            self.linear_solver,
            "least_squares",
            (FlatResiduals(flat).count(x), x.size),
            is_sparse=getattr(flat.problem, "sparsity", None) is not None,
            has_products=flat.problem.autodiff != "forward",
        )

    def _arrears(self, memory: ScaledTrustRegion) -> jax.Array:
        return memory.arrears

    def _differentiate(self, flat: FlatProblem, x: jax.Array) -> tuple[jax.Array, PyTree, PyTree]:
        if (kind := self._linear_solver(flat, x)) == "matrix_free":
            return super()._differentiate(flat, x)
        return FlatResiduals(flat).linearise(x, is_sparse=kind == "sparse")

    def _first_direction(self, flat: FlatProblem, here: Iterate) -> SearchDirection:
        zero = jnp.zeros_like(here.optimality)
        region = ScaledTrustRegion(
            units=jnp.zeros_like(here.x),
            sizes=jnp.where(here.x == 0, jnp.inf, jnp.abs(here.x)),
            step_limit=zero + _SHORT_STEP_LIMIT,
            radius=zero,
            predicted=zero,
            arrears=jnp.int32(0),
        )
        return self._direction(flat, here, here.by_product, region)

    def _next_direction(
        self, flat: FlatProblem, here: Iterate, memory: ScaledTrustRegion, move: Move
    ) -> SearchDirection:
        length = norm(memory.units * move.s)
        radius = next_radius(memory.radius, length, memory.predicted, move, jnp.zeros_like(length))
        exact = jnp.abs(move.rise / memory.predicted - 1) < _EXACT
        region = replace(
            memory,
            units=jnp.where(radius > 0, memory.units, 0),
            sizes=jnp.maximum(memory.sizes, jnp.abs(here.x)),
            step_limit=jnp.where(exact, 2 * memory.step_limit, _SHORT_STEP_LIMIT),
            radius=radius,
        )
        direction = functools.partial(self._direction, flat, here, move.tried.by_product, region)
        return when(move.accepted, direction, SearchDirection.unset(here, memory))

    def _is_stranded(self, state: DescentState, verdict: Verdict) -> jax.Array:
        """A parameter has never had an effect, though it has one farther off, as with a peak that
        was guessed to lie beyond the data. A leap from there would end in any minimum at all."""
        is_exact = state.value <= eps_of(state.value) * state.verdict.first_value
        return verdict.has_ledge & jnp.any(state.memory.units == 0) & ~is_exact

    def _direction(
        self, flat: FlatProblem, here: Iterate, linear: Any, region: ScaledTrustRegion
    ) -> SearchDirection:
        kind, eps = self._linear_solver(flat, here.x), flat.eps_at(here.value)

        def solve(binding: jax.Array | None) -> SearchDirection:
            model: LinearModel
            if kind == "matrix_free":
                model = MatrixFreeModel.of(FlatResiduals(flat), here, binding)
            elif kind == "dense":
                model = DenseModel.of(linear, here.x, binding, eps)
            else:
                from jaxopt_lectures.fitting.sparse_model import SparseModel

                model = SparseModel.of(linear, here.x, binding, eps)
            units = jnp.maximum(region.units, model.norms)
            # A first step may change x by its own size; from near zero, by a part of ‖r‖.
            if kind == "matrix_free":
                length = FlatResiduals(flat).length(here.x, here.value)
            else:
                length = linear.residual_norm
            first = jnp.maximum(norm(units * here.x), length / 10)
            radius = jnp.where(region.radius > 0, region.radius, first)
            memory = replace(region, units=units, radius=radius)
            if kind == "dense":  # A limit on each parameter suits only a few of them.
                step, memory = _limited_step(model, memory, region.radius == 0, eps)
            elif isinstance(model, MatrixFreeModel):
                step, arrears = model.step_and_arrears(units, radius, region.arrears)
                memory = replace(memory, predicted=model.rise(step), arrears=arrears)
            else:
                step = model.step(units, radius)
                memory = replace(memory, predicted=model.rise(step))
            unset = SearchDirection.unset(here, memory)
            return replace(unset, direction=step, is_converged=model.is_converged)

        return over_free_variables(flat, here, solve, region)


def _limited_step(
    model: LinearModel, region: ScaledTrustRegion, first: jax.Array, eps: float
) -> tuple[jax.Array, ScaledTrustRegion]:
    """D alone would fling a parameter of little effect onto a plateau, where it has none.

    But a step that gains next to nothing would drown in rounding and pass for convergence, so
    the limit is loosened until it gains more, and so is a `first` radius, which is only a guess.
    """

    def attempt(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        left, _, region = carry
        limiting_units = region.radius / (region.step_limit * region.sizes.size**0.5 * region.sizes)
        step = model.step(jnp.maximum(region.units, limiting_units), region.radius)
        predicted = model.rise(step)
        futile = -predicted < tolerances.FUTILE_GAIN(eps) * model.greatest_decrease
        is_limited = jnp.any((limiting_units > region.units) & (model.norms > 0))
        again = futile & (is_limited | (first & model.full_rank)) & (left > 1)
        return (
            jnp.where(again, left - 1, 0),
            step,
            replace(
                region,
                step_limit=jnp.where(again, _LOOSEN * region.step_limit, region.step_limit),
                radius=jnp.where(again & ~is_limited, _LOOSEN * region.radius, region.radius),
                predicted=predicted,
            ),
        )

    start = (jnp.int32(_MOST_ATTEMPTS), jnp.zeros_like(model.norms), region)
    return lax.while_loop(lambda carry: carry[0] > 0, attempt, start)[1:]
