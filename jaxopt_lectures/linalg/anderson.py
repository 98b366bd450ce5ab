"""Anderson's (1965) extrapolation of the sweep M, within a trust region.

With r = M(x) − x, and the last few changes ΔX of x and ΔR of r, it goes to
M(x) − (ΔX + ΔR)γ, where γ minimises ‖r − ΔRγ‖. That aims at the nearest fixed point, whether
it attracts the sweeps or repels them.
"""

import jax
import jax.numpy as jnp

from jaxopt_lectures.linalg.cholesky import divide
from jaxopt_lectures.linalg.products import dot, gram, matvec, norm, vecmat
from jaxopt_lectures.pytrees.records import record
from jaxopt_lectures.pytrees.trees import select

_MEMORY = 5  # From 3 to 10 did equally well on mixtures, chains and spectra.
_RIDGE = 1e-6
_FIRST_RADIUS, _LARGEST_RADIUS = 4.0, 1e6
_GROW, _SHRINK = 2, 4


@record
class Extrapolation:
    """A proposal, `length` plain steps beyond the plain step."""

    target: jax.Array
    length: jax.Array


@record
class AndersonHistory:
    """What the last few steps showed.

    Attributes:
        moves, changes: ΔX and ΔR, a row each.
        radius: The longest extrapolation allowed, in plain steps.
        extrapolates: Whether the next step is one.
    """

    moves: jax.Array
    changes: jax.Array
    radius: jax.Array
    extrapolates: jax.Array

    @classmethod
    def blank(cls, x: jax.Array, memory: int = _MEMORY) -> "AndersonHistory":
        rows = jnp.zeros((memory, x.size), x.dtype)
        radius = jnp.asarray(_FIRST_RADIUS, x.dtype)
        return cls(moves=rows, changes=rows, radius=radius, extrapolates=jnp.array(False))

    def extrapolate(
        self, x: jax.Array, successor: jax.Array, units: jax.Array, only_forward: jax.Array | bool
    ) -> Extrapolation:
        """If it may go `only_forward`, a step against the sweep's direction is turned round."""
        residual, changes = (successor - x) / units, self.changes / units
        shrink, size = 1 / _size(changes), _size(residual)
        rows, ahead = changes * shrink[:, None], residual * (1 / size)
        normal = gram(rows) + _RIDGE * jnp.eye(len(rows), dtype=x.dtype)
        gamma = divide(matvec(rows, ahead)[None], normal)[0]
        extrapolation = -vecmat(gamma, self.moves / units * shrink[:, None] + rows)
        extrapolation *= jnp.where(only_forward & (dot(extrapolation + ahead, ahead) < 0), -1, 1)
        length = jnp.fmin(_size(extrapolation), self.radius)
        step = extrapolation * (length / _size(extrapolation) * size)
        return Extrapolation(target=successor + units * step, length=length)

    def after(
        self,
        extrapolation: Extrapolation,
        move: jax.Array,
        change: jax.Array,
        accepted: jax.Array,
        pause: jax.Array,
    ) -> "AndersonHistory":
        """A plain step follows a failure, and a `pause` to test for convergence."""
        old = (self.moves, self.changes)
        new = tuple(map(_push, old, (move, change)))
        moves, changes = select(accepted, new, old)
        grown = jnp.clip(_GROW * extrapolation.length, self.radius, _LARGEST_RADIUS)
        radius = jnp.where(accepted, grown, jnp.maximum(extrapolation.length / _SHRINK, 1))
        return AndersonHistory(
            moves=moves,
            changes=changes,
            radius=jnp.where(self.extrapolates, radius, self.radius),
            extrapolates=accepted & ~pause,
        )


def _size(vectors: jax.Array) -> jax.Array:
    """Their lengths, as divisors."""
    return jnp.maximum(norm(vectors), float(jnp.finfo(vectors.dtype).tiny) ** 0.5)


def _push(rows: jax.Array, row: jax.Array) -> jax.Array:
    return jnp.concatenate([row[None], rows[:-1]])
