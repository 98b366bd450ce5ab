"""The table of states that `history=` asks for."""

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.result import History
from jaxopt_lectures.core.solver import State
from jaxopt_lectures.pytrees.trees import get_row, set_row


def _row(state: State, with_x: bool) -> History:
    return History(
        value=state.value,
        optimality=state.optimality,
        num_evals=state.num_evals,
        x=state.x if with_x else None,
    )


def open_history(state: State, max_steps: int, mode: bool | str) -> History | None:
    """A table with room for every step, filled with the first state."""
    if not mode:
        return None
    return jax.tree.map(
        lambda leaf: jnp.broadcast_to(leaf, (max_steps + 1, *leaf.shape)), _row(state, mode == "x")
    )


def write_history(history: History | None, state: State) -> History | None:
    if history is None:
        return None
    return set_row(history, state.num_steps, _row(state, history.x is not None))


def close_history(history: History | None, num_steps: jax.Array) -> History | None:
    """Repeat row `num_steps` to the end."""

    def repeat(rows: jax.Array) -> jax.Array:
        past = jnp.arange(len(rows)) > num_steps
        return jnp.where(past.reshape(-1, *[1] * (rows.ndim - 1)), get_row(rows, num_steps), rows)

    return jax.tree.map(repeat, history)


def join_histories(first: History, num_steps: jax.Array, second: History) -> History:
    """The first `num_steps` rows of `first`, then `second`."""

    def join(early: jax.Array, late: jax.Array) -> jax.Array:
        rows = jnp.arange(len(early) + len(late) - 1)
        index = jnp.where(
            rows < num_steps, rows, len(early) + jnp.minimum(rows - num_steps, len(late) - 1)
        )
        return jnp.concatenate([early, late])[index]

    return jax.tree.map(join, first, second)
