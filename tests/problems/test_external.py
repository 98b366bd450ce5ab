"""Functions that JAX cannot trace."""

import math

import jax
import numpy as np
import pytest
from scipy import integrate, optimize

import jaxopt_lectures as jl
from jaxopt_lectures.problems.external import differences
from tests.fitting.test_laboratory import GUESS, T, decay, noisy
from tests.helpers import assert_close, assert_solved

pytestmark = pytest.mark.slow


@pytest.mark.sampled(4)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("solver", [jl.BFGS(), jl.LBFGS(), jl.Newton(), jl.CMAES(), jl.SQP()])
def test_solvers_converge_on_differences(solver, dtype):
    with jax.enable_x64(dtype == np.float64):
        fun = jl.external(lambda x: optimize.rosen(x) + 10)
        assert_solved(
            jl.minimize(fun, np.zeros(3, dtype), solver),
            np.ones(3),
            1e-6 if dtype == np.float64 else 2e-2,
        )


def test_a_fit_has_the_answer_and_the_errors_of_its_jax_twin():
    model = jl.external(lambda p, t: decay(p, t, np))
    ours, twin = (jl.curve_fit(m, T, jl.each(noisy(20)), GUESS) for m in (model, decay))
    assert_solved(ours, twin.x)
    assert_close(ours.covariance, twin.covariance)


def test_a_simulation_with_noise_of_its_own():
    def model(p, t):
        return integrate.odeint(lambda y, _: -p[1] * (y - p[2]), p[0], t)[:, 0]

    fit, twin = (
        jl.curve_fit(jl.external(model), T, noisy(), [1.0, 1.0, 0.0]),
        jl.curve_fit(decay, T, noisy(), GUESS),
    )
    assert fit.success
    assert_close(
        (fit.x[1], fit.standard_errors[1]), (twin.x["rate"], twin.standard_errors["rate"]), 1e-4
    )


@pytest.mark.parametrize("grad", [None, lambda x, scale: optimize.rosen_der(x) * scale])
def test_error_bars_of_an_objective(grad):
    problem = jl.Objective(jl.external(lambda x, scale: scale * optimize.rosen(x), grad), 2.0)
    assert_solved(found := jl.solve(problem, np.zeros(2)), np.ones(2), 1e-6)
    assert_close(
        jl.covariance(problem, found.x), np.linalg.inv(2 * optimize.rosen_hess(np.ones(2))), 1e-4
    )


def test_bounds_are_never_crossed_and_the_solution_has_a_derivative():
    def residuals(x, a):
        return [math.sqrt(x[0]) ** 2 + 1, x[1] - a * math.sqrt(2 - x[1]) ** 2]

    def end(a):
        return jl.least_squares(
            jl.external(residuals), np.array([-1.0, 5.0]), args=a, bounds=jl.Bounds(0, 2)
        )

    assert_solved(end(1.0), [0, 1])
    assert_close(jax.grad(lambda a: end(a).x[1])(1.0), 0.5, 1e-4)


def test_an_exception_reaches_the_user():
    class Broken(Exception):
        pass

    def fun(x):
        if x > 0.5:
            raise Broken("past a half")
        return (x - 1) ** 2

    with pytest.raises(Broken, match="past a half"):
        jl.minimize(jl.external(fun), 0.0)
    with pytest.raises(ValueError, match="`grad` must return the shapes"):
        jl.minimize(jl.external(np.sum, lambda x: x[1:]), np.ones(3))


@pytest.mark.parametrize(
    ("x", "origin", "width"),
    [(1e9, 1e9, 1), (1e-13, 0, 1), (0, 0, 1e-9), (1e-9, 0, 1e-9), (0, 0, 1e6)],
)
def test_differences_find_the_scale_of_a_variable(x, origin, width):
    def function(v):
        return np.tanh((v - origin) / width + 0.5)

    found = differences.jacobian(function, np.array([1.0 * x]), [-np.inf], [np.inf], False)
    np.testing.assert_allclose(found.item(), (1 - function(x) ** 2) / width, 1e-4)
