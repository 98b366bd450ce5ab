"""Leaves a function to XLA, in such a way that it cannot hang there."""

from collections.abc import Callable
from typing import Any

import jax

from jaxopt_lectures.compiler.calls import primitive
from jaxopt_lectures.compiler.footprint import footprint
from jaxopt_lectures.compiler.kernels import NO_KERNEL
from jaxopt_lectures.tracing.quirks import open_jaxpr, setting, with_constants_as_arguments
from jaxopt_lectures.tracing.unbatching import may_call_lapack


def on_xla(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`. Its calls of LAPACK are unbatched when it is lowered, since only then
    has every `vmap` and derivative around it been applied."""
    if setting("jax_disable_jit"):
        return function(*arguments)
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    jaxpr, constants = open_jaxpr(closed)
    operands = jax.tree.leaves(arguments)
    if may_call_lapack(footprint(closed).primitives):
        operands = [*constants, *operands]
        closed = jax.extend.core.ClosedJaxpr(with_constants_as_arguments(jaxpr), ())
        found = primitive.call(closed, operands, [False] * len(operands), NO_KERNEL)
    else:
        found = jax.core.eval_jaxpr(jaxpr, constants, *operands)
    return jax.tree.unflatten(jax.tree.structure(shapes), found)
