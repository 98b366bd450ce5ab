"""Kernels for a CPU. Each thread calls `run(job)`, and takes rows until there are none left.

A *job* is an array of 64-bit words: the next row, the count of rows, how many to claim at once, a
flag that stops the run, and then a pointer for each argument.
"""

import ctypes
import dataclasses
import functools
import hashlib
import os
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxopt_lectures.compiler.codegen.instructions import Function
from jaxopt_lectures.compiler.ir.scalars import Unsupported
from jaxopt_lectures.compiler.pipeline import Code
from jaxopt_lectures.compiler.schedule.builder import Unrolling
from jaxopt_lectures.compiler.targets import llvm

JOB_HEADER = 4
_STOP = 3
_LARGEST_SHARE = 64  # Neighbouring rows share cache lines, so a thread claims many at once.
_MOST_SCRATCH_A_LANE = 2**23

# Subnormal numbers are flushed to zero, as XLA does; they would slow every lane. The first part
# leaves the caller's mode in %mode, and the second restores it.
_MODES = {
    "x86_64": (
        "declare void @llvm.x86.sse.stmxcsr(ptr)\ndeclare void @llvm.x86.sse.ldmxcsr(ptr)",
        """call void @llvm.x86.sse.stmxcsr(ptr %slot)
        %mode = load i32, ptr %slot
        %flushing = or i32 %mode, 32832
        store i32 %flushing, ptr %slot
        call void @llvm.x86.sse.ldmxcsr(ptr %slot)""",
        "store i32 %mode, ptr %slot\ncall void @llvm.x86.sse.ldmxcsr(ptr %slot)",
    ),
    "aarch64": (
        "declare i64 @llvm.aarch64.get.fpcr()\ndeclare void @llvm.aarch64.set.fpcr(i64)",
        """%mode = call i64 @llvm.aarch64.get.fpcr()
        %flushing = or i64 %mode, 16777216
        call void @llvm.aarch64.set.fpcr(i64 %flushing)""",
        "call void @llvm.aarch64.set.fpcr(i64 %mode)",
    ),
}

_MODULE = """{definitions}
{declarations}
declare ptr @malloc(i64)
declare void @free(ptr)
declare ptr @llvm.ptrmask.p0.i64(ptr, i64)
attributes #0 = {{ nounwind "min-legal-vector-width"="{bits}" {probes} }}

define private void @kernel(ptr %next, ptr noalias align 64 %scratch{parameters}) noinline #0 {{
%stop = getelementptr i64, ptr %next, i64 3
%rows.at = getelementptr i64, ptr %next, i64 1
%rows = load i64, ptr %rows.at
%share.at = getelementptr i64, ptr %next, i64 2
%share = load i64, ptr %share.at
{body}
}}

define i1 @run(ptr %job) #0 {{
%slot = alloca i32
%memory = call ptr @malloc(i64 {scratch})
%failed = icmp eq ptr %memory, null
br i1 %failed, label %end, label %work
work:
%beyond = getelementptr i8, ptr %memory, i64 63
%scratch = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 -64)
{loads}
{enter}
call void @kernel(ptr %job, ptr %scratch{parameters})
{leave}
call void @free(ptr %memory)
br label %end
end:
ret i1 %failed
}}
"""


@dataclasses.dataclass(frozen=True)
class Processor:
    triple: str
    name: str
    features: str

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    @property
    def vector_bytes(self) -> int:
        """NEON's registers are half as long, but it has twice as many, and twice the units."""
        features = self.features.split(",")
        if self.architecture == "aarch64":
            return 32
        if self.architecture != "x86_64" or not {"+avx2", "+fma"} <= set(features):
            raise Unsupported("this processor has none of AVX-512, AVX2 with FMA, and NEON")
        return 64 if {"+avx512f", "+avx512dq", "+avx512bw"} <= set(features) else 32

    @property
    def stack_probes(self) -> str:
        """Windows always probes, by its own function, and would take this for that one's name."""
        is_inline = self.architecture == "x86_64" and "windows" not in self.triple
        return '"probe-stack"="inline-asm"' * is_inline

    def machine(self, level: int, jit: bool = False) -> Any:
        return llvm.target_machine(self.triple, self.name, self.features, level, jit)


@functools.cache
def host() -> Processor:
    binding = llvm.binding()
    features = binding.get_host_cpu_features().flatten()
    return Processor(binding.get_process_triple(), binding.get_host_cpu_name(), features)


def usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@dataclasses.dataclass(frozen=True)
class Cpu:
    """A `Target`. Without `is_optimised` it compiles as fast as it can."""

    processor: Processor
    lanes: int
    vectorises_loops: bool = False
    is_optimised: bool = True

    platform = "cpu"
    lacks = ()

    @property
    def unrolling(self) -> Unrolling:
        return Unrolling(row=32, tile=4, panel=16) if self.vectorises_loops else Unrolling()

    @property
    def group(self) -> int:
        return self.lanes

    @property
    def most_scratch(self) -> int:
        return sys.maxsize if self.vectorises_loops else _MOST_SCRATCH_A_LANE * self.lanes

    def count_lanes(self, f: Function, flags: str) -> str:
        word = f"i{self.lanes}"
        if self.lanes > 1:
            flags = f.value(f"bitcast <{self.lanes} x i1> {flags} to {word}")
        return f.call("llvm.ctpop.i64", "i64", ("i64", f.value(f"zext {word} {flags} to i64")))

    def is_stopped(self, f: Function) -> str:
        return f.value(f"icmp ne i64 {f.value('load atomic i64, ptr %stop monotonic, align 8')}, 0")

    def module(self, code: Code) -> str:
        declarations, enter, leave = _MODES[self.processor.architecture]
        loads = [
            f"%at{k} = getelementptr ptr, ptr %job, i64 {JOB_HEADER + word}\n"
            f"%argument{k} = load ptr, ptr %at{k}"
            for word, k in enumerate(code.arguments)
        ]
        return _MODULE.format(
            definitions=code.function.module.text,
            declarations=declarations,
            bits=8 * self.processor.vector_bytes,
            probes=self.processor.stack_probes,
            parameters="".join(f", ptr noalias %argument{k}" for k in code.arguments),
            body=code.function.body,
            scratch=code.scratch + 64,
            loads="\n".join(loads),
            enter=enter,
            leave=leave,
        )

    def assembly(self, code: Code) -> str:
        machine = self.processor.machine(2)
        return machine.emit_assembly(
            llvm.optimised(self.module(code), machine, self.vectorises_loops)
        )


class CpuKernel:
    """Machine code for this process, made when it is first needed and freed with this object."""

    def __init__(self, code: Code, target: Cpu) -> None:
        self.arguments, self.lanes, self.scratch = code.arguments, target.lanes, code.scratch
        self._text, self._target = target.module(code), target
        self.digest = hashlib.sha256(f"{target}{self._text}".encode()).digest()
        self._engine: Any = None
        self._lock = threading.Lock()

    def load(self) -> None:
        """Make the machine code, and set `entry` to the address of `run`, which returns whether it
        lacked memory."""
        with self._lock:  # A second engine would free the code of the first.
            if self._engine is None:
                is_optimised = self._target.is_optimised
                machine = self._target.processor.machine(2 if is_optimised else 0, jit=True)
                in_full = self._target.vectorises_loops and is_optimised
                engine = llvm.load(self._text, machine, in_full, self.digest)
                self._engine, self.entry = engine, int(engine.get_function_address("run"))

    def threads_for(self, rows: int, threads: int | None) -> int:
        return max(1, min(threads or usable_cores(), -(-rows // self.lanes)))

    def share_for(self, rows: int, threads: int) -> int:
        return max(1, min(_LARGEST_SHARE, rows // (16 * self.lanes * threads)))

    def run(self, arrays: Sequence[np.ndarray], rows: int, threads: int | None) -> None:
        """Run on contiguous `arrays`, the inputs and then the outputs. Ctrl-C ends it at once."""
        self.load()
        threads = self.threads_for(rows, threads)
        pointers = [arrays[k].ctypes.data for k in self.arguments]
        job = np.array([0, rows, self.share_for(rows, threads), 0, *pointers], np.uint64)
        entry = ctypes.CFUNCTYPE(ctypes.c_uint8, ctypes.c_void_p)(self.entry)

        def work(_: Any) -> bool:
            return bool(entry(job.ctypes.data) & 1)

        pool = ThreadPoolExecutor(threads)
        try:  # Each thread holds on to the code and the arrays for as long as it runs.
            if any(list(pool.map(work, [(self, arrays)] * threads))):
                raise MemoryError(f"A kernel could not get {self.scratch:,} bytes of memory.")
        finally:
            job[_STOP] = 1
            pool.shutdown(wait=False)
