"""Runs any optax optimiser as a solver."""

from dataclasses import KW_ONLY, replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxopt_lectures.core.abilities import (
    HasMultipliers,
    HasOptimizer,
    HasWarmStart,
    WarmStart,
)
from jaxopt_lectures.core.each import is_each
from jaxopt_lectures.core.flat import FlatView, as_start
from jaxopt_lectures.core.options import check_scalars, store_count, store_number
from jaxopt_lectures.core.problem import BatchSizes, Multipliers
from jaxopt_lectures.core.solver import HALTED, IterativeSolver, is_running
from jaxopt_lectures.core.status import Status, first_that_holds
from jaxopt_lectures.judge.halting import LastVerdict
from jaxopt_lectures.judge.minimum import judge_users_steps
from jaxopt_lectures.judge.probes import Surface
from jaxopt_lectures.problems.feasible_set import FeasibleSet
from jaxopt_lectures.problems.flat_problem import FlatProblem, refuse_kinks
from jaxopt_lectures.problems.function_problem import FunctionProblem, check_function_problem
from jaxopt_lectures.problems.objective import Objective
from jaxopt_lectures.pytrees.records import PyTree, Scalar, spec
from jaxopt_lectures.pytrees.trees import are_alike, blank, select, typed_like, when
from jaxopt_lectures.training.batch_sampler import BatchSampler
from jaxopt_lectures.training.evaluation import failure, finite_and_optimality
from jaxopt_lectures.training.hyperparams import explaining_tracers, split_constants
from jaxopt_lectures.training.keywords import keywords_for
from jaxopt_lectures.training.master_weights import (
    averaged,
    is_narrow,
    schedule_free_state,
    widened,
)
from jaxopt_lectures.training.optax_state import OptaxState

_DEFAULT_STEPS = 10_000
_HALT_EVERY = 16  # Steps. An optimiser may stand still for long, as at the end of a schedule.


@spec
class Optax(IterativeSolver, HasOptimizer, HasMultipliers, HasWarmStart):
    """One update of an optax optimiser a step, on the full batch or on mini-batches.

    The optimiser sees x as a pytree, and is given `value`, `grad` and `value_fn` for the step's
    own batch. On mini-batches a running state's `value`, `aux` and `optimality` are those of one
    batch. A finished state's are those of all the data; `optimality` only if there is a `tol`.

    Attributes:
        optimizer: An optax transformation; with `hyperparams`, a function that makes one.
        batch_size: Examples of a `FiniteSum` per step, reshuffled each epoch. None takes all.
        epochs: Passes over the data, after which the run is `FINISHED`.
        hyperparams: Keywords for `optimizer`. Their numbers can change without recompiling, and
            `each` can sweep them.
        tol: A bound on the full gradient, checked after each epoch.
        max_steps: By default as many as `epochs` need, or 10,000 without them.
    """

    optimizer: Any
    batch_size: int | None = None
    epochs: int | None = None
    hyperparams: dict[str, Any] | None = None
    _: KW_ONLY
    tol: Scalar | None = None
    max_steps: int | None = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.hyperparams is None:
            if not _is_transformation(self.optimizer):
                raise TypeError(
                    "`optimizer` must be an optax transformation, such as `optax.adam(1e-3)`, or "
                    f"a function that makes one from `hyperparams`; got {self.optimizer!r}."
                )
        elif not (isinstance(self.hyperparams, dict) or is_each(self.hyperparams)):
            raise TypeError(f"`hyperparams` must be a dict of keywords, got {self.hyperparams!r}.")
        elif not callable(self.optimizer):
            raise TypeError(
                "With `hyperparams`, `optimizer` must be the function that makes the "
                "transformation: `optax.adam`, not `optax.adam(1e-3)`."
            )
        elif isinstance(self.hyperparams, dict):
            make, traced = split_constants(self.optimizer, self.hyperparams)
            object.__setattr__(self, "optimizer", make)
            object.__setattr__(self, "hyperparams", traced)
        for name, least in (("batch_size", 1), ("epochs", 0), ("max_steps", 0)):
            if getattr(self, name) is not None:
                store_count(self, name, least)
        if self.tol is not None:
            store_number(self, "tol", 0, low_allowed=True)

    @property
    def _transformation(self) -> Any:
        return self.optimizer if self.hyperparams is None else self.optimizer(**self.hyperparams)

    @property
    def needs_full_precision(self) -> bool:
        return False

    @property
    def batch_sizes(self) -> BatchSizes:
        return (self.batch_size,)

    def fingerprint(self, x: PyTree) -> jax.Array:
        """Where three updates lead from zero, on a fixed quadratic."""
        bowl, plain = (
            Objective(_bowl),
            replace(self, batch_size=None, epochs=None, tol=None, max_steps=4),
        )
        state = plain.init(bowl, blank(x))
        state = lax.fori_loop(
            0, 3, lambda _, state: IterativeSolver.step(plain, bowl, state), state
        )
        return jnp.mean(FlatView(x).ravel(state.weights), keepdims=True)

    def _steps_for_epochs(self, problem: FunctionProblem) -> int | None:
        """The steps that `epochs` call for."""
        if self.epochs is None:
            return None
        return self.epochs * BatchSampler(problem, self.batch_size).steps_per_epoch

    def planned_steps(self, problem: FunctionProblem) -> int:
        limits = [
            steps
            for steps in (self._steps_for_epochs(problem), self.max_steps)
            if steps is not None
        ]
        if (budget := min(limits, default=_DEFAULT_STEPS)) >= 2**31:
            raise ValueError(f"`epochs` call for {budget:,} steps; the limit is 2**31 − 1.")
        return budget

    def init(
        self, problem: FunctionProblem, x0: PyTree, key: jax.Array | None = None
    ) -> OptaxState:
        check_function_problem(problem, takes_models=True, takes_model_state=True)
        check_scalars("solver", self)
        problem.check_start(x0, "x0")
        x0 = as_start(x0)
        flat = FlatProblem(problem, x0)
        sampler = BatchSampler(flat.problem, self.batch_size)
        refuse_kinks("Optax", flat)
        z, seed, zero = (
            _within(flat, flat.reparametrisation.free(x0)),
            sampler.seed(key),
            jnp.int32(0),
        )
        gradient, value, aux, next_model_state = sampler.differentiate(flat, z, seed, zero)
        finite, optimality = finite_and_optimality(flat, z, value, gradient)
        with explaining_tracers(self.hyperparams):
            optimizer_state = self._transformation.init(widened(z))
        model_state = getattr(problem, "model_state", None)
        has_master = is_narrow(z) or schedule_free_state(optimizer_state) is not None
        state = OptaxState(
            x=select(finite, flat.reparametrisation.natural(z), x0),
            value=value,
            aux=aux,
            status=failure(value, finite, flat.box is not None and flat.box.is_empty),
            optimality=optimality,
            num_steps=zero,
            num_iterations=zero,
            num_evals=zero + 1,
            optimizer_state=typed_like(optimizer_state, optimizer_state),
            gradient=gradient,
            free=z if flat.reparametrisation.has_transform else None,
            seed=seed,
            master_weights=widened(z) if has_master else None,
            model_state=typed_like(model_state, model_state),
            next_model_state=next_model_state,
        )
        if sampler.in_batches and self.planned_steps(problem) > 0:
            return state
        return self._with_status(flat, sampler, state, before=None)

    def step(self, problem: FunctionProblem, state: OptaxState) -> OptaxState:
        """One update, by the gradient of this `problem`, whose `args` may be a new batch."""
        return super().step(problem, self.refreshed(problem, state))

    def warmed(
        self, problem: FunctionProblem, state: OptaxState, previous: WarmStart
    ) -> OptaxState:
        """With the model state, and the optimiser's: its moments, and its place in a schedule."""
        new, old = state, previous.state
        if are_alike(previous.model_state, state.model_state):
            new = replace(new, model_state=previous.model_state)
        if isinstance(old, OptaxState):
            kept = {name: getattr(old, name) for name in ("optimizer_state", "master_weights")}
            if are_alike(kept, {name: getattr(state, name) for name in kept}):
                new = replace(new, **kept)
        return self.refreshed(problem, select(previous.is_usable, new, state))

    def model_state(self, state: OptaxState) -> PyTree:
        return state.model_state

    def _views(
        self, problem: FunctionProblem, state: OptaxState
    ) -> tuple[FlatProblem, BatchSampler]:
        flat = FlatProblem(problem.with_model_state(state.model_state), state.x)
        return flat, BatchSampler(flat.problem, self.batch_size)

    def refreshed(self, problem: FunctionProblem, state: OptaxState) -> OptaxState:
        return select(is_running(state), self._measured(problem, state), state)

    def advance(self, problem: FunctionProblem, state: OptaxState) -> OptaxState:
        new = self._measured(problem, self._moved(problem, state))
        new = self._committed(problem, state, new)
        return self._with_status(*self._views(problem, new), new, state.free_variables)

    def _take_batch(self, problem: FunctionProblem, state: OptaxState) -> OptaxState:
        """As `step`, where `problem` holds just one batch of a stream, and nothing looks ahead."""
        return self._committed(problem, state, self._moved(problem, self._measured(problem, state)))

    def _measured(self, problem: FunctionProblem, state: OptaxState) -> OptaxState:
        """With the outputs and the gradient of this step's batch."""
        flat, sampler = self._views(problem, state)
        z = typed_like(state.weights, state.free_variables)
        gradient, value, aux, carried = sampler.differentiate(flat, z, state.seed, state.num_steps)
        return replace(state, gradient=gradient, value=value, aux=aux, next_model_state=carried)

    def _moved(self, problem: FunctionProblem, state: OptaxState) -> OptaxState:
        """After the optimiser's update by `state.gradient`."""
        flat, sampler = self._views(problem, state)
        weights, optimizer_state = self._updated(flat, sampler, state)
        z = weights
        if schedule_free_state(optimizer_state) is not None:
            z = _within(flat, averaged(optimizer_state, weights))
        z = typed_like(z, state.free_variables)
        return replace(
            state,
            x=flat.reparametrisation.natural(z),
            num_steps=state.num_steps + 1,
            num_evals=state.num_evals + 1,
            optimizer_state=optimizer_state,
            free=None if state.free is None else z,
            master_weights=None if state.master_weights is None else weights,
            model_state=state.next_model_state,
        )

    def _committed(self, problem: FunctionProblem, old: OptaxState, new: OptaxState) -> OptaxState:
        """`new`, or a failure at the `old` point if that is not finite. A NaN gradient is left to
        the optimiser, which may mend it; if not, the next point shows it."""
        flat = FlatProblem(problem, old.x)
        finite, optimality = finite_and_optimality(
            flat, new.free_variables, new.value, new.gradient
        )
        status = failure(new.value, finite)
        new = replace(new, optimality=optimality, num_iterations=old.num_iterations + finite)
        names = ("x", "free", "value", "aux", "optimality", "model_state")
        kept = {name: select(finite, getattr(new, name), getattr(old, name)) for name in names}
        return replace(new, **kept, status=status)

    def _updated(
        self, flat: FlatProblem, sampler: BatchSampler, state: OptaxState
    ) -> tuple[PyTree, PyTree]:
        """The weights and the optimiser's state after its update."""
        seed, weights, gradient = state.seed, state.weights, widened(state.gradient)

        # Optax's line searches refuse any keyword of `update` that `value_fn` does not name.
        def value_fn(z: PyTree, obj_fn: Any = None, grad_fn: Any = None) -> jax.Array:
            x = flat.reparametrisation.natural(_within(flat, typed_like(z, state.free_variables)))
            return sampler.measure(lambda term: term(x)[0], seed, state.num_steps)

        def grad_fn(z: PyTree, _: Any = None) -> PyTree:
            z = _within(flat, typed_like(z, state.free_variables))
            found = sampler.measure(lambda t: flat.tree_gradient(t, z)[0], seed, state.num_steps)
            return widened(found)

        offer = {"value": state.value, "grad": gradient, "value_fn": value_fn}
        offer |= {"obj_fn": value_fn, "grad_fn": grad_fn}  # For Sophia, and for SAM.
        with explaining_tracers(self.hyperparams):
            update = self._transformation.update
            updates, optimizer_state = update(
                gradient, state.optimizer_state, weights, **keywords_for(update, offer)
            )
        weights = _within(flat, optax.apply_updates(weights, updates))
        return weights, typed_like(optimizer_state, state.optimizer_state)

    def _with_status(
        self, flat: FlatProblem, sampler: BatchSampler, state: OptaxState, before: PyTree
    ) -> OptaxState:
        """`state`, ended if it is due to end. `before` holds the free variables a step ago."""
        steps, budget = state.num_steps, self.planned_steps(flat.problem)
        due: Any = True
        if _measures_elsewhere(sampler, state):
            due = ~is_running(state) | (steps >= budget)
            if self.tol is not None:
                due |= steps % sampler.steps_per_epoch == 0
            state = self._on_all_data(flat, sampler, state, due)

        halts: Any = False
        if self.may_halt and not sampler.is_random and before is not None:
            z, old = flat.view.ravel(state.free_variables), flat.view.ravel(before)
            is_still = jnp.all(abs(z - old) <= 2 * flat.view.eps * (abs(z) + 1))
            halts = is_still & ((steps % _HALT_EVERY == 0) | (state.optimality == 0))
        is_planned = budget == self._steps_for_epochs(flat.problem)
        status = first_that_holds(
            (~is_running(state), state.status),
            (~jnp.isfinite(state.value), Status.NOT_FINITE),
            (self.tol is not None and due & (state.optimality <= self.tol), Status.CONVERGED),
            (halts, jnp.int32(HALTED)),
            (steps >= budget, Status.FINISHED if is_planned else Status.MAX_STEPS),
        )
        return replace(state, status=status)

    @property
    def may_halt(self) -> bool:
        return self.tol is None and self.epochs is None and self.batch_size is None

    def judged(self, problem: FunctionProblem, state: OptaxState) -> OptaxState:
        flat, _ = self._views(problem, state)
        surface = Surface(FeasibleSet(flat))
        here = surface.at(flat.view.ravel(state.free_variables))
        last = LastVerdict.none(here.value, here.x)
        verdict = judge_users_steps(surface, here, last, state.num_steps)
        point, is_minimum = verdict.point, verdict.is_minimum & ~verdict.is_plateau
        status = first_that_holds(
            (is_minimum & ~surface.feasible_set.falls_at_limit(here, here.value), Status.CONVERGED),
            (here.optimality == 0, Status.STALLED),
            (state.num_steps >= self.planned_steps(problem), Status.MAX_STEPS),
        )
        x, outputs = flat.parameters(point.x), {"value": point.value, "aux": point.aux}
        polished = replace(state, x=x, **outputs, optimality=point.reported_optimality)
        state = select(status == Status.CONVERGED.value, polished, state)
        return replace(state, status=status, num_evals=state.num_evals + verdict.num_evals + 1)

    def _on_all_data(
        self, flat: FlatProblem, sampler: BatchSampler, state: OptaxState, due: jax.Array
    ) -> OptaxState:
        """If `due`, `state` with the outputs of all the data in place of one batch's."""
        z = state.free_variables

        def evaluate() -> tuple[Any, ...]:
            key = sampler.noise(state.seed, state.num_steps)
            if self.tol is None:  # The gradient would cost most of another epoch.
                return *flat.problem.evaluate(state.x, key), state.optimality
            gradient, (value, aux) = flat.problem.average(
                lambda term: flat.tree_gradient(term, z), key
            )
            return value, aux, finite_and_optimality(flat, z, value, gradient)[1]

        value, aux, optimality = when(due, evaluate, (state.value, state.aux, state.optimality))
        evals = state.num_evals + due
        return replace(state, value=value, aux=aux, optimality=optimality, num_evals=evals)

    def stopped(self, problem: FunctionProblem, state: OptaxState) -> OptaxState:
        flat, sampler = self._views(problem, state)
        if _measures_elsewhere(sampler, state):
            state = self._on_all_data(flat, sampler, state, jnp.array(True))
        return super().stopped(problem, state)

    def multipliers(self, problem: FunctionProblem, state: OptaxState) -> Multipliers:
        flat, _ = self._views(problem, state)
        if flat.problem.bounds is None:
            return Multipliers()
        z = flat.view.ravel(state.free_variables)
        return FeasibleSet(flat).multipliers(z, flat.gradient(z))


def _is_transformation(optimizer: Any) -> bool:
    return hasattr(optimizer, "init") and hasattr(optimizer, "update")


def _measures_elsewhere(sampler: BatchSampler, state: OptaxState) -> bool:
    """Whether a step's value is that of one batch, or of another point than x."""
    return sampler.in_batches or schedule_free_state(state.optimizer_state) is not None


def _within(flat: FlatProblem, z: PyTree) -> PyTree:
    if flat.box is None:
        return z
    view = FlatView(z)
    vector, box = view.ravel(z), flat.box
    # Unlike `clip`, this keeps the whole derivative on a bound, for an optimiser's own search.
    inside = jnp.where(
        vector < box.lower, box.lower, jnp.where(vector > box.upper, box.upper, vector)
    )
    return view.unravel(inside)


def _bowl(x: PyTree) -> jax.Array:
    return 50 * jnp.sum((FlatView(x).ravel(x) - 0.01) ** 2)
