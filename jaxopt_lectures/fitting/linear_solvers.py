"""How Levenberg–Marquardt solves its linear least-squares subproblems."""

import abc
from typing import Any, ClassVar

import jax

from jaxopt_lectures.core.options import LinearSolver
from jaxopt_lectures.fitting.dense_model import DenseModel
from jaxopt_lectures.fitting.linearisation import FlatResiduals, LinearModel
from jaxopt_lectures.fitting.matrix_free_model import MatrixFreeModel
from jaxopt_lectures.fitting.sparse_model import SparseModel
from jaxopt_lectures.problems.sparsity.option import wants_sparse
from jaxopt_lectures.pytrees.records import PyTree
from jaxopt_lectures.smooth.geometry import Iterate

# The largest problem that gets a dense Jacobian unless the user says otherwise.
_MOST_VARIABLES = 512
_MOST_ENTRIES = 2**26


class LeastSquaresSolver(abc.ABC):
    """A form of the Jacobian, and the model that solves with it."""

    # A limit on each parameter's step suits few parameters, and a D that is no preconditioner.
    takes_step_limit: ClassVar[bool]

    @abc.abstractmethod
    def differentiate(
        self, flat_residuals: FlatResiduals, x: jax.Array
    ) -> tuple[jax.Array, PyTree, PyTree]:
        """The gradient, `(value, aux)`, and the Jacobian in whatever form `model` needs."""

    @abc.abstractmethod
    def model(
        self,
        flat_residuals: FlatResiduals,
        here: Iterate,
        jacobian: Any,
        binding: jax.Array | None,
        eps: float,
    ) -> LinearModel:
        """The model at `here`, in the variables that are not `binding`."""


class DenseQR(LeastSquaresSolver):
    takes_step_limit = True

    def differentiate(
        self, flat_residuals: FlatResiduals, x: jax.Array
    ) -> tuple[jax.Array, PyTree, PyTree]:
        return flat_residuals.linearise(x)

    def model(
        self,
        flat_residuals: FlatResiduals,
        here: Iterate,
        jacobian: Any,
        binding: jax.Array | None,
        eps: float,
    ) -> LinearModel:
        return DenseModel.of(jacobian, here.x, binding, eps)


class MatrixFreeCG(LeastSquaresSolver):
    takes_step_limit = False

    def differentiate(
        self, flat_residuals: FlatResiduals, x: jax.Array
    ) -> tuple[jax.Array, PyTree, None]:
        return *flat_residuals.flat.gradient_and_output(x), None

    def model(
        self,
        flat_residuals: FlatResiduals,
        here: Iterate,
        jacobian: None,
        binding: jax.Array | None,
        eps: float,
    ) -> LinearModel:
        return MatrixFreeModel.of(flat_residuals, here, binding)


class SparseLDL(LeastSquaresSolver):
    takes_step_limit = False

    def differentiate(
        self, flat_residuals: FlatResiduals, x: jax.Array
    ) -> tuple[jax.Array, PyTree, PyTree]:
        return flat_residuals.linearise(x, is_sparse=True)

    def model(
        self,
        flat_residuals: FlatResiduals,
        here: Iterate,
        jacobian: Any,
        binding: jax.Array | None,
        eps: float,
    ) -> LinearModel:
        return SparseModel.of(jacobian, here.x, binding, eps)


def least_squares_solver(
    flat_residuals: FlatResiduals,
    x: jax.Array,
    matrix_free: bool | None,
    linear_solver: LinearSolver,
) -> LeastSquaresSolver:
    """The one that the options ask for, or else the one that suits the problem's size."""
    sparsity = getattr(flat_residuals.problem, "sparsity", None)
    if not matrix_free and wants_sparse(sparsity, x.size, linear_solver):
        return SparseLDL()
    if matrix_free is None and linear_solver == "auto":
        large = x.size > _MOST_VARIABLES or x.size * flat_residuals.count(x) > _MOST_ENTRIES
        matrix_free = large and flat_residuals.problem.autodiff != "forward"
    return MatrixFreeCG() if matrix_free else DenseQR()
