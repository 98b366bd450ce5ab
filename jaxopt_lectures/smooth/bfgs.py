"""The Broyden–Fletcher–Goldfarb–Shanno method."""

import jax
import jax.numpy as jnp

from jaxopt_lectures.linalg.products import dot, outer
from jaxopt_lectures.pytrees.records import spec
from jaxopt_lectures.smooth.geometry import Move
from jaxopt_lectures.smooth.quasi_newton import DenseQuasiNewton


@spec
class BFGS(DenseQuasiNewton):
    """d = −Hg, with H ← (I − ρsyᵀ) H (I − ρysᵀ) + ρssᵀ and ρ = 1 / sᵀy.

    Nocedal and Wright (2006), equation 6.17. H starts as (sᵀy / yᵀy)·I, and moves with
    sᵀy ≤ 0 are skipped. Memory and time per step grow as n².
    """

    def _correction(self, move: Move, hy: jax.Array) -> jax.Array:
        rho = jnp.where(move.usable, 1 / move.sy, 0)
        u = rho * ((1 + rho * dot(move.y, hy)) / 2 * move.s - hy)
        return outer(move.s, u) + outer(u, move.s)
