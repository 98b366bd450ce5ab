"""What the drivers need of a problem."""

import abc
from typing import Self

import jax

from jaxopt_lectures.core.records import PyTree


class Problem(abc.ABC):
    """Says what to minimise. Every problem is a frozen dataclass and a pytree."""

    @abc.abstractmethod
    def evaluate(self, x: PyTree) -> tuple[jax.Array, PyTree]:
        """The number being minimised, and the extra output (or None), at `x`."""

    @abc.abstractmethod
    def staged(self, x: PyTree) -> Self:
        """This problem with its functions traced for points shaped like `x` (see `staging`)."""

    def value(self, x: PyTree) -> jax.Array:
        """The number being minimised."""
        return self.evaluate(x)[0]
