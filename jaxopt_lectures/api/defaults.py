"""The solver that a problem gets when the user names none."""

import functools
from typing import Any

import jaxopt_lectures as jl  # It imports a solver only when that is named.
from jaxopt_lectures.core.each import one_solve
from jaxopt_lectures.core.flat import FlatView
from jaxopt_lectures.core.solver import Solver
from jaxopt_lectures.problems.function_problem import check_function_problem
from jaxopt_lectures.problems.least_squares import SumOfSquares
from jaxopt_lectures.problems.reparametrisation import Reparametrisation
from jaxopt_lectures.pytrees.records import PyTree, is_built_in
from jaxopt_lectures.tracing.staging import full_precision

_SQP_VARIABLES, _SQP_ENTRIES = 500, 2**21  # The latter in the constraints' Jacobian.
_FEW_VARIABLES, _SPARSE = 32, 0.25  # The latter is the share of entries that are stored.


def default_solver(problem: Any, x: PyTree, **options: Any) -> Solver:
    """The first that applies, in the order that docs/choosing.md gives."""
    if family := _family(type(problem)):
        own = {"accelerate": one_solve(problem).is_slow} if family == "EM" else {}
        if family == "InteriorPoint" and getattr(problem, "P", None) is not None and not options:
            own = {"tries_active_set": True}
        return getattr(jl, family)(**own, **options)
    whole, problem = problem, one_solve(problem)
    check_function_problem(
        problem, takes_constraints=True, takes_penalty=True, takes_model_state=True
    )
    problem = problem.with_penalty_as_prior(x)
    if problem.penalty is not None:
        return jl.ProximalGradient(**options)
    reparametrisation, size = Reparametrisation(problem, x), FlatView(x).size
    plain = not (reparametrisation.has_transform or reparametrisation.has_kinks)
    if problem.kkt_sparsity is not None:
        return jl.Barrier(**options)
    if problem.is_constrained:
        name = _constrained_method(whole, x, size) if plain else "AugmentedLagrangian"
        return getattr(jl, name)(**options)
    if problem.has_key or problem.has_model_state:
        steps = options.pop("max_steps", 10_000)
        return jl.Optax(_annealed_adam(steps), epochs=steps, **options)
    if isinstance(problem, SumOfSquares) and reparametrisation.is_gaussian:
        return jl.LevenbergMarquardt(**options)
    from jaxopt_lectures.training.choice import descent_method

    return descent_method(reparametrisation, size, **options)


def _constrained_method(problem: Any, x: PyTree, size: int) -> str:
    """`Barrier` is for a problem that is too large for dense steps to be quick, and has cheap
    sparse ones."""
    from jaxopt_lectures.problems.sparsity.kkt import is_worth_factorising

    with full_precision():
        staged = problem.staged(x, (None,))
    fits_sqp = size <= _SQP_VARIABLES and size * staged.count_constraints() <= _SQP_ENTRIES
    if fits_sqp and size <= _FEW_VARIABLES:
        return "SQP"
    if is_worth_factorising(staged, x, _SPARSE if fits_sqp else 1):
        return "Barrier"
    return "SQP" if fits_sqp else "AugmentedLagrangian"


def _family(kind: type) -> str | None:
    """The name of the solver for a built-in problem that has its own, or for a subclass of one."""
    return getattr(next(filter(is_built_in, kind.__mro__), None), "solver_name", None)


@functools.lru_cache(maxsize=16)  # A new optimiser would compile anew.
def _annealed_adam(steps: int) -> Any:
    import optax

    return optax.adam(optax.cosine_decay_schedule(0.01, max(steps, 1)))
