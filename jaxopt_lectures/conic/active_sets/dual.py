"""The dual active-set method of Goldfarb and Idnani (1983), for a strictly convex program.

It starts from the minimum without constraints, and takes in the most violated one after another,
letting go of any whose multiplier falls to zero on the way. Each pivot is an update of rank two.

The pivots read P, its factor and C as they were given, and scale only vectors. So the solves of a
batch share all that they have in common.
"""

import contextlib
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lectures.conic.form import StandardForm
from jaxopt_lectures.conic.scaling import Scaling
from jaxopt_lectures.conic.termination import Candidate
from jaxopt_lectures.core.options import is_known
from jaxopt_lectures.linalg.cholesky import cholesky
from jaxopt_lectures.linalg.products import (
    dot,
    matmul,
    matvec,
    or_one,
    outer,
    quick_max_norm,
    vecmat,
)
from jaxopt_lectures.linalg.sparse.matrix import is_sparse
from jaxopt_lectures.linalg.tolerances import eps_of
from jaxopt_lectures.pytrees.records import record
from jaxopt_lectures.pytrees.trees import get_row, seldom, when

_MOST_VARIABLES = 64  # Beyond these, the interior point's matrix products are the quicker.
_MOST_PIVOTS = 6  # For each variable.
_ROUNDING = 2  # Machine epsilons.


def suits(form: StandardForm) -> bool:
    is_small = len(form.q) <= _MOST_VARIABLES and not is_sparse(form.C.stored)
    return is_small and form.P is not None and bool(form.cones.is_separable.all())


def whitener_of(form: StandardForm, known: jax.Array | None) -> jax.Array:
    """L⁻¹ for P = LLᵀ over the free variables. It holds NaN unless that is positive definite.
    That of the whole P may be `known`."""

    def factorised() -> jax.Array:
        assert form.P is not None
        identity = jnp.eye(len(form.q), dtype=form.q.dtype)
        return cholesky(jnp.where(outer(~form.fixed, ~form.fixed), form.P, identity))[1]

    if known is None:
        return factorised()
    return when(jnp.any(form.fixed), factorised, jnp.asarray(known, form.q.dtype))


def constant_whitener(P: Any, sign: int) -> np.ndarray | None:
    """That of a `P` whose values are at hand, so that a traced loop need not keep making it."""
    if not (isinstance(P, np.ndarray | jax.Array) and is_known(P) and len(P) <= _MOST_VARIABLES):
        return None
    P = sign * np.asarray(P, float)
    with contextlib.suppress(np.linalg.LinAlgError):
        return np.tril(np.linalg.inv(np.linalg.cholesky((P + P.T) / 2)))
    return None


@record
class _Pivoting:
    """Each active constraint has one of n slots.

    Attributes:
        basis: For a slot with a constraint, its row of the paper's N*. The other rows are J₂ᵀ: they
            span the moves along the active constraints, and are orthonormal under P.
        rows: The constraint in each slot, or −1.
        multipliers: Those of the slots.
        entering: The constraint that is being taken in, or −1; it has the multiplier `pending`.
    """

    x: jax.Array
    basis: jax.Array
    rows: jax.Array
    multipliers: jax.Array
    is_active: jax.Array
    slack: jax.Array
    entering: jax.Array
    pending: jax.Array
    pivots_left: jax.Array


def dual_active_set(
    given: StandardForm,
    whitener: jax.Array,
    scaling: Scaling,
    exact: StandardForm,
    expected: Any = False,
) -> Candidate:
    """The solution of the `exact` scaled program, unless P is all but singular or there is none.
    The caller must check it. Some constraints may be `expected` to bind."""
    form = replace(exact, C=given.C.with_units(scaling.rows, scaling.columns))
    size, eps, places = len(form.q), eps_of(form.q), jnp.arange(len(form.b), dtype=jnp.int32)
    slots = jnp.arange(size, dtype=jnp.int32)
    root = scaling.columns * jnp.sqrt(scaling.cost)
    first = whitener * (~given.fixed / or_one(root))
    least_curvature = size * eps * jnp.max(jnp.sum(first**2, axis=0))

    def most_violated(x: jax.Array, slack: jax.Array, is_active: jax.Array) -> jax.Array:
        """Equalities go first, and then those that are expected."""
        misses = jnp.where(form.cones.is_equality, abs(slack), -slack)
        counts = ~is_active & (misses > _ROUNDING * eps * (quick_max_norm(x) + abs(form.b)))
        ranks = jnp.where(
            form.cones.is_equality, jnp.inf, jnp.where(expected, misses / eps, misses)
        )
        # Sizes are ordered like their bits. With its place behind each, one maximum finds that.
        bits = lax.bitcast_convert_type(ranks.astype(jnp.float32), jnp.int32)
        room = (1 << len(places).bit_length()) - 1
        return (jnp.max(jnp.where(counts, bits & ~room | places + 1, 0)) & room) - 1

    def pivot(old: _Pivoting) -> _Pivoting:
        # How the multipliers move as the entering constraint's grows: by r.
        miss, normal = -get_row(old.slack, old.entering), form.C.row(old.entering)
        images, is_free = matvec(old.basis, normal), old.rows < 0
        d, r = jnp.where(is_free, images, 0), jnp.where(is_free, 0, images)
        curvature = dot(d, d)
        is_independent = curvature > least_curvature * dot(normal, normal)

        # Go on until it holds, or until another multiplier reaches zero.
        may_leave = (old.rows >= form.cones.num_equalities) & (jnp.sign(miss) * r > 0)
        limits = jnp.where(may_leave, old.multipliers / abs(r), jnp.inf)
        whole, partial = jnp.where(is_independent, abs(miss) / curvature, jnp.inf), jnp.min(limits)
        # One that can do neither repeats the others, or contradicts them. It gets no slot.
        enters, moves = whole <= partial, jnp.minimum(whole, partial) < jnp.inf
        step = jnp.where(moves, jnp.sign(miss) * jnp.minimum(whole, partial), 0)
        slot = jnp.min(jnp.where(jnp.where(enters, is_free, limits == partial), slots, size - 1))
        is_slot = moves & (slots == slot)
        z, row = matmul(jnp.stack([d, is_slot]), old.basis)

        # Take multiples of z and of the slot's row from each row. If a constraint enters, that is a
        # Householder reflection of J₂; if one leaves, its row joins J₂.
        def leaving() -> tuple[jax.Array, jax.Array]:
            bent = root * given.curvature(root * row)
            shares, square = matvec(old.basis, bent), dot(row, bent)
            return 0 * r, jnp.where(is_slot, -lax.rsqrt(square), ~is_free * shares * (1 / square))

        length = jnp.copysign(jnp.sqrt(curvature), own := jnp.sum(jnp.where(is_slot, d, 0)))
        reflected = jnp.where(is_slot | ~moves, 0, d * (1 / (length + own)))
        of_z = jnp.where(moves, (r - is_slot) * (1 / curvature) + reflected * (1 / length), 0)
        of_z, of_row = seldom(~enters, leaving, (of_z, reflected))
        basis = jnp.where(is_slot[:, None], 0, old.basis) - outer(of_z, z) - outer(of_row, row)

        changes = places == jnp.where(enters, old.entering, get_row(old.rows, slot))
        x, pending, is_active = old.x - step * z, old.pending + step, old.is_active ^ changes
        slack = form.slack(x)
        return _Pivoting(
            x=x,
            basis=basis,
            rows=jnp.where(is_slot, jnp.where(enters, old.entering, -1), old.rows),
            multipliers=jnp.where(is_slot, enters * pending, old.multipliers - step * r),
            is_active=is_active,
            slack=slack,
            entering=jnp.where(enters, most_violated(x, slack, is_active), old.entering),
            pending=~enters * pending,
            pivots_left=old.pivots_left - 1,
        )

    x, none = -vecmat(matvec(first, form.q), first), places < 0
    start = _Pivoting(
        x=x,
        basis=first,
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
    """The basis also solves the KKT equations, which removes the rounding of the pivots."""
    basis, slots = found.basis, found.rows[:, None] == jnp.arange(len(form.b))
    z = jnp.sum(jnp.where(slots, found.multipliers[:, None], 0), axis=0)
    slope, slack = form.dual_residual(found.x, z), jnp.sum(jnp.where(slots, found.slack, 0), axis=1)
    dx = vecmat(jnp.where(found.rows < 0, -matvec(basis, slope), slack), basis)
    z -= jnp.sum(jnp.where(slots, matvec(basis, slope + form.curvature(dx))[:, None], 0), axis=0)
    z = jnp.where(form.cones.is_equality, z, jnp.maximum(z, 0))
    return Candidate.at(form, found.x + dx, z, jnp.any(slots, axis=0) | form.cones.is_equality)
