"""Conjugate gradients on a quadratic model inside a ball (Steihaug, 1983)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.linalg.products import dot
from jaxopt_lectures.pytrees.records import Scalar, record

_MOST_ARREARS = 2**14


@record
class TruncatedStep:
    """How far the iteration got.

    Attributes:
        point: The step p.
        residual: The model's gradient g + Hp.
        direction: The next search direction, or the last if `stopped`.
        curvature: dᵀHd / dᵀd along the last direction searched.
        stiffest: The largest size of that quotient along any.
        stopped: Whether the last direction led to the boundary or curved down.
    """

    point: jax.Array
    residual: jax.Array
    direction: jax.Array
    curvature: jax.Array
    stiffest: jax.Array
    stopped: jax.Array
    count: jax.Array

    def added_to(self, arrears: jax.Array, max_steps: int) -> jax.Array:
        """`arrears` with this iteration's products, if it has run out of them."""
        return jnp.minimum(arrears + (self.count >= max_steps) * self.count, _MOST_ARREARS)


def truncated_cg(
    operator: Callable[[jax.Array], jax.Array],
    gradient: jax.Array,
    radius: Scalar,
    rtol: Scalar,
    max_steps: int,
) -> TruncatedStep:
    """Lower gᵀp + ½pᵀHp over ‖p‖ ≤ `radius` until ‖g + Hp‖ ≤ `rtol`·‖g‖."""
    target = rtol**2 * dot(gradient, gradient)

    def unfinished(at: TruncatedStep) -> jax.Array:
        return ~at.stopped & (at.count < max_steps) & (dot(at.residual, at.residual) > target)

    def iterate(at: TruncatedStep) -> TruncatedStep:
        p, r, d = at.point, at.residual, at.direction
        hd = operator(d)
        rr, dd, dhd = dot(r, r), dot(d, d), dot(d, hd)
        along = dot(p, d) / dd
        to_boundary = jnp.sqrt(along**2 + (radius**2 - dot(p, p)) / dd) - along
        stopped = ~(dhd > 0) | (rr / dhd >= to_boundary)
        length = jnp.where(stopped, to_boundary, rr / dhd)
        r = r + length * hd
        return TruncatedStep(
            point=p + length * d,
            residual=r,
            direction=jnp.where(stopped, d, dot(r, r) / rr * d - r),
            curvature=dhd / dd,
            stiffest=jnp.maximum(at.stiffest, jnp.abs(dhd / dd)),
            stopped=stopped,
            count=at.count + 1,
        )

    zero = jnp.zeros((), gradient.dtype)
    start = TruncatedStep(
        point=jnp.zeros_like(gradient),
        residual=gradient,
        direction=-gradient,
        curvature=zero,
        stiffest=zero,
        stopped=jnp.array(False),
        count=jnp.int32(0),
    )
    return lax.while_loop(unfinished, iterate, start)
