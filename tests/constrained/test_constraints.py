"""Nonlinear constraints: answers, multipliers, statuses and wrong calls, for every method."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lectures as jl
from benchmarks.constrained import HS71, HS71_VALUE
from jaxopt_lectures import Status
from tests.helpers import assert_close, assert_solved, assert_status

INF = np.inf
METHODS = {
    "SQP": (jl.SQP(), 1e-9),
    "AugmentedLagrangian": (jl.AugmentedLagrangian(), 1e-7),
    "QuadraticPenalty": (jl.QuadraticPenalty(), 1e-5),
    "SQP with BFGS": (jl.SQP(hessian="bfgs"), 1e-7),
    "Barrier": (jl.Barrier(), 1e-9),
    "Barrier with L-BFGS": (jl.Barrier(hessian="lbfgs"), 1e-7),
}


@pytest.fixture(params=METHODS, scope="module")
def method(request):
    return METHODS[request.param]


def quadric(x, coefficients):
    """xᵀQx/2 + aᵀx + b, for each Q, a and b."""
    Q, a, b = coefficients
    return (Q @ x / 2 + a) @ x + b


def cost(x, f, eq, ineq, lower, upper):
    return jnp.where(jnp.all((lower <= x) & (x <= upper)), quadric(x, f), jnp.nan)


def equalities(x, f, eq, *_):
    return quadric(x, eq)


def inequalities(x, f, eq, ineq, *_):
    return {"rows": quadric(x, ineq)}


def solve(solver, start, f, eq=(), ineq=(), lower=-INF, upper=INF, dtype=np.float64):
    """In three variables, with two rows of each kind, so that all share a compiled program."""

    def full(Q, a, b):
        Q = np.array(Q, dtype)
        Q = Q if Q.ndim == 2 else Q * np.eye(3, dtype=dtype)
        return Q, np.broadcast_to(a, 3).astype(dtype), dtype(b)

    def stacked(rows, idle):
        return tuple(
            map(np.stack, zip(*(full(*row) for row in [*rows, idle, idle][:2]), strict=True))
        )

    box = [np.broadcast_to(side, 3).astype(dtype) for side in (lower, upper)]
    args = (full(*f), stacked(eq, (0, 0, 0)), stacked(ineq, (0, 0, -1)), *box)
    problem = jl.Objective(cost, args, eq=equalities, ineq=inequalities, bounds=jl.Bounds(*box))
    return jl.solve(problem, np.array(start, dtype), solver)


NORM, SPHERE = (2, 0, 0), (2, 0, -1)


@pytest.mark.sampled(2)
def test_the_worked_lagrange_example(method):
    solver, tol = method
    rng = np.random.default_rng(0)
    root, b, C = rng.normal(size=(3, 3)), rng.normal(size=3), rng.normal(size=(3, 2))
    A = root @ root.T + np.eye(3)
    multipliers = -np.linalg.solve(C.T @ A @ C, C.T @ A @ b)
    result = solve(solver, [1, 1, 1], (np.linalg.inv(A), -b, 0), [(0, row, 0) for row in C.T])
    assert_solved(result, A @ b + A @ C @ multipliers, tol)
    assert_close(result.multipliers.eq, -multipliers, tol)
    assert result.constraint_violation < tol and not result.multipliers.ineq["rows"].any()


def test_redundant_equalities(method):
    solver, tol = method
    agree, differ = (solve(solver, [2, 0, 0], NORM, [(0, 1, -3), (0, 2, -r)]) for r in (6, 7))
    assert_solved(agree, [1, 1, 1], tol)
    assert_close(agree.multipliers.eq @ np.array([1, 2]), -2, tol)
    assert_status(differ, Status.INFEASIBLE)
    assert 0.3 < differ.constraint_violation < 0.6


@pytest.mark.parametrize(
    ("f", "c", "x"),
    [(1, 1, 1), (1e-8, 1e6, 1), (1e12, 1e-6, 1), (1, 1, 1e5), (1, 1, 1e-5), (1, 1, [1e-3, 1, 1e3])],
)
def test_units_do_not_matter(method, f, c, x):
    """The least of −x − y + z on the unit ball with z ≥ 0, in other units."""
    (solver, tol), x = method, np.broadcast_to(x, 3).astype(float)
    slope, ball = f * np.array([-1, -1, 1]) / x, (2 * c / x**2, 0, -c)
    result = solve(solver, [3, -2, 1] * x, (0, slope, 0), ineq=[ball], lower=[-INF, -INF, 0])
    assert_status(result, Status.CONVERGED)
    m = result.multipliers
    found = result.x / x, m.ineq["rows"] * c / f, m.lower * x / f
    assert_close(np.concatenate(found), np.array([1, 1, 0, 1, 0, 0, 0, 2**0.5]) / 2**0.5, 10 * tol)


@pytest.mark.parametrize(
    ("problem", "status"),
    [
        ({"f": NORM, "eq": [(2, 0, 1)]}, Status.INFEASIBLE),
        ({"f": (0, 1, 0), "ineq": [SPHERE, (0, [-1, 0, 0], 2)]}, Status.INFEASIBLE),
        ({"f": NORM, "eq": [SPHERE], "lower": 1}, Status.INFEASIBLE),
        ({"f": (0, 1, 0), "ineq": [([2, 2, 0], 0, -1)]}, Status.UNBOUNDED),
        ({"f": (0, 1, 0), "eq": [(0, [1, -1, 0], -1)]}, Status.UNBOUNDED),
        ({"f": NORM, "eq": [(0, 1, np.nan)]}, Status.NOT_FINITE),
    ],
)
def test_no_solution(method, problem, status):
    result = solve(method[0], [0.5, 2, -1], **problem)
    assert_status(result, status)
    assert np.all(np.isfinite(result.x))


@pytest.mark.parametrize(
    ("problem", "value"),
    [
        ({"f": ([2, 4, 6], 0, 0), "eq": [SPHERE]}, 1),  # Every gradient is zero at the start.
        ({"f": (0, [0, 0, 1], 0), "eq": [SPHERE, (2, [-2, 0, 0], 0)]}, -(0.75**0.5)),
        ({"f": (2e-16, 0, 0), "ineq": [(0, [-1, 0, 0], 1e8)]}, 1),  # Far away.
        ({"f": (2e18, -4e9, 0), "ineq": [(2e18, 0, -3)]}, -9),  # Tiny, which zero does not show.
        ({"f": ([2e8, 2, 2e-8], [-4e4, -2, -6e-4], 14), "eq": [(0, [1e4, 1, 1e-4], -1)]}, 25 / 3),
        ({"f": (0, 0, 5), "eq": [SPHERE], "lower": 0.5}, 5),  # Nothing to minimise.
        ({"f": (2, -2, 3), "ineq": [(0, 1, -3), (0, -1, 3)]}, 0),  # Touching, and no interior.
    ],
)
def test_hard_starts(method, problem, value):
    solver, tol = method
    result = solve(solver, [0, 0, 0], **problem)
    assert_status(result, Status.CONVERGED)
    assert_close(result.value, value, 10 * tol)


def test_sqp_leaves_a_saddle():
    result = solve(jl.SQP(), [0, 0, 0], ([[0, -1, 0], [-1, 0, 0], [0, 0, 1]], 0, 0), ineq=[SPHERE])
    assert_close(result.value, -0.5)


@pytest.mark.parametrize("rate", [1.0, 3.0])
def test_an_objective_that_plunges_outside_the_constraints(rate):
    problem = jl.Objective(lambda x, rate: -jnp.exp(rate * x), rate, ineq=lambda x, _: x - 2)
    assert_solved(jl.solve(problem, 0.0, jl.AugmentedLagrangian()), 2.0)


def test_random_problems_end_at_kkt_points(method):
    solver, tol = method
    for seed in range(24):
        rng = np.random.default_rng(seed)
        inside, shapes, slopes = (
            rng.normal(size=3),
            rng.normal(size=(3, 3, 3)),
            rng.normal(size=(3, 3)),
        )
        f, eq, ineq = [(Q + Q.T, a, 0) for Q, a in zip(shapes, slopes, strict=True)]
        eq, ineq = (0, eq[1], -eq[1] @ inside), (ineq[0] @ ineq[0], ineq[1], 0)
        ineq = (*ineq[:2], -quadric(inside, ineq) - 1)
        result = solve(solver, 3 * rng.normal(size=3), f, [eq], [ineq], inside - 1, inside + 2)
        x, m = np.asarray(result.x), result.multipliers
        (price, _), (push, _) = m.eq, m.ineq["rows"]
        slope = f[0] @ x + f[1] + price * eq[1] + push * (ineq[0] @ x + ineq[1]) - m.lower + m.upper
        slacks = push * quadric(x, ineq), m.lower @ (x - inside + 1), m.upper @ (x - inside - 2)
        assert_status(result, Status.CONVERGED)
        assert_close(np.append(slope, [*slacks, result.constraint_violation]), 0, 30 * tol)
        assert push >= 0


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", METHODS)
def test_float32(name):
    with jax.enable_x64(False):
        result = solve(METHODS[name][0], [3, -2, 1], (0, -1, 0), [SPHERE], dtype=np.float32)
    assert_solved(result, [3**-0.5] * 3, 2e-3 if name == "QuadraticPenalty" else 1e-4)
    assert result.x.dtype == result.multipliers.eq.dtype == np.float32


def test_scales_far_apart_bring_no_false_success_in_float32():
    """The point of the unit sphere that is nearest to (1, 2, 2), in other units."""
    centre, solved = np.array([1.0, 2, 2]), 0
    for x in 10 ** np.random.default_rng(0).uniform(-5, 0, (20, 3)):
        f, sphere = (2 / x**2, -2 * centre / x, 0), (2 / x**2, 0, -1)
        with jax.enable_x64(False):
            result = solve(jl.AugmentedLagrangian(), [3, -2, 1] * x, f, [sphere], dtype=np.float32)
        assert not result.success or np.allclose(result.x / x, centre / 3, atol=0.02)
        solved += int(result.success)
    assert solved >= 15


def test_multistart_prefers_feasible_runs():
    starts = np.array([[1.0, 1, 1, 1], [1, 5, 5, 1]])
    best = jl.multistart(HS71, starts, jl.SQP(max_steps=jl.solve(HS71, starts[1]).num_steps.item()))
    assert best.best_index == 1 and best.runs.value[0] != best.value
    assert_close(best.value, HS71_VALUE)


def test_a_finite_sum_with_a_prior_and_a_transform():
    """The chances of three faces, given that the first two are alike: the default is not SQP."""
    rolls = np.repeat(np.arange(3), [5, 1, 4])
    problem = jl.FiniteSum(
        lambda p, roll: -jnp.log(p[roll]),
        rolls,
        eq=lambda p: p[0] - p[1],
        prior=jl.priors.Dirichlet(3.0),
    )
    result = jl.solve(problem, np.array([0.6, 0.3, 0.1]))
    assert_solved(result, [5 / 16, 5 / 16, 6 / 16])
    assert_close(result.value, problem.value(result.x), 1e-12)


def on_the_ball(p, size=2):
    """The point of the ball of radius p₀, with x₀ ≥ p₁, that is nearest to (0, 3, 0, …)."""
    target, lower = 3 * np.eye(size)[1], jnp.full(size, -INF).at[0].set(p[1])
    result = jl.least_squares(
        lambda x: x - target,
        np.ones(size),
        ineq=lambda x: jnp.stack([x @ x - p[0] ** 2, x[1] - 10]),
        bounds=jl.Bounds(lower, None),
    )
    m = result.multipliers
    return jnp.stack([*result.x[:2], result.value, *m.ineq, m.lower[0]])


def on_the_ball_by_hand(p):
    x, y = p[1], jnp.sqrt(p[0] ** 2 - p[1] ** 2)
    price = (3 - y) / (2 * y)
    return jnp.stack([x, y, (x**2 + (y - 3) ** 2) / 2, price, 0, x * (1 + 2 * price)])


@pytest.mark.parametrize(
    ("derivative", "size"),
    [
        (jax.jacrev, 2),
        (jax.jacfwd, 600),  # Without a matrix, by `AugmentedLagrangian`.
        pytest.param(jax.hessian, 2, marks=pytest.mark.exhaustive),
    ],
)
def test_derivatives(derivative, size):
    p = np.array([2.0, 1.0])
    found = jax.jit(derivative(lambda p: on_the_ball(p, size)))(p)
    assert_close(found, jax.jit(derivative(on_the_ball_by_hand))(p), 1e-6)


def circle(x):
    return x @ x - 1


CIRCLE = jl.LeastSquares(lambda x: x - 2, eq=circle)
X = np.ones(2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jl.solve(CIRCLE, X, jl.BFGS()), "`SQP`"),
        (lambda: jl.solve(CIRCLE, X, jl.LevenbergMarquardt()), "`SQP`"),
        (lambda: jl.laplace(CIRCLE, X), "take none"),
        (lambda: jl.Objective(circle, eq=[circle]), "one function"),
        (lambda: jl.minimize(circle, X, ineq=lambda x: x > 0), "return a − b"),
        (lambda: jl.minimize(circle, X, ineq=lambda x: None), "returned None"),
        (lambda: jl.minimize(lambda x, key: x @ x, X, eq=circle, has_key=True), "has_key"),
        (lambda: jl.SQP(hessian="newton"), "must be one of"),
        (lambda: jl.AugmentedLagrangian(jl.SQP()), "smooth solver"),
        (lambda: jl.minimize(circle, np.ones(30_000), jl.SQP()), "GiB.*`AugmentedLagrangian`"),
        (
            lambda: jl.minimize(circle, X, jl.SQP(), transform=jl.transforms.Positive()),
            "`AugmentedLagrangian`",
        ),
    ],
)
def test_wrong_calls(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_raised_penalty_does_not_throw_the_run_into_another_basin():
    """Hock and Schittkowski's problems 7 and 37 are also stationary at (0, −√3) and at zero."""
    hs7 = jl.Objective(
        lambda x: jnp.log1p(x[0] ** 2) - x[1], eq=lambda x: (1 + x[0] ** 2) ** 2 + x[1] ** 2 - 4
    )
    hs37 = jl.Objective(
        lambda x: -jnp.prod(x),
        bounds=jl.Bounds(0, 42),
        ineq=lambda x: x[0] + 2 * x[1] + 2 * x[2] - 72,
    )
    assert_solved(jl.solve(hs7, np.full(2, 2.0), jl.QuadraticPenalty()), [0, 3**0.5], 1e-5)
    assert_solved(jl.solve(hs37, np.full(3, 10.0), jl.QuadraticPenalty()), [24, 12, 12], 1e-5)


@pytest.mark.parametrize(
    ("solver", "dtype"),
    [(jl.SQP(), np.float64), (jl.SQP(), np.float32), (jl.AugmentedLagrangian(), np.float64)],
)
@pytest.mark.sampled(3)
def test_the_can_of_least_area_from_any_start(solver, dtype):
    """With no radius its area vanishes, and so does its volume's slope: a trap for every method."""
    volume, starts = 330e-6, 10 ** np.random.default_rng(0).uniform(-3, 1, (1000, 2))
    problem = jl.Objective(
        lambda x: 2 * np.pi * x[0] * (x[0] + x[1]),
        eq=lambda x: np.pi * x[0] ** 2 * x[1] - volume,
        bounds=jl.Bounds(0, None),
    )
    with jax.enable_x64(dtype == np.float64):
        runs = jl.solve_batch(problem, jl.each(starts), solver)
    best = (volume / (2 * np.pi)) ** (1 / 3) * np.array([1, 2])
    is_right = np.all(np.abs(np.asarray(runs.x) / best - 1) < 1e-3, axis=1)
    assert np.all(np.where(runs.success, is_right, runs.status == Status.STALLED))
    assert np.mean(runs.success) > (0.995 if dtype == np.float64 else 0.98)
