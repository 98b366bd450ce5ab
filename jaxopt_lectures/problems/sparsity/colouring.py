"""A sparse Jacobian from a few passes of autodiff: Curtis, Powell and Reid (1974).

Columns that share no row get one colour, and one forward pass gives them all.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lectures.core import tolerances
from jaxopt_lectures.linalg.products import generic_vector
from jaxopt_lectures.linalg.sparse.matrix import Pattern, SparseMatrix, times
from jaxopt_lectures.linalg.tolerances import eps_of
from jaxopt_lectures.pytrees.host import on_host
from jaxopt_lectures.pytrees.records import PyTree
from jaxopt_lectures.tracing.linear_map import linear_map

_AT_ONCE = 16  # Passes. It bounds their memory.


@dataclasses.dataclass(frozen=True)
class Colouring:
    """The `colours` of the columns. A row so `long` that it would need many gets a reverse pass.

    Attributes:
        places: Those of the entries among the outputs of all the passes.
    """

    colours: np.ndarray
    long: np.ndarray
    places: np.ndarray


@functools.lru_cache(maxsize=8)
def colouring(pattern: Pattern) -> Colouring:
    """Each column in turn gets the first colour that none of its rows has yet."""
    (count, size), rows, columns = pattern.shape, pattern.rows, pattern.columns
    lengths = np.bincount(rows, minlength=count)
    order = np.argsort(-lengths, kind="stable")
    long = order[: np.argmin(2 * np.arange(count) + lengths[order])]
    ranks = np.full(count, -1)
    ranks[long] = np.arange(len(long))
    is_short = ranks[rows] < 0
    short = Pattern(pattern.shape, rows[is_short], columns[is_short]).filled().tocsc()
    taken, colours = (
        [0] * count,
        np.zeros(size, np.int32),
    )  # A row's colours are the bits of an int.
    members, starts = short.indices.tolist(), short.indptr.tolist()
    for column in range(size):
        own, used = members[starts[column] : starts[column + 1]], 0
        for row in own:
            used |= taken[row]
        free = ~used & (used + 1)
        for row in own:
            taken[row] |= free
        colours[column] = free.bit_length() - 1
    passes = int(colours.max()) + 1
    places = np.where(
        is_short,
        colours[columns].astype(int) * count + rows,
        passes * count + ranks[rows] * size + columns,
    )
    return Colouring(colours, long, places)


def sparse_jacobian(
    function: Callable[[jax.Array], tuple[jax.Array, PyTree]], x: jax.Array, pattern: Pattern
) -> tuple[SparseMatrix, PyTree]:
    """That of the first output of `function`, and its second. A wrong `pattern` raises."""
    found, (output, aux) = colouring(pattern), function(x)
    push = linear_map(lambda x: function(x)[0], x)
    colours = jnp.arange(found.colours.max() + 1)
    parts = [
        lax.map(
            lambda colour: push((found.colours == colour).astype(x.dtype)),
            colours,
            batch_size=_AT_ONCE,
        )
    ]
    if len(found.long):
        pull = jax.vjp(lambda x: function(x)[0], x)[1]
        places = jnp.arange(len(output))
        parts.append(
            lax.map(
                lambda row: pull((places == row).astype(output.dtype))[0],
                found.long,
                batch_size=_AT_ONCE,
            )
        )
    values = jnp.concatenate([part.ravel() for part in parts], dtype=x.dtype)[found.places]

    # One more pass shows an entry that the pattern lacks, which would lead to a wrong answer.
    direction, jacobian = generic_vector(x), SparseMatrix(values, pattern)
    terms, gap = (
        times(abs(jacobian), direction),
        jnp.abs(push(direction) - times(jacobian, direction)),
    )
    allowed = tolerances.CENTRAL_DIFFERENCE(eps_of(x)) * (
        terms + tolerances.HALF_THE_DIGITS(eps_of(x)) * jnp.max(terms)
    )
    is_wrong = lax.stop_gradient(gap > allowed)
    zero = on_host(
        _refuse, jax.ShapeDtypeStruct((), x.dtype), jnp.any(is_wrong), jnp.argmax(is_wrong)
    )
    return SparseMatrix(values + zero, pattern), aux


def _refuse(is_wrong: np.ndarray, row: np.ndarray) -> float:
    if is_wrong:
        raise ValueError(f"`sparsity` lacks an entry of the Jacobian, in row {row}.")
    return 0.0
