"""Priors, transforms and penalties are given for whole subtrees of x; this pairs them up."""

from typing import Any

import jax

from jaxopt_lectures.problems.nonsmooth.penalties import Penalty
from jaxopt_lectures.problems.priors import Prior
from jaxopt_lectures.problems.transforms import Transform
from jaxopt_lectures.pytrees.records import PyTree, check_pytree


def check_prefix(name: str, prefix: PyTree, kind: type) -> None:
    """Require every leaf of `prefix` to be a `kind`."""
    if prefix is None:
        return
    module = "penalties" if kind is Penalty else f"{name}s"
    whole = Prior | Transform | Penalty  # Each may hold no leaf, and so slip through.
    for path, node in jax.tree.leaves_with_path(prefix, is_leaf=lambda n: isinstance(n, whole)):
        if not isinstance(node, kind):
            raise TypeError(
                f"`{name}{jax.tree_util.keystr(path)}` must be None or an object from "
                f"`jl.{module}`, or of a subclass of `jl.extend.{kind.__name__}`; got {node!r}."
            )
        check_pytree(name + jax.tree_util.keystr(path), node)


def per_leaf(name: str, prefix: PyTree, x: PyTree, kind: type) -> list[Any]:
    """For each leaf of `x`, the `kind` above it in `prefix`, or None."""
    pairs = subtrees(name, prefix, x, kind)
    return [entry for entry, subtree in pairs for _ in jax.tree.leaves(subtree)]


def subtrees(name: str, prefix: PyTree, x: PyTree, kind: type) -> list[tuple[Any, PyTree]]:
    """Each `kind` or None in `prefix`, with the part of `x` that it covers."""

    def is_entry(node: Any) -> bool:
        return node is None or isinstance(node, kind)

    structure: Any
    entries, structure = jax.tree.flatten(prefix, is_leaf=is_entry)
    try:
        parts = structure.flatten_up_to(x)
    except ValueError as error:
        raise ValueError(
            f"`{name}` must be one {name}, or follow the structure of the start with None where "
            f"there is none. {error}"
        ) from None
    return list(zip(entries, parts, strict=True))
