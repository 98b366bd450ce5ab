"""Every tolerance of the solvers that is a power of the machine epsilon ε, with its reason.

All are relative. `GOAL(eps)` gives the number.
"""

import jax

from jaxopt_lectures.linalg.products import max_norm
from jaxopt_lectures.linalg.tolerances import Tolerance

# All families.

# The step of a central difference, which balances its truncation against its rounding.
CENTRAL_DIFFERENCE = Tolerance(1 / 3)
# The error that it leaves in a slope.
DIFFERENCE_ERROR = Tolerance(2 / 3)
# At a good step, the rounding and the higher orders are about ε^⅓ of a change. This allows more.
SMOOTH_DIFFERENCES = Tolerance(0.25)
# How closely the limits of a profile interval are found. It is far below their statistical error,
PROFILE_GOAL = Tolerance(0.4)
# and one that lies so many standard errors away is infinite: rounding would hide the valley there.
PROFILE_REACH = Tolerance(-1 / 3)
# The shortest probe, a few digits above the rounding of x.
NEAREST_PROBE = Tolerance(0.75)
# Near a minimum the value is quadratic, so values alone locate x only this closely.
HALF_THE_DIGITS = Tolerance(0.5)
# A change of a value by less may be rounding, as in a sum of squares of small differences.
SLIGHT_CHANGE = Tolerance(0.4)
# A quantity that has shrunk by this factor is zero: the square of a residual that is rounding.
VANISHED = Tolerance(2)
# An x that has grown by this factor has left for infinity. It is finite in float32, squared too.
DIVERGED = Tolerance(-2)
# The violation that a run of a multi-start may have without having converged, and still be best.
FEASIBLE_RUN = Tolerance(0.5)


def divergence_limit(x: jax.Array, eps: float) -> jax.Array:
    """A run from `x` that goes beyond this has left for infinity."""
    return (max_norm(x) + 1) * max(DIVERGED(eps), 1e12)


# Smooth methods and least squares.

# A step that leaves only this part of the gradient was the last, as on a quadratic.
ARRIVAL = Tolerance(0.75)
# The least curvature in Newton's modified Hessian, which keeps rounding from setting the step.
LEAST_CURVATURE = Tolerance(0.75)
# Two evaluations of one function, compiled apart, agree at least this well.
SAME_VALUE = Tolerance(0.75)
# A fit has converged when a step could remove only this part of the residuals. The Gauss–Newton
# step is not accurate enough to go much further on an ill-conditioned problem.
FIT_GOAL = Tolerance(2 / 3)
# A step that gains less than this part of what the model allows would drown in rounding.
FUTILE_GAIN = Tolerance(1 / 3)


# Nonlinear constraints.

# The errors at which a penalty method halts. A quadratic penalty's gradient has the error ρε.
LAGRANGIAN_GOAL = Tolerance(0.9)
PENALTY_GOAL = Tolerance(0.52)
# An error that no longer falls is converged below this. A degenerate problem allows only √ε.
ACCEPTABLE_ERROR = Tolerance(0.45)
# The least weight of a barrier. A side that only touches has the slack √μ, which this makes slight.
LEAST_BARRIER = Tolerance(1.5)
# The violation is stationary when its gradient is this small. It converges only linearly there.
STATIONARY_VIOLATION = Tolerance(0.25)
# The weight γ of the active constraints in H + γAᵀA. It leaves H over half of its digits.
ACTIVE_SET_WEIGHT = Tolerance(-0.4)
# The ridge on AᵀA that lets dependent constraints be factored, and costs a few digits.
NORMAL_RIDGE = Tolerance(0.6)
# The merit changes by about the square of a step, so it cannot judge one that is shorter.
TINY_STEP = Tolerance(0.4)
# The distance over which penalty methods measure units: long enough for curvature to show.
SCALING_DISTANCE = Tolerance(0.25)
# From this penalty on, the objective has all but no say, so a run that stays put is infeasible,
DOMINANT_PENALTY = Tolerance(-0.5)
# where staying put means a move below this.
NO_MOVE = Tolerance(0.25)
# Beyond this penalty the objective is far below the rounding of the penalty term.
LARGEST_PENALTY = Tolerance(-1.5)

# Programs.

# The errors that end an interior-point run at once. A certificate must be better than a solution,
# since one with the error e rules out only solutions up to the size 1/e.
SOLUTION_GOAL = Tolerance(0.7)
CERTIFICATE_GOAL = Tolerance(0.85)
# Either suffices from here once it stops falling: the normal equations square the conditioning.
STAGNANT_ERROR = Tolerance(0.52)
# Each sum in a certificate must cancel to this part of its own terms,
CERTIFICATE_ROUNDING = Tolerance(0.7)
# once the entries below one of these parts of the largest count as zero.
CERTIFICATE_CUTS = (Tolerance(0.4), Tolerance(0.65), Tolerance(0.9))
# A limit or a cost counts as at least this part of the typical one, so that zero has a scale too.
LEAST_TERM = Tolerance(0.2)

# Expectation–maximisation.

# An exact M-step cannot raise the value, but rounding near a variance floor can, by this much.
FLOORED_SWEEP_RISE = Tolerance(0.25)
# A user's M-step has no floor, so a rise beyond the rounding of a long sum shows a mistake.
OWN_SWEEP_RISE = Tolerance(0.5)
# A sweep that moves x by more than this may be a steady drift that the value's rounding hides.
DRIFT = Tolerance(0.6)
# A positive parameter that grows this much in a sweep has not arrived, however tiny it is.
GROWTH = Tolerance(1 / 3)

# Evolution.

# Toward a minimum of zero, values have no scale but their fall so far. A range of this part of it
# is flat. It is below ε², so that a start far away does not end the run early.
FLAT_RANGE = Tolerance(3)
# A formula with a lower mean squared error is exact: its outputs have three quarters of the digits.
EXACT_FORMULA = Tolerance(1.5)
# A tree whose output varies less than this would be scaled up into magnified rounding.
LEAST_VARIATION = Tolerance(1 / 3)

# Equations.

# A gap across a bracket is a jump, and no root, beyond this part of the values at its first ends.
BRACKET_NOISE = Tolerance(0.75)
