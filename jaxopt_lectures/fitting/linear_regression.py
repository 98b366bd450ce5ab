"""Linear least squares in closed form."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.core.objective import Objective
from jaxopt_lectures.core.options import check_number, check_scalars
from jaxopt_lectures.core.problem import Multipliers, Solution
from jaxopt_lectures.core.records import Scalar
from jaxopt_lectures.core.trees import when
from jaxopt_lectures.drivers.implicit import implied
from jaxopt_lectures.linalg.products import matmul
from jaxopt_lectures.linalg.qr import rank_tolerance, triangularise
from jaxopt_lectures.linalg.svd import orthogonalise


def linear_regression(X: Any, y: Any, ridge: Scalar = 0.0) -> jax.Array:
    """The weights w that minimise ‖Xw − y‖² + `ridge`·‖w‖²; of several, the shortest.

    Args:
        X: A row for each example. For an intercept, add a column of ones.
        y: An entry for each example, or a row, which gives w a column for each target.
        ridge: At least zero.
    """
    check_number("ridge", ridge, 0, low_allowed=True)
    check_scalars("ridge", ridge)
    X, y = jnp.asarray(X), jnp.asarray(y)
    if X.ndim != 2 or not X.size:
        raise ValueError(f"`X` must be a matrix with a row for each example, got shape {X.shape}.")
    if y.ndim not in (1, 2) or len(y) != len(X):
        raise ValueError(
            f"`y` must have an entry or a row for each of the {len(X)} rows of `X`, got shape "
            f"{y.shape}."
        )
    if jnp.iscomplexobj(X) or jnp.iscomplexobj(y):
        raise TypeError("`X` and `y` must be real. For complex data use `least_squares`.")
    dtype = jnp.promote_types(jnp.result_type(X, y, 0.0), jnp.float32)
    X, targets = X.astype(dtype), y.astype(dtype).reshape(len(y), -1)
    return _regress(X, targets, jnp.asarray(ridge, dtype)).reshape(X.shape[1], *y.shape[1:])


def _cost(weights: jax.Array, X: jax.Array, targets: jax.Array, ridge: jax.Array) -> jax.Array:
    return jnp.sum((matmul(X, weights) - targets) ** 2) + ridge * jnp.sum(weights**2)


@jax.jit
def _regress(*data: jax.Array) -> jax.Array:
    weights = _closed_form(*lax.stop_gradient(data))
    value = _cost(weights, *lax.stop_gradient(data))
    found = Solution(x=weights, value=value, aux=None, multipliers=Multipliers())
    return implied(Objective(_cost, data), found, jnp.isfinite(value)).x


def _closed_form(X: jax.Array, targets: jax.Array, ridge: jax.Array) -> jax.Array:
    count, order = X.shape
    table = triangularise(jnp.concatenate([X, targets], axis=1).T, order)
    tolerance = rank_tolerance(float(jnp.finfo(X.dtype).eps), count, order)

    def solve(table: jax.Array, units: jax.Array, ridge: Scalar) -> tuple[jax.Array, jax.Array]:
        scaled = jnp.concatenate([table[:, :order] / units, table[:, order:]], axis=1)
        sigma, vectors, along = orthogonalise(scaled, order)
        rounding = sigma <= tolerance * jnp.max(sigma)
        gain = jnp.where(rounding, 0, 1 / (sigma + ridge / sigma))
        return matmul(vectors.T, gain[:, None] * along) / units[:, None], ~jnp.any(rounding)

    def in_own_units() -> jax.Array:
        size = jnp.max(jnp.abs(table[:, :order]))
        size = jnp.where(size == 0, 1, size)
        return solve(table, jnp.full(order, size), ridge / size / size)[0]

    if count < order:
        return in_own_units()
    # With columns of length one, features on very different scales keep all their digits. But
    # "shortest" is meant in the user's units, so a rank-deficient problem is solved in those.
    penalty = jnp.sqrt(ridge) * jnp.eye(order, table.shape[1], dtype=X.dtype)
    penalised = triangularise(jnp.concatenate([table, penalty]).T, order)
    norms = jnp.sqrt(jnp.sum(penalised[:, :order] ** 2, axis=0))
    weights, full_rank = solve(penalised, jnp.where(norms == 0, 1, norms), 0.0)
    return when(~full_rank, in_own_units, weights)
