"""The method of multipliers."""

from dataclasses import KW_ONLY
from typing import ClassVar

from jaxopt_lectures.constrained.penalty import PenaltyMethod
from jaxopt_lectures.core.records import spec


@spec
class AugmentedLagrangian(PenaltyMethod):
    """Minimises f + λᵀc + ½Σρᵢcᵢ² within the bounds, sets λ ← λ + ρc, and repeats.

    It raises ρ only when a round fails to quarter the violation, and forms no Jacobian.

    Attributes:
        inner: Any solver for a smooth `Objective`. By default `BFGS`, or `LBFGS` past 100 variables.
    """

    _: KW_ONLY
    max_steps: int = 100_000

    _updates_multipliers: ClassVar[bool] = True
    _goal: ClassVar[float] = 0.85
