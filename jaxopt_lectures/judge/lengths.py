"""Finds the length at which a probe shows the curvature along one direction."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxopt_lectures.core import tolerances
from jaxopt_lectures.judge.probes import NOISE_MARGIN, ROUGH, Probe
from jaxopt_lectures.pytrees.records import record

_VISIBLE = 32  # A curvature is resolved if it changes the value by so many times the noise.
_AIM = 16  # A probe aims so many times higher, and is shortened only if it is far above that.
_MOST_REACH = 1e3  # Times the size of x: how far a direction is followed before it counts as flat.
_MOST_TRIES = 16
_GENTLE = 16  # The growth of a probe along a way down.
_NARROW = 1.25  # A bracket of lengths whose ends have this ratio is closed.


@record
class Reading:
    """What a probe has shown of one direction.

    Attributes:
        curvature: sᵀHs, without the part that other directions account for.
        noise: That of the values. At a kink it includes the effect of rounding x.
        rounding: The fall along this direction that rounding x would undo.
        is_changed: Whether the value has changed by more than that noise could explain there.
        is_convex: Whether the curvature is positive, and clear of all noise.
        is_steep: Whether the slope is.
        is_kink: Whether it comes from a jump of the slope.
        is_local: Whether the probe was no longer than x. Along a flat direction it goes farther,
            and how the slopes change there says nothing of the point.
        is_bowl: Whether the slope grew all the way, and not only at the edge of a plateau.
        turns: False unless the slopes of the first probe point to a minimum close by.
        factor: The next probe along this direction is so many times as long, unless it `is_last`.
    """

    curvature: jax.Array
    noise: jax.Array
    rounding: jax.Array
    is_credible: jax.Array
    is_changed: jax.Array
    is_lower: jax.Array
    is_convex: jax.Array
    is_steep: jax.Array
    is_rough: jax.Array
    is_kink: jax.Array
    is_local: jax.Array
    is_bowl: jax.Array
    turns: jax.Array
    factor: jax.Array
    is_last: jax.Array


@dataclasses.dataclass(frozen=True)
class _Trust:
    """How far a probe's value can be believed.

    Attributes:
        is_sudden: Whether it is a windfall that may be noise.
        is_biased: Whether it shows a steady error of the gradient, as an adjoint has.
        noise, noise_there: At the point, and where the probe ends.
    """

    is_credible: jax.Array
    is_sudden: jax.Array
    is_biased: jax.Array
    noise: jax.Array
    noise_there: jax.Array


@record
class LengthSearch:
    """Looks for a probe that is long enough for the value to show the curvature, and short enough
    for the function to be a parabola. Like Gill, Murray, Saunders and Wright's (1983) choice of a
    finite difference, it takes lengths from the function itself.

    Attributes:
        below, above: The ratios of this length to the longest that was too short, and of the
            shortest that was too long to this one.
        bend, error: Those of the longest that was too short. The error is its mismatch, if
            that was no parabola's and no kink's.
        noise: The most that any probe has shown so far.
        is_level: Whether the first two probes changed nothing at all.
        is_quiet: Whether the value has yet to change visibly. After that, what the slopes cannot
            explain is the shape of the function, and no longer noise.
    """

    tries: jax.Array
    below: jax.Array
    above: jax.Array
    noise: jax.Array
    is_quiet: jax.Array
    is_level: jax.Array
    bend: jax.Array
    error: jax.Array

    @classmethod
    def begin(cls, noise: jax.Array) -> "LengthSearch":
        far = jnp.full_like(noise, jnp.inf)
        return cls(
            tries=jnp.int32(0),
            below=far,
            above=far,
            noise=noise,
            is_quiet=jnp.array(True),
            is_level=jnp.array(True),
            bend=0 * noise,
            error=0 * noise,
        )

    def after(
        self,
        probe: Probe,
        taken: jax.Array,
        is_kink: jax.Array,
        most_noise: jax.Array,
        reach: jax.Array,
        eps: float,
    ) -> tuple["LengthSearch", Reading]:
        """Other directions have `taken` a part of sᵀy. `reach` is the probe's length beside x."""
        trust = self._trust(probe, taken, most_noise, reach, eps)
        is_credible, noise = trust.is_credible, trust.noise

        # Read the curvature, if it is clear of the noise and of the rounding of x.
        curvature = probe.bend - taken
        whole = jnp.maximum(abs(curvature) + taken, jnp.finfo(taken.dtype).tiny)
        rounding = jnp.nan_to_num((probe.rounding / whole) ** 2 * abs(curvature), posinf=0)
        least = _VISIBLE * (trust.noise_there + rounding)
        doubt = least + taken / 16
        is_convex = is_credible & (curvature > doubt) & (probe.rise != 0)
        is_lower = is_credible & ~trust.is_sudden & (probe.rise < -NOISE_MARGIN * trust.noise_there)

        # A probe is too long if it met no parabola. A shorter one must still cross a nearby kink.
        is_rough, is_short = is_kink | probe.is_rough(noise), whole <= 8 * _AIM * least
        is_near = probe.crosses_kink(noise) & (probe.gap <= 8 * _AIM * least)
        least_share = jnp.where(is_near, 8 * probe.gap / whole, 0)
        is_long = (is_convex | (probe.rise > 0)) & is_rough & ~is_short & (least_share < 0.5)
        is_needlessly_long = is_convex & ~is_kink & (rounding > 0) & (eps * curvature > least)
        is_long |= is_needlessly_long | ~is_credible
        is_inside = (probe.rise >= probe.slope) & (probe.mismatch <= probe.bend * 0.6)
        is_kink &= is_convex & is_inside & (is_short | is_near) & probe.is_nearby

        # Aim by the curvature. A value that bends down may do so as a higher power, and rise again.
        most = jnp.exp(-jnp.log(eps) / 4 * jnp.minimum(self.tries + 1, 3).astype(noise.dtype))
        aim = jnp.sqrt(_AIM * doubt) / jnp.sqrt(abs(curvature) + taken / 16)
        aim = jnp.where(curvature < 0, jnp.maximum(jnp.sqrt(aim), _GENTLE), aim)
        longer = jnp.minimum(jnp.fmax(jnp.fmin(aim, most), 2), _MOST_REACH / reach)
        shorter = jnp.clip(jnp.sqrt(_AIM * least) / jnp.sqrt(whole), 1 / most, 0.5)
        shorter = jnp.where(is_credible, jnp.maximum(shorter, least_share), 1 / most)

        # Stay within the bracket of lengths, and end if that has closed.
        below, above = jnp.where(is_long, self.below, 1), jnp.where(is_long, 1, self.above)
        shorter, longer = (
            jnp.maximum(shorter, jax.lax.rsqrt(below)),
            jnp.minimum(longer, jnp.sqrt(above)),
        )
        factor = jnp.where(is_long, shorter, longer)
        is_spent = (self.tries >= _MOST_TRIES) | (below * above < _NARROW)
        has_escaped = is_lower & ~is_convex & (above < _GENTLE**2)
        is_curved = (probe.rise - probe.slope >= ROUGH * probe.bend) & (abs(probe.rise) > 4 * noise)
        return self._onward(probe, trust, is_long, below * factor, above / factor), Reading(
            curvature=curvature,
            noise=jnp.maximum(noise, is_kink * probe.rounding / 2),
            rounding=jnp.where(is_convex, rounding, 0),
            is_credible=is_credible,
            is_changed=abs(probe.rise) > NOISE_MARGIN * trust.noise_there,
            is_lower=is_lower,
            is_convex=is_convex,
            is_steep=is_credible & (abs(probe.slope) > doubt),
            is_rough=is_rough,
            is_kink=is_kink,
            is_local=reach <= 1,
            is_bowl=(is_convex & is_curved) | (is_kink & (probe.rise > 0)),
            turns=(self.tries > 0) | (curvature > abs(probe.slope) / (8 * _AIM)),
            factor=factor,
            is_last=is_spent | has_escaped | (~is_long & (is_convex | (2 * reach > _MOST_REACH))),
        )

    def _trust(
        self, probe: Probe, taken: jax.Array, most_noise: jax.Array, reach: jax.Array, eps: float
    ) -> _Trust:
        # An error of the gradient grows with the length, and hides the fall that it would promise.
        is_real = (
            probe.is_nearby
            & (self.below < 1024)
            & (abs(self.error) > NOISE_MARGIN * eps * abs(probe.point.value))
        )
        is_biased = is_real & (abs(probe.mismatch / (self.error * self.below) - 1) < 1 / 2)
        hidden = abs(probe.mismatch) * jnp.fmin(abs(probe.mismatch / probe.bend), 1) / 2
        # A first probe that barely changes the value has leapt no bump. A kink explains ½sᵀy.
        is_slight = abs(probe.mismatch) < tolerances.SLIGHT_CHANGE(eps) * abs(probe.point.value)
        margin = jnp.where((self.tries == 0) & is_slight, 0.5, 16).astype(taken.dtype)
        # Across a valley one probe may meet the same value by chance. It takes two to show noise.
        is_chance = probe.is_mirrored & (self.bend <= 2 * self.noise)
        seen = (self.is_quiet & ~is_chance) * probe.noise(taken, margin)
        found = jnp.maximum(seen, jnp.where(is_biased, hidden, 0))

        # Beyond `most_noise` the probe has leapt over something, unless nothing changed at all.
        is_frozen = (probe.rise == 0) & (probe.bend == 0)
        is_credible = probe.is_finite & ((found <= most_noise) | is_frozen)

        # Where values are noisy, a windfall must lie on the parabola of a shorter probe.
        is_clear = NOISE_MARGIN * abs(probe.mismatch) < abs(probe.rise)
        is_foreseen = is_clear & (abs(probe.bend / (self.bend * self.below**2) - 1) < 1 / 4)
        is_sudden = probe.is_suspect(self.noise, eps) & ~is_foreseen
        is_credible &= ~is_sudden | (probe.rise > -_VISIBLE * self.noise)

        # Far from x rounding grows too. A value that the slopes explain needs less margin.
        noise = jnp.maximum(self.noise, jnp.where(is_credible, found, 0))
        is_power = is_clear | ((probe.rise < 0) & (abs(probe.bend / probe.rise - 5) < 3.5))
        noise_there = noise * (1 + reach * jnp.where(is_power, 1, NOISE_MARGIN))
        return _Trust(is_credible, is_sudden, is_biased, noise, noise_there)

    def _onward(
        self, probe: Probe, trust: _Trust, is_long: jax.Array, below: jax.Array, above: jax.Array
    ) -> "LengthSearch":
        is_unseen = (abs(probe.rise) + abs(probe.bend) <= 2 * trust.noise) | (probe.rise == 0)
        is_unchanged = jnp.all(probe.y == 0) & (probe.rise == 0)
        error = probe.mismatch * (trust.is_biased | (abs(probe.mismatch) > abs(probe.bend)))
        return LengthSearch(
            tries=self.tries + 1,
            below=below,
            above=above,
            noise=trust.noise,
            is_quiet=self.is_quiet & is_unseen,
            is_level=self.is_level & ((self.tries > 1) | is_unchanged),
            bend=jnp.where(is_long, self.bend, probe.bend),
            error=jnp.where(is_long, self.error, error),
        )
