"""Units for an objective and its constraints, from a few evaluations and no Jacobian."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.constrained.common import box_of, nudged, or_one, row_units
from jaxopt_lectures.core.constraints import Constraints
from jaxopt_lectures.core.derivatives import Surface
from jaxopt_lectures.core.records import record
from jaxopt_lectures.linalg.products import max_norm

EVALUATIONS = 4


@record
class Gauge:
    """How much the objective `f` and each constraint change when x does by its `sizes`.

    `lengths` is the constraints' true change, and `c` a unit for them that is never zero.
    """

    sizes: jax.Array
    f: jax.Array
    c: jax.Array
    lengths: jax.Array


def gauge_at(surface: Surface, constraints: Constraints, x: jax.Array, floor: jax.Array) -> Gauge:
    box, length = box_of(surface), surface.view.eps**0.25
    sizes = jnp.abs(x) + jnp.minimum(box.upper - box.lower, floor)

    def probe(which: jax.Array) -> tuple[jax.Array, jax.Array]:
        point = nudged(box, x, jnp.where(which == 0, 0, length * sizes), which)
        return sizes * surface.gradient(point), constraints(surface.parameters(point))

    def change(rows: jax.Array) -> jax.Array:
        differences = jnp.abs(rows[1:] - rows[0]) / length
        return jnp.max(jnp.where(jnp.isfinite(differences), differences, 0), axis=0)

    slopes, c = lax.map(probe, jnp.arange(EVALUATIONS))
    f = jnp.maximum(max_norm(jnp.where(box.fixed, 0, slopes[0])), max_norm(change(slopes)))
    units = row_units(change(c), constraints.violations(c[0]))
    return Gauge(sizes=sizes, f=or_one(f), c=units, lengths=change(c))
