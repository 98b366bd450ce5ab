"""What the problems that are given by a function share."""

import abc
import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Literal, Self, TypeVar

import jax
import jax.numpy as jnp

from jaxopt_lectures.core.box import Box
from jaxopt_lectures.core.each import from_pandas, is_each, is_pandas, one_solve, unmarked
from jaxopt_lectures.core.flat import FlatView, as_start, start_shapes
from jaxopt_lectures.core.inputs.data import as_arguments
from jaxopt_lectures.core.options import check_choice
from jaxopt_lectures.core.problem import BatchSizes, Problem
from jaxopt_lectures.linalg.products import max_norm
from jaxopt_lectures.problems.bounds import Bounds, as_bounds
from jaxopt_lectures.problems.constraints import Constraints
from jaxopt_lectures.problems.external.function import External
from jaxopt_lectures.problems.external.links import Link, link_of
from jaxopt_lectures.problems.nonsmooth.penalties import Penalty
from jaxopt_lectures.problems.nonsmooth.penalty_term import (
    StagedPenalty,
    as_prior,
    check_bounds_apart,
    penalty_value,
    proximal_point,
)
from jaxopt_lectures.problems.prefix import check_prefix
from jaxopt_lectures.problems.priors import Prior
from jaxopt_lectures.problems.reparametrisation import Reparametrisation
from jaxopt_lectures.problems.starts import starts_within
from jaxopt_lectures.problems.transforms import Transform
from jaxopt_lectures.pytrees.records import PyTree, Static, evolve, is_built_in, spec
from jaxopt_lectures.tracing.caches import once_a_call
from jaxopt_lectures.tracing.quirks import setting
from jaxopt_lectures.tracing.staging import stage

T = TypeVar("T")
CostTerm = Callable[[PyTree], tuple[jax.Array, PyTree]]  # x ↦ (value, aux).


@spec
class FunctionProblem(Problem):
    """A subclass adds the function, under the name `_function_name`, and its `args`.

    Solvers see it through `FlatProblem`, `FeasibleSet` and `Constraints`, which need only its
    fields and its public members.

    Attributes:
        bounds: A `Bounds`. The function is never called outside them.
        eq: A function `(x, *args)`, whose pytree of outputs must be zero.
        ineq: Likewise, but they must be at most zero.
        prior: One of `jl.priors`, or a pytree prefix of x that holds them, with None for flat.
            It adds −ln p(x) to the value.
        transform: One of `jl.transforms`, or such a prefix. Solvers move its free variables.
        penalty: One of `jl.penalties`, or such a prefix: a non-smooth term, added as it is.
        has_aux: Whether the function returns `(output, aux)`.
        has_key: Whether the function takes a fresh random `key=` at each call.
        autodiff: `"reverse"`, `"forward"`, or `"auto"` for the cheaper mode that the function
            allows.
    """

    _: KW_ONLY
    bounds: Bounds | None = None
    eq: Callable[..., Any] | None = None
    ineq: Callable[..., Any] | None = None
    prior: PyTree = None
    transform: PyTree = None
    penalty: PyTree = None
    has_aux: bool = False
    has_key: bool = False
    autodiff: Literal["auto", "reverse", "forward"] = "auto"
    _kkt_pattern: Any = dataclasses.field(default=None, repr=False)

    _function_name: ClassVar[str]
    _may_be_outside: ClassVar[bool] = False  # Whether None may stand for the function.

    def __post_init__(self) -> None:
        function, args = self._function_and_args()
        if not (callable(function) or (function is None and self._may_be_outside)):
            raise TypeError(f"`{self._function_name}` must be a function, got {function!r}.")
        for name in ("eq", "ineq"):
            if not ((given := getattr(self, name)) is None or callable(given)):
                raise TypeError(
                    f"`{name}` must be one function, which may return many rows; got {given!r}."
                )
        if function is None and (self.prior is not None or self.has_aux):
            raise ValueError(
                "Without a function there is no `prior` or aux: you `tell` the values."
            )
        check_choice("autodiff", self.autodiff, ("auto", "reverse", "forward"))
        check_prefix("prior", self.prior, Prior)
        check_prefix("transform", self.transform, Transform)
        check_prefix("penalty", self.penalty, Penalty)
        # `each` around a whole tuple is the same as `each` around every part.
        if is_each(args) and type(args.value) is tuple:
            args = tuple(map(args.holding, args.value))
        args = as_arguments("args", args if type(args) is tuple else (args,))
        object.__setattr__(self, "args", args)
        object.__setattr__(self, "bounds", as_bounds(self.bounds))

    @abc.abstractmethod
    def _function_and_args(self) -> tuple[Any, Any]: ...

    @abc.abstractmethod
    def _cost(self, x: PyTree, key: jax.Array | None) -> tuple[jax.Array, PyTree]:
        """The value without the prior, and the aux."""

    @property
    def num_terms(self) -> int:
        """The value times this is a negative log-posterior."""
        return 1

    @property
    def is_constrained(self) -> bool:
        return self.eq is not None or self.ineq is not None

    @property
    def kkt_sparsity(self) -> Any:
        """What the user has said of the pattern of the Hessian and the constraints' Jacobian."""
        return None

    @property
    def kkt_pattern(self) -> Any:
        """That which a solver has had found for it, or None: see `problems.sparsity.kkt`."""
        return self._kkt_pattern

    def with_kkt_pattern(self, pattern: Any) -> Self:
        return evolve(self, _kkt_pattern=pattern)

    @property
    def has_model_state(self) -> bool:
        return False

    @property
    def _before_args(self) -> tuple[PyTree, ...]:
        """What the function takes between x and `args`, if that is always the same."""
        return ()

    def _output_like(self, x: PyTree) -> PyTree:
        """What the function's output is shaped like, if that is known without calling it."""
        return None

    def resampled(self, x: PyTree, key: jax.Array) -> dict[str, Any]:
        """The fields that differ in one resample of a bootstrap around the minimiser `x`."""
        raise TypeError(
            f"`bootstrap` finds no data to resample in an `{type(self).__name__}`. State the "
            "problem as a `CurveFit`, a `LeastSquares` or a `FiniteSum`."
        )

    def with_penalty_as_prior(self, x: PyTree) -> Self:
        """The same problem, with no `penalty` if that can be a prior."""
        if self.penalty is None or self.prior is not None:
            return self
        prior = as_prior(self.penalty, x, self.num_terms)
        return self if prior is None else dataclasses.replace(self, prior=prior, penalty=None)

    @property
    def function(self) -> Any:
        return self._function_and_args()[0]

    def with_function(self, function: Callable[[PyTree], Any], prior: PyTree) -> Self:
        """The same kind of problem for a `function` of x alone, and its `prior`."""
        return evolve(self, **{self._function_name: function}, args=(), prior=prior)

    @property
    def has_function(self) -> bool:
        return self.function is not None

    def check_has_function(self) -> None:
        if not self.has_function:
            raise TypeError(
                "`fun` must be a function, got None. That stands for one outside JAX, and works "
                "only with `ask` and `tell` of `CMAES`, `DifferentialEvolution` and "
                "`GeneticAlgorithm`."
            )

    def with_prior(self, cost: CostTerm) -> CostTerm:
        def term(x: PyTree) -> tuple[jax.Array, PyTree]:
            value, aux = cost(x)
            if self.prior is None:
                return value, aux
            return value + Reparametrisation(self, x).energy(x) / self.num_terms, aux

        return term

    def average(self, measure: Callable[[CostTerm], T], key: jax.Array | None = None) -> T:
        """The mean of `measure` over the terms of which the value is the mean: here, just one."""
        return measure(self.with_prior(lambda x: self._cost(x, key)))

    def evaluate(self, x: PyTree, key: jax.Array | None = None) -> tuple[jax.Array, PyTree]:
        value, aux = self.average(lambda term: term(x), key)
        if self.penalty is not None:
            value += jnp.asarray(penalty_value(self.penalty, x), value.dtype)
        return value, aux

    def value(self, x: PyTree, key: jax.Array | None = None) -> jax.Array:
        """The number being minimised. With `has_key` and no `key`, the noise is always the same."""
        return self.evaluate(x, key)[0]

    def violation(self, x: PyTree) -> jax.Array | float:
        """The most by which `x` breaks a bound, `eq` or `ineq`, or lies outside a `Projection`."""
        worst: jax.Array | float = 0.0
        if self.is_constrained:
            constraints = Constraints(self, x := as_start(x))
            worst = jnp.max(constraints.violations(constraints(x)))
        if self.bounds is not None:
            view = FlatView(x := as_start(x))
            box = Box.of(self.bounds.per_leaf(x), x, view.dtype)
            worst = jnp.maximum(worst, box.violation(view.ravel(x)))
        if self.penalty is not None:
            view = FlatView(x := as_start(x))
            nearest = view.ravel(proximal_point(self.penalty, x, 0.0))
            worst = jnp.maximum(worst, max_norm(nearest - view.ravel(x)))
        return worst

    def fingerprint(self, x: PyTree) -> jax.Array:
        args = self._function_and_args()[1]
        outputs = [self.value(x), *(f(x, *args) for f in (self.eq, self.ineq) if f is not None)]
        return 1.0 * jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(outputs)])

    def raw_functions(self) -> list[Callable[[PyTree], PyTree]]:
        """The user's own functions, each as a function of x alone."""
        args = self._function_and_args()[1]
        constraints = [lambda x, c=c: c(x, *args) for c in (self.eq, self.ineq) if c is not None]
        return [*constraints, self._raw_function]

    def _raw_function(self, x: PyTree) -> PyTree:
        return self.call(x, None, *self._before_args)

    def count_constraints(self, names: str = "eq ineq") -> int:
        """Their real rows. The problem must be staged."""
        functions = filter(None, (getattr(self, name) for name in names.split()))
        outputs = jax.tree.leaves([own.program.output for own in functions])
        return sum(own.size * (1 + (own.dtype.kind == "c")) for own in outputs)

    def _keywords(self, key: jax.Array | None) -> dict[str, jax.Array]:
        return {"key": jax.random.key(0) if key is None else key} if self.has_key else {}

    def call(self, x: PyTree, key: jax.Array | None, *data: PyTree) -> tuple[PyTree, PyTree]:
        """The function's output and its aux."""
        self.check_has_function()
        function, args = self._function_and_args()
        output = function(x, *data, *args, **self._keywords(key))
        if not self.has_aux:
            return output, None
        if not (isinstance(output, tuple | list) and len(output) == 2):
            raise TypeError(
                f"With `has_aux=True`, `{self._function_name}` must return a pair (output, aux), "
                f"but it returned {describe(output)}."
            )
        return output[0], jax.tree.map(jnp.asarray, output[1])

    def started_at(self, x0: PyTree) -> Self:
        function, args = self._function_and_args()
        functions = {self._function_name: function, "eq": self.eq, "ineq": self.ineq}
        prepared: dict[str, Any] = {}
        for name, own in functions.items():
            if isinstance(own, External):
                is_main = name == self._function_name
                like, before = (self._output_like(x0), self._before_args) if is_main else (None, ())
                prepared[name] = own.prepared(self.bounds, like, x0, *before, *args)
        return dataclasses.replace(self, **prepared) if prepared else self

    def staged(self, x: PyTree, batch_sizes: BatchSizes = (None,)) -> Self:
        leaves, structure = jax.tree.flatten(x)
        key = Static(self), structure, tuple((own.shape, own.dtype) for own in leaves), batch_sizes
        precision = setting("jax_default_matmul_precision")
        return once_a_call((key, precision), lambda: self._checked_and_staged(x, batch_sizes))

    def _checked_and_staged(self, x: PyTree, batch_sizes: BatchSizes) -> Self:
        if (converted := self.with_penalty_as_prior(x)) is not self:
            return converted.staged(x, batch_sizes)
        if self.bounds is not None:
            self.bounds.per_leaf(x)  # Checks their values, while these can still be seen.
        if self.prior is not None or self.transform is not None:
            Reparametrisation(one_solve(self), x).check_kinks(x)  # Likewise.
        if any(map(is_pandas, jax.tree.leaves(self._function_and_args()[1]))):
            return self._staged_with_tables(x, batch_sizes)
        return self._staged(x, batch_sizes)

    def _staged_with_tables(self, x: PyTree, batch_sizes: BatchSizes) -> Self:
        """A function may use a pandas object as it is, as an array, or by its columns' names."""
        args, errors = self._function_and_args()[1], []
        for convert in (lambda table: table, from_pandas, _by_column):
            fields: dict[str, Any] = {"args": jax.tree.map(convert, args)}
            try:
                return dataclasses.replace(self, **fields)._staged(x, batch_sizes)
            except (TypeError, ValueError, IndexError, AttributeError) as error:
                errors.append(error)
        raise errors[1]

    def _staged(self, x: PyTree, batch_sizes: BatchSizes) -> Self:
        staged: dict[str, Any] = {self._function_name: self._staged_function(x, batch_sizes)}
        if self.penalty is not None:
            check_bounds_apart(one_solve(self.penalty), self.bounds, x)
            staged["penalty"] = StagedPenalty.of(self.penalty, x)
        return evolve(self, **staged, **self._staged_constraints(x))

    def linked(self) -> tuple[Self, list[Any]] | None:
        function, args = self._function_and_args()
        is_special = self.has_aux or self.has_key or self._kkt_pattern is not None
        if is_special or not is_built_in(type(self)):
            return None
        main = link_of(function, (*self._before_args, *args), 0, self.autodiff, self._may_pad)
        links = {self._function_name: main}
        for name in ("eq", "ineq"):
            if (own := getattr(self, name)) is not None:
                links[name] = link_of(own, args, len(links), self.autodiff)
        if main is None or None in links.values():
            return None
        fields: dict[str, Any] = {name: link and link.stand_in for name, link in links.items()}
        return evolve(self, **fields, **self._linked_data(main), args=()), list(links.values())

    @property
    def _may_pad(self) -> bool:
        """Whether `_linked_data` can leave out outputs that have been added to the function's."""
        return False

    def _linked_data(self, link: Link) -> dict[str, Any]:
        """The fields that change when the function becomes this `link`."""
        return {}

    def _staged_constraints(self, x: PyTree) -> dict[str, Any]:
        args, functions = self._function_and_args()[1], {"eq": self.eq, "ineq": self.ineq}
        return {name: stage(f, x, *args) for name, f in functions.items() if f is not None}

    def _staged_function(self, x: PyTree, batch_sizes: BatchSizes) -> Callable[..., Any]:
        self.check_has_function()
        function, args = self._function_and_args()
        return stage(function, x, *self._before_args, *args, **self._keywords(None))

    def check_start(self, x0: PyTree, name: str) -> None:
        if self.prior is not None or self.transform is not None:
            shapes = start_shapes(one_solve(x0))
            Reparametrisation(one_solve(self), shapes).check_inside(unmarked(x0), name)

    def own_starts(self, count: int | None, key: jax.Array | None) -> PyTree:
        def check(shapes: PyTree) -> None:
            if self.has_function and not isinstance(self.function, External):
                self.staged(shapes)

        return starts_within(self.bounds, count, key, check)


def check_function_problem(
    problem: Any,
    takes_constraints: bool = False,
    takes_models: bool = False,
    takes_penalty: bool = False,
    takes_model_state: bool = False,
) -> None:
    if isinstance(problem, FunctionProblem):
        if problem.penalty is not None and not takes_penalty:
            raise ValueError(
                "The problem has a `penalty`, which only `ProximalGradient` honours. `curve_fit`, "
                "error bars, `laplace` and `curvature` take none; for a fit use `least_squares`."
            )
        if problem.has_model_state and not takes_model_state:
            raise ValueError("The problem has a `model_state`, which only `Optax` carries along.")
        if problem.is_constrained and not takes_constraints:
            raise ValueError(
                "The problem has `eq` or `ineq`, which only `SQP`, `Barrier`, "
                "`AugmentedLagrangian` and `QuadraticPenalty` honour. Error bars take them only "
                "for a sum of squares, and `laplace` and `curvature` take none."
            )
        return
    if isinstance(problem, Problem):
        if takes_models and problem.is_model:
            return
        solver = (
            f"`{problem.solver_name}`" if problem.solver_name else "only a `solver` of your own"
        )
        found = f"a `{type(problem).__name__}`, which {solver} solves."
    else:
        found = f"{problem!r}. Wrap a function as `Objective(fun)`."
    raise TypeError(
        f"`problem` must be an `Objective`, a `LeastSquares` or a `FiniteSum`, got {found}"
    )


def _by_column(leaf: Any) -> Any:
    if not (is_pandas(leaf) and hasattr(leaf, "columns")):
        return from_pandas(leaf)
    return {name: from_pandas(leaf[name]) for name in leaf.columns}


def describe(output: Any) -> str:
    return "None" if output is None else f"a {type(output).__name__}"
