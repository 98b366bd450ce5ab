"""A program's data, as the user gives them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lectures.conic.linear.size import check_size
from jaxopt_lectures.conic.stored import StoredMatrix, stored
from jaxopt_lectures.core.data import as_data
from jaxopt_lectures.core.each import from_pandas, is_each
from jaxopt_lectures.linalg.sparse.matrix import is_sparse
from jaxopt_lectures.pytrees.trees import is_traced


def as_matrix(name: str, value: Any) -> Any:
    """As `as_array`, but a sparse matrix stays sparse, and so do those of a batch."""
    inner = value.value if is_each(value) else value
    if isinstance(inner, StoredMatrix):
        return value
    if (found := stored(name, inner, is_each(value))) is None:
        return as_array(name, value)
    found = StoredMatrix(as_array(name, found.values), found.pattern) if is_sparse(found) else found
    return value.holding(found) if is_each(value) else found


def as_array(name: str, value: Any) -> Any:
    """An array for nested lists, a pandas object or a SciPy sparse matrix. None stays None."""
    if value is None or is_each(value) or isinstance(value, jax.ShapeDtypeStruct):
        return value.holding(as_array(name, value.value)) if is_each(value) else value
    if hasattr(value, "toarray"):
        check_size(value.shape[-1], 0, value.shape[0])
        value = value.toarray()
    try:
        is_jax = is_traced(value) or isinstance(value, jax.Array)
        array = jnp.asarray(value) if is_jax else as_data(name, np.asanyarray(from_pandas(value)))
    except ValueError as error:
        raise ValueError(f"`{name}` must be an array, but its rows differ in length.") from error
    array = np.asarray(array) if isinstance(array, np.matrix) else array
    if jnp.iscomplexobj(array) or not (
        jnp.issubdtype(array.dtype, np.number) or array.dtype == bool
    ):
        raise TypeError(f"`{name}` must hold real numbers, got {value!r}.")
    return array


def check_shape(name: str, array: Any, wanted: tuple[int | None, ...], why: str) -> tuple[int, ...]:
    """The shape of `array`, which must be `wanted`, where None allows any length."""
    shape = () if isinstance(array, float) else getattr(array, "shape", None)
    fits = shape is not None and len(shape) == len(wanted)
    if (
        shape is None
        or not fits
        or any(w not in (None, s) for s, w in zip(shape, wanted, strict=True))
    ):
        found = f"is a {type(array).__name__}" if shape is None else f"has shape {shape}"
        hint = " For a batch, wrap it in `each`." * (len(shape or ()) == len(wanted) + 1)
        raise ValueError(
            f"`{name}` {found}, but must be an array of shape "
            f"{str(wanted).replace('None', 'any')}: {why}.{hint}"
        )
    return shape
