"""The dual active-set method of Goldfarb and Idnani (1983), for a strictly convex program.

It starts from the minimum without constraints, and takes in the most violated one after another,
letting go of any whose multiplier falls to zero on the way. Each pivot is an update of rank one.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.conic.form import StandardForm
from jaxopt_lectures.conic.termination import Candidate
from jaxopt_lectures.linalg.cholesky import positive_definite_inverse
from jaxopt_lectures.linalg.products import diagonal, dot, matvec, max_norm, outer, vecmat
from jaxopt_lectures.linalg.sparse.matrix import is_sparse
from jaxopt_lectures.linalg.tolerances import eps_of
from jaxopt_lectures.pytrees.records import record
from jaxopt_lectures.pytrees.trees import get_row, seldom

_MOST_VARIABLES = 64  # Beyond these, the interior point's matrix products are the quicker.
_MOST_PIVOTS = 6  # For each variable.
_ROUNDING = 2  # Machine epsilons.


def suits(form: StandardForm) -> bool:
    is_small = len(form.q) <= _MOST_VARIABLES and not is_sparse(form.C.stored)
    return is_small and form.P is not None and bool(form.cones.is_separable.all())


@record
class _Pivoting:
    """Each active constraint has one of n slots.

    Attributes:
        operators: The paper's H, the inverse of P along the active constraints; and below it N*,
            which has a row for each slot.
        rows: The constraint in each slot, or −1.
        multipliers: Those of the slots.
        entering: The constraint that is being taken in, or −1; it has the multiplier `pending`.
    """

    x: jax.Array
    operators: jax.Array
    rows: jax.Array
    multipliers: jax.Array
    is_active: jax.Array
    slack: jax.Array
    entering: jax.Array
    pending: jax.Array
    pivots_left: jax.Array


def dual_active_set(form: StandardForm, fixed: jax.Array) -> Candidate:
    """The solution, unless P is all but singular or there is none. The caller must check it."""
    assert form.P is not None
    size, eps = len(form.q), eps_of(form.q)
    P = form.P + jnp.diag(fixed.astype(form.q.dtype))
    inverse, places = positive_definite_inverse(P), jnp.arange(len(form.b), dtype=jnp.int32)
    least_curvature = size * eps * jnp.max(diagonal(inverse))

    def most_violated(x: jax.Array, slack: jax.Array, is_active: jax.Array) -> jax.Array:
        """Equalities go first."""
        misses = jnp.where(form.cones.is_equality, abs(slack), -slack)
        counts = ~is_active & (misses > _ROUNDING * eps * (max_norm(x) + abs(form.b)))
        ranks = jnp.where(counts, jnp.where(form.cones.is_equality, jnp.inf, misses), 0)
        return jnp.where(jnp.any(counts), jnp.argmax(ranks).astype(jnp.int32), -1)

    def pivot(old: _Pivoting) -> _Pivoting:
        # How x and the multipliers move as the entering constraint's multiplier grows.
        miss, normal = -get_row(old.slack, old.entering), form.C.row(old.entering)
        images = matvec(old.operators, normal)
        z, r = images[:size], images[size:]
        curvature, is_free = dot(normal, z), old.rows < 0
        is_independent = jnp.any(is_free) & (curvature > least_curvature * dot(normal, normal))

        # Go on until it holds, or until another multiplier reaches zero.
        may_leave = (old.rows >= form.cones.num_equalities) & (jnp.sign(miss) * r > 0)
        limits = jnp.where(may_leave, old.multipliers / abs(r), jnp.inf)
        whole, partial = jnp.where(is_independent, abs(miss) / curvature, jnp.inf), jnp.min(limits)
        # One that can do neither repeats the others, or contradicts them. It gets no slot.
        enters, moves = whole <= partial, jnp.minimum(whole, partial) < jnp.inf
        step = jnp.where(moves, jnp.sign(miss) * jnp.minimum(whole, partial), 0)
        slot = jnp.argmin(jnp.where(enters, 1 - is_free, limits))
        is_slot = moves & (jnp.arange(size) == slot)

        # Update the operators for the constraint that enters or leaves.
        def leaving() -> tuple[jax.Array, jax.Array]:
            row = get_row(old.operators, size + slot)
            shares = matvec(old.operators[size:], bent := matvec(P, row))
            return jnp.concatenate([-row, shares]), row / dot(row, bent)

        entry = jnp.concatenate([z, r - is_slot]), jnp.where(moves, z / curvature, 0)
        operators = old.operators - outer(*seldom(~enters, leaving, entry))
        changes = places == jnp.where(enters, old.entering, get_row(old.rows, slot))
        x, pending, is_active = old.x - step * z, old.pending + step, old.is_active ^ changes
        slack = form.slack(x)
        return _Pivoting(
            x=x,
            operators=operators,
            rows=jnp.where(is_slot, jnp.where(enters, old.entering, -1), old.rows),
            multipliers=jnp.where(is_slot, enters * pending, old.multipliers - step * r),
            is_active=is_active,
            slack=slack,
            entering=jnp.where(enters, most_violated(x, slack, is_active), old.entering),
            pending=~enters * pending,
            pivots_left=old.pivots_left - 1,
        )

    x, none = -vecmat(form.q, inverse), places < 0
    start = _Pivoting(
        x=x,
        operators=jnp.pad(inverse, ((0, size), (0, 0))),
        rows=jnp.full(size, -1, jnp.int32),
        multipliers=jnp.zeros_like(x),
        is_active=none,
        slack=(slack := form.slack(x)),
        entering=most_violated(x, slack, none),
        pending=jnp.zeros((), x.dtype),
        pivots_left=jnp.int32(_MOST_PIVOTS * size),
    )
    found = lax.while_loop(lambda own: (own.entering >= 0) & (own.pivots_left > 0), pivot, start)
    return _refined(form, found)


def _refined(form: StandardForm, found: _Pivoting) -> Candidate:
    """The operators also solve the KKT equations, which removes the rounding of the pivots."""
    H, N = jnp.split(found.operators, 2)
    slots = found.rows[:, None] == jnp.arange(len(form.b))
    z = jnp.sum(jnp.where(slots, found.multipliers[:, None], 0), axis=0)
    slope = form.dual_residual(found.x, z)
    dx = vecmat(jnp.sum(jnp.where(slots, found.slack, 0), axis=1), N) - matvec(H, slope)
    z -= jnp.sum(jnp.where(slots, matvec(N, slope + form.curvature(dx))[:, None], 0), axis=0)
    z = jnp.where(form.cones.is_equality, z, jnp.maximum(z, 0))
    return Candidate.at(form, found.x + dx, z, jnp.any(slots, axis=0) | form.cones.is_equality)
