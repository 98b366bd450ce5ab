"""A step size that never changes."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.options import check_number
from jaxopt_lectures.pytrees.records import Scalar, spec
from jaxopt_lectures.smooth.steps.rule import Decision, StepRule, Trial


@spec
class FixedStep(StepRule):
    """Move by `step_size` times the direction, whether or not the value falls.

    A step that lands on a non-finite value is halved, for that iteration only. If the run had
    already climbed above its start, it has diverged, and ends `NOT_FINITE`.
    """

    step_size: Scalar
    searches: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_number("step_size", self.step_size, 0)

    def init(self, zero: jax.Array) -> jax.Array:
        return zero  # How far the value has climbed since the start.

    def begin(self, memory: jax.Array, zero: jax.Array) -> jax.Array:
        return memory

    def first_step(self, memory: jax.Array, guess: jax.Array) -> jax.Array:
        return jnp.asarray(self.step_size, guess.dtype)

    def judge(self, memory: jax.Array, trial: Trial) -> Decision:
        finite = trial.rise < jnp.inf
        climb = memory + jnp.where(finite, trial.rise, 0)
        return Decision(accept=finite, step=trial.step / 2, memory=climb)

    def has_diverged(self, memory: jax.Array, trial: Trial) -> jax.Array:
        return (memory > 0) & (trial.rise == jnp.inf)
