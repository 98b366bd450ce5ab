"""Tells a minimum from a saddle, or from the floor of a narrow valley, by Newton's step.

A small gradient cannot: beside a valley's steep sides, the slope along its floor is lost. So a
halted run measures the curvature along conjugate directions, and minimises its quadratic model
along each. The model's fall, ½gᵀH⁻¹g, depends neither on the origin nor on the units of x, nor on
a constant in the value. Boyd and Vandenberghe (2004), section 9.5.1.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.probe import probe_offset, uphill
from jaxopt_lectures.linalg.products import dot, max_norm
from jaxopt_lectures.pytrees.records import record
from jaxopt_lectures.smooth.geometry import Iterate, Precision
from jaxopt_lectures.smooth.termination.conjugate_directions import (
    ConjugateAxes,
    ConjugateGradients,
    Measurement,
    Probe,
)
from jaxopt_lectures.smooth.termination.monitor import ProgressMonitor

_MARGIN = 8  # A fall of so many times the rounding of x is still rounding.
_LONG_RUN, _INTERVAL = 1024, 128  # Iterations; the second is a power of two.


def is_negligible(fall: jax.Array, rounding: jax.Array, value: jax.Array, eps: float) -> jax.Array:
    """Whether a step with this `fall` is not worth taking. `rounding` is Σ Hᵢᵢ(εxᵢ)²."""
    return fall <= _MARGIN * rounding + tolerances.NEGLIGIBLE_FALL(eps) * jnp.abs(value)


@record
class NewtonCheck:
    """The check at one halt, and what the earlier ones found.

    Attributes:
        rounding: What the probes have shown of Σ Hᵢᵢ(εxᵢ)², the effect of rounding x.
        value_noise: By how much their values have differed from what their slopes imply.
        is_stationary: What the probe before this check concluded.
        least_fall: The least that an earlier check promised.
        has_met_saddle: Whether the last check ended at one.
    """

    directions: ConjugateAxes | ConjugateGradients
    rounding: jax.Array
    value_noise: jax.Array
    is_under_way: jax.Array
    is_stationary: jax.Array
    least_fall: jax.Array
    has_met_saddle: jax.Array

    @classmethod
    def blank(cls, x: jax.Array, most_axes: int) -> "NewtonCheck":
        """With more than `most_axes` variables, a probe for each would cost too much."""
        zero, no = jnp.zeros((), x.dtype), jnp.array(False)
        kind = ConjugateAxes if x.size <= most_axes else ConjugateGradients
        return cls(
            directions=kind.begin(jnp.zeros_like(x))[0],
            rounding=zero,
            value_noise=zero + jnp.inf,
            is_under_way=no,
            is_stationary=no,
            least_fall=zero + jnp.inf,
            has_met_saddle=no,
        )

    @property
    def is_complete(self) -> bool:
        """Whether its directions span the whole space."""
        return isinstance(self.directions, ConjugateAxes)

    @property
    def fall(self) -> jax.Array:
        """What Newton's step promises."""
        return self.directions.model.fall

    def is_due(self, num_iterations: jax.Array) -> jax.Array:
        """Whether a run should have one although it has not halted. In unequal units a gradient
        method creeps, and may never get that far."""
        is_long = num_iterations >= _LONG_RUN
        return is_long & (num_iterations & (_INTERVAL - 1) == 0) & self.is_complete

    def begun(
        self,
        here: Iterate,
        probed: Iterate,
        typical_size: jax.Array,
        is_stationary: jax.Array,
        eps: float,
    ) -> tuple["NewtonCheck", jax.Array]:
        """A new check after the uphill probe to `probed`, and its own first probe."""
        if self.is_complete:
            # Far from the origin, a part √ε of x could reach beyond all that is quadratic.
            first = tolerances.NEAREST_PROBE(eps) * jnp.abs(here.x)
            first += tolerances.FINITE_DIFFERENCE(eps) * typical_size
        else:
            first = probe_offset(uphill(here.gradient), jnp.abs(here.x) + typical_size, eps)
        directions, probe = self.directions.begin(first)
        return replace(
            self,
            directions=directions,
            rounding=_rounding_shown(here, probed, eps),
            value_noise=jnp.zeros_like(self.value_noise),
            is_under_way=jnp.array(True),
            is_stationary=is_stationary,
        ), probe

    def after(
        self, here: Iterate, probed: Iterate, scale: jax.Array, eps: float, num_steps: jax.Array
    ) -> tuple["NewtonCheck", Measurement]:
        """After the probe to `probed`."""
        s, y, g = probed.x - here.x, probed.gradient - here.gradient, here.gradient
        is_finite = probed.is_finite
        s, y = jnp.where(is_finite, s, 0), jnp.where(is_finite, y, 0)
        least = 4 * self.rounding + 16 * eps * dot(jnp.abs(s), jnp.abs(g))
        value = here.value.astype(least.dtype)
        least += tolerances.NEGLIGIBLE_FALL(eps) * jnp.abs(value)
        probe = Probe(s=s, y=y, gradient=g, scale=scale, least_curvature=least, value=value)
        directions, found = self.directions.after(probe, eps, num_steps)
        # A lengthened probe may show the curvature of another place.
        is_near = max_norm(s / scale) <= 2 * tolerances.FINITE_DIFFERENCE(eps)
        rounding = jnp.maximum(self.rounding, is_near * _rounding_shown(here, probed, eps))
        # A probe that climbs far above the value has rounding of its own, which does not count.
        rise = (probed.value - here.value).astype(s.dtype)
        mismatch = jnp.abs(rise - dot(s, g + y / 2)) - _MARGIN**2 * eps * jnp.abs(rise)
        value_noise = jnp.fmax(self.value_noise, (is_near & is_finite) * mismatch)
        return replace(
            self, directions=directions, rounding=rounding, value_noise=value_noise
        ), found

    def noise(self, value: jax.Array, eps: float) -> jax.Array:
        """That of a `value` of this size."""
        return self.value_noise + self.rounding + eps * jnp.abs(value)

    def is_real(self, value: jax.Array, eps: float) -> jax.Array:
        """Whether a `value` of this size could show the model's fall."""
        margin = jnp.where(self.directions.has_lost_conjugacy, _MARGIN, _MARGIN**2)
        return self.fall > margin * self.noise(value, eps)

    def verdict(
        self, here: Iterate, monitor: ProgressMonitor, precision: Precision
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Newton's step; whether to take it; and whether a run that does not has converged."""
        model, eps = self.directions.model, precision.eps
        noise, is_real = self.noise(here.value, eps), self.is_real(here.value, eps)
        gain = (monitor.last_halt.value - here.value).astype(model.fall.dtype)
        is_second, has_shrunk = self.least_fall < jnp.inf, model.fall < self.least_fall / 2

        # If the last step gained more than it promised, and as much is left, then the probes took
        # rounding for curvature. Extrapolate.
        was_short = is_second & ~has_shrunk & (gain > jnp.maximum(1.5 * self.least_fall, 2 * noise))
        stretch = jnp.where(was_short, jnp.clip(4 * gain / model.fall, 1, 1 / eps), 1)

        # A step that was tried before, and led nowhere, was rounding; unless the value can show it.
        is_new = (
            monitor.has_fallen(here, precision) | has_shrunk | was_short | (is_real & (gain > 0))
        )
        is_zero = is_second & monitor.is_at_zero(here, model.step, precision)
        is_worthwhile = (
            is_new & ~is_zero & ~is_negligible(model.fall, self.rounding, here.value, eps)
        )
        return stretch * model.step, is_worthwhile, self.is_stationary & (is_zero | ~is_real)

    def ended(
        self, at_saddle: jax.Array, has_fallen: jax.Array, is_interim: jax.Array
    ) -> "NewtonCheck":
        least_fall = jnp.fmin(self.least_fall, self.fall)
        return replace(
            self,
            least_fall=jnp.where(at_saddle | is_interim, self.least_fall, least_fall),
            has_met_saddle=at_saddle | (self.has_met_saddle & ~has_fallen),
        )


def _rounding_shown(here: Iterate, probed: Iterate, eps: float) -> jax.Array:
    """A lower bound on Σ Hᵢᵢ(εxᵢ)², since H ⪰ yyᵀ / sᵀy."""
    s, y = probed.x - here.x, probed.gradient - here.gradient
    roots = eps * here.x * y / jnp.sqrt(dot(s, y))
    return jnp.where(jnp.isfinite(dot(roots, roots)), dot(roots, roots), 0)
