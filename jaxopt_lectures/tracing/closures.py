"""Finds the float64 arrays behind a trace's constants, which JAX has already rounded."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxopt_lectures.core.data import blurred_integers, is_lost_in_float32, warn_if_blurred

_DEPTH = 3  # Of functions that call functions.


def unrounded(constants: Sequence[Any], function: Any) -> tuple[Any, ...]:
    """`constants`, with the original in place of any whose spread float32 has destroyed.

    This warns as the conversion of `args` does.
    """
    found = list(constants)
    if jax.enable_x64.value or not any(isinstance(c, np.ndarray) and c.size > 1 for c in found):
        return tuple(found)
    for name, array in dict(_named_arrays(function, _DEPTH)).items():
        for place, constant in enumerate(constants):
            if _is_rounded_from(constant, array):
                warn_if_blurred(f"`{name}`", array)
                if is_lost_in_float32(array) and np.array_equal(constant, array.astype(np.float32)):
                    found[place] = array
    return tuple(found)


def _is_rounded_from(constant: Any, array: np.ndarray) -> bool:
    """As far as a sample shows."""
    is_float = isinstance(constant, np.ndarray) and constant.dtype.kind == "f"
    if not (is_float and constant.shape == array.shape):
        return False
    step = -(-array.size // 64)
    with np.errstate(over="ignore"):
        return np.array_equal(constant.flat[::step], array.flat[::step].astype(np.float32))


def _named_arrays(function: Any, depth: int) -> Iterator[tuple[str, np.ndarray]]:
    for name, value in _variables(function):
        if type(value) is np.ndarray and value.dtype == np.float64 and value.size > 1:
            yield name, value
        elif blurred_integers(value) is not None:
            yield name, value.astype(float)
        elif depth > 1:
            yield from _named_arrays(value, depth - 1)


def _variables(function: Any) -> Iterator[tuple[str, Any]]:
    """What its code can reach by name."""
    if isinstance(function, functools.partial):
        yield from {"func": function.func, **function.keywords}.items()
        yield from ((f"args[{place}]", value) for place, value in enumerate(function.args))
    elif inspect.isfunction(function):
        code, scope = function.__code__, function.__globals__
        yield from ((name, scope[name]) for name in code.co_names if name in scope)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It has no value yet.
                yield name, cell.cell_contents
