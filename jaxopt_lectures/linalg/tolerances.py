"""Tolerances that follow the dtype, and those of linear algebra. `core.tolerances` has the rest."""

import dataclasses
from typing import Any

import jax.numpy as jnp


def eps_of(like: Any) -> float:
    """The machine epsilon ε of an array or a dtype."""
    return float(jnp.finfo(like).eps)


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """ε to some `power`: that share of a dtype's digits, whether it has 7 or 16."""

    power: float

    def __call__(self, eps: float) -> float:
        return eps**self.power


# The square of a rounding error, for comparing sums of squares.
SQUARED_ROUNDING = Tolerance(2)
# A divisor for a matrix that may be zero: far below any real size, yet normal in float32.
LEAST_DIVISOR = Tolerance(4)

# Krylov methods aim at this relative residual, which rounding still lets them reach,
KRYLOV_GOAL = Tolerance(0.75)
# and have failed if the true residual is above this one.
KRYLOV_FAILURE = Tolerance(0.25)
# One that aims at rounding itself stands in for a direct method if the true residual is below this.
KRYLOV_SUCCESS = Tolerance(0.8)
# A single equation holds if its residual is this part of its own terms, however small they are.
KRYLOV_ENTRY = Tolerance(0.4)

# A Jacobian of EM's sweep has the errors of long sums, so smaller singular values count as zero.
LEAST_SINGULAR_VALUE = Tolerance(0.6)
# A variable with a larger squared part in the null space is undetermined. Less is the error of
# the computed eigenvectors.
NULL_SPACE_PART = Tolerance(2 / 3)

# In a saddle-point system, a shorter row is rounding, and must not be scaled up into a constraint.
LEAST_ROW_LENGTH = Tolerance(0.25)
# The penalty with which the method of multipliers solves one, beside the curvature.
MULTIPLIERS_WEIGHT = Tolerance(-0.4)
# Equalities outweigh inequalities by this much, so that they hold where the rows disagree.
EQUALITY_WEIGHT = Tolerance(-0.2)
# Smaller singular values show dependent rows. Their squares, in BᵀB, would be nearly rounding.
DEPENDENT_ROWS = Tolerance(0.45)
# The part of its squared length that a column must keep beside others, for products to do for QR.
WELL_APART = Tolerance(0.3)
