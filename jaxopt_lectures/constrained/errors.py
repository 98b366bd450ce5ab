"""How far an SQP iterate is from the KKT conditions, whatever the units."""

import jax
import jax.numpy as jnp

from jaxopt_lectures.constrained.common import ratio
from jaxopt_lectures.constrained.model import Landscape, Sample
from jaxopt_lectures.core.records import record
from jaxopt_lectures.linalg.products import generic_vector, matvec, max_norm, vecmat


@record
class Errors:
    """Each residual over what it would change by if x, and its other terms, did by their own size.

    Attributes:
        strict: The largest such ratio, for the `own` size of each variable.
        violation: That of the constraints, where a variable's size is |x| + 1.
        stationarity: Likewise for the gradient, whose entries are taken together.
        lenient: The larger of these two, and of the complementarity.
    """

    strict: jax.Array
    violation: jax.Array
    stationarity: jax.Array
    lenient: jax.Array


def ordinary_sizes(land: Landscape, x: jax.Array) -> jax.Array:
    return jnp.abs(x) + jnp.minimum(land.box.upper - land.box.lower, 1)


def errors_at(
    land: Landscape,
    here: Sample,
    weight: jax.Array,
    multipliers: jax.Array,
    own: jax.Array,
    bends: tuple[jax.Array, jax.Array],
) -> Errors:
    """`bends` is how much the gradient changes over the `own` sizes, and over ordinary ones."""
    sizes, rows = ordinary_sizes(land, here.x), jnp.abs(here.jacobian)
    slope = jnp.abs(land.free(here.x, here.slope(weight, multipliers)))
    pull = weight * jnp.abs(here.gradient)
    terms = pull + vecmat(jnp.abs(multipliers), rows)
    misses, lengths = land.constraints.misses(here.c, multipliers), matvec(rows, sizes)
    stationarity = ratio(sizes * slope, sizes * terms + max_norm(sizes * (pull + bends[1])))
    return Errors(
        strict=jnp.maximum(ratio(slope, terms + bends[0]), ratio(misses, matvec(rows, own))),
        violation=ratio(land.constraints.violations(here.c), lengths),
        stationarity=stationarity,
        lenient=jnp.maximum(stationarity, ratio(misses, lengths)),
    )


def probed_bend(
    land: Landscape, here: Sample, weight: jax.Array, multipliers: jax.Array
) -> jax.Array:
    """The gradient's change over ordinary sizes, from a probe that goes uphill to cross no kink."""
    slope, length = here.slope(weight, multipliers), land.eps**0.5
    move = jnp.where(slope < 0, -length, length) * (1 + generic_vector(slope)) / 2
    change = (
        land.sample(here.x + move * ordinary_sizes(land, here.x)).slope(weight, multipliers) - slope
    )
    return jnp.where(jnp.isfinite(change), jnp.abs(change) / length, 0)
