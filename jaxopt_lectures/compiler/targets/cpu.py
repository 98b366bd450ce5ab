"""The code of a kernel for a CPU: `run(job)`, which `running.py` describes and calls."""

import dataclasses
import hashlib
import sys

from jaxopt_lectures.compiler.codegen.emitter import Emitter
from jaxopt_lectures.compiler.codegen.instructions import Function
from jaxopt_lectures.compiler.pipeline import Code
from jaxopt_lectures.compiler.schedule.builder import Unrolling, along_loops
from jaxopt_lectures.compiler.targets import cache, llvm
from jaxopt_lectures.compiler.targets.processor import Processor
from jaxopt_lectures.compiler.targets.running import JOB_HEADER, CpuKernel

_MOST_SCRATCH_A_LANE = 2**23
# Characters of text, beyond which LLVM would take over a second: to optimise it in full, and to
# make good machine code of it.
_LONGEST_POLISHED, _LONGEST_COMPACT = 2**20, 2**21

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
class Cpu:
    """A `Target`. Without `is_optimised` it compiles as fast as it can. For `is_compact` and
    `is_link`, see `Request`."""

    processor: Processor
    lanes: int
    vectorises_loops: bool = False
    is_optimised: bool = True
    is_compact: bool = False
    is_link: bool = False

    platform = "cpu"
    lacks = ()
    emitter = Emitter

    @property
    def unrolling(self) -> Unrolling:
        return along_loops(7 if self.is_compact else 16) if self.vectorises_loops else Unrolling()

    @property
    def loop_bytes(self) -> int:
        return self.processor.vector_bytes * self.vectorises_loops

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
        return machine.emit_assembly(llvm.optimised(self.module(code), machine))

    def kernel(self, code: Code) -> CpuKernel:
        if self.is_link:  # Its caller finds the first input and the only output at the front.
            *inputs, output = code.arguments
            code = dataclasses.replace(code, arguments=(0, output, *filter(None, inputs)))
        text = self.module(code)

        def compile_code() -> bytes:
            is_hurried = not self.is_optimised or (self.is_compact and len(text) > _LONGEST_COMPACT)
            is_polished = self.vectorises_loops and not (is_hurried or self.is_compact)
            machine = self.processor.machine(0 if is_hurried else 2, jit=True)
            return llvm.machine_code(text, machine, is_polished and len(text) < _LONGEST_POLISHED)

        key = f"{self}{llvm.binding().llvm_version_info}{cache.source_digest()}{text}"
        links, digest = sorted(code.function.module.links), hashlib.sha256(key.encode()).digest()
        return CpuKernel(code.arguments, self.lanes, code.scratch, links, digest, compile_code)
