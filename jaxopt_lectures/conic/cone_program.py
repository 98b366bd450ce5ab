"""Programs over a list of cones."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lectures.conic.cones.kinds import ConeList
from jaxopt_lectures.conic.program import ConicProgram, Constraint
from jaxopt_lectures.linalg.sparse.matrix import Matrix, mean_of_rows
from jaxopt_lectures.problems.bounds import Bounds
from jaxopt_lectures.pytrees.records import PyTree, spec


@spec
class ConeProgram(ConicProgram):
    """Minimise ½xᵀPx + qᵀx with Ax = b, and h − Gx in the `cones`.

    Attributes:
        P: Positive semi-definite, or None.
        cones: A list of objects from `jl.cones`, which take the rows of `G` in order.
        bounds: Bounds on x. These, `constant` and `maximize` are as in `LinearProgram`.
    """

    P: Any
    q: Any
    G: Any
    h: Any
    cones: Any
    A: Any = None
    b: Any = None
    _: KW_ONLY
    bounds: Bounds | None = None

    _linear_name: ClassVar[str] = "q"
    _array_names: ClassVar[tuple[str, ...]] = ("P", "q", "G", "h", "A", "b")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "cones", ConeList(self.cones))

    def _count_inequalities(self, size: int) -> int:
        if (rows := self._count_rows("G", "h", size)) != self.cones.size:
            hint = " A semidefinite cone takes every entry of its matrix." * self._has_blocks
            raise ValueError(f"`cones` take {self.cones.size} rows, but `G` has {rows}.{hint}")
        return rows

    @property
    def _has_blocks(self) -> bool:
        return any(len(choices) > 1 for _, choices in self.cones.groups)

    def _inequalities(self, dtype: Any, convert: Callable[..., Matrix]) -> list[Constraint]:
        return [
            (
                cone,
                mean_of_rows(convert(self.G, dtype), *rows).T,
                mean_of_rows(jnp.asarray(self.h, dtype), *rows),
            )
            for cone, rows in self.cones.groups
        ]

    def _unpack(self, parts: list[jax.Array]) -> PyTree:
        if not self.cones.groups:
            return None if self.h is None else jnp.zeros(0, self._variables().dtype)
        order = np.concatenate([rows[0] for _, rows in self.cones.groups])
        return jnp.concatenate(parts)[np.argsort(order)]

    def _pack(self, ineq: PyTree) -> list[jax.Array]:
        return [ineq[rows[0]] for _, rows in self.cones.groups]
