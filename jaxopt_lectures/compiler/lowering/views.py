"""Rules that only move entries to places which are known beforehand."""

import itertools
import math
from typing import Any

from jaxopt_lectures.compiler.ir.arrays import ArrayType, Iota, Node
from jaxopt_lectures.compiler.ir.indices import replaced
from jaxopt_lectures.compiler.lowering.elementwise import converted
from jaxopt_lectures.compiler.lowering.graph import GraphBuilder
from jaxopt_lectures.compiler.lowering.rules import rule

_OF_PLACEMENT = "axes layout context_mesh unconstrained_dims dst_sharding concrete_mesh"


@rule("copy stop_gradient name random_clone", ignores="name")
@rule("pvary sharding_constraint reshard mesh_cast", ignores=_OF_PLACEMENT)
def _identity(g: GraphBuilder, out: Any, *xs: Node) -> Node | list[Node]:
    return list(xs) if isinstance(out, list) else xs[0]


@rule("optimization_barrier device_put", ignores="devices srcs copy_semantics")
def _barrier(g: GraphBuilder, out: list[ArrayType], *xs: Node) -> list[Node]:
    """It also keeps a product apart from a later sum."""
    return list(map(g.rounded, xs))


@rule("empty empty2", ignores="shape dtype memory_space")
def _empty(g: GraphBuilder, out: ArrayType) -> Node:
    return g.filled(out, 0)


@rule("iota", ignores="shape dtype")
def _iota(g: GraphBuilder, out: ArrayType, *, dimension: int) -> Node:
    real = ArrayType(out.shape, out.dtype.type(0).real.dtype)
    return converted(g, g.add(Iota(real, (), dimension)), out.dtype)


@rule("broadcast_in_dim", ignores="shape")
def _broadcast_in_dim(
    g: GraphBuilder, out: ArrayType, x: Node, *, broadcast_dimensions: Any
) -> Node:
    axes = list(broadcast_dimensions)
    if x.size == math.prod(out.shape) and axes == sorted(axes):
        return g.reshaped(x, out.shape)
    return g.broadcast(x, out.shape, broadcast_dimensions)


@rule("squeeze", ignores="dimensions")
def _squeeze(g: GraphBuilder, out: ArrayType, x: Node) -> Node:
    return g.reshaped(x, out.shape)


@rule("reshape", ignores="new_sizes")
def _reshape(g: GraphBuilder, out: ArrayType, x: Node, *, dimensions: Any) -> Node:
    return g.reshaped(x if dimensions is None else g.transposed(x, dimensions), out.shape)


@rule("transpose")
def _transpose(g: GraphBuilder, out: ArrayType, x: Node, *, permutation: Any) -> Node:
    return g.transposed(x, permutation)


@rule("rev")
def _rev(g: GraphBuilder, out: ArrayType, x: Node, *, dimensions: Any) -> Node:
    starts = [n - 1 if axis in dimensions else 0 for axis, n in enumerate(x.shape)]
    return g.strided(x, x.shape, starts, [-1 if start else 1 for start in starts])


@rule("slice", ignores="limit_indices")
def _slice(g: GraphBuilder, out: ArrayType, x: Node, *, start_indices: Any, strides: Any) -> Node:
    return g.strided(x, out.shape, start_indices, strides)


@rule("split")
def _split(g: GraphBuilder, out: list[ArrayType], x: Node, *, sizes: Any, axis: int) -> list[Node]:
    firsts = itertools.accumulate(sizes, initial=0)
    return [g.section(x, axis, first, size) for first, size in zip(firsts, sizes, strict=False)]


@rule("unstack")
def _unstack(g: GraphBuilder, out: list[ArrayType], x: Node, *, axis: int) -> list[Node]:
    return [g.reshaped(g.section(x, axis, k, 1), kind.shape) for k, kind in enumerate(out)]


@rule("concatenate")
def _concatenate(g: GraphBuilder, out: ArrayType, *xs: Node, dimension: int) -> Node:
    firsts = itertools.accumulate((x.shape[dimension] for x in xs), initial=0)
    return g.joined(out, dimension, [(x, first, 1) for x, first in zip(xs, firsts, strict=False)])


@rule("stack")
def stack(g: GraphBuilder, out: ArrayType, *xs: Node, axis: int) -> Node:
    shape = replaced(out.shape, axis, 1)
    return g.joined(out, axis, [(g.reshaped(x, shape), k, 1) for k, x in enumerate(xs)])


@rule("tile")
def _tile(g: GraphBuilder, out: ArrayType, x: Node, *, reps: Any) -> Node:
    shape = tuple(int(n) for pair in zip(reps, x.shape, strict=True) for n in pair)
    return g.reshaped(g.broadcast(x, shape, range(1, len(shape), 2)), out.shape)


@rule("pad")
def _pad(g: GraphBuilder, out: ArrayType, x: Node, value: Node, *, padding_config: Any) -> Node:
    return g.padded(x, value, padding_config) if x.size else g.broadcast(value, out.shape)
