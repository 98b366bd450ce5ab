"""Chooses how a solve or a batch runs on the hardware at hand, and runs it."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import numpy as np

from jaxopt_lectures.compiler.calls.plain import on_xla
from jaxopt_lectures.compiler.footprint import Footprint, footprint
from jaxopt_lectures.compiler.request import Request
from jaxopt_lectures.compiler.targets.processor import usable_cores
from jaxopt_lectures.core.abilities import step_budget
from jaxopt_lectures.core.batch import Batch
from jaxopt_lectures.core.each import Each
from jaxopt_lectures.core.rows import is_sharded
from jaxopt_lectures.drivers.chunks import chunk_length, in_chunks
from jaxopt_lectures.drivers.devices import Devices, across, is_under_trace
from jaxopt_lectures.drivers.direct.calls import Ready, fused, linked_up, with_numbers_as_data
from jaxopt_lectures.drivers.engines import (
    Engine,
    Explanation,
    TracedFunction,
    call_once,
    if_possible,
    request_for,
)
from jaxopt_lectures.drivers.lanes import one_by_one, vmapped
from jaxopt_lectures.drivers.loop import Task, run
from jaxopt_lectures.pytrees.records import PyTree
from jaxopt_lectures.tracing.quirks import setting
from jaxopt_lectures.tracing.staging import StagedFunction

# For XLA on each backend: the most lanes, the entries that their largest arrays may hold together
# (a CPU's cache, a small part of an accelerator's memory), and the steps between refills.
_CPU = (32, 2**15, 8)
_ACCELERATOR = (2**16, 2**26, 8)
# A brief solve has at most so many steps, and so many variables times entries in its largest array.
_BRIEF_STEPS, _BRIEF_WORK = 100_000, 1024
LINKED = "the solver and your function each compile to native code, and one calls the other"


@dataclasses.dataclass(frozen=True)
class Plan:
    """How solves are to run. None leaves `lanes` or `threads` to the schedule.

    Attributes:
        size: That of the batch, whose inputs hold `each`; or None for a single solve, whose inputs
            and outputs have no axis for it.
        devices: Those that the work is spread over.
        is_brief: For a single solve, what the function of that name says.
        may_link: Whether a single solve may call the user's functions as kernels of their own.
    """

    size: int | None = None
    lanes: int | None = None
    threads: int | None = None
    devices: Devices = ()
    engine: Engine = "auto"
    is_brief: bool = False
    may_link: bool = True

    def run(self, task: Any) -> Any:
        """All the solves of a `Task`, or of a `Segment`."""
        if ready := self._direct(run, task, self._own_request):
            return ready.run(self.size, self.is_brief)
        if self.size is None:
            return call_once(run, with_numbers_as_data(task), self._own_request)
        return _run_batch(Batch.of(with_numbers_as_data(task)), self)

    def map(self, function: Any, inputs: PyTree) -> PyTree:
        """A jitted `function` of each solve's `inputs`, in bounded memory."""
        if ready := self._direct(function, inputs, if_possible(self._own_request)):
            return ready.run(self.size, is_brief=self.size is None)
        if self.size is None:
            return call_once(function, with_numbers_as_data(inputs), if_possible(self._own_request))
        return _map_batch(function, Batch.of(with_numbers_as_data(inputs)), self)

    def _direct(self, function: Any, inputs: PyTree, request: Request | None) -> Ready | None:
        """Its kernel, if it has one that Python can call."""
        leaves = jax.tree.leaves(inputs)
        is_spread = len(self.devices) > 1 and function is run
        if (
            request is None
            or is_spread
            or not _is_at_hand(leaves)
            or self.platform(leaves) != "cpu"
        ):
            return None
        may_link = self.may_link and self.size is None and self.engine == "auto"
        found = linked_up(function, inputs) if may_link else None
        found = found or fused(function, Batch.of(with_numbers_as_data(inputs)), request)
        device = self.device(leaves)
        return dataclasses.replace(found, device=device) if found and device else found

    def own(self, found: PyTree) -> PyTree:
        """What `run` or `map` has found, as an input of the same solves."""
        return found if self.size is None else Each(found)

    def explain(self, task: Task) -> Explanation:
        """What `run` would do."""
        ready, batch = (
            self._direct(run, task, self._own_request),
            Batch.of(with_numbers_as_data(task)),
        )
        kernel = (
            ready.compiled.call.kernel
            if ready
            else _kernel(TracedFunction(run, batch), batch, self)
        )
        if not isinstance(kernel, str):
            threads = kernel.threads_for(self.count, self.threads_a_device)
            reason = LINKED if ready and ready.links else "the whole solve compiles to native code"
            return Explanation("kernel", kernel.lanes, threads, reason)
        if self.size is None:
            return Explanation("xla", 1, 1, kernel)
        lanes = self.lanes or _width(batch, self.platform(batch))
        threads = _threads(batch, self) if _is_at_hand(batch) else 1
        return Explanation("xla", min(lanes, self.size), min(threads, self.size), kernel)

    @property
    def count(self) -> int:
        return self.size or 1

    @property
    def workers(self) -> int:
        return len(self.devices) if len(self.devices) > 1 else self.threads or usable_cores()

    @property
    def threads_a_device(self) -> int | None:
        return 1 if len(self.devices) > 1 else self.threads

    @property
    def request(self) -> Request | None:
        return request_for(self.engine, self.lanes, self.threads_a_device)

    @property
    def _own_request(self) -> Request | None:
        request = self.request
        return (
            dataclasses.replace(request, is_compact=True) if request and self.is_brief else request
        )

    def platform(self, inputs: PyTree) -> str:
        return self.devices[0].platform if self.devices else _platform(inputs)

    def device(self, inputs: PyTree) -> Any:
        return self.devices[0] if len(self.devices) == 1 else _committed_device(inputs)


def is_brief(task: Task) -> bool:
    """Whether Python's share of the call exceeds the solve's."""
    if is_under_trace(task) or step_budget(task.solver, task.problem) > _BRIEF_STEPS:
        return False
    leaves = jax.tree.leaves(task.problem, is_leaf=lambda node: isinstance(node, StagedFunction))
    needs = [footprint(leaf.program) for leaf in leaves if isinstance(leaf, StagedFunction)]
    if any({"while", "scan"} & set(own.primitives) for own in needs):
        return False
    size, data = sum(map(np.size, jax.tree.leaves(task.x0))), jax.tree.leaves(leaves)
    sizes = [size, *(own.largest for own in needs), *(getattr(a, "size", 1) for a in data)]
    return size * max(sizes) <= _BRIEF_WORK


def _run_batch(batch: Batch, plan: Plan) -> Any:
    program, platform = TracedFunction(run, batch), plan.platform(batch)
    kernel = _kernel(program, batch, plan)
    request = None if isinstance(kernel, str) else plan.request
    devices = plan.devices if len(plan.devices) > 1 and not _needs(batch).calls_host else ()
    is_on_device = all(isinstance(leaf, jax.Array) for leaf in batch.rows)
    is_in_place = platform != "cpu" and is_on_device and not plan.devices
    if is_in_place or program.closes_over_tracer or not _is_at_hand(batch):
        return _chunk(batch, np.int32(plan.count), request, plan.lanes, platform, devices)
    threads, width = _threads(batch, plan), plan.lanes or _width(batch, platform)
    length = chunk_length(plan.count, len(devices) or threads, width, batch.row_bytes)
    return in_chunks(
        _chunk,
        batch,
        (request, plan.lanes, platform, devices),
        size=plan.count,
        length=length * max(len(devices), 1),
        threads=threads,
        device=plan.device(batch),
        devices=devices,
        fewest=width if platform == "cpu" and not devices else None,
    )


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _chunk(
    batch: Batch,
    count: jax.Array,
    request: Request | None,
    lanes: int | None,
    platform: str,
    devices: Devices,
) -> Any:
    def on_device(rows: list[jax.Array], count: jax.Array, shared: Batch) -> Any:
        own, room = shared.with_rows(rows), len(rows[0])
        if request is not None:
            return TracedFunction(run, own).call(request)
        if (width := min(lanes or _width(batch, platform), room)) > 1:
            stride = (_CPU if platform == "cpu" else _ACCELERATOR)[2]
            return on_xla(lambda: vmapped(own, count, room, width, stride))
        return on_xla(lambda: one_by_one(own, count, room))

    return across(devices, on_device, batch.rows, count, batch.with_rows(itertools.repeat(None)))


def _map_batch(function: Any, batch: Batch, plan: Plan) -> PyTree:
    request = if_possible(plan.request)
    if not _is_at_hand(batch):
        return _mapped(batch, None, function, request)
    program, is_cpu = TracedFunction(function, batch), _platform(batch) == "cpu"
    needs = footprint(program.jaxpr)
    threads = (plan.threads or _most_threads(needs)) if is_cpu else 1
    length = chunk_length(plan.count, threads, 1 if is_cpu else _ACCELERATOR[0], batch.row_bytes)
    return in_chunks(
        _mapped,
        batch,
        (function, request),
        size=plan.count,
        length=length,
        threads=threads,
        device=_committed_device(batch),
    )


def _mapped(batch: Batch, _count: Any, function: Any, request: Request | None) -> PyTree:
    return call_once(function, batch.inputs(list(map(Each, batch.rows))), request)


def _kernel(program: TracedFunction, batch: Batch, plan: Plan) -> Any:
    is_spread = len(plan.devices) < 2 and is_sharded(batch)
    return program.kernel(plan.platform(batch), plan.request, is_spread)


def _threads(batch: Batch, plan: Plan) -> int:
    """For XLA, which runs a small loop on one core."""
    needs = _needs(batch)
    if plan.platform(batch) != "cpu" or (len(plan.devices) > 1 and not needs.calls_host):
        return 1
    return plan.threads or _most_threads(needs)


def _most_threads(needs: Footprint) -> int:
    return 1 if needs.calls_host else usable_cores()  # Python code may mind threads.


def _width(batch: Batch, platform: str) -> int:
    most_lanes, most_entries, _ = _CPU if platform == "cpu" else _ACCELERATOR
    return max(1, min(most_lanes, most_entries // _needs(batch).largest))


def _needs(batch: Batch) -> Footprint:
    # History is only ever written, so its size does not matter.
    return footprint(run.trace(batch.one.without_history()).jaxpr)


def _is_at_hand(batch: PyTree) -> bool:
    """Whether Python can read `batch` and run it piece by piece: no trace, and a single device."""
    return not (setting("jax_disable_jit") or is_under_trace(batch) or is_sharded(batch))


def _committed_device(batch: PyTree) -> Any:
    """The device that the caller has pinned the inputs to, if any."""
    for leaf in jax.tree.leaves(batch):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
            return next(iter(leaf.devices()))
    return None


def _platform(batch: PyTree) -> str:
    """Where `batch` will run. Under a trace this is a guess, on which only speed depends."""
    device = _committed_device(batch) or setting("jax_default_device")
    return str(getattr(device, "platform", device or jax.default_backend()))
