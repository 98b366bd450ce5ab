"""A scalar function to minimise."""

import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.each import Each, is_each
from jaxopt_lectures.core.options import check_choice
from jaxopt_lectures.core.problem import Problem
from jaxopt_lectures.core.records import PyTree, spec
from jaxopt_lectures.core.staging import stage


@spec
class Objective(Problem):
    """Minimise `fun(x, *args)` over a pytree `x`.

    Attributes:
        fun: A pure function that returns a real scalar.
        args: A tuple of further arguments; anything else counts as one argument. Arrays and
            floats in it can change without recompiling, and the rest is static.
        has_aux: Whether `fun` returns `(value, aux)`.
        autodiff: `"reverse"`, `"forward"`, or `"auto"`: reverse mode unless the function has a
            loop that only forward mode can differentiate.
    """

    fun: Callable[..., Any]
    args: Any = ()
    _: KW_ONLY
    has_aux: bool = False
    autodiff: Literal["auto", "reverse", "forward"] = "auto"

    def __post_init__(self) -> None:
        if not callable(self.fun):
            raise TypeError(f"`fun` must be a function, got {self.fun!r}.")
        check_choice("autodiff", self.autodiff, ("auto", "reverse", "forward"))
        if type(self.args.value if is_each(self.args) else self.args) is not tuple:
            object.__setattr__(self, "args", (self.args,))

    def staged(self, x: PyTree) -> Self:
        # `each` around the whole tuple is the same as `each` around every entry.
        args = tuple(map(Each, self.args.value)) if is_each(self.args) else self.args
        return dataclasses.replace(self, fun=stage(self.fun, x, *args), args=args)

    def evaluate(self, x: PyTree) -> tuple[jax.Array, PyTree]:
        output, aux = self.fun(x, *self.args), None
        if self.has_aux:
            if not (isinstance(output, tuple | list) and len(output) == 2):
                raise TypeError(
                    "With `has_aux=True`, `fun` must return a pair (value, aux), but it "
                    f"returned {_describe(output)}."
                )
            output, aux = output
        return _as_real_scalar(output), jax.tree.map(jnp.asarray, aux)


def _as_real_scalar(output: Any) -> jax.Array:
    if not jax.tree_util.all_leaves([output]):
        hint = " If it returns (value, aux), pass `has_aux=True`." if output is not None else ""
        raise TypeError(f"`fun` must return a scalar, but it returned {_describe(output)}.{hint}")
    value = jnp.asarray(output)
    if value.shape:
        raise ValueError(
            f"`fun` must return a scalar, but it returned an array of shape {value.shape}. "
            "Reduce it, for example with `jnp.sum`."
        )
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(f"`fun` must return a real floating-point scalar, got {value.dtype}.")
    return value.astype(value.dtype)  # Drops a weak type, which would change inside a loop.


def _describe(output: Any) -> str:
    return "None" if output is None else f"a {type(output).__name__}"
