"""A way out of a minimum of ‖f‖ that is no root.

Newton's method has no such traps. So a run whose norm all but stops falling takes full Newton steps
for a while, whatever they do to it, as in the watchdog technique of Chamberlain et al. (1982). If
several such excursions find nothing better, it goes back to its best point and ends there.
"""

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.box import Box
from jaxopt_lectures.linalg.products import max_norm, uneven_signs
from jaxopt_lectures.pytrees.records import record
from jaxopt_lectures.pytrees.trees import select

_EXCURSIONS, _EXCURSION_STEPS = 12, 16
# Progress is slow if so many steps leave this part of the norm: before an excursion, and after all.
_WINDOW, _SLOW = 10, 0.9
_LAST_WINDOW, _LAST_SLOW = 100, 0.999


@record
class Watchdog:
    """What it remembers.

    Attributes:
        least_norm: The least ‖f‖ so far, and `record_norm` what it was when it last halved.
        reference, slow_steps: ‖f‖ after the last real progress, and the steps since.
        excursions: Those begun since `record_norm` was set.
        forced_steps: How many the present one has left.
        reach: The longest forced step, relative to the size of x.
    """

    least_norm: jax.Array
    record_norm: jax.Array
    reference: jax.Array
    slow_steps: jax.Array
    excursions: jax.Array
    forced_steps: jax.Array
    reach: jax.Array

    @classmethod
    def at_start(cls, norm: jax.Array) -> "Watchdog":
        zero = jnp.int32(0)
        return cls(
            least_norm=norm,
            record_norm=norm,
            reference=norm,
            slow_steps=zero,
            excursions=zero,
            forced_steps=zero,
            reach=jnp.ones_like(norm),
        )

    @property
    def is_active(self) -> jax.Array:
        return self.forced_steps > 0

    @property
    def _is_spent(self) -> jax.Array:
        return self.excursions > _EXCURSIONS

    def target(
        self, box: Box, x: jax.Array, newton: jax.Array, sizes: jax.Array, best: jax.Array
    ) -> jax.Array:
        """The next point while it `is_active`."""
        longest = jnp.minimum(self.reach * sizes, box.upper - box.lower)
        excess = max_norm(jnp.where(longest > 0, newton / longest, 0))
        onward = box.clip(x + newton / jnp.maximum(excess, 1))
        # Newton's step may not exist, or lead only outside; or it may lead to the same trap again.
        is_retry = (self.forced_steps == _EXCURSION_STEPS) & (self.excursions % 2 == 0)
        is_usable = jnp.all(jnp.isfinite(onward)) & jnp.any(onward != x) & ~is_retry
        jump = longest * uneven_signs(x, self.excursions * _EXCURSION_STEPS + self.forced_steps) / 2
        jump = jnp.where(
            box.room(x, jump) < jnp.minimum(abs(jump), box.room(x, -jump)), -jump, jump
        )
        return jnp.where(self._is_spent, best, jnp.where(is_usable, onward, box.clip(x + jump)))

    def after(
        self, norm: jax.Array, is_lost: jax.Array, is_finite: jax.Array
    ) -> tuple["Watchdog", jax.Array]:
        """After a step that left this `norm`, and that may have been lost in rounding or have met
        what is not finite. Also whether to give up."""
        window, slow = select(self._is_spent, (_LAST_WINDOW, _LAST_SLOW), (_WINDOW, _SLOW))
        is_fresh = self.is_active | (norm < slow * self.reference)
        slow_steps = jnp.where(is_fresh, 0, self.slow_steps + 1)
        is_trapped = ~self.is_active & (is_lost | (slow_steps >= window))
        has_halved = norm < self.record_norm / 2
        begins = is_trapped & ~self._is_spent
        excursions = jnp.where(has_halved, 0, self.excursions) + begins
        steps_left = jnp.where(has_halved, 0, jnp.maximum(self.forced_steps - 1, 0))
        reach = jnp.where(is_finite, self.reach, self.reach / 4)
        new = Watchdog(
            least_norm=jnp.minimum(self.least_norm, norm),
            record_norm=jnp.where(has_halved, norm, self.record_norm),
            reference=jnp.where(is_fresh, norm, self.reference),
            slow_steps=slow_steps,
            excursions=excursions,
            forced_steps=jnp.where(
                begins, jnp.where(excursions > _EXCURSIONS, 1, _EXCURSION_STEPS), steps_left
            ),
            reach=jnp.where(begins, excursions.astype(norm.dtype), reach),
        )
        return new, is_trapped & self._is_spent
