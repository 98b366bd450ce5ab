"""A probe is one evaluation near the point being judged. It shows slope, curvature and noise."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxopt_lectures.linalg.products import dot, max_norm, or_one
from jaxopt_lectures.problems.feasible_set import FeasibleSet, Iterate

NOISE_MARGIN = 8  # A change of the value is real if it is so many times the noise.
_NEARBY = 0.05  # Of the size of x.
ROUGH = 1 / 32  # Of sᵀy: what a parabola may leave unexplained.


def is_windfall(rise: jax.Array, promised: jax.Array, noise: jax.Array) -> jax.Array:
    """Whether the value fell far more than the slope had `promised`. The way down may have grown
    steeper; or it has led to where rounding swamps the function, and any value can come up."""
    return rise < 4 * jnp.minimum(promised, 0) - noise


@dataclasses.dataclass(frozen=True)
class Probe:
    """It moved x by `s` to `point`, the gradient by `y`, and the value by `rise`.

    Attributes:
        is_blocked: Whether the function itself is not finite there.
        is_nearby: Farther off, a change of the value is never taken for noise.
        slope: gᵀs.
        rounding: How far rounding x could change the slope along s.
    """

    point: Iterate
    is_finite: jax.Array
    is_blocked: jax.Array
    is_nearby: jax.Array
    s: jax.Array
    y: jax.Array
    rise: jax.Array
    slope: jax.Array
    rounding: jax.Array

    @property
    def bend(self) -> jax.Array:
        """sᵀy, which is about sᵀHs."""
        return dot(self.s, self.y)

    @property
    def mismatch(self) -> jax.Array:
        """The rise, less that of the parabola with the slopes at both ends."""
        return self.rise - self.slope - self.bend / 2

    @property
    def gap(self) -> jax.Array:
        """How far the tangent at its end passes from the value at its start."""
        return abs(self.mismatch - self.bend / 2)

    @property
    def is_mirrored(self) -> jax.Array:
        """Whether it set out downhill, and ended uphill at the very same value."""
        return (self.rise == 0) & (self.slope < 0) & (self.slope + self.bend > 0)

    def noise(self, taken: jax.Array | float = 0, margin: jax.Array | float = 16) -> jax.Array:
        """The mismatch, beyond `margin` times the change of slope; or all of it, if the value has
        been rounded so as to stay put. Other directions may have `taken` a part of sᵀy."""
        explained = margin * (abs(self.bend - taken) + taken) * (self.rise != 0)
        return jnp.maximum(abs(self.mismatch) - explained, 0) * (self.is_nearby | (self.rise == 0))

    def crosses_kink(self, noise: jax.Array) -> jax.Array:
        """Whether the slope jumped in its first quarter, and then changed no more."""
        return (self.bend > 0) & (
            self.mismatch > self.bend / 4 + NOISE_MARGIN * noise + self.rounding
        )

    def is_suspect(self, noise: jax.Array, eps: float) -> jax.Array:
        """Whether it is a windfall, in a function whose values are noisy."""
        is_noisy = noise > NOISE_MARGIN * eps * abs(self.point.value - self.rise)
        return is_noisy & is_windfall(self.rise, self.slope, noise)

    def is_rough(self, noise: jax.Array) -> jax.Array:
        """Whether the function is visibly no parabola along it."""
        return jnp.abs(self.mismatch) > ROUGH * jnp.abs(self.bend) + NOISE_MARGIN * noise


class Surface:
    """The function that is probed, within its `feasible_set`.

    Attributes:
        resolution: The relative change of x that counts as rounding.
        follows_newton: Whether the method that has halted there took Newton's steps in full.
    """

    follows: jax.Array | bool = False  # The variables that move only along with the others.

    def __init__(
        self,
        feasible_set: FeasibleSet,
        resolution: float | None = None,
        follows_newton: jax.Array | bool = False,
    ) -> None:
        self.feasible_set, self.eps = feasible_set, feasible_set.flat.view.eps
        self.resolution, self.follows_newton = resolution or self.eps, follows_newton

    def at(self, x: jax.Array) -> Iterate:
        return self.feasible_set.evaluate(x)

    def is_blocked(self, point: Iterate) -> jax.Array:
        return ~point.is_finite

    def probe(self, origin: Iterate, offset: jax.Array, may_turn: jax.Array) -> Probe:
        """One at `offset`; or on the other side, if it `may_turn` and bounds leave little room."""
        is_held = False if origin.binding is None else origin.binding
        stays = is_held & jnp.logical_not(self.follows)
        if origin.binding is not None:  # The offset may have been planned where others were held.
            offset = jnp.where(stays, 0, offset)
        x = self.feasible_set.moved(origin, offset)
        if self.feasible_set.box is not None:
            behind = self.feasible_set.moved(origin, -offset)
            lost = [
                max_norm((y - origin.x) / or_one(abs(offset)) - sign * jnp.sign(offset))
                for y, sign in ((x, 1), (behind, -1))
            ]
            x = jnp.where(may_turn & (lost[0] > 2 * lost[1]), behind, x)
        point = self.at(x)
        y = self.feasible_set.arriving(origin, point, point.unprojected) - origin.unprojected
        if origin.binding is not None:  # An infinite slope on a bound shows no curvature.
            y = jnp.where(stays | (point.binding & ~jnp.isfinite(y)), 0, y)
        s, y = (jnp.where(point.is_finite, v, 0) for v in (point.x - origin.x, y))
        s, rise = jnp.where(is_held, 0, s), (point.value - origin.value).astype(s.dtype)
        # A variable far smaller than the others may have a wall within what seems a short move.
        is_leap = jnp.any(2 * abs(s) > abs(origin.x)) & (rise > abs(origin.value))
        return Probe(
            point=point,
            is_finite=point.is_finite,
            is_blocked=self.is_blocked(point),
            is_nearby=(max_norm(s) < _NEARBY * (max_norm(origin.x) + 1)) & ~is_leap,
            s=s,
            y=y,
            rise=jnp.where(point.is_finite, rise, 0),
            slope=dot(origin.gradient, s),
            rounding=self.resolution * dot(abs(y), abs(origin.x)),
        )
