"""Least squares and equations with a sparse Jacobian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO
from scipy import optimize
from scipy.sparse.linalg import spsolve

import jaxopt_lectures as jl
from benchmarks import sparse_fits
from jaxopt_lectures.problems.sparsity.colouring import colouring, sparse_jacobian
from jaxopt_lectures.problems.sparsity.detection import detect
from tests.helpers import assert_close, assert_solved

pytestmark = pytest.mark.slow

PICKS = np.array([3, 0, 3, 11, 7])
BANDED = BCOO.fromdense(np.eye(12, dtype="f") + np.eye(12, k=2, dtype="f"))
FUNCTIONS = {
    "slices": lambda x: jnp.concatenate([jnp.diff(jnp.pad(x, 1), 2), jnp.roll(x, 3) * x[::-1]]),
    "indices": lambda x: (
        jnp.zeros(12).at[PICKS].add(jnp.sin(x[PICKS[::-1] - 1])) + x.at[2].set(x[2] * x[5])
    ),
    "blocks": lambda x: (x.reshape(3, 4) @ np.ones((4, 2)) * x[:2]).T.ravel(),
    "batched": lambda x: jnp.einsum(
        "bij,bj->bi", x[:8].reshape(2, 2, 2), x[8:].reshape(2, 2)
    ).ravel(),
    "reductions": lambda x: jax.nn.softplus(jnp.linalg.norm(x.reshape(4, 3), axis=0)),
    "convolution": lambda x: jnp.convolve(x**2, np.array([1.0, -2, 3]), "same"),
    "a long row": lambda x: jnp.append(x**3, x @ x),
    "a sparse matrix": lambda x: BANDED @ jnp.exp(x),
    "stacks": lambda x: jnp.stack(jnp.split(jnp.tile(x, 2), 3), axis=1).ravel() ** 2,
    "a scan": lambda x: jax.lax.scan(lambda c, r: (r[0] * r[1], c + r[2]), x[0], x.reshape(4, 3))[
        1
    ],
    "a running sum": lambda x: jax.lax.scan(lambda c, r: (c + r, c * r), 1.0, x, reverse=True)[1],
    "a counter": lambda x: jax.lax.scan(lambda k, _: (k + 2, x[k] * x[k + 1]), 0, length=6)[1],
    "a loop": lambda x: jax.lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] * x), (0, x)
    )[1],
    "small solves": lambda x: jax.vmap(lambda r: jnp.linalg.solve(r[:4].reshape(2, 2), r[4:]))(
        x.reshape(2, 6)
    ).ravel(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_pattern_and_the_entries_are_those_of_the_dense_jacobian(name):
    function, x = FUNCTIONS[name], np.random.default_rng(0).uniform(1, 2, 12)
    dense, pattern = jax.jit(jax.jacfwd(function))(x), detect(function, x)
    np.testing.assert_array_equal(pattern.filled().toarray(), dense != 0)
    found = jax.jit(lambda x: sparse_jacobian(lambda x: (function(x), None), x, pattern)[0])(x)
    assert_close(pattern.filled(found.values).toarray(), dense, 1e-12)
    assert name != "a long row" or colouring(pattern).colours.max() == 0


def test_the_pattern_holds_for_both_sides_of_a_branch_and_for_unknown_indices():
    assert len(detect(lambda x: jnp.where(x > 0, x, jnp.roll(x, 1)), np.ones(4)).rows) == 8
    assert len(detect(lambda x: x[jnp.argsort(x)], np.ones(4)).rows) == 16


SIZE = 600
SECOND = scipy.sparse.diags_array([1.0, -2, 1], offsets=[0, 1, 2], shape=(SIZE - 2, SIZE))
Y = np.sin(np.arange(SIZE) / 30) + np.random.default_rng(0).normal(0, 0.1, SIZE)
PATTERN = scipy.sparse.vstack([scipy.sparse.eye_array(SIZE), SECOND])


def smooth(x, y):
    return jnp.concatenate([x - y, 100 * jnp.diff(x, 2)])


def test_a_smoother_its_derivative_and_its_errors():
    normal = (scipy.sparse.eye_array(SIZE) + 1e4 * SECOND.T @ SECOND).tocsc()

    def end(y):
        found = jl.least_squares(smooth, np.zeros(SIZE), args=y, sparsity=PATTERN)
        return found.x[300], found

    slopes, found = jax.jit(jax.grad(end, has_aux=True))(Y)
    assert_solved(found, spsolve(normal, Y), 1e-9)
    assert_close(slopes, spsolve(normal, np.eye(SIZE)[300]), 1e-9)
    errors = jl.standard_errors(jl.LeastSquares(smooth, Y, sparsity="auto"), found.x)
    assert_close(
        errors, np.sqrt(np.diag(np.linalg.inv(normal.toarray())) * 2 * found.value / (SIZE - 2))
    )


def test_a_batch_with_bounds_a_prior_and_a_loss_in_float32():
    with jax.enable_x64(False):
        options = {
            "bounds": jl.Bounds(-0.5, 0.8),
            "prior": jl.priors.Gaussian(3.0),
            "loss": jl.losses.SoftL1(0.3),
        }
        problem = jl.LeastSquares(
            lambda x, y: (x - y, jnp.diff(x)),
            jl.each(Y[:160].reshape(2, 80)),
            sparsity="auto",
            **options,
        )
        sparse, dense = (
            jl.solve_batch(problem, np.zeros(80), jl.LevenbergMarquardt(linear_solver=k))
            for k in ("auto", "dense")
        )
    assert_solved(sparse, dense.x, 1e-3)


def test_a_bundle_adjustment_stops_soon_and_has_no_errors_without_a_gauge():
    job = sparse_fits.bundle(600, cameras=6)
    found = sparse_fits.ours(job)
    assert found.success and found.num_steps <= 12
    assert 2 * found.value == pytest.approx(8 * 188 - 600 + 7, rel=0.15)
    assert np.isinf(
        jl.standard_errors(jl.LeastSquares(job.function, job.args, sparsity="auto"), found.x)
    ).all()


def test_in_float32_a_null_space_is_left_alone():
    with jax.enable_x64(False):
        found = sparse_fits.ours(job := sparse_fits.bundle(600, cameras=6))
    assert found.success and found.num_steps <= 8
    assert 2 * found.value == pytest.approx(8 * 188 - 600 + 7, rel=0.15)
    assert np.abs(found.x - job.start).max() < 1


@pytest.mark.parametrize("size", [1000, 3000])
def test_in_float32_the_flattest_directions_of_a_long_chain_are_still_fitted(size):
    def bends(x, y):
        return jnp.diff(jnp.pad(x, 2), 2) - y

    y = np.random.default_rng(size).normal(size=size + 2).astype(np.float32)
    with jax.enable_x64(False):
        found = jl.least_squares(bends, np.zeros(size), args=(y,), sparsity="auto")
    # Second differences can give everything but a straight line.
    line = np.polynomial.Polynomial.fit(np.arange(size + 2), y, 1)(np.arange(size + 2))
    assert found.success and found.num_steps < 30
    assert np.sum(bends(np.float64(found.x), y) ** 2) == pytest.approx(line @ line, abs=0.02)


def test_bratus_problem_on_a_fine_grid_and_its_derivative():
    def middle(weight):
        fun = lambda u: jnp.diff(jnp.pad(u, 1), 2) * 1e8 + weight * jnp.exp(u)  # noqa: E731
        found = jl.root(fun, np.zeros(9999), sparsity="auto")
        return found.x[4999], found.success

    def exact(weight):
        return 2 * np.log(
            np.cosh(optimize.brentq(lambda a: a - (2 * weight) ** 0.5 * np.cosh(a / 4), 0, 4) / 4)
        )

    (value, success), slope = jax.value_and_grad(middle, has_aux=True)(1.0)
    assert success
    assert_close((value, slope), (exact(1), (exact(1.0001) - exact(0.9999)) / 2e-4), 1e-6)


def test_a_wrong_pattern_is_refused():
    with pytest.raises(ValueError, match="`sparsity` has the shape"):
        jl.least_squares(smooth, np.zeros(SIZE), args=Y, sparsity=SECOND)
    with pytest.raises(ValueError, match="lacks an entry"):
        jl.root(lambda x: x + jnp.roll(x, 1) / 2 - 1, np.zeros(99), sparsity=np.eye(99))
