"""A problem's value and derivatives as functions of one real vector."""

from collections.abc import Callable

import jax

from jaxopt_lectures.core.flat import FlatView
from jaxopt_lectures.core.objective import Objective
from jaxopt_lectures.core.records import PyTree


class Surface:
    """`problem` over the flat view of pytrees like `x`."""

    def __init__(self, problem: Objective, x: PyTree) -> None:
        self.problem = problem
        self.view = FlatView(x)

    def _evaluate(self, vector: jax.Array) -> tuple[jax.Array, tuple[jax.Array, PyTree]]:
        value, aux = self.problem.evaluate(self.view.unravel(vector))
        return value, (value, aux)

    def gradient_and_output(self, vector: jax.Array) -> tuple[jax.Array, tuple[jax.Array, PyTree]]:
        """The gradient and `(value, aux)`, from one evaluation."""
        if self.problem.autodiff != "forward":
            try:
                return jax.grad(self._evaluate, has_aux=True)(vector)
            except ValueError as error:
                # JAX has no narrower exception for a `while_loop` under reverse mode.
                if self.problem.autodiff == "reverse" or "Reverse-mode" not in str(error):
                    raise
        gradient, output = jax.jacfwd(self._evaluate, has_aux=True)(vector)
        return gradient.astype(vector.dtype), output

    def gradient(self, vector: jax.Array) -> jax.Array:
        return self.gradient_and_output(vector)[0]

    def hessian(self, vector: jax.Array) -> jax.Array:
        matrix = jax.jacfwd(self.gradient)(vector)
        return (matrix + matrix.T) / 2

    def hessian_operator(self, vector: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """The function v ↦ Hv, which never forms H."""
        return jax.linearize(self.gradient, vector)[1]
