"""Builds a quadratic model from probes along conjugate directions: dᵢᵀHdⱼ = 0.

Each curvature is measured along its own direction, so the floor of a valley shows however steep its
sides are. The model's fall, ½gᵀH⁻¹g, depends neither on the origin nor on the units of x.
"""

from dataclasses import replace
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxopt_lectures.core import tolerances
from jaxopt_lectures.judge.lengths import Reading
from jaxopt_lectures.judge.probes import NOISE_MARGIN, Probe
from jaxopt_lectures.linalg.products import (
    dot,
    matvec,
    max_norm,
    or_one,
    outer,
    uneven_signs,
    vecmat,
)
from jaxopt_lectures.linalg.tolerances import eps_of
from jaxopt_lectures.problems.feasible_set import Iterate
from jaxopt_lectures.pytrees.records import record
from jaxopt_lectures.pytrees.trees import get_row, select, when

_NEW, _DOUBTFUL, _CONJUGATE, _ASIDE = range(4)  # The stages of a row. The last two are done.
_DEGENERATE = 0.35  # Of sᵀy: a parabola rises by half. With less, as for x⁴, nothing is conjugate.
_DIRECTIONS = 4  # Of conjugate gradients: the most for each variable, and for each step of the run.
_BRIEF = 10
# A generic vector has about 1/√n of its length along any one direction, and the part along a
# curvature that has not been met cannot shrink. So all are met once its square is below this / n.
_RESOLVED = 1e-4


@record
class ProbedModel:
    """H⁻¹ = WᵀW, where W has these `rows` times their `scales`. With z = Wg, Newton's step is
    −Wᵀz, and its fall is ½‖z‖².

    Attributes:
        floors: For each row, a fall that is not worth having.
        rounding: The change of the value that rounding x may cause.
    """

    rows: jax.Array
    scales: jax.Array
    floors: jax.Array
    rounding: jax.Array
    has_kink: jax.Array

    def slopes(self, gradient: jax.Array) -> jax.Array:
        return self.scales * matvec(self.rows, gradient)

    def step(self, slopes: jax.Array) -> jax.Array:
        return -vecmat(self.scales * slopes, self.rows)


def _size(x: jax.Array) -> jax.Array:
    """Never so small that a probe would underflow."""
    return jnp.maximum(or_one(max_norm(x)), float(jnp.finfo(x.dtype).tiny) ** (1 / 3))


def _free(here: Iterate) -> jax.Array:
    return jnp.ones(here.x.shape, bool) if here.binding is None else ~here.binding


def _downhill(here: Iterate, direction: jax.Array) -> jax.Array:
    return jnp.where(dot(here.gradient, direction) > 0, -direction, direction)


@record
class ConjugateAxes:
    """The axes, made conjugate by Gram and Schmidt's process.

    Each is probed downhill, which crosses any kink at the point. One that is no rising parabola is
    doubtful: it is tried again at the end, on the other side and mixed with the other doubtful
    ones, which finds the way down from x³ or from xy. To be conjugate to a direction that crosses a
    kink is to run along the crease, so the rows that did not are measured again.

    Attributes:
        rows: The directions. Those that are done have a curvature of one, or are zero.
        offset: The next probe, which is along row `index`.
        kinks: For a row that crosses one, the jump of the slope times the probe's length.
    """

    rows: jax.Array
    stages: jax.Array
    index: jax.Array
    offset: jax.Array
    roundings: jax.Array
    kinks: jax.Array

    @classmethod
    def begin(cls, here: Iterate, nearest: jax.Array, eps: float) -> "ConjugateAxes":
        """The first probes change x by the part `nearest`, which is only a guess."""
        sizes = abs(here.x) + tolerances.HALF_THE_DIGITS(eps) * _size(here.x)
        lengths, zeros = nearest * sizes * _free(here), 0 * sizes
        return cls(
            rows=jnp.eye(len(sizes), dtype=sizes.dtype) * lengths,
            stages=jnp.where(_free(here), _NEW, _ASIDE).astype(jnp.int32),
            index=jnp.int32(0),
            offset=zeros,
            roundings=zeros,
            kinks=zeros,
        )._at_next_row(here)

    @property
    def is_complete(self) -> jax.Array:
        return jnp.all(self.stages >= _CONJUGATE)

    @property
    def is_last_chance(self) -> jax.Array:
        return get_row(self.stages, self.index) == _DOUBTFUL

    def _at_next_row(self, here: Iterate) -> "ConjugateAxes":
        index = jnp.argmin(self.stages).astype(jnp.int32)
        stage, row = get_row((self.stages, self.rows), index)

        def mixed() -> jax.Array:
            is_other = (self.stages == _DOUBTFUL) & (jnp.arange(len(row)) != index)
            return vecmat(is_other * uneven_signs(row, index) / 2, self.rows) - _downhill(here, row)

        return replace(self, index=index, offset=when(stage != _NEW, mixed, _downhill(here, row)))

    def own_part(self, probe: Probe) -> tuple[jax.Array, jax.Array]:
        """s without the finished directions that rounding has mixed in, and their part of sᵀy."""
        shares = jnp.where(self.stages == _CONJUGATE, matvec(self.rows, probe.y), 0)
        s = jnp.where(jnp.any(self.kinks > 0), self.offset, probe.s)  # Rounding leaves a crease.
        return s - vecmat(shares, self.rows), dot(shares, shares)

    def after(
        self, here: Iterate, probe: Probe, direction: jax.Array, reading: Reading
    ) -> "ConjugateAxes":
        """Only the last probe along a row changes the rows. A branch would have to copy them."""
        is_own = (jnp.arange(len(self.stages)) == self.index) & reading.is_last
        leads_down = probe.slope**2 > 2 * NOISE_MARGIN * reading.noise * reading.curvature
        is_sure = ~reading.is_rough | reading.is_kink | leads_down
        is_pivot = reading.is_last & reading.is_convex & (is_sure | self.is_last_chance)
        # A slope without curvature has led to a wall. Its Newton's step is one more probe.
        size = jnp.where(is_pivot, reading.curvature, abs(probe.slope))
        size = jnp.where(reading.is_kink, abs(dot(direction, probe.y)), size)
        unit = jnp.where(
            is_pivot | (reading.is_last & reading.is_steep), direction / jnp.sqrt(size), 0
        )
        couplings = matvec(self.rows, probe.y) / jnp.sqrt(size)
        is_parabola = reading.is_local & (probe.rise - probe.slope > _DEGENERATE * probe.bend)
        is_conjugate = is_pivot & is_parabola
        is_kink = is_pivot & reading.is_kink
        crosses = is_kink & (self.kinks == 0) & (abs(couplings) > 1 / 4)
        reopens = crosses & (self.stages >= _CONJUGATE)
        stages, lengths = (
            jnp.where(reopens, _NEW, self.stages),
            jnp.where(reopens, jnp.sqrt(size), 1),
        )
        shares = jnp.where((is_conjugate | is_kink) & (stages < _CONJUGATE), couplings, 0)
        is_done = is_own & (is_pivot | self.is_last_chance)
        done = jnp.where(is_conjugate & ~reading.is_kink, _CONJUGATE, _ASIDE)
        rows = lengths[:, None] * (self.rows - outer(shares, unit))
        new = replace(
            self,
            rows=jnp.where(is_done[:, None], unit, rows),
            stages=jnp.where(is_done, done, stages + is_own),
            roundings=jnp.where(is_own, reading.rounding, self.roundings),
            kinks=jnp.where(is_own & is_kink, reading.curvature, self.kinks),
        )._at_next_row(here)
        return replace(
            new, offset=jnp.where(reading.is_last, new.offset, reading.factor * direction)
        )

    def model(self, noise: jax.Array, eps: float) -> ProbedModel:
        """Along a flat direction, a fall counts even if it is below the rounding of steep ones.
        A kink's curvature is only that of its probe, so it gives way to one under which any but
        a slight part of the jump would promise a fall."""
        rounding = jnp.sum(self.roundings)
        floors = NOISE_MARGIN * (noise + self.roundings) + rounding / 16
        stretch = jnp.sqrt(floors / (tolerances.HALF_THE_DIGITS(eps) * self.kinks))
        scales = jnp.where(self.kinks > 0, jnp.maximum(stretch, 1), 1)
        return ProbedModel(
            rows=self.rows,
            scales=scales,
            floors=floors,
            rounding=rounding,
            has_kink=jnp.any(self.kinks > 0),
        )


@record
class ConjugateGradients:
    """For many variables: two passes of conjugate gradients (Hestenes and Stiefel, 1952).

    The first has a generic right-hand side b, so it meets every curvature, and bounds H⁻¹. The
    second removes the gradient, until that bound shows that the rest of it can promise no fall.

    Attributes:
        is_probed: The variables that this pass moves.
        residual: Scaled so that the search direction is the probe.
        remaining: Its squared length, in units of that at which the pass ends.
        inverse_bound: n·bᵀH⁻¹b / bᵀb, from the first pass.
        step, fall, gradient: Newton's step within the directions so far, and the model's fall and
            gradient there.
    """

    offset: jax.Array
    is_probed: jax.Array
    residual: jax.Array
    remaining: jax.Array
    directions_left: jax.Array
    is_brief: jax.Array
    is_second_pass: jax.Array
    inverse_bound: jax.Array
    step: jax.Array
    fall: jax.Array
    gradient: jax.Array
    rounding: jax.Array
    has_kink: jax.Array

    is_last_chance: ClassVar[bool] = True

    @classmethod
    def begin(
        cls, here: Iterate, nearest: jax.Array, num_steps: jax.Array, is_brief: jax.Array | bool
    ) -> "ConjugateGradients":
        """It `is_brief` after a method that has itself taken Newton's steps in full."""
        most = _DIRECTIONS * (min(here.x.size, 1000) + num_steps)
        first, zero = uneven_signs(here.x) * _free(here), jnp.zeros((), here.x.dtype)
        return cls(
            offset=nearest * _size(here.x) * first,
            is_probed=_free(here),
            residual=first,
            remaining=(zero + here.x.size / _RESOLVED) * jnp.any(_free(here)),
            directions_left=jnp.where(is_brief, jnp.int32(_BRIEF), most),
            is_brief=jnp.array(is_brief),
            is_second_pass=jnp.array(False),
            inverse_bound=zero,
            step=0 * here.x,
            fall=zero,
            gradient=here.gradient,
            rounding=zero,
            has_kink=jnp.array(False),
        )

    @property
    def is_complete(self) -> jax.Array:
        return ~(self.remaining > 1) | (self.directions_left == 0)

    def own_part(self, probe: Probe) -> tuple[jax.Array, jax.Array]:
        return self.offset, jnp.zeros_like(self.fall)  # The probe itself has been rounded.

    def after(
        self, here: Iterate, probe: Probe, direction: jax.Array, reading: Reading
    ) -> "ConjugateGradients":
        again = replace(self, offset=reading.factor * direction)

        def onward() -> "ConjugateGradients":
            found = self._onward(here, probe, reading)
            if here.binding is None:
                return found
            rounding = abs(self.offset) / 64 + 2 * eps_of(here.x) * abs(here.x)
            is_cut = (abs(self.offset) - abs(probe.s) > rounding) & ~self.is_second_pass
            has_rest = jnp.any(~is_cut & (self.residual != 0))
            return select(jnp.any(is_cut) & has_rest, self._without(is_cut), found)

        return when(reading.is_last, onward, again)

    def _without(self, is_cut: jax.Array) -> "ConjugateGradients":
        """A probe that a bound has cut short is conjugate to nothing. So the first pass goes on
        afresh, without the variables that lack room. The second still answers for their slopes."""
        residual = jnp.where(is_cut, 0, self.residual)
        size = or_one(max_norm(residual))
        remaining = self.remaining * dot(residual, residual) / dot(self.residual, self.residual)
        return replace(
            self,
            offset=max_norm(self.offset) * residual / size,
            is_probed=self.is_probed & ~is_cut,
            residual=residual / size,
            remaining=jnp.maximum(remaining, 2),
            directions_left=self.directions_left - 1,
        )

    def _onward(self, here: Iterate, probe: Probe, reading: Reading) -> "ConjugateGradients":
        # Take Newton's step along this direction.
        length, y, slope = max_norm(probe.s), probe.y * _free(here), dot(self.gradient, probe.s)
        along = jnp.where(reading.is_steep, -jnp.sign(slope), 0)
        along = jnp.where(reading.is_convex, -slope / reading.curvature, along)
        gradient, rounding = self.gradient + along * y, jnp.maximum(self.rounding, reading.rounding)

        # Find the next direction. A bound may have turned this one round.
        d, hd, square = probe.s / length, y / length, dot(self.residual, self.residual)
        reach = dot(self.residual, d) / dot(d, hd)
        residual = self.residual - reach * hd * self.is_probed
        shrinkage = dot(residual, residual) / square
        onward = residual + shrinkage * jnp.sign(reach) * d
        remaining = self.remaining * shrinkage
        part = _RESOLVED * self.remaining * reach * dot(self.residual, d) / square
        inverse_bound = self.inverse_bound + jnp.where(self.is_second_pass, 0, part)

        # Turn to the gradient once the first pass has ended.
        turns = ~self.is_second_pass & (remaining <= 1)
        size, floor = or_one(max_norm(gradient)), NOISE_MARGIN * (reading.noise + 8 * rounding)
        promise = dot(gradient / size, gradient / size) * (size * inverse_bound) * (size / floor)
        onward, residual, remaining = select(
            turns, (-gradient, -gradient, promise), (onward, residual, remaining)
        )
        remaining = jnp.minimum(remaining, jnp.finfo(size.dtype).max)
        return replace(
            self,
            offset=length * onward / max_norm(onward),
            is_probed=jnp.where(turns, _free(here), self.is_probed),
            residual=residual / max_norm(onward),
            remaining=jnp.where(reading.is_convex & ~reading.is_kink, remaining, 0),
            directions_left=self.directions_left - 1,
            is_second_pass=self.is_second_pass | turns,
            inverse_bound=inverse_bound,
            step=self.step + along * probe.s,
            fall=self.fall - along * slope / 2,
            gradient=gradient,
            rounding=rounding,
            has_kink=self.has_kink | reading.is_kink,
        )

    def model(self, noise: jax.Array, eps: float) -> ProbedModel:
        """One row, along Newton's step. It proves nothing if a pass was cut short."""
        rounding = 8 * self.rounding  # Of all the variables, beside that of one direction.
        floor = jnp.where(
            (self.remaining > 1) & ~self.is_brief, -1, NOISE_MARGIN * noise + rounding
        )
        return ProbedModel(
            rows=self.step[None],
            scales=1 / or_one(jnp.sqrt(2 * self.fall))[None],
            floors=floor[None],
            rounding=rounding,
            has_kink=self.has_kink,
        )
