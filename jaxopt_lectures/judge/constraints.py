"""Whether a point is a local minimum under constraints.

As in the reduced gradient method (Abadie and Carpentier, 1969), each active constraint is solved
for one *basic* variable. What is left is a function of the others, which is judged like any other.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.core import tolerances
from jaxopt_lectures.judge.equations import ROUNDING, measured_noise
from jaxopt_lectures.judge.halting import LastVerdict
from jaxopt_lectures.judge.minimum import Verdict, judge_minimum, no_verdict
from jaxopt_lectures.judge.probes import Surface
from jaxopt_lectures.linalg.lu import solve_square
from jaxopt_lectures.linalg.products import dot, matmul, matvec, max_norm, or_one, outer, vecmat
from jaxopt_lectures.problems.constraints import Constraints
from jaxopt_lectures.problems.feasible_set import FeasibleSet, Iterate
from jaxopt_lectures.problems.flat_problem import FlatProblem
from jaxopt_lectures.problems.lagrangian import Lagrangian
from jaxopt_lectures.pytrees.records import record
from jaxopt_lectures.pytrees.trees import select

_MOST_CORRECTIONS = 12  # Newton's steps onto the constraints, for one point.
_MOST_ROUNDS = 6
MOST_WORK = 2**31  # Of an elimination.


def can_eliminate(flat: FlatProblem, constraints: Constraints) -> bool:
    rows, size = len(constraints.is_equality), flat.view.size
    return min(rows, size) * rows * size <= MOST_WORK and rows * size <= 2**24


def _largest(sizes: jax.Array) -> jax.Array:
    """One at the largest entry, unless all are zero."""
    return ((jnp.arange(len(sizes)) == jnp.argmax(sizes)) & (sizes > 0)).astype(sizes.dtype)


def _pivots(scaled: jax.Array, eps: float) -> tuple[jax.Array, jax.Array]:
    """Gaussian elimination with complete pivoting. Each pivot has a row of each result, which marks
    its constraint and its variable. Those past the rank are zero."""
    scaled /= or_one(jnp.max(abs(scaled), axis=1))[:, None]
    least = tolerances.NEAREST_PROBE(eps) * jnp.max(abs(scaled), axis=0)

    def eliminate(matrix: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        sizes = jnp.where(abs(matrix) > least, abs(matrix), 0)
        row = _largest(jnp.max(sizes, axis=1))
        column = _largest(vecmat(row, sizes))
        across, down = vecmat(row, matrix), matvec(matrix, column)
        pivot = jnp.where(jnp.any(row > 0), dot(across, column), 1)
        return (matrix - outer(down / pivot, across)) * outer(1 - row, 1 - column), (row, column)

    return lax.scan(eliminate, scaled, length=min(scaled.shape))[1]


class ReducedSurface(Surface):
    """The Lagrangian along the `active` constraints. It is not finite where any other is broken.

    Attributes:
        inverse: N, for which the move −cᵀN of the basic variables takes c off the constraints.
        allowed: The rounding and noise of each constraint.
        is_feasible: Whether they held from the start, so that the Jacobian is that of the surface.
    """

    def __init__(
        self,
        flat: FlatProblem,
        constraints: Constraints,
        here: Iterate,
        multipliers: jax.Array,
        follows_newton: jax.Array | bool,
    ) -> None:
        lagrangian = Lagrangian.of(flat.problem, multipliers)
        super().__init__(
            FeasibleSet(FlatProblem(lagrangian, flat.parameters(here.x))), None, follows_newton
        )
        self._constraints, self._flat, x = constraints, flat, here.x
        self._multipliers, eps = multipliers, self.eps
        is_tall = len(multipliers) > len(x)
        jacobian, c = flat.jacobian(lambda x: (self._c(x),) * 2, x, forward_first=is_tall)
        self._jacobian = jacobian = jnp.where(jnp.isfinite(jacobian), jacobian, 0)
        rounding = ROUNDING * eps * matvec(abs(jacobian), abs(x))
        self.active = constraints.is_equality | (multipliers > 0) | (c > rounding)

        # A basic variable should have a large effect, and room to move.
        sizes = abs(x) + tolerances.HALF_THE_DIGITS(eps) * or_one(max_norm(x))
        room = jnp.minimum(x - flat.limits.lower, flat.limits.upper - x)
        sizes = jnp.minimum(sizes, room + eps * sizes)
        sizes = sizes if here.binding is None else jnp.where(here.binding, 0, sizes)
        rows, columns = _pivots(jacobian * outer(self.active, sizes), eps)
        basis = matmul(matmul(rows, jacobian), columns.T) + jnp.diag(1 - jnp.sum(rows, axis=1))
        inverse = jax.vmap(solve_square, (None, 1))(basis, rows)
        self.inverse, self.follows = matmul(inverse, columns), jnp.any(columns > 0, axis=0)

        def inside(x: jax.Array) -> jax.Array:
            return self._c(flat.limits.clip(x))

        step = jnp.clip(-vecmat(c, self.inverse), *(side * 64 * eps * sizes for side in (-1, 1)))
        # If a constraint bends within the table, the noise is that of other places.
        noise, sag = measured_noise(inside, x, step, eps * sizes)
        self.allowed = rounding + ROUNDING * jnp.where(sag > ROUNDING * noise, 0, noise)
        self.is_feasible = jnp.all(self._misses(c) <= self.allowed)

    def _c(self, x: jax.Array) -> jax.Array:
        return self._constraints(self._flat.parameters(x))

    def _misses(self, c: jax.Array) -> jax.Array:
        return jnp.where(self.active, abs(c), c)

    def is_blocked(self, point: Iterate) -> jax.Array:
        return ~jnp.isfinite(point.aux.cost + jnp.sum(point.aux.c))

    def at(self, x: jax.Array) -> Iterate:
        def correct(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            count, x, last = carry
            step = -vecmat(jnp.where(self.active, self._c(x), 0), self.inverse)
            new = self.feasible_set.enter(x + step)
            length = max_norm(new - x)
            goes_on = (length < last / 2) & (length > 0)
            return jnp.where(goes_on, count + 1, _MOST_CORRECTIONS), new, length

        start = jnp.int32(0), x, jnp.full((), jnp.inf, x.dtype)
        x = lax.while_loop(lambda carry: carry[0] < _MOST_CORRECTIONS, correct, start)[1]
        point = self.feasible_set.evaluate(x)
        rounding = ROUNDING * self.eps * matvec(abs(self._jacobian), abs(x))
        holds = jnp.all(self._misses(point.aux.c) <= self.allowed + rounding)

        # The multipliers that leave the basic variables no slope give the reduced gradient.
        whole = point.raw_gradient
        change = -matvec(self.inverse, jnp.where(self.follows, point.unprojected, 0))
        reduced = whole + vecmat(change, self._jacobian)
        value = point.value + jnp.where(holds, dot(change, point.aux.c), jnp.nan)
        point = self.feasible_set.point(x, value.astype(point.value.dtype), reduced, point.aux)
        return replace(
            point,
            gradient=jnp.where(self.follows, 0, point.gradient),
            binding=self.follows if point.binding is None else self.follows | point.binding,
            whole_gradient=jnp.where(self.follows, whole, reduced),
            by_product=(self._multipliers + change, reduced),
        )


@record
class KKTVerdict:
    """A `Verdict` on the Lagrangian, with the multipliers at its point."""

    verdict: Verdict
    multipliers: jax.Array


def judge_constrained(
    flat: FlatProblem,
    constraints: Constraints,
    here: Iterate,
    multipliers: jax.Array,
    last: LastVerdict,
    num_steps: jax.Array,
    follows_newton: jax.Array | bool = False,
) -> KKTVerdict:
    """The verdict on a point near the constraints. `here` is the Lagrangian's, with its aux.

    The point and its multipliers are corrected, so they may be as rough as a penalty leaves them.
    """

    def judge(here: Iterate, multipliers: jax.Array) -> tuple[KKTVerdict, jax.Array]:
        surface = ReducedSurface(flat, constraints, here, multipliers, follows_newton)
        verdict = judge_minimum(surface, surface.at(here.x), last, num_steps)
        # With wrong multipliers, the Lagrangian has the wrong curvature and seems to be noisy.
        first, (multipliers, gradient) = multipliers, verdict.point.by_product
        change, size = (
            dot(abs(own), surface.allowed) for own in (multipliers - first, multipliers)
        )
        is_sound = surface.is_feasible & (change <= size / 64 + 64 * verdict.rounding)
        verdict = replace(verdict, last=replace(verdict.last, noise=is_sound * verdict.last.noise))
        signed = jnp.where(constraints.is_equality, multipliers, jnp.maximum(multipliers, 0))
        # An inequality that pulls the wrong way is let go, and the point is judged again.
        is_minimum = verdict.is_minimum & jnp.all(signed == multipliers) & is_sound
        # The objective may be level along the constraints, or ask only for a feasible point.
        is_misfit = flat.problem.is_bounded_below & (verdict.point.value > verdict.rounding)
        is_idle = (size < verdict.rounding / 1024) & (jnp.any(gradient != 0) | is_misfit)
        is_minimum &= ~(verdict.is_plateau & (is_idle | (not flat.problem.is_constrained)))
        point = plain.point(verdict.point.x, verdict.point.value, gradient, verdict.point.aux)
        is_usable = verdict.point.is_finite & jnp.all(jnp.isfinite(signed))
        verdict = replace(verdict, point=point, is_minimum=is_minimum)
        return KKTVerdict(verdict=verdict, multipliers=signed), is_usable

    def again(carry: tuple[jax.Array, KKTVerdict]) -> tuple[jax.Array, KKTVerdict]:
        count, old = carry
        new, is_usable = judge(old.verdict.point, old.multipliers)
        evals = old.verdict.num_evals + new.verdict.num_evals + 1
        has_moved = jnp.any(new.verdict.point.x != old.verdict.point.x)
        has_moved |= jnp.any(abs(new.multipliers - old.multipliers) > abs(old.multipliers) / 64)
        goes_on = is_usable & has_moved & ~new.verdict.is_minimum
        new = select(is_usable, new, old)
        new = replace(new, verdict=replace(new.verdict, num_evals=evals))
        return jnp.where(goes_on, count + 1, _MOST_ROUNDS), new

    plain, unchanged = FeasibleSet(flat), no_verdict(here, last, jnp.array(False))
    later = last.followed_by(here.value, 0 * last.noise, abs(last.value) / 16)
    unchanged = replace(unchanged, last=later)
    start = KKTVerdict(verdict=unchanged, multipliers=multipliers)
    return lax.while_loop(lambda carry: carry[0] < _MOST_ROUNDS, again, (jnp.int32(0), start))[1]


def judge_penalised(
    flat: FlatProblem,
    constraints: Constraints,
    x: jax.Array,
    multipliers: jax.Array,
    penalties: jax.Array,
    last: LastVerdict,
    num_steps: jax.Array,
    follows_newton: bool = False,
) -> KKTVerdict:
    """For constraints too many to eliminate. A minimum of the augmented Lagrangian is one of the
    problem if it is feasible, which the caller must check."""
    lagrangian = Lagrangian.of(flat.problem, multipliers, penalties)
    surface = Surface(
        FeasibleSet(FlatProblem(lagrangian, flat.parameters(x))), None, follows_newton
    )
    verdict = judge_minimum(surface, surface.at(x), last, num_steps)
    found = multipliers + penalties * verdict.point.aux.c
    signed = jnp.where(constraints.is_equality, found, jnp.maximum(found, 0))
    # As in `judge_constrained`, the objective may ask only for a feasible point.
    is_idle = jnp.any(verdict.point.raw_gradient != 0) | (not flat.problem.is_constrained)
    is_idle |= flat.problem.is_bounded_below & (verdict.point.value > verdict.rounding)
    is_minimum = verdict.is_minimum & ~(verdict.is_plateau & is_idle & jnp.all(signed == 0))
    return KKTVerdict(verdict=replace(verdict, is_minimum=is_minimum), multipliers=signed)
