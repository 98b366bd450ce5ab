"""A wrong call raises an error that names its cause."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lectures as jl
from tests.helpers import bowl

X = np.zeros(2)
PROBLEM = jl.Objective(bowl)

WRONG = [
    (lambda: jl.minimize(lambda x: x, X), "`fun` must return a scalar, but it returned an array"),
    (lambda: jl.minimize(lambda x: (x[0], x), X), "pass `has_aux=True`"),
    (lambda: jl.minimize(lambda x: None, X), "`fun` must return a scalar, but it returned None"),
    (lambda: jl.minimize(lambda x: x[0] * 1j, X), "`fun` must return a real"),
    (lambda: jl.minimize(jnp.argmax, X), "`fun` must return a real"),
    (lambda: jl.minimize(bowl, X, has_aux=True), "`fun` must return a pair"),
    (lambda: jl.minimize(3.0, X), "`fun` must be a function"),
    (lambda: jl.minimize(bowl, {"w": X, "name": "a"}), "`x0['name']` must be a number"),
    (lambda: jl.minimize(bowl, np.array(["a", "b"])), "`x0` must be a number"),
    (lambda: jl.minimize(bowl, {}), "`x0` holds no numbers"),
    (lambda: jl.minimize(bowl, X, jl.BFGS), "`solver` must be a solver object"),
    (lambda: jl.minimize(bowl, X, "BFGS"), "`solver` must be a solver object"),
    (lambda: jl.minimize(bowl, X, jl.BFGS(), tol=1e-3), "`tol` is for the default solver"),
    (lambda: jl.minimize(bowl, X, tolerance=1e-3), "tolerance"),
    (lambda: jl.minimize(bowl, X, history="all"), "`history` must be"),
    (lambda: jl.minimize(bowl, X, autodiff="backward"), "`autodiff` must be one of"),
    (lambda: jl.minimize(bowl, X, tol=np.ones(2)), "`solver.tol` must be a scalar"),
    (lambda: jl.minimize(bowl, np.zeros(10**5), jl.BFGS()), "Use `LBFGS`"),
    (lambda: jl.minimize(bowl, np.zeros(10**5), jl.Newton()), "Use `NewtonCG`"),
    (lambda: jl.solve(bowl, X), "Wrap a function as `Objective(fun)`"),
    (lambda: jl.solve(PROBLEM), "`x0` is needed"),
    (lambda: jl.solve(PROBLEM, jl.each(np.eye(2))), "call `solve_batch`"),
    (lambda: jl.BFGS().init(PROBLEM, ["a"]), "`x0[0]` must be a number"),
    (lambda: jl.BFGS().init(bowl, X), "Wrap a function as `Objective(fun)`"),
    (lambda: jl.solve_batch(PROBLEM, X), "wrap `x0`"),
    (lambda: jl.solve_batch(PROBLEM, jl.each(np.zeros((0, 2)))), "first axis of `x0` has length 0"),
    (lambda: jl.solve_batch(PROBLEM, jl.each(1.0)), "`x0` must be an array with one entry"),
    (lambda: jl.solve_batch(PROBLEM, jl.each(np.eye(2)), lanes=0), "`lanes` must be at least 1"),
    (
        lambda: jl.solve_batch(jl.Objective(bowl, (jl.each(np.ones(3)),)), jl.each(np.eye(2))),
        "`problem.args[0]` has 3, `x0` has 2",
    ),
    (lambda: jl.multistart(PROBLEM, {"a": X, "b": np.ones(3)}), "`starts['b']` has 3"),
    (lambda: jl.multistart(PROBLEM, []), "The batch is empty"),
    (lambda: jl.multistart(PROBLEM, {"a": X, "b": "text"}), "`starts['b']` must be an array"),
    (lambda: jl.multistart(PROBLEM, 10), "`starts` cannot be the count 10"),
    (lambda: jl.BFGS(tol=-1.0), "`tol` must lie in [0, inf)"),
    (lambda: jl.BFGS(tol=float("nan")), "`tol` must lie in"),
    (lambda: jl.BFGS(max_steps=1e3), "`max_steps` must be a Python int"),
    (lambda: jl.BFGS(line_search="wolfe"), "`line_search` must be a step rule"),
    (lambda: jl.LBFGS(memory=0), "`memory` must be at least 1"),
    (lambda: jl.ConjugateGradient(beta="dai_yuan"), "`beta` must be one of"),
    (lambda: jl.FixedStep(0.0), "`step_size` must lie in (0, inf)"),
    (lambda: jl.BoldDriver(0.1, shrink=1.5), "`shrink` must lie in (0, 1)"),
    (lambda: jl.WolfeSearch(decrease=0.3, curvature=0.2), "`curvature` must lie in (0.3, 1)"),
    (lambda: jl.Chain(), "at least one solver"),
    (lambda: jl.Chain(jl.BFGS(), bowl), "Stage 1 of `Chain`"),
]


@pytest.mark.parametrize(("call", "message"), WRONG, ids=[message for _, message in WRONG])
def test_wrong_call(call, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        call()
