"""Each method follows its textbook formula, worked here in NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lectures as jl
from jaxopt_lectures import Status
from tests.helpers import (
    assert_close,
    assert_solved,
    assert_status,
    iterates,
    quadratic,
    random_quadratic,
    states,
)

MATRIX, CENTRE = random_quadratic(0, 5)
START = np.linspace(-1, 1, 5)
BOWL = jl.Objective(quadratic, (MATRIX, CENTRE))
# Not quadratic, so that formulas which agree on quadratics can be told apart.
PROBLEM = jl.Objective(lambda x: quadratic(x, MATRIX, CENTRE) + jnp.sum(x**4) / 4)


def value(x):
    return quadratic(x, MATRIX, CENTRE) + np.sum(x**4) / 4


def gradient(x):
    return MATRIX @ (x - CENTRE) + x**3


def assert_follows(solver_class, direction, step_size, count=4, **options):
    """`direction(g, moves)` is the formula; each earlier move is a triple (s, y, d)."""
    path, moves = [START], []
    for _ in range(count):
        x = path[-1]
        d = direction(gradient(x), moves) if moves else -gradient(x)
        path.append(x + step_size * d)
        moves.append((path[-1] - x, gradient(path[-1]) - gradient(x), d))
    solver = solver_class(line_search=jl.FixedStep(step_size), max_steps=count, **options)
    assert_close(iterates(PROBLEM, START, solver), np.array(path), 1e-11)


def test_steepest_descent():
    assert_follows(jl.GradientDescent, lambda g, moves: -g, 0.05)


BETAS = {
    "hestenes_stiefel": lambda g, y, d: g @ y / (d @ y),
    "polak_ribiere": lambda g, y, d: g @ y / ((g - y) @ (g - y)),
    "fletcher_reeves": lambda g, y, d: g @ g / ((g - y) @ (g - y)),
    "hager_zhang": lambda g, y, d: (y - 2 * d * (y @ y) / (d @ y)) @ g / (d @ y),
}


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.sampled(2)
def test_conjugate_gradient(beta):
    def direction(g, moves):
        _, y, d = moves[-1]
        new = -g + BETAS[beta](g, y, d) * d
        return new if g @ new < -0.01 * g @ g else -g

    assert_follows(jl.ConjugateGradient, direction, 0.08, count=6, beta=beta)


def test_conjugate_gradient_restarts():
    def direction(g, moves):
        _, y, d = moves[-1]
        return -g + (len(moves) % 2) * BETAS["fletcher_reeves"](g, y, d) * d

    assert_follows(jl.ConjugateGradient, direction, 0.05, beta="fletcher_reeves", restart_every=2)


def test_memoryless_bfgs_and_its_restart():
    def direction(g, moves):
        s, y, _ = moves[-1]
        b = s @ g / (s @ y)
        a = -(1 + y @ y / (s @ y)) * b + y @ g / (s @ y)
        return -g if len(moves) % len(g) == 0 else -g + a * s + b * y

    assert_follows(jl.MemorylessBFGS, direction, 0.05, count=8)


def bfgs_update(h, s, y):
    left = np.eye(len(s)) - np.outer(s, y) / (s @ y)
    return left @ h @ left.T + np.outer(s, s) / (s @ y)


def dfp_update(h, s, y):
    return h + np.outer(s, s) / (s @ y) - np.outer(h @ y, h @ y) / (y @ h @ y)


def inverse_hessian(update, moves, scaled_by):
    s, y, _ = scaled_by
    h = s @ y / (y @ y) * np.eye(len(s))
    for s, y, _ in moves:
        h = update(h, s, y)
    return h


@pytest.mark.parametrize(("method", "update"), [(jl.BFGS, bfgs_update), (jl.DFP, dfp_update)])
def test_dense_quasi_newton(method, update):
    assert_follows(method, lambda g, m: -inverse_hessian(update, m, m[0]) @ g, 0.3, count=6)


@pytest.mark.parametrize("self_scaling", [True, False])
def test_bfgs_enlarges_its_estimate_under_a_wolfe_search(self_scaling):
    run = states(PROBLEM, 20 * START, jl.BFGS(self_scaling=self_scaling, max_steps=16))
    points = np.array([*{int(state.num_iterations): state.x for state in run}.values()])
    moves = zip(np.diff(points, axis=0), np.diff([*map(gradient, points)], axis=0), strict=True)
    h, factors = None, []
    for s, y in moves:
        h = s @ y / (y @ y) * np.eye(len(s)) if h is None else h
        factors.append(s @ y / (y @ h @ y))
        h = bfgs_update(h * np.clip(factors[-1], 1, 2 if self_scaling else 1), s, y)
    assert max(factors) > 2
    assert_close(run[-1].memory, h)


@pytest.mark.parametrize("memory", [1, 3])
def test_lbfgs_keeps_the_last_moves(memory):
    def direction(g, moves):
        return -inverse_hessian(bfgs_update, moves[-memory:], moves[-1]) @ g

    assert_follows(jl.LBFGS, direction, 0.3, count=10, memory=memory)


def test_newton():
    path = [START]
    for _ in range(3):
        x = path[-1]
        path.append(x - np.linalg.solve(MATRIX + np.diag(3 * x**2), gradient(x)))
    assert_close(iterates(PROBLEM, START, jl.Newton(max_steps=3)), np.array(path), 1e-12)


@pytest.mark.parametrize("size", [2, 30])
def test_newton_takes_one_iteration_on_a_convex_quadratic(size):
    for seed, condition in enumerate([1.0, 1e3, 1e6]):
        matrix, centre = random_quadratic(seed, size, condition)
        result = jl.minimize(quadratic, np.full(size, 50.0), jl.Newton(), args=(matrix, centre))
        assert_solved(result, centre)
        assert result.num_iterations == 1


@pytest.mark.parametrize(
    ("method", "options"),
    [(jl.ConjugateGradient, {"beta": beta}) for beta in BETAS]
    + [(method, {}) for method in (jl.MemorylessBFGS, jl.BFGS, jl.DFP)],
)
def test_exact_searches_finish_a_quadratic_in_n_iterations(method, options):
    solver = method(line_search=jl.BisectionSearch(), tol=1e-7, **options)
    result = jl.solve(BOWL, START, solver)
    assert_solved(result, CENTRE)
    assert result.num_iterations == 5


def test_a_fixed_step_is_stable_below_two_over_the_largest_curvature():
    rule = jl.FixedStep(jl.each([0.195, 0.205]))
    runs = jl.solve_batch(BOWL, START, jl.GradientDescent(line_search=rule))
    assert runs.status.tolist() == [Status.CONVERGED, Status.NOT_FINITE]
    assert_close(runs.x[0], CENTRE)
    assert np.all(np.isfinite(runs.x))


def test_the_best_fixed_step_has_the_predicted_rate():
    solver = jl.GradientDescent(line_search=jl.FixedStep(2 / 11), max_steps=60)
    errors = np.linalg.norm(iterates(BOWL, START, solver) - CENTRE, axis=1)
    assert_close(errors[-1] / errors[-2], 9 / 11)


def test_bold_driver():
    x, step_size, path = START, 0.4, [START]
    for _ in range(25):
        trial = x - step_size * gradient(x)
        fell = value(trial) < value(x)
        x, step_size = (trial, step_size * 1.1) if fell else (x, step_size * 0.5)
        path.append(x)
    solver = jl.GradientDescent(line_search=jl.BoldDriver(0.4), max_steps=25)
    found = states(PROBLEM, START, solver)
    assert_close(np.array([state.x for state in found]), np.array(path), 1e-11)
    assert 10 < found[-1].num_iterations < 25


def first_step_length(rule, scale):
    """How far the first search goes on a function of one variable, where it first tries 1."""
    problem = jl.Objective(lambda x, scale: jnp.cosh(x / scale - 1), scale)
    return iterates(problem, 0.0, jl.GradientDescent(line_search=rule, max_steps=60))[1]


@pytest.mark.parametrize(("scale", "expected"), [(20.0, 16.0), (1.2, 1.0), (0.1, 0.125)])
@pytest.mark.sampled(3)
def test_doubling_search(scale, expected):
    assert_close(first_step_length(jl.DoublingSearch(), scale), expected, 1e-12)


@pytest.mark.parametrize("scale", [20.0, 0.1])
def test_bisection_finds_the_minimum_along_the_line(scale):
    assert_close(first_step_length(jl.BisectionSearch(), scale), scale)


@pytest.mark.parametrize(("scale", "expected"), [(20.0, 1.0), (0.1, 0.09)])
def test_backtracking(scale, expected):
    assert_close(first_step_length(jl.BacktrackingSearch(shrink=0.3), scale), expected, 1e-12)


@pytest.mark.parametrize("curvature", [0.9, 0.1])
def test_every_wolfe_step_meets_both_conditions(curvature):
    rule = jl.WolfeSearch(decrease=0.01, curvature=curvature)
    path = iterates(PROBLEM, 10 * START, jl.BFGS(line_search=rule, tol=1e-4))
    assert len(path) > 5
    for x, s in zip(path, np.diff(path, axis=0), strict=False):
        assert value(x + s) <= value(x) + 0.01 * gradient(x) @ s
        assert abs(gradient(x + s) @ s) <= curvature * abs(gradient(x) @ s)


def test_newton_cg_needs_no_dense_hessian():
    centre = np.linspace(-1, 1, 100_000)  # The Hessian would take 75 GiB.

    def fun(x):
        return jnp.sum(jnp.cosh(x - centre)) + jnp.sum(jnp.diff(x - centre) ** 2)

    result = jl.minimize(fun, np.zeros_like(centre), jl.NewtonCG(tol=1e-9))
    assert_status(result, Status.CONVERGED)
    assert_close(result.x, centre)
    assert result.num_iterations < 15
