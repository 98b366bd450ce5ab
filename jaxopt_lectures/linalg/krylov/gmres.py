"""The generalised minimum residual method (Saad and Schultz, 1986), for any square operator.

It has the adaptive "simpler" form of Jiránek and Rozložník (2010), with no Hessenberg matrix.
Restarts keep the corrections of the last few cycles, as in Baker, Jessup and Manteuffel (2005).
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.linalg.products import dot, matvec, norm, or_one, vecmat
from jaxopt_lectures.linalg.tolerances import eps_of
from jaxopt_lectures.pytrees.records import record
from jaxopt_lectures.pytrees.trees import set_row

_LARGEST_UNRESTARTED = 128
_CYCLE, _KEPT = 40, 8
_STAGNANT = 0.9  # After a step that leaves so much, the residual is hardly a new direction.
_FUTILE = 0.999  # A cycle that leaves so much is the last.


@record
class _Iteration:
    """The operator maps each row of `directions` to that of `images`, which are orthonormal."""

    x: jax.Array
    residual: jax.Array
    next_direction: jax.Array
    directions: jax.Array
    images: jax.Array
    count: jax.Array


def gmres(
    operator: Callable[[jax.Array], jax.Array],
    rhs: jax.Array,
    tol: float,
    max_steps: int | None = None,
) -> jax.Array:
    """Runs to a residual of `tol`·‖rhs‖, or for `max_steps` products: by default 10n."""
    max_steps, size = max_steps or 10 * rhs.size, or_one(norm(rhs))
    length = min(rhs.size if rhs.size <= _LARGEST_UNRESTARTED else _CYCLE, max_steps)
    kept = _KEPT if length < min(rhs.size, max_steps) else 0

    def goes_on(at: _Iteration) -> jax.Array:
        return (at.count < max_steps) & (norm(at.residual) > tol)

    def iterate(carry: tuple[jax.Array, _Iteration]) -> tuple[jax.Array, _Iteration]:
        row, at = carry
        whole = operator(at.next_direction)
        shares = matvec(at.images, whole)
        image = whole - vecmat(shares, at.images)
        is_new = norm(image) > 8 * eps_of(rhs) * norm(whole)
        factor = jnp.where(is_new, 1 / norm(image), 0)
        direction = factor * (at.next_direction - vecmat(shares, at.directions))
        image *= factor
        step = dot(image, at.residual)
        residual = at.residual - step * image
        has_fallen = norm(residual) < _STAGNANT * norm(at.residual)
        directions, images = set_row((at.directions, at.images), row, (direction, image))
        return jnp.where(is_new, row + 1, kept + length), _Iteration(
            x=at.x + step * direction,
            residual=residual,
            next_direction=jnp.where(has_fallen, residual / or_one(norm(residual)), image),
            directions=directions,
            images=images,
            count=at.count + 1,
        )

    def cycle(carry: tuple[jax.Array, _Iteration]) -> tuple[jax.Array, _Iteration]:
        start = carry[1]
        _, end = lax.while_loop(
            lambda carry: (carry[0] < kept + length) & goes_on(carry[1]),
            iterate,
            (jnp.int32(kept), start),
        )
        gain = start.residual - end.residual

        def restarted(rows: jax.Array, correction: jax.Array) -> jax.Array:
            new = jnp.concatenate([correction[None] / or_one(norm(gain)), rows])[:kept]
            return jnp.pad(new, ((0, length), (0, 0)))

        return norm(end.residual) < _FUTILE * norm(start.residual), replace(
            end,
            next_direction=end.residual / or_one(norm(end.residual)),
            directions=restarted(end.directions, end.x - start.x),
            images=restarted(end.images, gain),
        )

    rows, target = jnp.zeros((kept + length, rhs.size), rhs.dtype), rhs / size
    first = _Iteration(
        x=jnp.zeros_like(rhs),
        residual=target,
        next_direction=target,
        directions=rows,
        images=rows,
        count=jnp.int32(0),
    )
    _, last = lax.while_loop(lambda c: c[0] & goes_on(c[1]), cycle, (jnp.array(True), first))
    return size * last.x
