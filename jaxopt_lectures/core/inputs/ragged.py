"""The marker for data whose length differs between the solves of a batch."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lectures.core.each import Each, has_each, is_each, tables_as_arrays
from jaxopt_lectures.pytrees.records import PyTree, spec
from jaxopt_lectures.pytrees.trees import is_traced

MISPLACED = (
    "`ragged` serves only as the `t`, `y`, `sigma` and `sigma_t` of a fit, and as the `data` of a "
    "`FiniteSum`, since only there is it known which points are summed. Elsewhere, pad the arrays "
    "to one length, and pass them in `each` with a mask that your function applies."
)


class Pieces:
    """The data of all the solves, end to end in `joined`, and their `lengths`."""

    def __init__(self, joined: PyTree, lengths: np.ndarray) -> None:
        self.joined, self.lengths, self.starts = joined, lengths, np.cumsum(lengths) - lengths


@spec
class Ragged(Each):
    """Its `value` says which of the `pieces` each solve has."""

    pieces: Pieces

    @property
    def lengths(self) -> np.ndarray:
        return self.pieces.lengths[self.value]

    def padded(self, length: int) -> Each:
        """Each piece with its last point repeated up to this `length`."""
        places = np.minimum(np.arange(length), self.lengths[:, None] - 1)
        places += self.pieces.starts[self.value, None]
        return Each(jax.tree.map(lambda leaf: leaf[places], self.pieces.joined))


def ragged(arrays: Sequence[PyTree]) -> Any:
    """As `each`, for a sequence of arrays whose first axes differ in length.

    It serves as the `t`, `y`, `sigma` and `sigma_t` of a fit, and as the `data` of a `FiniteSum`.
    Each solve counts only its own points.

    Args:
        arrays: One for each solve. Each may also be a pytree of arrays that are all as long.
    """
    if isinstance(arrays, Mapping) or hasattr(arrays, "ngroups"):
        raise TypeError(
            "`ragged` takes a list of arrays, without names. For a dict, pass `list(d.values())`; "
            "for pandas' groups, `[rows for _, rows in groups]`."
        )
    if has_each(arrays := list(arrays)):
        raise ValueError("`ragged` cannot hold `each` or another `ragged`.")
    if not arrays:
        raise ValueError("The batch is empty: `ragged` was given no arrays.")
    pieces = [own if type(own) is np.ndarray else tables_as_arrays(own) for own in arrays]
    lengths = np.array([_length(k, piece) for k, piece in enumerate(pieces)])
    try:
        joined = jax.tree.map(_joined, *pieces)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The entries of `ragged` may differ only in the length of their first axis. {error}"
        ) from None
    return Ragged(np.arange(len(pieces)), Pieces(joined, lengths))


def _length(place: int, piece: PyTree) -> int:
    firsts = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(piece)}
    if len(firsts) != 1 or firsts <= {(), (0,)}:
        raise ValueError(
            f"Entry {place} of `ragged` must hold at least one point, along a first axis that its "
            f"arrays share. Their shapes are {jax.tree.map(np.shape, piece)}."
        )
    return firsts.pop()[0]


def _joined(*arrays: Any) -> Any:
    library = np.ma if any(map(np.ma.isMaskedArray, arrays)) else np
    return (jnp if is_traced(arrays) else library).concatenate(arrays)


def ragged_in(tree: PyTree) -> list[Ragged]:
    return [node for node in jax.tree.leaves(tree, is_leaf=is_each) if isinstance(node, Ragged)]


def lengths_in(tree: PyTree) -> np.ndarray:
    """Those that every `ragged` in `tree` must share."""
    first, *rest = (node.lengths for node in ragged_in(tree))
    for other in rest:
        if len(other) != len(first):
            raise ValueError(f"One `ragged` has {len(first)} entries, and another {len(other)}.")
        if len(wrong := np.flatnonzero(other != first)):
            raise ValueError(
                f"Entry {(k := wrong[0])} has {first[k]} points in one `ragged`, and {other[k]} in "
                "another."
            )
    return first


def with_padding(tree: PyTree, length: int) -> PyTree:
    """`tree` with an `Each` of this length for every `Ragged`."""
    pad = functools.partial(Ragged.padded, length=length)
    return jax.tree.map(
        lambda own: pad(own) if isinstance(own, Ragged) else own, tree, is_leaf=is_each
    )
