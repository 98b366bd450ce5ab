"""Picks the best run of a batch."""

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.result import MultistartResult, Result


def best_run(runs: Result) -> MultistartResult:
    """The run with the lowest finite value, or the first if none is finite."""
    index, best = _lowest(runs)
    return MultistartResult(**vars(best), runs=runs, best_index=index)


@jax.jit
def _lowest(runs: Result) -> tuple[jax.Array, Result]:
    index = jnp.argmin(jnp.where(jnp.isfinite(runs.value), runs.value, jnp.inf))
    return index, jax.tree.map(lambda leaf: leaf[index], runs)
