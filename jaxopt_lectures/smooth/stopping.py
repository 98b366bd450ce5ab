"""When a smooth solver stops, and whether it has then reached a minimiser.

With ε the dtype's epsilon and s = |x| + 1:

1. The run *halts* when its moves are lost in the rounding of x, or iterations stop lowering
   both the value and the gradient.
2. It then *probes*: one evaluation, √ε·s uphill in every coordinate. (A probe downhill would
   cross a kink and take it for a minimum.)
3. At the first halt, or if it got anywhere since the last, it restarts along the direction that
   the probe suggests, which frees variables whose scale the method had misjudged.
4. Otherwise it ends. It has converged if the probe changed the gradient by far more than the
   gradient's own size: then a zero of the gradient lies well within the probe's length.

No test involves the objective's units.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.records import record
from jaxopt_lectures.linalg.products import dot, generic_vector, max_norm
from jaxopt_lectures.smooth.geometry import Point

_PATIENCE = 10  # Iterations with no lower value or gradient before a halt.
_MARGIN = 10  # By how much the probe's change of gradient must exceed the gradient.


@dataclasses.dataclass(frozen=True)
class Precision:
    """The limits that follow from the machine epsilon `eps`."""

    eps: float

    @property
    def least_move(self) -> float:
        """A relative change of x below this is rounding."""
        return 2 * self.eps

    @property
    def probe(self) -> float:
        return self.eps**0.5

    def noise(self, value: jax.Array) -> jax.Array:
        """The rounding error of a value summed from terms of one sign."""
        return min(32 * self.eps, 2**-6) * jnp.abs(value)


@record
class Watch:
    """What the stopping rule remembers.

    Attributes:
        floor: The size that an entry of x counts as having when it is near zero: 1, or less
            if the whole start was smaller.
        horizon: An x beyond this has run off to infinity.
        idle: Iterations since the value or the gradient was last at its lowest.
        probing: Whether the next trial is a probe.
        blocked: Whether a trial since the last real move was not finite.
        last_halt: Where the run last halted.
    """

    floor: jax.Array
    horizon: jax.Array
    lowest_value: jax.Array
    lowest_optimality: jax.Array
    idle: jax.Array
    probing: jax.Array
    blocked: jax.Array
    last_halt: Point

    @classmethod
    def start(cls, here: Point, precision: Precision) -> "Watch":
        size = max_norm(here.x)
        return cls(
            floor=jnp.where(size > 0, jnp.clip(size, precision.eps, 1), 1),
            horizon=(size + 1) * max(precision.eps**-2, 1e12),
            lowest_value=here.value,
            lowest_optimality=here.optimality,
            idle=jnp.int32(0),
            probing=jnp.array(False),
            blocked=jnp.array(False),
            last_halt=dataclasses.replace(here, x=here.x + jnp.inf, value=here.value + jnp.inf),
        )

    def reach(self, x: jax.Array, displacement: jax.Array) -> jax.Array:
        """The largest entry of `displacement`, relative to the size of that entry of `x`."""
        return max_norm(displacement / (jnp.abs(x) + self.floor))

    @property
    def out_of_patience(self) -> jax.Array:
        return self.idle >= _PATIENCE

    def after_trial(
        self, here: Point, accepted: jax.Array, climbed: jax.Array, blocked: jax.Array
    ) -> "Watch":
        """Take note of a trial that left the solver at `here`."""
        lowest = (here.value < self.lowest_value) | (here.optimality < self.lowest_optimality)
        return dataclasses.replace(
            self,
            lowest_value=jnp.minimum(self.lowest_value, here.value),
            lowest_optimality=jnp.minimum(self.lowest_optimality, here.optimality),
            idle=jnp.where(lowest | (accepted & climbed), 0, self.idle + accepted),
            blocked=blocked,
        )

    def got_anywhere(self, here: Point, precision: Precision) -> jax.Array:
        """Whether the run has made real progress since it last halted."""
        before = self.last_halt
        moved = self.reach(here.x, here.x - before.x) > precision.probe
        changed = jnp.abs(here.value - before.value) > precision.noise(here.value)
        return moved & (changed | (here.optimality < before.optimality / 2))


def probe_direction(here: Point, precision: Precision) -> jax.Array:
    """Uphill in every coordinate, by uneven amounts so that their effects do not cancel."""
    length = precision.probe * (jnp.abs(here.x) + 1) * (1 + generic_vector(here.x)) / 2
    return jnp.where(here.gradient < 0, -length, length)


def is_stationary(here: Point, probed: Point, precision: Precision) -> jax.Array:
    """Whether the gradient is small beside its change over the probe."""
    scale = jnp.abs(here.x) + 1
    d, y, g = probed.x - here.x, probed.gradient - here.gradient, here.gradient
    near_zero = max_norm(scale * y) >= _MARGIN * max_norm(scale * g)
    # A parabola along the probe falls by (gᵀd)² / 2dᵀy. It may be too little to change the value.
    fall = dot(g, d) / (2 * dot(d, y)) * dot(g, d)
    return near_zero | ((fall >= 0) & (fall <= precision.eps * jnp.abs(here.value)))


def restart_direction(here: Point, probed: Point) -> jax.Array:
    """Newton's step for each coordinate alone, by the probe's curvatures, at most |x| + 1 long."""
    scale = jnp.abs(here.x) + 1
    step = -here.gradient / jnp.abs(probed.gradient - here.gradient) * jnp.abs(probed.x - here.x)
    return jnp.where(jnp.isnan(step), 0, jnp.clip(step, -scale, scale))
