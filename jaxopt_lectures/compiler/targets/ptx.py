"""The code of a kernel for NVIDIA's GPUs, which gives each solve a thread or a warp."""

import dataclasses

from jaxopt_lectures.compiler.codegen.emitter import Emitter
from jaxopt_lectures.compiler.codegen.instructions import Function
from jaxopt_lectures.compiler.codegen.warps import EVERY_THREAD, WARP, WarpEmitter
from jaxopt_lectures.compiler.ir.refusal import Unsupported
from jaxopt_lectures.compiler.pipeline import Code
from jaxopt_lectures.compiler.schedule.builder import Unrolling, along_loops
from jaxopt_lectures.compiler.targets.cuda import COUNTER, WORKSPACE, CudaKernel

_MOST_ARGUMENTS = 500  # A launch carries 4 KiB of them.

_MODULE = """{definitions}
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
attributes #0 = {{ nounwind convergent }}

define ptx_kernel void @run(ptr %next, i64 %rows{parameters}) #0 {{
%share = add i64 0, 1
{scratch}
{body}
}}
"""

# A block is one warp. Its scratch memory lies in the workspace, after the counter of rows.
_SHARED_SCRATCH = """%thread.32 = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
%thread = zext i32 %thread.32 to i64
%block.32 = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
%block = zext i32 %block.32 to i64
%scratch = getelementptr {{[{} x i8], [0 x [{} x i8]]}}, ptr %next, i64 0, i32 1, i64 %block"""


class _Cuda:
    platform = "cuda"
    lanes = 1
    loop_bytes = 0
    lacks = ("fmod",)

    def is_stopped(self, f: Function) -> str:
        return "false"


@dataclasses.dataclass(frozen=True)
class Threads(_Cuda):
    """A `Target`. The threads of a warp refill together, as the lanes of a vector do."""

    emitter = Emitter
    unrolling = Unrolling(entries=128)  # Only what is unrolled can stay in a thread's registers.
    group = WARP
    # The driver sets this much aside for every thread that the card can hold, beside XLA's memory.
    most_scratch = 2**13

    def count_lanes(self, f: Function, flags: str) -> str:
        votes = f.call("llvm.nvvm.vote.ballot.sync", "i32", EVERY_THREAD, ("i1", flags))
        return f.value(f"zext i32 {f.call('llvm.ctpop.i32', 'i32', ('i32', votes))} to i64")

    def kernel(self, code: Code) -> CudaKernel:
        scratch = f"%scratch = alloca [{code.scratch} x i8], align 16"
        return CudaKernel(code, _module(code, "ptr noalias", scratch), takes_warps=False)


@dataclasses.dataclass(frozen=True)
class Warps(_Cuda):
    """A `Target`."""

    emitter = WarpEmitter
    unrolling = along_loops(7)
    group = 1
    most_scratch = WORKSPACE

    def count_lanes(self, f: Function, flags: str) -> str:
        return f.value(f"zext i1 {flags} to i64")

    def kernel(self, code: Code) -> CudaKernel:
        # With `noalias`, LLVM might move a read of what another thread writes across a barrier.
        text = _module(code, "ptr", _SHARED_SCRATCH.format(COUNTER, code.scratch))
        return CudaKernel(code, text, takes_warps=True)


def _module(code: Code, pointer: str, scratch: str) -> str:
    if len(code.arguments) > _MOST_ARGUMENTS:
        raise Unsupported(f"it has {len(code.arguments)} arrays, over a launch's {_MOST_ARGUMENTS}")
    return _MODULE.format(
        definitions=code.function.module.text,
        parameters="".join(f", {pointer} %argument{k}" for k in code.arguments),
        scratch=scratch,
        body=code.function.body,
    )
