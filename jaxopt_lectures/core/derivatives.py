"""A problem's value and derivatives as functions of one real vector."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.box import Box
from jaxopt_lectures.core.flat import FlatView
from jaxopt_lectures.core.linear_map import linear_map
from jaxopt_lectures.core.records import PyTree
from jaxopt_lectures.linalg.products import matrix_of

if TYPE_CHECKING:
    from jaxopt_lectures.core.function_problem import FunctionProblem


class Surface:
    """`problem` over the flat view of pytrees like `x`."""

    def __init__(self, problem: "FunctionProblem", x: PyTree) -> None:
        self.problem = problem
        self.view = FlatView(x)
        self.box = None if problem.bounds is None else Box.of(problem.bounds, x, self.view.dtype)

    def _evaluate(self, vector: jax.Array) -> tuple[jax.Array, tuple[jax.Array, PyTree]]:
        value, aux = self.problem.evaluate(self.view.unravel(vector))
        return value, (value, aux)

    def gradient_and_output(self, vector: jax.Array) -> tuple[jax.Array, tuple[jax.Array, PyTree]]:
        """The gradient and `(value, aux)`, from one evaluation."""
        gradient, output = self.jacobian(self._evaluate, vector, forward_first=False)
        return gradient.astype(vector.dtype), output

    def jacobian(
        self, function: Callable[[jax.Array], PyTree], vector: jax.Array, forward_first: bool
    ) -> tuple[jax.Array, PyTree]:
        """The Jacobian and the second output of `function`, in the problem's mode of autodiff."""
        mode = self.problem.autodiff
        forward = forward_first if mode == "auto" else mode == "forward"
        first, second = (_forward, _reverse) if forward else (_reverse, _forward)
        try:
            return first(function, vector)
        except (TypeError, ValueError) as error:
            # JAX has no narrower exceptions for a `while_loop` or a `custom_vjp` in the wrong mode.
            if mode != "auto" or not any(m in str(error) for m in ("Reverse-mode", "forward-mode")):
                raise
        return second(function, vector)

    def gradient(self, vector: jax.Array) -> jax.Array:
        return self.gradient_and_output(vector)[0]

    def hessian(self, vector: jax.Array) -> jax.Array:
        matrix = matrix_of(self.hessian_operator(vector), vector)
        return (matrix + matrix.T) / 2

    def hessian_operator(self, vector: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """The function v ↦ Hv, which never forms H."""
        return linear_map(self.gradient, vector)


def _forward(function: Callable[[jax.Array], PyTree], vector: jax.Array) -> PyTree:
    return jax.jacfwd(function, has_aux=True)(vector)


def _reverse(function: Callable[[jax.Array], PyTree], vector: jax.Array) -> PyTree:
    """`jax.jacrev`, without its batch of one for a scalar function."""
    output, pull_back, aux = jax.vjp(function, vector, has_aux=True)
    if output.ndim:
        return jax.vmap(pull_back)(jnp.eye(output.size, dtype=output.dtype))[0], aux
    return pull_back(jnp.ones_like(output))[0], aux
