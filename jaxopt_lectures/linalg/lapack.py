"""The one way into library factorisations."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.custom_batching import custom_vmap, sequential_vmap

# Up to this order, routines written in `jax.numpy` match LAPACK, and a kernel can run them.
SMALL_ORDER = 16


def library_call(routine: Callable[..., Any], *operands: jax.Array) -> Any:
    """`routine(*operands)`, never batched on a CPU, where two batched LAPACK calls can deadlock."""
    unbatched = custom_vmap(routine)

    @unbatched.def_vmap
    def rule(size: int, is_mapped: list[bool], *operands: jax.Array) -> tuple[Any, Any]:
        # Under `jacfwd` only the tangents are mapped, and one factorisation serves them all.
        axes, is_batch = tuple(0 if own else None for own in is_mapped), any(is_mapped)
        found = (jax.vmap(sequential_vmap(routine), axes) if is_batch else routine)(*operands)
        return found, jax.tree.map(lambda _: is_batch, found)

    return lax.platform_dependent(*operands, cpu=unbatched, default=routine)
