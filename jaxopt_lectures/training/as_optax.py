"""A line-search solver as an optax transformation."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.flat import FlatView, as_start, start_shapes
from jaxopt_lectures.core.settings import with_standard_settings
from jaxopt_lectures.core.solver import is_running
from jaxopt_lectures.core.status import Status
from jaxopt_lectures.fitting.gauss_newton import GaussNewton
from jaxopt_lectures.fitting.levenberg_marquardt import LevenbergMarquardt
from jaxopt_lectures.problems.objective import Objective
from jaxopt_lectures.pytrees.records import PyTree, spec
from jaxopt_lectures.pytrees.trees import blank, select, when
from jaxopt_lectures.smooth.descent import DescentSolver
from jaxopt_lectures.smooth.state import DescentState
from jaxopt_lectures.training.keywords import keywords_for


class SearchState(NamedTuple):
    """The state of `as_optax`.

    Attributes:
        value: At the parameters handed back, for `optax.value_and_grad_from_state`.
        grad: Likewise.
        status: The solver's. Once it is not `RUNNING` the updates are zero.
        expected: Those parameters.
        leaves: The solver's state, flattened so that `optax.tree.get` finds only one `value`.
    """

    value: jax.Array
    grad: PyTree
    status: jax.Array
    expected: PyTree
    leaves: list[jax.Array]


def as_optax(solver: DescentSolver) -> optax.GradientTransformationExtraArgs:
    """`solver` as a transformation that is called like `optax.lbfgs`.

    `update(grad, state, params, value=value, grad=grad, value_fn=fun)` searches until the solver
    accepts a point, and returns the move there, or zeros if it finds none. If the parameters or
    the function have changed since the last update, it goes on from them with the curvature that
    it has learned. Further keywords go to `value_fn` if it takes them.
    """
    if not isinstance(solver, DescentSolver) or isinstance(
        solver, GaussNewton | LevenbergMarquardt
    ):
        raise TypeError(
            "`solver` must be a smooth solver for scalar functions, such as `LBFGS()`; got "
            f"{solver!r}."
        )

    @with_standard_settings
    def init(params: PyTree) -> SearchState:
        params = as_start(params)
        return SearchState(
            value=jnp.array(jnp.inf, FlatView(params).dtype),
            grad=blank(params),
            status=jnp.int32(Status.RUNNING),
            expected=blank(params),
            leaves=jax.tree.leaves(blank(_outline(solver, params))),
        )

    @with_standard_settings
    def update(
        updates: PyTree,
        state: SearchState,
        params: PyTree = None,
        *,
        value: Any = None,
        value_fn: Callable[..., Any] | None = None,
        **extra: Any,
    ) -> tuple[PyTree, SearchState]:
        if params is None or value is None or value_fn is None:
            raise TypeError(
                "`update` needs `params`, `value` and `value_fn`: call it as "
                "`update(grad, state, params, value=value, grad=grad, value_fn=fun)`."
            )
        keywords = keywords_for(value_fn, {k: v for k, v in extra.items() if k != "grad"})
        problem = Objective(ValueFunction(value_fn, keywords)).staged(start_shapes(params))
        return _update(solver, problem, state, as_start(params), value)

    return optax.GradientTransformationExtraArgs(init, update)


@spec
class ValueFunction:
    """Its value has the dtype that `init` assumed, before any function was known."""

    function: Callable[..., Any]
    keywords: dict[str, Any]

    def __call__(self, params: PyTree) -> jax.Array:
        return jnp.asarray(self.function(params, **self.keywords), FlatView(params).dtype)


def _outline(solver: DescentSolver, params: PyTree) -> DescentState:
    stand_in = Objective(lambda x: jnp.sum(FlatView(x).ravel(x)))
    return jax.eval_shape(functools.partial(solver.init, stand_in), params)


@jax.jit
def _update(
    solver: DescentSolver, problem: Objective, old: SearchState, params: PyTree, value: jax.Array
) -> tuple[PyTree, SearchState]:
    view = FlatView(params)
    state = jax.tree.unflatten(jax.tree.structure(_outline(solver, params)), old.leaves)
    state = replace(state, needs_reset=state.needs_reset | (state.num_evals == 0))
    size = jnp.abs(value) + jnp.sum(jnp.abs(state.gradient * view.ravel(params)))
    unchanged = jnp.all(view.ravel(params) == view.ravel(old.expected))
    unchanged &= jnp.abs(value - old.value) <= tolerances.SAME_VALUE(view.eps) * size
    unchanged &= state.status != Status.MAX_STEPS.value
    state = when(~unchanged, lambda: solver.resumed(problem, state, params), state)

    # `max_steps` limits one update, since the loop is the user's.
    state = lax.while_loop(
        lambda state: is_running(state) & (state.num_iterations == 0),
        functools.partial(solver.step, problem),
        replace(state, num_steps=jnp.int32(0), num_iterations=jnp.int32(0)),
    )
    updates = select(jnp.isfinite(state.value), optax.tree.sub(state.x, params), blank(params))
    return updates, SearchState(
        value=state.value,
        grad=jax.tree.map(jnp.conj, view.unravel(state.gradient)),  # As `jax.grad` has it.
        status=state.status,
        expected=optax.apply_updates(params, updates),
        leaves=jax.tree.leaves(state),
    )
