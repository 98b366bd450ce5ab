"""Valleys that are too flat for a method's own model, or too narrow for the probes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lectures as jl


@pytest.mark.parametrize(
    "solver",
    [
        jl.LevenbergMarquardt(linear_solver="matrix_free", max_steps=1500),
        jl.NewtonCG(max_steps=1500),
        pytest.param(jl.SQP(), marks=pytest.mark.exhaustive),
    ],
    ids=lambda solver: type(solver).__name__,
)
def test_a_flat_valley_that_newtons_steps_miss_is_no_minimum(solver):
    def bends(x, y):
        return jnp.diff(jnp.pad(x, 2), 2) - y

    for size in (130, 400):
        y = np.random.default_rng(0).normal(size=size + 2).astype(np.float32)
        # Second differences can give everything but a straight line.
        line = np.polynomial.Polynomial.fit(np.arange(size + 2), y, 1)(np.arange(size + 2))
        with jax.enable_x64(False):
            found = jl.least_squares(bends, np.zeros(size), solver, args=(y,))
        assert found.success or size == 400
        assert not found.success or found.value == pytest.approx(line @ line / 2, abs=2e-3)


def test_barrier_tells_a_flat_valley_from_a_level_one():
    def bends(x, y):
        return (jnp.sum((jnp.diff(jnp.pad(x[2:], 3), 3) - y) ** 2) + x[:2] @ x[:2]) / 2

    def gaps(x, y):  # A shift of all of x[2:] changes nothing.
        steps = jnp.diff(x[2:])
        return (jnp.sum((steps - y[4:]) ** 2 + (steps - y[:-4]) ** 2) + x[:2] @ x[:2]) / 2

    y = np.random.default_rng(0).normal(size=303).astype(np.float32)
    # Third differences can give everything but a parabola.
    parabola = np.polynomial.Polynomial.fit(np.arange(303), y, 2)(np.arange(303))
    with jax.enable_x64(False):
        flat, level = (
            jl.minimize(f, np.zeros(302), jl.Barrier(), args=(y,), eq=lambda x, y: x[0] + x[1] - 1)
            for f in (bends, gaps)
        )
    assert not flat.success or flat.value == pytest.approx(parabola @ parabola / 2 + 0.25, abs=2e-3)
    assert level.success
    assert level.value == pytest.approx(np.sum((y[4:] - y[:-4]) ** 2) / 4 + 0.25, rel=1e-5)


def test_the_wall_beside_a_tiny_variable_is_not_taken_for_noise():
    t = np.arange(50.0, 130, 5)  # Meyer's (1970) thermistor, from its far start.

    def model(p):
        return p[0] * jnp.exp(p[1] / (t + p[2]))

    y = model(np.array([0.0056, 6181, 345]))
    starts = np.array([2, 4e5, 2.5e4]) * np.random.default_rng(0).uniform(0.9, 1.1, (1024, 3))
    runs = jl.minimize(lambda p: jnp.sum((model(p) - y) ** 2), jl.each(starts), jl.BFGS())
    assert np.mean(runs.success & (runs.value < 1e-6)) > 0.1
    assert np.mean(runs.success & (runs.value > 1e-6)) < 0.005
