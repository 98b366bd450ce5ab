"""A sum of squares, or of robust losses, to minimise."""

from collections.abc import Callable
from dataclasses import KW_ONLY, field, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lectures.core.box import Box
from jaxopt_lectures.core.each import is_each
from jaxopt_lectures.core.flat import FlatView
from jaxopt_lectures.core.options import check_scalars
from jaxopt_lectures.core.problem import BatchSizes, Conditions, Solution
from jaxopt_lectures.linalg.sparse.matrix import Pattern
from jaxopt_lectures.problems.external.links import Link
from jaxopt_lectures.problems.function_problem import FunctionProblem
from jaxopt_lectures.problems.losses import Loss
from jaxopt_lectures.problems.sparsity.option import as_sparsity, pattern_of
from jaxopt_lectures.problems.stationarity import FitStationarity
from jaxopt_lectures.pytrees.records import PyTree, check_pytree, is_built_in, spec


@spec
class SumOfSquares(FunctionProblem):
    """What `LeastSquares` and `CurveFit` share. A subclass says what the residuals are."""

    _: KW_ONLY
    loss: Loss | None = None
    absolute_sigma: bool = False
    sparsity: Any = None
    _shift: Any = field(default=None, repr=False)  # What a bootstrap adds to the flat residuals.

    is_bounded_below: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.loss, Loss | None) or is_each(self.loss)):
            raise TypeError(
                "`loss` must be None, `losses.Huber(scale)`, `losses.SoftL1(scale)`, "
                f"`losses.Cauchy(scale)` or another `jl.extend.Loss`; got {self.loss!r}."
            )
        if self.loss is not None:
            check_pytree("loss", self.loss)
        object.__setattr__(self, "sparsity", as_sparsity(self.sparsity))

    def _pattern(self, x: PyTree) -> Pattern:
        return pattern_of(self, lambda own, x: own.flat_residuals(x)[0], x)

    def _staged(self, x: PyTree, batch_sizes: BatchSizes) -> Self:
        staged = super()._staged(x, batch_sizes)
        return replace(staged, sparsity=staged._pattern(x)) if self.sparsity == "auto" else staged

    def linked(self) -> tuple[Self, list[Any]] | None:
        return super().linked() if self.sparsity is None else None

    def _residuals(self, x: PyTree, key: jax.Array | None) -> tuple[PyTree, PyTree]:
        """A pytree of them, and the aux."""
        return self.call(x, key)

    def is_left_out(self, x: PyTree) -> jax.Array:
        """Which of the flat residuals are zero because they stand for no observation."""
        return jnp.zeros(jax.eval_shape(self.flat_residuals, x)[0].shape, bool)

    @property
    def _may_pad(self) -> bool:
        return self._shift is None and (self.loss is None or is_built_in(type(self.loss)))

    def count_residuals(self, x: PyTree) -> jax.Array | None:
        """Those that are not left out; None if it is known that none is."""
        return None

    def _count_free(self, x: PyTree) -> jax.Array | int:
        """The parameters that no bounds hold fixed."""
        view = FlatView(x)
        if self.bounds is None:
            return view.size
        return jnp.sum(~Box.of(self.bounds.per_leaf(x), x, view.dtype).fixed)

    def chi_square_at(self, x: PyTree) -> jax.Array:
        return jnp.sum(self.flat_residuals(x)[0] ** 2)

    @property
    def is_noise_known(self) -> bool:
        return bool(self.absolute_sigma)

    def with_gaussian_noise(self, x: PyTree) -> Self:
        """A problem for which JᵀJ at `x` is this one's Fisher information."""
        return self

    def resampled(self, x: PyTree, key: jax.Array) -> dict[str, Any]:
        """The residuals at `x`, centred and drawn with replacement: Efron and Tibshirani (1993).
        They are widened for the degrees of freedom that the fit took."""
        residuals, is_left_out = self.flat_residuals(x)[0], self.is_left_out(x)
        count = jnp.sum(~is_left_out)
        widening = jnp.sqrt(count / jnp.maximum(count - self._count_free(x), 1))
        errors = widening.astype(residuals.dtype) * (residuals - jnp.sum(residuals) / count)
        drawn = jnp.argsort(is_left_out)[jax.random.randint(key, residuals.shape, 0, count)]
        return {"_shift": jnp.where(is_left_out, 0, errors[drawn] - residuals)}

    def conditions(self, near: Solution) -> Conditions:
        from jaxopt_lectures.problems.lagrangian import first_order_conditions

        is_plain = not self.is_constrained and self.penalty is None
        return FitStationarity(self, near) if is_plain else first_order_conditions(self, near)

    def flat_residuals(self, x: PyTree, key: jax.Array | None = None) -> tuple[jax.Array, PyTree]:
        """The residuals at `x` as one real vector, and the aux."""
        output, aux = self._residuals(x, key)
        leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(output)]
        if not any(leaf.size for leaf in leaves):
            raise ValueError("`residuals` must return at least one number, but it returned none.")
        for leaf in leaves:
            if not jnp.issubdtype(leaf.dtype, jnp.inexact):
                raise TypeError(f"`residuals` must return floating-point arrays, got {leaf.dtype}.")
        residuals = FlatView(leaves).ravel(leaves)
        return residuals if self._shift is None else residuals + self._shift, aux

    def total(self, residuals: jax.Array) -> jax.Array:
        """The value without the prior, given the flat residuals."""
        if self.loss is None:
            return jnp.sum(residuals**2) / 2
        check_scalars("loss", self.loss)
        return jnp.sum(self.loss(residuals))

    def _cost(self, x: PyTree, key: jax.Array | None) -> tuple[jax.Array, PyTree]:
        residuals, aux = self.flat_residuals(x, key)
        return self.total(residuals), aux


@spec
class LeastSquares(SumOfSquares):
    """Minimise ½‖r‖² for r = `residuals(x, *args)`. Takes the keywords of `FunctionProblem` too.

    Attributes:
        residuals: A pure function that returns any pytree of arrays. A complex residual counts
            as two real ones.
        args: As in `Objective`.
        loss: One of `jl.losses`, to use in place of ½r² for each residual.
        absolute_sigma: Whether error bars and intervals take each residual to have a variance of
            one, where otherwise they estimate that from the scatter.
        sparsity: A matrix with the pattern of the Jacobian, or `"auto"` to find it.
    """

    residuals: Callable[..., Any]
    args: Any = ()
    _: KW_ONLY
    _length: Any = field(default=None, repr=False)  # Of the residuals' first axis, if it is padded.

    _function_name: ClassVar[str] = "residuals"

    def _linked_data(self, link: Link) -> dict[str, Any]:
        if link.callee.length is None:
            return {}
        (output,) = jax.tree.leaves(link.callee.program.output)
        return {"_length": np.int32(output.shape[0])}

    def _is_padding(self, residuals: Any) -> jax.Array:
        return lax.broadcasted_iota(jnp.int32, residuals.shape, 0) >= self._length

    def _residuals(self, x: PyTree, key: jax.Array | None) -> tuple[PyTree, PyTree]:
        output, aux = self.call(x, key)
        if self._length is None:
            return output, aux
        return jax.tree.map(lambda own: jnp.where(self._is_padding(own), 0, own), output), aux

    def is_left_out(self, x: PyTree) -> jax.Array:
        if self._length is None:
            return super().is_left_out(x)
        return self._is_padding(*jax.tree.leaves(jax.eval_shape(self.residuals, x))).ravel()

    def count_residuals(self, x: PyTree) -> jax.Array | None:
        return None if self._length is None else jnp.sum(~self.is_left_out(x))

    def _function_and_args(self) -> tuple[Any, Any]:
        return self.residuals, self.args
