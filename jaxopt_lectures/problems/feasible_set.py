"""Where a method may go: anywhere, within bounds, within a transform's limits, or in an orthant.

A bound is *binding* while its variable lies on it and the gradient pushes against it. Methods see
only the other variables.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.box import Box
from jaxopt_lectures.core.problem import Multipliers
from jaxopt_lectures.linalg.products import max_norm, or_one, quick_max_norm
from jaxopt_lectures.problems.flat_problem import FlatProblem
from jaxopt_lectures.pytrees.records import PyTree, record
from jaxopt_lectures.pytrees.trees import constant, when
from jaxopt_lectures.tracing.repairs.singularities import steepest_finite_slope

_INSIDE = 0.01  # Of the size of x.


@record
class Iterate:
    """A flat `x` with its value, aux, gradient and the gradient's largest entry.

    Attributes:
        binding: Within bounds, the variables that they hold back. `gradient` is zero for these.
        whole_gradient: Within bounds, the gradient before that.
        natural_optimality: Under a transform, the optimality of the natural parameters.
        by_product: What a method's own way of evaluating gave besides.
    """

    x: jax.Array
    value: jax.Array
    gradient: jax.Array
    optimality: jax.Array
    aux: PyTree = None
    binding: Any = None
    whole_gradient: Any = None
    natural_optimality: Any = None
    by_product: PyTree = None

    @property
    def is_finite(self) -> jax.Array:
        vectors = jnp.all(jnp.isfinite(self.x)) & jnp.all(jnp.isfinite(self.gradient))
        return jnp.isfinite(self.value) & vectors

    @property
    def reported_optimality(self) -> jax.Array:
        """What `tol` bounds."""
        return self.optimality if self.natural_optimality is None else self.natural_optimality

    @property
    def raw_gradient(self) -> jax.Array:
        """The gradient as autodiff gave it."""
        return self.gradient if self.whole_gradient is None else self.whole_gradient

    @property
    def unprojected(self) -> jax.Array:
        """The gradient, with the entries that bounds hold back."""
        if self.binding is None:
            return self.gradient
        return jnp.where(self.binding, self.whole_gradient, self.gradient)


class FeasibleSet:
    """That of a `flat` problem. Its `box` is None if every point is allowed."""

    def __init__(self, flat: FlatProblem) -> None:
        self.flat, self.box = flat, flat.box

    @property
    def is_empty(self) -> jax.Array | bool:
        return self.box is not None and self.box.is_empty

    def enter(self, x: jax.Array) -> jax.Array:
        """The nearest point that is allowed, with each entry rounded to its own dtype."""
        view = self.flat.view
        return view.ravel(view.unravel(x if self.box is None else self.box.clip(x)))

    def start(
        self, x: jax.Array, is_usable: Callable[[jax.Array], jax.Array] | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """As `enter`; but off the bounds, if the function or its slope is infinite on them. Also
        the evaluations that it took to tell."""
        x, box = self.enter(x), self.flat.limits
        if self.flat.problem.bounds is None:
            return x, jnp.int32(0)
        is_usable = is_usable or (lambda x: self.evaluate(x).is_finite)
        inward = ((x <= box.lower) * 1 - (x >= box.upper)).astype(x.dtype)
        inward *= _INSIDE * jnp.minimum(box.upper - box.lower, or_one(abs(x)))
        touches = jnp.any(inward != 0)
        leaves = when(touches, lambda: ~is_usable(constant(x)), jnp.array(False))
        return jnp.where(leaves, self.enter(x + constant(inward)), x), touches.astype(jnp.int32)

    def side(self, here: Iterate) -> jax.Array:
        """The sign that each variable with a kink keeps during the next move."""
        assert self.flat.kinks is not None
        return jnp.sign(jnp.where(here.x == 0, -here.gradient, here.x)) * self.flat.kinks.present

    def around(self, here: Iterate) -> Box:
        """The bounds on a move from `here`. Kinks at zero leave the value smooth in an orthant."""
        box = self.flat.limits
        if self.flat.kinks is None:
            return box
        side = self.side(here)
        return Box(
            jnp.where(side > 0, jnp.maximum(box.lower, 0), box.lower),
            jnp.where(side < 0, jnp.minimum(box.upper, 0), box.upper),
        )

    def arriving(self, origin: Iterate, point: Iterate, gradient: jax.Array) -> jax.Array:
        """This `gradient` at `point`, but on a kink that of the side on which `origin` lies."""
        if (kinks := self.flat.kinks) is None:
            return gradient
        one_sided = point.whole_gradient + kinks.slope_on(self.side(origin))
        return jnp.where((point.x == 0) & kinks.present, one_sided, gradient)

    def moved(self, origin: Iterate, offset: jax.Array) -> jax.Array:
        """The projected path of Bertsekas (1982)."""
        x = origin.x + offset
        if self.box is not None:
            x = self.around(origin).clip(jnp.where(jnp.isnan(x), origin.x, x))
        return self.flat.view.ravel(self.flat.view.unravel(x))

    def evaluate(self, x: jax.Array) -> Iterate:
        gradient, (value, aux) = self.flat.gradient_and_output(x)
        return self.point(x, value, gradient, aux)

    def point(
        self, x: jax.Array, value: jax.Array, gradient: jax.Array, aux: PyTree = None
    ) -> Iterate:
        point = Iterate(
            x=x, value=value, gradient=gradient, optimality=quick_max_norm(gradient), aux=aux
        )
        if self.box is None:
            return point
        # At a kink a variable has the least of its subgradients, and is held if that is zero.
        free = self.flat.least_subgradient(x, gradient)
        binding = self.box.blocks(x, -free) | self.box.fixed
        if self.flat.kinks is not None:
            binding |= (x == 0) & self.flat.kinks.present & (free == 0)
        natural = None
        if self.flat.reparametrisation.has_transform:
            binding, natural = self._under_transform(x, value, free, binding)
        # No step follows from a slope that is infinite, as that of −√x is on its bound.
        is_infinite = abs(free) > steepest_finite_slope(free.dtype)
        is_infinite &= (x <= self.box.lower) | (x >= self.box.upper)
        free = jnp.where(binding, 0, jnp.where(is_infinite, jnp.sign(free) * jnp.inf, free))
        return replace(
            point,
            gradient=free,
            optimality=quick_max_norm(free),
            binding=binding,
            whole_gradient=gradient,
            natural_optimality=natural,
        )

    def _under_transform(
        self, x: jax.Array, value: jax.Array, gradient: jax.Array, binding: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Toward the edge of a domain, a free variable's gradient vanishes whatever the function's.
        So it is held once it has nothing more to gain. Also gives the natural optimality."""
        slope, eps = self.flat.slope(x), self.flat.eps_at(value)
        distance, size = jnp.abs(slope), jnp.abs(gradient)
        outward = jnp.sign(slope) * gradient > 0
        # Going all the way to the edge would lower the value by about `size`.
        is_near = distance < tolerances.HALF_THE_DIGITS(eps)
        binding |= outward & is_near & (size <= eps * jnp.abs(value))
        natural = size / jnp.where(slope == 0, 1, distance)
        # Toward the edge: the projected gradient, or that gain if it is larger.
        projected = jnp.minimum(natural, jnp.maximum(distance, size))
        return binding, max_norm(jnp.where(binding, 0, jnp.where(outward, projected, natural)))

    def falls_at_limit(self, here: Iterate, first_value: jax.Array) -> jax.Array:
        """Whether the value is still falling at a transform's limit, which is not the user's."""
        if not self.flat.reparametrisation.has_transform:
            return jnp.array(False)
        at_limit = self.flat.limits.blocks(here.x, -here.whole_gradient)
        # With a finite slope at the edge, the gradient would have shrunk like exp(−|z|).
        half = tolerances.HALF_THE_DIGITS(self.flat.eps_at(here.value))
        slight = half * (jnp.abs(here.value) + jnp.abs(first_value)) + jnp.exp(-abs(here.x) / 2)
        is_steep = jnp.abs(here.whole_gradient) > slight
        return jnp.any(at_limit & (self.flat.slope(here.x) != 0) & is_steep)

    def multipliers(self, x: jax.Array, gradient: jax.Array) -> Multipliers:
        """Those of the user's bounds, given the whole gradient at the flat `x`."""
        flat = self.flat
        if flat.problem.bounds is None:
            return Multipliers()
        gradient = flat.least_subgradient(x, gradient)
        pushes = (flat.limits.blocks(x, -gradient) | flat.limits.fixed) & (flat.slope(x) == 0)
        is_infinite = jnp.abs(gradient) > steepest_finite_slope(gradient.dtype)
        push = jnp.where(pushes, gradient * jnp.where(is_infinite, jnp.inf, 1), 0)
        lower, upper = (flat.view.unravel(jnp.where(p > 0, p, 0)) for p in (push, -push))
        return Multipliers(lower=lower, upper=upper)
