"""A status is true whatever the origin, the units, a constant in the value, or the start."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lectures as jl
from benchmarks import known_answers as known
from benchmarks.known_answers import equations, large, obstacles, programs, smooth
from tests.helpers import assert_close, assert_solved, assert_status, rosenbrock

pytestmark = [pytest.mark.slow, pytest.mark.sampled(1)]
AS_RELEASED = True  # Users' batches run optimised kernels.

CASES = [
    ("BFGS", smooth.lines),
    ("BFGS", smooth.bowls),
    ("BFGS", obstacles.wells),
    ("BFGS", obstacles.noisy_bowls),
    ("BFGS", smooth.flat_bottoms),
    ("LevenbergMarquardt", obstacles.noisy_fits),
    ("SQP", programs.budgets),
    ("Anderson", equations.growth_maps),
    ("Dogleg", equations.systems),
    ("LBFGS", large.hidden_valleys),
    ("LBFGS", smooth.harsh_quadratics),
    ("Newton", smooth.valleys),
    ("Newton", smooth.lines),
    ("NewtonCG", smooth.valleys),
    ("ConjugateGradient", smooth.valleys),
    ("GradientDescent", smooth.bowls),
    ("LevenbergMarquardt", smooth.line_fits),
    ("GaussNewton", smooth.fits),
    ("SQP", programs.constrained),
    ("SQP", smooth.valleys),
    ("SQP", smooth.lines),
    ('SQP(hessian="bfgs")', smooth.harsh_quadratics),
    ("AugmentedLagrangian", programs.constrained),
    ("QuadraticPenalty", programs.constrained),
    ("Barrier", programs.constrained),
    ("Barrier", smooth.valleys),
    ("InteriorPoint", programs.semidefinite_programs),
    ("InteriorPoint", programs.linear_programs),
    ("InteriorPoint", programs.quadratic_programs),
    ("InteriorPoint", programs.infeasible_programs),
]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "family"), CASES)
def test_problems_with_known_answers(name, family, dtype):
    sample = family(7, 32 if family in known.LARGE else 256, dtype)
    right, false = sample.outcomes(known.solve(sample, known.solver_named(name)))
    assert not false.any() and right.mean() >= (0.9 if sample.answer is None else 0.98)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "family"), [("BFGS", obstacles.kinks), ("LevenbergMarquardt", obstacles.kinked_fits)]
)
def test_minima_on_kinks(name, family, dtype):
    """Where two creases meet, a few runs in 10,000 end a little short of the minimum."""
    sample = family(7, 20_000, dtype)
    right, false = sample.outcomes(known.solve(sample, known.solver_named(name)))
    assert false.mean() < 1e-3 and right.mean() >= 0.99


@pytest.mark.sampled(2)
@pytest.mark.parametrize("solver", [jl.GradientDescent(), jl.MemorylessBFGS()])
def test_a_gradient_method_that_creeps_in_unequal_units_arrives(solver):
    root, units = np.random.default_rng(0).normal(size=(8, 6)), np.geomspace(1e-4, 1e4, 6)
    result = jl.minimize(lambda x: jnp.sum((root @ (x / units - 1)) ** 2), np.zeros(6), solver)
    assert result.success and np.allclose(result.x, units, 1e-8, 0)


def test_a_start_of_the_wrong_size_does_not_end_a_fit():
    t = np.linspace(0, 5, 60, dtype="f4")
    y = np.float32(3e-9) * np.exp(-t / 2)
    fit = jl.curve_fit(lambda p, t: p[0] * jnp.exp(-t / p[1]), t, y, np.ones(2, "f4"))
    assert fit.success and np.allclose(fit.x, [3e-9, 2], 1e-3, 0)


def test_a_line_against_times_that_float32_barely_tells_apart():
    t = (1.7e9 + 60 * np.arange(60)).astype("f4")
    y = (20 + np.arange(60) / 20).astype("f4")
    fit = jl.curve_fit(lambda p, t: p[0] + p[1] * t, t, y, np.zeros(2, "f4"))
    assert fit.success and abs(fit.x[1] * 1200 - 1) < 0.1


def test_newton_follows_a_valley_far_from_the_origin():
    start = 3000 + np.float32([-1.2, 1])
    result = jl.minimize(lambda x: rosenbrock(x - 3000), start, jl.Newton())
    assert result.success and result.value < 1e-3


@pytest.mark.sampled(2)
@pytest.mark.parametrize("solver", [jl.SQP(), jl.AugmentedLagrangian()])
def test_a_degenerate_minimum_ends_a_run(solver):
    """Problem 46 of Hock and Schittkowski, toward whose minimum the value falls for ever."""

    def fun(x):
        return (x[0] - x[1]) ** 2 + (x[2] - 1) ** 2 + (x[3] - 1) ** 4 + (x[4] - 1) ** 6

    def eq(x):
        return x[0] ** 2 * x[3] + jnp.sin(x[3] - x[4]) - 1, x[1] + x[2] ** 4 * x[3] ** 2 - 2

    result = jl.minimize(fun, np.array([0.5**0.5, 1.75, 0.5, 2, 2]), solver, eq=eq)
    assert result.success and result.value < 1e-15


def test_sqp_without_second_derivatives_leaves_a_plane_of_symmetry():
    """Problem 33 of Hock and Schittkowski."""
    result = jl.minimize(
        lambda x: (x[0] - 1) * (x[0] - 2) * (x[0] - 3) + x[2],
        np.array([0, 0, 3.0]),
        jl.SQP(hessian="bfgs"),
        ineq=lambda x: jnp.stack([x[0] ** 2 + x[1] ** 2 - x[2] ** 2, 4 - x @ x]),
        bounds=jl.Bounds(0, 5),
    )
    assert result.success and np.allclose(result.x, [0, 2**0.5, 2**0.5])


def test_sqp_reaches_a_cusp_whose_multipliers_are_infinite():
    """Problem 13 of Hock and Schittkowski."""
    result = jl.minimize(
        lambda x: (x[0] - 2) ** 2 + x[1] ** 2,
        np.full(2, -2.0),
        ineq=lambda x: x[1] - (1 - x[0]) ** 3,
        bounds=jl.Bounds(0, np.inf),
    )
    assert np.allclose(result.x, [1, 0]) and result.num_steps < 200


def test_a_saddle_whose_axes_have_no_curvature_is_left():
    def fun(x):
        return x[0] * x[1] + x[0] ** 4 + x[1] ** 4 + jnp.exp(x[2]) - 3 * x[2]

    result = jl.minimize(fun, np.zeros(3))
    assert_status(result, jl.Status.CONVERGED)
    assert_close(result.value, 3 - 3 * np.log(3) - 1 / 8)


def test_limits_that_nearly_agree_are_no_success():
    def limits(x):
        return jnp.stack([1000.5 - x[0], x[0] - 1000, -x[1]])

    assert not jl.minimize(lambda x: x @ x, np.ones(2, "f4"), ineq=limits).success
    agreeing = jl.minimize(lambda x: x @ x, np.ones(2, "f4"), ineq=lambda x: limits(x) - 0.5)
    assert_solved(agreeing, [1000, 0], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [jl.AugmentedLagrangian(), jl.QuadraticPenalty()], ids=repr)
def test_a_ball_far_from_the_origin_is_solved_or_stalls(solver):
    """The nearest point of a disc to a target, where float32 has 16 to 512 numbers across it."""
    rng = np.random.default_rng(1)
    centres = rng.choice([-1, 1], (200, 3)) * 2 ** rng.uniform(15, 20, (200, 1))
    directions = rng.normal(size=(200, 3))
    directions -= directions.mean(axis=1, keepdims=True)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    targets = directions * rng.uniform(1.2, 4, (200, 1)) + rng.normal(size=(200, 1))
    centres, targets = np.float32(centres), np.float32(targets)
    problem = jl.Objective(
        lambda x, centre, target: jnp.sum((x - centre - target) ** 2),
        (jl.each(centres), jl.each(targets)),
        eq=lambda x, centre, _: jnp.sum(x - centre),
        ineq=lambda x, centre, _: jnp.sum((x - centre) ** 2) - 1,
    )
    found = jl.solve_batch(problem, np.zeros(3, "f4"), solver)
    errors = np.linalg.norm(found.x - centres - directions, axis=1)
    rounding = np.finfo(np.float32).eps * np.linalg.norm(centres, axis=1)
    assert found.success.mean() > 0.8 and np.all((errors < 16 * rounding)[found.success])


def test_a_window_that_float32_barely_resolves_is_solved_or_stalls():
    window = jl.Bounds(np.full(3, 1e6, "f4"), np.full(3, 1e6 + 10, "f4"))
    G, h = np.float32([[1, -1, 0], [0, 1, -1]]), np.float32([-2, -3])
    result = jl.solve(jl.LinearProgram(np.float32([1, -1, 0]), G=G, h=h, bounds=window))
    assert abs(result.value + 7) < 0.3 or result.status == jl.Status.STALLED
    assert result.success or "float64" in result.message
