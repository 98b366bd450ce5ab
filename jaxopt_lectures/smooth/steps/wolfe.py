"""The strong Wolfe search."""

import dataclasses
from dataclasses import KW_ONLY
from typing import Self

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.options import check_number
from jaxopt_lectures.pytrees.records import Scalar, spec
from jaxopt_lectures.pytrees.trees import seldom
from jaxopt_lectures.smooth.steps.bracket import Bracket
from jaxopt_lectures.smooth.steps.rule import Decision, StepRule, Trial

# At a kink or the edge of the domain no step flattens the slope: settle for this relative width.
_NARROW = 0.01


@spec
class WolfeSearch(StepRule):
    """Accept a step with φ(α) ≤ φ(0) + c₁αφ′(0) and |φ′(α)| ≤ c₂|φ′(0)|.

    Extrapolates until it has a bracket, then interpolates a cubic (Nocedal and Wright, 2006,
    section 3.5).

    Attributes:
        decrease: c₁.
        curvature: c₂. None leaves it to the method: 0.1 for conjugate gradients, memoryless BFGS
            and DFP, otherwise 0.9.
    """

    _: KW_ONLY
    decrease: Scalar = 1e-4
    curvature: Scalar | None = None

    def __post_init__(self) -> None:
        check_number("decrease", self.decrease, 0, 0.5)
        if self.curvature is not None:
            least = self.decrease if isinstance(self.decrease, float) else 0
            check_number("curvature", self.curvature, least, 1)

    def suited_to(self, curvature: float) -> Self:
        if self.curvature is not None:
            return self
        return dataclasses.replace(self, curvature=jnp.asarray(curvature))

    def init(self, zero: jax.Array) -> Bracket:
        return Bracket.open(zero)

    def judge(self, memory: Bracket, trial: Trial) -> Decision:
        assert self.curvature is not None  # See `suited_to`.
        low_enough = trial.falls_by(self.decrease)
        flat_enough = jnp.abs(trial.slope) <= -self.curvature * trial.first_slope
        accept = low_enough & (flat_enough | memory.narrower_than(_NARROW))
        accepted = Decision(accept=accept, step=trial.step, memory=memory)
        return seldom(~accept, lambda: self._retry(memory, trial, low_enough), accepted)

    def _retry(self, memory: Bracket, trial: Trial, low_enough: jax.Array) -> Decision:
        bracket = memory.cut(trial, low_enough)
        # From the origin the step may be far too long, so it may shrink faster.
        from_origin = bracket.low.step == 0
        fraction = bracket.cubic_minimum()
        fraction = jnp.where(
            jnp.isnan(fraction),
            jnp.where(from_origin, 0.1, 0.5),
            jnp.clip(fraction, jnp.where(from_origin, 0.01, 0.1), 0.9),
        )
        fraction = jnp.where(bracket.narrower_than(_NARROW), 0, fraction)

        # Beyond the trial, aim where the slope's secant reaches zero.
        flattening = jnp.maximum(1 - trial.slope / trial.first_slope, 0.1)
        further = trial.step * jnp.maximum(1 / flattening, jnp.where(trial.step > 1, 2, 1.1))
        step = jnp.where(bracket.closed, bracket.low.step + fraction * bracket.width, further)
        return Decision(accept=jnp.array(False), step=step, memory=bracket)
