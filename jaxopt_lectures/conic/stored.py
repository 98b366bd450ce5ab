"""Users' sparse matrices, as a program keeps them."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR
from numpy.lib.mixins import NDArrayOperatorsMixin

from jaxopt_lectures.conic.linear.size import MOST_NUMBERS
from jaxopt_lectures.linalg.sparse.matrix import Pattern, SparseMatrix, as_dense, times
from jaxopt_lectures.pytrees.trees import is_traced


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["values"], meta_fields=["pattern"]
)
@dataclasses.dataclass(frozen=True, eq=False)
class StoredMatrix(SparseMatrix, NDArrayOperatorsMixin):
    """A field that is sparse, and reads as the dense array that it stands for.

    `values`, `nnz`, `tocsr()`, `T` and products with a vector do not form that array.
    """

    ndim = 2

    @property
    def nnz(self) -> int:
        return len(self.pattern.rows)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def tocsr(self) -> scipy.sparse.csr_array:
        return self.pattern.filled(np.asarray(self.values))

    def tocsc(self) -> scipy.sparse.csc_array:
        return self.tocsr().tocsc()

    def toarray(self) -> Any:
        return self.__jax_array__() if is_traced(self.values) else self.tocsr().toarray()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.toarray(), dtype)

    def __jax_array__(self) -> jax.Array:
        return as_dense(self, jax.dtypes.canonicalize_dtype(self.dtype))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        if ufunc is np.matmul and inputs[0] is not self and np.ndim(inputs[0]) == 1:
            return self.T @ inputs[0]
        dense = [own.toarray() if isinstance(own, StoredMatrix) else own for own in inputs]
        function = (
            getattr(jax.numpy, ufunc.__name__) if is_traced(dense) else getattr(ufunc, method)
        )
        return function(*dense, **keywords)

    def __matmul__(self, other: Any) -> Any:
        if np.ndim(other) != 1:
            return self.toarray() @ (other.toarray() if isinstance(other, StoredMatrix) else other)
        return times(self, other) if is_traced((self, other)) else self.tocsr() @ np.asarray(other)

    def __getitem__(self, index: Any) -> Any:
        return self.toarray()[index]

    def __iter__(self) -> Any:
        return iter(self.toarray())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self.toarray(), name)


def stored(name: str, matrix: Any, is_batch: bool) -> Any:
    """A `SparseMatrix`, with a row of values for each solve of a batch. None if it is dense."""
    if scipy.sparse.issparse(matrix) and not is_batch and matrix.ndim == 2:
        entries = scipy.sparse.coo_array(matrix, copy=True)
        entries.sum_duplicates()
        return SparseMatrix(entries.data, Pattern.of(entries))
    if is_batch and isinstance(matrix, list | tuple) and any(map(scipy.sparse.issparse, matrix)):
        matrices = [scipy.sparse.csr_array(own) for own in matrix]
        pattern = Pattern.of(sum(own != 0 for own in matrices))
        return SparseMatrix(
            np.stack([own[pattern.rows, pattern.columns] for own in matrices]), pattern
        )
    if isinstance(matrix, BCOO | BCSR):
        return _of_bcoo(name, matrix.to_bcoo() if isinstance(matrix, BCSR) else matrix, is_batch)
    return None


def _of_bcoo(name: str, matrix: BCOO, is_batch: bool) -> Any:
    if not is_traced(matrix.indices) and (matrix.n_batch, matrix.n_sparse, matrix.n_dense) == (
        is_batch,
        2,
        0,
    ):
        indices = np.asarray(matrix.indices).reshape(-1, matrix.nse, 2)
        if np.all(indices == indices[0]):
            kept = np.flatnonzero(np.all(indices[0] < matrix.shape[-2:], axis=1))  # Not padding.
            rows, columns = indices[0, kept].T
            return SparseMatrix.assembled(matrix.shape[-2:], rows, columns, matrix.data[..., kept])
    if math.prod(matrix.shape) > MOST_NUMBERS / 16:
        raise ValueError(
            f"The pattern of `{name}` must be known, and the same for a whole batch. Build the "
            "program outside `jit` and pass that in, or close over the matrix's indices."
        )
    return matrix.todense()
