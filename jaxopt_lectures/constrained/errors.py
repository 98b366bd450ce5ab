"""How far an SQP iterate is from the KKT conditions, whatever the units."""

import jax
import jax.numpy as jnp

from jaxopt_lectures.constrained.common import guarded, ratio
from jaxopt_lectures.constrained.model import Extent, Landscape, Sample
from jaxopt_lectures.linalg.products import generic_vector, matvec, max_norm, vecmat
from jaxopt_lectures.pytrees.records import record


@record
class Errors:
    """Each residual over what it would change by if x, and its other terms, did by their own size.

    Attributes:
        strict: The largest such ratio, for the own size of each variable.
        violation: That of the constraints, for ordinary sizes.
        stationarity: Likewise for the gradient, whose entries are taken together.
        lenient: The larger of these two, and of the complementarity.
    """

    strict: jax.Array
    violation: jax.Array
    stationarity: jax.Array
    lenient: jax.Array


def errors_at(
    land: Landscape,
    here: Sample,
    weight: jax.Array,
    multipliers: jax.Array,
    extent: Extent,
    bends: tuple[jax.Array, jax.Array],
) -> Errors:
    """`bends` is how much the gradient changes over each of `sizes_of`."""
    (own, sizes), rows = sizes_of(land, here, extent), jnp.abs(here.jacobian)
    slope = jnp.abs(land.free(here.x, here.slope(weight, multipliers)))
    pull = weight * jnp.abs(here.gradient)
    terms = pull + vecmat(jnp.abs(multipliers), rows)
    together = ratio(sizes * slope, sizes * terms + max_norm(sizes * (pull + bends[1])))
    stationarity = guarded(together, ratio(slope, terms + bends[1]), land.eps)

    def relative(amounts: jax.Array) -> jax.Array:
        second = ratio(amounts, extent.seen_c + matvec(rows, own))
        return guarded(ratio(amounts, matvec(rows, sizes)), second, land.eps)

    misses = land.constraints.misses(here.c, multipliers)
    return Errors(
        strict=jnp.maximum(ratio(slope, terms + bends[0]), ratio(misses, matvec(rows, own))),
        violation=relative(land.constraints.violations(here.c)),
        stationarity=stationarity,
        lenient=jnp.maximum(stationarity, relative(misses)),
    )


def sizes_of(land: Landscape, here: Sample, extent: Extent) -> tuple[jax.Array, jax.Array]:
    """Each variable's own size, which is no more than it has had; and its ordinary one."""
    ordinary = extent.sizes(land, here.x, high=1)
    return jnp.minimum(extent.seen, ordinary), ordinary


def probed_bend(
    land: Landscape, here: Sample, weight: jax.Array, multipliers: jax.Array, extent: Extent
) -> jax.Array:
    """The gradient's change over ordinary sizes, from a probe that goes uphill to cross no kink."""
    slope, length = here.slope(weight, multipliers), land.eps**0.5
    move = jnp.where(slope < 0, -length, length) * (1 + generic_vector(slope)) / 2
    change = (
        land.sample(here.x + move * sizes_of(land, here, extent)[1]).slope(weight, multipliers)
        - slope
    )
    return jnp.where(jnp.isfinite(change), jnp.abs(change) / length, 0)
