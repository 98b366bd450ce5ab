"""The dual active-set method, which a small quadratic program gets first."""

import jax
import numpy as np
import pytest

import jaxopt_lectures as jl
from jaxopt_lectures import Status
from tests.helpers import assert_close, assert_solved, assert_status

COUNT, SIZE = 64, 7


def planted(dtype, active=3, condition=100.0, rank=SIZE):
    """With two equalities, of which one is given twice; a fixed variable; and an absent row."""
    rng = np.random.default_rng(0)
    root = rng.normal(size=(COUNT, SIZE, rank)) * np.geomspace(1, condition, rank) ** 0.5
    P, x = root @ root.mT, rng.normal(size=(COUNT, SIZE))
    A, G = rng.normal(size=(COUNT, 2, SIZE))[:, [0, 1, 1]], rng.normal(size=(COUNT, 12, SIZE))
    z, slack = (rng.uniform(0.1, 2, (COUNT, 12)) * ((np.arange(12) < active) == k) for k in (1, 0))
    slack[:, -1] = np.inf
    lower = x - np.r_[0, 0, np.ones(SIZE - 2)]
    q = np.eye(SIZE)[1] - np.matvec(P, x) - np.vecmat(z, G) - A[:, 0]
    data = P, q, A, np.matvec(A, x), G, np.matvec(G, x) + slack, lower, x + np.r_[0, np.ones(6)]
    *data, lower, upper = (jl.each(own.astype(dtype)) for own in data)
    return jl.QuadraticProgram(*data, bounds=jl.Bounds(lower, upper)), x, z


@pytest.mark.sampled(2)
def test_planted_solutions_take_one_step(precision):
    program, x, z = planted(precision, active=2)
    found, tol = jl.solve(program), 1e-10 if precision == np.float64 else 5e-3
    assert_solved(found, x, tol)
    assert_close(found.multipliers.ineq, z, 10 * tol)
    assert np.mean(found.num_steps == 1) > 0.9


@pytest.mark.parametrize("options", [{"active": 9}, {"condition": 1e12}, {"rank": 4}])
def test_degenerate_programs_are_solved_one_way_or_the_other(options):
    program, x, _ = planted(np.float64, **options)
    assert_solved(jl.solve(program), x, 1e-3)


def test_an_infeasible_program_gets_the_interior_points_certificate():
    found = jl.solve(jl.QuadraticProgram(np.eye(2), np.ones(2), G=[[1, 1], [-1, -1]], h=[1, -2]))
    assert_status(found, Status.INFEASIBLE)
    assert_close(found.multipliers.ineq, np.ones(2), 1e-6)


def test_a_solver_that_is_named_takes_interior_steps():
    def nearest(target, solver=None):
        program = jl.QuadraticProgram(np.eye(3), -target, bounds=jl.Bounds(0, 1))
        return jl.solve(program, solver=solver)

    target = np.array([2, 0.5, -1])
    assert nearest(target).num_steps == 1 < nearest(target, jl.InteriorPoint()).num_steps
    assert_close(jax.jacobian(lambda target: nearest(target).x)(target), np.diag([0.0, 1, 0]))


def test_variables_with_only_bounds_may_have_any_units_in_float32():
    rng = np.random.default_rng(0)
    roots, units = rng.normal(size=(100, 9, 6)), 10 ** rng.uniform(-6, 6, (100, 6))
    P, x = roots.mT @ roots, np.clip(rng.normal(size=(100, 6)), -1, 1)
    q = -np.einsum("kij,kj->ki", P, x) - np.trunc(x)
    P, q, limits = (
        jl.each(own) for own in (P * units[:, None] * units[..., None], q * units, 1 / units)
    )
    with jax.enable_x64(False):
        runs = jl.solve(jl.QuadraticProgram(P, q, bounds=jl.Bounds(jl.each(-1 / units), limits)))
    assert runs.success.all()
    np.testing.assert_allclose(np.asarray(runs.x) * units, x, atol=1e-3)


@pytest.mark.parametrize("highest", [0.25, 1.0])
def test_a_constant_matrix_is_factorised_beforehand_with_or_without_a_fixed_variable(highest):
    P, x = np.array([[2.0, 1, 0], [1, 2, 1], [0, 1, 2]]), np.array([0.25, -1, 0.5])

    @jax.jit
    def solved(q, upper):
        bounds = jl.Bounds(np.array([0.25, -1, -1]), upper)
        return jl.solve(jl.QuadraticProgram(-P, -q, bounds=bounds, maximize=True))

    found = solved(np.array([1, 1, 0]) - P @ x, np.array([highest, 1, 1]))
    assert_solved(found, x, 1e-12)
    assert found.num_steps == 1


def test_a_batch_that_shares_its_matrices_may_differ_in_scale():
    rng = np.random.default_rng(0)
    root, G = rng.normal(size=(SIZE, 9)), rng.normal(size=(12, SIZE))
    x = rng.normal(size=(COUNT, SIZE)) * np.geomspace(1e-6, 1e6, COUNT)[:, None]
    binds, sizes = rng.permuted(np.tile(np.arange(12) < 5, (COUNT, 1)), axis=1), abs(x[:, :1])
    q, h = -x @ root @ root.T - sizes * binds @ G, x @ G.T + sizes * ~binds
    found = jl.solve(jl.QuadraticProgram(root @ root.T, jl.each(q), G=G, h=jl.each(h)))
    assert found.success.all() and np.all(found.num_steps == 1)
    assert_close(found.x / sizes, x / sizes, 1e-8)
