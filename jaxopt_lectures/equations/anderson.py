"""Fixed-point iteration, with Anderson's acceleration."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.flat import FlatView, as_start
from jaxopt_lectures.core.options import check_scalars, store_count
from jaxopt_lectures.core.solver import Method, State
from jaxopt_lectures.equations.problems import FixedPoint, check_system
from jaxopt_lectures.equations.termination import (
    credible_residual,
    fixed_point_verdict,
    status_of,
    typical_size,
)
from jaxopt_lectures.linalg.anderson import AndersonHistory
from jaxopt_lectures.linalg.products import dot, max_norm, norm
from jaxopt_lectures.pytrees.records import PyTree, record, spec
from jaxopt_lectures.pytrees.trees import select

_TOLERATED_GROWTH = 2  # Of the residual's norm, in an extrapolated step.


@record
class FixedPointState(State):
    """Adds the flat `image` of x under the function.

    Attributes:
        least_norm, stagnant_steps: The least ‖image − x‖ so far, and the steps since.
    """

    image: jax.Array
    typical: jax.Array
    credible: jax.Array
    least_norm: jax.Array
    stagnant_steps: jax.Array
    history: AndersonHistory | None


@spec
class Anderson(Method):
    """x ← `fun(x)`, extrapolated from the last few steps (Anderson, 1965; Walker and Ni, 2011).

    The extrapolation stays within a trust region. If it raises the residual much, it gives way to a
    plain step. It needs no derivative.

    Attributes:
        memory: How many steps it extrapolates from. Zero is plain iteration.
    """

    memory: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        store_count(self, "memory", 0)

    def init(self, problem: Any, x0: PyTree, key: jax.Array | None = None) -> FixedPointState:
        check_system(self, problem, FixedPoint)
        check_scalars("solver", self)
        view = FlatView(x0 := as_start(x0))
        x, (image, aux), zero = view.ravel(x0), problem._image(x0), jnp.int32(0)
        residual = image - x
        optimality = max_norm(residual)
        return FixedPointState(
            x=x0,
            value=dot(residual, residual) / 2,
            aux=aux,
            status=status_of(
                self,
                optimality,
                zero,
                is_solution=optimality == 0,
                not_finite=~jnp.isfinite(optimality),
            ),
            optimality=optimality,
            num_steps=zero,
            num_iterations=zero,
            num_evals=zero + 1,
            image=image,
            typical=typical_size(x),
            credible=credible_residual(x, optimality, view.eps),
            least_norm=norm(residual),
            stagnant_steps=zero,
            history=AndersonHistory.blank(x, min(self.memory, x.size)) if self.memory else None,
        )

    def advance(self, problem: FixedPoint, state: FixedPointState) -> FixedPointState:
        view, history = FlatView(state.x), state.history
        here, trial, extrapolates = view.ravel(state.x), state.image, jnp.array(False)

        # Go to the image, or extrapolate beyond it.
        if history is not None:
            extrapolation = history.extrapolate(
                here, trial, jnp.ones_like(here), only_forward=False
            )
            extrapolates = history.extrapolates
            trial = jnp.where(extrapolates, extrapolation.target, trial)
        point = view.unravel(trial)
        trial, (image, aux) = view.ravel(point), problem._image(point)

        # Move, unless an extrapolation has failed.
        residual, last_residual = image - trial, state.image - here
        is_finite, size = jnp.isfinite(max_norm(residual)), norm(residual)
        accepted = is_finite & (~extrapolates | (size <= _TOLERATED_GROWTH * norm(last_residual)))
        if history is not None:
            change = residual - last_residual
            history = history.after(extrapolation, trial - here, change, accepted, jnp.array(False))
        moved = replace(
            state,
            x=point,
            value=dot(residual, residual) / 2,
            aux=aux,
            optimality=max_norm(residual),
            num_iterations=state.num_iterations + 1,
            image=image,
        )
        new, steps = select(accepted, moved, state), state.num_steps + 1

        # Test for a fixed point.
        stagnant_steps = jnp.where(size < state.least_norm, 0, state.stagnant_steps + 1)
        x = view.ravel(new.x)
        is_solution, is_level = fixed_point_verdict(
            x, new.image - x, state.typical, stagnant_steps, state.credible, view.eps
        )
        status = status_of(
            self,
            new.optimality,
            steps,
            is_solution=is_solution,
            is_stuck=is_level,
            not_finite=~is_finite & ~extrapolates,
        )
        return replace(
            new,
            status=status,
            num_steps=steps,
            num_evals=steps + 1,
            least_norm=jnp.fmin(state.least_norm, size),
            stagnant_steps=stagnant_steps,
            history=history,
        )
