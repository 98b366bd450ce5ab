"""A scalar function to minimise."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.function_problem import FunctionProblem, describe
from jaxopt_lectures.core.records import PyTree, spec


@spec
class Objective(FunctionProblem):
    """Minimise `fun(x, *args)` over a pytree `x`. Also takes `bounds`, `has_aux` and `autodiff`.

    Attributes:
        fun: A pure function that returns a real scalar.
        args: A tuple of further arguments; anything else counts as one argument. Arrays and
            floats in it can change without recompiling, and the rest is static.
    """

    fun: Callable[..., Any]
    args: Any = ()

    _function_name: ClassVar[str] = "fun"

    def _function_and_args(self) -> tuple[Any, Any]:
        return self.fun, self.args

    def evaluate(self, x: PyTree) -> tuple[jax.Array, PyTree]:
        output, aux = self._call(x)
        return _as_real_scalar(output), aux


def _as_real_scalar(output: Any) -> jax.Array:
    if not jax.tree_util.all_leaves([output]):
        hint = " If it returns (value, aux), pass `has_aux=True`." if output is not None else ""
        raise TypeError(f"`fun` must return a scalar, but it returned {describe(output)}.{hint}")
    value = jnp.asarray(output)
    if value.shape:
        raise ValueError(
            f"`fun` must return a scalar, but it returned an array of shape {value.shape}. "
            "Reduce it, for example with `jnp.sum`, or pass residuals to `LeastSquares`."
        )
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(f"`fun` must return a real floating-point scalar, got {value.dtype}.")
    return value.astype(value.dtype)  # Drops a weak type, which would change inside a loop.
