"""The linear model of the residuals, on which Gauss–Newton methods rest."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.derivatives import Surface
from jaxopt_lectures.core.least_squares import LeastSquares
from jaxopt_lectures.core.records import PyTree, record
from jaxopt_lectures.linalg.products import matvec, norm

MAX_JACOBIAN_ENTRIES = 2**30

# An outlier's own curvature is zero or negative. It keeps this part of ψ(r)/r, the weight that
# iteratively reweighted least squares would give it, so that the model has a minimum.
_LEAST_WEIGHT = 0.1


@record
class Linearisation:
    """Near x the value is ½‖r + Jp‖² plus a constant. A robust loss is folded into both.

    Attributes:
        columns: Jᵀ.
        residuals: r.
        scatter: ‖r‖; with a robust loss, the length of its slopes, which outliers do not inflate.
    """

    columns: jax.Array
    residuals: jax.Array
    scatter: jax.Array


class Misfit:
    """The residuals of a `LeastSquares` problem as a function of the flat x."""

    def __init__(self, surface: Surface) -> None:
        assert isinstance(surface.problem, LeastSquares)
        self.problem, self.surface = surface.problem, surface

    def __call__(self, x: jax.Array) -> jax.Array:
        return self._with_aux(x)[0]

    def _with_aux(self, x: jax.Array) -> tuple[jax.Array, tuple[jax.Array, PyTree]]:
        residuals, aux = self.problem.flat_residuals(self.surface.view.unravel(x))
        return residuals, (residuals, aux)

    def count(self, x: jax.Array) -> int:
        return jax.eval_shape(self, x).size

    def influence(self, residuals: jax.Array) -> tuple[jax.Array, jax.Array]:
        """ψ, the slope of each residual's loss, and the curvature that the model gives it."""
        ones = jnp.ones_like(residuals)
        if self.problem.loss is None:
            return residuals, ones
        slope, curvature = jax.jvp(jax.grad(self.problem.total), (residuals,), (ones,))
        secant = slope / jnp.where(residuals == 0, 1, residuals)
        least = jnp.maximum(_LEAST_WEIGHT * secant, jnp.finfo(ones.dtype).tiny)
        return slope, jnp.maximum(curvature, least)

    def linearise(self, x: jax.Array) -> tuple[jax.Array, tuple[jax.Array, PyTree], Linearisation]:
        """The gradient, `(value, aux)` and the model, from one evaluation with its Jacobian."""
        count = self.count(x)
        if count * x.size > MAX_JACOBIAN_ENTRIES:
            raise ValueError(
                f"The Jacobian of {count:,} residuals in {x.size:,} variables would need "
                f"{count * x.size * x.dtype.itemsize / 2**30:,.1f} GiB; the limit is 2**30 "
                "entries. `LevenbergMarquardt(matrix_free=True)` fits without it."
            )
        jacobian, (residuals, aux) = self.surface.jacobian(self._with_aux, x, x.size <= count)
        slope, weight = self.influence(residuals)
        root = jnp.sqrt(weight)
        model = Linearisation(
            columns=(jacobian.T * root).astype(x.dtype),
            residuals=(slope / root).astype(x.dtype),
            scatter=norm(slope).astype(x.dtype),
        )
        return (
            matvec(jacobian.T, slope).astype(x.dtype),
            (self.problem.total(residuals), aux),
            model,
        )


def check_least_squares(solver: Any, problem: Any) -> None:
    if not isinstance(problem, LeastSquares):
        raise TypeError(
            f"`{type(solver).__name__}` needs the residuals, so `problem` must be a "
            f"`LeastSquares`, not a {type(problem).__name__}. For a scalar function use `BFGS`, "
            "`LBFGS` or `Newton`."
        )
