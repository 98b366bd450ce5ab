"""From a jaxpr to the text of an LLVM function, stage by stage."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

from jaxopt_lectures.compiler import translation
from jaxopt_lectures.compiler.codegen.emitter import Emitter
from jaxopt_lectures.compiler.codegen.expressions import Machine
from jaxopt_lectures.compiler.codegen.instructions import Function
from jaxopt_lectures.compiler.ir.refusal import Unsupported
from jaxopt_lectures.compiler.ir.statements import Region
from jaxopt_lectures.compiler.ir.verifier import check_program
from jaxopt_lectures.compiler.passes.dead_code import remove_dead_code
from jaxopt_lectures.compiler.passes.divergence import find_varying
from jaxopt_lectures.compiler.passes.placement import place_expressions
from jaxopt_lectures.compiler.passes.storage import assign_storage
from jaxopt_lectures.compiler.schedule import lanes
from jaxopt_lectures.compiler.schedule.builder import Builder, Unrolling

_MOST_OPERATIONS = 150_000  # LLVM would take a minute or more over a longer kernel.


class Target(Machine, Protocol):
    """A kind of processor.

    Attributes:
        platform: Its name in JAX.
        group: How many lanes or threads keep step.
        most_scratch: The bytes of working memory that a kernel may have for each vector or thread.
        lacks: Scalar operations that it cannot do.
    """

    @property
    def platform(self) -> str: ...

    @property
    def group(self) -> int: ...

    @property
    def most_scratch(self) -> int: ...

    @property
    def lacks(self) -> tuple[str, ...]: ...

    @property
    def unrolling(self) -> Unrolling: ...

    @property
    def emitter(self) -> type[Emitter]: ...


@dataclasses.dataclass(frozen=True)
class Code:
    """A kernel that is ready for LLVM.

    Attributes:
        arguments: The places of those that it reads or writes, among the inputs, then the outputs.
        scratch: The bytes of working memory that it needs.
    """

    function: Function
    arguments: tuple[int, ...]
    scratch: int


def schedule(closed: Any, mapped: Sequence[bool], target: Target) -> Region:
    """The program of `closed`: for each row of the `mapped` inputs, or once if there are none."""
    builder, found = Builder(target.unrolling), translation.translate(closed, target.platform)
    if any(mapped):
        return lanes.row_after_row(builder, found.graph, found.mapped(mapped), target.group)
    return lanes.one_call(builder, found.graph)


def generate(closed: Any, mapped: Sequence[bool], target: Target) -> Code:
    verify = check_program if translation.VERIFIES else lambda _: None
    verify(program := schedule(closed, mapped, target))
    expressions = remove_dead_code(program)
    verify(program)
    if len(expressions) > _MOST_OPERATIONS:
        raise Unsupported(
            f"its kernel would have {len(expressions):,} operations, over the limit of "
            f"{_MOST_OPERATIONS:,}; write long Python loops as `lax.scan`"
        )
    if lacking := [x.op for x in expressions if x.op in target.lacks and x.dtype.kind == "f"]:
        raise Unsupported(f"it uses `{lacking[0]}` of floats, which this processor lacks")
    varying = find_varying(program, expressions) if target.lanes > 1 else set()
    placement = place_expressions(program, expressions)
    storage = assign_storage(program, placement, varying, target.lanes)
    if storage.scratch > target.most_scratch:
        raise Unsupported(
            f"its size is too large: a solve needs {storage.scratch // target.lanes:,} bytes of "
            f"working memory, and a kernel allows {target.most_scratch // target.lanes:,}"
        )
    function = target.emitter(placement, storage, varying, target).function(program)
    return Code(function, tuple(sorted(function.module.arguments)), storage.scratch)
