"""How near to a minimiser an optimiser is, when it works on pytrees and never searches."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.derivatives import Surface
from jaxopt_lectures.core.records import PyTree
from jaxopt_lectures.core.solver import State
from jaxopt_lectures.core.trees import when
from jaxopt_lectures.smooth.geometry import Precision
from jaxopt_lectures.smooth.stopping import Watch
from jaxopt_lectures.smooth.terrain import space_of

_PROBE_EVERY = 8  # Steps. An optimiser may stand still for long, as at the end of a schedule.


def all_finite(tree: PyTree) -> jax.Array:
    return functools.reduce(
        jnp.logical_and, [jnp.all(jnp.isfinite(leaf)) for leaf in jax.tree.leaves(tree)]
    )


def optimality_of(surface: Surface, z: PyTree, value: jax.Array, gradient: PyTree) -> jax.Array:
    view = surface.view
    if surface.box is not None:
        point = space_of(surface).point(view.ravel(z), value, view.ravel(gradient))
        return point.reported_optimality
    sizes = [
        jnp.max(jnp.maximum(abs(leaf.real), abs(leaf.imag)), initial=0).astype(view.dtype)
        for leaf in jax.tree.leaves(gradient)
    ]
    return functools.reduce(jnp.maximum, sizes)


def has_arrived(
    surface: Surface, state: State, z: PyTree, gradient: PyTree, before: PyTree
) -> tuple[jax.Array, jax.Array]:
    """Whether the move from `before` was lost in rounding at a point that a probe then finds
    stationary (see `smooth.stopping`), and whether it did probe."""
    space, precision = space_of(surface), Precision.of(surface.view.eps, state.value)
    if before is None:
        return state.optimality == 0, jnp.array(False)
    here = space.point(surface.view.ravel(z), state.value, surface.view.ravel(gradient))
    watch = Watch.start(here, space.unit(here.x), precision, has_tol=False)

    def probe() -> jax.Array:
        length = precision.probe * watch.scale(here.x)
        x = space.enter(here.x + space.inward(here, length * watch.uphill(here)))
        probed = replace(here, x=x, gradient=surface.gradient(x))
        if here.held is not None:
            probed = replace(probed, gradient=jnp.where(here.held, 0, probed.gradient))
        stranded = space.stranded(here, probed)
        stationary = watch.is_stationary(here, probed, precision) | (state.optimality == 0)
        stationary &= ~jnp.asarray(space.falls_off(here, here.value))
        return stationary & (stranded is None or ~jnp.any(stranded))

    still = watch.reach(here.x, here.x - surface.view.ravel(before)) < precision.least_move
    due = still & (state.num_steps % _PROBE_EVERY == 0)
    return when(due, probe, jnp.array(False)), due
