"""Runs kernels on a CPU. Each thread calls `run(job)`, and takes rows until there are none left.

A *job* is an array of 64-bit words: the next row, the count of rows, how many to claim at once, a
flag that stops the run, and then a pointer for each argument.

A kernel without rows may call others, its *links*. Its first word then points to a table of their
jobs. Each of those begins with the address of its own `run`, and a flag for a lack of memory.
"""

import ctypes
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxopt_lectures.compiler.ir.refusal import Unsupported
from jaxopt_lectures.compiler.targets import cache, llvm
from jaxopt_lectures.compiler.targets.processor import host, usable_cores

JOB_HEADER = 4
_FAILED, _STOP = 1, 3
_LARGEST_SHARE = 64  # Neighbouring rows share cache lines, so a thread claims many at once.
_RUN = ctypes.CFUNCTYPE(ctypes.c_uint8, ctypes.c_void_p)


@dataclasses.dataclass(eq=False)
class CpuKernel:
    """Machine code for this process, made when it is first needed and freed with this object.

    Attributes:
        arguments, scratch: As in `Code`.
        links: The places in the table of the kernels that it calls.
        digest: The key of its code in the cache.
        compile_code: None if the code can only come from there.
    """

    arguments: Sequence[int]
    lanes: int
    scratch: int
    links: Sequence[int]
    digest: bytes
    compile_code: Callable[[], bytes] | None = None

    def __post_init__(self) -> None:
        self._engine: Any = None
        self._lock = threading.Lock()

    def load(self) -> None:
        """Set `entry` to the address of `run`, which returns whether it lacked memory."""
        with self._lock:  # A second engine would free the code of the first.
            if self._engine is None:
                engine = llvm.load(self._code(), host().machine(0, jit=True))
                self._engine, self.entry = engine, int(engine.get_function_address("run"))
                self._run, self.compile_code = _RUN(self.entry), None

    def _code(self) -> bytes:
        if (code := cache.read(self.digest)) is None:
            if self.compile_code is None:
                raise Unsupported("its code has left the cache")
            cache.write(self.digest, code := self.compile_code())
        return code

    def threads_for(self, rows: int, threads: int | None) -> int:
        return max(1, min(threads or usable_cores(), -(-rows // self.lanes)))

    def share_for(self, rows: int, threads: int) -> int:
        return max(1, min(_LARGEST_SHARE, rows // (16 * self.lanes * threads)))

    def as_link(self, addresses: Sequence[int]) -> Any:
        """A job for another kernel to run. That supplies the first input and the only output."""
        own = [addresses[k] for k in self.arguments[2:]]
        return _words([self.entry, 0, 0, 0, 0, 0, *own])

    def run(
        self,
        addresses: Sequence[int],
        rows: int,
        threads: int | None,
        links: Mapping[int, Any],
        owner: Any,
        is_brief: bool = False,
    ) -> None:
        """Run on contiguous arrays, the inputs and then the outputs, which `owner` keeps alive
        with the kernels of the `links`. Ctrl-C ends it at once, unless it `is_brief`."""
        self.load()
        threads = 1 if rows == 1 else self.threads_for(rows, threads)
        table = (ctypes.c_uint64 * (max(links, default=0) + 1))()
        for place, own in links.items():
            table[place] = ctypes.addressof(own)
        header = [ctypes.addressof(table) if links else 0, rows, self.share_for(rows, threads), 0]
        job = _words(header + [addresses[k] for k in self.arguments])

        def work(_: Any) -> bool:
            return bool(self._run(job) & 1) or any(own[_FAILED] for own in links.values())

        pool = None if is_brief else _workers(os.getpid())
        try:  # Each thread holds on to the code and the arrays for as long as it runs.
            if any(list((pool.map if pool else map)(work, [(table, owner)] * threads))):
                raise MemoryError(f"A kernel could not get {self.scratch:,} bytes of memory.")
        except KeyboardInterrupt:
            if pool:  # It may have lost track of a thread that it was starting.
                _workers.cache_clear()
                pool.shutdown(wait=False)
            raise
        finally:
            for own in (job, *links.values()):
                own[_STOP] = 1


@functools.cache
def _workers(process: int) -> ThreadPoolExecutor:
    """It starts threads as they are needed. A fork has none of them, and so gets its own."""
    return ThreadPoolExecutor(max(4 * usable_cores(), 32), "jaxopt_lectures")


def _words(values: Sequence[int]) -> Any:
    return (ctypes.c_uint64 * len(values))(*values)
