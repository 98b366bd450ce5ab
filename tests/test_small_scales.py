"""Problems in which a variable ends, or passes, far below the size that its start suggests."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lectures as jl
from tests.helpers import assert_solved

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _float32():
    with jax.enable_x64(False):
        yield


def test_a_root_in_cubic_metres():
    """Van der Waals's equation for carbon dioxide. All its bends lie within 1e-2 of zero."""
    p, a, b, rt = 1e6, 0.364, 4.27e-5, 8.314 * 320
    gas = jl.Equations(lambda v: (p + a / v**2) * (v - b) - rt)
    runs = jl.solve_batch(gas, jl.each(np.linspace(1e-4, 5e-4, 64)))
    assert runs.success.all()
    np.testing.assert_allclose(runs.x, np.roots([p, -p * b - rt, a, -a * b]).real.max(), 1e-5)


@pytest.mark.sampled(2)
def test_sqp_leaves_a_bound_that_guards_a_logarithm():
    """The chemical equilibrium of White, Johnson and Dantzig (1958)."""
    energies = [6.089, 17.164, 34.054, 5.914, 24.721, 14.986, 24.1, 10.708, 26.662, 22.179]
    atoms = np.array([list(map(int, row)) for row in ("1220010001", "0001211000", "0010001121")])
    problem = jl.Objective(
        lambda x: jnp.sum(x * (jnp.log(x / x.sum()) - np.array(energies))),
        eq=lambda x: atoms @ x - np.array([2, 1, 1]),
        bounds=jl.Bounds(1e-12, None),
    )
    starts = np.random.default_rng(0).uniform(0.01, 1, (512, 10))
    runs = jl.solve_batch(problem, jl.each(starts))
    assert runs.success.mean() > 0.9
    np.testing.assert_allclose(runs.value[runs.success], -47.76109, 1e-5)


def test_newton_leaves_a_bound_that_guards_a_logarithm():
    c, bounds = np.array([3, 1, 0, 5, -1.0]), jl.Bounds(1e-12, None)
    result = jl.minimize(
        lambda x: jnp.sum(x * (c + jnp.log(x) - 1)), np.zeros(5), jl.Newton(), bounds=bounds
    )
    assert_solved(result, np.exp(-c), 1e-3)


def test_a_power_law_from_a_start_whose_value_is_vast():
    t = np.geomspace(1e4, 1e7, 25)
    y = 0.05 * t**1.15 * (1 + 0.03 * np.cos(7 * np.arange(25)))
    starts = np.stack([np.geomspace(0.01, 10, 200), np.full(200, 2.1)], axis=1)
    fits = jl.curve_fit(lambda p, t: p[0] * t ** p[1], t, y, jl.each(starts))
    assert np.mean(np.abs(fits.x[:, 1] - 1.15) < 0.01) > 0.85


def test_a_refinement_that_ends_outside_the_constraints_is_no_solution():
    can = jl.Objective(
        lambda x: 2 * np.pi * x[0] * (x[0] + x[1]),
        eq=lambda x: np.pi * x[0] ** 2 * x[1] - 330e-6,
        bounds=jl.Bounds(0, None),
    )
    starts = np.random.default_rng(0).uniform(0.01, 0.2, (4000, 2))
    runs = jl.solve_batch(can, jl.each(starts), jl.AugmentedLagrangian())
    assert runs.success.mean() > 0.99 and runs.constraint_violation[runs.success].max() < 1e-7
