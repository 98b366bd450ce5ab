"""Plans the next trial: along a method's direction, or in the rare cases that it does not cover."""

import dataclasses
from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.probe import probe_offset, uphill
from jaxopt_lectures.linalg.products import dot, max_norm
from jaxopt_lectures.pytrees.records import PyTree, Scalar, record
from jaxopt_lectures.pytrees.trees import select
from jaxopt_lectures.smooth.feasible_set import FeasibleSet
from jaxopt_lectures.smooth.geometry import Iterate, Line, Precision, SearchDirection
from jaxopt_lectures.smooth.steps.rule import StepRule
from jaxopt_lectures.smooth.termination.monitor import ProgressMonitor
from jaxopt_lectures.smooth.termination.newton_check import NewtonCheck
from jaxopt_lectures.smooth.termination.status import is_stationary, status_after_probe, within_tol


@record
class TrialPlan:
    """What to try next, and what bears on that.

    Attributes:
        needs_reset: Whether the method has yet to learn from a move since it last started.
        newton_check: None if the user has said when to stop, or the step size is the user's; and
            in a large problem, if the method has a model of its own.
    """

    line: Line
    monitor: ProgressMonitor
    needs_reset: jax.Array
    newton_check: NewtonCheck | None


@dataclasses.dataclass(frozen=True)
class TrialPlanner:
    """Makes plans for a solver that stands at `here`."""

    rule: StepRule
    feasible_set: FeasibleSet
    here: Iterate
    precision: Precision

    def begin_search(
        self, proposal: SearchDirection, search: PyTree, monitor: ProgressMonitor
    ) -> Line:
        """Begin a search along `proposal`."""
        zero = jnp.zeros_like(self.here.optimality)
        multiplier = self.rule.first_step(search, zero + proposal.guess)
        direction = multiplier * self.feasible_set.allowed(self.here, proposal.direction)
        return Line(
            direction=direction,
            multiplier=multiplier,
            slope=dot(self.here.gradient, direction),
            concavity=proposal.concavity * multiplier * multiplier,
            relative_length=monitor.relative_length(self.here.x, direction),
            step=zero + 1,
            search=self.rule.begin(search, zero),
        )

    def recover(self, plan: TrialPlan, keep_direction: jax.Array, distance: jax.Array) -> TrialPlan:
        """Go on after a move that showed no positive curvature, or led to no way down.

        The method skips such a move in its update: Nocedal and Wright (2006), section 6.1.
        """
        line, here = plan.line, self.here
        direction = jnp.where(keep_direction, line.direction / line.multiplier, -here.gradient)
        # Without curvature nothing gives the step a length: go twice as far as last time.
        guess = jnp.minimum(2 * distance, 1e3) / plan.monitor.relative_length(here.x, direction)
        line = self.begin_search(
            SearchDirection(direction=direction, guess=guess), line.search, plan.monitor
        )
        return replace(plan, line=line, needs_reset=plan.needs_reset | ~keep_direction)

    def probe(self, plan: TrialPlan, offset: jax.Array | None = None) -> TrialPlan:
        """Plan a probe, by default uphill."""
        if offset is None:
            scale = plan.monitor.scale(self.here.x)
            offset = probe_offset(uphill(self.here.gradient), scale, self.precision.eps)
        direction = self.feasible_set.inward(self.here, offset)
        line = replace(plan.line, direction=direction, step=jnp.ones_like(plan.line.step))
        return replace(plan, line=line, monitor=replace(plan.monitor, probing=jnp.array(True)))

    def after_probe(
        self,
        plan: TrialPlan,
        probed: Iterate,
        finite: jax.Array,
        tol: Scalar | None,
        is_interim: jax.Array,
    ) -> tuple[TrialPlan, jax.Array]:
        """After the uphill probe: probe again, restart, begin a check, or end. Also gives the
        status. A halt that `is_interim` is only for the sake of Newton's step."""
        here, precision, monitor = self.here, self.precision, plan.monitor
        rise = jnp.where(finite, probed.value - here.value, jnp.inf)
        finer, refines = self._finer_probe(plan, rise, finite)
        restart = self._restart(plan, self._restart_direction(monitor, probed))
        onward = select(refines, finer, restart)

        if tol is None:
            converged = finite & is_stationary(self.feasible_set, monitor, here, probed, precision)
        else:
            converged = within_tol(here, tol)
        progressing = monitor.made_progress(here, converged, precision)
        progressing &= ~(converged & monitor.has_reached_zero(here, rise, precision))
        restarts = progressing & finite & restart.line.descends()
        if (check := plan.newton_check) is None:
            return onward, status_after_probe(monitor, refines | restarts, converged)

        # A check along all the axes finds whatever a restart would.
        restarts &= ~(converged & check.is_complete)
        begun, offset = check.begun(here, probed, monitor.typical_size, converged, precision.eps)
        first = self.probe(replace(plan, newton_check=begun), offset)
        status = status_after_probe(monitor, refines | finite | is_interim, converged)
        return select((refines | restarts) & ~is_interim, onward, first), status

    def _finer_probe(
        self, plan: TrialPlan, rise: jax.Array, finite: jax.Array
    ) -> tuple[TrialPlan, jax.Array]:
        """A shorter probe, and whether the last one's `rise` calls for it. A finite difference must
        suit the variable's typical size: Dennis and Schnabel (1983), section 5.4."""
        step = jnp.where(finite, plan.line.step, plan.line.step / 2)
        finer = self.probe(replace(plan, monitor=plan.monitor.finer(rise)))
        is_needed = plan.monitor.too_coarse(self.here, rise, self.precision)
        is_possible = step > 8 * self.precision.probe
        return replace(finer, line=replace(finer.line, step=step)), is_needed & is_possible

    def _restart_direction(self, monitor: ProgressMonitor, probed: Iterate) -> SearchDirection:
        """By the probe's curvatures; or steepest descent, if the step size is the user's."""
        here = self.here
        if not self.rule.searches:
            return SearchDirection.steepest(here)
        direction = monitor.restart_direction(here, probed)
        if (saturated := self.feasible_set.saturated(here, probed)) is not None:
            # These move alone, or the others' rounding would drown their slope.
            escape = jnp.where(saturated, -jnp.sign(here.gradient) * (jnp.abs(here.x) + 1), 0)
            direction = jnp.where(jnp.any(saturated), escape, direction)
        return self._in_gradient_units(direction)

    def after_check_probe(
        self, plan: TrialPlan, probed: Iterate, num_steps: jax.Array, is_interim: jax.Array
    ) -> tuple[TrialPlan, jax.Array]:
        """The check's next probe, or the way down that it found. Also gives the status."""
        here, precision, monitor = self.here, self.precision, plan.monitor
        assert plan.newton_check is not None
        scale = monitor.scale(here.x)
        check, found = plan.newton_check.after(here, probed, scale, precision.eps, num_steps)
        looking = self.probe(replace(plan, newton_check=check), found.next_probe)

        # Follow negative curvature, unless that was tried here before.
        has_fallen = monitor.has_fallen(here, precision)
        at_saddle = found.is_concave & (has_fallen | ~check.has_met_saddle)
        length = jnp.where(dot(here.gradient, found.direction) > 0, -1, 1)
        length /= monitor.relative_length(here.x, found.direction)
        down = SearchDirection(
            direction=length * found.direction, concavity=found.curvature * length * length
        )

        # Otherwise, after the last probe, take Newton's step if it is worth it.
        step, is_worthwhile, is_converged = check.verdict(here, monitor, precision)
        restarts = at_saddle | (found.is_last & (is_worthwhile | is_interim))
        newton = self._in_gradient_units(jnp.where(jnp.any(step != 0), step, -here.gradient))
        restart = self._restart(
            replace(plan, newton_check=check.ended(at_saddle, has_fallen, is_interim)),
            select(at_saddle, down, newton),
        )
        goes_on = (restarts & restart.line.descends()) | ~(restarts | found.is_last)
        status = status_after_probe(monitor, goes_on, is_converged)
        return select(restarts, restart, looking), status

    def _in_gradient_units(self, step: jax.Array) -> SearchDirection:
        """As the methods that build on the last direction expect."""
        guess = max_norm(step) / self.here.optimality
        return SearchDirection(direction=step / guess, guess=guess)

    def _restart(self, plan: TrialPlan, proposal: SearchDirection) -> TrialPlan:
        check = plan.newton_check
        return TrialPlan(
            line=self.begin_search(proposal, plan.line.search, plan.monitor),
            monitor=plan.monitor.restarted(self.here, self.precision),
            needs_reset=jnp.array(True),
            newton_check=check and replace(check, is_under_way=jnp.array(False)),
        )
