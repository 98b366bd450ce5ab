"""A scalar function to minimise."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.options import check_floating
from jaxopt_lectures.core.problem import Conditions, Solution
from jaxopt_lectures.problems.function_problem import FunctionProblem, describe
from jaxopt_lectures.problems.sparsity.option import as_sparsity
from jaxopt_lectures.pytrees.records import PyTree, spec


@spec
class Objective(FunctionProblem):
    """Minimise `fun(x, *args)` over a pytree `x`. Takes the keywords of `FunctionProblem` too.

    Attributes:
        fun: A pure function that returns a real scalar; or None, for `ask` and `tell`.
        args: A tuple of further arguments; anything else counts as one argument. Arrays and
            floats in it can change without recompiling, and the rest is static.
        sparsity: `"auto"`, or a matrix with the pattern of the Lagrangian's Hessian, above those of
            the Jacobians of `eq` and `ineq`. The default solver is then `Barrier`.
    """

    fun: Callable[..., Any] | None
    args: Any = ()
    _: KW_ONLY
    sparsity: Any = None

    _function_name: ClassVar[str] = "fun"
    _may_be_outside: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "sparsity", as_sparsity(self.sparsity))

    @property
    def kkt_sparsity(self) -> Any:
        return self.sparsity

    def conditions(self, near: Solution) -> Conditions:
        from jaxopt_lectures.problems.lagrangian import first_order_conditions

        return first_order_conditions(self, near)

    def _function_and_args(self) -> tuple[Any, Any]:
        return self.fun, self.args

    def _output_like(self, x: PyTree) -> PyTree:
        return None if self.has_aux else 0.0

    def _cost(self, x: PyTree, key: jax.Array | None) -> tuple[jax.Array, PyTree]:
        output, aux = self.call(x, key)
        hint = "Reduce it, for example with `jnp.sum`, or pass residuals to `LeastSquares`."
        # A count is fine without derivatives, which refuse it unless other terms hide it.
        may_count = self.prior is None and not self.is_constrained
        return as_real_scalar("fun", output, hint, may_count), aux


def as_real_scalar(name: str, output: Any, if_array: str, may_count: bool = False) -> jax.Array:
    """The `output` of the function `name`, checked."""
    if not jax.tree_util.all_leaves([output]):
        hint = " If it returns (value, aux), pass `has_aux=True`." if output is not None else ""
        raise TypeError(f"`{name}` must return a scalar, but it returned {describe(output)}.{hint}")
    value = jnp.asarray(output)
    if value.shape:
        raise ValueError(
            f"`{name}` must return a scalar, but it returned an array of shape {value.shape}. "
            + if_array
        )
    if not may_count or jnp.iscomplexobj(value):
        check_floating(name, value)
    return value.astype(value.dtype)  # Drops a weak type, which would change inside a loop.
