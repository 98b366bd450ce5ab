"""Decides whether two traces of a function compute the same thing.

A jaxpr's text will not do: it rounds literals and leaves out the constants of nested calls.
"""

import dataclasses
import hashlib
import itertools
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxopt_lectures.pytrees.records import Static
from jaxopt_lectures.pytrees.trees import is_float, is_key
from jaxopt_lectures.tracing.closures import check_inner_constants
from jaxopt_lectures.tracing.quirks import is_python_code, open_jaxpr, with_constants_as_arguments


@dataclasses.dataclass
class Fingerprint:
    """Equal keys mean equal computations, apart from what the flags report.

    Attributes:
        has_callback: The jaxpr holds Python code, which cannot be compared.
        has_rule: It holds a custom derivative, which only differentiating shows.
        rule_captures: A function with a custom derivative closes over an array. Its rule is
            traced later and keeps the value that it finds then.
        may_change: A function inside it closes over a NumPy array, which JAX does not copy.
    """

    key: Hashable = ()
    has_callback: bool = False
    has_rule: bool = False
    rule_captures: bool = False
    may_change: bool = False


# The jaxprs of jitted functions recur from trace to trace, and may hold large constants.
_KNOWN: weakref.WeakKeyDictionary[Any, Fingerprint] = weakref.WeakKeyDictionary()


def fingerprint(jaxpr: Jaxpr) -> Fingerprint:
    """Describe `jaxpr`, leaving out the values of its own constants."""
    found = Fingerprint()
    numbers: dict[Any, int] = {}

    def atom(var: Any) -> Hashable:
        if isinstance(var, Literal):
            return var.aval, array_key(var.val)
        return var.aval, numbers.setdefault(var, len(numbers))

    parts: list[Hashable] = [tuple(map(atom, [*jaxpr.constvars, *jaxpr.invars]))]
    for eqn in jaxpr.eqns:
        is_rule = eqn.primitive.name.startswith(("custom_jvp", "custom_vjp"))
        found.has_rule |= is_rule
        if eqn.primitive.name.startswith("custom_") and eqn.params.get("num_consts"):
            found.rule_captures = True
        parameters = tuple(
            (name, _parameter(value, found))
            for name, value in eqn.params.items()
            if not (is_rule and is_python_code(value))
        )
        parts.append((eqn.primitive, parameters, tuple(map(atom, [*eqn.invars, *eqn.outvars]))))
    found.key = (*parts, tuple(map(atom, jaxpr.outvars)))
    return found


def derivative_key(jaxpr: Jaxpr, order: int = 1) -> Hashable | None:
    """What its custom derivatives of this order compute, or None if that cannot be told."""
    kinds = [var.aval for var in jaxpr.invars]
    is_real = [hasattr(kind, "dtype") and is_float(kind) for kind in kinds]

    def pulled_back(*operands: Any) -> Any:
        def function(*floats: Any) -> Any:
            given = iter(floats)
            merged = [next(given) if own else x for own, x in zip(is_real, operands, strict=True)]
            return list(filter(is_float, jax.core.eval_jaxpr(jaxpr, (), *merged)))

        outputs, pull_back = jax.vjp(function, *itertools.compress(operands, is_real))
        return pull_back(outputs)

    try:
        closed = jax.make_jaxpr(pulled_back)(*kinds)
    except Exception:  # The solve may never need this derivative.
        return None
    if order > 1:
        return derivative_key(with_constants_as_arguments(closed.jaxpr), order - 1), tuple(
            map(array_key, closed.consts)
        )
    found = fingerprint(closed.jaxpr)
    return None if found.has_callback else (found.key, tuple(map(array_key, closed.consts)))


def _parameter(value: Any, found: Fingerprint) -> Hashable:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        if value not in _KNOWN or _KNOWN[value].may_change:
            jaxpr, consts = open_jaxpr(value)
            if value not in _KNOWN:
                check_inner_constants(jaxpr, consts)
            inner = fingerprint(jaxpr)
            inner.may_change |= not all(isinstance(own, jax.Array) for own in consts)
            inner.key = (inner.key, tuple(map(array_key, consts)))
            _KNOWN[value] = inner
        found.has_callback |= _KNOWN[value].has_callback
        found.has_rule |= _KNOWN[value].has_rule
        found.rule_captures |= _KNOWN[value].rule_captures
        found.may_change |= _KNOWN[value].may_change
        return _KNOWN[value].key
    if isinstance(value, tuple | list):
        return tuple(_parameter(item, found) for item in value)
    if isinstance(value, np.ndarray | jax.Array):
        return array_key(value)
    if is_python_code(value):
        found.has_callback = True
        return None
    return Static(value)


def array_key(value: Any) -> Hashable:
    """A key that two arrays share only if they hold the same values."""
    if isinstance(value, jax.core.Tracer):
        return Static(value)
    if is_key(value):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
