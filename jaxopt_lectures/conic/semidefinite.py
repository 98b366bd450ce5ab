"""Semidefinite programs."""

import numbers
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lectures.conic.arrays import as_array, check_shape
from jaxopt_lectures.conic.cones.nonnegative import NonnegativeCone
from jaxopt_lectures.conic.cones.semidefinite import SemidefiniteCone
from jaxopt_lectures.conic.program import ConicProgram, Constraint
from jaxopt_lectures.core.each import is_each
from jaxopt_lectures.linalg.sparse.matrix import Matrix
from jaxopt_lectures.problems.bounds import Bounds
from jaxopt_lectures.pytrees.records import PyTree, spec


@spec
class SemidefiniteProgram(ConicProgram):
    """Minimise cᵀx with Σᵢ xᵢ `F[k][i]` − F0[k] ⪰ 0 for each block k.

    Attributes:
        c: The cost, of length m.
        F0: A list with a matrix for each block, or the matrix of the only block. A vector stands
            for a diagonal block. Only a matrix's symmetric part counts.
        F: Likewise, with m of them along each block's first axis.
        A: With `b`, equalities Ax = b.
        bounds: Bounds on x. These, `constant` and `maximize` are as in `LinearProgram`.
    """

    c: Any
    F0: Any
    F: Any
    _: KW_ONLY
    A: Any = None
    b: Any = None
    bounds: Bounds | None = None

    _linear_name: ClassVar[str] = "c"
    _array_names: ClassVar[tuple[str, ...]] = ("c", "A", "b")

    def __post_init__(self) -> None:
        super().__post_init__()
        alone = _is_one_matrix(self.F0)
        for name in ("F0", "F"):
            blocks = [self._field(name)] if alone else _blocks(name, self._field(name))
            arrays = [as_array(f"{name}[{k}]", block) for k, block in enumerate(blocks)]
            object.__setattr__(self, name, arrays)
        if len(self.F) != len(self.F0) or not self.F:
            raise ValueError(
                f"`F0` has {len(self.F0)} blocks and `F` has {len(self.F)}, but they must have the "
                "same number, and at least one."
            )

    def _arrays(self) -> list[Any]:
        return [*super()._arrays(), *self.F0, *self.F]

    def _count_inequalities(self, size: int) -> int:
        for k, (offset, slopes) in enumerate(zip(self.F0, self.F, strict=True)):
            shape = getattr(offset, "shape", ())
            wanted = (max(shape[0], 1),) * min(len(shape), 2) if shape else (None, None)
            check_shape(f"F0[{k}]", offset, wanted, "a block is a square matrix, or a diagonal")
            why = f"one like `F0[{k}]` for each of the {size} variables"
            check_shape(f"F[{k}]", slopes, (size, *shape), why)
        return sum(offset.size for offset in self.F0)

    def _groups(self) -> dict[int, list[int]]:
        """The blocks of each order, which share a cone. Diagonal blocks count as order 1."""
        groups: dict[int, list[int]] = {}
        for k, offset in enumerate(self.F0):
            groups.setdefault(len(offset) if offset.ndim == 2 else 1, []).append(k)
        return groups

    @property
    def _has_blocks(self) -> bool:
        return True

    def _inequalities(self, dtype: Any, convert: Callable[..., Matrix]) -> list[Constraint]:
        def negated(blocks: list[Any], order: int, leading: tuple[int, ...]) -> jax.Array:
            shape = (*leading, -1, order, order)
            stack = jnp.concatenate([jnp.asarray(b, dtype).reshape(shape) for b in blocks], axis=-3)
            return -(stack + stack.mT).reshape(*leading, -1) / 2

        found: list[Constraint] = []
        for order, members in self._groups().items():
            b = negated([self.F0[k] for k in members], order, ())
            cone = NonnegativeCone(len(b)) if order == 1 else SemidefiniteCone(len(b), order)
            columns = negated([self.F[k] for k in members], order, (len(self.c),))
            found.append((cone, convert(columns, dtype), b))
        return found

    def _unpack(self, parts: list[jax.Array]) -> PyTree:
        blocks: dict[int, jax.Array] = {}
        for part, members in zip(parts, self._groups().values(), strict=True):
            pieces = jnp.split(part, np.cumsum([self.F0[k].size for k in members])[:-1])
            blocks |= {k: p.reshape(self.F0[k].shape) for k, p in zip(members, pieces, strict=True)}
        return [blocks[k] for k in range(len(blocks))]

    def _pack(self, ineq: PyTree) -> list[jax.Array]:
        return [ineq[k].ravel() for members in self._groups().values() for k in members]


def _is_one_matrix(F0: Any) -> bool:
    if is_each(F0):
        return getattr(F0.value, "ndim", None) == 3
    if isinstance(F0, list | tuple):
        return bool(F0) and all(
            isinstance(row, list | tuple) and all(isinstance(n, numbers.Number) for n in row)
            for row in F0
        )
    return getattr(F0, "ndim", None) == 2


def _blocks(name: str, value: Any) -> list[Any]:
    if is_each(value) and isinstance(value.value, list | tuple):
        return list(map(value.holding, value.value))
    if not (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 2):
        raise TypeError(f"`{name}` must be a list with an array for each block, got {value!r}.")
    return list(value)
