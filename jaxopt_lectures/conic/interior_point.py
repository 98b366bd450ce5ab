"""The primal-dual interior-point method: its start, its step and its results."""

import functools
from dataclasses import field, replace

import jax
import jax.numpy as jnp

from jaxopt_lectures.conic.active_sets.dual import dual_active_set, suits, whitener_of
from jaxopt_lectures.conic.active_sets.polish import polished
from jaxopt_lectures.conic.form import StandardForm
from jaxopt_lectures.conic.linear.kkt import DenseKKTSystem, KKTSystem
from jaxopt_lectures.conic.linear.sparse_kkt import SparseKKTSystem
from jaxopt_lectures.conic.newton import PrimalDualPoint, first_point, next_point
from jaxopt_lectures.conic.program import ConicProgram
from jaxopt_lectures.conic.scaling import Scaling, scaling_of
from jaxopt_lectures.conic.state import BestEvidence, InteriorPointState, Residuals
from jaxopt_lectures.conic.termination import (
    first_status,
    judged,
    may_polish,
    most_shift,
    with_evidence,
    with_first_point,
    with_polished,
    with_warm_solution,
)
from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.abilities import HasMultipliers, HasWarmStart, WarmStart
from jaxopt_lectures.core.flat import as_start
from jaxopt_lectures.core.options import check_choice, check_scalars
from jaxopt_lectures.core.problem import Multipliers
from jaxopt_lectures.core.solver import HALTED, Method, is_running
from jaxopt_lectures.core.status import Status
from jaxopt_lectures.linalg.choice import LinearSolver
from jaxopt_lectures.linalg.products import dot, max_norm, or_one
from jaxopt_lectures.linalg.sparse.matrix import is_sparse
from jaxopt_lectures.linalg.tolerances import eps_of
from jaxopt_lectures.pytrees.records import PyTree, spec
from jaxopt_lectures.pytrees.trees import are_alike, select, when


@spec
class InteriorPoint(Method, HasMultipliers, HasWarmStart):
    """Solves a `LinearProgram`, a `QuadraticProgram`, a `SemidefiniteProgram` or a `ConeProgram`.

    A step is one predictor-corrector iteration (Mehrotra, 1992) on the homogeneous embedding
    (Andersen and Ye, 1999). The method starts from a central point of its own, so an `x0` sets
    only the dtype of `x`; but an earlier result's active set is tried before the first step.
    `INFEASIBLE` comes with a certificate in `multipliers`, and `UNBOUNDED` with one in `x`.

    Attributes:
        linear_solver: `"dense"` or `"sparse"`. `"auto"` takes the latter for a program with sparse
            matrices, unless it is small or has semidefinite blocks.
        tries_active_set: Whether a small, dense quadratic program first gets the dual active-set
            method, as one step. It does if you name no solver.
    """

    max_steps: int = 200
    linear_solver: LinearSolver = field(default="auto", kw_only=True)
    tries_active_set: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("linear_solver", self.linear_solver, ("auto", "dense", "sparse"))

    @property
    def may_halt(self) -> bool:
        return self.tol is None

    def init(
        self, problem: ConicProgram, x0: PyTree = None, key: jax.Array | None = None
    ) -> InteriorPointState:
        if not isinstance(problem, ConicProgram):
            raise TypeError(
                "`InteriorPoint` takes a `LinearProgram`, a `QuadraticProgram`, a `ConeProgram` "
                f"or a `SemidefiniteProgram`, not a `{type(problem).__name__}`. Leave out `solver` "
                "to get one that suits it."
            )
        check_scalars("solver", self)
        x0 = as_start(problem.own_starts(None, None) if x0 is None else x0)
        form = problem.staged(x0).standard_form(self.linear_solver)
        scaling = scaling_of(form)
        scaled = scaling.apply(form)
        point = PrimalDualPoint.at(scaled, *first_point(scaled))
        x, z, dtype = point.x, jnp.zeros_like(point.rz), point.x.dtype
        unknown = jnp.asarray(jnp.inf, dtype)
        residuals = Residuals(primal=unknown, dual=unknown, gap=unknown)
        state = InteriorPointState(
            x=x0,
            value=unknown,
            aux=None,
            status=jnp.int32(Status.RUNNING),
            optimality=unknown,
            num_steps=jnp.int32(0),
            num_iterations=jnp.int32(0),
            num_evals=jnp.int32(1),
            residuals=residuals,
            scaling=scaling,
            whitener=whitener_of(form, problem._whitener) if suits(form) else None,
            point=point,
            solution=BestEvidence.unknown((x, z, residuals), dtype),
            farkas=BestEvidence.unknown(z, dtype),
            ray=BestEvidence.unknown(x, dtype),
            feasible=BestEvidence.unknown(None, dtype),
            has_ray=jnp.array(False),
            restart=jnp.array(False),
            unpolished_status=jnp.int32(Status.RUNNING),
        )
        status = first_status(self, form, state, problem.has_triangle)
        state = replace(with_first_point(scaled, state), status=status)
        return _published(problem, form, state)

    def warmed(
        self, problem: ConicProgram, state: InteriorPointState, previous: WarmStart
    ) -> InteriorPointState:
        """Solved, if the earlier active set or a few changes to it are right; else as it was."""
        form, scaling = problem.standard_form(self.linear_solver), state.scaling
        if not form.cones.is_separable.all():
            return state
        if not are_alike(previous.multipliers, self.multipliers(problem, state)):
            return state
        x = (previous.x.astype(form.q.dtype) - form.origin) / or_one(scaling.columns)
        z = problem.flat_multipliers(form, previous.multipliers)
        z = z * scaling.cost / or_one(scaling.rows)
        x, z = (jnp.where(previous.is_usable & jnp.isfinite(v), v, 0) for v in (x, z))
        exact = _without_margin(form, scaling)
        binds = z > tolerances.HALF_THE_DIGITS(eps_of(z)) * max_norm(z)

        def corrected(state: InteriorPointState) -> InteriorPointState:
            found = polished(exact, x, z, binds, self._linear_solver(form))
            return with_warm_solution(self, exact, state, found)

        if state.whitener is None or not self.tries_active_set:
            return _published(problem, form, corrected(state))
        found = dual_active_set(form, state.whitener, scaling, exact, binds)
        state = with_warm_solution(self, exact, state, found)
        state = when(is_running(state), functools.partial(corrected, state), state)
        return _published(problem, form, state)

    def _linear_solver(self, form: StandardForm) -> type[KKTSystem]:
        return SparseKKTSystem if is_sparse(form.C.stored) else DenseKKTSystem

    def advance(self, problem: ConicProgram, state: InteriorPointState) -> InteriorPointState:
        form = problem.standard_form(self.linear_solver)
        state = replace(state, num_steps=state.num_steps + 1, num_evals=state.num_evals + 1)
        if (whitener := state.whitener) is None or not self.tries_active_set:
            return _published(problem, form, self._stepped(form, state))

        def pivoted() -> InteriorPointState:
            exact = _without_margin(form, state.scaling)
            point = dual_active_set(form, whitener, state.scaling, exact)
            found = with_warm_solution(self, exact, state, point)
            return replace(found, num_iterations=state.num_iterations + ~is_running(found))

        state = when(state.num_steps == 1, pivoted, state)
        state = when(is_running(state), functools.partial(self._stepped, form, state), state)
        return _published(problem, form, state)

    def _stepped(self, form: StandardForm, state: InteriorPointState) -> InteriorPointState:
        scaled = state.scaling.apply(form)
        scaled = replace(scaled, q=jnp.where(state.has_ray, 0, scaled.q))
        onward = next_point(
            scaled, state.point, self._linear_solver(form), most_shift(scaled, state)
        )
        point = PrimalDualPoint.at(scaled, *select(state.restart, first_point(scaled), onward))
        moved = point.is_finite
        state = replace(
            state,
            point=select(moved, point, state.point),
            num_iterations=state.num_iterations + moved,
        )
        last_error = state.solution.error
        state = judged(self, with_evidence(scaled, state), ~moved)
        if self.may_halt and form.cones.is_separable.all():
            status = jnp.where(may_polish(state, last_error), HALTED, state.status)
            state = replace(state, status=status, unpolished_status=state.status)
        return state

    def judged(self, problem: ConicProgram, state: InteriorPointState) -> InteriorPointState:
        """With the point on its active set, if that is better."""
        form = problem.standard_form(self.linear_solver)
        state = replace(state, status=state.unpolished_status)
        if not form.cones.is_separable.all():
            return state
        x, z, _ = state.solution.point
        exact = _without_margin(form, state.scaling)
        found = polished(exact, x, z, z > exact.slack(x), self._linear_solver(form))
        return _published(problem, form, with_polished(exact, state, found))

    def multipliers(self, problem: ConicProgram, state: InteriorPointState) -> Multipliers:
        scaling, proof = state.scaling, state.farkas.point
        infeasible = state.status == Status.INFEASIBLE.value
        proof = proof / jnp.maximum(-dot(scaling.b, proof), jnp.finfo(proof.dtype).tiny)
        z = scaling.rows * jnp.where(infeasible, proof, state.solution.point[1] / scaling.cost)
        return self.shaped_multipliers(problem, state.x, z, infeasible)

    def shaped_multipliers(
        self, problem: ConicProgram, x: jax.Array, z: jax.Array, infeasible: jax.Array
    ) -> Multipliers:
        """Those at `x`, from `z` for the rows of the standard form. Old checkpoints hold that."""
        form = problem.standard_form(self.linear_solver)
        residual = form.dual_residual(x.astype(z.dtype), z)
        z = form.with_fixed_sides(z, jnp.where(infeasible, form.C.adjoint(z), residual))
        return problem.shaped_multipliers(form, jnp.where(jnp.isfinite(z), z, 0))


def _without_margin(form: StandardForm, scaling: Scaling) -> StandardForm:
    """The scaled program with its limits as they were given. An interior needs them loosened."""
    return replace(scaling.apply(form), b=scaling.rows * form.slack(form.origin))


def _published(
    problem: ConicProgram, form: StandardForm, state: InteriorPointState
) -> InteriorPointState:
    """`state` with the public fields in the user's units."""
    scaled_x, _, residuals = state.solution.point
    x = form.origin + state.scaling.columns * scaled_x
    x = x if form.box is None else form.box.clip(x)
    ray = state.scaling.columns * state.ray.point
    x = jnp.where(state.status == Status.UNBOUNDED.value, ray / max_norm(ray), x)
    x = jnp.where(jnp.isfinite(state.solution.error), x.astype(state.x.dtype), state.x)
    return replace(
        state, x=x, value=problem.value(x), optimality=state.solution.error, residuals=residuals
    )
