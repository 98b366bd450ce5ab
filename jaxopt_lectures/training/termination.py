"""When a run ends that never searches along a line: of an optax optimiser, or with a `penalty`."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.probe import probe_offset, uphill
from jaxopt_lectures.core.solver import Method, State
from jaxopt_lectures.core.status import Status, first_that_holds
from jaxopt_lectures.linalg.products import max_norm, or_one, uneven_signs
from jaxopt_lectures.problems.flat_problem import FlatProblem
from jaxopt_lectures.problems.nonsmooth.composite import Composite
from jaxopt_lectures.pytrees.records import PyTree
from jaxopt_lectures.pytrees.trees import when
from jaxopt_lectures.smooth.geometry import Precision
from jaxopt_lectures.smooth.termination.monitor import ProgressMonitor
from jaxopt_lectures.smooth.termination.status import is_stationary
from jaxopt_lectures.smooth.transformed_sets import feasible_set_of

_PROBE_EVERY = 8  # Steps. An optimiser may stand still for long, as at the end of a schedule.
_PATIENCE = 100  # Proximal steps without progress, or a quarter of the run if that is more.
_CURVATURE_PROBES = 3


def finite_and_optimality(
    flat: FlatProblem, z: PyTree, value: jax.Array, gradient: PyTree
) -> tuple[jax.Array, jax.Array]:
    """Whether `z` and its `value` are finite, and the optimality."""
    view = flat.view
    pairs = map(_largest_entries, jax.tree.leaves(z), jax.tree.leaves(gradient))
    size, optimality = (
        functools.reduce(jnp.maximum, sizes).astype(view.dtype)
        for sizes in zip(*pairs, strict=True)
    )
    if flat.box is not None:
        point = feasible_set_of(flat).point(view.ravel(z), value, view.ravel(gradient))
        optimality = point.reported_optimality
    return jnp.isfinite(value) & jnp.isfinite(size), optimality


def _largest_entries(*arrays: jax.Array) -> list[jax.Array]:
    """Each of several like arrays' largest real or imaginary part in size, or its NaN.

    This runs at every step, so it is one pass: XLA's CPU compiler splits a plain reduction into
    three, and vectorises a maximum only over integers. Sizes order as their bits do.
    """
    sizes = [
        jnp.maximum(abs(a.real), abs(a.imag)) if jnp.iscomplexobj(a) else abs(a) for a in arrays
    ]
    dtype = sizes[0].dtype
    bits = [lax.stop_gradient(size).ravel().view(f"uint{8 * dtype.itemsize}") for size in sizes]
    zeros = [np.zeros((), bits[0].dtype)] * len(bits)
    largest = lax.reduce(bits, zeros, lambda a, b: list(map(lax.max, a, b)), [0])
    return [entry.view(dtype) for entry in largest]


def has_arrived(
    flat: FlatProblem, state: State, z: PyTree, gradient: PyTree, before: PyTree
) -> tuple[jax.Array, jax.Array]:
    """Whether the move from `before` was lost in rounding at a point that a probe then finds
    stationary (see `smooth.termination`), and whether it did probe."""
    feasible_set, precision = feasible_set_of(flat), Precision.of(flat.view.eps, state.value)
    if before is None:
        return state.optimality == 0, jnp.array(False)
    here = feasible_set.point(flat.view.ravel(z), state.value, flat.view.ravel(gradient))
    monitor = ProgressMonitor.start(here, feasible_set.unit(here.x), precision, has_tol=False)

    def probe() -> jax.Array:
        offset = probe_offset(uphill(here.gradient), monitor.scale(here.x), precision.eps)
        x = feasible_set.enter(here.x + feasible_set.inward(here, offset))
        probed = replace(here, x=x, gradient=flat.gradient(x))
        if here.binding is not None:
            probed = replace(probed, gradient=jnp.where(here.binding, 0, probed.gradient))
        stationary = is_stationary(feasible_set, monitor, here, probed, precision)
        stationary |= state.optimality == 0
        return stationary & ~jnp.asarray(feasible_set.falls_at_limit(here, here.value))

    still = monitor.relative_length(here.x, here.x - flat.view.ravel(before)) < precision.least_move
    due = still & (state.num_steps % _PROBE_EVERY == 0)
    return when(due, probe, jnp.array(False)), due


def failure(value: jax.Array, finite: jax.Array, is_empty: jax.Array | bool = False) -> jax.Array:
    """The status that one evaluation forces, or `RUNNING`. `is_empty` is said of the bounds."""
    return first_that_holds(
        (is_empty, Status.INFEASIBLE),
        (value == -jnp.inf, Status.UNBOUNDED),
        (~finite, Status.NOT_FINITE),
    )


def status_after_update(
    state: State, converged: jax.Array | bool, budget: int, is_planned: bool
) -> jax.Array:
    """`state.status` holds any `failure`. The `budget` of steps `is_planned` if epochs set it."""
    return first_that_holds(
        (state.status != Status.RUNNING.value, state.status),
        (~jnp.isfinite(state.value), Status.NOT_FINITE),
        (converged, Status.CONVERGED),
        (state.num_steps >= budget, Status.FINISHED if is_planned else Status.MAX_STEPS),
    )


def first_proximal_status(method: Method, failed: jax.Array) -> jax.Array:
    return first_that_holds(
        (failed != Status.RUNNING.value, failed), (method.max_steps == 0, Status.MAX_STEPS)
    )


def proximal_verdict(
    method: Method,
    composite: Composite,
    state: Any,
    subgradient: jax.Array,
    *,
    accepted: jax.Array,
    is_lost: jax.Array,
    last_value: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The status after a proximal step whose trial had `last_value`, and the probes spent on it.

    A step that `is_lost` in rounding proves little, since the step size may be far too small for
    some variable. So each entry of the `subgradient`, with what rounding may hide of it, must also
    be small beside the terms of that entry of the gradient.
    """
    x, t, eps = composite.view.ravel(state.x), state.step_size, composite.view.eps
    hidden, waited = eps * jnp.abs(x) / t, state.num_steps - state.improved_at
    patience = jnp.maximum(_PATIENCE, state.num_steps // 4)
    is_due = accepted & (is_lost | (waited >= _PATIENCE // 4))

    def is_stationary() -> jax.Array:
        sizes = jnp.abs(x) + tolerances.NO_MOVE(eps) * or_one(max_norm(x))

        def change(which: jax.Array) -> jax.Array:
            offset = probe_offset(uneven_signs(x, which), sizes, eps)
            probed = composite.smooth.gradient(composite.smooth.limits.clip(x + offset))
            return jnp.nan_to_num(jnp.abs(probed - state.gradient), posinf=0)

        changes = jnp.max(lax.map(change, jnp.arange(_CURVATURE_PROBES)), axis=0)
        allowed = 16 * (changes + tolerances.HALF_THE_DIGITS(eps) * jnp.abs(state.gradient))
        return jnp.all((jnp.abs(subgradient) + hidden <= allowed) | (allowed == 0))

    converged = when(is_due, is_stationary, jnp.array(False))
    if method.tol is not None:
        converged |= state.optimality + max_norm(hidden) <= method.tol
        converged &= state.optimality <= method.tol
    is_stuck = waited >= patience
    status = first_that_holds(
        ((last_value == -jnp.inf) | (max_norm(x) > state.divergence_limit), Status.UNBOUNDED),
        (converged, Status.CONVERGED),
        (is_stuck & ~jnp.isfinite(last_value), Status.NOT_FINITE),
        (is_stuck, Status.STALLED),
        (state.num_steps >= method.max_steps, Status.MAX_STEPS),
    )
    return status, is_due * jnp.int32(_CURVATURE_PROBES)
