"""Picks the best run of a batch."""

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.each import split
from jaxopt_lectures.core.problem import Problem
from jaxopt_lectures.core.result import MultistartResult, Result
from jaxopt_lectures.core.status import Status
from jaxopt_lectures.core.trees import is_traced
from jaxopt_lectures.drivers.implicit import differentiable


def best_run(problem: Problem, runs: Result) -> MultistartResult:
    """The feasible run with the lowest finite value, or the first if there is none."""
    index, best = _lowest(runs)
    if is_traced(problem):  # By itself, so that its derivative owes nothing to the other runs.
        contents, fill = split(problem)
        best = differentiable(
            fill(jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], contents)), best
        )
    return MultistartResult(**vars(best), runs=differentiable(problem, runs), best_index=index)


@jax.jit
def _lowest(runs: Result) -> tuple[jax.Array, Result]:
    eligible = jnp.isfinite(runs.value) & (runs.status != Status.INFEASIBLE.value)
    index = jnp.argmin(jnp.where(eligible, runs.value, jnp.inf))
    return index, jax.tree.map(lambda leaf: leaf[index], runs)
