"""EM's optimality condition: a sweep leaves the parameters where they are."""

from typing import TYPE_CHECKING, ClassVar

import jax

from jaxopt_lectures.core.flat import FlatView
from jaxopt_lectures.core.problem import Conditions, Multipliers, Solution
from jaxopt_lectures.pytrees.records import PyTree
from jaxopt_lectures.pytrees.trees import constant

if TYPE_CHECKING:
    from jaxopt_lectures.em.model import Model


class FixedPoint(Conditions):
    """F(z) = z − M(z), for x in its own units. Unlike a zero gradient this holds at structural
    zeros, on a variance floor, and under whatever constraints a user's M-step keeps."""

    is_symmetric: ClassVar[bool] = False

    def __init__(self, model: "Model", near: Solution) -> None:
        self._model, self._x, self._view = model, near.x, FlatView(near.x)
        self._units = self._view.ravel(model._units(constant(near.x)))

    @property
    def unknowns(self) -> jax.Array:
        return self._view.ravel(self._x) / self._units

    def _parameters(self, z: jax.Array) -> PyTree:
        return self._view.unravel(z * self._units)

    def residual(self, z: jax.Array) -> jax.Array:
        floor = constant(self._model)._floor(self._view.dtype)
        return z - self._view.ravel(self._model._sweep(self._parameters(z), floor)[1]) / self._units

    def solution(self, z: jax.Array) -> Solution:
        x = self._parameters(z)
        value = self._model._expect(self._model._conform(x))[1]
        return Solution(x=x, value=value, aux=None, multipliers=Multipliers())
