"""Takes the batches out of LAPACK's calls, in a jaxpr that is about to be compiled for a CPU.

Such a call hands its matrices to XLA's threads, and blocks one of them while it waits. As many
calls at once as there are threads wait for ever: on two cores, two.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jaxopt_lectures.tracing.quirks import open_jaxpr, with_equations, written_out

_OF_MATRICES = """cholesky lu qr geqrf geqp3 householder_product ormqr triangular_solve eig eigh svd
    schur hessenberg tridiagonal"""
# For each primitive, the axes that one problem has in its first operand.
_LAPACK = dict.fromkeys(_OF_MATRICES.split(), 2) | {"tridiagonal_solve": 1}
_OPAQUE = ("linear_solve", "vprim")  # Of lineax and Equinox, which may call it when lowered.


def may_call_lapack(primitives: Iterable[str]) -> bool:
    return any(name in _LAPACK or name in _OPAQUE for name in primitives)


def unbatched(item: Any) -> Any:
    """A jaxpr that factorises one matrix at a time. Any other `item` is searched for jaxprs."""
    if isinstance(item, Jaxpr | ClosedJaxpr):
        old = open_jaxpr(item)[0].eqns
        new = list(map(_equation, old))
        return item if _are_same(old, new) else with_equations(item, new)
    if isinstance(item, tuple) and not _are_same(item, parts := list(map(unbatched, item))):
        return type(item)(*parts) if hasattr(item, "_fields") else tuple(parts)
    return item


def _are_same(old: Iterable[Any], new: Iterable[Any]) -> bool:
    return all(a is b for a, b in zip(old, new, strict=True))


def _equation(eqn: JaxprEqn) -> JaxprEqn:
    name, avals = eqn.primitive.name, [var.aval for var in eqn.invars]
    if name in _OPAQUE:
        eqn = _as_call(eqn, written_out(eqn.primitive, eqn.params))
    elif name in _LAPACK and math.prod(batch := avals[0].shape[: -_LAPACK[name]]) > 1:  # type: ignore[attr-defined]
        return _as_call(eqn, functools.partial(_in_turn, eqn, batch))
    elif name == "svd":
        return _as_call(eqn, functools.partial(_guarded, eqn))
    params = {key: unbatched(value) for key, value in eqn.params.items()}
    return eqn if _are_same(eqn.params.values(), params.values()) else eqn.replace(params=params)


def _in_turn(eqn: JaxprEqn, batch: tuple[int, ...], *operands: jax.Array) -> Any:
    rows = [lax.collapse(x, 0, len(batch)) for x in operands]
    found = lax.map(lambda row: _guarded(eqn, *row), rows)
    return jax.tree.map(lambda y: y.reshape(*batch, *y.shape[1:]), found)


def _guarded(eqn: JaxprEqn, first: jax.Array, *rest: jax.Array) -> Any:
    """LAPACK's SVD of a matrix with an infinite entry never ends."""
    if eqn.primitive.name == "svd":
        first = jnp.where(jnp.isinf(first), jnp.nan, first)
    return eqn.primitive.bind(first, *rest, **eqn.params)


def _as_call(eqn: JaxprEqn, function: Any) -> JaxprEqn:
    """An equation that computes the same variables by `function`."""
    closed = jax.make_jaxpr(jax.jit(lambda *xs: function(*xs)))(*(v.aval for v in eqn.invars))
    (call,) = closed.eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars)
