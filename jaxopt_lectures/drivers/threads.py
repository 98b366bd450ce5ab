"""XLA runs a small loop on one core, so a pool of threads shares out stretches of a batch."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxopt_lectures.core.each import varying
from jaxopt_lectures.core.records import PyTree
from jaxopt_lectures.core.trees import is_key

_STRETCHES_PER_THREAD = 4  # More would even out the load better, but each costs time in Python.
_LONGEST_STRETCH = 4096  # Bounds the memory in flight, and the wait for an interrupt.


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def stretch_length(size: int, threads: int, width: int) -> int:
    """A power of two, so that batches of many sizes share one compiled program."""
    length = min(size // (threads * _STRETCHES_PER_THREAD), _LONGEST_STRETCH)
    # Lanes stand idle at the end of a stretch, so it should be many times their number.
    length = min(max(length, 16 * (width - 1)), -(-size // threads))
    return 1 << (max(length, 1) - 1).bit_length()


def in_stretches(
    run: Callable[..., PyTree],
    batch: PyTree,
    options: tuple[Any, ...],
    *,
    size: int,
    length: int,
    threads: int,
    device: Any,
) -> PyTree:
    """The rows of `run(stretch, count, *options)` over the whole `batch`.

    A stretch is `batch` with `length` rows in every `each`, of which the first `count` matter.
    Only the stretches in flight are ever copied.
    """
    leaves, structure = jax.tree.flatten(batch)
    varies = varying(batch)
    columns = [np.asarray(_bits(leaf)) for leaf, own in zip(leaves, varies, strict=True) if own]
    shared = [leaf for leaf, own in zip(leaves, varies, strict=True) if not own]
    shared = jax.device_put(shared, device)

    def inputs(first: int) -> tuple[list[np.ndarray], np.int32]:
        count = min(length, size - first)
        rows = (
            slice(first, first + length) if count == length else first + np.arange(length) % count
        )
        return [column[rows] for column in columns], np.int32(count)

    kinds = tuple((own, _key_type(leaf)) for leaf, own in zip(leaves, varies, strict=True))
    call = (run, options, structure, kinds)
    # Compiled here, because JAX's settings may be local to this thread.
    lowered = _on_leaves.lower(call, shared, *jax.device_put(inputs(0), device))
    compiled, x64 = lowered.compile(), jax.enable_x64.value
    shapes, outline = jax.tree.flatten(lowered.out_info)
    table = [np.empty((size, *like.shape[1:]), like.dtype) for like in map(_bits_like, shapes)]

    def work(first: int) -> None:
        parts, count = inputs(first)
        with jax.enable_x64(x64):
            stretch = jax.tree.leaves(compiled(shared, parts, count))
        for column, part in zip(table, stretch, strict=True):
            column[first : first + count] = np.asarray(_bits(part))[:count]

    if min(threads, size) == 1:
        list(map(work, range(0, size, length)))
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, range(0, size, length)))  # An error or interrupt cancels the rest.
    results = map(_from_bits, jax.device_put(table, device), map(_key_type, shapes))
    return jax.tree.unflatten(outline, results)


@functools.partial(jax.jit, static_argnums=0)
def _on_leaves(
    call: tuple[Any, ...], shared: list[jax.Array], parts: list[jax.Array], count: jax.Array
) -> PyTree:
    """Plain lists are much cheaper to pass than the problem's and the solver's pytrees."""
    run, options, structure, kinds = call
    common, own = iter(shared), iter(parts)
    leaves = [_from_bits(next(own), kind) if varies else next(common) for varies, kind in kinds]
    return run(structure.unflatten(leaves), count, *options)


# NumPy cannot hold random keys, so they travel as their bits.


def _key_type(leaf: Any) -> Any:
    return leaf.dtype if is_key(leaf) else None


def _bits(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def _bits_like(shape: Any) -> Any:
    return jax.eval_shape(_bits, shape) if is_key(shape) else shape


def _from_bits(bits: jax.Array, key_type: Any) -> jax.Array:
    return bits if key_type is None else jax.random.wrap_key_data(bits, dtype=key_type)
