"""The line search of SQP, on a merit function and with a second-order correction."""

import dataclasses
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.constrained.model import Landscape, Model, Sample, Units
from jaxopt_lectures.constrained.subproblem import Step, correction
from jaxopt_lectures.linalg.products import dot, matvec, max_norm
from jaxopt_lectures.pytrees.records import record
from jaxopt_lectures.pytrees.trees import select, when

_ARMIJO = 1e-4
_MOST_TRIALS = 40
_STRAY = 0.5  # The violation that a step may cause, since farther out the merit may have no floor.
_TINY = 0.4  # A relative step below this power of ε is too short for the merit to judge.


@dataclasses.dataclass(frozen=True)
class Merit:
    """weight·f + Σ νᵢvᵢ for the violations v and `prices` ν; if `worst_only`, the largest term."""

    land: Landscape
    weight: jax.Array
    prices: jax.Array
    worst_only: jax.Array

    def penalty(self, c: jax.Array) -> jax.Array:
        terms = self.prices * self.land.constraints.violations(c)
        return jnp.where(self.worst_only, jnp.max(terms), jnp.sum(terms))

    def rise(self, here: Sample, there: Sample) -> jax.Array:
        change = self.weight * (there.value - here.value).astype(here.x.dtype)
        return change + (self.penalty(there.c) - self.penalty(here.c))

    def noise(self, here: Sample) -> jax.Array:
        size = jnp.abs(here.value).astype(here.x.dtype) + dot(abs(here.gradient), abs(here.x))
        rows = matvec(abs(here.jacobian), abs(here.x)) + self.land.constraints.violations(here.c)
        return 8 * self.land.eps * (self.weight * size + dot(self.prices, rows))


@record
class Search:
    """The search tries x + α·d + α²·bend, until the `sample` there is `accepted`.

    `excess` is what the last bend at this α set out to remove, and `blocked` whether any sample was
    not finite.
    """

    alpha: jax.Array
    bend: jax.Array
    excess: jax.Array
    sample: Sample
    accepted: jax.Array
    blocked: jax.Array
    trials: jax.Array


def search(
    merit: Merit,
    here: Sample,
    model: Model,
    units: Units,
    step: Step,
    alpha: jax.Array,
    forced: jax.Array,
) -> Search:
    """Backtrack from `alpha`, or else stay `here`. A `forced` step need only be finite."""
    land, d = merit.land, step.d * units.x
    change, length, noise = matvec(here.jacobian, d), max_norm(step.d), merit.noise(here)
    slope = merit.weight * dot(here.gradient, d)
    slope = jnp.minimum(slope + merit.penalty(here.c + change) - merit.penalty(here.c), 0)
    ceiling = jnp.maximum(model.violation(model.c) * (1 + 16 * land.eps), _STRAY)
    bound = jnp.where(step.active.sides < 0, land.box.lower, land.box.upper)

    def attempt(last: Search) -> Search:
        alpha = last.alpha
        x = here.x + alpha * d + alpha**2 * last.bend
        there = land.sample(jnp.where((step.active.sides != 0) & (alpha == 1), bound, x))
        rise, finite = merit.rise(here, there), there.is_finite
        trusted = (alpha == 1) & (length <= land.eps**_TINY) & (step.shift <= 1)
        contained = model.violation(there.c / units.c) <= ceiling
        falls = contained & (rise <= _ARMIJO * alpha * slope + noise)
        accepted = finite & (falls | trusted | forced)

        # A good step may fail only because the constraints curve away from it (Maratos's effect).
        linear = here.c + alpha * change
        excess = step.active.rows * (there.c - linear) / units.c
        if_straight = merit.rise(here, replace(there, c=linear)) + units.f * dot(
            step.multipliers, excess
        )
        tries_bend = ~accepted & finite & (if_straight < 0) & (max_norm(excess) < last.excess / 2)
        bend = when(tries_bend, lambda: correction(model, step.active, excess), jnp.zeros_like(d))
        bends = (max_norm(bend) > 0) & (max_norm(bend) <= alpha * length)
        parabola = -slope * alpha / (2 * (rise - slope * alpha))
        shorter = alpha * jnp.where(finite & (parabola > 0), jnp.clip(parabola, 0.1, 0.5), 0.25)
        return Search(
            alpha=jnp.where(accepted | bends, alpha, shorter),
            bend=jnp.where(bends, last.bend + bend * units.x / alpha**2, last.bend),
            excess=jnp.where(bends, max_norm(excess), jnp.inf),
            sample=there,
            accepted=accepted,
            blocked=last.blocked | ~finite,
            trials=last.trials + 1,
        )

    def goes_on(last: Search) -> jax.Array:
        moves = (last.trials == 0) | (last.alpha * length > land.eps)
        return ~last.accepted & (last.trials < _MOST_TRIALS) & moves & jnp.isfinite(length)

    no = jnp.array(False)
    start = Search(
        alpha=alpha,
        bend=0 * here.x,
        excess=jnp.full_like(alpha, jnp.inf),
        sample=here,
        accepted=no,
        blocked=no,
        trials=jnp.int32(0),
    )
    end = lax.while_loop(goes_on, attempt, start)
    return replace(end, sample=select(end.accepted, end.sample, here))
