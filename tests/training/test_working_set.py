"""Wide linear models with few weights, which are solved on a working set."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lectures as jl
from jaxopt_lectures import Status
from jaxopt_lectures.training import working_set
from tests.helpers import assert_close, assert_solved, assert_status

ROWS, COLUMNS = 160, 1000


def planted(count):
    """X, y and the w that minimises ½‖Xw − y‖² + ‖w‖₁. Neighbouring columns are alike, and each is
    scaled so that the residual pulls it as the optimality conditions ask."""
    rng = np.random.default_rng(count)
    X, residual = rng.normal(size=(ROWS, COLUMNS)), rng.normal(size=ROWS) / 10
    X += np.roll(X, 1, axis=1)
    pulls, w = X.T @ residual, np.zeros(COLUMNS)
    support = np.argsort(-abs(pulls))[:count]
    X /= np.maximum(abs(pulls), abs(pulls[support]).min()) * 1.02
    X[:, support] *= 1.02
    w[support] = np.sign(pulls[support]) * rng.uniform(0.1, 1, count)
    return X, X @ w + residual, w


def residuals(w, X, y):
    return X @ w - y


@pytest.fixture
def runs(monkeypatch):
    """The solver of each run that a working set has had."""
    found, run = [], working_set.run_working_set
    monkeypatch.setattr(working_set, "run_working_set", lambda *a: found.append(a[0]) or run(*a))
    return found


def test_a_planted_lasso_is_solved_cold_and_warm(precision, runs):
    X, y, w = (own.astype(precision) for own in planted(40))
    problem = jl.LeastSquares(residuals, (X, y), penalty=jl.penalties.L1(1.0))
    rough = jl.solve(jl.LeastSquares(residuals, (X, y), penalty=jl.penalties.L1(5.0)), 0 * w)
    for start in (0 * w, rough):
        found = jl.solve(problem, start)
        assert_solved(found, w, 1e-10 if precision == np.float64 else 1e-3)
        assert np.array_equal(found.x != 0, w != 0)
        assert_close(found.value, problem.value(found.x), 1e-4)
    assert len(runs) == 3


def test_a_logistic_model_with_an_intercept_and_a_scale_for_each_weight(runs):
    X, y, _ = planted(10)
    scales = np.linspace(0.1, 0.3, COLUMNS)

    def loss(p):
        return jnp.sum(jax.nn.softplus(-np.sign(y) * (p["w"] @ X.T + p["b"])))

    start, prior = {"b": 0.0, "w": np.zeros(COLUMNS)}, {"b": None, "w": jl.priors.Laplace(scales)}
    found = jl.minimize(loss, start, prior=prior, tol=1e-9)
    slope, w = jax.grad(loss)(found.x), found.x["w"]
    assert runs and found.success and abs(slope["b"]) < 1e-9 and np.any(w)
    assert_close(
        slope["w"], np.where(w, -np.sign(w), np.clip(slope["w"] * scales, -1, 1)) / scales, 1e-8
    )


def test_too_many_weights_for_a_set_are_left_to_the_whole_problem(runs):
    X, y, _ = planted(10)
    penalty = jl.penalties.ElasticNet(1e-3, 10.0)
    found = jl.least_squares(residuals, np.zeros(COLUMNS), args=(X, y), penalty=penalty)
    pull = X.T @ (y - X @ found.x)
    assert_solved(found, np.sign(pull) * np.maximum(abs(pull) - 1e-3, 0) / 10, 1e-9)
    assert np.count_nonzero(found.x) > runs[0].size


def test_a_nan_in_a_column_that_is_not_in_use_is_found():
    X, y, w = planted(10)
    X[0, np.flatnonzero(w == 0)[-1]] = np.nan
    found = jl.least_squares(residuals, w, args=(X, y), penalty=jl.penalties.L1(1.0))
    assert_status(found, Status.NOT_FINITE)


def test_a_matrix_that_depends_on_x_is_not_copied(runs):
    X, y, w = planted(10)

    def scaled(p):
        return jnp.append((X * p[0]) @ p[1] - y, 1e6 * (p[0] - 1))

    found = jl.least_squares(scaled, (2.0, 0 * w), penalty=(None, jl.penalties.L1(1.0)), tol=1e-3)
    assert not runs
    assert_close(found.x[1], w, 1e-2)


@pytest.mark.parametrize("condition", [1, 1e5])
def test_the_derivative_of_a_lasso_is_that_of_a_fit_on_its_support(condition):
    rng = np.random.default_rng(0)
    turn = np.linalg.qr(rng.normal(size=(80, 80)))[0]
    X, y = (
        rng.normal(size=(120, 80)) * np.geomspace(1, condition**0.5, 80) @ turn,
        rng.normal(size=120),
    )

    def lasso(y):
        return jl.least_squares(
            residuals, np.zeros(80), args=(X, y), penalty=jl.penalties.L1(2.0)
        ).x

    w, change = jax.jit(lambda y: jax.jvp(lasso, (y,), (y**2,)))(y)
    kept = np.asarray(w) != 0
    assert 0 < kept.sum() < 80 and not np.any(change[~kept])
    assert_close(change[kept], np.linalg.lstsq(X[:, kept], y**2)[0], 1e-8)


@pytest.mark.parametrize("solver", [None, jl.ProximalGradient()])
def test_weights_that_reach_zero_are_not_taken_for_noise(solver):
    """With nearly as many weights as rows, many lie within a probe's length of their kinks."""
    for seed in range(48, 54):
        rng = np.random.default_rng(seed)
        rng.normal(size=(ROWS, COLUMNS))
        X = rng.lognormal(size=(ROWS, COLUMNS)) * 10 ** rng.uniform(-1, 2, COLUMNS)
        y = X[:, rng.choice(COLUMNS, 15)] @ rng.normal(size=15) + rng.normal(size=ROWS)
        weight = abs(X.T @ y).max() * 10 ** rng.uniform(-5, -1)
        problem = jl.LeastSquares(residuals, (X, y), penalty=jl.penalties.L1(weight))
        found = jl.solve(problem, np.zeros(COLUMNS), solver)
        pull = X.T @ (y - X @ found.x) / weight
        assert found.success
        assert_close(pull, np.where(found.x, np.sign(found.x), np.clip(pull, -1, 1)), 1e-5)
