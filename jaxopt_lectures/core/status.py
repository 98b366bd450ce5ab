"""Why a run stopped."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


class Status(enum.IntEnum):
    """The values of `result.status`. Later releases may add members, but keep these numbers."""

    RUNNING = 0
    CONVERGED = 1
    FINISHED = 2
    MAX_STEPS = 3
    STALLED = 4
    NOT_FINITE = 5
    UNBOUNDED = 6
    INFEASIBLE = 7
    NOT_CONVEX = 8
    SKIPPED = 9
    NOT_SYMMETRIC = 10


MESSAGES = {
    Status.RUNNING: "The run has not ended.",
    Status.CONVERGED: "Converged: the optimality conditions hold to `tol`, or to working "
    "precision if none was given.",
    Status.FINISHED: "Finished its planned course, or a callback stopped it, with no claim that "
    "the point is optimal or feasible.",
    Status.MAX_STEPS: "Used all of `max_steps`. Raise it, go on from `x`, or rescale the "
    "variables.",
    Status.STALLED: "Stalled before the optimality conditions held. If x or the data lie far "
    "from zero beside their spread, centre them, or use float64. Otherwise check that the "
    "variables have an effect here and that the gradient is right, loosen `tol`, or rescale the "
    "variables. For a program, give the variables like units. For equations, no root was found: "
    "try other starts, or a bracket. Under `EM`, a sweep lowered the likelihood. In a search "
    "without derivatives, the values were all the same, or noisy without `has_key`.",
    Status.NOT_FINITE: "The function or its gradient is NaN or infinite at the start, or wherever "
    "the solver tried to go next. Check the start, the data, the function's domain and any step "
    "size. A fit also ends so if too few of its points are left, or if it has NaN among them "
    'without `nan_policy="omit"`. In a kernel, a function is NaN where an error check of '
    "diffrax, Equinox, lineax or tinygp fails; call it at the result's `x` to see the error.",
    Status.UNBOUNDED: "The value kept falling as far as the solver could follow it, so there may "
    "be no minimum. Check the objective's sign, or regularise it.",
    Status.INFEASIBLE: "Found no point that satisfies the constraints. Check that they agree, and "
    "if they are nonlinear, try other starts. For a `bracket`, the function has the same sign at "
    "both ends.",
    Status.NOT_CONVEX: "The quadratic program is not convex. Check the sign of `P`.",
    Status.SKIPPED: "Not solved, because `where` left it out.",
    Status.NOT_SYMMETRIC: "`P` or a semidefinite block holds only one triangle. Give the whole "
    "symmetric matrix.",
}


def tally(status: Any) -> dict[Status, int]:
    """How many runs have each status."""
    codes, counts = np.unique(np.asarray(status), return_counts=True)
    return {Status(code): int(count) for code, count in zip(codes, counts, strict=True)}


def first_that_holds(*cases: tuple[jax.Array | bool, Status | jax.Array]) -> jax.Array:
    """The status of the first case whose condition holds, or `RUNNING`."""
    status = jnp.int32(Status.RUNNING)
    for condition, outcome in reversed(cases):
        status = jnp.where(condition, jnp.int32(outcome), status)
    return status
