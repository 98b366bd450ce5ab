"""A NumPy function as a JAX function, with derivatives of any order."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxopt_lectures.core.box import Box
from jaxopt_lectures.core.each import first_solve, tables_as_arrays
from jaxopt_lectures.core.flat import FlatView, as_start, start_shapes
from jaxopt_lectures.linalg.products import matvec
from jaxopt_lectures.problems.bounds import Bounds
from jaxopt_lectures.problems.external import differences
from jaxopt_lectures.pytrees.host import on_host
from jaxopt_lectures.pytrees.records import PyTree, box, spec, unbox
from jaxopt_lectures.pytrees.trees import is_float, is_traced

# It takes the flat x, its two bounds, and the arrays among the other arguments.
HostFunction = Callable[..., np.ndarray]


def external(fun: Callable[..., Any], grad: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Make a function that JAX cannot trace usable as an objective, residuals or a model.

    Args:
        fun: `fun(x, *args)`, which gets NumPy arrays in float64, and returns a number or a pytree
            of arrays. It must give the same output for the same input.
        grad: Its derivative by x, with the same arguments: shaped like x, behind the axes of the
            output. By default, central differences that keep within the problem's bounds.
    """
    for name, function in {"fun": fun, "grad": fun if grad is None else grad}.items():
        if not callable(function):
            raise TypeError(f"`{name}` must be a function, got {function!r}.")
    return External(fun, grad)


@spec
class External:
    """See `external`. `_output` has the structure of what `fun` returns, and each leaf's kind."""

    fun: Callable[..., Any]
    grad: Callable[..., Any] | None
    _bounds: Bounds | None = None
    _output: Any = None

    def prepared(self, bounds: Bounds | None, like: PyTree, *args: Any) -> "External":
        """For a problem with these `bounds`, whose start and data are `args`. JAX must know the
        shape of the output. Unless it is `like` something known, one call shows it."""
        if self._output is not None:
            return self
        like = first_solve(like) if like is not None else self._trial(*first_solve((bounds, *args)))
        return dataclasses.replace(self, _bounds=bounds, _output=_layout(like))

    def _trial(self, bounds: Bounds | None, x: PyTree, *args: Any, **keywords: Any) -> PyTree:
        """Ones stand in for whatever is traced."""
        shapes = start_shapes(x)
        sides = (Bounds() if bounds is None or is_traced(bounds) else bounds).per_leaf(shapes)
        x, args, keywords = unbox(jax.tree.map(_stand_in, box((x, args, keywords))))
        leaves = zip(jax.tree.leaves(x), sides, strict=True)
        inside = [np.clip(np.asarray(leaf, float), *own) for leaf, own in leaves]
        with np.errstate(all="ignore"):
            return self.fun(jax.tree.unflatten(jax.tree.structure(x), inside), *args, **keywords)

    def __call__(self, x: PyTree, *args: Any, **keywords: Any) -> PyTree:
        if any(map(jnp.iscomplexobj, jax.tree.leaves(x))):
            raise TypeError(
                "`external` takes a real x. Give it the real and imaginary parts apart."
            )
        structure, kinds = self._output or _layout(self._trial(None, x, *args, **keywords))
        view = FlatView(x := as_start(x))
        limits = Box.of((self._bounds or Bounds()).per_leaf(x), x, view.dtype)
        data, others = jax.tree.flatten(box((args, keywords)))
        call = _HostCall(self.fun, self.grad, start_shapes(x), others, kinds)
        shapes = [
            jax.ShapeDtypeStruct(shape, jnp.result_type(view.dtype, 1j if is_complex else 1.0))
            for shape, is_complex in kinds
        ]
        output = FlatView(shapes)
        slopes = None if self.grad is None else call.derivative
        function = _differentiable(call.value, (output.size,), False, slopes)
        found = function(view.ravel(x), limits.lower, limits.upper, *map(jnp.asarray, data))
        return jax.tree.unflatten(structure, output.unravel(found))


@dataclasses.dataclass(frozen=True)
class _HostCall:
    """The user's functions as `HostFunction`s."""

    fun: Callable[..., Any]
    grad: Any
    x: PyTree
    others: Any
    kinds: tuple[tuple[tuple[int, ...], bool], ...]

    def _call(self, function: Callable[..., Any], vector: np.ndarray, data: Any) -> PyTree:
        likes, structure = jax.tree.flatten(self.x)
        parts = np.split(vector, np.cumsum([like.size for like in likes])[:-1])
        x = [_widened(part.reshape(like.shape)) for part, like in zip(parts, likes, strict=True)]
        args, keywords = unbox(self.others.unflatten(map(_widened, data)))
        return function(jax.tree.unflatten(structure, x), *args, **keywords)

    def value(self, vector: np.ndarray, _lower: Any, _upper: Any, *data: Any) -> np.ndarray:
        if not np.all(np.isfinite(vector)):  # A solve that has failed may still be stepped.
            return np.full(self._count, np.nan)
        leaves, parts = jax.tree.leaves(_as_arrays(self._call(self.fun, vector, data))), []
        found, wanted = list(map(np.shape, leaves)), [shape for shape, _ in self.kinds]
        if found != wanted:
            raise ValueError(f"`fun` must return the shapes {wanted} here, but returned {found}.")
        for leaf, (_, is_complex) in zip(leaves, self.kinds, strict=True):
            parts += [np.real(leaf), np.imag(leaf)] if is_complex else [leaf]
        return np.concatenate([np.ravel(1.0 * part) for part in parts])

    @property
    def _count(self) -> int:
        return sum(math.prod(shape) * (1 + is_complex) for shape, is_complex in self.kinds)

    def derivative(self, vector: np.ndarray, _lower: Any, _upper: Any, *data: Any) -> np.ndarray:
        if not np.all(np.isfinite(vector)):
            return np.full((self._count, vector.size), np.nan)
        if len(self.kinds) != 1:
            raise ValueError("With `grad`, `fun` must return one number or one array.")
        ((shape, is_complex),), found = self.kinds, self._call(self.grad, vector, data)
        structure: Any
        likes, structure = jax.tree.flatten(self.x)
        leaves = [found] if hasattr(found, "shape") else structure.flatten_up_to(found)
        wanted = [(*shape, *like.shape) for like in likes]
        if (shapes := list(map(np.shape, leaves))) not in (wanted, [(*shape, vector.size)]):
            raise ValueError(f"`grad` must return the shapes {wanted}, but returned {shapes}.")
        matrix = np.hstack([1.0 * np.reshape(leaf, (math.prod(shape), -1)) for leaf in leaves])
        return np.vstack([matrix.real, matrix.imag]) if is_complex else matrix


def _differentiable(
    evaluate: HostFunction, shape: tuple[int, ...], is_differenced: bool, by_x: Any = None
) -> Callable[..., jax.Array]:
    """`evaluate` in JAX. Its derivative is a product with a Jacobian that the host forms."""

    @jax.custom_jvp
    def function(*operands: jax.Array) -> jax.Array:
        return on_host(evaluate, jax.ShapeDtypeStruct(shape, operands[0].dtype), *operands)

    def jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
        change = jnp.zeros(shape, primals[0].dtype)
        for place, tangent in enumerate(tangents):
            if place in (1, 2) or isinstance(tangent, SymbolicZero) or not is_float(primals[place]):
                continue
            is_given = place == 0 and by_x is not None
            slopes = (
                by_x
                if is_given
                else functools.partial(_differenced, evaluate, is_differenced, place)
            )
            matrix = _differentiable(slopes, (*shape, tangent.size), not is_given)(*primals)
            moved = matvec(matrix.reshape(-1, tangent.size), tangent.ravel().astype(change.dtype))
            change += moved.reshape(shape)
        return function(*primals), change

    function.defjvp(jvp, symbolic_zeros=True)
    return function


def _differenced(
    evaluate: HostFunction, is_differenced: bool, place: int, *arrays: np.ndarray
) -> np.ndarray:
    """The Jacobian by the array at this `place`."""
    own = arrays[place]
    far = np.full(own.size, np.inf)
    lower, upper = (side.astype(float) for side in arrays[1:3]) if place == 0 else (-far, far)

    def of(vector: np.ndarray) -> np.ndarray:
        return evaluate(*arrays[:place], vector.reshape(own.shape), *arrays[place + 1 :])

    return differences.jacobian(of, own.astype(float).ravel(), lower, upper, is_differenced)


def _as_arrays(output: PyTree) -> PyTree:
    """A list of numbers is an array, as in SciPy."""
    return tables_as_arrays(output) if isinstance(output, list) else output


def _layout(output: PyTree) -> tuple[Any, Any]:
    if output is None:
        raise TypeError("`fun` must return numbers, but it returned None.")
    leaves, structure = jax.tree.flatten(_as_arrays(output))
    return structure, tuple((np.shape(leaf), bool(jnp.iscomplexobj(leaf))) for leaf in leaves)


def _widened(array: Any) -> Any:
    """A copy in double precision. A scalar becomes a NumPy number."""
    array = np.asarray(array)
    return array.astype(np.result_type(array, float) if array.dtype.kind in "fc" else array.dtype)[
        ()
    ]


def _stand_in(leaf: Any) -> Any:
    return _widened(np.ones(leaf.shape, leaf.dtype) if is_traced(leaf) else leaf)
