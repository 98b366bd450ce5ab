"""Chooses probes whose directions are conjugate: dᵢᵀHdⱼ = 0.

A probe that moves x by s changes the gradient by y ≈ Hs, so gradients alone show the curvature.
Nocedal and Wright (2006), section 5.1.
"""

import jax
import jax.numpy as jnp

from jaxopt_lectures.core import tolerances
from jaxopt_lectures.linalg.products import dot, matvec, max_norm, outer, vecmat
from jaxopt_lectures.pytrees.records import record
from jaxopt_lectures.pytrees.trees import get_row, select

_MOST_TRIES = 5  # Along one direction.
_LEAST_PROBES = 10  # Of conjugate gradients. A long run may add one for every
_STEPS_PER_PROBE = 8  # so many steps that it has taken.
# A generic vector has about 1/√n of its length along any one direction, and the part along a
# curvature that has not been met cannot shrink. So all are met once its square is below this / n.
_RESOLVED = 1e-4


@record
class Probe:
    """One that moved x by `s`, and the `gradient` by `y`.

    Attributes:
        scale: The size of each variable.
        least_curvature: An sᵀy that is smaller may be rounding.
        value: That where it began.
    """

    s: jax.Array
    y: jax.Array
    gradient: jax.Array
    scale: jax.Array
    least_curvature: jax.Array
    value: jax.Array


@record
class Measurement:
    """A conjugate `direction` d with its `curvature` dᵀHd.

    Attributes:
        is_concave: Whether that is clearly negative.
        next_probe: Where to probe next, unless this `is_last`.
    """

    direction: jax.Array
    curvature: jax.Array
    is_concave: jax.Array
    next_probe: jax.Array
    is_last: jax.Array


@record
class ModelStep:
    """A `step` to the minimum of the quadratic model in some directions, and the `fall` there."""

    step: jax.Array
    fall: jax.Array

    @classmethod
    def none(cls, x: jax.Array) -> "ModelStep":
        return cls(step=jnp.zeros_like(x), fall=jnp.zeros((), x.dtype))

    @classmethod
    def along(cls, direction: jax.Array, slope: jax.Array, length: jax.Array) -> "ModelStep":
        found = cls(step=length * direction, fall=-length * slope / 2)
        return select(jnp.isfinite(found.fall), found, cls.none(direction))

    def __add__(self, other: "ModelStep") -> "ModelStep":
        return ModelStep(step=self.step + other.step, fall=self.fall + other.fall)


@record
class ConjugateAxes:
    """The axes, made conjugate by Gram and Schmidt's process. It does not depend on their units.

    Each curvature is measured along its own direction. So the floor of a valley shows, however
    steep its sides are.

    Attributes:
        directions: A row each. Those before `index` are done.
        curvatures: Theirs; for the other rows, what conjugation has taken off so far.
        best_try: The best step that the probes along the present direction have shown. A
            longer one is more exact, unless it has left a curved valley.
        model: The sum of those for the directions that are done.
    """

    directions: jax.Array
    curvatures: jax.Array
    index: jax.Array
    tries: jax.Array
    best_try: ModelStep
    model: ModelStep

    @classmethod
    def begin(cls, lengths: jax.Array) -> tuple["ConjugateAxes", jax.Array]:
        """With the first probe."""
        directions, zero = jnp.eye(lengths.size, dtype=lengths.dtype) * lengths, jnp.int32(0)
        none = ModelStep.none(lengths)
        axes = cls(
            directions=directions,
            curvatures=0 * lengths,
            index=zero,
            tries=zero,
            best_try=none,
            model=none,
        )
        return axes, directions[0]

    @property
    def has_lost_conjugacy(self) -> bool:
        return False

    def after(self, probe: Probe, eps: float, _: jax.Array) -> tuple["ConjugateAxes", Measurement]:
        rows = jnp.arange(len(self.curvatures))
        is_done, is_own = rows < self.index, rows == self.index

        # Rounding x has mixed some of the earlier directions into the probe. Take them out.
        couplings = matvec(self.directions, probe.y)
        shares = jnp.where(is_done, couplings / self.curvatures, 0)
        direction = probe.s - vecmat(shares, self.directions)
        curvature = dot(probe.s, probe.y) - dot(shares, couplings)

        # They, or the gradient's rounding, may hide what is left. Then its size is only bounded.
        doubt = jnp.sum(jnp.abs(shares * couplings)) + probe.least_curvature
        is_resolved, most = jnp.abs(curvature) > doubt, tolerances.PROBE_GROWTH(eps)
        # The slopes that cancel along the direction are as large as √(f·curvature), as in Jᵀr. To
        # follow their rounding would send redundant parameters far off.
        taken_off = jnp.sum(jnp.where(is_own, self.curvatures, 0))
        slope = dot(probe.gradient, direction)
        slope *= jnp.abs(slope) > 2 * eps * jnp.sqrt(jnp.abs(probe.value)) * jnp.sqrt(taken_off)
        length = jnp.where(
            is_resolved, -slope / jnp.abs(curvature), (-slope / doubt).clip(-most, most)
        )
        this_try, none = ModelStep.along(direction, slope, length), ModelStep.none(direction)
        best_try = select(this_try.fall > self.best_try.fall, this_try, self.best_try)

        # If so, probe farther. If it is too small a pivot, as for xy, add the coupled direction.
        couplings = jnp.where(rows > self.index, couplings, 0)
        is_coupled = jnp.abs(couplings) > most * jnp.maximum(jnp.abs(curvature), doubt)
        has_partner, partner = jnp.any(is_coupled), jnp.argmax(jnp.abs(couplings))
        is_pivot = is_resolved & ~has_partner
        is_unused = (slope == 0) & jnp.all(probe.y == 0)
        repeats = ~is_pivot & ~is_unused & (self.tries < _MOST_TRIES - 1)
        growth = jnp.fmin(4 * jnp.sqrt(doubt / jnp.abs(curvature)), most)
        growth = jnp.where(repeats & ~has_partner, growth, 1)
        coupling, coupled = get_row((couplings, self.directions), partner)
        again = growth * direction - (repeats & has_partner) * jnp.sign(coupling) * coupled

        # Make the later directions conjugate to this one.
        shares = jnp.where(is_pivot, couplings / curvature, 0)
        own = jnp.where(repeats, taken_off * growth**2, jnp.where(is_pivot, curvature, jnp.inf))
        axes = ConjugateAxes(
            directions=jnp.where(
                is_own[:, None], again, self.directions - outer(shares, direction)
            ),
            curvatures=jnp.where(is_own, own, self.curvatures + jnp.abs(shares * couplings)),
            index=self.index + ~repeats,
            tries=jnp.where(repeats, self.tries + 1, 0),
            best_try=select(repeats, best_try, none),
            model=self.model + select(repeats, none, best_try),
        )
        share, following = get_row((shares, self.directions), self.index + 1)
        clearly = tolerances.NEGATIVE_CURVATURE(eps) * taken_off
        return axes, Measurement(
            direction=direction,
            curvature=curvature,
            is_concave=is_pivot & (curvature < -clearly),
            next_probe=jnp.where(repeats, again, following - share * direction),
            is_last=axes.index == len(rows),
        )


@record
class ConjugateGradients:
    """Those for a generic right-hand side, in units of each variable's size, and scaled so that
    the search direction is the probe itself. They meet a low curvature unless many higher ones
    hide it. Nocedal and Wright (2006), section 7.1.

    Attributes:
        stiffest: The largest size of dᵀHd / dᵀd so far.
        remaining: The squared length of the residual, relative to the first.
    """

    residual: jax.Array
    stiffest: jax.Array
    remaining: jax.Array
    count: jax.Array
    model: ModelStep

    @classmethod
    def begin(cls, first_probe: jax.Array) -> tuple["ConjugateGradients", jax.Array]:
        zero, count = jnp.zeros((), first_probe.dtype), jnp.int32(0)
        none = ModelStep.none(first_probe)
        return cls(
            residual=none.step, stiffest=zero, remaining=zero + 1, count=count, model=none
        ), first_probe

    @property
    def has_lost_conjugacy(self) -> jax.Array:
        """Whether n probes did not suffice. The model then shows only a small part of the fall."""
        return (self.count > self.residual.size) & (self.remaining > _RESOLVED / self.residual.size)

    def after(
        self, probe: Probe, eps: float, num_steps: jax.Array
    ) -> tuple["ConjugateGradients", Measurement]:
        length, size = max_norm(probe.s / probe.scale), probe.s.size
        d, hd = probe.s / probe.scale / length, probe.scale * probe.y / length
        curvature = dot(d, hd) / dot(d, d)
        old = jnp.where(self.count == 0, d, self.residual)
        residual = old - dot(old, d) / dot(d, hd) * hd
        shrinkage = dot(residual, residual) / dot(old, old)
        onward = residual + shrinkage * d
        sy = dot(probe.s, probe.y)
        slope = dot(probe.gradient, probe.s) + dot(probe.y, self.model.step)  # Conjugacy fades.
        new = ConjugateGradients(
            residual=residual / max_norm(onward),
            stiffest=jnp.maximum(self.stiffest, jnp.abs(curvature)),
            remaining=self.remaining * shrinkage,
            count=self.count + 1,
            model=self.model + ModelStep.along(probe.s, slope, -slope / jnp.abs(sy)),
        )
        promising = (curvature > 0) & (new.remaining > _RESOLVED / size)
        budget = jnp.clip(num_steps // _STEPS_PER_PROBE, _LEAST_PROBES, 4 * size)
        return new, Measurement(
            direction=probe.s,
            curvature=sy,
            is_concave=curvature < -tolerances.NEGATIVE_CURVATURE(eps) * new.stiffest,
            next_probe=tolerances.FINITE_DIFFERENCE(eps) * probe.scale * onward / max_norm(onward),
            is_last=~promising | (new.count >= budget),
        )
