"""Signs that a descent should be judged before it has halted, or that it has no lower bound."""

import jax
import jax.numpy as jnp

from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.status import Status
from jaxopt_lectures.judge.halting import LastVerdict
from jaxopt_lectures.judge.minimum import MOST_AXES
from jaxopt_lectures.judge.probes import is_windfall
from jaxopt_lectures.problems.feasible_set import FeasibleSet, Iterate
from jaxopt_lectures.smooth.state import DescentState
from jaxopt_lectures.smooth.steps.rule import Trial

ALL_BUT = 1e-2  # Of the value, and of what the run has gained: a fall that is slight.
# In unequal units a gradient method creeps, and may never halt. So a run of so many iterations is
# judged at intervals, which are a power of two.
_LONG_RUN, _INTERVAL = 1024, 128


def is_due(
    state: DescentState, here: Iterate, eps: float, searches: bool, is_fit: bool
) -> jax.Array:
    """Whether to have a run judged that is still moving: it has all but arrived, or it might go on
    for ever. A fit's own model sees valleys that are too flat to show in the gradient."""
    has_arrived = not is_fit and here.optimality <= tolerances.ARRIVAL(eps) * state.optimality
    count = state.num_iterations + 1
    mask = _INTERVAL - 1 if here.x.size <= MOST_AXES else count - 1
    is_long = searches & (count >= _LONG_RUN) & (count & mask == 0)
    return has_arrived | is_long | state.verdict.has_vanished(here.value, eps)


def is_creeping(state: DescentState) -> jax.Array:
    return state.num_iterations >= _LONG_RUN


def meets_windfall(state: DescentState, trial: Trial) -> jax.Array:
    """Whether a run that had all but arrived has met a windfall. The judge looks at that first."""
    promised = trial.step * trial.first_slope
    size = jnp.minimum(abs(state.value), state.verdict.first_value - state.value)
    return (promised**2 < ALL_BUT * size * -trial.rise) & is_windfall(
        trial.rise, promised, trial.noise
    )


def is_running_away(state: DescentState, tried: Iterate, trial: Trial) -> jax.Array:
    """Whether x has passed its limit with the value showing no sign of levelling off."""
    gain = state.verdict.first_value - tried.value
    is_far = jnp.any(jnp.abs(tried.x) > state.divergence_limit)
    return is_far & (gain > 0) & (trial.rise < -1e-3 * gain)


def unless_unbounded(
    feasible_set: FeasibleSet, here: Iterate, last: LastVerdict, status: jax.Array
) -> jax.Array:
    is_final = (status == Status.CONVERGED.value) | (status == Status.STALLED.value)
    is_falling = feasible_set.falls_at_limit(here, last.first_value)
    return jnp.where(is_final & is_falling, Status.UNBOUNDED.value, status)
