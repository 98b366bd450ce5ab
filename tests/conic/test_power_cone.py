"""The power cone: its barrier, its programs and their derivatives, and its use by CVXPY."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import jaxopt_lectures as jl
from jaxopt_lectures import Status
from jaxopt_lectures.cones import Exponential, Nonnegative, Power
from jaxopt_lectures.conic import program as conic_program
from jaxopt_lectures.conic.cones.power import PowerCone
from tests.conic.clarabel_peer import assert_agrees_with_clarabel
from tests.helpers import assert_close, assert_solved, assert_status

slow = pytest.mark.slow


@pytest.mark.parametrize("alpha", [0, 1, -0.5, 2, np.nan, np.inf])
def test_an_exponent_out_of_range(alpha):
    with pytest.raises(ValueError, match=r"`alpha` must lie in \(0, 1\)"):
        Power(alpha)


@pytest.mark.parametrize("alpha", ["0.5", None, True, [0.2, 0.3], np.array([0.2, 0.3]), 0.5j])
def test_an_exponent_that_is_no_number(alpha):
    with pytest.raises(TypeError, match="`alpha` must be a"):
        Power(alpha)


def test_the_barrier_against_its_definition():
    rng, alpha = np.random.default_rng(0), np.r_[1e-4, np.linspace(0.01, 0.99, 58), 1 - 1e-4]
    x, y = np.exp(rng.normal(size=(2, 60)))
    s = jnp.stack([x, y, x**alpha * y ** (1 - alpha) * np.r_[0, np.tanh(rng.normal(0, 2, 59))]])

    def barrier(s, alpha):
        x, y, z = s
        return -jnp.log(
            (x ** (2 * alpha) * y ** (2 - 2 * alpha) - z**2) * x ** (1 - alpha) * y**alpha
        )

    @jax.jit
    def both(s):
        pair = PowerCone(180, tuple(alpha)).start(jnp.zeros(180), jnp.ones(180, bool))
        slope = -jax.vmap(jax.grad(barrier), (1, 0), 1)(s, alpha)
        hessian = jax.vmap(jax.hessian(barrier), (1, 0))(s, alpha)
        root, inverse, centre = pair.to_local(s)
        identity = np.broadcast_to(np.eye(3), hessian.shape)
        return [
            (pair.gradient(pair.s), pair.s),
            (pair.gradient(s), slope),
            (pair.shadow(slope), s),
            (jnp.einsum("ijk,jk->ik", root, s), centre),
            (jnp.einsum("ijk,jlk->kil", root, inverse), identity),
            (jnp.einsum("ijk,kil,lmk->kjm", inverse, hessian, inverse), identity),
        ]

    for ours, expected in both(s):
        assert_close(ours, expected, 1e-6)


def test_the_violation_is_the_shortest_way_in():
    for s, distance in [
        ([0.0, 0, 0], 0),
        ([1.0, 0, 0], 0),
        ([0.0, 0, -2], 2),
        ([-3.0, 1, 0], 3),
        ([0.0, 1, 0.1], 1e-4),
        ([16.0, 1, -2], 0),
        ([1.0, 1, -2], 1),
    ]:
        assert_close(PowerCone(3, (0.25,)).violation(jnp.array(s)), distance, 1e-12)


def test_the_traced_program_does_not_grow_with_the_number_of_exponents():
    def length(count):
        cones, rows = [*map(Power, np.linspace(0.1, 0.9, count))], np.ones((3 * count, 2))
        program, solver = jl.ConeProgram(None, rows[0], rows, rows[:, 0], cones), jl.InteriorPoint()
        return str(jax.make_jaxpr(lambda: solver.init(program))()).count(" = ")

    assert length(200) == length(100)


# A cone, a slack and a multiplier: on the boundary, inside, at the apex, and on the rays with
# z = 0, where the curvature is zero, finite or infinite.
PLANTED = [
    (Power(0.25), [16, 1, 2], [1 / 32, 1.5, -1]),
    (Exponential(), [1, 1, np.e], [-1, 0, 1 / np.e]),
    (Power(0.9), [1, 1, -1], [0.9, 0.1, 1]),
    (Nonnegative(2), [0, 1], [1, 0]),
    (Power(0.6), [1, 2, 0.5], [0, 0, 0]),
    (Power(0.4), [0, 0, 0], [1, 1, 0.5]),
    (Power(0.2), [0, 1, 0], [1, 0, 0]),
    (Power(0.5), [1, 0, 0], [0, 1, 0]),
    (Power(0.1), [1, 0, 0], [0, 1, 0]),
    (Power(0.01), [0.5**100, 1, 0.5], [1, 0, 0]),
]
CONES, (SLACK, DUAL) = (
    [own[0] for own in PLANTED],
    (np.hstack([own[k] for own in PLANTED]) for k in (1, 2)),
)
X, G = np.linspace(-1, 1, 20), np.random.default_rng(0).normal(size=(29, 20))


@slow
@pytest.mark.sampled(4)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("linear_solver", ["dense", "sparse"])
def test_a_planted_solution_and_its_derivative(linear_solver, dtype, patch_traced_code):
    patch_traced_code(conic_program, "choose_linear_solver", lambda *_, **__: linear_solver)
    dq, dh = np.sin(np.arange(20)), np.cos(np.arange(29))

    def solution(shift):
        q, h = (-X - G.T @ DUAL + shift * dq), G @ X + SLACK + shift * dh
        rows, P = scipy.sparse.csr_array(G.astype(dtype)), np.eye(20, dtype=dtype)
        found = jl.solve(jl.ConeProgram(P, q.astype(dtype), rows, h.astype(dtype), CONES))
        return found.x, found

    # In each block, the normals of the face, and the Lagrangian's curvature along it.
    normals = scipy.linalg.block_diag(
        *(PLANTED[k][2] for k in range(4)), np.zeros((0, 3)), np.eye(3),
        [1, 0, 0], [0, 1, 0], np.eye(3)[1:], [1, 0, 0],
    )  # fmt: skip
    bends = np.zeros((4, 29))
    bends[0, :2] = np.sqrt(2 * 0.25 * 0.75) * np.array([1 / 16, -1])
    bends[1, 4:6] = [1, -1 / np.e]
    bends[2, 6:8] = np.sqrt(0.9 * 0.1) * np.array([1, -1])
    bends[3, 22] = np.sqrt(2)
    A, B = normals @ G, bends @ G
    system = np.block([[np.eye(20) + B.T @ B, A.T], [A, np.zeros((len(A), len(A)))]])
    expected = np.linalg.solve(system, np.r_[B.T @ bends @ dh - dq, normals @ dh])[:20]

    slope, found = jax.jit(jax.jacfwd(solution, has_aux=True))(0.0)
    tol = 1e-5 if dtype == np.float64 else 2e-2
    assert_solved(found, X, tol)
    assert_close(found.multipliers.ineq, DUAL, 5 * tol)
    assert_close(slope, expected, 5 * tol)


@slow
@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("linear_solver", ["dense", "sparse"])
def test_a_batch_with_a_solution_and_both_certificates(linear_solver, dtype):
    """The greatest z with x + y ≤ 1, with x + y ≤ −1, and with no limit."""
    rows = np.vstack([-np.eye(3), [1, 1, 0]]).astype(dtype)
    limits = np.array([[0, 0, 0, 1], [0, 0, 0, -1], [0, 0, 0, np.inf]], dtype)
    program = jl.ConeProgram(None, rows[2], rows, jl.each(limits), [Power(0.3), Nonnegative(1)])
    found = jl.solve_batch(program, solver=jl.InteriorPoint(linear_solver=linear_solver))
    assert found.status.tolist() == [Status.CONVERGED, Status.INFEASIBLE, Status.UNBOUNDED]
    assert_close(found.x[0], np.array([0.3, 0.7, 0.3**0.3 * 0.7**0.7]), 5e-3)
    assert_close(found.multipliers.ineq[1], np.array([1.0, 1, 0, 1]), 1e-4)
    x, y, z = found.x[2]
    assert x**0.3 * y**0.7 >= z > 0


@slow
def test_random_programs_with_extreme_exponents_do_not_jam():
    """Each has a point inside its cones, and a multiplier inside their duals."""
    rng, alpha = np.random.default_rng(0), np.array([0.01, 0.99, 0.03, 0.95, 0.2, 0.4, 0.5, 0.7])

    def inside(x_scale, y_scale):
        x, y = np.exp(rng.normal(0, 3, (2, 600, 8)))
        z = x**alpha * y ** (1 - alpha) * rng.uniform(-1, 1, x.shape)
        return np.stack([x_scale * x, y_scale * y, z], -1).reshape(600, 24)

    rows, h = rng.normal(size=(600, 24, 10)), inside(1, 1)
    q = -np.einsum("kij,ki->kj", rows, inside(alpha, 1 - alpha))
    found = jl.solve_batch(jl.ConeProgram(None, *map(jl.each, (q, rows, h)), [*map(Power, alpha)]))
    assert found.success.all()
    assert_close(-np.sum(h * found.multipliers.ineq, axis=1) / found.value, np.ones(600), 1e-5)


@slow
def test_a_high_power_is_no_certificate():
    """The least x with x^0.05 ≥ 4, and the greatest 4z − 0.95x with x^0.95 ≥ z."""
    rows, limits = np.array([[-1.0], [0], [0]]), np.array([0, 1, 4.0])
    found = jl.solve(jl.ConeProgram(None, np.ones(1), rows, limits, [Power(0.05)]))
    assert_status(found, Status.CONVERGED)
    assert found.value == pytest.approx(4.0**20, 1e-6)
    rows, limits = -np.eye(3)[:, ::2], np.array([0, 1.0, 0])
    found = jl.solve(jl.ConeProgram(None, np.array([0.95, -4]), rows, limits, [Power(0.95)]))
    assert_status(found, Status.CONVERGED)
    assert found.value == pytest.approx(-0.05 * 4.0**20, 1e-6)


RNG = np.random.default_rng(0)
A, B, x, y = RNG.normal(size=(20, 6)), RNG.normal(size=20), cp.Variable(6), cp.Variable(6)
ALPHAS = np.linspace(0.05, 0.95, 6)
MODELS = {
    "cones": (cp.sum(x + y), [cp.PowCone3D(x, y, B[:6], ALPHAS), cp.exp(x[0]) <= y[0]]),
    "powers": (
        cp.sum(cp.power(x, 2.7, approx=False) - cp.power(x, 0.3, approx=False)),
        [A @ x <= 1],
    ),
    "p-norm": (cp.pnorm(A @ x - B, 1.3, approx=False), [cp.pnorm(x, 7, approx=False) <= 0.2]),
    "geometric mean": (-cp.geo_mean(x, ALPHAS, approx=False), [np.abs(A) @ x <= 1]),
    "many factors": (-y[0], [cp.PowConeND(x, y[0], ALPHAS / 3), cp.sum(x) <= 1, y[1:] == 0]),
    "infeasible": (cp.sum(x), [cp.PowCone3D(x, y, np.ones(6), ALPHAS), x + y <= 1]),
    "unbounded": (x[0] - y[0], [cp.PowCone3D(x[1], y[1], y[0], 0.3), x[0] >= 0]),
}


@slow
@pytest.mark.sampled(7)
@pytest.mark.parametrize("name", MODELS)
def test_cvxpy_gets_what_clarabel_gives(name):
    assert_agrees_with_clarabel(*MODELS[name])
