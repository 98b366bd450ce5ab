"""What the problems that are given by a function share."""

import abc
import dataclasses
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.bounds import Bounds
from jaxopt_lectures.core.each import Each, is_each
from jaxopt_lectures.core.options import check_choice
from jaxopt_lectures.core.problem import Conditions, Problem, Solution
from jaxopt_lectures.core.records import PyTree, spec
from jaxopt_lectures.core.staging import stage
from jaxopt_lectures.core.starts import starts_within
from jaxopt_lectures.core.stationarity import Stationarity


@spec
class FunctionProblem(Problem):
    """A subclass adds the function, under the name `_function_name`, and its `args`.

    Attributes:
        bounds: A `Bounds`. The function is never called outside them.
        has_aux: Whether the function returns `(output, aux)`.
        autodiff: `"reverse"`, `"forward"`, or `"auto"` for the cheaper mode that the function
            allows.
    """

    _: KW_ONLY
    bounds: Bounds | None = None
    has_aux: bool = False
    autodiff: Literal["auto", "reverse", "forward"] = "auto"

    _function_name: ClassVar[str]
    _has_floor: ClassVar[bool] = False  # Whether the value is known to be bounded below.

    def __post_init__(self) -> None:
        function, args = self._function_and_args()
        if not callable(function):
            raise TypeError(f"`{self._function_name}` must be a function, got {function!r}.")
        check_choice("autodiff", self.autodiff, ("auto", "reverse", "forward"))
        # `each` around a whole tuple or `Bounds` is the same as `each` around every part.
        if is_each(args) and type(args.value) is tuple:
            args = tuple(map(Each, args.value))
        object.__setattr__(self, "args", args if type(args) is tuple else (args,))
        if isinstance(self.bounds, Each) and isinstance(whole := self.bounds.value, Bounds):
            object.__setattr__(self, "bounds", Bounds(Each(whole.lower), Each(whole.upper)))
        if not isinstance(self.bounds, Bounds | None):
            raise TypeError(
                f"`bounds` must be `Bounds(lower, upper)`, got {self.bounds!r}. A bare tuple or "
                "list is refused, because other libraries read it in two different ways."
            )

    @abc.abstractmethod
    def _function_and_args(self) -> tuple[Any, Any]: ...

    def _call(self, x: PyTree) -> tuple[PyTree, PyTree]:
        """The function's output and its aux."""
        function, args = self._function_and_args()
        output = function(x, *args)
        if not self.has_aux:
            return output, None
        if not (isinstance(output, tuple | list) and len(output) == 2):
            raise TypeError(
                f"With `has_aux=True`, `{self._function_name}` must return a pair (output, aux), "
                f"but it returned {describe(output)}."
            )
        return output[0], jax.tree.map(jnp.asarray, output[1])

    def staged(self, x: PyTree) -> Self:
        if self.bounds is not None:
            self.bounds.per_leaf(x)  # Checks their values, while these can still be seen.
        function, args = self._function_and_args()
        staged: dict[str, Any] = {self._function_name: stage(function, x, *args)}
        return dataclasses.replace(self, **staged)

    def conditions(self, near: Solution) -> Conditions:
        return Stationarity(self, near)

    def own_starts(self, count: int | None, key: jax.Array | None) -> PyTree:
        return starts_within(self, count, key)


def describe(output: Any) -> str:
    return "None" if output is None else f"a {type(output).__name__}"
