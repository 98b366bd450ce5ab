"""The accelerated proximal gradient method for any `penalty`: Beck and Teboulle (2009).

A step evaluates the function once, at a proximal point, and so never outside the penalty's domain.
The gradient at the extrapolated point is extrapolated too, which is exact for a quadratic.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.solver import Method, State
from jaxopt_lectures.linalg.products import dot, max_norm, or_one
from jaxopt_lectures.problems.nonsmooth.composite import Composite
from jaxopt_lectures.pytrees.records import PyTree, record
from jaxopt_lectures.pytrees.trees import select
from jaxopt_lectures.training.termination import (
    failure,
    first_proximal_status,
    proximal_verdict,
)

_GROWTH, _RESTART_GROWTH = 1.1, 16  # The most that the step size grows, with momentum and without.
_STABLE = 1.25  # The product of step size and curvature up to which momentum does not diverge.


@record
class FistaState(State):
    """Adds the flat `gradient` of the smooth part. `optimality` is the size of a subgradient.

    Attributes:
        move, change: Those of x and the gradient in the last iteration.
        theta: Nesterov's sequence, which is 1 after a restart.
        improved_at: The step that gave the `least_value` or the `least_optimality`.
    """

    gradient: jax.Array
    move: jax.Array
    change: jax.Array
    theta: jax.Array
    step_size: jax.Array
    least_value: jax.Array
    least_optimality: jax.Array
    improved_at: jax.Array
    divergence_limit: jax.Array


def _evaluate(composite: Composite, x: jax.Array) -> tuple[jax.Array, PyTree, jax.Array, jax.Array]:
    """The value, the aux, the smooth part's gradient, and whether these are finite."""
    gradient, (value, aux) = composite.smooth.gradient_and_output(x)
    value += jnp.asarray(composite.penalty(x), value.dtype)
    return (
        value,
        aux,
        gradient,
        jnp.isfinite(value) & jnp.isfinite(max_norm(gradient) + max_norm(x)),
    )


def first_state(method: Method, composite: Composite, x0: PyTree) -> FistaState:
    x, zero = composite.proximal(composite.view.ravel(x0), 0.0), jnp.int32(0)
    value, aux, gradient, is_finite = _evaluate(composite, x)
    step_size = or_one(max_norm(x)) / or_one(max_norm(gradient))
    optimality = max_norm(x - composite.proximal(x - step_size * gradient, step_size)) / step_size
    failed = failure(value, is_finite, composite.smooth.limits.is_empty)
    return FistaState(
        x=select(is_finite, composite.view.unravel(x), x0),
        value=value,
        aux=aux,
        status=first_proximal_status(method, failed),
        optimality=optimality,
        num_steps=zero,
        num_iterations=zero,
        num_evals=zero + 1,
        gradient=gradient,
        move=jnp.zeros_like(x),
        change=jnp.zeros_like(x),
        theta=jnp.ones_like(step_size),
        step_size=step_size,
        least_value=value,
        least_optimality=jnp.full_like(optimality, jnp.inf),
        improved_at=zero,
        divergence_limit=tolerances.divergence_limit(x, composite.view.eps),
    )


def next_state(method: Method, composite: Composite, state: FistaState) -> FistaState:
    view, t = composite.view, state.step_size
    x, eps, steps = view.ravel(state.x), view.eps, state.num_steps + 1

    # Extrapolate, take a gradient step from there, and apply the proximal operator.
    theta = (1 + jnp.sqrt(1 + 4 * state.theta**2)) / 2
    beta = (state.theta - 1) / theta
    ahead, slope = x + beta * state.move, state.gradient + beta * state.change
    trial = composite.proximal(ahead - t * slope, t)
    value, aux, gradient, is_finite = _evaluate(composite, trial)

    # Accept it if the step size suits the curvature that it met, and the value has not risen.
    step, size = trial - ahead, max_norm(trial) + t * max_norm(gradient)
    direction = step / or_one(max_norm(step))
    curvature = dot(direction, gradient - slope) / dot(direction, step)
    is_lost = jnp.maximum(max_norm(step), max_norm(trial - x)) <= 4 * eps * size
    is_short = max_norm(trial - x) <= tolerances.NO_MOVE(eps) * max_norm(
        x
    )  # For the value to judge.
    is_stable = is_lost | ~(t * curvature > _STABLE)
    accepted = is_finite & is_stable & (is_short | (value <= state.value))

    # Restart when the momentum points uphill (O'Donoghue and Candès, 2015), or has failed.
    theta = jnp.where(accepted & (dot(direction, trial - x) >= 0) & ~is_lost, theta, 1)
    fitting = jnp.where(curvature > 0, 1 / curvature, jnp.inf)
    grown = jnp.minimum(jnp.where(beta > 0, _GROWTH, _RESTART_GROWTH) * t, fitting)
    shrunk = jnp.where(beta > 0, t / _GROWTH, jnp.clip(fitting, t / 16, t / 2))
    subgradient = gradient - slope - step / t
    moved = replace(
        state,
        x=view.unravel(trial),
        value=value,
        aux=aux,
        optimality=max_norm(subgradient),
        num_iterations=state.num_iterations + 1,
        gradient=gradient,
        move=trial - x,
        change=gradient - state.gradient,
    )
    new = select(accepted, moved, state)

    has_fallen = new.value < state.least_value - 32 * eps * jnp.abs(new.value)
    has_improved = has_fallen | (new.optimality < state.least_optimality)
    new = replace(
        new,
        num_steps=steps,
        least_value=jnp.where(has_fallen, new.value, state.least_value),
        least_optimality=jnp.minimum(state.least_optimality, new.optimality),
        improved_at=jnp.where(has_improved, steps, state.improved_at),
    )
    status, probes = proximal_verdict(
        method, composite, new, subgradient, accepted=accepted, is_lost=is_lost, last_value=value
    )
    return replace(
        new,
        status=status,
        num_evals=state.num_evals + 1 + probes,
        theta=theta,
        step_size=jnp.where(accepted, jnp.where(is_lost, 4 * t, grown), shrunk),
    )
