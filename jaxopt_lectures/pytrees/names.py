"""Short names for the numbers in a pytree, such as `peak.height` and `w[2]`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lectures.pytrees.records import PyTree


def key_name(key: Any) -> Any:
    """The key of a dict, the name of a field or the index in a list, from one step of a path."""
    return next(getattr(key, field) for field in ("key", "name", "idx") if hasattr(key, field))


def path_name(path: tuple[Any, ...]) -> str:
    steps = (f".{k}" if isinstance(k, str) else f"[{k}]" for k in map(key_name, path))
    text = "".join(steps)
    return text[1:] if text.startswith(".") else "x" + text


def entry_names(x: PyTree) -> list[str]:
    """One for each real number, in the order of the flat view."""
    return [
        path_name(path) + (str(list(index)) if index else "") + part
        for path, leaf in jax.tree.leaves_with_path(x)
        for part in ((".real", ".imag") if jnp.result_type(leaf).kind == "c" else ("",))
        for index in np.ndindex(np.shape(leaf))
    ]


def entries_named(name: str, x: PyTree, argument: str) -> np.ndarray:
    """Flags over the flat view for the number, the array or the subtree with this `name`."""
    names = entry_names(x)
    flags = [own == name or own.startswith((f"{name}.", f"{name}[")) for own in names]
    if not any(flags):
        shown = ", ".join(names[:12]) + ", …" * (len(names) > 12)
        raise ValueError(f"`{argument}` names {name!r}, but the parameters are {shown}.")
    return np.array(flags)
