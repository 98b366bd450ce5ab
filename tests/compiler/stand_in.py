"""A stand-in for the CUDA driver, which runs a kernel's LLVM text on the CPU.

Each thread is a coroutine, which runs as far ahead of the others as the barriers let it. So a
missing barrier gives a wrong result, and one that some thread never reaches, which would hang a
card, raises here.
"""

import ctypes
import itertools
import types

import greenlet
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from jaxopt_lectures.compiler.codegen.warps import WARP
from jaxopt_lectures.compiler.targets import llvm
from jaxopt_lectures.compiler.targets.processor import host

STREAM, CONTEXT, DEVICE, EVENT = 11, 22, 33, 44


def meet(name, value=None):
    """The values of all the threads in this warp, once they have got here."""
    return greenlet.getcurrent().parent.switch((name, value))


def swap(mask, value, distance, last):
    return meet(("swap", distance), value)[greenlet.getcurrent().thread % WARP ^ distance]


WORD = ctypes.c_uint32
INTRINSICS = {
    "vote.ballot.sync": ctypes.CFUNCTYPE(WORD, WORD, ctypes.c_uint8)(
        lambda mask, flag: 2 ** sum(meet("vote", flag & 1)) - 1
    ),
    "shfl.sync.bfly.i32": ctypes.CFUNCTYPE(*[WORD] * 5)(swap),
    "bar.warp.sync": ctypes.CFUNCTYPE(None, WORD)(lambda mask: meet("wait")),
    "read.ptx.sreg.tid.x": ctypes.CFUNCTYPE(WORD)(lambda: greenlet.getcurrent().thread),
    "read.ptx.sreg.ctaid.x": ctypes.CFUNCTYPE(WORD)(lambda: greenlet.getcurrent().block),
}


def run_warp(kernel, block, first):
    """It yields at each barrier. The threads take their turns in one order, then in the other."""
    threads, values = [greenlet.greenlet(lambda _: kernel()) for _ in range(WARP)], None
    for k, thread in enumerate(threads, first):
        thread.block, thread.thread = block, k
    for order in itertools.cycle((1, -1, -1)):
        met = [thread.switch(values) or ("end", None) for thread in threads[::order]][::order]
        (name, *others), values = zip(*met, strict=True)
        assert set(others) == {name}
        if name == "end":
            return
        yield


class Driver:
    """A card that holds three blocks, and caches two. `calls` lists the functions called."""

    CUdevice_attribute = types.SimpleNamespace(
        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT=16, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE=38
    )
    CUfunction_attribute = types.SimpleNamespace(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES=3)

    def __init__(self):
        self.texts, self.modules, self.contexts, self.calls, self.blocks = {}, {}, [], [], []

    def __getattr__(self, name):
        def call(*arguments):
            self.calls.append((name, len(arguments)))
            found = getattr(Driver, f"_{name}")(self, *arguments)
            return (0,) if found is None else (0, found)

        return call

    def _cuStreamGetCtx(self, stream):
        assert stream == STREAM
        return CONTEXT

    def _cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def _cuCtxPopCurrent(self):
        return self.contexts.pop()

    def _cuDeviceGet(self, ordinal):
        return DEVICE

    def _cuDevicePrimaryCtxRetain(self, device):
        assert device == DEVICE
        return CONTEXT

    def _cuEventCreate(self, flags):
        return EVENT

    def _cuEventRecord(self, event, stream):
        assert (event, stream) == (EVENT, STREAM)

    def _cuEventQuery(self, event):
        assert event == EVENT

    _cuEventDestroy = _cuEventQuery

    def _cuCtxGetDevice(self):
        return DEVICE

    def _cuDeviceGetAttribute(self, attribute, device):
        assert device == DEVICE
        return {16: 1, 38: 2**17}[attribute]

    def _cuFuncGetAttribute(self, attribute, function):
        return {3: 2**10}[attribute]

    def _cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, block, shared_bytes):
        return 3

    def _cuModuleLoadData(self, address):
        assert self.contexts == [CONTEXT]
        text = self.texts[ctypes.string_at(address).decode()]
        text = text.replace("ptx_kernel ", "").replace("llvm.nvvm.", "")
        for name, function in INTRINSICS.items():
            llvm.binding().add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
        engine = llvm.load(llvm.machine_code(text, machine := host().machine(0, jit=True)), machine)
        self.modules[id(engine)] = engine, text.split("@run(")[1].split(")")[0].count("%")
        return id(engine)

    def _cuModuleUnload(self, module):
        del self.modules[module]

    def _cuModuleGetFunction(self, module, name):
        engine, count = self.modules[module]
        return ctypes.CFUNCTYPE(None, *[ctypes.c_uint64] * count)(
            engine.get_function_address(name.decode())
        )

    def _cuMemsetD32Async(self, address, value, count, stream):
        (ctypes.c_uint32 * count).from_address(address)[:] = [value] * count

    def _cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, addresses, extra):
        assert self.contexts == [CONTEXT] and stream == STREAM
        assert gy == gz == by == bz == 1 and bx % WARP == 0
        self.blocks.append(gx)
        places = (ctypes.c_uint64 * len(function.argtypes)).from_address(addresses)
        values = [ctypes.c_uint64.from_address(place).value for place in places]
        places = itertools.product(range(gx), range(0, bx, WARP))
        warps = [run_warp(lambda: function(*values), *place) for place in places]
        for _ in itertools.zip_longest(*warps):
            pass


def on_device(callback, shapes):
    """`buffer_callback`, with the CPU's buffers passed off as a GPU's."""

    def disguised(buffer):
        interface = {"data": (np.asarray(buffer).ctypes.data, False)}
        return types.SimpleNamespace(__cuda_array_interface__=interface)

    def call(context, results, *operands):
        np.asarray(results[-1])[:] = 77  # XLA does not clear it.
        context = types.SimpleNamespace(stream=STREAM)
        callback(context, list(map(disguised, results)), *map(disguised, operands))

    return buffer_callback(call, shapes)
