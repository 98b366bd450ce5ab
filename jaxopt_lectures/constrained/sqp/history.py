"""What an SQP run learns from step to step."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxopt_lectures.constrained.sqp.active_set import StepControls
from jaxopt_lectures.constrained.sqp.curvature import damped_bfgs
from jaxopt_lectures.constrained.sqp.model import Evaluation, NonlinearProgram, Units
from jaxopt_lectures.constrained.sqp.search import LineSearch, Merit
from jaxopt_lectures.constrained.sqp.subproblem import ActiveSet, QPStep
from jaxopt_lectures.core import tolerances
from jaxopt_lectures.judge.halting import Patience
from jaxopt_lectures.linalg.products import dot, max_norm
from jaxopt_lectures.pytrees.records import record

_STEP_LIMIT = 2.0  # The longest step at first, relative to the size of x.
_DAMPING, _RADIUS = 0.1, 0.5  # At first; see `StepControls`.
_MOST_DAMPING = 100.0


@record
class SQPHistory:
    """It begins anew whenever the run enters or leaves the restoration phase, or is perturbed.

    Attributes:
        restoration_units: While the run ignores the objective and lowers the largest violation,
            the units in which it measures that; otherwise zeros.
        penalty_weights: The merit function's.
        bfgs_hessian: That of the Hessian, or None if the exact one is used.
        tries_newton: With `damping` and `radius`, as in `StepControls`.
        step_limit: The longest step that the search may try.
        elastic_steps: How many steps in a row have left the linearised constraints broken.
        is_damped: That of the last `QPStep`.
    """

    restoration_units: jax.Array
    multipliers: jax.Array
    penalty_weights: jax.Array
    active: ActiveSet
    bfgs_hessian: jax.Array | None
    tries_newton: jax.Array
    damping: jax.Array
    radius: jax.Array
    step_limit: jax.Array
    elastic_steps: jax.Array
    is_damped: jax.Array
    patience: Patience

    @classmethod
    def begin(
        cls, nlp: NonlinearProgram, restoration_units: jax.Array, uses_bfgs: bool
    ) -> "SQPHistory":
        zeros, one, size = (
            jnp.zeros_like(restoration_units),
            jnp.ones_like(restoration_units[0]),
            nlp.flat.view.size,
        )
        rows = jnp.asarray(nlp.constraints.is_equality)
        return cls(
            restoration_units=restoration_units,
            multipliers=zeros,
            penalty_weights=zeros,
            active=ActiveSet(rows=rows, sides=-nlp.box.fixed.astype(jnp.int8)),
            bfgs_hessian=jnp.zeros((size, size), one.dtype) if uses_bfgs else None,
            tries_newton=jnp.array(True),
            damping=_DAMPING * one,
            radius=_RADIUS * one,
            step_limit=_STEP_LIMIT * one,
            elastic_steps=jnp.int32(0),
            is_damped=jnp.array(False),
            patience=Patience.fresh(one),
        )

    @property
    def in_restoration(self) -> jax.Array:
        return self.restoration_units[0] > 0

    @property
    def objective_weight(self) -> jax.Array:
        """One, or zero during restoration."""
        return (~self.in_restoration).astype(self.restoration_units.dtype)

    def controls(self, elastic_weight: jax.Array) -> StepControls:
        return StepControls(
            elastic_weight=jnp.where(self.in_restoration, 1, elastic_weight),
            damping=self.damping,
            radius=self.radius,
            tries_newton=self.tries_newton,
            is_elastic=self.in_restoration | (self.elastic_steps > 0),
        )

    def merit(
        self,
        nlp: NonlinearProgram,
        here: Evaluation,
        units: Units,
        step: QPStep,
        elastic_weight: jax.Array,
    ) -> Merit:
        """A merit function that falls along `step`."""
        # Powell's rule (1978): above the multipliers, and slow to forget.
        least = jnp.abs(step.multipliers) * units.f / units.c
        penalty_weights = jnp.maximum(1.1 * least, (self.penalty_weights + least) / 2)
        # Where H curves downward, the objective may rise by more than the multipliers tell.
        violations = nlp.constraints.violations(here.c)
        short = 2 * dot(here.gradient, step.d * units.x) - dot(penalty_weights, violations)
        extra = jnp.where(short > 0, short / jnp.sum(violations / units.c), 0)
        penalty_weights += jnp.minimum(extra, 10 * units.f) / units.c
        worst_only = self.in_restoration | (step.violation_left > 0)
        penalty_weights = jnp.where(worst_only, elastic_weight * units.f / units.c, penalty_weights)
        return Merit(nlp, self.objective_weight, penalty_weights, worst_only)

    def after(
        self,
        here: Evaluation,
        units: Units,
        step: QPStep,
        merit: Merit,
        found: LineSearch,
        first: jax.Array,
    ) -> "SQPHistory":
        """After a search that began at the step length `first`."""
        eps, kept = merit.nlp.eps, found.accepted * found.alpha / first
        share = jnp.where(found.accepted & ~self.in_restoration, found.alpha, 1)
        # An elastic step's multipliers only reflect the elastic weight.
        is_elastic = (step.violation_left > tolerances.ACCEPTABLE_ERROR(eps)) & ~self.in_restoration
        proposed = step.multipliers * units.f / units.c
        proposed = jnp.where(jnp.isfinite(proposed) & ~is_elastic, proposed, self.multipliers)
        multipliers, bfgs_hessian = (
            (1 - share) * self.multipliers + share * proposed,
            self.bfgs_hessian,
        )
        if bfgs_hessian is not None:
            before, after = (
                s.lagrangian_gradient(self.objective_weight, multipliers)
                for s in (here, found.evaluation)
            )
            bfgs_hessian = damped_bfgs(
                bfgs_hessian, found.evaluation.x - here.x, after - before, units
            )
            bfgs_hessian = jnp.where(found.accepted, bfgs_hessian, 0)
        damping = jnp.where(
            step.shift > 0, jnp.minimum(step.shift, 10 * self.damping), self.damping
        )
        damping *= jnp.where(kept == 1, 0.1 / first, jnp.minimum(1 / kept, 100))
        length = found.alpha * max_norm(step.d)
        return replace(
            self,
            multipliers=multipliers,
            penalty_weights=jnp.where(
                merit.worst_only, self.penalty_weights, merit.penalty_weights
            ),
            active=step.active,
            bfgs_hessian=bfgs_hessian,
            tries_newton=kept > 0.02,
            damping=jnp.clip(damping, eps, _MOST_DAMPING),
            radius=jnp.where(kept == 1, jnp.fmax(self.radius, 2 * length), length).clip(
                max=_STEP_LIMIT
            ),
            step_limit=jnp.where((kept == 1) & (first < 1), 2 * self.step_limit, _STEP_LIMIT),
            elastic_steps=jnp.where(is_elastic, self.elastic_steps + 1, 0),
            is_damped=step.is_damped,
        )
