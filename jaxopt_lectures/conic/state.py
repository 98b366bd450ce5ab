"""The state of the interior-point method."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_lectures.conic.newton import PrimalDualPoint
from jaxopt_lectures.conic.scaling import Scaling
from jaxopt_lectures.core.solver import State
from jaxopt_lectures.pytrees.records import record
from jaxopt_lectures.pytrees.trees import select


@record
class Residuals:
    """The errors of a solution in the scaled program, each relative to the terms that it sums."""

    primal: jax.Array
    dual: jax.Array
    gap: jax.Array

    @property
    def largest(self) -> jax.Array:
        return jnp.maximum(jnp.maximum(self.primal, self.dual), self.gap)


@record
class BestEvidence:
    """The `point` with the least `error` so far, and the steps since that fell by a tenth."""

    point: Any
    error: jax.Array
    stagnant_steps: jax.Array

    @classmethod
    def unknown(cls, point: Any, dtype: Any) -> "BestEvidence":
        return cls(point=point, error=jnp.asarray(jnp.inf, dtype), stagnant_steps=jnp.int32(0))

    def offered(self, point: Any, error: jax.Array) -> "BestEvidence":
        better = error < self.error
        return BestEvidence(
            point=select(better, point, self.point),
            error=jnp.where(better, error, self.error),
            stagnant_steps=jnp.where(error < 0.9 * self.error, 0, self.stagnant_steps + 1),
        )


@record
class InteriorPointState(State):
    """`x` is the best point so far, and `residuals` the three parts of its `optimality`.

    The rest is private and scaled: the iterate, and the best evidence for each way to end. A ray
    makes a program unbounded only if it is feasible, so once the run `has_ray` it starts again
    without the linear cost, and gathers evidence in `feasible`.
    """

    residuals: Residuals
    scaling: Scaling
    whitener: jax.Array | None  # P's inverse factor, if that is small and dense.
    point: PrimalDualPoint
    solution: BestEvidence
    farkas: BestEvidence
    ray: BestEvidence
    feasible: BestEvidence
    has_ray: jax.Array
    restart: jax.Array
    unpolished_status: jax.Array
