"""A sparse matrix as a pytree, and the operations that it shares with a dense one."""

import dataclasses
import functools
import hashlib
import math
import sys
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax

from jaxopt_lectures.linalg import products
from jaxopt_lectures.pytrees.spelling import spelled

_CHUNK, _WAIT = 4, 2  # Entries; and the time of a wait, in entries.


class Pattern:
    """Where the entries are, in any order, and no place twice. Equal patterns share a program."""

    def __init__(self, shape: Sequence[int], rows: Any, columns: Any) -> None:
        self.shape = (int(shape[0]), int(shape[1]))
        self.rows, self.columns = (np.array(own, np.int32) for own in (rows, columns))
        self._key: tuple[Any, ...] = (
            (type(self), self.shape),
            hashlib.sha256(self.rows.tobytes() + self.columns.tobytes()).digest(),
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self._key == other._key

    @property
    def spelling(self) -> str:
        return spelled(self._key)

    def __repr__(self) -> str:
        return f"Pattern({self.shape}, {len(self.rows):,} entries, {self._key[1].hex()[:16]})"

    @classmethod
    def of(cls, matrix: Any) -> "Pattern":
        """That of the stored entries of a SciPy matrix, which holds none twice."""
        entries = scipy.sparse.coo_array(matrix)
        return cls(entries.shape, entries.row, entries.col)

    @functools.cached_property
    def transposed(self) -> "Pattern":
        return Pattern(self.shape[::-1], self.columns, self.rows)

    @functools.cached_property
    def chunks(self) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """A sum along a row waits for each term in turn, so terms that follow one another are first
        added in chunks. This has each one's row, its first entry, and its columns, with one past
        the last column for an entry that is not its own. None if chunks would not pay."""
        entries = np.arange(len(self.rows))
        begins_run = np.diff(self.rows, prepend=-1) != 0
        begins = (entries - np.maximum.accumulate(entries * begins_run)) % _CHUNK == 0
        as_they_are = len(entries) + _WAIT * np.count_nonzero(~begins_run)
        if (_CHUNK + _WAIT) * begins.sum() >= as_they_are or len(entries) < _CHUNK:
            return None
        firsts, chunk = np.minimum(entries[begins], len(entries) - _CHUNK), begins.cumsum() - 1
        columns = np.full((len(firsts), _CHUNK), self.shape[1], np.uint32)
        columns[chunk, entries - firsts[chunk]] = self.columns
        return self.rows[begins], firsts, columns

    def filled(self, values: Any = None) -> "scipy.sparse.csr_array":
        values = np.ones(len(self.rows), bool) if values is None else values
        return scipy.sparse.csr_array((values, (self.rows, self.columns)), self.shape)


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["values"], meta_fields=["pattern"]
)
@dataclasses.dataclass(frozen=True, eq=False)
class SparseMatrix:
    """Its stored `values`, in the order of its `pattern`. A program's sparse fields are these."""

    values: Any
    pattern: Pattern

    __array_ufunc__ = None  # So that NumPy leaves `v @ matrix` to it.

    @classmethod
    def of(cls, matrix: Any) -> Self:
        """From one of SciPy's, or with a row of values for each of a list of them."""
        if isinstance(matrix, list | tuple):
            matrices = [scipy.sparse.csr_array(own) for own in matrix]
            pattern = Pattern.of(sum(own != 0 for own in matrices))
            return cls(np.stack([own[pattern.rows, pattern.columns] for own in matrices]), pattern)
        entries = scipy.sparse.coo_array(matrix, copy=True)
        entries.sum_duplicates()
        return cls(entries.data, Pattern.of(entries))

    @classmethod
    def assembled(cls, shape: Sequence[int], rows: Any, columns: Any, values: Any) -> Self:
        """With the sum of the `values` at each place, along their last axis."""
        keys = np.asarray(rows, np.int64) * shape[1] + columns
        places, inverse = np.unique(keys, return_inverse=True)
        if len(places) == len(keys):
            return cls(values, Pattern(shape, rows, columns))
        add = functools.partial(_by_place, lax.scatter_add, places=inverse, count=len(places))
        sums = jnp.vectorize(add, signature="(n)->(m)")(values)
        return cls(sums, Pattern(shape, *np.divmod(places, shape[1])))

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.shape

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    @property
    def T(self) -> Self:
        return type(self)(self.values, self.pattern.transposed)

    @property
    def nnz(self) -> int:
        return len(self.pattern.rows)

    def tocsr(self) -> "scipy.sparse.csr_array":
        return self.pattern.filled(np.asarray(self.values))

    def toarray(self) -> np.ndarray:
        return self.tocsr().toarray()

    def __matmul__(self, other: Any) -> jax.Array:
        if np.ndim(other) not in (1, 2) or len(other) != self.shape[1]:
            raise ValueError(
                f"A sparse matrix of shape {self.shape} multiplies a vector of {self.shape[1]:,} "
                f"entries or a matrix of as many rows, not an array of shape {np.shape(other)}."
            )
        product = functools.partial(times, self)
        return (jax.vmap(product, 1, 1) if np.ndim(other) == 2 else product)(jnp.asarray(other))

    def __rmatmul__(self, other: Any) -> jax.Array:
        return (self.T @ jnp.transpose(other)).T

    dot = __matmul__

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError("The matrix is sparse. Call its `toarray()` or its `tocsr()`.")

    def __len__(self) -> int:
        return self.shape[0]

    def __abs__(self) -> Self:
        return type(self)(abs(self.values), self.pattern)


Matrix = Any  # A `SparseMatrix`, or an array.


def is_sparse(matrix: Matrix) -> bool:
    return isinstance(matrix, SparseMatrix)


def is_scipy_sparse(value: Any) -> bool:
    """Without importing SciPy's sparse matrices, which takes a tenth of a second."""
    return "scipy.sparse" in sys.modules and scipy.sparse.issparse(value)


def are_sparse(batch: Any) -> bool:
    """Whether this is a list that holds SciPy's matrices."""
    return isinstance(batch, list | tuple) and any(map(is_scipy_sparse, batch))


def as_dense(matrix: Matrix, dtype: Any) -> jax.Array:
    if not is_sparse(matrix):
        return jnp.asarray(matrix, dtype)
    places = np.ravel_multi_index((matrix.pattern.rows, matrix.pattern.columns), matrix.shape)
    values = jnp.asarray(matrix.values, dtype)
    return _by_place(lax.scatter, values, places, math.prod(matrix.shape)).reshape(matrix.shape)


def as_sparse(matrix: Matrix, dtype: Any) -> SparseMatrix:
    """Every entry of an array counts as stored."""
    if is_sparse(matrix):
        return SparseMatrix(jnp.asarray(matrix.values, dtype), matrix.pattern)
    pattern = Pattern(matrix.shape, *np.indices(matrix.shape).reshape(2, -1))
    return SparseMatrix(jnp.asarray(matrix, dtype).ravel(), pattern)


def as_indices(places: Any) -> np.ndarray:
    """A kernel takes a table of this dtype as an argument, and so keeps it out of its code."""
    return np.asarray(places, np.uint32)


def taken(vector: jax.Array, places: np.ndarray) -> jax.Array:
    """`vector[places]`."""
    numbers = lax.GatherDimensionNumbers((), (0,), (0,))
    return lax.gather(vector, as_indices(places)[..., None], numbers, (1,), mode="clip")


def _by_place(scatter: Any, values: jax.Array, places: np.ndarray, count: int) -> jax.Array:
    zeros, numbers = jnp.zeros(count, values.dtype), lax.ScatterDimensionNumbers((), (0,), (0,))
    return scatter(zeros, as_indices(places)[:, None], values, numbers, mode="clip")


def times(matrix: Matrix, vector: jax.Array) -> jax.Array:
    """Mv."""
    if not is_sparse(matrix):
        return products.matvec(matrix, vector)
    pattern = matrix.pattern
    if pattern.chunks is None:
        rows, terms = pattern.rows, matrix.values * taken(vector, pattern.columns)
    else:
        rows, firsts, columns = pattern.chunks
        vector = jnp.pad(vector, (0, 1))
        parts = (
            taken(matrix.values[k:], firsts) * taken(vector, own) for k, own in enumerate(columns.T)
        )
        terms = functools.reduce(jnp.add, parts)
    return _by_place(lax.scatter_add, terms, rows, len(matrix))


def adjoint_times(matrix: Matrix, vector: jax.Array) -> jax.Array:
    """Mᵀv."""
    return times(matrix.T, vector) if is_sparse(matrix) else products.vecmat(vector, matrix)


def symmetric_times(upper: SparseMatrix, vector: jax.Array) -> jax.Array:
    """Kv, for the K with this `upper` triangle."""
    pattern = upper.pattern
    off = SparseMatrix(jnp.where(_is_diagonal(pattern), 0, upper.values), pattern)
    return times(upper, vector) + times(off.T, vector)


def _is_diagonal(pattern: Pattern) -> jax.Array:
    return lax.eq(as_indices(pattern.rows), as_indices(pattern.columns))


def rescaled(matrix: Matrix, left: Any, right: Any) -> Matrix:
    """diag(`left`) M diag(`right`). None stands for ones."""
    if not is_sparse(matrix):
        return matrix * (1 if left is None else left[:, None]) * (1 if right is None else right)
    values, pattern = matrix.values, matrix.pattern
    for factors, places in ((left, pattern.rows), (right, pattern.columns)):
        values = values if factors is None else values * taken(factors, places)
    return SparseMatrix(values, pattern)


def largest(matrix: Matrix, axis: int) -> jax.Array:
    """The greatest size of an entry, along this axis."""
    if not is_sparse(matrix):
        return jnp.max(jnp.abs(matrix), axis=axis)
    places = matrix.pattern.rows if axis else matrix.pattern.columns
    return _by_place(lax.scatter_max, jnp.abs(matrix.values), places, matrix.shape[1 - axis])


def column_norms(matrix: Matrix) -> jax.Array:
    if not is_sparse(matrix):
        return products.norm(matrix, axis=0)
    sizes, places = products.or_one(largest(matrix, 0)), matrix.pattern.columns
    squares = (matrix.values / taken(sizes, places)) ** 2
    return sizes * jnp.sqrt(_by_place(lax.scatter_add, squares, places, len(sizes)))


def main_diagonal(matrix: Matrix) -> jax.Array:
    if not is_sparse(matrix):
        return products.diagonal(matrix)
    own = np.flatnonzero(matrix.pattern.rows == matrix.pattern.columns)
    return _by_place(
        lax.scatter_add, taken(matrix.values, own), matrix.pattern.rows[own], len(matrix)
    )


def symmetric_part(matrix: Matrix) -> Matrix:
    if not is_sparse(matrix):
        return (matrix + matrix.T) / 2
    rows, columns = matrix.pattern.rows, matrix.pattern.columns
    if np.array_equal(rows, columns):
        return matrix
    places = np.concatenate([rows, columns]), np.concatenate([columns, rows])
    return SparseMatrix.assembled(matrix.shape, *places, jnp.tile(matrix.values / 2, 2))


def upper_triangle(matrix: SparseMatrix) -> SparseMatrix:
    rows, columns = matrix.pattern.rows, matrix.pattern.columns
    own = np.flatnonzero(rows <= columns)
    return SparseMatrix(taken(matrix.values, own), Pattern(matrix.shape, rows[own], columns[own]))


def side_by_side(parts: Sequence[Matrix]) -> Matrix:
    if not is_sparse(parts[0]):
        return jnp.concatenate(parts, axis=1)
    firsts = np.cumsum([0, *(part.shape[1] for part in parts)])
    rows = np.concatenate([part.pattern.rows for part in parts])
    columns = np.concatenate([p.pattern.columns + k for p, k in zip(parts, firsts, strict=False)])
    pattern = Pattern((len(parts[0]), firsts[-1]), rows, columns)
    return SparseMatrix(jnp.concatenate([part.values for part in parts]), pattern)


def mean_of_rows(matrix: Matrix, *choices: np.ndarray) -> Matrix:
    """The mean of M[rows] over these `choices` of rows. None holds a row twice."""
    if all(np.array_equal(rows, np.arange(len(matrix))) for rows in choices):
        return matrix
    if not is_sparse(matrix):
        return sum(matrix[rows] for rows in choices) / len(choices)
    places = np.full((len(choices), len(matrix)), -1)
    for own, rows in zip(places, choices, strict=True):
        own[rows] = np.arange(len(rows))
    which, entries = np.nonzero((targets := places[:, matrix.pattern.rows]) >= 0)
    shape, values = (len(choices[0]), matrix.shape[1]), taken(matrix.values, entries) / len(choices)
    return SparseMatrix.assembled(
        shape, targets[which, entries], matrix.pattern.columns[entries], values
    )
