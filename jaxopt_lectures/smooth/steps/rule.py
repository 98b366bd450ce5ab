"""What a step rule sees and decides.

A search runs along x + αd and always tries α = 1 first: the solver folds `first_step` into d.
"""

import abc
from typing import Any, ClassVar, Self

import jax

from jaxopt_lectures.pytrees.records import PyTree, record


@record
class Trial:
    """One evaluation of φ(α) = f(x + αd).

    Attributes:
        step: α.
        rise: φ(α) − φ(0), from the slopes where rounding hides it; +∞ outside f's domain.
        slope: φ′(α); NaN outside f's domain.
        first_slope: φ′(0) < 0. Where d leaves a saddle, the model's mean slope up to α instead.
        noise: The rounding error to expect in φ.
    """

    step: jax.Array
    rise: jax.Array
    slope: jax.Array
    first_slope: jax.Array
    noise: jax.Array

    def falls_by(self, fraction: Any) -> jax.Array:
        """Armijo's condition: φ(α) ≤ φ(0) + c·α·φ′(0)."""
        return self.rise <= fraction * self.step * self.first_slope


@record
class Decision:
    """Whether to move to the trial point, the α to try next if not, and the rule's new memory."""

    accept: jax.Array
    step: jax.Array
    memory: PyTree


class StepRule(abc.ABC):
    """A small state machine that judges one trial at a time."""

    # A search finds the step length itself; the other rules take it from the user.
    searches: ClassVar[bool] = True

    def suited_to(self, curvature: float) -> Self:
        """This rule for a method that works best with the Wolfe constant c₂ = `curvature`."""
        return self

    @abc.abstractmethod
    def init(self, zero: jax.Array) -> PyTree:
        """The memory at the start of a run; `zero` gives the dtype."""

    def begin(self, memory: PyTree, zero: jax.Array) -> PyTree:
        """The memory at the start of a search."""
        return self.init(zero)

    def first_step(self, memory: PyTree, guess: jax.Array) -> jax.Array:
        """The multiple of the method's direction to try first, given the method's own guess."""
        return guess

    @abc.abstractmethod
    def judge(self, memory: PyTree, trial: Trial) -> Decision:
        """Accept the trial, or name the next."""

    def has_diverged(self, memory: PyTree, trial: Trial) -> jax.Array | bool:
        """Whether the run has blown up. A rule that only goes downhill never lets it."""
        return False
