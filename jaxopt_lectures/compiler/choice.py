"""Chooses the kernel for a jaxpr: its lanes, or that XLA would be faster."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxopt_lectures.compiler.footprint import footprint, remembered
from jaxopt_lectures.compiler.ir.refusal import Unsupported, faults_as_refusals
from jaxopt_lectures.compiler.pipeline import generate
from jaxopt_lectures.compiler.request import FEW_ROWS, Request
from jaxopt_lectures.compiler.targets import cuda, ptx
from jaxopt_lectures.compiler.targets.cpu import Cpu
from jaxopt_lectures.compiler.targets.probation import check_platform
from jaxopt_lectures.compiler.targets.processor import host, usable_cores
from jaxopt_lectures.compiler.targets.running import CpuKernel
from jaxopt_lectures.compiler.translation import translate

Kernel = CpuKernel | cuda.CudaKernel

# XLA's threads and libraries are faster for a single solve with an array of so many entries. For
# one that Python waits for, it takes many more to make up for XLA's seconds of compilation.
_LARGEST_ALONE, _LARGEST_AWAITED = 2**17, 2**21
_LARGEST_SPECTRUM_ALONE = 16  # So they are with eigenvalues or singular values beyond this order.
# So they are with so many multiplications in a dense product: alone, and in a batch.
_MOST_DENSE_ALONE, _MOST_DENSE_WORK = 2**20, 2**23
_LARGE = 2**14  # With a larger array, a few rows are faster one by one than in a vector.
_CACHED_BYTES_A_LANE = 2**18  # A vector of larger solves falls out of the cache.
_LONG_SCAN = 100  # Steps.
_LARGEST_A_THREAD = 2**11  # On a GPU.
_MOST_VECTORS = 2  # Side by side: more would not fit the registers.


def _built(closed: Any, mapped: Sequence[bool], target: Any) -> Kernel:
    def build() -> Kernel | str:
        try:
            with faults_as_refusals():
                return target.kernel(generate(closed, mapped, target))
        except Unsupported as reason:
            return str(reason)

    if isinstance(found := remembered(closed, (tuple(mapped), target), build), str):
        raise Unsupported(found)
    return found


def for_cpu(closed: Any, mapped: Sequence[bool], rows: int | None, request: Request) -> Kernel:
    """With one lane, a core takes the rows one by one, and vectorises each one's loops instead."""
    translate(closed, "cpu")
    needs = footprint(closed)
    native = host().vector_bytes // max(needs.float_bytes, 4)
    check_platform()
    is_optimised = not jax.config.read("jax_disable_most_optimizations")

    def with_lanes(most: int) -> Kernel:
        target = Cpu(
            host(),
            1 << (most.bit_length() - 1),
            most == 1,
            is_optimised,
            request.is_compact,
            request.is_link,
        )
        return _built(closed, mapped, target)

    if not request.is_forced:
        _check_xla_is_slower(closed, rows, request.is_awaited)
    if rows is None:
        return with_lanes(1)
    if request.lanes is not None:
        return with_lanes(min(request.lanes, _MOST_VECTORS * native))
    if not request.is_forced and needs.largest > _LARGE and rows <= FEW_ROWS * usable_cores():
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


def _check_xla_is_slower(closed: Any, rows: int | None, is_awaited: bool) -> None:
    needs, is_alone = footprint(closed), rows in (None, 1)
    if needs.dense_work >= (most := _MOST_DENSE_ALONE if is_alone else _MOST_DENSE_WORK):
        raise Unsupported(
            f"it has a matrix product of {needs.dense_work:,} multiplications, and XLA is faster "
            f"from {most:,} on"
        )
    # A kernel inside this one would lose its threads.
    most = _LARGEST_AWAITED if is_awaited and not needs.has_threads else _LARGEST_ALONE
    most = max(most, translate(closed, "cpu").blocked + 1)
    if is_alone and needs.largest >= most and not needs.is_sparse:
        raise Unsupported(
            f"it is a single solve with an array of {needs.largest:,} entries, and XLA is faster "
            f"from {most:,} on"
        )
    if is_alone and needs.largest_spectrum > _LARGEST_SPECTRUM_ALONE:
        raise Unsupported(
            f"it is a single solve with an `eigh` or `svd` of order {needs.largest_spectrum}, and "
            f"LAPACK is faster beyond {_LARGEST_SPECTRUM_ALONE}"
        )


def for_cuda(closed: Any, mapped: Sequence[bool], rows: int | None, request: Request) -> Kernel:
    """A small row gets a thread. Warps have not yet run on a card, so they must be asked for."""
    translate(closed, "cuda")
    cuda.check_bindings()
    try:
        if rows is None:
            raise Unsupported("it is a single solve")
        if (largest := footprint(closed).largest) > _LARGEST_A_THREAD:
            raise Unsupported(f"it has an array of {largest:,} entries, over {_LARGEST_A_THREAD:,}")
        return _built(closed, mapped, ptx.Threads())
    except Unsupported as reason:
        if not request.is_forced:
            raise Unsupported(
                f'a GPU\'s thread does not suit it: {reason}; `engine="kernel"` tries a warp'
            ) from None
    return _built(closed, mapped, ptx.Warps())
