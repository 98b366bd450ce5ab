"""Second-order and exponential cones, by themselves and through CVXPY."""

import subprocess
import sys

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxopt_lectures as jl
from jaxopt_lectures import Status
from jaxopt_lectures.cones import Exponential, Nonnegative, SecondOrder, Semidefinite
from jaxopt_lectures.conic import program as conic_program
from tests.conic.clarabel_peer import assert_agrees_with_clarabel
from tests.helpers import assert_close, assert_solved

pytestmark = pytest.mark.slow

CONES = [
    SecondOrder(3),
    Exponential(),
    Nonnegative(2),
    SecondOrder(3),
    Exponential(),
    Semidefinite(2),
    SecondOrder(3),
    Exponential(),
]
# A slack and a multiplier for each: on the boundary, inside, and at the apex.
SLACK = np.r_[5, 3, 4, 1, 1, np.e, 0, 1, 2, 1, 0, -1, 1, 1, 1, 1, 1, 1, np.zeros(6)]
DUAL = np.r_[1, -0.6, -0.8, -1, 0, 1 / np.e, 2, 0, np.zeros(6), 1, -1, -1, 1, 2, 1, 0, -1, 1, 1]
X, G = np.linspace(-1, 1, 14), np.random.default_rng(0).normal(size=(24, 14))
G[15] = G[16]
Q, H = -X - G.T @ DUAL, G @ X + SLACK


@pytest.mark.sampled(4)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("linear_solver", ["dense", "sparse"])
def test_a_planted_solution_and_its_derivative(linear_solver, dtype, patch_traced_code):
    patch_traced_code(conic_program, "choose_linear_solver", lambda *_, **__: linear_solver)

    def end(shift):
        rows = scipy.sparse.csr_array(G.astype(dtype))
        found = jl.solve(
            jl.ConeProgram(
                np.eye(14, dtype=dtype),
                (Q + shift).astype(dtype),
                rows,
                (H + shift * np.cos(np.arange(24))).astype(dtype),
                CONES,
            )
        )
        return jnp.sum(jnp.sin(found.x)), found

    function, tol = (
        jax.jit(jax.value_and_grad(end, has_aux=True)),
        1e-5 if dtype == np.float64 else 2e-2,
    )
    (_, found), slope = function(0.0)
    assert_solved(found, X, tol)
    assert_close(found.multipliers.ineq, DUAL, 5 * tol)
    if dtype == np.float64:
        assert_close(slope, (function(1e-3)[0][0] - function(-1e-3)[0][0]) / 2e-3, 5e-3)
    else:
        assert np.isfinite(slope)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("linear_solver", ["dense", "sparse"])
@pytest.mark.parametrize("cone", [SecondOrder(3), Exponential()])
def test_certificates(cone, linear_solver):
    """The last entry of an exponential triple, and the first of the other, cannot be negative."""
    height = np.eye(3)[0 if isinstance(cone, SecondOrder) else 2]
    program = jl.ConeProgram(
        None,
        jl.each(np.stack([height, -height])),
        np.vstack([-np.eye(3), height]),
        jl.each([[0, 0, 0, -1.0], [0, 0, 0, np.inf]]),
        [cone, Nonnegative(1)],
    )
    found = jl.solve_batch(program, solver=jl.InteriorPoint(linear_solver=linear_solver))
    assert found.status.tolist() == [Status.INFEASIBLE, Status.UNBOUNDED]
    assert_close(found.multipliers.ineq[0], np.append(height, 1), 1e-6)
    assert found.x[1] @ height > 0


def test_a_large_exponential_is_no_certificate():
    x = cp.Variable(8)
    for problem, value in [
        (cp.Problem(cp.Minimize(cp.sum(cp.exp(x))), [x >= 30]), 8 * np.exp(30)),
        (cp.Problem(cp.Maximize(cp.sum(cp.entr(x) + 30 * x))), 8 * np.exp(29)),
        (cp.Problem(cp.Minimize(cp.sum(cp.exp(x))), [cp.sum(x) <= 3, x >= 1]), np.inf),
    ]:
        assert problem.solve(solver=jl.CvxpySolver()) == pytest.approx(value, 1e-6)


def test_wrong_cones():
    with pytest.raises(ValueError, match="take 4 rows, but `G` has 3"):
        jl.solve(jl.ConeProgram(None, np.ones(3), np.eye(3), np.ones(3), [Semidefinite(2)]))
    with pytest.raises(TypeError, match="list of objects"):
        jl.ConeProgram(None, np.ones(3), np.eye(3), np.ones(3), [Exponential])


RNG = np.random.default_rng(0)
A, B, S = RNG.normal(size=(40, 8)), RNG.normal(size=40), np.cov(RNG.normal(size=(3, 9)))
x, long, M = cp.Variable(8), cp.Variable(300), cp.Variable((3, 3), symmetric=True)
SIGNAL = np.sign(np.sin(np.arange(300) / 20)) + RNG.normal(0, 0.3, 300)
MODELS = {
    "lp": (cp.norm1(A @ x - B), [cp.sum(x) == 1, x >= -0.1]),
    "lasso": (cp.sum_squares(A @ x - B) + 5 * cp.norm1(x), []),
    "portfolio": (-B[:8] @ x, [cp.norm(A @ x) <= 3, cp.sum(x) == 1, x >= 0]),
    "logistic": (cp.sum(cp.logistic(cp.multiply(np.sign(B), A @ x))) + cp.sum_squares(x), []),
    "entropy": (-cp.sum(cp.entr(long)), [cp.sum(long) == 1, SIGNAL @ long == 0.5]),
    "log_sum_exp": (cp.log_sum_exp(A @ x + B) + cp.norm(x, 3), [x[0] >= 0.5]),
    "denoising": (cp.norm(long - SIGNAL) + cp.tv(long) / 5, [long <= 0.9]),
    "geometric mean": (-cp.geo_mean(x), [np.abs(A) @ x <= 1]),
    "log_det": (cp.trace(S @ M) - cp.log_det(M), [M[0, 1] == 0]),
    "eigenvalue": (cp.norm(M - S + np.eye(3), "fro"), [M >> 0, cp.trace(M) == 1]),
    "infeasible": (cp.sum(x), [cp.norm(x) <= 1, cp.exp(x[0]) <= 0.1]),
    "unbounded": (-cp.sum(cp.sqrt(x)) - x[0], []),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", MODELS)
def test_cvxpy_gets_what_clarabel_gives(name):
    assert_agrees_with_clarabel(*MODELS[name])


def test_cvxpy_passes_options_refuses_integers_and_is_not_imported_unasked():
    problem = cp.Problem(cp.Minimize(MODELS["lp"][0]))
    with pytest.warns(UserWarning, match="inaccurate"):
        problem.solve(solver=jl.CvxpySolver(), max_steps=1)
    assert problem.status == "user_limit" and problem.solver_stats.num_iters == 1
    with pytest.raises(cp.SolverError, match="integer"):
        cp.Problem(cp.Minimize(cp.abs(cp.Variable(integer=True)))).solve(solver=jl.CvxpySolver())
    code = "import sys; from jaxopt_lectures import *; assert 'cvxpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
