"""Working sets for a wide linear model whose weights are mostly zero: Johnson and Guestrin (2015).

The method runs on the weights that are not zero and on those nearest to leaving it, with a copy of
their columns. A minimum there is one of the whole problem if the kinks hold all the others.
"""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lectures.core.result import Result
from jaxopt_lectures.core.solver import Method, has_halted, is_running, judged_if
from jaxopt_lectures.core.status import Status, first_that_holds
from jaxopt_lectures.drivers.chain import totals
from jaxopt_lectures.drivers.loop import Task
from jaxopt_lectures.drivers.schedule import Plan
from jaxopt_lectures.problems.flat_problem import FlatProblem
from jaxopt_lectures.problems.function_problem import FunctionProblem
from jaxopt_lectures.problems.least_squares import LeastSquares
from jaxopt_lectures.problems.nonsmooth.penalties import PenaltyPrior
from jaxopt_lectures.problems.objective import Objective
from jaxopt_lectures.problems.prefix import per_leaf
from jaxopt_lectures.problems.priors import Laplace, Prior
from jaxopt_lectures.pytrees.records import PyTree, evolve, spec
from jaxopt_lectures.pytrees.trees import when, with_leaf
from jaxopt_lectures.smooth.state import DescentState
from jaxopt_lectures.tracing.columns import on_columns, rows_of_products
from jaxopt_lectures.training.proximal_gradient import ProximalGradient

_FEWEST_WEIGHTS, _FEWEST_ENTRIES = 256, 2**17  # A smaller matrix is read from a core's own cache.
_REVIEW = 24  # Steps between two looks at the other weights.
_SPARE = 32  # One place in so many must be free for a new set to be worth making.


@spec
class WorkingSet(Method):
    """A step runs `ProximalGradient` on a set of `size` entries of the `leaf` of x with this index,
    for as long as that set will do. It ends `STALLED` if no such set does."""

    leaf: int
    size: int

    @property
    def _method(self) -> ProximalGradient:
        return evolve(ProximalGradient(), tol=self.tol, max_steps=self.max_steps)

    def init(self, problem: FunctionProblem, x0: PyTree, key: Any = None) -> DescentState:
        return self._method.init(problem, x0)

    def advance(self, problem: Any, state: DescentState) -> DescentState:
        method, flat = self._method, FlatProblem(problem, state.x)
        weights = jax.tree.leaves(state.x)[self.leaf]

        def pulls(gradient: jax.Array) -> jax.Array:
            """By how much each weight's slope exceeds what its kink can hold."""
            assert flat.kinks is not None
            excess = jnp.maximum(-gradient - flat.kinks.right, gradient + flat.kinks.left)
            return jax.tree.leaves(flat.view.unravel(excess))[self.leaf]

        # Choose the set.
        ranks = jnp.where(weights != 0, jnp.inf, pulls(state.gradient))
        chosen = jnp.sort(lax.top_k(ranks, self.size)[1])

        def widened(x: PyTree) -> PyTree:
            return with_leaf(x, self.leaf, jnp.zeros_like(weights).at[chosen].set)

        def lacks_weights(gradient: jax.Array) -> jax.Array:
            return ~jnp.all(pulls(gradient).at[chosen].set(0) <= 0)

        def has_room(own: DescentState) -> jax.Array:
            return jnp.sum(jax.tree.leaves(own.x)[self.leaf] == 0) * _SPARE >= self.size

        def narrowed(array: jax.Array) -> jax.Array:
            return array[..., chosen] if jnp.shape(array)[-1:] == weights.shape else array

        function = on_columns(problem.function, state.x, problem.args, self.leaf, chosen)
        narrow = problem.with_function(function, jax.tree.map(narrowed, problem.prior))

        # Minimise over it, until the run ends or a weight outside it would move.
        def is_open(own: DescentState) -> jax.Array:
            return has_halted(own) | is_running(own)

        def lap(carry: tuple[DescentState, jax.Array]) -> tuple[DescentState, jax.Array]:
            own = judged_if(has_halted(carry[0]), method, narrow, carry[0])
            until = own.num_steps + _REVIEW
            own = lax.while_loop(
                lambda own: is_running(own) & (own.num_steps < until),
                functools.partial(method.advance, narrow),
                own,
            )
            is_due = is_open(own) & has_room(own)
            return own, when(is_due, lambda: lacks_weights(flat.gradient(at(own))), is_due)

        def at(own: DescentState) -> jax.Array:
            return flat.vector(widened(own.x))

        start = method.init(narrow, with_leaf(state.x, self.leaf, narrowed))
        start = replace(start, **totals((state, start)))
        own, _ = lax.while_loop(lambda c: is_open(c[0]) & ~c[1], lap, (start, jnp.array(False)))

        # Look at the whole problem.
        whole = method.init(problem, widened(own.x))
        is_lacking, has_ended = lacks_weights(whole.gradient), own.status == Status.CONVERGED.value
        status = first_that_holds(
            (~is_running(whole), whole.status),
            (self.without_tol(lambda: has_ended & ~is_lacking), Status.CONVERGED),
            (own.status == Status.MAX_STEPS.value, Status.MAX_STEPS),
            (~(is_lacking & has_room(own) & (whole.value < state.value)), Status.STALLED),
        )
        return replace(whole, **totals((own, whole)), status=status)


def working_set_for(task: Task) -> WorkingSet | None:
    """For one solve at hand, if its function multiplies a large matrix by weights with kinks, of
    which few are not zero at the start."""
    problem, leaves = task.problem, jax.tree.leaves(task.x0)
    if type(task.solver) is not ProximalGradient or type(problem) not in (LeastSquares, Objective):
        return None
    if not (problem.bounds is problem.transform is problem.penalty is None):
        return None
    leaf = int(np.argmax([np.size(own) for own in leaves]))
    count, prior = np.size(leaves[leaf]), per_leaf("prior", problem.prior, task.x0, Prior)[leaf]
    is_alone = [np.shape(a) for a in leaves if np.shape(a)[-1:] == (count,)] == [(count,)]
    if count < _FEWEST_WEIGHTS or not is_alone or type(prior) not in (Laplace, PenaltyPrior):
        return None
    rows = rows_of_products(problem.function, task.x0, leaf)
    size = min(count // 4, 2 * rows) // 8 * 8  # A lasso keeps no more weights than it has rows.
    if rows * count < _FEWEST_ENTRIES or np.count_nonzero(np.asarray(leaves[leaf])) >= size:
        return None
    return WorkingSet(leaf, size, tol=task.solver.tol, max_steps=task.solver.max_steps)


def run_working_set(solver: WorkingSet, task: Task, plan: Plan) -> Result:
    """If no set will do, the task's own solver goes on. Only then is it compiled."""
    first = replace(plan, may_link=False).run(replace(task, solver=solver, previous=None))
    if int(first.status) in (Status.CONVERGED, Status.MAX_STEPS):
        return first
    rest = evolve(task.solver, max_steps=task.solver.max_steps - int(first.num_steps))
    last = plan.run(replace(task, x0=first.x, solver=rest, previous=None))
    counts = totals((first, last))
    return replace(last, **counts, state=last.state and replace(last.state, **counts))
