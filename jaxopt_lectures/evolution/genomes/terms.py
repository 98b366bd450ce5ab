"""Expressions as nested tuples: ("x", index), ("c", number) or (operator, *operands)."""

from collections.abc import Sequence
from typing import Any

from jaxopt_lectures.evolution.genomes.operators import apply

Term = tuple[Any, ...]

_SUM, _PRODUCT, _POWER, _ATOM = range(4)  # How tightly each binds.
_INFIX = {"+": _SUM, "-": _SUM, "*": _PRODUCT, "/": _PRODUCT, "**": _POWER}


def is_leaf(term: Term) -> bool:
    return term[0] in ("x", "c")


def size(term: Term) -> int:
    return 1 if is_leaf(term) else 1 + sum(map(size, term[1:]))


def compute(term: Term, columns: Any, library: Any) -> Any:
    """In NumPy or `jax.numpy`."""
    if is_leaf(term):
        return columns[term[1]] if term[0] == "x" else term[1]
    return apply(term[0], *(compute(part, columns, library) for part in term[1:]), library=library)


def text(term: Term, names: Sequence[str]) -> str:
    """In the syntax of Python and SymPy, with every digit and the same order of operations."""
    return _written(term, names)[0]


def _written(term: Term, names: Sequence[str]) -> tuple[str, int]:
    def operand(part: Term, least: int, is_first: bool = False) -> str:
        written, binding = _written(part, names)
        plain = binding >= least and (is_first or not written.startswith("-"))
        return written if plain else f"({written})"

    head, *parts = term
    if head == "x":
        return names[parts[0]], _ATOM
    if head == "c":
        return repr(float(parts[0])).removesuffix(".0"), _ATOM
    if head == "neg":
        return "-" + operand(parts[0], _PRODUCT), _PRODUCT
    if head == "square":
        head, parts = "**", [parts[0], ("c", 2)]
    if head == "**":
        return f"{operand(parts[0], _ATOM)}**{operand(parts[1], _ATOM)}", _POWER
    if head in _INFIX:
        binding = _INFIX[head]
        sign = f" {head} " if binding == _SUM else head
        return operand(parts[0], binding, True) + sign + operand(parts[1], binding + 1), binding
    return f"{head}({', '.join(text(part, names) for part in parts)})", _ATOM
