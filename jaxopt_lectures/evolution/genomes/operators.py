"""The operations of trees and programs. None is protected: a NaN just ranks last."""

from collections.abc import Iterable, Sequence
from keyword import iskeyword
from typing import Any

import jax.numpy as jnp

from jaxopt_lectures.core.options import store_count

# Each with its name in NumPy and JAX.
BINARY = {
    "+": "add",
    "-": "subtract",
    "*": "multiply",
    "/": "divide",
    "**": "power",
    "min": "minimum",
    "max": "maximum",
}
UNARY = {
    "neg": "negative",
    "square": "square",
    "sqrt": "sqrt",
    "exp": "exp",
    "log": "log",
    "sin": "sin",
    "cos": "cos",
    "tanh": "tanh",
    "abs": "abs",
}
OPERATORS = BINARY | UNARY
ARITHMETIC = ("+", "-", "*", "/")

_ALIASES = {"add": "+", "sub": "-", "−": "-", "mul": "*", "×": "*", "div": "/", "÷": "/"}
_ALIASES |= {"pow": "**", "^": "**"}


def arity(name: str) -> int:
    return 1 if name in UNARY else 2


def apply(name: str, *operands: Any, library: Any = jnp) -> Any:
    """Operands beyond its arity are ignored."""
    return getattr(library, OPERATORS[name])(*operands[: arity(name)])


def store_language(genome: Any) -> None:
    """Check its `num_inputs`, `operators` and `names`, and keep them in their usual form."""
    store_count(genome, "num_inputs", 1)
    object.__setattr__(genome, "operators", checked_operators(genome.operators))
    object.__setattr__(genome, "names", checked_names(genome.names, genome.num_inputs))


def checked_operators(operators: Any) -> tuple[str, ...]:
    """Their usual names, each once."""
    if isinstance(operators, str) or not isinstance(operators, Iterable):
        raise TypeError(f"`operators` must be a list of names, got {operators!r}.")
    names: list[Any] = [_ALIASES.get(name, name) for name in operators]
    if (unknown := [name for name in names if name not in OPERATORS]) or not names:
        found = f"got {unknown[0]!r}" if names else "got none"
        raise ValueError(f"`operators` must be among {', '.join(OPERATORS)}; {found}.")
    return tuple(dict.fromkeys(names))


def checked_names(names: Sequence[str] | None, count: int) -> tuple[str, ...]:
    """Those of the inputs, by default x0, x1 and so on."""
    if names is None:
        return tuple(f"x{index}" for index in range(count))
    names = (names,) if isinstance(names, str) else tuple(names)
    if len(names) != count or len(set(names)) != count:
        raise ValueError(
            f"`names` must be {count} different names, one for each input; got {names}."
        )
    for name in names:
        if (
            not (isinstance(name, str) and name.isidentifier())
            or iskeyword(name)
            or name in OPERATORS
        ):
            raise ValueError(f"{name!r} in `names` cannot stand for a variable in a formula.")
    return names


def as_columns(inputs: Any, count: int, library: Any = jnp) -> Any:
    """Points with `count` inputs in their last axis, as floats with that axis first."""
    inputs = library.asarray(inputs)
    if count == 1 and inputs.ndim < 2:
        inputs = inputs[..., None]
    if inputs.shape[-1:] != (count,):
        raise ValueError(
            f"The inputs must have {count} columns, along their last axis, but have the shape "
            f"{inputs.shape}."
        )
    return library.moveaxis(1.0 * inputs, -1, 0)
