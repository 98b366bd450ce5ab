"""`fixed_point`, and its derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lectures as jl
from jaxopt_lectures import Status
from tests.helpers import assert_close, assert_solved, assert_status


def affine(x, matrix, offset):
    return matrix @ x + offset


def layer(z, weights, inputs):
    return jnp.tanh(weights @ z + inputs)


def test_no_memory_is_plain_iteration():
    found = jl.fixed_point(jnp.cos, 1.0, jl.Anderson(0, max_steps=3))
    assert_status(found, Status.MAX_STEPS)
    assert_close(found.x, np.cos(np.cos(np.cos(1))), 1e-15)
    assert_close(found.optimality, abs(np.cos(found.x) - found.x), 1e-15)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_acceleration_saves_most_steps_of_a_slow_contraction(dtype):
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(20, 20)))[0]
    matrix = (turn * np.linspace(0, 0.99, 20) @ turn.T).astype(dtype)
    args, exact = (matrix, np.ones(20, dtype)), np.linalg.solve(np.eye(20) - matrix, np.ones(20))
    plain, fast = (
        jl.fixed_point(affine, np.zeros(20, dtype), jl.Anderson(m), args=args) for m in (0, 5)
    )
    for found in (plain, fast):
        assert_solved(found, exact, 1e5 * np.finfo(dtype).eps)
    assert fast.num_steps < plain.num_steps / 5


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_maps_that_do_not_contract(dtype):
    maps = (lambda x: 3 - 2 * x, lambda x: 3.9 * x * (1 - x), lambda x: x / 2, lambda x: x + 1)
    maps += (lambda x: x**2 + 1, lambda x: x + 1 + jnp.sin(x) / 2)
    found = jl.fixed_point(
        lambda x, k: jax.lax.switch(k, maps, x), dtype(0.6), args=(jl.each(np.arange(6)),)
    )
    assert found.success.tolist() == [True] * 3 + [False] * 3
    assert_close(found.x[:3], np.array([1, 1 - 1 / 3.9, 0]), 8 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("size", "dtype"), [(6, np.float64), (6, np.float32), (600, np.float64)])
def test_the_derivative_matches_unrolling(size, dtype):
    rng = np.random.default_rng(0)
    weights, inputs = (rng.normal(size=(size, size)) / size**0.5 * 0.7), rng.normal(size=size)
    data, start = (weights.astype(dtype), inputs.astype(dtype)), np.zeros(size, dtype)

    def by_hand(data):
        return jax.lax.fori_loop(0, 200, lambda _, z: layer(z, *data), start) @ inputs

    found = jax.grad(lambda data: jl.fixed_point(layer, start, args=data).x @ inputs)(data)
    assert_close(found, jax.grad(by_hand)(data), np.finfo(dtype).eps ** 0.6)


def test_a_stationary_distribution_keeps_its_sum_in_the_derivative():
    def first(rate):
        moves = jnp.array([[1 - rate, 0.3], [rate, 0.7]])
        return jl.fixed_point(lambda p: moves @ p, np.array([0.5, 0.5])).x[0]  # 0.3 / (0.3 + rate).

    assert_close(jax.jvp(first, (0.2,), (1.0,)), (0.6, -1.2))


@pytest.mark.parametrize("rate", [0.5, 0.99, 2.0])
def test_the_derivative_is_right_whether_the_map_contracts_quickly_slowly_or_not(rate):
    rng = np.random.default_rng(0)
    J, u = rate * np.linalg.qr(rng.normal(size=(24, 24)))[0], rng.normal(size=24)
    inverse = np.linalg.inv(np.eye(24) - J)

    def total(u, start):
        found = jl.fixed_point(lambda z, u: J @ z + u, start, args=(u,), tol=1e-9)
        return found.x.sum()

    assert_close(jax.jit(jax.grad(total))(u, inverse @ u), inverse.sum(axis=0), 1e-9)


@pytest.mark.parametrize("size", [6, 24])
def test_each_entry_of_the_derivative_is_right_whatever_its_unit(size):
    rng = np.random.default_rng(0)
    J, u = rng.normal(size=(size, size)) / size, rng.normal(size=size)
    J[: size // 2] = J[:, : size // 2] = 0  # The large entries are solved at once.
    units, inverse = np.repeat([1e-8, 1e8], size // 2), np.linalg.inv(np.eye(size) - J)

    def total(u):
        found = jl.fixed_point(lambda z, u: units * (J @ (z / units) + u), 0 * units, args=(u,))
        return jnp.sum(found.x / units)

    assert_close(jax.jit(jax.grad(total))(u), inverse.sum(axis=0), 1e-8)


def test_a_fixed_point_that_a_change_would_destroy_has_no_derivative():
    moves = np.array([[0.5, 0.3, 0.2], [0.1, 0.6, 0.3], [0.3, 0.3, 0.4]])

    def first(rewards):
        return jl.fixed_point(affine, np.zeros(3), args=(moves, rewards)).x[0]

    value, gradient = jax.value_and_grad(first)((np.eye(3) - moves) @ [1.0, 2, 4])
    assert np.isfinite(value) and np.isnan(gradient).all()
