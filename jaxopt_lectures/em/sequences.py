"""One sequence or several, of equal or different lengths, as the sequence models take them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lectures.core.each import is_each
from jaxopt_lectures.em import inputs


def store_sequences(owner: Any) -> None:
    """Keep `observations` and `lengths` as arrays. A list of arrays is one of sequences."""
    given, lengths = owner.observations, owner.lengths
    if isinstance(given, list | tuple) and all(getattr(one, "shape", ()) for one in given):
        parts = [np.asarray(inputs.as_array("observations", one)) for one in given]
        given = parts = [part.reshape(len(part), *(part.shape[1:] or (1,))) for part in parts]
        if lengths is None and len({len(part) for part in parts}) > 1:
            lengths = [len(part) for part in parts]
            given = [np.pad(part, ((0, max(lengths) - len(part)), (0, 0))) for part in parts]
    object.__setattr__(owner, "observations", inputs.as_array("observations", given))
    if lengths is not None:
        object.__setattr__(owner, "lengths", inputs.as_array("lengths", lengths))


def replacing(data: Any, lengths: Any) -> dict[str, Any]:
    """The fields that change when a model is shown other data. Those have their own lengths."""
    if data is None:
        return {} if lengths is None else {"lengths": lengths}
    return {"observations": data, "lengths": lengths}


def shape_of(observations: Any) -> tuple[int, int, int]:
    """Sequences, steps and dimensions."""
    shape = inputs.shape_of(observations)
    return (1, *shape, 1)[:3] if len(shape) < 3 else shape  # type: ignore[return-value]


def check_shapes(observations: Any, lengths: Any) -> None:
    inputs.check_shape(
        "observations", observations, (1, 2, 3), "(steps, d) or (sequences, steps, d)"
    )
    count, steps, _ = shape_of(observations)
    if lengths is None:
        return
    if inputs.shape_of(lengths) != (count,):
        raise ValueError(
            f"`lengths` must have one entry for each of the {count} sequences, but has the shape "
            f"{inputs.shape_of(lengths)}. Sequences are not joined end to end: pad them to "
            "(sequences, steps, d), or give a list of arrays."
        )
    rule = f"be whole numbers from 0 to the {steps} steps"
    inputs.refuse("lengths", lengths, lambda n: ~((n >= 0) & (n <= steps) & (n % 1 == 0)), rule)


def without_padding(observations: Any, lengths: Any, filler: float = 0) -> Any:
    """For checks: `observations` with `filler` past each end, or a mere shape if not known."""
    if lengths is None:
        return observations
    values, ends = inputs.known(observations), inputs.known(lengths)
    shape = inputs.shape_of(observations)
    if values is None or ends is None:
        return jax.ShapeDtypeStruct(shape, inputs.float_type(observations))
    if values.ndim == len(shape) == 3 and ends.ndim == 1:
        return inputs.Unpadded(values, ends, filler)
    live = np.arange(shape_of(observations)[1]) < ends[..., None]
    live = live.reshape(ends.shape[:-1] + (shape if len(shape) == 1 else (*shape[:-1], 1)))
    found = np.where(live, values, filler)
    marker = next(filter(is_each, (observations, lengths)), None)
    return found if marker is None else marker.holding(found)


def by_step(
    observations: jax.Array, lengths: Any, dtype: Any, filler: Any
) -> tuple[jax.Array, ...]:
    """(steps, sequences, d) with `filler` past each end, and which steps are real."""
    count, steps, size = shape_of(observations)
    values = jnp.swapaxes(jnp.reshape(observations, (count, steps, size)), 0, 1).astype(dtype)
    if lengths is None:
        return values, jnp.ones((steps, count), bool)
    live = jnp.arange(steps)[:, None] < lengths
    return jnp.where(live[..., None], values, filler), live


def flattened(array: jax.Array, axis: int) -> jax.Array:
    """With the steps at `axis` and the sequences after it made one axis. On several devices it
    goes sequence by sequence, so that shards of sequences stay shards."""
    array = array.swapaxes(axis, axis + 1) if jax.device_count() > 1 else array
    return array.reshape(*array.shape[:axis], -1, *array.shape[axis + 2 :])


def unflattened(rows: jax.Array, steps: int) -> jax.Array:
    """The inverse, for the last axis."""
    if jax.device_count() > 1:
        return rows.reshape(len(rows), -1, steps).swapaxes(1, 2)
    return rows.reshape(len(rows), steps, -1)


def count_steps(observations: Any, lengths: Any) -> Any:
    count, steps, _ = shape_of(observations)
    return count * steps if lengths is None else jnp.sum(lengths)


def as_given(observations: Any, found: Any) -> Any:
    """`found` without its first axis, that of the sequences, if there was only one."""
    if len(inputs.shape_of(observations)) == 3:
        return found
    return jax.tree.map(lambda leaf: leaf[0], found)
