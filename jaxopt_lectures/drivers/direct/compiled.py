"""Finds the kernel of a jitted function by the structure and shapes of its inputs: in memory, then
on disk, and only then by tracing it."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jaxlib
import numpy as np

from jaxopt_lectures.compiler.calls.direct import DirectCall, Layout
from jaxopt_lectures.compiler.calls.plain import with_prelude
from jaxopt_lectures.compiler.ir.refusal import Unsupported
from jaxopt_lectures.compiler.kernels import load, translation_of
from jaxopt_lectures.compiler.request import FEW_ROWS, Request
from jaxopt_lectures.compiler.targets import cache, llvm
from jaxopt_lectures.compiler.targets.probation import check_platform
from jaxopt_lectures.compiler.targets.processor import host, usable_cores
from jaxopt_lectures.compiler.targets.running import CpuKernel
from jaxopt_lectures.core.batch import Batch
from jaxopt_lectures.drivers.engines import TracedFunction
from jaxopt_lectures.pytrees.records import PyTree, Static
from jaxopt_lectures.pytrees.spelling import Nameless, as_json, from_json, nodes_of, spelled
from jaxopt_lectures.pytrees.trees import from_bits, key_type
from jaxopt_lectures.tracing.caches import MOST_PROGRAMS, bounded, without_collection
from jaxopt_lectures.tracing.staging import ComparableJaxpr

# `device_put` takes five times as long for each array as a jitted call, which must be compiled.
_CALLS_BEFORE_JIT, _MOST_JITTED_BYTES = 16, 2**20
# Libraries whose own JAX code may be lowered in place of one of their primitives.
_LOWERED = ("equinox", "lineax")


@dataclasses.dataclass(frozen=True)
class Signature:
    """All that a kernel depends on, besides this package, its libraries and the machine.

    Attributes:
        kinds: The shape, dtype and weakness of each leaf of one solve.
        rows: As many as need the same kernel as the batch's; None for a single solve.
        settings: All of JAX's.
    """

    function: Any
    structure: Any
    kinds: tuple[Any, ...]
    mapped: tuple[bool, ...]
    rows: int | None
    request: Request
    settings: tuple[Any, ...]

    @classmethod
    def of(cls, function: Any, batch: Batch, request: Request) -> "Signature":
        kinds = tuple(map(_kind_of_row, batch.leaves, batch.mapped))
        rows = min(len(batch.rows[0]), FEW_ROWS * usable_cores() + 1) if batch.rows else None
        request = dataclasses.replace(request, threads=None) if request.threads else request
        settings = tuple(jax.config.values.values())
        return cls(function, batch.structure, kinds, batch.mapped, rows, request, settings)

    def batch(self) -> Batch:
        leaves = [
            jax.ShapeDtypeStruct((self.rows,) * own + shape, dtype, weak_type=is_weak)
            for (shape, dtype, is_weak), own in zip(self.kinds, self.mapped, strict=True)
        ]
        return Batch(leaves, self.mapped, self.structure)

    def key(self) -> bytes:
        """Raises `Nameless` if there can be none."""
        versions = [own.__version__ for own in (jax, jaxlib, np)]
        versions += [getattr(sys.modules.get(name), "__version__", None) for name in _LOWERED]
        machine = host(), usable_cores(), jax.default_backend(), llvm.binding().llvm_version_info
        parts: list[Any] = [
            spelled((self.function.__wrapped__, self.structure)),
            self.kinds,
            self.mapped,
        ]
        parts += [self.rows, self.request, self.settings, versions, machine, cache.source_digest()]
        return hashlib.sha256(repr(parts).encode()).digest()

    def known_nodes(self) -> dict[str, Any]:
        """Those that an output may take from the inputs, or from what their functions return."""
        nodes = dict(nodes_of(self.structure))
        for program in _programs(nodes):
            nodes.update(nodes_of(jax.tree.structure(program.output)))
        return nodes


def _kind_of_row(leaf: Any, is_mapped: bool) -> tuple[Any, ...]:
    if type(leaf) is np.ndarray:  # A tenth of the time that JAX would take.
        return leaf.shape[is_mapped:], jax.dtypes.canonicalize_dtype(leaf.dtype), False
    kind = jax.typeof(leaf)
    return kind.shape[is_mapped:], kind.dtype, kind.weak_type


def _programs(nodes: dict[str, Any]) -> Iterator[ComparableJaxpr]:
    statics = [node[1].value for node in nodes.values() if node and node[0] is Static]
    return (own for own in statics if isinstance(own, ComparableJaxpr))


@dataclasses.dataclass(frozen=True, eq=False)
class Compiled:
    """A `call`, and the `structure` of its outputs.

    Attributes:
        keys: For each output, its dtype if it is a random key.
        tables: Its last operands, if they are all constant, as the indices of a sparse pattern are.
        with_prelude: Gives all its operands, if XLA must compute some.
    """

    call: DirectCall
    structure: Any
    keys: Sequence[Any]
    tables: Sequence[np.ndarray] = ()
    with_prelude: Any = None
    _calls: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    @property
    def is_storable(self) -> bool:
        is_small = sum(own.nbytes for own in self.tables) <= cache.MOST_BYTES // 16
        return is_small and not (self.with_prelude or any(self.keys))

    def operands(self, leaves: list[Any]) -> list[Any]:
        return self.with_prelude(leaves) if self.with_prelude else [*leaves, *self.tables]

    def outputs(self, arrays: list[np.ndarray], device: Any) -> PyTree:
        is_often = next(self._calls) >= _CALLS_BEFORE_JIT and device is None
        is_small = is_often and sum(own.nbytes for own in arrays) <= _MOST_JITTED_BYTES
        leaves = _as_they_are(arrays) if is_small else jax.device_put(arrays, device)
        return self.structure.unflatten(
            map(from_bits, leaves, self.keys) if any(self.keys) else leaves
        )


@jax.jit
def _as_they_are(arrays: list[np.ndarray]) -> list[Any]:
    return arrays


@bounded
@functools.lru_cache(maxsize=MOST_PROGRAMS)
@without_collection()
def compiled(signature: Signature) -> Compiled | None:
    """None if it has no kernel."""
    key = None
    if cache.folder() and _was_source_loaded():
        with contextlib.suppress(Nameless, Unsupported):
            key = signature.key()
            check_platform()
            if entry := cache.read(key):
                return _restored(json.loads(entry), signature)
    found = _traced(signature)
    if key and found and found.is_storable and cache.is_source_loaded():
        with contextlib.suppress(Nameless):
            cache.write(key, json.dumps(_entry(found, signature)).encode())
    return found


@functools.cache
def _was_source_loaded() -> bool:
    """When its digest was taken. After a later change, what is on disk is still right to read."""
    return bool(cache.source_digest()) and cache.is_source_loaded()


def _traced(signature: Signature) -> Compiled | None:
    program = TracedFunction(signature.function, signature.batch())
    kernel, closed = program.kernel("cpu", signature.request), program.jaxpr
    if not isinstance(kernel, CpuKernel):
        return None
    try:
        load(kernel)
    except Unsupported:
        return None
    translation = translation_of(closed, "cpu")
    extra = translation.graph.parameters[len(closed.in_avals) :]
    call = DirectCall.of(kernel, closed, [own.dtype for own in extra])
    found = functools.partial(Compiled, call, program.structure, [*map(key_type, closed.out_avals)])
    if len(translation.tables) == len(extra):
        return found(list(translation.tables.values()))
    return found((), functools.partial(with_prelude, closed, "cpu", mapped=signature.mapped))


def _entry(found: Compiled, signature: Signature) -> Any:
    call, kernel = found.call, found.call.kernel
    facts = [kernel.arguments, kernel.lanes, kernel.scratch, kernel.links, kernel.digest.hex()]
    tables = [(own.dtype.str, own.tobytes().hex()) for own in found.tables]
    structure = as_json(found.structure, signature.known_nodes())
    return [facts, call.inputs, call.outputs, structure, tables]


def _restored(entry: Any, signature: Signature) -> Compiled:
    (*facts, digest), inputs, outputs, structure, tables = entry
    arguments, lanes, scratch, links = facts
    load(kernel := CpuKernel(arguments, lanes, scratch, links, bytes.fromhex(digest)))
    inputs, outputs = ([Layout(*own) for own in side] for side in (inputs, outputs))
    structure = from_json(structure, signature.known_nodes())
    tables = [np.frombuffer(bytes.fromhex(digits), dtype) for dtype, digits in tables]
    return Compiled(DirectCall(kernel, inputs, outputs), structure, [None] * len(outputs), tables)
