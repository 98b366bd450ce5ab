"""Diagonal scalings that give the rows and columns of a matrix like sizes (Ruiz, 2001)."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.linalg.products import max_norm, or_one
from jaxopt_lectures.linalg.sparse.matrix import Matrix, largest, rescaled

T = TypeVar("T")

_PASSES = 4  # Enough to bring sizes that differ by 1e16 within a factor of 10.


def ruiz(
    norms: Callable[[T, Any], T], units: T, passes: int = _PASSES, spread: float | None = None
) -> T:
    """Divide each of the `units` by the root of the norm of its row or column, again and again.

    `norms(units, passes_done)` measures these in the scaled matrix. Each pass halves the logarithm
    of every norm, and a unit whose norm is zero stays as it is. A pass that finds all within the
    factor `spread` of one is the last.
    """

    def improved(done: jax.Array, units: T) -> tuple[T, jax.Array]:
        sizes = jax.tree.map(lambda norm: jnp.where(norm > 0, norm, 1), norms(units, done))
        is_far = spread is None or functools.reduce(
            jnp.logical_or,
            [jnp.any((own > spread) | (spread * own < 1)) for own in jax.tree.leaves(sizes)],
        )
        return jax.tree.map(lambda u, own: u / jnp.sqrt(own), units, sizes), jnp.asarray(is_far)

    def step(done: jax.Array, carry: tuple[T, jax.Array]) -> tuple[T, jax.Array]:
        again = functools.partial(improved, done, carry[0])
        return again() if spread is None else lax.cond(carry[1], again, lambda: carry)

    return lax.fori_loop(0, passes, step, (units, jnp.array(True)))[0]


def equilibrate(matrix: Matrix) -> jax.Array:
    """Units u that give every non-zero row of uAu a largest entry near 1, for a symmetric A."""
    first = jnp.full(len(matrix), 1 / jnp.sqrt(or_one(max_norm(*jax.tree.leaves(matrix)))))
    return ruiz(lambda u, _: largest(rescaled(matrix, u, None), 0) * u, first)


def equilibrate_saddle(rows: jax.Array) -> jax.Array:
    """The same for [H Bᵀ; B 0], given its `rows` [H | Bᵀ]. The units of B's rows follow H's."""
    order = len(rows)
    H, columns = jnp.abs(rows[:, :order]), jnp.abs(rows[:, order:])

    def of_constraints(units: jax.Array) -> jax.Array:
        return 1 / or_one(jnp.max(columns * units[:, None], axis=0))

    def norms(units: jax.Array, _: Any) -> jax.Array:
        in_constraints = jnp.max(columns * of_constraints(units), axis=1)
        return jnp.maximum(jnp.max(H * units, axis=1), in_constraints) * units

    units = ruiz(norms, jnp.sqrt(1 / or_one(jnp.max(H, axis=0))))
    return jnp.concatenate([units, of_constraints(units)])
