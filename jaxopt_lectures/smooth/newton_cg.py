"""The matrix-free trust-region Newton method."""

import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, replace
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.options import store_count
from jaxopt_lectures.linalg.krylov.truncated_cg import truncated_cg
from jaxopt_lectures.linalg.products import dot, generic_vector, max_norm
from jaxopt_lectures.problems.feasible_set import Iterate
from jaxopt_lectures.problems.flat_problem import FlatProblem
from jaxopt_lectures.pytrees.records import record, spec
from jaxopt_lectures.pytrees.trees import select, when
from jaxopt_lectures.smooth.descent import DescentSolver
from jaxopt_lectures.smooth.geometry import Move, SearchDirection
from jaxopt_lectures.smooth.projection import over_free_variables, without
from jaxopt_lectures.smooth.steps.rule import StepRule
from jaxopt_lectures.smooth.trust_region import RETRY, next_radius


@record
class TrustRegion:
    """The trust region's `radius`, the rise that the model `predicted` for the step in hand, and
    the size of the run's first gradient. For `arrears`, see `DescentSolver`."""

    radius: jax.Array
    predicted: jax.Array
    first_optimality: jax.Array
    arrears: jax.Array


@spec
class NewtonCG(DescentSolver):
    """Minimise gᵀp + ½pᵀHp over ‖p‖ ≤ Δ by conjugate gradients (Steihaug, 1983).

    It needs only Hessian–vector products. Δ follows the ratio of actual to predicted decrease.
    Before it stops, it searches for negative curvature and follows any it finds.

    Attributes:
        max_cg_steps: The most products in one subproblem, which also never takes more than 5n.
    """

    _: KW_ONLY
    max_cg_steps: int = 250

    _second_order: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        store_count(self, "max_cg_steps", 1)

    @property
    def _rule(self) -> StepRule:
        return RETRY

    def _arrears(self, memory: TrustRegion) -> jax.Array:
        return memory.arrears

    def _first_direction(self, flat: FlatProblem, here: Iterate) -> SearchDirection:
        radius = jnp.maximum(max_norm(here.x), 1)
        region = TrustRegion(
            radius=radius, predicted=radius, first_optimality=here.optimality, arrears=jnp.int32(0)
        )
        return self._solve_model(flat, here, region)

    def _next_direction(
        self,
        flat: FlatProblem,
        here: Iterate,
        memory: TrustRegion,
        move: Move,
    ) -> SearchDirection:
        length, afresh = jnp.sqrt(dot(move.s, move.s)), jnp.maximum(max_norm(here.x), 1)
        radius = next_radius(memory.radius, length, memory.predicted, move, afresh)
        return when(
            move.accepted,
            lambda: self._solve_model(flat, here, replace(memory, radius=radius)),
            SearchDirection.unset(here, memory),
        )

    def _solve_model(
        self, flat: FlatProblem, here: Iterate, region: TrustRegion
    ) -> SearchDirection:
        hessian, eps = flat.hessian_operator(here.x), flat.eps_at(here.value)

        def solve(binding: jax.Array | None) -> SearchDirection:
            free = replace(here, gradient=without(binding, here.gradient), binding=binding)
            return self._minimise_model(
                lambda v: without(binding, hessian(without(binding, v))), free, eps, region
            )

        return over_free_variables(flat, here, solve, region)

    def _minimise_model(
        self,
        hessian: Callable[[jax.Array], jax.Array],
        here: Iterate,
        eps: float,
        region: TrustRegion,
    ) -> SearchDirection:
        max_steps = min(self.max_cg_steps, 5 * here.x.size)
        size = jnp.where(here.optimality > 0, here.optimality, 1)  # Keeps squares in range.
        g = here.gradient / size
        # Solving ever more exactly gives superlinear convergence.
        rtol = jnp.clip(
            jnp.sqrt(size / region.first_optimality), tolerances.HALF_THE_DIGITS(eps), 0.01
        )
        found = truncated_cg(lambda v: hessian(v) / size, g, region.radius, rtol, max_steps)

        step = found.point
        # Where the Hessian is not finite, the model is the gradient's alone.
        downhill = -region.radius * g / jnp.sqrt(dot(g, g))
        step, residual = select(
            jnp.isfinite(dot(step, step)), (step, found.residual), (downhill, g)
        )
        predicted = size * dot(step, g + residual) / 2
        region = replace(
            region, predicted=predicted, arrears=found.added_to(region.arrears, max_steps)
        )
        proposal = replace(SearchDirection.unset(here), direction=step, memory=region)
        leave = functools.partial(_leave_saddle, hessian, here, eps, proposal, max_steps)
        return self.by_tol(  # Without one, the judge looks for saddles.
            lambda: proposal, lambda tol: when(here.reported_optimality <= tol, leave, proposal)
        )


def _leave_saddle(
    hessian: Callable[[jax.Array], jax.Array],
    here: Iterate,
    eps: float,
    proposal: SearchDirection,
    max_steps: int,
) -> SearchDirection:
    """A direction of negative curvature, if there is any, and otherwise `proposal`.

    Conjugate gradients cannot shrink the part of a residual that lies along negative curvature
    without meeting it, and a generic vector has about 1/√n of its length there.
    """
    seed = without(here.binding, generic_vector(here.x) - 0.5)
    size = max_norm(hessian(seed))
    found = truncated_cg(
        lambda v: hessian(v) / size, seed, jnp.inf, 1e-3 / here.x.size**0.5, max_steps
    )
    radius = jnp.maximum(max_norm(here.x), 1)
    direction = radius * found.direction / jnp.sqrt(dot(found.direction, found.direction))
    slope = dot(here.gradient, direction)
    concavity = size * found.curvature * radius**2
    escape = replace(
        proposal,
        direction=jnp.where(slope > 0, -direction, direction),
        memory=replace(proposal.memory, radius=radius, predicted=concavity / 2 - jnp.abs(slope)),
        concavity=concavity,
        saddle=jnp.array(True),
    )
    return select(
        found.curvature < -tolerances.HALF_THE_DIGITS(eps) * found.stiffest, escape, proposal
    )
