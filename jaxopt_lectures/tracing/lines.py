"""Finds the line of the user's code that an equation came from."""

import os
import pathlib
import sysconfig
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxopt_lectures.tracing.quirks import open_jaxpr, with_equations

_OWN = tuple(
    str(pathlib.Path(path).parents[k]) + os.sep for path, k in ((__file__, 1), (jax.__file__, 0))
)
_LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


def users_line(path: Sequence[JaxprEqn]) -> str:
    """For the last of these equations, each of which lies within the one before. If only a library
    has one, it is that library's; if the solver's own code made it, there is none."""
    for skipped in (_OWN + _LIBRARIES, _OWN):
        for eqn in reversed(path):
            for frame in getattr(eqn.source_info.traceback, "frames", ()):
                if frame.file_name.startswith(_OWN[0]):
                    break  # What lies beyond is the call of the solver.
                if not frame.file_name.startswith(skipped):
                    return f"{frame.file_name}:{frame.line_num}"
    return ""


def with_callers_line(closed: Any, call: JaxprEqn) -> Any:
    """The jaxpr of a `call` that is to be inlined. A library's takes the call's line."""
    jaxpr = open_jaxpr(closed)[0]
    if not (jaxpr.debug_info.func_filename or "").startswith(_OWN + _LIBRARIES):
        return closed
    return with_equations(closed, [eqn.replace(source_info=call.source_info) for eqn in jaxpr.eqns])
