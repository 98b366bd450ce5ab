"""A sum of squares, or of robust losses, to minimise."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.each import is_each
from jaxopt_lectures.core.flat import FlatView
from jaxopt_lectures.core.options import check_scalars
from jaxopt_lectures.core.problem import Conditions, Solution
from jaxopt_lectures.problems.function_problem import FunctionProblem
from jaxopt_lectures.problems.lagrangian import first_order_conditions
from jaxopt_lectures.problems.losses import Loss
from jaxopt_lectures.problems.stationarity import FitStationarity
from jaxopt_lectures.pytrees.records import PyTree, check_pytree, spec


@spec
class LeastSquares(FunctionProblem):
    """Minimise ½‖r‖² for r = `residuals(x, *args)`. Takes the keywords of `FunctionProblem` too.

    Attributes:
        residuals: A pure function that returns any pytree of arrays. A complex residual counts
            as two real ones.
        args: As in `Objective`.
        loss: One of `jl.losses`, to use in place of ½r² for each residual.
    """

    residuals: Callable[..., Any]
    args: Any = ()
    _: KW_ONLY
    loss: Loss | None = None

    _function_name: ClassVar[str] = "residuals"
    is_bounded_below: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.loss, Loss | None) or is_each(self.loss)):
            raise TypeError(
                "`loss` must be None, `losses.Huber(scale)`, `losses.SoftL1(scale)`, "
                f"`losses.Cauchy(scale)` or another `jl.extend.Loss`; got {self.loss!r}."
            )
        if self.loss is not None:
            check_pytree("loss", self.loss)

    def _function_and_args(self) -> tuple[Any, Any]:
        return self.residuals, self.args

    def conditions(self, near: Solution) -> Conditions:
        is_plain = not self._is_constrained and self.penalty is None
        return FitStationarity(self, near) if is_plain else first_order_conditions(self, near)

    def flat_residuals(self, x: PyTree, key: jax.Array | None = None) -> tuple[jax.Array, PyTree]:
        """The residuals at `x` as one real vector, and the aux."""
        output, aux = self._call(x, key)
        leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(output)]
        if not any(leaf.size for leaf in leaves):
            raise ValueError("`residuals` must return at least one number, but it returned none.")
        for leaf in leaves:
            if not jnp.issubdtype(leaf.dtype, jnp.inexact):
                raise TypeError(f"`residuals` must return floating-point arrays, got {leaf.dtype}.")
        return FlatView(leaves).ravel(leaves), aux

    def total(self, residuals: jax.Array) -> jax.Array:
        """The value without the prior, given the flat residuals."""
        if self.loss is None:
            return jnp.sum(residuals**2) / 2
        check_scalars("loss", self.loss)
        return jnp.sum(self.loss(residuals))

    def _cost(self, x: PyTree, key: jax.Array | None) -> tuple[jax.Array, PyTree]:
        residuals, aux = self.flat_residuals(x, key)
        return self.total(residuals), aux
