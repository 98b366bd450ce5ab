"""Saddle-point systems that may be singular, by the null-space method."""

import jax
import jax.numpy as jnp

from jaxopt_lectures.linalg.products import matmul, matvec, max_norm, norm, vecmat
from jaxopt_lectures.linalg.qr import triangularise
from jaxopt_lectures.linalg.svd import orthogonalise
from jaxopt_lectures.linalg.symmetric import pseudo_inverse


def balance_saddle(rows: jax.Array) -> jax.Array:
    """Units for the unknowns of `solve_saddle` that give each row a largest entry near 1."""
    order = len(rows)

    def inverse(sizes: jax.Array) -> jax.Array:
        return 1 / jnp.where(sizes > 0, sizes, 1)

    H, columns = jnp.abs(rows[:, :order]), jnp.abs(rows[:, order:])
    units = jnp.sqrt(inverse(jnp.max(H, axis=0)))
    for _ in range(4):
        prices = inverse(jnp.max(columns * units[:, None], axis=0))
        largest = jnp.maximum(jnp.max(H * units, axis=1), jnp.max(columns * prices, axis=1))
        units *= jnp.sqrt(inverse(largest * units))
    return jnp.concatenate([units, inverse(jnp.max(columns * units[:, None], axis=0))])


def solve_saddle(rows: jax.Array, rhs: jax.Array, firm: jax.Array) -> jax.Array:
    """A solution of Hu + Bᵀw = a and Bu = c, for `rows` = [H | Bᵀ] and `rhs` = (a, c).

    H may be indefinite. Dependent rows of B share their part of w, and u has no part along a
    direction that neither H nor B determines. B may have far more rows than H. If they
    disagree, the `firm` ones hold, and the others as well as they can.
    """
    order = len(rows)
    H, B = rows[:, :order], rows[:, order:].T
    eps, identity = float(jnp.finfo(H.dtype).eps), jnp.eye(order, dtype=H.dtype)
    lengths = norm(B)
    # A row that is only rounding must not be blown up into a constraint.
    units = 1 / jnp.maximum(lengths, eps**0.25 * jnp.max(lengths) + eps)
    units *= jnp.where(firm, eps**-0.2, 1)
    B *= units[:, None]
    triangle = triangularise(jnp.pad(B.T, ((0, 0), (0, max(order - len(B), 0)))), order)
    values, vectors, _ = orthogonalise(triangle, order)
    kept = values > eps**0.45 * jnp.maximum(1, eps**0.2 * max_norm(values))
    span = jnp.where(kept[:, None], vectors, 0)
    weights = jnp.where(kept, values, jnp.inf) ** -2
    free = identity - matmul(span.T, span)
    # The range of Bᵀ gets a curvature like H's, so that its rounding counts for none.
    size = max_norm(H)
    reduced = matmul(free, matmul(H, free)) + size * (identity - free)
    flat = jnp.max(jnp.abs(reduced), axis=0) <= 8 * order * eps * size
    inverse = pseudo_inverse(jnp.where(flat | flat[:, None], 0, reduced))[0]

    def normal_solve(v: jax.Array) -> jax.Array:
        """(BᵀB)⁺v."""
        return vecmat(weights * matvec(span, v), span)

    a, c = rhs[:order], units * rhs[order:]
    u, w = jnp.zeros_like(a), jnp.zeros_like(c)
    for _ in range(2):  # The second pass wins back the digits that BᵀB loses.
        u += normal_solve(vecmat(c - matvec(B, u), B))
        u += vecmat(vecmat(vecmat(a - vecmat(u, H), free), inverse), free)
        w += matvec(B, normal_solve(a - vecmat(u, H) - vecmat(w, B)))
    return jnp.concatenate([u, units * w])
