"""Tells that a function cannot have changed, from all that its code can reach.

Whatever is not understood gives no snapshot, and such a function is traced at every call.
"""

import dis
import functools
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_MOST_OBJECTS, _MOST_BYTES = 256, 2**18  # Beyond these, looking would cost more than tracing.
_IMMUTABLE = {type(None), bool, int, float, complex, str, bytes, range, type(Ellipsis)}
_JITTED = type(jax.jit(abs))
_CONTAINERS = (tuple, list, dict)
_PURE_MODULES = ("jax", "optax", "numpy", "math")
# Names by which code may reach state that no snapshot shows.
_IMPURE = frozenset(
    """random load loadtxt genfromtxt fromfile fromregex memmap lib ctypeslib datetime64 config open
    input next eval exec globals locals vars getattr id __import__ __dict__ __globals__
    __closure__""".split()  # noqa: SIM905
)
_IN_PYTHON = 1 << 9  # The flag of a class that was made at run time.
# Special names of a class that have no say in what a function computes with one of its objects.
_HARMLESS = frozenset(
    f"__{name}__"
    for name in [
        "annotations",
        "call",
        "dataclass_fields",
        "dataclass_params",
        "delattr",
        "dict",
        "doc",
        "eq",
        "firstlineno",
        "hash",
        "init",
        "match_args",
        "module",
        "post_init",
        "replace",
        "repr",
        "setattr",
        "static_attributes",
        "weakref",
    ]
)


class Snapshot:
    """The `objects` that were reached, in order, and the `contents` of the mutable ones."""

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self.contents: list[Any] = []
        self._bytes = 0
        self._entered: dict[int, int] = {}
        self._classes: dict[type, None] = {}
        self._names = {"__call__": None}  # Of the attributes that the code may read.

    def is_same(self, other: "Snapshot | None") -> bool:
        """Each keeps its objects alive, so equal identities are the same objects."""
        is_alike = other is not None and self.contents == other.contents
        return is_alike and list(map(id, self.objects)) == list(map(id, other.objects))  # type: ignore[union-attr]

    def add(self, value: Any) -> bool:
        """Whether it is understood."""
        kind = type(value)
        self.objects.append(kind)
        if len(self.objects) > _MOST_OBJECTS:
            return False
        if kind in _IMMUTABLE or (kind not in _CONTAINERS and _is_pure(value)):
            self.objects.append(value)
            return True
        if kind in _CONTAINERS:
            self.contents.append(len(value))
            return all(map(self.add, [*value, *value.values()] if kind is dict else value))
        if kind is np.ndarray or isinstance(value, jax.Array):
            return self._add_array(value)
        if kind is functools.partial:
            return all(map(self.add, (value.func, value.args, value.keywords, vars(value))))
        if kind is types.FunctionType:
            return self._add_function(value)
        if kind is types.MethodType:
            return self.add(value.__func__) and self.add(value.__self__)
        if kind in (property, staticmethod):
            return self.add(value.fget if kind is property else value.__func__)
        return _is_plain_class(kind) and self._add_object(value)

    def _is_new(self, value: Any) -> bool:
        self.contents.append(place := self._entered.get(id(value)))
        self._entered.setdefault(id(value), len(self._entered))
        return place is None

    def _add_object(self, value: Any) -> bool:
        self._classes.update(dict.fromkeys(type(value).__mro__[:-1]))
        return not self._is_new(value) or self.add(vars(value))

    def add_classes(self) -> bool:
        """Whatever the code may read from the classes of its objects, such as their methods."""
        done: set[tuple[type, str]] = set()
        while waiting := [
            (kind, name)
            for kind in self._classes
            for name in vars(kind)
            if name in self._names and (kind, name) not in done
        ]:
            done.update(waiting)
            self.contents.append(waiting)
            if not all(self.add(vars(kind)[name]) for kind, name in waiting):
                return False
        return True

    def _add_array(self, array: Any) -> bool:
        if isinstance(array, jax.core.Tracer) or array.dtype == object:
            return False
        self._bytes += array.size * array.dtype.itemsize
        if self._bytes > _MOST_BYTES:
            return False
        if isinstance(array, np.ndarray):
            self.contents.append((array.shape, array.dtype, array.tobytes()))
        else:
            self.objects.append(array)
        return True

    def _add_function(self, function: types.FunctionType) -> bool:
        if not self._is_new(function):
            return True
        self._names.update(dict.fromkeys(_attributes_of(function.__code__)))
        self.objects.append(function.__code__)
        scope = function.__globals__
        if (names := _globals_of(function.__code__)) is None:
            return False
        self.contents.append(found := [name for name in names if name in scope])
        try:
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError:  # One has not been assigned yet.
            return False
        own = function.__defaults__, function.__kwdefaults__, vars(function) or None
        return all(map(self.add, (*cells, *map(scope.get, found), *own)))


def snapshot(function: Any) -> Snapshot | None:
    found = Snapshot()
    return found if found.add(function) and found.add_classes() else None


def _is_plain_class(kind: type) -> bool:
    """Whether its objects hold all their state as attributes, and have no operators."""
    return kind is not object and all(
        own.__flags__ & _IN_PYTHON
        and type(own) is type
        and own.__dictoffset__
        and all(name in _HARMLESS or name[:2] != "__" for name in vars(own))
        for own in kind.__mro__[:-1]
    )


@functools.lru_cache(maxsize=256)
def _attributes_of(code: types.CodeType) -> tuple[str, ...]:
    inner = (own for own in code.co_consts if isinstance(own, types.CodeType))
    return sum(map(_attributes_of, inner), code.co_names)


def _is_pure(value: Any) -> bool:
    """Whether it is a constant, a module or a function of JAX, optax, NumPy or `math`."""
    if isinstance(value, np.ufunc | jnp.ufunc):
        name = getattr(value, "__name__", "")
        return any(getattr(library, name, None) is value for library in (np, jnp))
    if isinstance(value, _JITTED):  # One of the user's changes when JAX forgets it.
        return _is_pure(getattr(value, "__wrapped__", None))
    if isinstance(value, types.BuiltinFunctionType):
        return isinstance(value.__self__, types.ModuleType) and _is_pure(value.__self__)
    if isinstance(value, types.ModuleType):
        name = value.__name__
    elif isinstance(value, types.FunctionType) and not value.__closure__:
        name = f"{value.__globals__.get('__name__')}.{value.__name__}"
    else:
        return isinstance(value, np.number | np.bool_ | np.dtype)
    parts = name.split(".")
    return parts[0] in _PURE_MODULES and _IMPURE.isdisjoint(parts)


@functools.lru_cache(maxsize=256)
def _globals_of(code: types.CodeType) -> tuple[str, ...] | None:
    """Those that it reads; None if it may reach more."""
    steps = list(dis.get_instructions(code))
    if not _IMPURE.isdisjoint(code.co_names) or any("IMPORT" in step.opname for step in steps):
        return None
    names = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    for inner in (own for own in code.co_consts if isinstance(own, types.CodeType)):
        if (found := _globals_of(inner)) is None:
            return None
        names += found
    return tuple(dict.fromkeys(names))
