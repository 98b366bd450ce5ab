"""Calls, branches and loops.

Lanes that have left a loop go on computing, and their results are never read. So what a loop
carries needs no mask: it is copied out once, when a lane leaves.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal, jaxpr_as_fun

from jaxopt_lectures.compiler.ir.indices import Index, Position, flatten, index_of
from jaxopt_lectures.compiler.ir.scalars import (
    BOOL,
    INT32,
    INT64,
    Expr,
    Unsupported,
    constant,
    equal,
)
from jaxopt_lectures.compiler.ir.statements import Buffer, Region
from jaxopt_lectures.compiler.lowering.builder import Array, Builder
from jaxopt_lectures.compiler.lowering.interpreter import (
    RULES,
    ArrayType,
    constant_array,
    evaluate,
    evaluate_function,
    rule,
    type_of,
)
from jaxopt_lectures.compiler.lowering.views import view
from jaxopt_lectures.tracing.quirks import open_jaxpr, scan_counts
from jaxopt_lectures.tracing.rewriting import runs_at_most_once, while_operands

_MOST_UNROLLED = 160  # Equations in all the iterations of a scan that is written out.

Arrays = Sequence[Array]


class Variables:
    """Arrays that are assigned more than once."""

    def __init__(self, b: Builder, kinds: Sequence[Any], **facts: Any) -> None:
        self._builder, self._kinds = b, kinds
        self.buffers = [b.buffer(math.prod(kind.shape), kind.dtype, **facts) for kind in kinds]

    def read(self) -> list[Array]:
        pairs = zip(self.buffers, self._kinds, strict=True)
        return [self._builder.in_buffer(buffer, kind.shape, kind.dtype) for buffer, kind in pairs]

    def assign(self, arrays: Arrays, masked: bool = False) -> None:
        self._builder.assign(self.buffers, arrays, masked)

    def set_results(self, arrays: Sequence[Array | None], masked: bool = True) -> None:
        """Assign those that are not None, none of which reads these variables."""
        for buffer, array in zip(self.buffers, arrays, strict=True):
            if array is not None:
                self._builder.write(buffer, array, masked=masked)

    def start_results(self, arrays: Sequence[Array | None]) -> None:
        """Give small ones a value in any case, or they would keep a register until the next use."""
        b = self._builder
        for buffer, kind, array in zip(self.buffers, self._kinds, arrays, strict=True):
            if array is not None:
                b.copy(buffer, array)
            elif not b.looped(kind.shape):
                b.write(buffer, b.filled(kind.shape, constant(0, kind.dtype)))


def _call(key: str) -> Callable[..., list[Array]]:
    return lambda b, out, *xs, **parameters: evaluate(b, parameters[key], xs)


RULES.update(dict.fromkeys(["jit", "remat2", "checkpoint"], _call("jaxpr")))
RULES.update(dict.fromkeys(["closed_call", "custom_jvp_call"], _call("call_jaxpr")))
RULES.update(custom_vjp_call=_call("call_jaxpr"), custom_vmap_call=_call("call"))


@rule("custom_linear_solve")
def _linear_solve(b: Builder, out: Any, *xs: Array, const_lengths: Any, jaxprs: Any) -> Arrays:
    first = const_lengths.matvec + const_lengths.vecmat
    arguments = (*xs[first : first + const_lengths.solve], *xs[sum(const_lengths) :])
    return evaluate(b, jaxprs.solve, arguments)


@rule("platform_index")
def _platform_index(b: Builder, out: ArrayType, *, platforms: Any) -> Array:
    """A kernel takes the branch for any platform, or else the one for a CPU."""
    general = [k for k, names in enumerate(platforms) if names is None]
    if not (found := general or [k for k, names in enumerate(platforms) if "cpu" in names]):
        raise Unsupported("it uses `platform_dependent` with no default")
    return b.filled((), constant(found[0], INT32))


@rule("cond")
def _cond(
    b: Builder, out: Any, which: Array, *xs: Array, branches: Any, branches_platforms: Any = None
) -> Arrays:
    index, last = which.item(), len(branches) - 1
    if index.op == "convert" and index.args[0].dtype.kind == "b" and last == 1:
        conditions = [~index.args[0], index.args[0]]
    else:
        middle = [equal(index, k) for k in range(1, last)]
        conditions = [index <= 0, *middle, index >= last] if last else [index.like(0) <= 0]
    return _choose(b, out, xs, list(zip(conditions, branches, strict=True)))


def _choose(
    b: Builder,
    kinds: Sequence[ArrayType],
    xs: Arrays,
    cases: list[tuple[Expr, Any]],
    defaults: Sequence[Array | None] = (),
) -> Arrays:
    """The outputs of the jaxpr whose condition holds, or else the `defaults`."""
    for condition, jaxpr in cases:
        if condition.holds(True):
            return evaluate(b, jaxpr, xs)
    # What a branch only passes on is stored beforehand, so that the others can update it in place.
    passed = [_passed_on(b, jaxpr, xs) for _, jaxpr in cases]
    defaults = defaults or [next(filter(None, one), None) for one in zip(*passed, strict=True)]
    xs = [b.reusable(x) if x in defaults else x for x in xs]
    results = Variables(b, kinds)
    results.start_results(defaults)
    for (condition, jaxpr), own in zip(cases, passed, strict=True):
        is_done = [x is not None and x is d for x, d in zip(own, defaults, strict=True)]
        if not all(is_done):
            with b.branch(condition):
                found = evaluate(b, jaxpr, xs)
                results.set_results([None if d else x for x, d in zip(found, is_done, strict=True)])
    return results.read()


def _passed_on(b: Builder, closed: Any, xs: Arrays) -> list[Array | None]:
    """For each output, the operand or the constant that it is, if any."""
    jaxpr = open_jaxpr(closed)[0]
    operands = dict(zip(jaxpr.invars, xs, strict=True))
    return [
        constant_array(b, var.val, type_of(var)) if isinstance(var, Literal) else operands.get(var)
        for var in jaxpr.outvars
    ]


def is_stopped() -> Expr:
    """Whether the caller has given up, as after Ctrl-C."""
    return Expr("is_stopped", BOOL)


def _repeat(
    b: Builder, start: Arrays, goes_on: Callable[[Arrays], Expr], step: Callable[[Arrays], Arrays]
) -> Arrays:
    body = Region()
    carried, results = Variables(b, start, scope=body), Variables(b, start)
    carried.assign(start)
    results.start_results([None] * len(start))
    with b.loop(body):
        values = carried.read()
        with b.branch(~goes_on(values), exits=True):
            results.set_results(values)
        carried.assign(step(values))
    return results.read()


@rule("while")
def _while(
    b: Builder,
    out: Any,
    *xs: Array,
    cond_jaxpr: Any,
    body_jaxpr: Any,
    cond_nconsts: int,
    body_nconsts: int,
) -> Arrays:
    if cond_jaxpr.out_avals[0].shape:
        loop = functools.partial(_while_any, cond_jaxpr, body_jaxpr, cond_nconsts, body_nconsts)
        return evaluate_function(b, loop, xs)
    for_test, for_body, start = while_operands(xs, cond_nconsts, body_nconsts)
    if runs_at_most_once(cond_jaxpr, body_jaxpr, cond_nconsts):
        start = list(map(b.reusable, start))
        runs = evaluate(b, cond_jaxpr, for_test + start)[0].item()
        return _choose(b, out, for_body + start, [(runs, body_jaxpr)], start)
    for_test, for_body = list(map(b.reusable, for_test)), list(map(b.reusable, for_body))

    def goes_on(values: Arrays) -> Expr:
        """The results of a run that was stopped are never read."""
        return evaluate(b, cond_jaxpr, [*for_test, *values])[0].item() & ~is_stopped()

    return _repeat(b, start, goes_on, lambda values: evaluate(b, body_jaxpr, [*for_body, *values]))


def _while_any(test: Any, body: Any, cond_nconsts: int, body_nconsts: int, *xs: Any) -> Any:
    """Under `vmap` each entry has a predicate, and keeps its values once that is false."""
    for_test, for_body, start = while_operands(xs, cond_nconsts, body_nconsts)

    def tested(values: list[Any]) -> Any:
        return jaxpr_as_fun(test)(*for_test, *values)[0], values

    def step(carry: Any) -> Any:
        goes_on, values = carry
        pairs = zip(jaxpr_as_fun(body)(*for_body, *values), values, strict=True)
        return tested([jnp.where(goes_on.T, new.T, old.T).T for new, old in pairs])

    return lax.while_loop(lambda carry: jnp.any(carry[0]), step, tested(start))[1]


@rule("scan")
def _scan(
    b: Builder,
    out: list[ArrayType],
    *xs: Array,
    jaxpr: Any,
    length: int,
    reverse: bool,
    num_consts: int = 0,
    num_carry: int = 0,
    ft_in: Any = None,
    ft_out: Any = None,
) -> Arrays:
    if len(open_jaxpr(jaxpr)[0].outvars) != len(out):
        raise Unsupported("it uses the primitive `scan` with outputs that its body lacks")
    num_consts, num_carry = scan_counts(num_consts, num_carry, ft_in)
    for_body, start, tables = while_operands(xs, num_consts, num_carry)
    shared, tables = list(map(b.reusable, for_body)), list(map(b.reusable, tables))
    is_unrolled = length * len(open_jaxpr(jaxpr)[0].eqns) <= _MOST_UNROLLED and not any(
        map(b.looped, [x.shape for x in xs] + [kind.shape for kind in out])
    )
    if not is_unrolled:  # Stored once, and not in every iteration.
        tables = [x if x.entries is None else b.stored(x) for x in tables]
    stacked = Variables(b, out[num_carry:])

    def iterate(done: Index, values: Arrays) -> Arrays:
        row = done * -1 + (length - 1) if reverse else done
        rows = [view(b, x, x.shape[1:], lambda position: (row, *position)) for x in tables]
        found = evaluate(b, jaxpr, [*shared, *values, *rows])
        for buffer, y in zip(stacked.buffers, found[num_carry:], strict=True):
            _write_row(b, buffer, row, y)
        return found[:num_carry]

    def step(values: Arrays) -> Arrays:
        done = values[0].item()
        return [b.filled((), done + 1), *iterate(index_of(done), values[1:])]

    if is_unrolled or length == 0:
        end = functools.reduce(lambda values, k: iterate(k, values), range(length), start)
    else:
        zero = b.filled((), constant(0, INT64))
        end = _repeat(b, [zero, *start], lambda values: values[0].item() < length, step)[1:]
    return [*end, *stacked.read()]


def _write_row(b: Builder, table: Buffer, row: Index, values: Array) -> None:
    def address(position: Position) -> Index:
        return row * values.size + flatten(position, values.shape)

    b.write(table, values, address)
