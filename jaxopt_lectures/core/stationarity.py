"""The optimality conditions of a smooth function within bounds."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.derivatives import Surface
from jaxopt_lectures.core.problem import Conditions, Multipliers, Solution
from jaxopt_lectures.core.trees import constant
from jaxopt_lectures.linalg.operators import LARGEST_DENSE
from jaxopt_lectures.linalg.qr import whitening

if TYPE_CHECKING:
    from jaxopt_lectures.core.function_problem import FunctionProblem

_MOST_ENTRIES = 2**26  # In a Jacobian that is formed only for the sake of accuracy.


class Stationarity(Conditions):
    """z is the flat x. An entry that a bound holds follows it; the others' gradient is zero."""

    def __init__(self, problem: "FunctionProblem", near: Solution) -> None:
        self._surface = Surface(problem, near.x)
        view, self._box = self._surface.view, self._surface.box
        self._x = view.ravel(near.x)
        if self._box is not None:
            self._below = view.ravel(near.multipliers.lower) > 0
            self._above = view.ravel(near.multipliers.upper) > 0
            self._held = self._below | self._above | self._box.fixed

    @property
    def unknowns(self) -> jax.Array:
        return self._x

    def _point(self, z: jax.Array) -> jax.Array:
        if self._box is None:
            return z
        return jnp.where(self._held, jnp.where(self._above, self._box.upper, self._box.lower), z)

    def residual(self, z: jax.Array) -> jax.Array:
        gradient = self._surface.gradient(self._point(z))
        return gradient if self._box is None else jnp.where(self._held, z, gradient)

    def solution(self, z: jax.Array) -> Solution:
        view, x = self._surface.view, self._point(z)
        value, aux = self._surface.problem.evaluate(view.unravel(x))
        multipliers = Multipliers()
        if self._box is not None:
            gradient = self._surface.gradient(x)
            multipliers = Multipliers(
                lower=view.unravel(jnp.where(self._below, gradient, 0)),
                upper=view.unravel(jnp.where(self._above, -gradient, 0)),
            )
        return Solution(x=view.unravel(x), value=value, aux=aux, multipliers=multipliers)


class FitStationarity(Stationarity):
    """The Hessian of a fit squares the Jacobian's condition number, and J = QR undoes that."""

    def basis(self) -> jax.Array | None:
        surface, x = self._surface, constant(self._x)
        problem: Any = surface.problem

        def residuals(x: jax.Array) -> tuple[jax.Array, None]:
            return problem.flat_residuals(surface.view.unravel(x))[0], None

        count = jax.eval_shape(residuals, x)[0].size
        if x.size > min(count, LARGEST_DENSE) or count * x.size > _MOST_ENTRIES:
            return None
        columns = constant(surface.jacobian(residuals, x, forward_first=True)[0]).T.astype(x.dtype)
        return whitening(
            columns if self._box is None else jnp.where(self._held[:, None], 0, columns)
        )
