"""Reductions, products, windows and convolutions: each is a `Reduce` of views of its operands."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxopt_lectures.compiler.functions.arithmetic import identity_of, scalar_rule
from jaxopt_lectures.compiler.ir import scalars
from jaxopt_lectures.compiler.ir.arrays import ArrayType, Node, Reduce, Stride
from jaxopt_lectures.compiler.ir.indices import Shape
from jaxopt_lectures.compiler.ir.scalars import BOOL, FLOAT32, FLOAT64, Constant, Expr, Op, parts
from jaxopt_lectures.compiler.lowering.control import choose
from jaxopt_lectures.compiler.lowering.elementwise import converted, factors_of, mask_times
from jaxopt_lectures.compiler.lowering.graph import GraphBuilder
from jaxopt_lectures.compiler.lowering.interpreter import Lowering
from jaxopt_lectures.compiler.lowering.rules import refuse_unless, rule

_ALGORITHMS: dict[str, np.dtype] = {"F32_F32_F32": FLOAT32, "F64_F64_F64": FLOAT64}


def _identity(g: GraphBuilder, op: Op, kind: ArrayType) -> Node:
    values = [x.value for x in parts(identity_of(op, kind.dtype)) if isinstance(x, Constant)]
    return g.filled(kind, values[0])


def _reduced(
    g: GraphBuilder, out: ArrayType, op: Op, reduced: Shape, xs: Sequence[Node], axes: Sequence[Any]
) -> Node:
    scalar_rule(op, out.dtype)  # It refuses what has no meaning, such as a complex maximum.
    if 0 in reduced:
        return _identity(g, op, out)
    return g.add(Reduce(out, tuple(xs), op, tuple(reduced), tuple(map(tuple, axes))))


def _over_axes(g: GraphBuilder, out: ArrayType, op: Op, x: Node, axes: Sequence[int]) -> Node:
    moved = [*(axis for axis in range(len(x.shape)) if axis not in axes), *sorted(axes)]
    xs = (factors_of(x) if op == Op.ADD else None) or (x,)
    reduced = tuple(x.shape[axis] for axis in sorted(axes))
    return _reduced(g, out, op, reduced, xs, [np.argsort(moved).tolist()] * len(xs))


def _reduction(op: Op) -> Callable[..., Node]:
    def lower(g: GraphBuilder, out: ArrayType, x: Node, *, axes: Sequence[int]) -> Node:
        return _over_axes(g, out, op, x, axes)

    return lower


def _window(op: Op) -> Callable[..., Node]:
    def lower(
        g: GraphBuilder,
        out: ArrayType,
        x: Node,
        *,
        window_dimensions: Any,
        window_strides: Any,
        padding: Any,
        base_dilation: Any,
        window_dilation: Any,
    ) -> Node:
        rank, edges = len(x.shape), _edges(padding, base_dilation)
        x = g.padded(x, _identity(g, op, ArrayType((), x.dtype)), edges)
        indices = _sliding(window_strides, window_dilation, 0, rank)
        windows = g.view(x, (*out.shape, *window_dimensions), indices)
        return _over_axes(g, out, op, windows, range(rank, 2 * rank))

    return lower


def _edges(padding: Any, dilation: Any) -> list[tuple[int, int, int]]:
    return [(low, high, gap - 1) for (low, high), gap in zip(padding, dilation, strict=True)]


def _sliding(strides: Any, gaps: Any, places: int, within: int) -> list[Stride]:
    """The windows' places have the axes from `places` on, and their entries those from `within`."""
    steps = enumerate(zip(strides, gaps, strict=True))
    return [Stride(0, ((places + k, stride), (within + k, gap))) for k, (stride, gap) in steps]


_NAMES = {"sum": Op.ADD, "prod": Op.MUL} | {
    op: op for op in (Op.MAX, Op.MIN, Op.AND, Op.OR, Op.XOR)
}
for _name, _op in _NAMES.items():
    rule(f"reduce_{_name}")(_reduction(_op))
for _name in ("sum", "max", "min"):
    rule(f"reduce_window_{_name}")(_window(_NAMES[_name]))


def _product(
    g: GraphBuilder, out: ArrayType, reduced: Shape, xs: Sequence[Node], axes: Any, precision: Any
) -> Node:
    """Every level of precision is met by working in the result's dtype. An algorithm names one."""
    dtype, levels = out.dtype, precision if isinstance(precision, tuple) else (precision,)
    is_level = all(own is None or isinstance(own, lax.Precision) for own in levels)
    if not is_level and precision is not lax.DotAlgorithmPreset.DEFAULT:
        name = getattr(precision, "name", precision)
        refuse_unless(dtype.kind == "f" and name in _ALGORITHMS, f"a product by {name}")
        dtype = _ALGORITHMS[name]
    else:
        narrows = any(np.promote_types(x.dtype, dtype) != dtype for x in xs)
        refuse_unless(not narrows, f"a product of {xs[0].dtype} whose result is {dtype}")
    kind, (x, y) = ArrayType(out.shape, dtype), (converted(g, x, dtype) for x in xs)
    if dtype.kind == "b":
        lengths = (*out.shape, *reduced)
        both = g.map(operator.and_, *map(g.broadcast, (x, y), (lengths, lengths), axes))
        return _over_axes(g, out, Op.OR, both, range(len(out.shape), len(lengths)))
    if axes[0] == axes[1] and (masked := mask_times(g, x, y)):  # XLA writes this as a sum.
        return converted(g, _reduced(g, kind, Op.ADD, reduced, [masked], axes[:1]), out.dtype)
    return converted(g, _reduced(g, kind, Op.ADD, reduced, (x, y), axes), out.dtype)


@rule("dot_general", ignores="preferred_element_type")
def _dot_general(
    g: GraphBuilder, out: ArrayType, x: Node, y: Node, *, dimension_numbers: Any, precision: Any
) -> Node:
    summed, batched = dimension_numbers
    rank, first_free, axes = len(out.shape), len(batched[0]), []
    for operand, own_summed, own_batched in zip((x, y), summed, batched, strict=True):
        free = [a for a in range(len(operand.shape)) if a not in (*own_summed, *own_batched)]
        places = {axis: k for k, axis in enumerate(own_batched)}
        places |= {axis: first_free + k for k, axis in enumerate(free)}
        places |= {axis: rank + k for k, axis in enumerate(own_summed)}
        first_free += len(free)
        axes.append([places[axis] for axis in range(len(operand.shape))])
    return _product(g, out, tuple(x.shape[axis] for axis in summed[0]), (x, y), axes, precision)


def _or_zero(is_kept: Expr, x: Expr) -> Expr:
    return scalars.select(is_kept, x, 0)


@rule("conv_general_dilated", ignores="preferred_element_type")
def _convolve(
    g: Lowering,
    out: ArrayType,
    x: Node,
    weights: Node,
    *,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    precision: Any,
) -> Node:
    """Over the axes: example, group, output in it, places; and summed, input and window."""
    x_order, weights_order, out_order = dimension_numbers
    x, weights = g.transposed(x, x_order), g.transposed(weights, weights_order)
    edges = _edges([(0, 0)] * 2 + [*padding], (1, 1, *lhs_dilation))
    examples, features, *places = (out.shape[axis] for axis in out_order)
    groups, (inputs, *window) = feature_group_count * batch_group_count, weights.shape[1:]
    outputs, rank = features // groups, len(places)
    by_group = [
        ((1, examples),) * (batch_group_count > 1),
        ((1, inputs),) * (feature_group_count > 1),
    ]
    indices = [Stride(0, ((0, 1), *by_group[0])), Stride(0, ((2 + rank, 1), *by_group[1]))]
    indices += _sliding(window_strides, rhs_dilation, 2, 3 + rank)
    weights = g.reshaped(weights, (groups, outputs, inputs, *window))
    summed = list(range(3 + rank, 4 + 2 * rank))
    axes = [0, 1, *range(3, 3 + rank), *summed], [1, 2, *summed]
    kind, reduced = ArrayType((examples, groups, outputs, *places), out.dtype), (inputs, *window)

    def patches(x: Node) -> Node:
        padded = g.padded(x, g.filled(ArrayType((), x.dtype), 0), edges)
        return g.view(padded, (examples, groups, *places, *reduced), indices)

    def plain(_: Any = ()) -> list[Node]:
        return [_product(g, kind, reduced, (patches(x), weights), axes, precision)]

    def without_padding(_: Any) -> list[Node]:
        """XLA leaves out those terms, which shows if a weight is not finite."""
        lengths = (*kind.shape, *reduced)
        is_inside = g.broadcast(patches(g.filled(ArrayType(x.shape, BOOL), True)), lengths, axes[0])
        own = g.map(_or_zero, is_inside, g.broadcast(weights, lengths, axes[1]))
        return [
            _product(g, kind, reduced, (patches(x), own), (axes[0], range(len(lengths))), precision)
        ]

    if weights.dtype.kind == "f" and np.max(edges) > 0:
        is_finite = _over_axes(
            g, ArrayType((), BOOL), Op.AND, g.map(scalars.is_finite, weights), range(3 + rank)
        )
        (found,) = choose(g, [kind], is_finite, [without_padding, plain])
    else:
        (found,) = plain()
    found = g.reshaped(found, (examples, features, *places))
    return g.transposed(found, np.argsort(out_order).tolist())
