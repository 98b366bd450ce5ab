"""Notices when a smooth solver no longer makes progress."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxopt_lectures.core import tolerances
from jaxopt_lectures.linalg.products import quick_max_norm
from jaxopt_lectures.pytrees.records import Scalar, record
from jaxopt_lectures.smooth.geometry import Iterate, Line, Precision, TrialOutcome

_PATIENCE = 10  # Iterations with no lower value or gradient before a halt.
_LEVEL = 1e-8  # Iterations that leave this many digits of the value alone count as stagnant.
_SLOW_STEPS = 10  # But if they lower it at all they are only slow, and so many count as one.
_MOST_SLOW_STEPS = 2000  # In a run. Toward a minimum at infinity they would never end.
_SIZE_RATIO = 256  # By how much the typical size drops after a probe that was too coarse.


@record
class HaltedIterate:
    x: jax.Array
    value: jax.Array
    optimality: jax.Array


@record
class ProgressMonitor:
    """What the stopping rule remembers.

    Attributes:
        typical_size: The size that an entry of x counts as having when it is near zero.
        divergence_limit: An x beyond this has run off to infinity.
        zero_threshold: A value smaller than this is zero, beside those that the run has seen.
        stagnation: Iterations since the lowest value or gradient, times `_SLOW_STEPS`.
        slow_steps_left: How many more stagnant iterations may count as only slow.
        probing: Whether the next trial is a probe.
        probe_rise: How far the last probe of this halt raised the value.
        met_non_finite: Whether a trial since the last real move was not finite.
        last_halt: Where the run last halted.
    """

    typical_size: jax.Array
    divergence_limit: jax.Array
    first_value: jax.Array
    lowest_value: jax.Array
    lowest_optimality: jax.Array
    zero_threshold: jax.Array
    stagnation: jax.Array
    slow_steps_left: jax.Array
    probing: jax.Array
    probe_rise: jax.Array
    met_non_finite: jax.Array
    last_halt: HaltedIterate

    @classmethod
    def start(
        cls, here: Iterate, typical_size: jax.Array, precision: Precision, has_tol: bool
    ) -> "ProgressMonitor":
        return cls(
            typical_size=typical_size,
            divergence_limit=tolerances.divergence_limit(here.x, precision.eps),
            first_value=here.value,
            lowest_value=here.value,
            lowest_optimality=here.optimality,
            zero_threshold=(0 if has_tol else tolerances.VANISHED(precision.eps))
            * jnp.abs(here.value),
            stagnation=jnp.int32(0),
            slow_steps_left=jnp.int32(_MOST_SLOW_STEPS),
            probing=jnp.array(False),
            probe_rise=jnp.full_like(here.value, jnp.inf),
            met_non_finite=jnp.array(False),
            last_halt=HaltedIterate(
                x=here.x + jnp.inf, value=here.value + jnp.inf, optimality=here.optimality
            ),
        )

    def scale(self, x: jax.Array) -> jax.Array:
        return jnp.abs(x) + self.typical_size

    def relative_length(self, x: jax.Array, displacement: jax.Array) -> jax.Array:
        """The largest entry of `displacement`, relative to the size of that entry of `x`."""
        return quick_max_norm(displacement / self.scale(x))

    def exceeds_noise(self, here: Iterate, fall: jax.Array, precision: Precision) -> jax.Array:
        """Whether a move matters to the value, as a tiny move of a tiny variable may."""
        vanished = tolerances.VANISHED(precision.eps) * self._value_scale(here, precision)
        return fall > precision.noise(here) + vanished

    def _value_scale(self, here: Iterate, precision: Precision) -> jax.Array:
        """That of the start; unless the value, far below that, has levelled off short of zero."""
        renewed = self.zero_threshold / tolerances.VANISHED(precision.eps)
        is_level = (self.zero_threshold > 0) & ~self._has_vanished(here)
        return jnp.minimum(jnp.abs(self.first_value), jnp.where(is_level, renewed, jnp.inf))

    def _negligible(self, here: Iterate) -> jax.Array:
        """A fall too small to wait for, beside both the value and the fall so far."""
        return _LEVEL * jnp.minimum(jnp.abs(here.value), jnp.abs(self.first_value - here.value))

    def runs_away(self, tried: Iterate, rise: jax.Array) -> jax.Array:
        """Whether x has passed its limit with the value showing no sign of levelling off."""
        falling = rise < -1e-3 * jnp.abs(self.first_value - tried.value)
        falling &= tried.value < self.first_value
        return falling & jnp.any(jnp.abs(tried.x) > self.divergence_limit)

    def _has_vanished(self, here: Iterate) -> jax.Array:
        return jnp.abs(here.value) < self.zero_threshold

    def has_reached_zero(self, here: Iterate, rise: jax.Array, precision: Precision) -> jax.Array:
        """Whether the value is zero beside both its start and a probe's `rise`."""
        return self._has_vanished(here) & (jnp.abs(here.value) <= precision.probe * rise)

    @property
    def out_of_patience(self) -> jax.Array:
        return self.stagnation >= _PATIENCE * _SLOW_STEPS

    def cannot_move(self, outcome: TrialOutcome, line: Line, tol: Scalar | None) -> jax.Array:
        """Whether the moves along `line` are lost in rounding, or have overflowed."""
        precision, accepted, next_step = outcome.precision, outcome.accepted, outcome.decision.step
        is_tiny = (line.distance < precision.least_move) & (accepted | (next_step <= line.step))
        matters = self.exceeds_noise(outcome.origin, -line.step * line.slope, precision)
        is_lost = is_tiny & ~outcome.is_projected & ~matters
        if tol is not None:  # The user's tolerance may lie beyond the default's.
            is_lost &= outcome.here.optimality >= self.lowest_optimality / 2
        return is_lost | (~accepted & ~(next_step * line.relative_length < jnp.inf))

    def after_trial(self, outcome: TrialOutcome, line: Line) -> "ProgressMonitor":
        """Take note of a trial along `line`."""
        here, trial, accepted = outcome.here, outcome.trial, outcome.accepted
        noise = outcome.precision.noise(outcome.origin)
        # An overflow of the method's own is no obstacle.
        met_non_finite = ~outcome.is_finite & jnp.isfinite(line.distance)
        met_non_finite |= self.met_non_finite & ~(
            accepted & (line.distance > outcome.precision.probe)
        )
        fell = here.value < self.lowest_value - noise - self._negligible(here)
        lowest = (fell | (here.optimality < self.lowest_optimality)) & ~self._has_vanished(here)
        climbed = accepted & (trial.rise > trial.noise)
        # A method may creep along a narrow valley for long before it picks up speed.
        is_slow = (trial.rise < -noise) & ~self._has_vanished(here) & (self.slow_steps_left > 0)
        stagnation = self.stagnation + accepted * jnp.where(is_slow, jnp.int32(1), _SLOW_STEPS)
        return replace(
            self,
            lowest_value=jnp.where(fell, here.value, self.lowest_value),
            lowest_optimality=jnp.minimum(self.lowest_optimality, here.optimality),
            stagnation=jnp.where(lowest | climbed, 0, stagnation),
            slow_steps_left=self.slow_steps_left - (accepted & is_slow & ~lowest),
            met_non_finite=met_non_finite,
        )

    def too_coarse(self, here: Iterate, rise: jax.Array, precision: Precision) -> jax.Array:
        """Whether a probe raised the value unduly, and a lower typical size is still helping."""
        modest = precision.probe * jnp.abs(here.value)
        modest += precision.rounding * self._value_scale(here, precision)
        return (rise > modest) & (rise <= self.probe_rise / 2)

    def finer(self, rise: jax.Array) -> "ProgressMonitor":
        typical_size = jnp.maximum(
            self.typical_size / _SIZE_RATIO, jnp.finfo(self.typical_size.dtype).tiny ** 0.8
        )
        return replace(self, typical_size=typical_size, probe_rise=rise)

    def restarted(self, here: Iterate, precision: Precision) -> "ProgressMonitor":
        anew = precision.probe * jnp.abs(here.value)
        return replace(
            self,
            zero_threshold=jnp.where(self._has_vanished(here), anew, self.zero_threshold),
            stagnation=jnp.int32(0),
            probing=jnp.array(False),
            probe_rise=jnp.full_like(here.value, jnp.inf),
            last_halt=HaltedIterate(x=here.x, value=here.value, optimality=here.optimality),
        )

    def made_progress(self, here: Iterate, converged: jax.Array, precision: Precision) -> jax.Array:
        """Whether the run has made real progress since it last halted."""
        before = self.last_halt
        moved = self.relative_length(here.x, here.x - before.x) > precision.probe
        change = jnp.abs(here.value - before.value) - converged * _PATIENCE * self._negligible(here)
        changed = self.exceeds_noise(here, change, precision)
        return moved & (changed | (here.optimality < before.optimality / 2))

    def has_fallen(self, here: Iterate, precision: Precision) -> jax.Array:
        """Whether the value is clearly lower than at the last halt."""
        fall = self.last_halt.value - here.value - _PATIENCE * self._negligible(here)
        return fall > precision.noise(here)

    def is_at_zero(self, here: Iterate, step: jax.Array, precision: Precision) -> jax.Array:
        """Whether the value has vanished, and Newton's `step` is short in every variable."""
        return self._has_vanished(here) & (self.relative_length(here.x, step) <= precision.probe)

    def restart_direction(self, here: Iterate, probed: Iterate) -> jax.Array:
        """Newton's step for each coordinate alone, by the probe's curvatures, at most s long."""
        d, y = probed.x - here.x, probed.gradient - here.gradient
        step, scale = -here.gradient / jnp.abs(y) * jnp.abs(d), self.scale(here.x)
        return jnp.where(jnp.isnan(step), 0, jnp.clip(step, -scale, scale))
