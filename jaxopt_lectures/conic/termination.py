"""When an interior-point run ends: with a solution, with a certificate, or without either.

Each iterate is measured as evidence of all three. The best of each kind is kept, and the run ends
when one suffices.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_lectures.conic.certificates import DOUBT, farkas_error, ray_error
from jaxopt_lectures.conic.convexity import is_convex
from jaxopt_lectures.conic.form import StandardForm
from jaxopt_lectures.conic.newton import PrimalDualPoint
from jaxopt_lectures.conic.state import BestEvidence, InteriorPointState, Residuals
from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.solver import Method, is_running
from jaxopt_lectures.core.status import Status, first_that_holds
from jaxopt_lectures.linalg.products import dot, max_norm, or_one
from jaxopt_lectures.linalg.sparse.matrix import adjoint_times, main_diagonal
from jaxopt_lectures.linalg.tolerances import Tolerance, eps_of
from jaxopt_lectures.pytrees.records import record
from jaxopt_lectures.pytrees.trees import seldom, select, when

# The error that ends a run at once, and the steps without progress after which a larger one does.
_SOLUTION = (tolerances.SOLUTION_GOAL, 2)
_CERTIFICATE = (tolerances.CERTIFICATE_GOAL, 8)
_NEAR = 1e-4  # An error at which most slacks and multipliers are clearly zero, or clearly not.
_LARGEST_WARM = 1e3  # Of a scaled x or z from a warm start. The rounding of more could hide errors.
_PATIENCE = 30  # Steps without progress toward any proof, after which a run is stuck.
_ROUNDING = 4  # In machine epsilons, of the terms that a residual sums.
_FAR = 100  # The scaling gives x and z sizes near one, if the data show their sizes.


@record
class Candidate:
    """A point with its residuals `rx` = Px + Cᵀz + q and `rz` = Cx + s − b, and `gap` = sᵀz."""

    x: jax.Array
    s: jax.Array
    z: jax.Array
    rx: jax.Array
    rz: jax.Array
    gap: jax.Array

    @classmethod
    def of(cls, form: StandardForm, point: PrimalDualPoint) -> "Candidate":
        (s, z), gap = form.cones.unscaled(point.pairs), dot(*form.cones.scaled(point.pairs))
        return cls(x=point.x, s=s, z=z, rx=point.rx, rz=point.rz, gap=gap)

    @classmethod
    def at(cls, form: StandardForm, x: jax.Array, z: jax.Array, active: Any) -> "Candidate":
        """With linear constraints, of which the `active` ones should have no slack."""
        s = jnp.where(active, 0, jnp.maximum(slack := form.slack(x), 0))
        return cls(x=x, s=s, z=z, rx=form.dual_residual(x, z), rz=s - slack, gap=dot(s, z))


def first_status(
    method: Method, form: StandardForm, state: InteriorPointState, has_triangle: Any
) -> jax.Array:
    if state.whitener is None:
        convex = jnp.array(form.P is None or is_convex(form.P))
    else:  # A factor of the whole of P shows it already.
        convex = jnp.all(jnp.isfinite(state.whitener)) & ~jnp.any(form.fixed)
        convex = when(~convex, lambda: is_convex(form.P), convex)
    return first_that_holds(
        (has_triangle, Status.NOT_SYMMETRIC),
        (jnp.any(form.b == -jnp.inf), Status.INFEASIBLE),
        (~state.point.is_finite, Status.NOT_FINITE),
        (~convex, Status.NOT_CONVEX),
        (method.max_steps == 0, Status.MAX_STEPS),
    )


def with_first_point(scaled: StandardForm, state: InteriorPointState) -> InteriorPointState:
    """The central point is the best so far, but too far from any proof to look closer."""
    residuals = _measured(scaled, point := Candidate.of(scaled, state.point))
    solution = state.solution.offered((point.x, point.z, residuals), residuals.largest)
    return replace(state, solution=solution)


def with_evidence(scaled: StandardForm, state: InteriorPointState) -> InteriorPointState:
    """Offer the iterate as evidence of each kind."""
    point = Candidate.of(scaled, state.point)
    s, z, residuals = point.s, point.z, _residuals_of(scaled, point)
    error, has_ray = residuals.largest, state.has_ray
    violation = jnp.minimum(error, max_norm(point.rz / (jnp.abs(scaled.b) + 1)))
    return replace(
        state,
        solution=state.solution.offered(
            (point.x, z, residuals), jnp.where(has_ray, jnp.inf, error)
        ),
        feasible=state.feasible.offered(None, jnp.where(has_ray, violation, jnp.inf)),
        farkas=state.farkas.offered(
            z, farkas_error(scaled, z, point.rx - scaled.curvature(point.x) - scaled.q)
        ),
        ray=state.ray.offered(point.x, ray_error(scaled, point.x, s, point.rz - s + scaled.b)),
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
    residuals = _residuals_of(scaled, point)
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
        miss = _measured(scaled, Candidate.at(scaled, x, z, scaled.cones.is_equality)).primal
        return miss > tolerances.ACCEPTABLE_ERROR(eps_of(error))

    stalls = seldom(~is_running(state) & ~is_better, misses, jnp.array(False))
    unpolished = replace(state, status=jnp.where(stalls, Status.STALLED.value, state.status))
    return select(is_better, replace(state, solution=solution, status=status), unpolished)


def with_warm_solution(
    method: Method, scaled: StandardForm, state: InteriorPointState, point: Candidate
) -> InteriorPointState:
    """The first `state`, ended at this `point` if that is a solution."""
    residuals = _residuals_of(scaled, point)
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


def terms_of(form: StandardForm, x: jax.Array, z: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sizes of what each primal and each dual residual sums, which set its rounding."""
    sizes = abs(form.C)
    curvature = 0 if form.P is None else adjoint_times(abs(form.P), jnp.abs(x))
    dual = sizes.adjoint(jnp.abs(z)) + jnp.abs(form.q) + curvature
    return sizes.times(jnp.abs(x)) + jnp.abs(form.b), dual


def _residuals_of(form: StandardForm, point: Candidate) -> Residuals:
    residuals = _measured(form, point)
    return replace(residuals, dual=residuals.dual + _cost_doubt(form, point))


def _measured(form: StandardForm, point: Candidate) -> Residuals:
    """What is more than rounding, relative to its terms. A program that lies far from the origin
    has large terms that say nothing about it, so they count only as far as its `_extent`."""
    x, z, eps, extent = point.x, point.z, eps_of(point.z), _extent(form, point)
    primal_terms, dual_terms = terms_of(form, x, z)
    own_dual_terms, costs = dual_terms, jnp.abs(form.q)
    if form.P is not None:
        own_dual_terms = extent * dual_terms + (1 - extent) * abs(form.C).adjoint(jnp.abs(z))
        costs = jnp.maximum(costs, main_diagonal(form.P))

    # An iterate that grows toward a certificate must not be excused by its own rounding.
    size = jnp.maximum(max_norm(x), max_norm(z))
    rounding = (1 - extent) * _ROUNDING * eps / jnp.maximum(size / _FAR, 1)

    def excess(residual: jax.Array, terms: jax.Array) -> jax.Array:
        return jnp.maximum(jnp.abs(residual) - rounding * terms, 0)

    def least_term(given: jax.Array) -> jax.Array:
        """A limit or cost that is small beside the others, but not rounding, must still count."""
        return jnp.where(abs(given) > 32 * eps, tolerances.LEAST_TERM(eps), 1)

    rz, rx = excess(point.rz, primal_terms), excess(point.rx, dual_terms)
    primal = max_norm(rz / (primal_terms + least_term(form.b))) / extent
    if not form.cones.is_separable.all():
        # A block of s drifts from b − Cx along its largest eigenvalues, where that does no harm.
        violation = excess(form.cones.violation(form.slack(x)), max_norm(primal_terms))
        primal = jnp.minimum(primal, violation / extent)
    # These three add up to the duality gap, and must not be allowed to cancel.
    gap = excess(point.gap, dot(abs(z), primal_terms))
    gap += extent * abs(dot(x, jnp.sign(point.rx) * rx)) + abs(dot(z, jnp.sign(point.rz) * rz))
    gap_terms = dot(abs(x), dual_terms) + dot(abs(z), primal_terms)
    gap_terms += jnp.min(jnp.where(costs > 0, jnp.maximum(costs, eps), 1))
    cost = jnp.abs(form.cost(x)) + tolerances.LEAST_TERM(eps) * jnp.minimum(gap_terms, 1)
    if form.P is not None:  # Over that extent the cost changes by its slope, and its curvature.
        cost *= jnp.minimum(extent + max_norm(z), 1)
    dual = max_norm(rx / (own_dual_terms + least_term(form.q) * (1 if form.P is None else extent)))
    return Residuals(primal=primal, dual=dual, gap=gap / (extent * cost))


def most_shift(scaled: StandardForm, state: InteriorPointState) -> jax.Array:
    """Once the rest is nearly met, regularisation must not outweigh a small entry of the cost."""
    least, tolerance = _least_cost(scaled), tolerances.ACCEPTABLE_ERROR(eps_of(scaled.q))
    residuals = state.solution.point[2]
    is_near = jnp.maximum(residuals.primal, residuals.dual) < 1.1 * DOUBT * tolerance
    return jnp.where((least < tolerance) & is_near, least / 10, jnp.inf)


def _least_cost(form: StandardForm) -> jax.Array:
    return jnp.min(jnp.where(form.q == 0, jnp.inf, jnp.abs(form.q)))


def _cost_doubt(form: StandardForm, point: Candidate) -> jax.Array:
    """An error for as long as the constraints that bind do not balance the cost's small entries.

    One of those may be all that moves a variable, and however far. Where a near bound would stop
    that, the value is right already, and the error is one that a run accepts once it is stuck.
    """
    eps, sizes, least = eps_of(point.z), abs(form.C), _least_cost(form)
    tolerance, zero = tolerances.ACCEPTABLE_ERROR(eps), jnp.zeros_like(least)

    def doubt() -> jax.Array:
        binds = ~form.cones.is_separable | (point.s <= jnp.maximum(jnp.abs(point.z), tolerance))
        z = jnp.where(binds, point.z, 0)
        slope, terms = form.dual_residual(point.x, z), terms_of(form, jnp.abs(point.x) + 1, z)[1]
        # The multiplier of a row takes on the rounding of all the columns that it balances.
        rounding = eps * sizes.adjoint(binds * sizes.times(terms))
        is_left = (terms < tolerance) & (abs(slope) > least / 10 + tolerance * terms + rounding)
        sides, is_near = form.C.diagonals, (form.present & (point.s < _FAR))[form.C.num_general :]
        is_stopped = jnp.any(is_near.reshape(sides.shape) & (sides * jnp.sign(slope) < 0), axis=0)
        doubts = jnp.where(is_stopped, zero + tolerance / DOUBT, tolerance * DOUBT)
        return jnp.max(jnp.where(is_left, doubts, 0))

    return seldom(least < tolerance, doubt, zero)


def _extent(form: StandardForm, point: Candidate) -> jax.Array:
    """The room around x beside its size, at most one: ten times a typical slack of the constraints
    that do not bind. The mean is geometric, so that a few far limits do not set it."""
    s, z, size = jnp.abs(point.s), jnp.abs(point.z), max_norm(point.x)
    if not form.cones.is_separable.all():
        s = jnp.where(form.cones.is_separable, s, max_norm(s * ~form.cones.is_separable))
    weights = jnp.where(s > 0, s / (s + z), 0)
    logs = jnp.log(jnp.fmin(10 * s / size, 1).clip(eps_of(s)))
    return or_one(jnp.exp(dot(weights, logs) / jnp.sum(weights)))
