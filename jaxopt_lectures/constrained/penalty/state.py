"""The state of a penalty method."""

import jax

from jaxopt_lectures.constrained.common import (
    InfeasibilityEvidence,
)
from jaxopt_lectures.constrained.penalty.outer_iteration import OuterIteration
from jaxopt_lectures.core.solver import State
from jaxopt_lectures.judge.halting import LastVerdict
from jaxopt_lectures.pytrees.records import record
from jaxopt_lectures.smooth.state import DescentState


@record
class PenaltyState(State):
    """`inner` is the inner solver's state. The rest is private.

    Attributes:
        multipliers, gradient: The flat multipliers at x, and the Lagrangian's gradient.
        restarts: Whether the next step begins the `outer` iteration.
        largest_x: Up to 1, an entry of x that is near zero counts as having this size.
    """

    inner: DescentState
    outer: OuterIteration
    multipliers: jax.Array
    gradient: jax.Array
    restarts: jax.Array
    largest_x: jax.Array
    divergence_limit: jax.Array
    infeasibility: InfeasibilityEvidence
    verdict: LastVerdict
