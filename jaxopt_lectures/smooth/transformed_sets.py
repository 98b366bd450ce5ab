"""The feasible sets that transforms and kinks make, and the choice among all of them."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.box import Box
from jaxopt_lectures.core.problem import Multipliers
from jaxopt_lectures.linalg.products import max_norm
from jaxopt_lectures.problems.flat_problem import FlatProblem
from jaxopt_lectures.problems.nonsmooth.kinks import Kinks
from jaxopt_lectures.smooth.feasible_set import BoxProjection, FeasibleSet
from jaxopt_lectures.smooth.geometry import Iterate, Line, Precision
from jaxopt_lectures.tracing.singularities import steepest_finite_slope

# A probe changes the gradient by many times its size at a minimum, but only by a tiny part where
# the transform, not the function, has made it small.
_UNMOVED = 0.1


class TransformedBox(BoxProjection):
    """Free variables, whose gradient vanishes toward the edge of a domain whatever the function's.

    Where descent leads to that edge, a variable is held once it has nothing more to gain. Where it
    leads away, the variable is *saturated*, and the run has not converged.
    """

    def __init__(self, flat: FlatProblem) -> None:
        assert flat.box is not None
        super().__init__(flat.box)
        self.flat = flat

    def point(self, x: jax.Array, value: jax.Array, gradient: jax.Array) -> Iterate:
        plain = super().point(x, value, gradient)
        if not self.flat.reparametrisation.has_transform:
            return plain
        slope, precision = self.flat.slope(x), Precision.of(self.flat.view.eps, value)
        distance, size = jnp.abs(slope), jnp.abs(gradient)
        outward = jnp.sign(slope) * gradient > 0
        # Going all the way to the edge would lower the value by about `size`.
        has_no_gain = (
            outward & (distance < precision.probe) & (size <= precision.eps * jnp.abs(value))
        )
        binding = plain.binding | has_no_gain
        natural = size / jnp.where(slope == 0, 1, distance)
        # Toward the edge: the projected gradient, or that gain if it is larger.
        projected = jnp.minimum(natural, jnp.maximum(distance, size))
        return replace(
            plain,
            binding=binding,
            gradient=jnp.where(binding, 0, gradient),
            optimality=max_norm(jnp.where(binding, 0, gradient)),
            natural_optimality=max_norm(
                jnp.where(binding, 0, jnp.where(outward, projected, natural))
            ),
        )

    def saturated(self, here: Iterate, probed: Iterate) -> jax.Array:
        inward = jnp.sign(self.flat.slope(here.x)) * here.gradient < 0
        change = jnp.abs(probed.gradient - here.gradient)
        return inward & (change < _UNMOVED * jnp.abs(here.gradient))

    def falls_at_limit(self, here: Iterate, first_value: jax.Array) -> jax.Array:
        at_limit = (self.flat.slope(here.x) != 0) & self.box.blocks(here.x, -here.whole_gradient)
        # With a finite slope at the edge, the gradient would have shrunk like exp(−|z|).
        probe = Precision.of(self.flat.view.eps, here.value).probe
        slight = probe * (jnp.abs(here.value) + jnp.abs(first_value)) + jnp.exp(-abs(here.x) / 2)
        return jnp.any(at_limit & (jnp.abs(here.whole_gradient) > slight))


class OrthantProjection(TransformedBox):
    """Kinks at zero leave the value smooth within an orthant, so the orthant bounds each move.

    At zero a variable has the least of its subgradients, and is held if that is zero.
    """

    kinks: Kinks

    def __init__(self, flat: FlatProblem) -> None:
        super().__init__(flat)
        assert flat.kinks is not None
        self.kinks = flat.kinks

    def _side(self, here: Iterate) -> jax.Array:
        """The sign that each variable with a kink keeps during the next move."""
        return jnp.sign(jnp.where(here.x == 0, -here.gradient, here.x)) * self.kinks.present

    def _around(self, here: Iterate) -> Box:
        side = self._side(here)
        return Box(
            jnp.where(side > 0, jnp.maximum(self.box.lower, 0), self.box.lower),
            jnp.where(side < 0, jnp.minimum(self.box.upper, 0), self.box.upper),
        )

    def point(self, x: jax.Array, value: jax.Array, gradient: jax.Array) -> Iterate:
        found = super().point(x, value, self.flat.least_subgradient(x, gradient))
        stays_at_zero = (x == 0) & self.kinks.present & (found.gradient == 0)
        return replace(found, binding=found.binding | stays_at_zero, whole_gradient=gradient)

    def along_chord(self, origin: Iterate, tried: Iterate, line: Line) -> tuple[Iterate, Line]:
        arriving = jnp.where(tried.x == 0, self.kinks.slope_on(self._side(origin)), 0)
        tried = replace(tried, whole_gradient=tried.whole_gradient + arriving)
        return super().along_chord(origin, tried, line)


def feasible_set_of(flat: FlatProblem) -> FeasibleSet:
    if flat.kinks is not None:
        return OrthantProjection(flat)
    if flat.reparametrisation.has_transform:
        return TransformedBox(flat)
    return FeasibleSet() if flat.box is None else BoxProjection(flat.box)


def multipliers_at(flat: FlatProblem, x: jax.Array, gradient: jax.Array) -> Multipliers:
    """Those of the user's bounds, at the flat `x`."""
    assert flat.box is not None
    gradient = flat.least_subgradient(x, gradient)
    pushes = (flat.box.blocks(x, -gradient) | flat.box.fixed) & (flat.slope(x) == 0)
    is_infinite = jnp.abs(gradient) > steepest_finite_slope(gradient.dtype)
    push = jnp.where(pushes, gradient * jnp.where(is_infinite, jnp.inf, 1), 0)
    lower, upper = (flat.view.unravel(jnp.where(p > 0, p, 0)) for p in (push, -push))
    return Multipliers(lower=lower, upper=upper)
