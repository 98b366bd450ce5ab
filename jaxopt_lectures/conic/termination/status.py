"""Keeps the best evidence for each way to end, and ends the run when some suffices."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxopt_lectures.conic.convexity import is_convex
from jaxopt_lectures.conic.form import StandardForm
from jaxopt_lectures.conic.newton import PrimalDualPoint
from jaxopt_lectures.conic.state import BestEvidence, InteriorPointState
from jaxopt_lectures.conic.termination.errors import (
    Candidate,
    farkas_error,
    ray_error,
    residuals_of,
)
from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.solver import Method, is_running
from jaxopt_lectures.core.status import Status, first_that_holds
from jaxopt_lectures.linalg.products import max_norm
from jaxopt_lectures.linalg.tolerances import Tolerance, eps_of
from jaxopt_lectures.pytrees.trees import seldom, select

# The error that ends a run at once, and the steps without progress after which a larger one does.
_SOLUTION = (tolerances.SOLUTION_GOAL, 2)
_CERTIFICATE = (tolerances.CERTIFICATE_GOAL, 8)
_NEAR = 1e-4  # An error at which most slacks and multipliers are clearly zero, or clearly not.
_LARGEST_WARM = 1e3  # Of a scaled x or z from a warm start. The rounding of more could hide errors.
_PATIENCE = 30  # Steps without progress toward any proof, after which a run is stuck.


def first_status(method: Method, form: StandardForm, point: PrimalDualPoint) -> jax.Array:
    return first_that_holds(
        (jnp.any(form.b == -jnp.inf), Status.INFEASIBLE),
        (~point.is_finite, Status.NOT_FINITE),
        (form.P is not None and ~is_convex(form.P), Status.NOT_CONVEX),
        (method.max_steps == 0, Status.MAX_STEPS),
    )


def with_evidence(scaled: StandardForm, state: InteriorPointState) -> InteriorPointState:
    """Offer the iterate as evidence of each kind."""
    point = Candidate.of(scaled, state.point)
    s, z, residuals = point.s, point.z, residuals_of(scaled, point)
    error, has_ray = residuals.largest, state.has_ray
    violation = jnp.minimum(error, max_norm(point.rz / (jnp.abs(scaled.b) + 1)))
    return replace(
        state,
        solution=state.solution.offered(
            (point.x, z, residuals), jnp.where(has_ray, jnp.inf, error)
        ),
        feasible=state.feasible.offered(None, jnp.where(has_ray, violation, jnp.inf)),
        farkas=state.farkas.offered(z, farkas_error(scaled, z)),
        ray=state.ray.offered(point.x, ray_error(scaled, point.x, s)),
    )


def judged(method: Method, state: InteriorPointState, broke_down: jax.Array) -> InteriorPointState:
    """`state` with its status. Once it finds a ray, it restarts to look for a feasible point."""
    farkas, ray = state.farkas, state.ray
    solution = select(state.has_ray, state.feasible, replace(state.solution, point=None))
    stagnant_steps = jnp.minimum(
        solution.stagnant_steps, jnp.minimum(farkas.stagnant_steps, ray.stagnant_steps)
    )
    stuck = broke_down | (stagnant_steps >= _PATIENCE)
    settled = _suffices(solution, _SOLUTION, stuck)
    solved = settled if method.tol is None else solution.error <= method.tol
    finds_ray = ~state.has_ray & _suffices(ray, _CERTIFICATE, stuck) & ~settled
    status = first_that_holds(
        (solved & ~state.has_ray, Status.CONVERGED),
        (settled & state.has_ray, Status.UNBOUNDED),
        (_suffices(farkas, _CERTIFICATE, stuck) & ~settled, Status.INFEASIBLE),
        (stuck & ~finds_ray, Status.STALLED),
        (state.num_steps >= method.max_steps, Status.MAX_STEPS),
    )
    return replace(state, status=status, has_ray=state.has_ray | finds_ray, restart=finds_ray)


def may_polish(state: InteriorPointState, last_error: jax.Array) -> jax.Array:
    """At the end, and once as soon as the active set is likely to show, which saves some steps."""
    has_come_near = (state.solution.error <= _NEAR) & (last_error > _NEAR) & is_running(state)
    has_ended = (state.status == Status.CONVERGED.value) | (state.status == Status.STALLED.value)
    return (has_come_near | has_ended) & ~state.has_ray


def with_polished(
    scaled: StandardForm, state: InteriorPointState, point: Candidate
) -> InteriorPointState:
    """With this `point` as the solution, if it is one, or if it improves on the run's last."""
    residuals = residuals_of(scaled, point)
    x, z, _ = state.solution.point
    # A wrong guess can throw x or z so far that their rounding hides every error.
    is_near = (max_norm(point.x) <= 10 * (max_norm(x) + 1)) & (
        max_norm(point.z) <= 10 * (max_norm(z) + 1)
    )
    error = jnp.where(is_near, residuals.largest, jnp.inf)
    is_solved = error <= tolerances.SOLUTION_GOAL(eps_of(error))
    solution = replace(state.solution, point=(point.x, point.z, residuals), error=error)
    status = jnp.where(is_solved, Status.CONVERGED.value, state.status)
    is_better = is_solved | (~is_running(state) & (error <= state.solution.error))

    def misses() -> jax.Array:
        """The run's point may use the margin on its limits, if it is small beside the room."""
        miss = residuals_of(scaled, Candidate.at(scaled, x, z, scaled.cones.is_equality)).primal
        return miss > tolerances.ACCEPTABLE_ERROR(eps_of(error))

    stalls = seldom(~is_running(state) & ~is_better, misses, jnp.array(False))
    unpolished = replace(state, status=jnp.where(stalls, Status.STALLED.value, state.status))
    return select(is_better, replace(state, solution=solution, status=status), unpolished)


def with_warm_solution(
    method: Method, scaled: StandardForm, state: InteriorPointState, point: Candidate
) -> InteriorPointState:
    """The first `state`, ended at this `point` if that is a solution."""
    residuals = residuals_of(scaled, point)
    error = residuals.largest
    goal = tolerances.SOLUTION_GOAL(eps_of(error)) if method.tol is None else method.tol
    is_moderate = jnp.maximum(max_norm(point.x), max_norm(point.z)) <= _LARGEST_WARM
    may_end = is_running(state) | (state.status == Status.MAX_STEPS.value)
    solution = replace(state.solution, point=(point.x, point.z, residuals), error=error)
    solved = replace(state, solution=solution, status=jnp.int32(Status.CONVERGED))
    return select(may_end & is_moderate & (error <= goal), solved, state)


def _suffices(best: BestEvidence, rule: tuple[Tolerance, int], stuck: jax.Array) -> jax.Array:
    eps, (goal, steps) = eps_of(best.error), rule
    needed = jnp.where(best.stagnant_steps >= steps, tolerances.STAGNANT_ERROR(eps), goal(eps))
    return best.error <= jnp.where(stuck, tolerances.ACCEPTABLE_ERROR(eps), needed)
