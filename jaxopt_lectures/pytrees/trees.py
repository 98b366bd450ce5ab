"""Control flow and small operations on whole pytrees."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend.core import get_opaque_trace_state

from jaxopt_lectures.pytrees.records import PyTree

T = TypeVar("T")

with jax.core.eval_context():  # This module may be imported under `jit`.
    _EAGER = get_opaque_trace_state()


def select(condition: jax.Array, if_true: T, if_false: T) -> T:
    """One of two like pytrees, both already computed, by a scalar `condition`."""

    def choose(a: Any, b: Any) -> jax.Array:
        return a if a is b and isinstance(a, jax.Array) else jnp.where(condition, a, b)

    return jax.tree.map(choose, if_true, if_false)


def add(a: T, b: T) -> T:
    return jax.tree.map(jnp.add, a, b)


def when(condition: jax.Array, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if `condition` holds. Unlike `cond`, `vmap` skips it when no lane needs it."""
    return lax.while_loop(
        lambda carry: carry[0], lambda _: (jnp.array(False), compute()), (condition, otherwise)
    )[1]


def if_in_any_lane(condition: jax.Array, compute: Callable[[], T], otherwise: T) -> T:
    """As `when`, with derivatives in both modes."""
    return lax.cond(
        in_any_lane(condition), lambda: select(condition, compute(), otherwise), lambda: otherwise
    )


def seldom(condition: jax.Array, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if `condition` holds, for small work. A CPU skips it, which shortens a step's
    chain of dependent operations. On an accelerator a branch would cost more than the work."""
    if jax.default_backend() != "cpu":
        return select(condition, compute(), otherwise)
    return lax.cond(condition, compute, lambda: otherwise)


def apart(function: Callable[[jax.Array], jax.Array], array: jax.Array) -> jax.Array:
    """`function(array)`, stored. XLA would otherwise compute it anew inside each consumer, where
    it may not vectorise. On a CPU only control flow prevents that."""
    always = (array[(0,) * array.ndim] != 0).astype(jnp.int32) <= 1
    return lax.cond(always, function, lambda _: blank(jax.eval_shape(function, array)), array)


@custom_vmap
def in_any_lane(flag: jax.Array) -> jax.Array:
    """`flag`, or under `vmap` whether it holds anywhere. A `cond` on this takes just one branch,
    so the branch for True must suit every lane. Unlike `when`, it has derivatives."""
    return flag


@in_any_lane.def_vmap
def _in_any_lane(size: int, batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return in_any_lane(jnp.any(flags)), False


def blank(shapes: PyTree, *leading: int) -> PyTree:
    """Zeros shaped like `shapes`, behind the axes `leading`."""
    return jax.tree.map(lambda leaf: jnp.zeros((*leading, *leaf.shape), leaf.dtype), shapes)


def are_alike(a: PyTree, b: PyTree) -> bool:
    """Whether they have the same structure, shapes and dtypes."""

    def layout(tree: PyTree) -> list[Any]:
        leaves, structure = jax.tree.flatten(tree)
        return [structure, *((jnp.shape(leaf), jax.typeof(leaf).dtype) for leaf in leaves)]

    return layout(a) == layout(b)


def is_key(array: PyTree) -> bool:
    return hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def typed_like(tree: PyTree, model: PyTree) -> PyTree:
    """`tree` with the dtypes of `model`, none of them weak."""

    def cast(leaf: Any, like: Any) -> jax.Array:
        return leaf if is_key(leaf) else jnp.asarray(leaf).astype(jnp.result_type(like))

    return jax.tree.map(cast, tree, model)


def is_float(array: PyTree) -> bool:
    """Whether `array` is real or complex, and so can have a derivative."""
    return not is_key(array) and bool(jnp.issubdtype(jnp.result_type(array), jnp.inexact))


def is_eager() -> bool:
    """Whether this code runs under none of JAX's transformations."""
    return get_opaque_trace_state() == _EAGER


def is_traced(tree: PyTree) -> bool:
    leaves = () if is_eager() else jax.tree.leaves(tree)
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)


def constant(tree: T) -> T:
    """`stop_gradient`, which leaves alone whatever is not being traced."""
    if not is_traced(tree):
        return tree
    return jax.tree.map(lambda leaf: lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)


@jax.custom_jvp
def with_derivative_of(old: T, new: T) -> T:
    """`new`, whose leaves have the derivatives of those of `old`."""
    return new


with_derivative_of.defjvp(lambda trees, changes: (with_derivative_of(*trees), changes[0]))


def set_row(table: T, index: jax.Array, row: PyTree) -> T:
    """Replace entry `index` of every leaf. Unlike `.at[].set`, this needs no scatter."""
    return jax.tree.map(
        lambda rows, new: lax.dynamic_update_index_in_dim(
            rows, new, index, 0, allow_negative_indices=False
        ),
        table,
        row,
    )


def get_row(table: T, index: jax.Array) -> T:
    """Entry `index` of every leaf."""
    return jax.tree.map(
        lambda rows: lax.dynamic_index_in_dim(
            rows, index, keepdims=False, allow_negative_indices=False
        ),
        table,
    )


def with_leaf(tree: T, place: int, change: Callable[[jax.Array], jax.Array]) -> T:
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(
        structure, [*leaves[:place], change(leaves[place]), *leaves[place + 1 :]]
    )


def bytes_in(tree: PyTree) -> int:
    shapes = map(shape_of_bits, jax.tree.leaves(tree))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in shapes if hasattr(leaf, "dtype"))


# NumPy cannot hold random keys, so they travel as their bits.


def key_type(leaf: Any) -> Any:
    return leaf.dtype if is_key(leaf) else None


def bits_of(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def shape_of_bits(shape: Any) -> Any:
    return jax.eval_shape(bits_of, shape) if is_key(shape) else shape


def from_bits(bits: jax.Array, key_type: Any) -> jax.Array:
    return bits if key_type is None else jax.random.wrap_key_data(bits, dtype=key_type)


def leaf_names(name: str, tree: PyTree) -> list[str]:
    """Each leaf's path from `name`, as in `x['a'][0]`."""
    return [name + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]
