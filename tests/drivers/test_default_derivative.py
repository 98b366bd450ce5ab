"""By default a derivative is that of the x that was returned, or NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lectures as jl
from tests.helpers import assert_close

NAN = np.nan


@pytest.fixture(params=[np.float32, np.float64])
def number(request):
    with jax.enable_x64(request.param == np.float64):
        yield request.param


def parabola(x, target):
    return (x - target) ** 2 / 2


def descent(rate, **options):
    return jl.GradientDescent(line_search=jl.FixedStep(rate), **options)


@pytest.mark.sampled(2)
def test_a_few_steps_of_descent(number):
    def outputs(start, target):
        run = jl.minimize(parabola, start, descent(0.1, max_steps=3), args=target)
        return jnp.stack([run.x, run.state.x, run.optimality])

    by_start, by_target = jax.jacfwd(outputs, (0, 1))(number(0), number(2))
    assert_close(by_start, np.array([0.729, 0.729, -0.729]), 1e-5)
    assert_close(by_target, np.array([0.271, 0.271, 0.729]), 1e-5)


@pytest.mark.parametrize("is_batch", [True, False], ids=["each", "vmap"])
@pytest.mark.sampled(2)
def test_runs_that_converge_run_out_and_fail_side_by_side(is_batch):
    def iterate(rate, shift):
        solver = jl.Anderson(0, tol=1e-9, max_steps=8)
        return jl.fixed_point(lambda x, r: r * x + shift, 0.0, solver, args=rate)

    def ends(shift):
        rates = np.array([0.01, 0.5, NAN])
        runs = (
            iterate(jl.each(rates), shift)
            if is_batch
            else jax.vmap(iterate, (0, None))(rates, shift)
        )
        return jnp.append(runs.x, runs.x[:2].sum())

    slopes = [1 / 0.99, 2 * (1 - 0.5**8)]
    assert_close(jax.jit(jax.jacrev(ends))(1.0), np.array([*slopes, NAN, sum(slopes)]))


def test_epochs_with_a_learning_rate_that_the_optimiser_closes_over():
    def outputs(rate):
        run = jl.minimize(parabola, 0.0, jl.Optax(optax.sgd(rate), epochs=3), args=2.0)
        return run.x, run.optimality

    assert_close(jax.jacrev(outputs)(0.1), (4.86, -4.86))


@pytest.mark.slow
def test_the_history_of_a_converged_run_and_a_run_that_a_callback_stops():
    def solve(rate, **keywords):
        return jl.fixed_point(lambda x: rate * x + 1, 0.0, jl.Anderson(0), **keywords)

    def stopped(rate):
        return solve(rate, callback=lambda state: state.num_steps >= 3, callback_every=1).x

    # The third point is 1 + r + r².
    assert_close(jax.grad(lambda rate: solve(rate, history="x").history.x[3])(0.5), 2.0)
    assert_close(jax.grad(stopped)(0.5), 2.0)


def test_a_run_that_used_the_default_budget_near_a_solution_and_far_from_one():
    def end(start, target, rate, rule=None):
        run = jl.minimize(parabola, start, descent(rate), args=target, derivative=rule)
        return run.x, run.status

    slopes = jax.grad(end, (0, 1), has_aux=True)
    assert_close(slopes(0.0, 2.0, 1e-3), ((0, 1), jl.Status.MAX_STEPS))
    assert_close(slopes(0.0, 2.0, 1e-4), ((NAN, NAN), jl.Status.MAX_STEPS))
    assert_close(slopes(0.0, 2.0, 1e-4, jl.Implicit())[0], (0, 1))


def test_entries_of_a_failed_run_do_not_cancel_and_have_no_second_derivative():
    def gap(a):
        x = jl.root(lambda x: x**2 + a, jnp.ones(2)).x
        return x[0] - x[1]

    a = np.array([1.0, 1.0])
    assert np.isnan(jax.grad(gap)(a)).all() and np.isnan(jax.hessian(gap)(a)).all()
    assert np.isnan(jax.jvp(gap, (a,), (np.array([1.0, -1.0]),))[1])


def test_a_minimum_on_a_kink_has_no_silent_zero():
    def end(a):
        run = jl.minimize(lambda x: abs(x - a), 1.0)
        return run.x, run.success

    slope, success = jax.grad(end, has_aux=True)(0.3)
    assert success and np.isnan(slope)
