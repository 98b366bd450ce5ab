"""Frozen dataclasses that are pytrees: `record` for states, `spec` for problems and solvers."""

import dataclasses
import functools
import inspect
from typing import Any, TypeAlias, TypeVar, dataclass_transform

import jax
import numpy as np

PyTree: TypeAlias = Any
Scalar: TypeAlias = float | jax.Array
T = TypeVar("T")

_LEAF_TYPES = (np.ndarray, float, np.number, np.bool_, complex, jax.ShapeDtypeStruct, jax.Array)


@dataclass_transform(frozen_default=True, eq_default=False, kw_only_default=True)
def record(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and a pytree, for a state or a memory.

    Its fields are given by keyword, and all hold arrays, or pytrees of them.
    """
    return jax.tree_util.register_dataclass(_frozen(cls, kw_only=True))


def _frozen(cls: Any, kw_only: bool) -> Any:
    """All share one `repr`. Compiling one for each would be a tenth of the package's import."""
    cls.__repr__ = vars(cls).get("__repr__", _with_fields)
    return dataclasses.dataclass(cls, frozen=True, eq=False, repr=False, kw_only=kw_only)


def _with_fields(self: Any) -> str:
    names = [field.name for field in dataclasses.fields(self) if field.repr]
    return f"{type(self).__qualname__}({', '.join(f'{n}={getattr(self, n)!r}' for n in names)})"


@jax.tree_util.register_static
class Static:
    """Holds a value in a pytree's structure, so that changing it recompiles."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            hash(value)
            self._key = (type(value), value)  # The type keeps 1 apart from True.
        except TypeError:
            self._key = (type(value), id(value))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __repr__(self) -> str:
        return f"Static({self.value!r})"


def box(tree: PyTree) -> PyTree:
    """Wrap in `Static` every leaf that is neither an array nor a float."""
    kind = type(tree)  # The common cases come first, since every call flattens many specs.
    if tree is None or kind in _SPECS or isinstance(tree, _LEAF_TYPES):
        return tree
    if kind is tuple:
        return tuple(map(box, tree))
    if kind in _PLAIN:
        return _static(tree)
    if kind is Static:
        return tree
    if jax.tree_util.all_leaves([tree]):
        return Static(tree)
    return jax.tree.map(box, tree, is_leaf=_is_spec)


def unbox(tree: PyTree) -> PyTree:
    """Undo `box`."""
    kind = type(tree)
    if kind is Static:
        return tree.value
    if kind is tuple:
        return tuple(map(unbox, tree))
    if tree is None or kind in _SPECS or jax.tree_util.all_leaves([tree]):
        return tree
    return jax.tree.map(unbox, tree, is_leaf=lambda node: type(node) is Static or _is_spec(node))


def _is_immutable(field: Any) -> bool:
    """Whether its structure is. A list or a dict may be changed after a spec has taken it."""
    if field is None or type(field) in _SPECS or isinstance(field, _PLAIN + _LEAF_TYPES):
        return True
    return all(map(_is_immutable, field)) if type(field) is tuple else inspect.isfunction(field)


def evolve(part: T, **fields: Any) -> T:
    """`dataclasses.replace` for a spec, without its constructor's checks and conversions."""
    new = object.__new__(type(part))
    names, known = _SPECS[type(part)], vars(part)
    vars(new).update(zip(names, map(part.__getattribute__, names), strict=True), **fields)
    if "_children" in known and all(map(_is_immutable, fields.values())):
        children = vars(new)["_children"] = list(known["_children"])
        for name, value in fields.items():
            children[names.index(name)] = box(value)
    return new


_PLAIN = (bool, int, str)
_static = functools.lru_cache(maxsize=256, typed=True)(Static)
_SPECS: dict[type, list[str]] = {}  # With the names of their fields.


def _is_spec(node: Any) -> bool:
    return type(node) in _SPECS


@dataclass_transform(frozen_default=True, eq_default=False)
def spec(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and a pytree, for a problem, a solver or a part of one.

    Its arrays and floats are leaves: they can change without recompiling, be wrapped in `each` and
    be differentiated. Everything else, such as an int, a string or a function, is static.
    """
    frozen = _frozen(cls, kw_only=False)
    names = [field.name for field in dataclasses.fields(frozen)]
    keys = [jax.tree_util.GetAttrKey(name) for name in names]

    def flatten(self: Any) -> tuple[PyTree, None]:
        if "_children" in vars(self):
            return self._children, None
        fields = [getattr(self, name) for name in names]
        children = [None if own is None else box(own) for own in fields]
        if all(map(_is_immutable, [own for own in fields if own is not None])):
            vars(self)["_children"] = children
        return children, None

    def flatten_with_keys(self: Any) -> tuple[PyTree, None]:
        return list(zip(keys, flatten(self)[0], strict=True)), None

    def unflatten(_: None, children: PyTree) -> T:
        # JAX rebuilds pytrees around placeholders and axis numbers. Skipping the constructor
        # spares them its checks, and remembering them keeps them leaves.
        self = object.__new__(frozen)
        children = tuple(children)
        vars(self).update(zip(names, unbox(children), strict=True), _children=children)
        return self

    jax.tree_util.register_pytree_with_keys(frozen, flatten_with_keys, unflatten, flatten)
    _SPECS[frozen] = names
    return frozen


def is_built_in(cls: Any) -> bool:
    return cls.__module__.partition(".")[0] == __name__.partition(".")[0]


def check_pytree(name: str, part: Any) -> None:
    """Refuse a user's class that JAX cannot see into: its numbers would have no derivative, and a
    change of them would go unnoticed."""
    if jax.tree_util.all_leaves([part]):
        raise TypeError(
            f"`{name}` is a `{type(part).__name__}`, which is not a pytree. Put `@jl.extend.spec` "
            "on that class, even if it adds no fields."
        )
