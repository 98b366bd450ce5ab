"""Solvers run one after another."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.core.abilities import (
    HasMultipliers,
    HasOptimizer,
    HasPopulation,
    HasSearchSpace,
    ability,
    kept_fields,
    step_budget,
)
from jaxopt_lectures.core.each import Each
from jaxopt_lectures.core.problem import BatchSizes, Multipliers
from jaxopt_lectures.core.result import Result
from jaxopt_lectures.core.solver import (
    IterativeSolver,
    Solver,
    State,
    advance,
    common_fields,
    has_halted,
    is_running,
    judged_if,
)
from jaxopt_lectures.drivers.history import join_histories
from jaxopt_lectures.drivers.loop import Task
from jaxopt_lectures.pytrees.records import PyTree, record, spec
from jaxopt_lectures.pytrees.trees import blank, select

T = TypeVar("T")

COUNTERS = ("num_steps", "num_iterations", "num_evals")


@record
class ChainState(State):
    """Adds the index of the present `stage`, and the `states` of all; later ones are zeros."""

    stage: jax.Array
    states: tuple[Any, ...]
    key: jax.Array | None

    @property
    def KEPT(self) -> tuple[str, ...]:
        own = (f"states[{i}].{name}" for i, s in enumerate(self.states) for name in kept_fields(s))
        return ("stage", *own)


@spec
class Chain(IterativeSolver, HasMultipliers, HasSearchSpace, HasPopulation, HasOptimizer):
    """Start each solver where the last ended, however it ended.

    Each stage has its own `tol` and `max_steps`. The status is the last stage's, and the
    counters and the history cover all.
    """

    stages: tuple[Solver, ...]

    def __init__(self, *solvers: Solver, stages: tuple[Solver, ...] = ()) -> None:
        flat: list[Solver] = []
        for index, solver in enumerate((*solvers, *stages)):
            if not isinstance(solver, Solver):
                raise TypeError(f"Stage {index} of `Chain` must be a solver, got {solver!r}.")
            flat += solver.stages if isinstance(solver, Chain) else [solver]
        if not flat:
            raise ValueError("`Chain` needs at least one solver.")
        object.__setattr__(self, "stages", tuple(flat))

    @property
    def max_steps(self) -> int | None:  # type: ignore[override]
        """The stages' total; None if one leaves it to the problem."""
        budgets = [stage.max_steps for stage in self.stages]
        return None if None in budgets else sum(budgets)

    def _stages_as(self, kind: type[T]) -> list[T]:
        return [ability(stage, kind) for stage in self.stages]

    def own_starts(self, problem: Any, count: int | None, key: Any) -> PyTree:
        return self._stages_as(HasSearchSpace)[0].own_starts(problem, count, key)

    def start_shapes(self, x0: PyTree, name: str) -> PyTree:
        return self._stages_as(HasSearchSpace)[0].start_shapes(x0, name)

    def restricted(self, problem: Any) -> Any:
        return self._stages_as(HasSearchSpace)[-1].restricted(problem)

    @property
    def is_random(self) -> bool:
        return any(stage.is_random for stage in self._stages_as(HasPopulation))

    def spread_over(self, devices: tuple[Any, ...], is_wanted: bool) -> "Chain | None":
        spread = [stage.spread_over(devices, is_wanted) for stage in self._stages_as(HasPopulation)]
        pairs = zip(spread, self.stages, strict=True)
        return Chain(*(new or old for new, old in pairs)) if any(spread) else None

    @property
    def batch_sizes(self) -> BatchSizes:
        return tuple(size for stage in self._stages_as(HasOptimizer) for size in stage.batch_sizes)

    @property
    def needs_full_precision(self) -> bool:
        return any(stage.needs_full_precision for stage in self._stages_as(HasOptimizer))

    def planned_steps(self, problem: Any) -> int:
        return sum(step_budget(stage, problem) for stage in self.stages)

    def fingerprint(self, x: PyTree) -> jax.Array:
        return jnp.concatenate([stage.fingerprint(x) for stage in self._stages_as(HasOptimizer)])

    def init(self, problem: Any, x0: PyTree, key: jax.Array | None = None) -> ChainState:
        first = self.stages[0].init(problem, x0, stage_key(key, 0))
        later = [
            blank(jax.eval_shape(stage.init, problem, first.x, key)) for stage in self.stages[1:]
        ]
        return self._hand_over(problem, _chain_state(0, (first, *later), key))

    def in_stage(
        self, problem: Any, stage: jax.Array, states: tuple[Any, ...], key: jax.Array | None
    ) -> ChainState:
        """The state of a run whose stages up to `stage` have these `states`."""
        states = tuple(select(i <= stage, own, blank(own)) for i, own in enumerate(states))
        choices = [functools.partial(_chain_state, i, states, key) for i in range(len(states))]
        return self._hand_over(problem, lax.switch(stage, choices))

    def advance(self, problem: Any, state: ChainState) -> ChainState:
        def advanced(index: int, stage: Solver) -> ChainState:
            own = advance(stage, problem, state.states[index])
            return _with_stage(state, index, judged_if(has_halted(own), stage, problem, own))

        return self._hand_over(problem, self._in_present_stage(state, advanced))

    def step(self, problem: Any, state: ChainState) -> ChainState:
        return super().step(problem, self.refreshed(problem, state))

    def refreshed(self, problem: Any, state: ChainState) -> ChainState:
        def refresh(index: int, stage: Solver) -> ChainState:
            own = ability(stage, HasOptimizer).refreshed(problem, state.states[index])
            return _with_stage(state, index, own)

        return self._in_present_stage(state, refresh)

    def model_state(self, state: ChainState) -> PyTree:
        def of(index: int, stage: Solver) -> PyTree:
            return ability(stage, HasOptimizer).model_state(state.states[index])

        return self._in_present_stage(state, of)

    def stopped(self, problem: Any, state: ChainState) -> ChainState:
        def stop(index: int, stage: Solver) -> ChainState:
            last = ability(stage, HasOptimizer).stopped(problem, state.states[index])
            return _with_stage(state, index, last)

        return self._in_present_stage(state, stop)

    def multipliers(self, problem: Any, state: ChainState) -> Multipliers:
        def of(index: int, stage: Solver) -> Multipliers:
            return ability(stage, HasMultipliers).multipliers(problem, state.states[index])

        # A stage without derivatives has none. NaN stands in where the last stage has them.
        last = jax.eval_shape(lambda: of(len(self.stages) - 1, self.stages[-1]))
        unknown = jax.tree.map(lambda leaf: leaf + jnp.nan, blank(last))

        def like_last(index: int, stage: Solver) -> Multipliers:
            found = of(index, stage)
            return found if (found.lower is None) == (last.lower is None) else unknown

        return self._in_present_stage(state, like_last)

    def _in_present_stage(self, state: ChainState, act: Callable[[int, Solver], Any]) -> Any:
        branches = [functools.partial(act, *pair) for pair in enumerate(self.stages)]
        return lax.switch(state.stage, branches)

    def _hand_over(self, problem: Any, state: ChainState) -> ChainState:
        """Start the next stage if the present one has ended, and again if that ends at once."""

        def start(index: int, state: ChainState) -> ChainState:
            key = stage_key(state.key, index)
            carried = ability(self.stages[index - 1], HasOptimizer).model_state(
                state.states[index - 1]
            )
            own = self.stages[index].init(problem.with_model_state(carried), state.x, key)
            return _with_stage(state, index, own)

        for index in range(1, len(self.stages)):
            due = (state.stage == index - 1) & ~is_running(state)
            state = lax.cond(due, functools.partial(start, index), lambda same: same, state)
        return state


def stage_key(key: jax.Array | None, index: int) -> jax.Array | None:
    return None if key is None else jax.random.fold_in(key, index)


def _with_stage(state: ChainState, index: int, new: State) -> ChainState:
    return _chain_state(index, (*state.states[:index], new, *state.states[index + 1 :]), state.key)


def _chain_state(index: int, states: tuple[Any, ...], key: jax.Array | None) -> ChainState:
    fields = common_fields(states[index]) | totals(states)
    return ChainState(**fields, stage=jnp.int32(index), states=states, key=key)


def totals(states: tuple[State, ...]) -> dict[str, Any]:
    return {name: sum(getattr(state, name) for state in states) for name in COUNTERS}


def run_stages(task: Task, run: Callable[[Task], Result], batched: bool) -> Result:
    """`run(task)`, but a chain goes stage by stage, or every lane would pay for them all."""
    if not isinstance(task.solver, Chain):
        return run(task)
    results: list[Result] = []
    onward = task
    for index, stage in enumerate(task.solver.stages):
        fold = functools.partial(stage_key, index=index)
        key = jax.tree.map(jax.vmap(fold) if batched else fold, task.key)
        results.append(last := run(replace(onward, solver=stage, key=key)))
        x, model_state = (last.x, last.model_state)
        if batched:
            x, model_state = Each(x), None if model_state is None else Each(model_state)
        onward = replace(
            task, problem=task.problem.with_model_state(model_state), x0=x, previous=None
        )
    key = next(iter(jax.tree.leaves(task.key)), None)
    return (_join_batches if batched else _join)(tuple(results), key)


@jax.jit
def _join(results: tuple[Result, ...], key: jax.Array | None) -> Result:
    whole = results[0]
    for result in results[1:]:
        history = result.history
        if history is not None and whole.history is not None:
            history = replace(history, num_evals=history.num_evals + whole.num_evals)
            history = join_histories(whole.history, whole.num_steps, history)
        whole = replace(result, history=history, **totals((whole, result)))
    if whole.state is None:
        return whole
    states = tuple(result.state for result in results)
    return replace(whole, state=_chain_state(len(states) - 1, states, key))


_join_batches = jax.jit(jax.vmap(_join))
