"""Finds the kernel for a jaxpr on a platform, or the reason why XLA should run it."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxopt_lectures.compiler.footprint import footprint, remembered
from jaxopt_lectures.compiler.ir.scalars import Unsupported
from jaxopt_lectures.compiler.lowering.interpreter import as_numbers
from jaxopt_lectures.compiler.pipeline import generate
from jaxopt_lectures.compiler.targets import cuda
from jaxopt_lectures.compiler.targets.cpu import Cpu, CpuKernel, host, usable_cores
from jaxopt_lectures.compiler.targets.probation import check_platform
from jaxopt_lectures.compiler.translation import translate
from jaxopt_lectures.pytrees.host import aligned_empty
from jaxopt_lectures.pytrees.trees import shape_of_bits

Kernel = CpuKernel | cuda.CudaKernel

# While this is False, whatever is traced holds no kernel. JAX's caches tell the two apart.
kernels_allowed = jax.make_user_context(True)

# XLA's threads and libraries are faster for a single solve with an array of so many entries, or
# with eigenvalues or singular values beyond this order.
_LARGEST_ALONE, _LARGEST_SPECTRUM_ALONE = 2**17, 16
# So they are with so many multiplications in a dense product: alone, and in a batch.
_MOST_DENSE_ALONE, _MOST_DENSE_WORK = 2**20, 2**23
# With a larger array, so few rows for each core are faster one by one than in a vector.
_LARGE, _FEW_ROWS = 2**14, 2
_CACHED_BYTES_A_LANE = 2**18  # A vector of larger solves falls out of the cache.
_LONG_SCAN = 100  # Steps.
_LARGEST_A_THREAD, _MOST_BYTES_A_THREAD = 2**11, 2**13  # On a GPU.
_MOST_VECTORS = 2  # Side by side: more would not fit the registers.

_BROKEN: weakref.WeakKeyDictionary[Kernel, str] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Request:
    """How a caller wants a jaxpr run. None leaves `lanes` or `threads` to the machine.

    Attributes:
        is_forced: Whether to take a kernel even where XLA should be faster.
        is_required: Whether it is an error if there is none.
        is_brief: Whether the work is so little that optimising its code would not pay.
        is_wanted: Whether to look for a kernel at all.
    """

    is_forced: bool = False
    is_required: bool = False
    lanes: int | None = None
    threads: int | None = None
    is_brief: bool = False
    is_wanted: bool = True

    def excuse(self, reason: Unsupported) -> str:
        """Why XLA takes over, if it may."""
        if self.is_required:
            raise ValueError(f'`engine="kernel"` cannot run this, because {reason}.') from None
        return str(reason)


NO_KERNEL = Request(is_wanted=False)


def find_kernel(
    closed: Any,
    mapped: Sequence[bool],
    rows: int | None,
    platform: str,
    request: Request,
    is_spread: bool = False,
) -> Kernel:
    """Raises `Unsupported`, with the reason, if there is none or it would be slower.

    `is_spread` says that XLA is to split the operands among several devices.
    """
    if is_spread:
        raise Unsupported("its arrays are sharded; for a batch, pass `devices=` to `solve_batch`")
    with faults_as_refusals():
        if platform == "cpu":
            return _for_cpu(closed, mapped, rows, request)
        if platform in ("cuda", "gpu"):
            return _for_cuda(closed, mapped, rows, request)
    raise Unsupported(f"there are no kernels for the platform {platform}")


@contextlib.contextmanager
def faults_as_refusals() -> Iterator[None]:
    """A fault of this compiler, LLVM or a driver must not break a program that XLA can run."""
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported(f"the kernel compiler failed on it with {error!r}") from error


def _built(closed: Any, mapped: Sequence[bool], target: Any, kind: Callable[..., Kernel]) -> Kernel:
    def build() -> Kernel | str:
        try:
            with faults_as_refusals():
                return kind(generate(closed, mapped, target), target)
        except Unsupported as reason:
            return str(reason)

    if isinstance(found := remembered(closed, (tuple(mapped), target), build), str):
        raise Unsupported(found)
    if found in _BROKEN:
        raise Unsupported(_BROKEN[found])
    return found


def load(kernel: Kernel) -> None:
    """Make it ready to run, or raise `Unsupported`, as `find_kernel` does from then on."""
    try:
        with faults_as_refusals():
            kernel.load()
    except Unsupported as reason:
        _BROKEN[kernel] = str(reason)
        raise


def _for_cpu(closed: Any, mapped: Sequence[bool], rows: int | None, request: Request) -> Kernel:
    """With one lane, a core takes the rows one by one, and vectorises each one's loops instead."""
    translate(closed, "cpu")
    needs = footprint(closed)
    native = host().vector_bytes // max(needs.float_bytes, 4)
    check_platform()
    is_optimised = not (request.is_brief or jax.config.read("jax_disable_most_optimizations"))

    def with_lanes(most: int) -> Kernel:
        target = Cpu(host(), 1 << (most.bit_length() - 1), most == 1, is_optimised)
        return _built(closed, mapped, target, CpuKernel)

    if not request.is_forced:
        _check_xla_is_slower(closed, rows)
    if rows is None:
        return with_lanes(1)
    if request.lanes is not None:
        return with_lanes(min(request.lanes, _MOST_VECTORS * native))
    if not request.is_forced and needs.largest > _LARGE and rows <= _FEW_ROWS * usable_cores():
        return with_lanes(1)
    try:
        wide = with_lanes(native)
    except Unsupported:  # It may only need too much memory.
        return with_lanes(1)
    # Lanes read shared data once for all, and only they can vectorise a long recurrence.
    shared = [aval for aval, own in zip(closed.in_avals, mapped, strict=True) if not own]
    affordable = max(_CACHED_BYTES_A_LANE * native, sum(a.size * a.dtype.itemsize for a in shared))
    is_worthwhile = wide.scratch <= affordable or needs.longest_scan >= _LONG_SCAN
    return wide if is_worthwhile else with_lanes(1)


def _check_xla_is_slower(closed: Any, rows: int | None) -> None:
    needs, is_alone = footprint(closed), rows in (None, 1)
    if needs.dense_work >= (most := _MOST_DENSE_ALONE if is_alone else _MOST_DENSE_WORK):
        raise Unsupported(
            f"it has a matrix product of {needs.dense_work:,} multiplications, and XLA is faster "
            f"from {most:,} on"
        )
    if is_alone and needs.largest >= _LARGEST_ALONE:
        raise Unsupported(
            f"it is a single solve with an array of {needs.largest:,} entries, and XLA is faster "
            f"from {_LARGEST_ALONE:,} on"
        )
    if is_alone and needs.largest_spectrum > _LARGEST_SPECTRUM_ALONE:
        raise Unsupported(
            f"it is a single solve with an `eigh` or `svd` of order {needs.largest_spectrum}, and "
            f"LAPACK is faster beyond {_LARGEST_SPECTRUM_ALONE}"
        )


def _for_cuda(closed: Any, mapped: Sequence[bool], rows: int | None, request: Request) -> Kernel:
    """One thread does all of a row's work, which suits only small rows."""
    translate(closed, "cuda")
    largest = footprint(closed).largest
    if not request.is_forced and (rows is None or largest > _LARGEST_A_THREAD):
        what = "is a single solve" if rows is None else f"has an array of {largest:,} entries"
        raise Unsupported(
            f"it {what}, and on a GPU a kernel suits batches with arrays of up to "
            f'{_LARGEST_A_THREAD:,} entries; pass `engine="kernel"` to try one'
        )
    cuda.check_bindings()
    kernel = _built(closed, mapped, cuda.Cuda(), cuda.CudaKernel)
    if not request.is_forced and kernel.scratch > _MOST_BYTES_A_THREAD:
        raise Unsupported(
            f"a solve needs {kernel.scratch:,} bytes of working memory, and over "
            f"{_MOST_BYTES_A_THREAD:,} a kernel could crowd XLA out of the GPU's memory; pass "
            '`engine="kernel"` to try one'
        )
    return kernel


def run_on_host(
    kernel: CpuKernel, closed: Any, operands: Sequence[Any], rows: int, threads: int | None
) -> list[np.ndarray]:
    """The results for all rows, without XLA. Contiguous inputs are read where they lie.

    The `operands` include the prelude's results. A random key comes back as a pair of words.
    """
    parameters = translate(closed, "cpu").graph.parameters
    inputs: list[Any] = [
        np.require(as_numbers(x, own.dtype), None, ["C", "A"]) if k in kernel.arguments else None
        for k, (x, own) in enumerate(zip(operands, parameters, strict=True))
    ]
    kinds = [shape_of_bits(aval) for aval in closed.out_avals]
    outputs = [aligned_empty((rows, *kind.shape), kind.dtype) for kind in kinds]
    kernel.run(inputs + outputs, rows, threads)
    return outputs
