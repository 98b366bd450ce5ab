"""Trees as arrays of their nodes in prefix order, so that one compiled program serves them all."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.pytrees.trees import get_row, set_row


def spans_of(change: jax.Array) -> jax.Array:
    """The size of the subtree at each node, where `change` is its number of operands less one."""
    balance, places = jnp.cumsum(change), jnp.arange(len(change), dtype=jnp.int32)
    closes = (balance < (balance - change)[:, None]) & (places >= places[:, None])
    return jnp.min(jnp.where(closes, places, len(change)), axis=1) - places + 1


def spliced(a: Any, hole: Any, b: Any, piece: Any) -> Any:
    """`a` with `piece` of `b` in place of its `hole`. Each is a start and a size. Zeros pad it."""
    length = len(jax.tree.leaves(a)[0])
    places = jnp.arange(length, dtype=jnp.int32)
    after = jnp.where(places < hole[0], places, jnp.minimum(places - piece[1] + hole[1], length))
    inside = (places >= hole[0]) & (places < hole[0] + piece[1])
    source = jnp.where(inside, length + 1 + piece[0] + places - hole[0], after)
    return jax.tree.map(
        lambda p, q: jnp.concatenate([p, jnp.zeros(1, p.dtype), q]).at[source].get(mode="clip"),
        a,
        b,
    )


def run_prefix(
    arities: jax.Array,
    size: jax.Array | int,
    apply: Callable[[jax.Array, Sequence[jax.Array]], jax.Array],
    blank: jax.Array,
    most_operands: int,
    depth: int,
) -> jax.Array:
    """The value of the root, from the first `size` nodes, the last first.

    Args:
        arities: Each node's number of operands. A node past the end of the tree has one, and must
            hand it on.
        size: With an int the loop has reverse derivatives; with an array it is shorter.
        apply: The value of the node at an index, given the values on top of the stack.
        blank: Zeros shaped like a value.
        most_operands: How many values `apply` needs.
        depth: The most values that the stack will hold.
    """

    def step(done: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        top, stack, height = carry
        index = size - 1 - done
        # The top is kept apart. Storing it always is harmless, and needed if a leaf follows.
        stack = set_row(stack, height, top)
        rest = [get_row(stack, jnp.maximum(height - k, 0)) for k in range(1, most_operands)]
        return apply(index, [top, *rest]), stack, height + 1 - get_row(arities, index)

    start = (blank, jnp.zeros((depth + 1, *blank.shape), blank.dtype), jnp.int32(0))
    return lax.fori_loop(0, size, step, start)[0]
