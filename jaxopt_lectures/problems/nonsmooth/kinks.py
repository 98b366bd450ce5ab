"""The kinks that a `ProximalPrior` has at zero, and the subgradients there."""

import dataclasses
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.flat import FlatView
from jaxopt_lectures.core.options import is_known
from jaxopt_lectures.linalg.products import generic_vector
from jaxopt_lectures.problems.priors import ProximalPrior

_SIZES, _STEPS = (0.03, 0.3, 1, 3, 30, 1000), (0.01, 0.3)  # At which `proximal` is checked.


@dataclasses.dataclass(frozen=True)
class Kinks:
    """For each entry of a flat x, the energy's slope just `left` of zero and just `right` of it."""

    left: jax.Array
    right: jax.Array

    @classmethod
    def of(cls, prior: ProximalPrior, like: jax.Array) -> "Kinks":
        view = FlatView(like)
        slope = jax.grad(lambda vector: prior.energy(view.unravel(vector)))
        tiny = jnp.full(view.size, jnp.finfo(view.dtype).tiny, view.dtype)
        return cls(*lax.stop_gradient((slope(-tiny), slope(tiny))))

    @property
    def present(self) -> jax.Array:
        """Where the slope jumps by more than curvature could explain over so short a way."""
        return self.right - self.left > jnp.finfo(self.right.dtype).tiny ** 0.5

    def least_subgradient(self, x: jax.Array, gradient: jax.Array) -> jax.Array:
        """`gradient`, which leaves the kinks out, less what they take up where `x` lies on one.

        This is the limit of a proximal gradient step over its length, without that cancellation.
        """
        shrunk = gradient - jnp.clip(gradient, -self.right, -self.left)
        return jnp.where((x == 0) & self.present, shrunk, gradient)

    def slope_on(self, side: jax.Array) -> jax.Array:
        """The slope on the side of zero that has this sign, or zero for neither side."""
        return jnp.where(side > 0, self.right, jnp.where(side < 0, self.left, 0))


def detached_at_kinks(prior: ProximalPrior, x: jax.Array) -> jax.Array:
    """`x`, with no derivative where it lies on a kink. Autodiff would pick some subgradient."""
    view = FlatView(x)
    vector = view.ravel(x)
    on_kink = (vector == 0) & Kinks.of(prior, x).present
    return view.unravel(jnp.where(on_kink, lax.stop_gradient(vector), vector))


def check_proximal(prior: ProximalPrior, like: Any, where: str) -> None:
    """Raise if the proximal operator shows that the prior is not what `Kinks` takes it for."""
    dtype, name = jnp.result_type(like.dtype, jnp.float32), type(prior).__name__
    findings = _findings(prior, jnp.zeros(like.shape, dtype))
    if not is_known(findings):
        return
    if not findings[0]:
        raise ValueError(
            f"`{name}.proximal` mixes the entries of `{where}`, as a group penalty does. A "
            "`ProximalPrior` must act on each entry alone."
        )
    if not findings[1]:
        raise ValueError(
            f"`{name}.proximal` does not minimise step·energy(u) + ½‖u − x‖² for an energy whose "
            "only kinks are at zero. Check its formula, and state any limits as `bounds`."
        )


@jax.jit
def _findings(prior: ProximalPrior, like: jax.Array) -> jax.Array:
    """Whether, at points of many sizes, it is entrywise, and gives stationary points."""
    view, kinks = FlatView(like), Kinks.of(prior, like)
    slope = jax.grad(lambda u: prior.energy(detached_at_kinks(prior, view.unravel(u))))

    def proximal(x: jax.Array, step: jax.Array) -> jax.Array:
        found = prior.proximal(view.unravel(x), step)
        chex.assert_equal_shape(
            [found, like],
            custom_message=f"`{type(prior).__name__}.proximal` must keep the shape of x.",
            exception_type=ValueError,
        )
        return view.ravel(found)

    def at(case: tuple[jax.Array, jax.Array]) -> jax.Array:
        size, step = case
        x = size * (0.5 + generic_vector(kinks.left))
        u, is_kept = proximal(x, step), jnp.arange(view.size) % 2 == 0
        slack = tolerances.PROXIMAL_CHECK(view.eps) * (1 + jnp.abs(x))
        mixing = is_kept * (proximal(is_kept * x, step) - u)
        residual = step * kinks.least_subgradient(u, (u - x) / step + slope(u))
        # A stiff energy magnifies the rounding of u.
        stiffness = jnp.abs(jax.jvp(slope, (u,), (jnp.ones_like(u),))[1])
        is_stationary = jnp.abs(residual) <= slack * (1 + step * stiffness)
        return jnp.stack([jnp.all(jnp.abs(mixing) <= slack), jnp.all(is_stationary)])

    sizes, steps = np.meshgrid(np.outer([-1, 1], _SIZES), _STEPS)
    cases = tuple(jnp.asarray(grid.ravel(), view.dtype) for grid in (sizes, steps))
    return jnp.all(lax.map(at, cases), axis=0)
