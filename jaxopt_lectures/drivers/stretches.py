"""Feeds a batch from the host a stretch at a time: to threads, since XLA runs a small loop on one
core, or to several devices."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxopt_lectures.core.each import varying
from jaxopt_lectures.drivers.devices import Devices, put
from jaxopt_lectures.pytrees.records import PyTree
from jaxopt_lectures.pytrees.trees import bits_of, from_bits, key_type, shape_of_bits

_STRETCHES_PER_THREAD = 4  # More would even out the load better, but each costs time in Python.
_LONGEST_STRETCH = 4096  # Bounds the memory in flight, and the wait for an interrupt.
_MOST_BYTES = 2**27  # Of a stretch's inputs, on one core or device.


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def stretch_length(size: int, threads: int, width: int, row_bytes: int) -> int:
    """For each thread or device. A power of two, so that many sizes share one program."""
    length = min(size // (threads * _STRETCHES_PER_THREAD), _LONGEST_STRETCH)
    # Lanes stand idle at the end of a stretch, so it should be many times their number.
    length = min(max(length, 16 * (width - 1)), -(-size // threads), _MOST_BYTES // row_bytes)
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
    devices: Devices = (),
) -> PyTree:
    """The rows of `run(stretch, count, *options)` over the whole `batch`.

    A stretch is `batch` with `length` rows in every `each`, of which the first `count` matter.
    Only the stretches in flight are ever copied. With `devices` each is split among them.
    """
    leaves, structure = jax.tree.flatten(batch)
    varies = varying(batch)
    columns = [np.asarray(bits_of(leaf)) for leaf, own in zip(leaves, varies, strict=True) if own]
    shared = [leaf for leaf, own in zip(leaves, varies, strict=True) if not own]
    if devices:
        shared = put([bits_of(leaf) for leaf in shared], devices, False)
    else:
        shared = jax.device_put(list(map(bits_of, shared)), device)

    def inputs(first: int) -> tuple[list[Any], np.int32]:
        count = min(length, size - first)
        rows = (
            slice(first, first + length) if count == length else first + np.arange(length) % count
        )
        parts = [column[rows] for column in columns]
        return put(parts, devices, True) if devices else parts, np.int32(count)

    kinds = tuple((own, key_type(leaf)) for leaf, own in zip(leaves, varies, strict=True))
    call = (run, options, structure, kinds)
    # Compiled here, because JAX's settings may be local to this thread.
    first = jax.device_put(inputs(0), device) if device and not devices else inputs(0)
    lowered = _on_leaves.lower(call, shared, *first)
    compiled, x64 = lowered.compile(), jax.enable_x64.value
    shapes, outline = jax.tree.flatten(lowered.out_info)
    table = [np.empty((size, *like.shape[1:]), like.dtype) for like in map(shape_of_bits, shapes)]

    def work(first: int) -> None:
        parts, count = inputs(first)
        with jax.enable_x64(x64):
            stretch = jax.tree.leaves(compiled(shared, parts, count))
        for column, part in zip(table, stretch, strict=True):
            column[first : first + count] = np.asarray(bits_of(part))[:count]

    if min(threads, size) == 1:
        list(map(work, range(0, size, length)))
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, range(0, size, length)))  # An error or interrupt cancels the rest.
    results = map(from_bits, jax.device_put(table, device), map(key_type, shapes))
    return jax.tree.unflatten(outline, results)


@functools.partial(jax.jit, static_argnums=0)
def _on_leaves(
    call: tuple[Any, ...], shared: list[jax.Array], parts: list[jax.Array], count: jax.Array
) -> PyTree:
    """Plain lists are much cheaper to pass than the problem's and the solver's pytrees."""
    run, options, structure, kinds = call
    common, own = iter(shared), iter(parts)
    leaves = [from_bits(next(own if varies else common), kind) for varies, kind in kinds]
    return run(structure.unflatten(leaves), count, *options)
