"""Square systems that are not symmetric, by SuperLU (Li, 2005) on the host.

They need pivoting. As a symmetric system they would have the square of their condition number,
which for a fine grid leaves no digit.
"""

import functools
from typing import Any

import jax
import numpy as np
import scipy.sparse
from scipy.sparse.linalg import splu

from jaxopt_lectures.linalg.products import or_one
from jaxopt_lectures.linalg.sparse.fill import check_factor_fits
from jaxopt_lectures.linalg.sparse.matrix import Pattern, SparseMatrix, largest, rescaled
from jaxopt_lectures.pytrees.host import on_host


def solve_sparse(matrix: SparseMatrix, rhs: jax.Array) -> jax.Array:
    """As `solve_square`, without derivatives."""
    pattern = matrix.pattern
    check_factor_fits(pattern, f"{len(rhs):,} equations and {len(pattern.rows):,} non-zeros")
    rows = 1 / or_one(largest(matrix, 1))
    columns = 1 / or_one(largest(rescaled(matrix, rows, None), 0))

    def solve(values: np.ndarray, rhs: np.ndarray) -> np.ndarray:
        factor = _factor(pattern, values.astype(float).tobytes())
        return np.full(rhs.shape, np.nan) if factor is None else factor.solve(rhs.astype(float))

    like = jax.ShapeDtypeStruct(rhs.shape, rhs.dtype)
    return columns * on_host(solve, like, rescaled(matrix, rows, columns).values, rows * rhs)


@functools.lru_cache(maxsize=1)
def _factor(pattern: Pattern, values: bytes) -> Any:
    matrix = pattern.filled(np.frombuffer(values))
    for shift in (0, 16 * np.finfo(float).eps) if np.isfinite(matrix.data).all() else ():
        try:
            return splu((matrix + shift * scipy.sparse.eye_array(matrix.shape[0])).tocsc())
        except RuntimeError:  # It is singular.
            continue
    return None
