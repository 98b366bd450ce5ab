"""Systems of equations, and fixed points."""

import abc
from collections.abc import Callable
from dataclasses import KW_ONLY, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.flat import FlatView, as_start
from jaxopt_lectures.core.problem import BatchSizes, Conditions, Multipliers, Problem, Solution
from jaxopt_lectures.linalg.lu import solve_square
from jaxopt_lectures.linalg.operators import (
    LARGEST_DENSE,
    LinearSolve,
    solve_near_identity,
    solve_regular,
)
from jaxopt_lectures.linalg.sparse.matrix import Pattern
from jaxopt_lectures.problems.bounds import Bounds
from jaxopt_lectures.problems.external.function import External
from jaxopt_lectures.problems.objective import Objective
from jaxopt_lectures.problems.sparsity.colouring import sparse_jacobian
from jaxopt_lectures.problems.sparsity.option import as_sparsity, pattern_of
from jaxopt_lectures.pytrees.records import PyTree, evolve, spec
from jaxopt_lectures.pytrees.trees import constant


@spec
class SquareSystem(Problem):
    """As many equations as unknowns. The value is half the sum of the residuals' squares."""

    fun: Callable[..., Any]
    args: Any = ()
    _: KW_ONLY
    has_aux: bool = False
    sparsity: Any = None

    def __post_init__(self) -> None:
        if not callable(self.fun):
            raise TypeError(f"`fun` must be a function, got {self.fun!r}.")
        object.__setattr__(self, "args", self._function.args)
        object.__setattr__(self, "sparsity", as_sparsity(self.sparsity))

    def _pattern(self, x: PyTree) -> Pattern:
        return pattern_of(self, lambda own, x: own._residuals(x)[0], x)

    @property
    def _function(self) -> Objective:
        """The function with its bounds, to be checked, staged and called as an objective is."""
        bounds = getattr(self, "bounds", None)
        return Objective(self.fun, self.args, bounds=bounds, has_aux=self.has_aux)

    @abc.abstractmethod
    def _residuals(self, x: PyTree) -> tuple[jax.Array, PyTree]:
        """One real vector as long as the flat x, and the aux."""

    def _output(self, x: PyTree) -> tuple[PyTree, PyTree]:
        output, aux = self._function.call(x, None)
        output = jax.tree.map(jnp.asarray, output)
        for leaf in jax.tree.leaves(output):
            if not jnp.issubdtype(leaf.dtype, jnp.inexact):
                raise TypeError(f"`fun` must return floating-point arrays, got {leaf.dtype}.")
        return output, aux

    def evaluate(self, x: PyTree) -> tuple[jax.Array, PyTree]:
        residuals, aux = self._residuals(as_start(x))
        return jnp.sum(residuals**2) / 2, aux

    def violation(self, x: PyTree) -> jax.Array | float:
        """The most by which `x` breaks a bound."""
        return self._function.violation(x)

    def own_starts(self, count: int | None, key: jax.Array | None) -> PyTree:
        return self._function.own_starts(count, key)

    def started_at(self, x0: PyTree) -> Self:
        if not isinstance(self.fun, External):
            return self
        return replace(self, fun=self.fun.prepared(self._function.bounds, None, x0, *self.args))

    def linked(self) -> tuple[Self, list[Any]] | None:
        found = self._function.linked() if self.sparsity is None else None
        return found and (evolve(self, fun=found[0].fun, args=()), found[1])

    def staged(self, x: PyTree, batch_sizes: BatchSizes = (None,)) -> Self:
        staged: Any = self._function.staged(x)
        staged = replace(self, fun=staged.fun, args=staged.args)
        return replace(staged, sparsity=staged._pattern(x)) if self.sparsity == "auto" else staged


@spec
class Equations(SquareSystem):
    """Find an x with `fun(x, *args)` = 0.

    `value` is ½‖f‖², and `optimality` the largest |f|. Only a root is `CONVERGED`.

    Attributes:
        fun: A pure function that returns any pytree with as many numbers as x. A complex number
            counts as two.
        args: As in `Objective`.
        bounds: A `Bounds`. The function is never called outside them.
        has_aux: Whether the function returns `(output, aux)`.
        sparsity: A matrix with the pattern of the Jacobian, or `"auto"` to find it.
    """

    bounds: Bounds | None = None

    solver_name: ClassVar[str] = "Dogleg"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "bounds", self._function.bounds)

    def _residuals(self, x: PyTree) -> tuple[jax.Array, PyTree]:
        (output, aux), view = self._output(x), FlatView(x)
        count = FlatView(output).size if jax.tree.leaves(output) else 0
        if count != view.size:
            raise ValueError(
                f"`fun` returns {count} real numbers for {view.size} unknowns, but there must be "
                f"as many of each. Otherwise use `least_squares`.{_aux_hint(self, output)}"
            )
        return FlatView(output).ravel(output).astype(view.dtype), aux

    def conditions(self, near: Solution) -> Conditions:
        return RootConditions(self, near)


@spec
class FixedPoint(SquareSystem):
    """Find an x with `fun(x, *args)` = x. For f = `fun(x)` − x, its results are as in `Equations`.

    Attributes:
        fun: A pure function that returns a pytree shaped like x.
        args: As in `Objective`.
        has_aux: Whether the function returns `(output, aux)`.
    """

    solver_name: ClassVar[str] = "Anderson"

    def _image(self, x: PyTree) -> tuple[jax.Array, PyTree]:
        """The flat `fun(x)`, in the dtypes of x, and the aux."""
        output, aux = self._output(x)
        found, wanted = (jax.tree.map(_kind, tree) for tree in (output, x))
        if jax.tree.leaves(found) != jax.tree.leaves(wanted):
            raise ValueError(
                f"`fun` must return what is shaped like x, {wanted}, but it returned {found}."
                + _aux_hint(self, output)
            )
        pairs = zip(jax.tree.leaves(output), jax.tree.leaves(x), strict=True)
        return FlatView(x).ravel([leaf.astype(like.dtype) for leaf, like in pairs]), aux

    def _residuals(self, x: PyTree) -> tuple[jax.Array, PyTree]:
        image, aux = self._image(x)
        return FlatView(x).ravel(x) - image, aux

    def conditions(self, near: Solution) -> Conditions:
        return FixedPointConditions(self, near)


def _kind(leaf: jax.Array) -> str:
    return f"{'complex' if jnp.iscomplexobj(leaf) else 'real'}{list(leaf.shape)}"


def _aux_hint(problem: SquareSystem, output: PyTree) -> str:
    may_be_pair = isinstance(output, tuple) and len(output) == 2 and not problem.has_aux
    return " If it returns (output, aux), pass `has_aux=True`." * may_be_pair


class RootConditions(Conditions):
    """The equations themselves."""

    def __init__(self, problem: SquareSystem, near: Solution) -> None:
        self._problem, self._x, self._view = problem, near.x, FlatView(near.x)

    @property
    def unknowns(self) -> jax.Array:
        return self._view.ravel(self._x)

    def residual(self, z: jax.Array) -> jax.Array:
        return self._problem._residuals(self._view.unravel(z))[0]

    def preconditioner(self) -> Callable[[jax.Array, bool], jax.Array] | None:
        z, problem = constant(self.unknowns), self._problem
        if problem.sparsity is None or z.size <= LARGEST_DENSE:
            return None
        jacobian = constant(
            sparse_jacobian(lambda z: (self.residual(z), None), z, problem._pattern(self._x))[0]
        )
        return lambda rhs, transposed: solve_square(jacobian.T if transposed else jacobian, rhs)

    def linear_solve(self) -> LinearSolve:
        return solve_regular

    def solution(self, z: jax.Array) -> Solution:
        x = self._view.unravel(z)
        aux = self._problem._residuals(x)[1]
        return Solution(x=x, value=jnp.zeros((), z.dtype), aux=aux, multipliers=Multipliers())


class FixedPointConditions(RootConditions):
    def linear_solve(self) -> LinearSolve:
        return solve_near_identity


def check_system(solver: Any, problem: Any, *kinds: type) -> None:
    if not isinstance(problem, kinds):
        wanted = " or ".join(f"`{kind.__name__}`" for kind in kinds)
        found = f"`{type(problem).__name__}`" if isinstance(problem, Problem) else repr(problem)
        raise TypeError(
            f"`{type(solver).__name__}` takes {wanted}, not {found}. Leave out `solver` to get "
            "one that suits it."
        )
