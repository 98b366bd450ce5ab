"""Limited-memory BFGS."""

from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.derivatives import Surface
from jaxopt_lectures.core.options import store_count
from jaxopt_lectures.core.records import record, spec
from jaxopt_lectures.core.trees import select, set_row
from jaxopt_lectures.linalg.products import matvec, vecmat
from jaxopt_lectures.smooth.descent import LineSearchSolver
from jaxopt_lectures.smooth.geometry import Heading, Move, Point, Precision


@record
class Pairs:
    """The last moves, in a ring. Its next slot, `oldest`, is always out of use.

    Attributes:
        s: The changes in x, a row each.
        y: The changes in gradient.
        sy: sᵢᵀyᵢ.
        inverse: R⁻¹, where Rᵢⱼ = sᵢᵀyⱼ if move i came no later than move j, and otherwise 0.
            A slot is out of use when its row and column are zero.
        gamma: The newest sᵀy / yᵀy.
    """

    s: jax.Array
    y: jax.Array
    sy: jax.Array
    inverse: jax.Array
    gamma: jax.Array
    oldest: jax.Array


@spec
class LBFGS(LineSearchSolver):
    """d = −Hg, with H the BFGS update of (sᵀy / yᵀy)·I by the last `memory` moves.

    The two-loop recursion is written as matrix–vector products (Byrd, Nocedal and Schnabel,
    1994, theorem 2.2), with the triangular factor's inverse kept up to date, so a step holds no
    loop. Memory and time per step grow as `memory`·n.
    """

    _: KW_ONLY
    memory: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        store_count(self, "memory", 1)

    def _empty_memory(self, x: jax.Array) -> Pairs:
        slots = self.memory + 1
        return Pairs(
            s=jnp.zeros((slots, x.size), x.dtype),
            y=jnp.zeros((slots, x.size), x.dtype),
            sy=jnp.zeros(slots, x.dtype),
            inverse=jnp.zeros((slots, slots), x.dtype),
            gamma=jnp.ones((), x.dtype),
            oldest=jnp.int32(0),
        )

    def _steer(
        self, surface: Surface, here: Point, precision: Precision, memory: Pairs, move: Move
    ) -> Heading:
        pairs = _remember(memory, move)
        alpha = matvec(pairs.inverse, matvec(pairs.s, here.gradient))
        r = pairs.gamma * (here.gradient - vecmat(alpha, pairs.y))
        beta = vecmat(pairs.sy * alpha - matvec(pairs.y, r), pairs.inverse)
        return Heading(direction=-(r + vecmat(beta, pairs.s)), memory=pairs)


def _remember(pairs: Pairs, move: Move) -> Pairs:
    """Put a usable move in the free slot, and free the next."""
    # The rows are written even if the move is unusable, which lets XLA update them in place.
    s, y = set_row((pairs.s, pairs.y), pairs.oldest, (move.s, move.y))
    slots = jnp.arange(len(pairs.sy))
    oldest = jnp.where(pairs.oldest == len(slots) - 1, 0, pairs.oldest + 1)
    new, kept = slots == pairs.oldest, (slots != oldest) & ~move.fresh

    # [[R, c], [0, ρ]]⁻¹ = [[R⁻¹, −R⁻¹c/ρ], [0, 1/ρ]]; dropping the first move drops its row.
    inverse = jnp.where(kept[:, None] & kept[None, :], pairs.inverse, 0)
    column = jnp.where(new, 1, -matvec(inverse, matvec(s, move.y))) / move.sy
    inverse = jnp.where(new[None, :], column[:, None], inverse)

    sy, inverse, gamma, oldest = select(
        move.usable,
        (jnp.where(new, move.sy, pairs.sy), inverse, move.inverse_curvature(), oldest),
        (pairs.sy, pairs.inverse, pairs.gamma, pairs.oldest),
    )
    return Pairs(s=s, y=y, sy=sy, inverse=inverse, gamma=gamma, oldest=oldest)
