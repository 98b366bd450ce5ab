"""What all programs share: each is a cost, equalities, bounds, and h − Gx in a list of cones."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, field
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxopt_lectures.conic.active_sets.dual import constant_whitener
from jaxopt_lectures.conic.arrays import as_array, as_matrix, check_shape
from jaxopt_lectures.conic.conditions import ConicConditions
from jaxopt_lectures.conic.cones.cone import Cone
from jaxopt_lectures.conic.cones.kinds import ConeList, Nonnegative
from jaxopt_lectures.conic.cones.nonnegative import NonnegativeCone
from jaxopt_lectures.conic.cones.product import ProductCone
from jaxopt_lectures.conic.cones.zero import ZeroCone
from jaxopt_lectures.conic.convexity import is_convex
from jaxopt_lectures.conic.form import INFINITY, StandardForm
from jaxopt_lectures.conic.linear.rows import ConstraintMatrix
from jaxopt_lectures.conic.linear.size import MOST_NUMBERS, check_size, dense_numbers
from jaxopt_lectures.conic.symmetry import is_triangle
from jaxopt_lectures.core.box import Box
from jaxopt_lectures.core.each import is_each, one_solve, unmarked
from jaxopt_lectures.core.options import is_known, store_setting
from jaxopt_lectures.core.problem import BatchSizes, Conditions, Multipliers, Problem, Solution
from jaxopt_lectures.linalg.choice import LinearSolver, choose_linear_solver
from jaxopt_lectures.linalg.products import dot
from jaxopt_lectures.linalg.sparse.matrix import (
    Matrix,
    Pattern,
    SparseMatrix,
    adjoint_times,
    as_dense,
    as_sparse,
    is_sparse,
    mean_of_rows,
    side_by_side,
    symmetric_part,
)
from jaxopt_lectures.problems.bounds import as_bounds
from jaxopt_lectures.pytrees.records import PyTree, Scalar, Static, evolve, spec
from jaxopt_lectures.pytrees.trees import is_eager
from jaxopt_lectures.tracing.caches import once_a_call

_MATRICES, _VECTORS = ("P", "A", "G"), ("c", "q", "b", "h")


@spec
class ConicProgram(Problem):
    """A subclass adds the fields `A`, `b` and `bounds`; `c`, or `P` and `q`; and `G` and `h`.

    Attributes:
        constant: Added to the cost.
        maximize: Whether to maximise the cost. `value` is the cost either way, and the
            multipliers are those of minimising its negative.
    """

    _: KW_ONLY
    constant: Scalar = 0.0
    maximize: bool = False
    _whitener: Any = field(default=None, repr=False)  # P's inverse factor, once staged.

    solver_name: ClassVar[str] = "InteriorPoint"
    _needs_curvature: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name in [name for name in _MATRICES + _VECTORS if hasattr(self, name)]:
            convert = as_matrix if name in _MATRICES else as_array
            object.__setattr__(self, name, convert(name, self._field(name)))
        object.__setattr__(self, "bounds", as_bounds(self._field("bounds")))
        store_setting(self, "constant")
        if not isinstance(self.maximize, bool | np.bool_):
            raise TypeError(f"`maximize` must be True or False, got {self.maximize!r}.")
        object.__setattr__(self, "maximize", bool(self.maximize))

    def _field(self, name: str) -> Any:
        return getattr(self, name, None)

    @property
    def _linear_name(self) -> str:
        """The field that holds the cost's vector."""
        return "c" if hasattr(self, "c") else "q"

    def _arrays(self) -> list[Any]:
        return jax.tree.leaves([self._field(name) for name in _MATRICES + _VECTORS])

    def _count_inequalities(self, size: int) -> int:
        """Their rows, after checking their shapes for `size` variables."""
        return self._count_rows("G", "h", size)

    def _inequalities(self, dtype: Any) -> tuple[Matrix, Any]:
        """G and h."""
        return self._field("G"), self._field("h")

    @property
    def _cones(self) -> ConeList:
        return ConeList(Nonnegative(self._sizes()[2]))

    def _shaped(self, ineq: jax.Array) -> PyTree:
        """`multipliers.ineq`, from a vector like h."""
        return None if self._field("h") is None else ineq

    def _symmetric_matrices(self) -> Iterator[tuple[str, Matrix]]:
        """Those that stand for symmetric ones, or stacks of them, with their names."""
        if self._field("P") is not None:
            yield "`P`", unmarked(self._field("P"))

    @property
    def has_triangle(self) -> Any:
        """Whether P or a block is given by only one of its triangles."""
        return jnp.any(jnp.array([is_triangle(own) for _, own in self._symmetric_matrices()], bool))

    @property
    def sign(self) -> int:
        """That of the cost which the solver minimises."""
        return -1 if self.maximize else 1

    def _variables(self) -> jax.ShapeDtypeStruct:
        """The shape and dtype of x, after checking those of the data."""
        name = self._linear_name
        (size,) = check_shape(name, self._field(name), (None,), "one entry for each variable")
        if size == 0:
            raise ValueError(f"`{name}` is empty, so there is nothing to optimise.")
        if self._field("P") is not None or self._needs_curvature:
            check_shape("P", self._field("P"), (size, size), f"`{name}` has {size} entries")
        check_shape("constant", self.constant, (), "it is one number")
        floats = [a.dtype for a in self._arrays() if jnp.issubdtype(a.dtype, jnp.floating)]
        widest = functools.reduce(jnp.promote_types, floats, np.dtype("float32"))
        dtype = jax.dtypes.canonicalize_dtype(widest if floats else float)
        rows = self._count_rows("A", "b", size), self._count_inequalities(size)
        if not any(is_sparse(self._field(name)) for name in _MATRICES):
            check_size(size, *rows, dtype.itemsize)
        return jax.ShapeDtypeStruct((size,), dtype)

    @property
    def _one_solves_variables(self) -> jax.ShapeDtypeStruct:
        return once_a_call((Static(self), "variables"), lambda: one_solve(self)._variables())

    def _sizes(self) -> tuple[int, int, int]:
        """How many variables, equalities and other rows it has."""
        size = self._variables().size
        return size, self._count_rows("A", "b", size), self._count_inequalities(size)

    @property
    def _has_blocks(self) -> bool:
        """Whether it has semidefinite ones, which are dense, and best served by QR."""
        return any(len(choices) > 1 for _, choices in self._cones.groups)

    def linear_solver_for(self, requested: LinearSolver = "auto") -> LinearSolver:
        """`"dense"` or `"sparse"`: the one `requested`, or else the one that suits it."""
        matrices = [own for own in map(self._field, _MATRICES) if own is not None]
        entries, sizes = sum(leaf.size for leaf in jax.tree.leaves(matrices)), self._sizes()
        return choose_linear_solver(
            requested,
            "kkt",
            (sum(sizes), sizes[0]),
            is_sparse=any(map(is_sparse, matrices)),
            share_stored=1.0 if self._has_blocks else entries / (sum(sizes) * sizes[0]),
            has_products=False,
            fits_dense=dense_numbers(*sizes) <= MOST_NUMBERS,
        )

    def _count_rows(self, left: str, right: str, size: int) -> int:
        matrix, vector = self._field(left), self._field(right)
        if matrix is None and vector is None:
            return 0
        if matrix is None or vector is None:
            raise ValueError(f"`{left}` and `{right}` go together: give both, or neither.")
        rows, _ = check_shape(left, matrix, (None, size), f"there are {size} variables")
        return check_shape(right, vector, (rows,), f"`{left}` has {rows} rows")[0]

    def staged(self, x: PyTree, batch_sizes: BatchSizes = (None,)) -> Self:
        like = self._one_solves_variables
        check_shape("x0", x, like.shape, f"there are {like.size} variables")
        if (bounds := self._field("bounds")) is not None:
            bounds.per_leaf(like)
        has_values = not any(isinstance(a, jax.ShapeDtypeStruct) for a in jax.tree.leaves(self))
        for name, matrix in self._symmetric_matrices() if has_values else ():
            if is_known(*jax.tree.leaves(matrix)) and is_triangle(matrix):
                raise ValueError(
                    f"{name} holds only one triangle, but must be the whole symmetric matrix. To "
                    "mirror a triangle U, pass U + Uᵀ − diag(U); for its symmetric part, "
                    "(U + Uᵀ)/2."
                )
        if (P := self._field("P")) is not None and not is_each(P) and is_known(*jax.tree.leaves(P)):
            convex = is_convex(P, self.sign)
            if is_known(convex) and not convex:
                kind = "negative" if self.maximize else "positive"
                raise ValueError(f"The program is non-convex: `P` is not {kind} semi-definite.")
        # Only under a trace can one staging serve many solves.
        whitener = None if is_eager() else constant_whitener(P, self.sign)
        return evolve(self._without_zeros(), _whitener=whitener)

    def _without_zeros(self) -> Self:
        """Beside a sparse matrix, an array that is known and mostly zeros is meant as one too."""
        matrices = {name: self._field(name) for name in _MATRICES}
        if not any(is_sparse(unmarked(own)) for own in matrices.values()):
            return self
        arrays = {k: own for k, own in matrices.items() if isinstance(own, np.ndarray | jax.Array)}
        for name, own in arrays.items():
            if is_known(own) and 4 * np.count_nonzero(own := np.asarray(own)) < own.size:
                self = evolve(self, **{name: SparseMatrix.of(own)})
        return self

    def own_starts(self, count: int | None, key: jax.Array | None) -> PyTree:
        if count is not None:
            raise ValueError("A convex program needs no further starts: call `solve`.")
        like = self._one_solves_variables
        return np.zeros(like.shape, like.dtype)

    def evaluate(self, x: PyTree) -> tuple[jax.Array, PyTree]:
        x, P = jnp.asarray(x), self._field("P")
        slope = self._field(self._linear_name) + (0 if P is None else adjoint_times(P, x) / 2)
        value = dot(slope, x)
        return value + jnp.asarray(self.constant, value.dtype), None

    def violation(self, x: PyTree) -> jax.Array:
        form = self.standard_form()
        return form.cones.violation(form.slack(jnp.asarray(x, form.q.dtype)))

    def conditions(self, near: Solution) -> Conditions:
        return ConicConditions(self, near)

    def _sides(self) -> dict[str, int]:
        """The sides on which x is bounded, and the sign of x in each one's row."""
        bounds, signs = self._field("bounds"), {"lower": -1, "upper": 1}
        return {name: signs[name] for name in signs if jax.tree.leaves(getattr(bounds, name, None))}

    def standard_form(self, linear_solver: LinearSolver = "auto") -> StandardForm:
        """With the matrices, sparse or dense, that `linear_solver` needs."""
        like = self._variables()
        size, dtype = like.size, like.dtype
        is_dense = self.linear_solver_for(linear_solver) == "dense"
        if is_dense:
            check_size(*self._sizes(), dtype.itemsize)
        convert: Callable[..., Matrix] = as_dense if is_dense else as_sparse
        parts: list[tuple[Cone, Matrix, jax.Array]] = []  # Each cone, with its rows of C and of b.
        if self._count_rows("A", "b", size):
            A, b = convert(self._field("A"), dtype), jnp.asarray(self._field("b"), dtype)
            parts.append((ZeroCone(len(b)), A, b))
        if groups := self._cones.groups:
            G, h = self._inequalities(dtype)
            G, h = convert(G, dtype), jnp.asarray(h, dtype)
            parts += [(cone, mean_of_rows(G, *own), mean_of_rows(h, *own)) for cone, own in groups]
        if not parts:  # One absent row spares all that follows the case of no rows.
            row = convert(SparseMatrix(np.zeros(1), Pattern((1, size), [0], [0])), dtype)
            parts.append((NonnegativeCone(1), row, jnp.full(1, jnp.inf, dtype)))
        cones, rows, limits = zip(*parts, strict=True)
        box, sides = None, self._sides()
        diagonals = jnp.outer(np.array([*sides.values()], dtype), jnp.ones(size, dtype))
        if sides:
            box = Box.of(self._field("bounds").per_leaf(like), like, dtype)
            cones += (NonnegativeCone(diagonals.size),)
            limits += tuple(sign * getattr(box, name) for name, sign in sides.items())
        product, b, P = ProductCone(cones), jnp.concatenate(limits), self._field("P")
        # Without b for the equalities, so that a batch which differs only there shares its scaling.
        count = product.num_equalities
        limited = jnp.concatenate([jnp.zeros(count, dtype), *limits[bool(count) :]])
        present = ~((limited >= INFINITY) & product.is_inequality)
        if P is not None:
            P = symmetric_part(jax.tree.map(lambda a: self.sign * a, convert(P, dtype)))
        return StandardForm(
            P=P,
            q=self.sign * jnp.asarray(self._field(self._linear_name), dtype),
            C=ConstraintMatrix(side_by_side([own.T for own in rows]), diagonals),
            b=jnp.where(present, b, 0),
            present=present,
            cones=product,
            box=box,
        )

    def shaped_multipliers(self, form: StandardForm, z: jax.Array) -> Multipliers:
        """The multipliers of the standard form, shaped like the constraints."""
        eq, ineq, of_bounds = jnp.split(z, [form.cones.num_equalities, form.C.num_general])
        found = {} if self._field("A") is None else {"eq": eq}
        if self._field("bounds") is not None:
            found["lower"] = found["upper"] = jnp.zeros_like(form.q)
        found |= zip(self._sides(), of_bounds.reshape(-1, len(form.q)), strict=True)
        return Multipliers(ineq=self._shaped(ineq[np.argsort(self._cones.order)]), **found)

    def flat_multipliers(self, form: StandardForm, multipliers: Multipliers) -> jax.Array:
        """The reverse of `shaped_multipliers`."""
        eq, ineq = (ravel_pytree(own)[0] for own in (multipliers.eq, multipliers.ineq))
        general = jnp.concatenate([eq, ineq[self._cones.order]], dtype=form.q.dtype)
        general = jnp.pad(general, (0, form.C.num_general - len(general)))  # The absent row.
        return jnp.concatenate([general, *(getattr(multipliers, name) for name in self._sides())])
