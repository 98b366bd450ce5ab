"""Whether a point is a local minimum.

1. Probes along conjugate directions measure the curvature, and the noise of the values (`Survey`).
2. Newton's steps on that model are tried until they promise no more than the noise (`Descent`).

The point is a minimum if they get there, and no probe has found a lower value. All this is one
loop, so the program holds one copy of the function for it.
"""

import dataclasses
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.core import tolerances
from jaxopt_lectures.judge.bundle import Bundle
from jaxopt_lectures.judge.curvature import ConjugateAxes, ConjugateGradients, ProbedModel
from jaxopt_lectures.judge.halting import OUTGROWN, LastVerdict
from jaxopt_lectures.judge.lengths import LengthSearch
from jaxopt_lectures.judge.probes import NOISE_MARGIN, Probe, Surface
from jaxopt_lectures.linalg.products import dot, max_norm, or_one
from jaxopt_lectures.linalg.tolerances import eps_of
from jaxopt_lectures.problems.feasible_set import Iterate
from jaxopt_lectures.pytrees.records import record
from jaxopt_lectures.pytrees.trees import select, when

MOST_AXES = 100  # Each takes n² operations.
_CREDIBLE_NOISE = 1e-2  # Of what the run has gained, and a tenth as much of the value.
_MOST_TRIALS = 32
_GROWTH = 15  # Of the first probes, with each verdict that repeats.
_SHORT = 1 / 32  # Of Newton's step.


@record
class Verdict:
    """The best `point` that the judge has found, and whether that `is_minimum`.

    Attributes:
        has_arrived: Whether it is the model's minimum, even if that lay some way off.
        step: Newton's from there, or zeros.
        rounding: The change of the value that rounding it, or x, may cause.
        asks_again: Whether the judge should go on from there, as it does better than a method.
        is_plateau: Whether no variable has any effect there.
        has_ledge: Whether some direction has none nearby, but has one farther off.
        is_blocked: Whether a step downhill led to a value that is not finite.
    """

    point: Iterate
    is_minimum: jax.Array
    has_arrived: jax.Array
    asks_again: jax.Array
    is_plateau: jax.Array
    has_ledge: jax.Array
    is_blocked: jax.Array
    step: jax.Array
    rounding: jax.Array
    num_evals: jax.Array
    last: LastVerdict


@record
class Survey:
    """Probes one direction after another.

    Attributes:
        noise: What the directions with a curvature have shown. Along a flat one, probes go far.
        lowest: The lowest of the probes, or the point itself.
        has_bowl: Whether the value rises along some direction, other than beyond a plateau.
        turns: Whether the slopes show a bowl along all, even under a value too large to change.
        is_blind: Whether along some direction no probe could be read, or the slope is belied.
    """

    directions: ConjugateAxes | ConjugateGradients
    length: LengthSearch
    noise: jax.Array
    lowest: Iterate
    has_bowl: jax.Array
    turns: jax.Array
    has_ledge: jax.Array
    is_blind: jax.Array

    def after(self, here: Iterate, probe: Probe, most_noise: jax.Array, eps: float) -> "Survey":
        """One that is complete stays as it is."""
        direction, taken = self.directions.own_part(probe)
        # On one parabola the other directions cannot take more than there is.
        is_kink = probe.crosses_kink(self.length.noise) | (taken > 1.5 * abs(probe.bend))
        taken = jnp.where(is_kink, 0, taken)
        # A probe that met no parabola, or was lost in rounding, leaves its plan as it was.
        is_sound = jnp.any(direction != 0) & ~is_kink & ~probe.is_rough(self.length.noise)
        direction = jnp.where(is_sound, direction, self.directions.offset)
        reach = max_norm(direction) / (max_norm(here.x) + 1)
        length, reading = self.length.after(probe, taken, is_kink, most_noise, reach, eps)
        is_lower = reading.is_lower & (probe.point.value < self.lowest.value)
        noise = jnp.where(reading.is_last & reading.is_convex, reading.noise, self.noise)
        is_bowl = reading.is_bowl | (reading.is_convex & (here.value == 0) & (probe.rise > 0))
        is_sloping = abs(probe.slope) > most_noise / 16
        is_unread = ~reading.is_credible & ((length.below == jnp.inf) | is_sloping)
        is_unread |= reading.is_lower & ~reading.is_convex
        reading = replace(reading, is_last=reading.is_last & ~self.directions.is_complete)
        new = Survey(
            directions=self.directions.after(here, probe, direction, reading),
            length=select(reading.is_last, LengthSearch.begin(noise), length),
            noise=noise,
            lowest=select(is_lower, probe.point, self.lowest),
            has_bowl=self.has_bowl | is_bowl,
            turns=self.turns & reading.turns,
            has_ledge=self.has_ledge | (length.is_level & reading.is_changed),
            is_blind=self.is_blind | (reading.is_last & is_unread & self.directions.is_last_chance),
        )
        rest = (replace(own, directions=None) for own in (self, new))  # type: ignore[arg-type]
        return replace(select(self.directions.is_complete, *rest), directions=new.directions)


@record
class Descent:
    """Newton's steps with one model. The next trial is `length` times the step for its slopes.

    A trial across a kink is no lower, but its tangent plane joins the `bundle`, as a null step. The
    next step then runs along the crease.

    Attributes:
        is_stale: Whether the value has really fallen, so that a new model must judge the point.
        noise: How far the values have been found to contradict the slopes.
    """

    here: Iterate
    bundle: Bundle
    length: jax.Array
    trials: jax.Array
    noise: jax.Array
    is_stale: jax.Array
    met_kink: jax.Array
    is_blocked: jax.Array
    is_over: jax.Array

    def slopes(self, model: ProbedModel) -> jax.Array:
        return jnp.where(self.trials == 0, model.slopes(self.here.gradient), self.bundle.slope)

    def has_arrived(self, model: ProbedModel) -> jax.Array:
        is_flat = jnp.all(self.slopes(model) ** 2 / 2 <= model.floors)
        return is_flat & (self.bundle.gap <= jnp.max(model.floors))

    def offset(self, model: ProbedModel) -> jax.Array:
        """Toward a least value of zero at x = 0 neither has a size, and no step would be the last.
        So if the model promises much of the value, the first trial sets such variables to zero."""
        z, x = self.slopes(model), self.here.x
        step = self.length * model.step(z)
        vanishes = (self.trials == 0) & (dot(z, z) > _SHORT * abs(self.here.value))
        vanishes &= ~self.has_arrived(model) & (-step * jnp.sign(x) > _SHORT * abs(x))
        return jnp.where(vanishes & (abs(step) < 2 * abs(x)), -x, step)

    def after(self, model: ProbedModel, probe: Probe, noise: jax.Array, eps: float) -> "Descent":
        old, new = self.slopes(model), model.slopes(probe.point.gradient)
        level = NOISE_MARGIN * noise + model.rounding
        is_level = probe.is_finite & (probe.rise <= level)
        met_kink = self.met_kink | model.has_kink | probe.crosses_kink(noise)
        promise = dot(old, old) + self.bundle.gap
        is_same = dot(new, old) + met_kink * probe.gap > 0.75 * promise

        # Move if the value falls; or, where it cannot tell, if the slopes do.
        units = lax.rsqrt(or_one(model.floors))
        is_flatter = max_norm(units * new) < max_norm(units * old) / 2
        falls = probe.rise < -NOISE_MARGIN * noise
        moves = (falls | (is_level & is_flatter)) & ~(falls & probe.is_suspect(noise, eps))

        # Otherwise take in the trial's plane, if it passes near the point.
        is_near = probe.gap <= 2 * level + met_kink * 64 * promise
        encloses = probe.is_finite & ~moves & ~is_same & is_near
        fresh = Bundle.of(jnp.where(moves, new, old))
        bundle = select(moves | (self.trials == 0), fresh, self.bundle)
        bundle = when(encloses, lambda: bundle.including(new, met_kink * probe.gap), bundle)

        # A value that will not follow its slope over a short step is noise.
        is_noise = ~moves & (self.length <= _SHORT) & (probe.noise() > abs(probe.slope) / 4)
        extends = is_level & is_same & (moves | (self.length >= 1))
        restarts = moves | encloses | (self.trials == 0) & jnp.any(probe.point.x == 0)
        most_trials = _MOST_TRIALS + 6 * self.met_kink * len(bundle.weights)
        onward = Descent(
            here=select(moves, probe.point, self.here),
            bundle=bundle,
            length=jnp.where(extends, 4 * self.length, jnp.where(restarts, 1, self.length / 8)),
            trials=self.trials + 1,
            noise=jnp.where(
                is_noise, jnp.clip(promise / 2, probe.noise(), 2 * probe.noise() / _SHORT), 0
            ),
            is_stale=self.is_stale | (moves & (probe.rise < -2 * level)),
            met_kink=met_kink,
            is_blocked=self.is_blocked | probe.is_blocked,
            is_over=is_noise | (self.trials >= most_trials) | (self.length < eps),
        )
        is_over = onward.is_over | onward.has_arrived(model) | (onward.is_stale & ~extends)
        return replace(onward, is_over=is_over)


def judge_minimum(
    surface: Surface, here: Iterate, last: LastVerdict, num_steps: jax.Array
) -> Verdict:
    """The verdict on `here`, after a run of `num_steps`."""
    eps, dtype = max(surface.eps, eps_of(here.value)), here.x.dtype
    value, no = here.value.astype(dtype), jnp.array(False)
    least_noise = jnp.maximum(eps * abs(value), jnp.finfo(dtype).tiny / eps)
    most_noise = _CREDIBLE_NOISE * (abs(value) / 10 + abs(last.first_value - value))
    noise = jnp.maximum(least_noise, last.noise_at(value))

    def credible(model: ProbedModel) -> jax.Array:
        return most_noise + model.rounding / tolerances.HALF_THE_DIGITS(eps)

    def look(carry: tuple[Survey, Descent, jax.Array]) -> tuple[Survey, Descent, jax.Array]:
        survey, descent, count = carry
        model, surveys = survey.directions.model(survey.noise, eps), ~survey.directions.is_complete
        offset = lax.cond(surveys, lambda: survey.directions.offset, lambda: descent.offset(model))
        probe = surface.probe(descent.here, offset, may_turn=surveys)
        descent = lax.cond(
            surveys, lambda: descent, lambda: descent.after(model, probe, survey.noise, eps)
        )
        survey = survey.after(here, probe, credible(model), eps)
        return survey, descent, count + 1

    # A verdict that repeats begins with longer probes, which meet other rounding errors.
    nearest = tolerances.NEAREST_PROBE(surface.eps) * (1 + _GROWTH * last.retries).astype(dtype)
    directions = (
        ConjugateAxes.begin(here, nearest, surface.eps)
        if here.x.size <= MOST_AXES
        else ConjugateGradients.begin(here, nearest, num_steps, surface.follows_newton)
    )
    survey = Survey(
        directions=directions,
        length=LengthSearch.begin(noise),
        noise=noise,
        lowest=here,
        has_bowl=no,
        turns=~no,
        has_ledge=no,
        is_blind=no,
    )
    descent = Descent(
        here=here,
        bundle=Bundle.of(0 * directions.model(noise, eps).floors),
        length=jnp.ones((), dtype),
        trials=jnp.int32(0),
        noise=0 * noise,
        is_stale=no,
        met_kink=no,
        is_blocked=no,
        is_over=directions.is_complete | ~here.is_finite,
    )
    survey, descent, count = lax.while_loop(
        lambda carry: ~carry[1].is_over, look, (survey, descent, jnp.int32(0))
    )

    model = survey.directions.model(survey.noise, eps)
    noise = jnp.maximum(survey.noise, jnp.where(descent.noise <= credible(model), descent.noise, 0))
    level = NOISE_MARGIN * noise + model.rounding
    is_beaten = survey.lowest.value + 2 * level < descent.here.value
    point = select(is_beaten, survey.lowest, descent.here)
    has_arrived = descent.has_arrived(model) & ~is_beaten & ~survey.is_blind
    if here.x.size > MOST_AXES:  # One direction cannot show that gradients enclose zero.
        has_arrived &= ~descent.met_kink
    is_lasting = (noise > least_noise) & (value - point.value <= OUTGROWN * noise)
    return Verdict(
        point=point,
        is_minimum=has_arrived & ~descent.is_stale,
        has_arrived=has_arrived,
        asks_again=(descent.is_stale & (has_arrived | descent.met_kink))
        | (noise > 2 * survey.noise),
        is_plateau=~(survey.has_bowl | survey.turns)
        | ((value < 0) & (value > -1024 * least_noise)),
        has_ledge=survey.has_ledge,
        is_blocked=descent.is_blocked,
        step=jnp.where(is_beaten, 0, model.step(model.slopes(point.gradient))),
        rounding=least_noise + model.rounding,
        num_evals=count,
        last=last.followed_by(point.value, jnp.where(is_lasting, noise, 0), 2 * level),
    )


def judge_users_steps(
    surface: Surface, here: Iterate, last: LastVerdict, num_steps: jax.Array
) -> Verdict:
    """For a method whose step size is the user's. Its moves are lost in rounding some way from
    the minimum, so half the digits will do. The judge does not take the method's place."""
    half = tolerances.HALF_THE_DIGITS(surface.eps)
    verdict = judge_minimum(Surface(surface.feasible_set, half / 16), here, last, num_steps)
    is_minimum = verdict.has_arrived & (
        max_norm((verdict.point.x - here.x) / (abs(here.x) + 1)) <= half
    )
    return dataclasses.replace(
        verdict,
        point=select(is_minimum, verdict.point, here),
        is_minimum=is_minimum,
        step=0 * here.x,
        last=last.followed_by(here.value, verdict.last.noise, half * abs(last.value)),
    )


def no_verdict(here: Iterate, last: LastVerdict, is_blocked: jax.Array) -> Verdict:
    """One that has found nothing. With a `tol`, a run that halts short of it only starts afresh,
    downhill. That step is short, since far away the function may fail or be slow."""
    no, rounding = jnp.array(False), (eps_of(here.value) * abs(here.value)).astype(here.x.dtype)
    length = jnp.minimum(tolerances.NO_MOVE(eps_of(here.x)) * or_one(max_norm(here.x)), 1)
    return Verdict(
        point=here,
        is_minimum=no,
        has_arrived=no,
        asks_again=no,
        is_plateau=no,
        has_ledge=no,
        is_blocked=is_blocked,
        step=-length * (here.gradient / or_one(here.optimality)),
        rounding=rounding,
        num_evals=jnp.int32(0),
        last=last.followed_by(here.value, 0 * rounding, NOISE_MARGIN * rounding),
    )
