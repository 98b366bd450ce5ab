"""Compiles a whole small solve, loop and all, into one CPU kernel.

XLA's CPU runtime otherwise dispatches each fused operation by itself, which for a small problem
costs several times the arithmetic. XLA merges small loops on its own, but only some, and JAX 0.10
hardly any; a frontend attribute asks for it. On 0.10 the request fails to compile if the loop
holds something that runs in a library, so it is made only for operations known to be safe.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxopt_lectures.pytrees.trees import blank, is_key

_LIBRARY_SIZE = 4096  # XLA hands reductions over this many entries to a library,
_LIBRARY_ORDER = 8  # and products of matrices with a side this long.

_CONTROL = """jit closed_call custom_jvp_call custom_vjp_call custom_vmap_call remat2 checkpoint
    cond while scan"""
_MOVES = """broadcast_in_dim concatenate convert_element_type bitcast_convert_type copy copy_p
    dynamic_slice dynamic_update_slice gather iota pad reshape rev select_n slice split squeeze
    stack unstack stop_gradient tile transpose"""
_ARITHMETIC = """abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp complex
    conj cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow
    is_finite le lgamma log log1p logistic lt max min mul ne neg nextafter not one_minus_square or
    pow real rem round rsqrt shift_left shift_right_arithmetic shift_right_logical sign sin sinh
    sqrt square sub tan tanh xor"""
_REDUCTIONS = """argmax argmin cumsum cumprod cummax cummin dot_general reduce reduce_and reduce_max
    reduce_min reduce_or reduce_prod reduce_sum"""
_SAFE = frozenset(f"{_CONTROL} {_MOVES} {_ARITHMETIC} {_REDUCTIONS}".split())


@dataclasses.dataclass(frozen=True)
class Footprint:
    """What one solve's program asks of the machine.

    Attributes:
        largest: The entries in the largest array that it computes with.
        fits_kernel: Whether `as_one_kernel` can take it.
        calls_host: Whether it calls back into Python.
    """

    largest: int
    fits_kernel: bool
    calls_host: bool


def footprint(jaxpr: Jaxpr) -> Footprint:
    equations = list(_leaf_equations(jaxpr))
    sizes = (_entries(var) for eqn in equations for var in (*eqn.invars, *eqn.outvars))
    largest = max(1, max(sizes, default=1))
    return Footprint(
        largest=largest,
        fits_kernel=largest < _LIBRARY_SIZE and all(map(_is_safe, equations)),
        calls_host=any(
            "callback" in eqn.primitive.name or "debug" in eqn.primitive.name for eqn in equations
        ),
    )


def _leaf_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        if eqn.primitive.name not in _CONTROL.split():
            yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from _leaf_equations(inner)


def _entries(var: Any) -> int:
    return math.prod(getattr(var.aval, "shape", ()))


def _is_safe(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "dot_general":
        return eqn.primitive.name in _SAFE
    left, right = (var.aval.shape for var in eqn.invars)  # type: ignore[attr-defined]
    (summed, _), (batched, _) = eqn.params["dimension_numbers"]
    depth = math.prod(left[axis] for axis in summed)
    shared = depth * math.prod(left[axis] for axis in batched)
    if shared == 0:
        return False
    rows, columns = math.prod(left) // shared, math.prod(right) // shared
    return min(rows, columns) == 1 or max(rows, columns, depth) < _LIBRARY_ORDER


def as_one_kernel(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)` as one kernel. Under `vmap` it runs once for each entry."""
    leaves, structure = jax.tree.flatten(operands)
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in leaves)
    if any(mesh.size > 1 and not mesh.are_all_axes_manual for mesh in meshes):
        return function(*operands)  # A kernel cannot talk to other devices.

    @jax.jit
    def kernel(*parameters: jax.Array) -> Any:
        given = iter(parameters)
        inputs = jax.tree.unflatten(
            structure, [next(given) if x.size else blank(x) for x in leaves]
        )
        shapes = jax.eval_shape(function, *inputs)
        return lax.cond(_reads_all(parameters), function, lambda *_: blank(shapes), *inputs)

    @sequential_vmap
    def call(*parameters: jax.Array) -> Any:
        # XLA would otherwise copy constants into a kernel with two callers; see `_reads_all`.
        parameters = lax.optimization_barrier(parameters)
        return set_xla_metadata(kernel(*parameters), xla_cpu_small_call="true", inlineable="false")

    return call(*(leaf for leaf in leaves if leaf.size))


def tight_scan(
    step: Callable[..., Any], shared: Any, start: Any, rows: Any, reverse: bool = False
) -> Any:
    """The outputs of `lax.scan` over `step(shared, carry, row)`, which closes over no array.

    A long scan of small steps becomes one kernel, though the solve around it is too large to.
    """

    def scan(shared: Any, start: Any, rows: Any) -> Any:
        return lax.scan(functools.partial(step, shared), start, rows, reverse=reverse)[1]

    needs = footprint(jax.make_jaxpr(scan)(shared, start, rows).jaxpr)
    is_long = max(leaf.size for leaf in jax.tree.leaves(rows)) >= _LIBRARY_SIZE
    if not (needs.fits_kernel and is_long) or jax.device_count() > 1:  # The rows may be sharded.
        return scan(shared, start, rows)
    return fused(scan, scan)(shared, start, rows)


def fused(function: Callable[..., Any], for_derivatives: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, as one kernel on a CPU. It must need no library, and close over no array."""

    @jax.custom_jvp
    def call(*operands: Any) -> Any:
        return lax.platform_dependent(
            *operands, cpu=functools.partial(as_one_kernel, function), default=function
        )

    call.defjvp(functools.partial(jax.jvp, for_derivatives))
    return call


def _reads_all(parameters: tuple[jax.Array, ...]) -> jax.Array:
    """True, by a route that XLA cannot shorten. On JAX 0.10 it aborts the process if its own
    simplifications leave a kernel with a parameter that nothing reads."""
    plain = (jax.random.key_data(p) if is_key(p) else p for p in parameters)
    return sum((p.ravel()[0] != 0 for p in plain), jnp.int32(0)) <= len(parameters)
