"""Finds where a function multiplies a matrix of data by one leaf of x, and makes it read only some
of that matrix's columns."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_lectures.pytrees.records import PyTree, box
from jaxopt_lectures.pytrees.trees import with_leaf
from jaxopt_lectures.tracing.caches import MOST_PROGRAMS, bounded
from jaxopt_lectures.tracing.quirks import bind
from jaxopt_lectures.tracing.rewriting import Noted, evaluate, plain
from jaxopt_lectures.tracing.staging import ComparableJaxpr, StagedFunction, stage

# Takes a matrix and the axis that the leaf runs along. Gives the two operands to use, or None.
Product = Callable[[jax.Array, int], tuple[jax.Array, jax.Array] | None]


def _evaluated(
    program: ComparableJaxpr, operands: Sequence[Any], x: range, leaf: int, product: Product
) -> list[Any]:
    """Its outputs, where `x` has the places of x among the operands. Whatever may depend on x is
    `Noted`, and the note says whether it is the `leaf` itself."""

    def rule(eqn: Any, inputs: list[Any]) -> list[Any]:
        notes, arrays = [getattr(own, "note", None) for own in inputs], list(map(plain, inputs))
        if eqn.primitive.name == "dot_general" and notes in ([None, True], [True, None]):
            side, (summed, batched) = notes.index(None), eqn.params["dimension_numbers"]
            is_product = summed[side] and not batched[side] and arrays[side].ndim == 2
            if is_product and (pair := product(arrays[side], summed[side][0])):
                arrays = list(pair[::-1] if side else pair)
        found = bind(eqn, arrays)
        return found if set(notes) <= {None} else [Noted(own, False) for own in found]

    def control(eqn: Any, inputs: list[Any]) -> list[Any]:
        return [Noted(own, False) for own in bind(eqn, inputs)]

    noted = [Noted(own, k == x[leaf]) if k in x else own for k, own in enumerate(operands)]
    return evaluate(program.jaxpr, noted, rule, control)


def _places(function: StagedFunction, x: PyTree) -> range:
    first = len(jax.tree.leaves(function.captured))
    return range(first, first + len(jax.tree.leaves(x)))


def rows_of_products(function: StagedFunction, x: PyTree, leaf: int) -> int:
    """Those of all the matrices that it multiplies by that leaf, together."""
    return _count_rows(function.program, _places(function, x), leaf)


@bounded
@functools.lru_cache(maxsize=MOST_PROGRAMS)
def _count_rows(program: ComparableJaxpr, x: range, leaf: int) -> int:
    rows: list[int] = []

    def count(*operands: Any) -> None:
        _evaluated(program, operands, x, leaf, lambda a, axis: rows.append(a.shape[1 - axis]))

    jax.eval_shape(count, *(own.aval for own in program.jaxpr.invars))
    return sum(rows)


def on_columns(
    function: StagedFunction, x: PyTree, args: tuple[Any, ...], leaf: int, chosen: jax.Array
) -> StagedFunction:
    """A function of x alone, with only the `chosen` entries of that leaf. The others are zero."""
    program, places = function.program, _places(function, x)
    zeros = jnp.zeros_like(jax.tree.leaves(x)[leaf])
    copies: list[jax.Array] = []

    def evaluated(x: PyTree, product: Product) -> list[Any]:
        operands = jax.tree.leaves((function.captured, x, box(args)))
        return _evaluated(program, operands, places, leaf, product)

    def narrow(x: PyTree) -> PyTree:
        weights, matrices = jax.tree.leaves(x)[leaf], iter(copies)
        whole = with_leaf(x, leaf, zeros.at[chosen].set)
        outputs = evaluated(whole, lambda *_: (next(matrices), weights))
        return jax.tree.unflatten(jax.tree.structure(program.output), outputs)

    evaluated(x, lambda a, axis: copies.append(jnp.take(a, chosen, axis, mode="clip")))
    return stage(narrow, with_leaf(x, leaf, lambda whole: whole[chosen]))
