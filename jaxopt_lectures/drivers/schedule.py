"""Chooses how a solve or a batch runs on the hardware at hand, and runs it."""

import functools
import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxopt_lectures.core.each import one_solve
from jaxopt_lectures.core.records import Static
from jaxopt_lectures.core.result import Result
from jaxopt_lectures.drivers.kernel import Footprint, as_one_kernel, footprint
from jaxopt_lectures.drivers.lanes import abreast, one_by_one
from jaxopt_lectures.drivers.loop import Task, run

# Per backend: the most lanes, the entries that their largest arrays may hold together (a CPU's
# cache, a small part of an accelerator's memory), and the steps between refills.
_CPU = (32, 2**15, 8)
_ACCELERATOR = (2**16, 2**26, 8)

_STRETCHES_PER_THREAD = 8  # Enough to even out the threads' loads.
_LONGEST_STRETCH = 4096  # Bounds the memory in flight, and the wait for an interrupt.


def run_single(task: Task) -> Result:
    return _single(task, _platform(task))


@functools.partial(jax.jit, static_argnums=1)
def _single(task: Task, platform: str) -> Result:
    if platform == "cpu" and _footprint(task).fits_kernel:
        return as_one_kernel(run, task)
    return run(task)


def run_batch(task: Task, size: int, lanes: int | None, threads: int | None) -> Result:
    """All `size` solves of `task`. None leaves `lanes` or `threads` to the schedule."""
    task = jax.device_put(task)  # Under `jit` this gives tracers, even from constants.
    platform = _platform(task)
    threads = threads or _usable_cores()
    if platform == "cpu" and threads > 1 and size > 1 and _can_leave_this_thread(task):
        needs = _footprint(task)
        if not needs.calls_host:  # The user's Python code may not expect threads.
            return _on_threads(task, size, lanes or _width(needs, platform), threads)
    return _stretch(task, np.int32(0), np.int32(size), size, lanes, platform)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _stretch(
    task: Task, first: jax.Array, count: jax.Array, room: int, lanes: int | None, platform: str
) -> Result:
    needs = _footprint(task)
    width = min(lanes or _width(needs, platform), room)
    if width > 1:
        stride = (_CPU if platform == "cpu" else _ACCELERATOR)[2]
        return abreast(task, first, count, room, width, stride)
    solve = functools.partial(one_by_one, room=room)
    if platform == "cpu" and needs.fits_kernel:
        return as_one_kernel(solve, task, first, count)
    return solve(task, first, count)


def _width(needs: Footprint, platform: str) -> int:
    if platform == "cpu" and needs.fits_kernel:
        return 1
    most_lanes, most_entries, _ = _CPU if platform == "cpu" else _ACCELERATOR
    return max(1, min(most_lanes, most_entries // needs.largest))


def _on_threads(task: Task, size: int, width: int, threads: int) -> Result:
    """XLA runs a small loop on one core, so hand stretches of the batch to a pool."""
    # Lanes stand idle at the end of a stretch, so it should be many times their number.
    even = max(math.ceil(size / (threads * _STRETCHES_PER_THREAD)), 16 * (width - 1))
    room = min(even, math.ceil(size / threads), max(_LONGEST_STRETCH, 16 * width))
    # Compiled here, because JAX's settings, such as float64, may be local to this thread.
    lowered = _stretch.lower(task, np.int32(0), np.int32(room), room, width, "cpu")
    compiled = lowered.compile()
    shapes, structure = jax.tree.flatten(lowered.out_info)
    if not all(isinstance(leaf.dtype, np.dtype) for leaf in shapes):  # NumPy cannot hold keys.
        return _stretch(task, np.int32(0), np.int32(size), size, width, "cpu")
    table = [np.empty((size, *leaf.shape[1:]), leaf.dtype) for leaf in shapes]

    def work(first: int) -> None:
        count = min(room, size - first)
        stretch = compiled(task, np.int32(first), np.int32(count))
        for column, part in zip(table, jax.tree.leaves(stretch), strict=True):
            column[first : first + count] = np.asarray(part)[:count]

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(0, size, room)))  # An error or interrupt cancels the rest.
    return structure.unflatten(jax.device_put(table, _committed_device(task)))


def _footprint(task: Task) -> Footprint:
    # History is only ever written, so its size does not matter.
    return _inspect(run.trace(replace(one_solve(task), history=Static(False))).jaxpr)


@functools.lru_cache(maxsize=64)
def _inspect(closed: Any) -> Footprint:
    return footprint(closed.jaxpr)


def _can_leave_this_thread(task: Task) -> bool:
    return not jax.config.jax_disable_jit and all(  # type: ignore[attr-defined]
        not isinstance(leaf, jax.core.Tracer) and len(leaf.devices()) == 1
        for leaf in jax.tree.leaves(task)
    )


def _committed_device(task: Task) -> Any:
    """The device that the caller has pinned the inputs to, if any."""
    for leaf in jax.tree.leaves(task):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
            return next(iter(leaf.devices()))
    return None


def _platform(task: Task) -> str:
    """Where `task` will run. Under a trace this is a guess, on which only speed depends."""
    device = _committed_device(task) or jax.config.jax_default_device  # type: ignore[attr-defined]
    return str(getattr(device, "platform", device or jax.default_backend()))


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
