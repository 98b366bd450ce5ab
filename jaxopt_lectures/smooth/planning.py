"""Plans the next trial: along a method's heading, or in the rare cases that it does not cover."""

import dataclasses
from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.status import Status, first_that_holds
from jaxopt_lectures.linalg.products import dot, max_norm
from jaxopt_lectures.pytrees.records import PyTree, record
from jaxopt_lectures.pytrees.trees import select
from jaxopt_lectures.smooth.geometry import Heading, Line, Point, Precision
from jaxopt_lectures.smooth.space import Space
from jaxopt_lectures.smooth.steps.rule import StepRule
from jaxopt_lectures.smooth.stopping import Watch
from jaxopt_lectures.smooth.survey import Survey


@record
class Plan:
    """What to try next, and what bears on that.

    Attributes:
        fresh: Whether the method has yet to learn from a move since it last started.
        survey: None where it is not needed: the method sees the Hessian, the user has said when
            to stop, or the step size is the user's.
    """

    line: Line
    watch: Watch
    fresh: jax.Array
    survey: Survey | None


@dataclasses.dataclass(frozen=True)
class Planner:
    """Makes plans for a solver that stands at `here`."""

    rule: StepRule
    space: Space
    here: Point
    precision: Precision

    def aim(self, heading: Heading, search: PyTree, watch: Watch) -> Line:
        """Begin a search along `heading`."""
        zero = jnp.zeros_like(self.here.optimality)
        multiplier = self.rule.first_step(search, zero + heading.guess)
        direction = multiplier * self.space.allowed(self.here, heading.direction)
        return Line(
            direction=direction,
            multiplier=multiplier,
            slope=dot(self.here.gradient, direction),
            concavity=heading.concavity * multiplier * multiplier,
            reach=watch.reach(self.here.x, direction),
            step=zero + 1,
            search=self.rule.begin(search, zero),
        )

    def recover(self, plan: Plan, keep_direction: jax.Array, distance: jax.Array) -> Plan:
        """Go on after a move that showed no positive curvature, or led to no way down."""
        line, here = plan.line, self.here
        direction = jnp.where(keep_direction, line.direction / line.multiplier, -here.gradient)
        # Without curvature nothing gives the step a length: go twice as far as last time.
        guess = jnp.minimum(2 * distance, 1e3) / plan.watch.reach(here.x, direction)
        line = self.aim(Heading(direction=direction, guess=guess), line.search, plan.watch)
        return replace(plan, line=line, fresh=plan.fresh | ~keep_direction)

    def probe(self, plan: Plan, direction: jax.Array | None = None) -> Plan:
        """Plan a probe, by default uphill. `direction` is in units of each variable's size."""
        if direction is None:
            direction = plan.watch.uphill(self.here)
        length = self.precision.probe * plan.watch.scale(self.here.x)
        direction = self.space.inward(self.here, length * direction)
        line = replace(plan.line, direction=direction, step=jnp.ones_like(plan.line.step))
        return replace(plan, line=line, watch=replace(plan.watch, probing=jnp.array(True)))

    def after_probe(
        self, plan: Plan, probed: Point, finite: jax.Array, within_tol: jax.Array | None
    ) -> tuple[Plan, jax.Array]:
        """Probe again, restart, or end with a verdict. `within_tol` is None without a `tol`."""
        here, precision, watch = self.here, self.precision, plan.watch

        rise = jnp.where(finite, probed.value - here.value, jnp.inf)
        step = jnp.where(finite, plan.line.step, plan.line.step / 2)
        finer = self.probe(replace(plan, watch=watch.finer(rise)))
        finer = replace(finer, line=replace(finer.line, step=step))
        refine = watch.too_coarse(here, rise, precision) & (step > 8 * precision.probe)

        heading = Heading.steepest(here)
        stranded = self.space.stranded(here, probed)
        if self.rule.searches:
            direction = watch.restart_direction(here, probed)
            if stranded is not None:  # Alone, or the others' rounding would drown their slope.
                ashore = jnp.where(stranded, -jnp.sign(here.gradient) * (jnp.abs(here.x) + 1), 0)
                direction = jnp.where(jnp.any(stranded), ashore, direction)
            # In the gradient's units, as the methods that build on the last direction expect.
            guess = max_norm(direction) / here.optimality
            heading = Heading(direction=direction / guess, guess=guess)
        restart = self._restart(plan, heading, surveyed=False)
        onward = select(refine, finer, restart)

        converged = within_tol
        if converged is None:
            converged = finite & watch.is_stationary(here, probed, precision)
            converged &= stranded is None or ~jnp.any(stranded)
        progressing = watch.got_anywhere(here, converged, precision)
        progressing &= ~(converged & watch.has_bottomed_out(here, rise, precision))
        go_on = refine | (progressing & finite & restart.line.descends())
        if plan.survey is not None:
            under_way = plan.survey.count > 0
            surveying = under_way | (converged & ~go_on & (plan.survey.count == 0))
            looking, unfinished = self._survey(plan, plan.survey, probed)
            onward = select(surveying, looking, onward)
            go_on = jnp.where(surveying, unfinished, go_on)
            converged |= under_way
        return onward, first_that_holds(
            (go_on, Status.RUNNING),
            (converged, Status.CONVERGED),
            (watch.blocked, Status.NOT_FINITE),
            (True, Status.STALLED),
        )

    def _survey(self, plan: Plan, survey: Survey, probed: Point) -> tuple[Plan, jax.Array]:
        """The next probe of the survey or the way down that it found, and whether there is one."""
        here, scale = self.here, plan.watch.scale(self.here.x)
        d = (probed.x - here.x) / scale
        survey, curvature, onward = survey.take_in(d, scale * (probed.gradient - here.gradient))
        # Differences of gradients are good to about √ε, so stay well clear of that.
        saddle = curvature < -(self.precision.eps ** (1 / 3)) * survey.stiffest

        d *= jnp.where(dot(here.gradient, scale * d) > 0, -1, 1) / max_norm(d)
        down = Heading(direction=scale * d, concavity=curvature * dot(d, d))
        escape = self._restart(plan, down, surveyed=True)
        looking = self.probe(replace(plan, survey=survey), onward)
        return select(saddle, escape, looking), saddle | ~survey.is_clear(curvature)

    def _restart(self, plan: Plan, heading: Heading, surveyed: bool) -> Plan:
        survey = plan.survey and replace(Survey.blank(self.here.x), count=jnp.int32(-surveyed))
        return Plan(
            line=self.aim(heading, plan.line.search, plan.watch),
            watch=plan.watch.restarted(self.here, self.precision),
            fresh=jnp.array(True),
            survey=survey,
        )
