"""The inputs of a batch, taken apart once so that the drivers need not look for `each`."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from jaxopt_lectures.core.each import Each, is_each, unmarked, varying, without_first_axis
from jaxopt_lectures.pytrees.records import PyTree
from jaxopt_lectures.pytrees.trees import bytes_in


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["leaves"], meta_fields=["mapped", "structure"]
)
@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """A pytree with this `structure`, whose `mapped` leaves have a row for each solve."""

    leaves: list[Any]
    mapped: tuple[bool, ...]
    structure: Any

    @classmethod
    def of(cls, inputs: PyTree) -> "Batch":
        """`inputs` holds `each` around whatever differs between the solves."""
        leaves, structure = jax.tree.flatten(inputs, is_leaf=is_each)
        if not any(map(is_each, leaves)):
            return cls(leaves, (False,) * len(leaves), structure)
        leaves, structure = jax.tree.flatten(unmarked(inputs))
        return cls(leaves, tuple(varying(inputs)), structure)

    @property
    def rows(self) -> list[Any]:
        """The mapped leaves."""
        return list(itertools.compress(self.leaves, self.mapped))

    @property
    def row_bytes(self) -> int:
        """The size of what one solve has to itself."""
        return max(bytes_in(list(map(without_first_axis, self.rows))), 1)

    def with_rows(self, rows: Iterable[Any]) -> "Batch":
        """With these in place of the mapped leaves."""
        given, pairs = iter(rows), zip(self.leaves, self.mapped, strict=True)
        return dataclasses.replace(self, leaves=[next(given) if own else a for a, own in pairs])

    def inputs(self, row: Sequence[Any]) -> PyTree:
        """Those of one solve, given its entry of each mapped leaf."""
        return self.structure.unflatten(self.with_rows(row).leaves)

    @functools.cached_property
    def one(self) -> PyTree:
        """The inputs of any one solve, with shapes in place of whatever differs between them."""
        return self.inputs(list(map(without_first_axis, self.rows)))

    def marked(self, rows: slice) -> PyTree:
        """The inputs of these solves, with `each` again, to build those of another batch from."""
        return self.inputs([Each(leaf[rows]) for leaf in self.rows])
