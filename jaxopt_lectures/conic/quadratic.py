"""Linear and quadratic programs."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxopt_lectures.conic.cones.nonnegative import NonnegativeCone
from jaxopt_lectures.conic.program import ConicProgram, Constraint
from jaxopt_lectures.linalg.sparse.matrix import Matrix
from jaxopt_lectures.problems.bounds import Bounds
from jaxopt_lectures.pytrees.records import PyTree, spec


class _Polyhedral(ConicProgram):
    """A program whose inequalities are Gx ≤ h."""

    def _count_inequalities(self, size: int) -> int:
        return self._count_rows("G", "h", size)

    def _inequalities(self, dtype: Any, convert: Callable[..., Matrix]) -> list[Constraint]:
        G, h = self._field("G"), self._field("h")
        if h is None or not len(h):
            return []
        return [(NonnegativeCone(len(h)), convert(G, dtype).T, jnp.asarray(h, dtype))]

    def _unpack(self, parts: list[jax.Array]) -> PyTree:
        if (h := self._field("h")) is None:
            return None
        return parts[0] if len(h) else jnp.zeros(0, self._variables().dtype)

    def _pack(self, ineq: PyTree) -> list[jax.Array]:
        return jax.tree.leaves(ineq)


@spec
class LinearProgram(_Polyhedral):
    """Minimise cᵀx + `constant` with Ax = b and Gx ≤ h; or with `maximize=True`, maximise it.

    x is free unless `bounds` say otherwise. An entry of `h` or a bound that is 1e20 or more away
    is no limit.
    """

    c: Any
    A: Any = None
    b: Any = None
    G: Any = None
    h: Any = None
    bounds: Bounds | None = None

    _linear_name: ClassVar[str] = "c"
    _array_names: ClassVar[tuple[str, ...]] = ("c", "A", "b", "G", "h")


@spec
class QuadraticProgram(_Polyhedral):
    """As `LinearProgram`, with the cost ½xᵀPx + qᵀx + `constant`.

    The symmetric part of P must be positive semi-definite, or with `maximize=True` negative.
    """

    P: Any
    q: Any
    A: Any = None
    b: Any = None
    G: Any = None
    h: Any = None
    bounds: Bounds | None = None

    _linear_name: ClassVar[str] = "q"
    _array_names: ClassVar[tuple[str, ...]] = ("P", "q", "A", "b", "G", "h")
    _needs_curvature: ClassVar[bool] = True
