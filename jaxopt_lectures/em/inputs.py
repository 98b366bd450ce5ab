"""Takes in a model's data and checks them. Any of them may be traced, or wrapped in `each`."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lectures.core.data import as_measurements
from jaxopt_lectures.core.each import from_pandas, is_each, one_solve
from jaxopt_lectures.core.options import is_known
from jaxopt_lectures.core.rows import Streamed, left_to_the_compiler

_ENTRIES_AT_ONCE = 2**22  # Bounds the memory of a check.


def as_array(name: str, given: Any) -> Any:
    """`given` as one array of real numbers."""
    if is_each(given):
        return given.holding(as_array(name, given.value))
    if not isinstance(given, jax.Array | jax.ShapeDtypeStruct | Streamed):
        try:
            is_special = isinstance(given, np.memmap | np.ma.MaskedArray)
            array = given if is_special else np.asarray(from_pandas(given))
            given = as_measurements(name, array)
        except ValueError as error:
            raise ValueError(f"`{name}` must be one array, with rows of equal length.") from error
    if not any(jnp.issubdtype(given.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"`{name}` must be an array of real numbers, got the dtype {given.dtype}.")
    return left_to_the_compiler(given)


def store_array(owner: Any, name: str) -> None:
    object.__setattr__(owner, name, as_array(name, getattr(owner, name)))


def shape_of(array: Any) -> tuple[int, ...]:
    """The shape that one solve sees."""
    return tuple(one_solve(array).shape)


def float_type(array: Any) -> Any:
    """The dtype of the parameters that suit these data."""
    dtype = jax.dtypes.canonicalize_dtype(one_solve(array).dtype)
    floating = jnp.issubdtype(dtype, jnp.floating)
    return jnp.promote_types(dtype, jnp.float32) if floating else jnp.result_type(float)


class Unpadded:
    """Sequences that show `filler` past their `ends`, a few at a time: they may fill a disk."""

    def __init__(self, values: np.ndarray, ends: np.ndarray, filler: float) -> None:
        self._values, self._ends, self._filler = values, ends, filler
        self.shape, self.size, self.dtype = (
            values.shape,
            values.size,
            np.result_type(values, filler),
        )

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, rows: slice) -> np.ndarray:
        live = np.arange(self.shape[1]) < self._ends[rows, None]
        return np.where(live[..., None], self._values[rows], self._filler)


def known(array: Any) -> Any:
    """The entries of every solve, if Python can read them; otherwise None."""
    if isinstance(array, Unpadded):
        return array
    array = array.value if is_each(array) else array
    # Inside a compiled loop a `Streamed` has been checked already. Other hosts' shards cannot be.
    is_here = getattr(array, "is_fully_addressable", True) if is_known(array) else False
    return np.asarray(array) if is_here and not isinstance(array, Streamed) else None


def parts_of(values: Any) -> Iterator[tuple[int, np.ndarray]]:
    """Some rows at a time, each with the index of its first."""
    rows = max(_ENTRIES_AT_ONCE * len(values) // max(values.size, 1), 1)
    return ((first, values[first : first + rows]) for first in range(0, len(values), rows))


def first_where(values: Any, test: Callable[[np.ndarray], Any]) -> tuple[int, ...] | None:
    """The index of the first entry that passes `test`."""
    for first, part in parts_of(values):
        if np.any(found := test(part)):
            row, *rest = map(int, np.unravel_index(np.argmax(found), found.shape))
            return (first + row, *rest)
    return None


def refuse(name: str, array: Any, is_wrong: Callable[[np.ndarray], Any], rule: str) -> None:
    """Raise if an entry is known to be wrong. `rule` completes "it must …"."""
    if (values := known(array)) is not None and (index := first_where(values, is_wrong)):
        entry = values[index[0] : index[0] + 1][0, *index[1:]]
        raise ValueError(f"`{name}` must {rule}, but `{name}{list(index)}` is {entry}.")


def check_shape(name: str, array: Any, ranks: tuple[int, ...], axes: str) -> None:
    shape = shape_of(array)
    if len(shape) not in ranks or 0 in shape:
        raise ValueError(f"`{name}` must have the shape {axes}, with no empty axis; got {shape}.")


def check_readings(name: str, array: Any) -> None:
    refuse(name, array, np.isinf, "be finite, or NaN where a value is missing")


def check_counts(name: str, array: Any) -> None:
    check_readings(name, array)
    refuse(name, array, lambda counts: counts < 0, "hold no negative count")


def check_some_seen(name: str, array: Any, unit: str, axis: int) -> None:
    """Require a value that is not NaN at every index of `axis`, which counts from the end."""
    if (values := known(array)) is None or not has_gaps(array):
        return
    own = range(-len(shape_of(array)), 0)
    others = tuple(other for other in own if other != axis or len(own) == 1)
    found = [np.isnan(part).all(others) for _, part in parts_of(values)]
    blank = np.all(found, axis=0) if -len(values.shape) in others else np.concatenate(found)
    if np.any(blank):
        which = np.argwhere(np.atleast_1d(blank))[0, -1] if len(own) > 1 else 0
        raise ValueError(f"Every value in {unit} {which} of `{name}` is missing. Leave it out.")


def has_gaps(array: Any) -> bool | None:
    """Whether any entry is NaN, or None if that cannot be told yet."""
    if not jnp.issubdtype(one_solve(array).dtype, jnp.floating):
        return False
    return None if (values := known(array)) is None else first_where(values, np.isnan) is not None


def check_enough(name: str, wanted: int, available: Any, unit: str) -> None:
    if wanted > available:
        raise ValueError(
            f"`{name}` is {wanted}, but there are only {available} {unit}. Ask for fewer."
        )
