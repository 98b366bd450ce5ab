"""Finds what may differ between lanes (Karrenberg and Hack, 2011).

The rest stays scalar: shared data are read in place, counters give plain addresses, and a branch
on which the lanes must agree needs no mask.
"""

import collections
from collections.abc import Sequence
from typing import Any

from jaxopt_lectures.compiler.ir.scalars import Expr, Op
from jaxopt_lectures.compiler.ir.statements import (
    Branch,
    Claim,
    Copy,
    Load,
    Loop,
    Nest,
    Region,
    Transfer,
)

_CLAIM = object()  # Where all differences come from.


def find_varying(program: Region, expressions: Sequence[Expr]) -> set[Any]:
    """The expressions and buffers that need a value in each lane."""
    dependents: dict[Any, list[Any]] = collections.defaultdict(list)
    for x in expressions:
        if x.op != Op.COUNT_LANES:
            for source in (*x.args, x.buffer) if isinstance(x, Load) else x.args:
                dependents[source].append(x)
    _link_writes(program, None, dependents)
    varying, waiting = set(), [_CLAIM]
    while waiting:
        if (item := waiting.pop()) not in varying:
            varying.add(item)
            waiting += dependents.get(item, ())
    return varying


def _link_writes(region: Region, condition: Expr | None, dependents: dict[Any, list[Any]]) -> None:
    for statement in region.statements:
        if isinstance(statement, Branch | Loop):
            _link_writes(statement.body, getattr(statement, "condition", None), dependents)
        elif isinstance(statement, Nest):
            for write in statement.writes:
                for source in (*write.operands, *[condition] * write.masked):
                    dependents[source].append(write.buffer)
                if write.accumulator is not None:
                    dependents[write.value].append(write.accumulator)
        elif isinstance(statement, Copy):
            for origin in (statement.source, *[condition] * statement.masked):
                dependents[origin].append(statement.target)
        elif isinstance(statement, Claim):
            dependents[_CLAIM].append(statement.target)
        elif isinstance(statement, Transfer):
            dependents[_CLAIM] += [own for own, _ in statement.pairs if own.argument is None]
