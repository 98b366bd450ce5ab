"""The values of a whole generation, and their order."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_lectures.drivers.devices import Devices, across
from jaxopt_lectures.drivers.lanes import map_rows
from jaxopt_lectures.pytrees.records import PyTree
from jaxopt_lectures.pytrees.trees import is_key


def evaluate(problem: Any, x: PyTree, key: jax.Array | None) -> tuple[jax.Array, PyTree]:
    """The value as a float, and the aux. Without a function the value is infinite."""
    if not problem._has_function:
        return jnp.array(jnp.inf, float), None
    value, aux = problem.evaluate(x, _typed(key))
    return value.astype(jnp.result_type(value, 0.0)), aux


def score(problem: Any, candidates: PyTree, key: jax.Array, devices: Devices) -> jax.Array:
    """The value of each candidate, in bounded memory, shared out among any `devices`."""
    problem._check_has_function()
    count = len(jax.tree.leaves(candidates)[0])
    keys = jax.random.split(_typed(key), count) if problem.has_key else None

    def values(rows: PyTree, _: Any) -> jax.Array:
        return map_rows(lambda row: evaluate(problem, *row)[0], rows)

    return across(devices, values, (candidates, keys), count)


def _typed(key: Any) -> Any:
    """As the function was staged."""
    return key if key is None or is_key(key) else jax.random.wrap_key_data(key)


def ranked(values: jax.Array) -> jax.Array:
    """`values` with NaN last in their order."""
    return jnp.where(jnp.isnan(values), jnp.inf, values)
