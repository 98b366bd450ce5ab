"""Each safeguard of the descent step has a problem that is not solved without it."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lectures as jl
from jaxopt_lectures.smooth.planning import TrialPlanner

NO, CONVERGED = np.False_, np.int32(jl.Status.CONVERGED)


def concave_tails(x):
    return jnp.sum(jnp.log1p((x - 1000) ** 2))


def tiny_variable(x):
    return jnp.cosh(1e12 * x[0] - 1) + (x[1] - 1) ** 2


def saddle_on_the_way(x):
    return jnp.exp(x[0]) - 3 * x[0] + (x[1] ** 2 - 1) ** 2


def line_far_from_zero(x):
    u = np.arange(8.0)
    return jnp.mean((x[0] * (1e9 + u) + x[1] - u) ** 2)


# How to remove it; then the function, its least value, and the step rule. All start at zero.
CASES = {
    "recovery from no curvature": (
        (TrialPlanner, "recover", lambda self, plan, *_: plan),
        (concave_tails, 0, jl.BacktrackingSearch()),
    ),
    "finer probe": (
        (TrialPlanner, "_finer_probe", lambda self, plan, *_: (plan, NO)),
        (tiny_variable, 1, jl.WolfeSearch()),
    ),
    "Newton check at a saddle": (
        (TrialPlanner, "after_check_probe", lambda self, plan, *_: (plan, CONVERGED)),
        (saddle_on_the_way, 3 - 3 * np.log(3), jl.WolfeSearch()),
    ),
    "Newton check in a valley": (
        (TrialPlanner, "after_check_probe", lambda self, plan, *_: (plan, CONVERGED)),
        (line_far_from_zero, 0, jl.WolfeSearch()),
    ),
}


def is_solved(fun, least, rule):
    result = jl.minimize(fun, np.zeros(2), jl.BFGS(line_search=rule, max_steps=500))
    return result.status == jl.Status.CONVERGED and abs(result.value - least) < 1e-9


@pytest.mark.parametrize("name", CASES)
def test_a_problem_needs_it(name, request):
    removal, problem = CASES[name]
    assert is_solved(*problem)
    request.getfixturevalue("patch_traced_code")(*removal)
    assert not is_solved(*problem)
