"""When SQP ends: by the errors in the KKT conditions, or on evidence that it cannot meet them."""

import dataclasses
from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxopt_lectures.constrained.sqp.active_set import is_clearly_convex, strongly_active
from jaxopt_lectures.constrained.sqp.errors import Errors, errors_at, probed_curvature, sizes_of
from jaxopt_lectures.constrained.sqp.history import SQPHistory, is_damped
from jaxopt_lectures.constrained.sqp.model import (
    Evaluation,
    NonlinearProgram,
    QuadraticModel,
    TypicalSizes,
    Units,
)
from jaxopt_lectures.constrained.sqp.state import SQPState
from jaxopt_lectures.constrained.sqp.subproblem import QPStep
from jaxopt_lectures.constrained.sqp.tangent_check import TangentCheck, check_edges, check_tangents
from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.solver import Method
from jaxopt_lectures.core.status import Status, first_that_holds
from jaxopt_lectures.linalg.products import max_norm, or_one, vecmat
from jaxopt_lectures.pytrees.trees import when

_PATIENCE = {"exact": 3, "bfgs": 6}  # Steps without progress, after which a run is stuck.
_MOST_SADDLES = 2  # How often a run may be perturbed at what looks like one.
_MOST_SHORT_STEPS = 16  # Of Newton's, from points that meet the KKT conditions.


@dataclasses.dataclass(frozen=True)
class SQPTermination:
    """The tests of a `method` on `nlp`, with this kind of `hessian`."""

    method: Method
    nlp: NonlinearProgram
    hessian: str

    def first_status(self, here: Evaluation, optimality: jax.Array) -> jax.Array:
        tol = 0 if self.method.tol is None else self.method.tol
        return first_that_holds(
            (self.nlp.box.is_empty, Status.INFEASIBLE),
            (~here.is_finite, Status.NOT_FINITE),
            (self.hessian == "bfgs" and optimality <= tol, Status.CONVERGED),
            (self.method.max_steps == 0, Status.MAX_STEPS),
        )

    def errors(
        self, here: Evaluation, history: SQPHistory, curvatures: jax.Array, typical: TypicalSizes
    ) -> Errors:
        """`curvatures` holds the sizes of the Hessian's entries, or zeros if they are stale."""
        own, sizes = sizes_of(self.nlp, here, typical)
        given = self.nlp, here, history.objective_weight, history.multipliers, typical
        errors = errors_at(*given, (vecmat(own, curvatures), vecmat(sizes, curvatures)))
        if self.hessian == "exact":
            return errors

        def measured() -> Errors:  # An estimate can be far too steep, or have been forgotten.
            curvature = probed_curvature(*given)
            return errors_at(*given, (jnp.minimum(curvature, vecmat(own, curvatures)), curvature))

        return when(
            self._is_acceptable(errors.stationarity) | (history.stagnant_steps > 0),
            measured,
            errors,
        )

    def _is_acceptable(self, error: jax.Array) -> jax.Array:
        return error <= tolerances.ACCEPTABLE_ERROR(self.nlp.eps)

    def is_feasible(self, errors: Errors) -> jax.Array:
        return self._is_acceptable(errors.violation)

    def is_stuck(self, history: SQPHistory) -> jax.Array:
        return history.stagnant_steps >= _PATIENCE[self.hessian]

    def meets_kkt(self, state: SQPState, errors: Errors, last_optimality: jax.Array) -> jax.Array:
        """To `tol`; or without one to rounding, or nearly so if the errors no longer fall."""
        if self.method.tol is not None:
            meets = state.optimality <= self.method.tol
        else:
            meets = errors.strict <= tolerances.SQP_GOAL(self.nlp.eps)
            # Far from the origin, the floor of a valley has such errors too, but they fall slowly.
            has_arrived = state.optimality <= tolerances.ARRIVAL(self.nlp.eps) * last_optimality
            meets &= (state.history.stagnant_steps > 0) | has_arrived
            meets |= (
                self.is_stuck(state.history) & self._is_acceptable(errors.lenient) & errors.is_met
            )
        if self.hessian == "exact":  # The first step's Hessian lacks the constraints' curvature.
            meets &= (state.num_steps > 1) | jnp.all(state.history.multipliers == 0)
        return meets

    def second_order(
        self,
        state: SQPState,
        model: QuadraticModel,
        units: Units,
        step: QPStep,
        converged: jax.Array,
    ) -> TangentCheck:
        """Of a run that has `converged` by its errors, which saddles and valleys' floors do too."""
        here, multipliers, no = state.here, state.history.multipliers, jnp.array(False)
        active = strongly_active(model, multipliers * units.c / units.f, self.nlp.sides(here.x))
        size = state.typical.sizes(self.nlp, 0 * here.x, high=1)
        edges = check_edges(
            self.nlp, here, multipliers, size, converged & (self.method.tol is None)
        )
        converged &= ~edges.has_fallen
        if self.hessian == "exact":
            is_flat = when(converged, lambda: ~is_clearly_convex(model, active), no)
            converged &= is_flat | (is_damped(step) & (state.history.stagnant_steps == 0))
        elif self.method.tol is not None:
            return edges
        given = self.nlp, here, multipliers, active, size
        found = when(
            converged, lambda: check_tangents(*given, state.departures < _MOST_SADDLES), edges
        )
        # Toward a degenerate minimum at zero, Newton's steps would gain for ever.
        is_short = max_norm(found.step / or_one(size)) <= tolerances.HALF_THE_DIGITS(self.nlp.eps)
        matters = ~(is_short & (state.departures >= _MOST_SHORT_STEPS)) & (self.method.tol is None)
        return replace(
            found,
            promises_fall=found.promises_fall & matters,
            has_fallen=edges.has_fallen | (found.has_fallen & matters),
        )

    def status(
        self,
        state: SQPState,
        errors: Errors,
        *,
        may_end: jax.Array,
        converged: jax.Array,
        falls_short: jax.Array,
        gives_up: jax.Array,
        met_non_finite: jax.Array,
    ) -> jax.Array:
        """A run `gives_up` when perturbations have not freed its restoration phase, and is
        `met_non_finite` if its last search met a value that is not finite. It `falls_short` if
        Newton's step promised a fall that it could not get."""
        is_feasible, history = self.is_feasible(errors), state.history
        stalls = may_end & is_feasible & (self.is_stuck(history) | falls_short)
        is_least_violation = history.least_error <= tolerances.STATIONARY_VIOLATION(self.nlp.eps)
        return first_that_holds(
            (state.is_far & is_feasible, Status.UNBOUNDED),
            (may_end & converged & ~falls_short, Status.CONVERGED),
            (gives_up & ~state.infeasibility.refuted & is_least_violation, Status.INFEASIBLE),
            (gives_up, Status.STALLED),
            (stalls & met_non_finite, Status.NOT_FINITE),
            (stalls, Status.STALLED),
            (state.num_steps >= self.method.max_steps, Status.MAX_STEPS),
        )
