"""Many variables in float32, where a valley may be too flat for a method's own model."""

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
