"""A pytree of real or complex arrays, seen as one real vector."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lectures.pytrees.records import PyTree


def start_shapes(x0: PyTree, name: str = "x0") -> PyTree:
    """The shapes and dtypes that solvers give `x0`: its own, with integers made floats."""

    def shape_of(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
        numeric = isinstance(leaf, int | float | complex) or (
            hasattr(leaf, "dtype")
            and hasattr(leaf, "shape")
            and isinstance(leaf.dtype, np.dtype)
            and (leaf.dtype.kind in "fiub" or jnp.issubdtype(leaf.dtype, jnp.number))
        )
        if not numeric:
            raise TypeError(
                f"`{name}{jax.tree_util.keystr(path)}` must be a number or an array of numbers, "
                f"got {leaf!r}. Pass whatever is not optimised through `args`."
            )
        return _as_inexact(getattr(leaf, "shape", ()), jnp.result_type(leaf), jax.enable_x64.value)

    is_plain = type(x0) is np.ndarray or isinstance(x0, jax.Array)
    shapes = shape_of((), x0) if is_plain else jax.tree.map_with_path(shape_of, x0)
    if not any(leaf.size for leaf in jax.tree.leaves(shapes)):
        raise ValueError(f"`{name}` holds no numbers, so there is nothing to optimise.")
    return shapes


@functools.lru_cache(maxsize=256)
def _as_inexact(shape: tuple[int, ...], dtype: np.dtype, has_x64: bool) -> jax.ShapeDtypeStruct:
    default = np.float64 if has_x64 else np.float32
    return jax.ShapeDtypeStruct(shape, dtype if jnp.issubdtype(dtype, jnp.inexact) else default)


def as_start(x0: PyTree) -> PyTree:
    """`x0` as arrays with the dtypes of `start_shapes`."""
    return jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), x0, start_shapes(x0))


class FlatView:
    """Converts between pytrees like `x` and real vectors; a complex number takes two entries.

    Attributes:
        size: The length of the vector.
        dtype: The vector's dtype: the widest among the leaves, and at least float32.
        eps: The machine epsilon of the coarsest leaf.
    """

    def __init__(self, x: PyTree) -> None:
        leaves, self._structure = jax.tree.flatten(x)
        self._layout = [(leaf.shape, leaf.dtype) for leaf in leaves]
        formats = [jnp.finfo(leaf.dtype) for leaf in leaves]
        self.size = sum(leaf.size * (1 + _is_complex(leaf.dtype)) for leaf in leaves)
        self.dtype = np.dtype("float64" if any(f.bits == 64 for f in formats) else "float32")
        self.eps = max(float(f.eps) for f in formats)

    def ravel(self, x: PyTree) -> jax.Array:
        parts = []
        for leaf in jax.tree.leaves(x):
            parts += [leaf.real, leaf.imag] if _is_complex(leaf.dtype) else [leaf]
        return jnp.concatenate([part.astype(self.dtype).ravel() for part in parts])

    def unravel(self, vector: jax.Array) -> PyTree:
        leaves, end = [], 0
        for shape, dtype in self._layout:
            parts = []
            for _ in range(1 + _is_complex(dtype)):
                begin, end = end, end + math.prod(shape)
                parts.append(vector[begin:end].reshape(shape).astype(jnp.finfo(dtype).dtype))
            leaves.append(lax.complex(*parts) if _is_complex(dtype) else parts[0])
        return jax.tree.unflatten(self._structure, leaves)


def _is_complex(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.complexfloating))
