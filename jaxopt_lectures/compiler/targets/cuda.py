"""Launches kernels on NVIDIA's GPUs, on XLA's stream.

The driver assembles the PTX, through NVIDIA's `cuda-bindings`.
"""

import collections
import contextlib
import ctypes
import dataclasses
import functools
import importlib.util
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from jaxopt_lectures.compiler.codegen.warps import WARP
from jaxopt_lectures.compiler.ir.refusal import Unsupported
from jaxopt_lectures.compiler.pipeline import Code
from jaxopt_lectures.compiler.targets import llvm

BLOCK = 64  # Threads, where each has a solve of its own.
WORKSPACE = 2**28  # Bytes, for the scratch memory of all the warps of a launch.
_MOST_WARPS = 4096  # About as many blocks as a large card holds at once.
COUNTER = 128  # Bytes at the front of the workspace, where the rows are counted.
_TRIPLE = "nvptx64-nvidia-cuda"
_ARCHITECTURE = "sm_60"  # The driver compiles this PTX for any later card.
_WITHOUT_TIMING = 2  # CU_EVENT_DISABLE_TIMING.


def check_bindings() -> None:
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        raise Unsupported(
            "a kernel on a GPU needs `cuda-bindings`, which the extra `cuda` installs"
        )


def driver() -> Any:
    from cuda.bindings import driver

    return driver


def _checked(name: str, *arguments: Any) -> Any:
    status, *found = getattr(driver(), name)(*arguments)
    if int(status):
        raise RuntimeError(f"The CUDA driver's `{name}` failed with {status!r}.")
    return found[0] if found else None


@contextlib.contextmanager
def _inside(context: Any) -> Iterator[None]:
    _checked("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        _checked("cuCtxPopCurrent")


@dataclasses.dataclass(eq=False)
class _Loaded:
    """A kernel in one context.

    Attributes:
        threads: How many to give it, if each has a solve.
        events: For each stream, one that follows its last launch there.
    """

    context: Any
    module: Any
    function: Any
    threads: int
    events: dict[int, Any] = dataclasses.field(default_factory=dict)


# Those whose kernel is gone. A finaliser may run while a stream is being captured, when the driver
# allows no waiting, so it only puts them here.
_RETIRED: collections.deque[_Loaded] = collections.deque()
_LOADING = threading.Lock()


def _unload_retired() -> None:
    """All but those whose launches are still under way."""
    for _ in range(len(_RETIRED)):
        old = _RETIRED.popleft()
        with _inside(old.context):
            if any(int(driver().cuEventQuery(event)[0]) for event in old.events.values()):
                _RETIRED.append(old)
                continue
            for event in old.events.values():
                _checked("cuEventDestroy", event)
            _checked("cuModuleUnload", old.module)


def _first_device() -> int:
    return int(jax.local_devices(backend="cuda")[0].local_hardware_id)


class CudaKernel:
    """PTX, which is loaded on each device where it is launched, and unloaded after this is gone."""

    def __init__(self, code: Code, text: str, takes_warps: bool) -> None:
        """If it `takes_warps`, each solve has one."""
        self.arguments, self.scratch, self._text = code.arguments, code.scratch, text
        self.takes_warps, self.lanes = takes_warps, 1 if takes_warps else WARP
        self._loaded: dict[int, _Loaded] = {}

    @functools.cached_property
    def ptx(self) -> str:
        machine = llvm.target_machine(_TRIPLE, _ARCHITECTURE, "+ptx70", 3)
        return str(machine.emit_assembly(llvm.optimised(self._text, machine)))

    def load(self) -> None:
        """On XLA's first card, so that a driver which cannot take it says so before any launch."""
        if not self._loaded:
            device = _checked("cuDeviceGet", _first_device())
            context = _checked("cuDevicePrimaryCtxRetain", device)
            with _inside(context):
                self._in_context(context)

    def threads_for(self, rows: int, threads: int | None) -> int:
        """Of the CPU."""
        return 1

    def __call__(
        self, inputs: Sequence[jax.Array], outputs: Sequence[Any], rows: int, lanes: int | None
    ) -> Sequence[jax.Array]:
        """`outputs` are the shapes of the results that it writes. At most `lanes` solves run."""
        warps = 0
        if self.takes_warps:
            warps = min(rows, lanes or _MOST_WARPS, WORKSPACE // max(self.scratch, 1))

        def launch(context: Any, results: Sequence[Any], *operands: Any) -> None:
            workspace, *pointers = (
                x.__cuda_array_interface__["data"][0]
                for x in (results[-1], *operands, *results[:-1])
            )
            self._launch(context.stream, [workspace, rows, *pointers], warps, lanes)

        workspace = jax.ShapeDtypeStruct(((COUNTER + warps * self.scratch) // 4,), np.uint32)
        return buffer_callback(launch, [*outputs, workspace])(*inputs)[:-1]

    def _launch(self, stream: int, words: Sequence[int], warps: int, lanes: int | None) -> None:
        context, (counter, rows, *_) = _checked("cuStreamGetCtx", stream), words
        with _inside(context):
            loaded, values = self._in_context(context), np.array(words, np.uint64)
            blocks = warps or -(-min(rows, lanes or loaded.threads) // BLOCK)
            addresses = values.ctypes.data + 8 * np.arange(len(values), dtype=np.uint64)
            _checked("cuMemsetD32Async", counter, 0, 2, stream)
            shape = blocks, 1, 1, WARP if warps else BLOCK, 1, 1
            _checked("cuLaunchKernel", loaded.function, *shape, 0, stream, addresses.ctypes.data, 0)
            with _LOADING:
                if stream not in loaded.events:
                    loaded.events[stream] = _checked("cuEventCreate", _WITHOUT_TIMING)
            _checked("cuEventRecord", loaded.events[stream], stream)

    def _in_context(self, context: Any) -> _Loaded:
        """`context` is the present one."""
        with _LOADING:
            if int(context) not in self._loaded:
                _unload_retired()
                text = ctypes.create_string_buffer(self.ptx.encode())
                module = _checked("cuModuleLoadData", ctypes.addressof(text))
                function = _checked("cuModuleGetFunction", module, b"run")
                loaded = _Loaded(context, module, function, _best_threads(function))
                weakref.finalize(self, _RETIRED.append, loaded).atexit = False
                self._loaded[int(context)] = loaded
            return self._loaded[int(context)]


def _best_threads(function: Any) -> int:
    """As many as the card holds at once, or fewer if their working memory then fits its cache."""
    kinds, device = driver().CUdevice_attribute, _checked("cuCtxGetDevice")
    processors, cache = (
        _checked("cuDeviceGetAttribute", getattr(kinds, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
        for name in ("MULTIPROCESSOR_COUNT", "L2_CACHE_SIZE")
    )
    local = driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
    cached = cache // max(_checked("cuFuncGetAttribute", local, function) * BLOCK * processors, 1)
    resident = _checked("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, BLOCK, 0)
    return int(min(cached or resident, resident) * processors * BLOCK)
