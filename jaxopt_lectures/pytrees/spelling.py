"""Spells out a pytree's structure, in words that mean the same in any process."""

import dataclasses
import enum
import importlib
import inspect
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh
from jax.tree_util import PyTreeDef

from jaxopt_lectures.pytrees.records import Static, is_built_in

_PLAIN = (type(None), int, float, complex, str, bytes, np.generic, np.dtype, enum.Enum)
_CONTAINERS = {kind.__name__: kind for kind in (tuple, list, dict, type(None))}
_LIBRARIES = ("builtins", "numpy", "jax", "jaxlib")  # Their versions go with any spelling.


class Nameless(Exception):
    """It holds code of the user's that has not been traced, or an object that may."""


def spelled(value: Any) -> str:
    """Equal only for values that make this package compute the same. Raises `Nameless`."""
    if isinstance(value, _PLAIN):
        return f"{type(value).__name__}:{value!r}"
    if isinstance(value, tuple | list):
        return f"{type(value).__name__}({','.join(map(spelled, value))})"
    if isinstance(value, frozenset):
        return spelled(sorted(map(spelled, value)))
    if isinstance(value, Static):
        return spelled(value.value)
    if isinstance(value, PyTreeDef):
        return f"{_node(value)}[{','.join(map(spelled, value.children()))}]"
    if inspect.isclass(value) or inspect.isfunction(value):
        if (is_built_in(value) or _is_of_library(value)) and "<" not in value.__qualname__:
            return f"{value.__module__}:{value.__qualname__}"
    elif is_built_in(type(value)) and hasattr(type(value), "spelling"):
        return value.spelling
    elif _is_of_library(type(value)) and not (callable(value) or hasattr(value, "__array__")):
        if " at 0x" not in (text := repr(value)) and type(value).__module__ != "builtins":
            return text
    elif isinstance(value, AbstractMesh) or (isinstance(value, Mesh) and value.empty):
        return repr(value)
    raise Nameless(repr(type(value)))


def _is_of_library(kind: Any) -> bool:
    return kind.__module__.partition(".")[0] in _LIBRARIES


def _node(structure: PyTreeDef) -> str:
    if (found := structure.node_data()) is None:
        return "*"
    kind, data = found
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return spelled((kind.__module__, kind.__qualname__, kind._fields))
    return spelled((kind, data))


def nodes_of(structure: PyTreeDef) -> Iterator[tuple[str, Any]]:
    """The spelling of each of its nodes, with what makes another such node."""
    yield _node(structure), structure.node_data()
    for child in structure.children():
        yield from nodes_of(child)


def as_json(structure: PyTreeDef, known: dict[str, Any]) -> Any:
    """For `from_json`, given the same `known` nodes. Any other must be a plain container or one of
    this package's records, or else it raises `Nameless`."""
    name: Any = _node(structure)
    if name not in known:
        node: Any = structure.node_data() or (None, None)
        kind, data = node
        is_record = dataclasses.is_dataclass(kind) and data in (None, ())
        has_names = kind is dict and all(type(key) is str for key in data)
        if not (kind is None or is_record or has_names or data is None):
            raise Nameless(name)
        name = None if kind is None else [kind.__module__, kind.__qualname__, data]
        if name and not (kind in _CONTAINERS.values() or is_built_in(kind)):
            raise Nameless(name)
    return [name, *(as_json(child, known) for child in structure.children())]


def from_json(tree: Any, known: dict[str, Any]) -> PyTreeDef:
    name, *children = tree
    node = known[name] if isinstance(name, str) else None
    if isinstance(name, list):
        module, title, data = name
        kind = _CONTAINERS.get(title) or getattr(importlib.import_module(module), title)
        node = kind, data if kind is dict or data is None else ()
    parts = [from_json(child, known) for child in children]
    return PyTreeDef.from_node_data_and_children(jax.tree_util.default_registry, node, parts)
