"""Chooses how a solve or a batch runs on the hardware at hand, and runs it."""

import functools
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxopt_lectures.core.each import one_solve
from jaxopt_lectures.core.records import PyTree, Static
from jaxopt_lectures.core.result import Result
from jaxopt_lectures.core.trees import is_traced
from jaxopt_lectures.drivers.kernel import Footprint, as_one_kernel, footprint
from jaxopt_lectures.drivers.lanes import abreast, map_each, one_by_one
from jaxopt_lectures.drivers.loop import Task, run
from jaxopt_lectures.drivers.threads import in_stretches, stretch_length, usable_cores

# Per backend: the most lanes, the entries that their largest arrays may hold together (a CPU's
# cache, a small part of an accelerator's memory), and the steps between refills.
_CPU = (32, 2**15, 8)
_ACCELERATOR = (2**16, 2**26, 8)

# A solver that closes over a traced value, as an optax optimiser may, can be neither made one
# kernel nor handed to threads.
_CAPTIVE = Footprint(largest=_CPU[1], fits_kernel=False, calls_host=False)


def run_single(task: Task) -> Result:
    return _single(task, _platform(task))


@functools.partial(jax.jit, static_argnums=1)
def _single(task: Task, platform: str) -> Result:
    if platform == "cpu" and _footprint(task).fits_kernel:
        return as_one_kernel(run, task)
    return run(task)


def run_batch(task: Task, size: int, lanes: int | None, threads: int | None) -> Result:
    """All `size` solves of `task`. None leaves `lanes` or `threads` to the schedule."""
    platform = _platform(task)
    if platform != "cpu" or not _is_at_hand(task) or (needs := _footprint(task)) is _CAPTIVE:
        return _stretch(task, np.int32(size), size, lanes, platform)
    threads = threads or _threads(needs)
    width = lanes or _width(needs, platform)
    length = stretch_length(size, threads, width)
    return in_stretches(
        _stretch,
        task,
        (length, width, platform),
        size=size,
        length=length,
        threads=threads,
        device=_committed_device(task),
    )


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _stretch(task: Task, count: jax.Array, room: int, lanes: int | None, platform: str) -> Result:
    needs = _footprint(task)
    width = min(lanes or _width(needs, platform), room)
    if width > 1:
        return abreast(task, count, room, width, (_CPU if platform == "cpu" else _ACCELERATOR)[2])
    return one_by_one(task, count, room, functools.partial(_single, platform=platform))


def map_batch(function: Any, batch: PyTree, size: int, threads: int | None = None) -> PyTree:
    """`function` of every solve's part of `batch`, in bounded memory. It must be jitted."""
    platform = _platform(batch)
    if platform != "cpu" or not _is_at_hand(batch):
        return map_each(batch, None, function)
    threads = threads or _threads(_inspect(function.trace(one_solve(batch)).jaxpr))
    length, device = stretch_length(size, threads, 1), _committed_device(batch)
    return in_stretches(
        map_each, batch, (function,), size=size, length=length, threads=threads, device=device
    )


def _threads(needs: Footprint) -> int:
    return 1 if needs.calls_host else usable_cores()  # Python code may mind threads.


def _width(needs: Footprint, platform: str) -> int:
    if platform == "cpu" and needs.fits_kernel:
        return 1
    most_lanes, most_entries, _ = _CPU if platform == "cpu" else _ACCELERATOR
    return max(1, min(most_lanes, most_entries // needs.largest))


def _footprint(task: Task) -> Footprint:
    # History is only ever written, so its size does not matter.
    single = replace(one_solve(task), history=Static(False))
    closed = run.trace(single).jaxpr
    captures = len(closed.in_avals) > len(jax.tree.leaves(single)) or is_traced(closed.consts)
    return _CAPTIVE if captures else _inspect(closed)


@functools.lru_cache(maxsize=64)
def _inspect(closed: Any) -> Footprint:
    return footprint(closed.jaxpr)


def _is_at_hand(task: PyTree) -> bool:
    """Whether Python can read `task` and run it piece by piece: no trace, and a single device."""
    leaves = [*jax.tree.leaves(task), jax.device_put(0)]  # Under `jit` even that is a tracer.
    return not jax.config.jax_disable_jit and all(  # type: ignore[attr-defined]
        not isinstance(leaf, jax.core.Tracer) and len(leaf.devices()) == 1
        for leaf in leaves
        if isinstance(leaf, jax.Array)
    )


def _committed_device(task: PyTree) -> Any:
    """The device that the caller has pinned the inputs to, if any."""
    for leaf in jax.tree.leaves(task):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
            return next(iter(leaf.devices()))
    return None


def _platform(task: PyTree) -> str:
    """Where `task` will run. Under a trace this is a guess, on which only speed depends."""
    device = _committed_device(task) or jax.config.jax_default_device  # type: ignore[attr-defined]
    return str(getattr(device, "platform", device or jax.default_backend()))
