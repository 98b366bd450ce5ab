"""Every schedule gives the answers of solving one by one."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lectures as jl
from jaxopt_lectures import Status
from tests.helpers import assert_close, assert_solved, assert_status, bowl, rosenbrock

SOLVER = jl.BFGS(tol=1e-8)


@pytest.fixture(params=["kernel", "xla"])
def engine(request):
    return request.param


def uneven(size):
    rng = np.random.default_rng(size)
    return rng.uniform(-2, 2, (size, 3)), rng.choice([1.0, 1e3], size, p=[0.8, 0.2])


def batch(starts, coefficients, **options):
    problem = jl.Objective(rosenbrock, (jl.each(coefficients),))
    return jl.solve_batch(problem, jl.each(starts), SOLVER, **options)


def assert_same_as_one_by_one(runs, starts, coefficients):
    singles = [
        jl.minimize(rosenbrock, start, SOLVER, args=(coefficient,))
        for start, coefficient in zip(starts, coefficients, strict=True)
    ]
    assert_solved(runs, np.array([single.x for single in singles]))
    # Vectorised code may round differently, which can add or save a few steps.
    steps = np.array([single.num_steps for single in singles])
    assert np.median(np.abs(runs.num_steps - steps)) == 0
    np.testing.assert_allclose(runs.num_steps, steps, rtol=0.2)


@pytest.mark.parametrize(
    ("size", "lanes", "threads"),
    [
        (1, None, None),
        (37, None, None),
        (37, 1, 1),
        (37, 1, 3),
        (37, 4, 1),
        (37, 64, 1),
        (2, 4, 5),
        (131, 4, 2),
    ],
)
@pytest.mark.sampled(2)
def test_schedules(size, lanes, threads, engine):
    inputs = uneven(size)
    assert_same_as_one_by_one(batch(*inputs, lanes=lanes, threads=threads, engine=engine), *inputs)


@pytest.mark.parametrize("lanes", [None, 4])
def test_inside_jit_and_vmap(lanes, engine):
    starts, coefficients = uneven(18)
    nested = jax.jit(jax.vmap(lambda *inputs: batch(*inputs, lanes=lanes, engine=engine)))
    runs = nested(starts.reshape(2, 9, 3), coefficients.reshape(2, 9))
    flat = jax.tree.map(lambda leaf: leaf.reshape(18, *leaf.shape[2:]), runs)
    assert_same_as_one_by_one(flat, starts, coefficients)


@pytest.mark.parametrize("lanes", [1, 4])
def test_a_bad_lane_spoils_nothing(lanes, engine):
    starts, coefficients = uneven(37)
    clean = batch(starts, coefficients, lanes=lanes, threads=1, engine=engine)
    coefficients[[0, 20, 36]] = np.nan
    runs = batch(starts, coefficients, lanes=lanes, threads=1, engine=engine)
    bad = np.isnan(coefficients)
    np.testing.assert_array_equal(runs.status, np.where(bad, Status.NOT_FINITE, Status.CONVERGED))
    assert_close(runs.x[~bad], clean.x[~bad], 1e-12)
    assert runs.message.startswith("34 of 37 CONVERGED") and "3 of 37 NOT_FINITE" in runs.message


def test_each_in_a_part_of_the_start_and_in_the_solver():
    problem = jl.Objective(lambda p, shift: bowl([p["a"], p["b"]]) + (p["a"] - 1) ** 4 + shift, 2.0)
    start = {"a": jl.each([5.0, 5.0, 1.0]), "b": -2}
    runs = jl.solve_batch(problem, start, jl.BFGS(tol=jl.each([1.0, 1e-9, 1e-9])))
    assert_status(runs, Status.CONVERGED)
    assert runs.num_steps[1] > runs.num_steps[0] > runs.num_steps[2] == 0
    assert runs.x["b"].shape == (3,)


def test_each_around_all_arguments_or_a_pytree():
    def fun(x, data, weight):
        return weight * (x - data["a"] * data["b"].sum()) ** 2

    data = {"a": np.arange(3.0), "b": np.ones((3, 2))}
    for args in [jl.each((data, np.ones(3))), (jl.each(data), 1.0)]:
        assert_solved(jl.solve_batch(jl.Objective(fun, args), 9.0), [0, 2, 4])


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.sampled(3)
def test_state_history_and_aux_gain_an_axis(lanes, engine):
    problem = jl.Objective(lambda x: (rosenbrock(x), {"twice": 2 * x}), has_aux=True)
    starts, solver = uneven(5)[0], jl.LBFGS(max_steps=12)
    options = {"history": "x", "lanes": lanes, "threads": 1, "engine": engine}
    runs = jl.solve_batch(problem, jl.each(starts), solver, keep_state=True, **options)
    single = jl.solve(problem, starts[4], solver, history="x")
    last = jax.tree.map(lambda leaf: leaf[4], runs)
    chex.assert_trees_all_equal_shapes_and_dtypes(last, single)
    assert_close((last.history, last.aux, last.state.x), (single.history, single.aux, single.x))


def test_state_is_dropped_unless_asked_for():
    assert batch(*uneven(37)).state is None


def test_multistart_returns_the_lowest_finite_run():
    def tilted(x):
        return (x**2 - 1) ** 2 + x / 4 + 0 * jnp.sqrt(5 - x)

    best = jl.multistart(jl.Objective(tilted), np.array([9.0, 1.2, -1.2, 0.9]))
    assert best.runs.status[0] == Status.NOT_FINITE
    assert best.best_index == 2 and best.success and best.value == best.runs.value[2]
    assert_close(best.x, np.roots([4, 0, -4, 0.25]).min())


def test_multistart_with_no_finite_run():
    best = jl.multistart(jl.Objective(jnp.log), -np.ones(3))
    assert_status(best, Status.NOT_FINITE)


def test_threads_keep_the_callers_precision(engine):
    starts = uneven(37)[0].astype(np.float32)
    with jax.enable_x64(False):
        runs = jl.solve_batch(
            jl.Objective(rosenbrock, 1.0), jl.each(starts), threads=2, engine=engine
        )
    assert runs.value.dtype == np.float32
    assert_solved(runs, np.ones((37, 3)), 1e-3)


def test_a_host_callback_in_the_function():
    seen = []

    def fun(x):
        jax.debug.callback(seen.append, x)
        return bowl(x)

    runs = jl.solve_batch(jl.Objective(fun), jl.each(np.eye(2)), lanes=1)
    jax.effects_barrier()
    assert_solved(runs, [[1, -2], [1, -2]])
    assert len(seen) == runs.num_evals.sum()


def test_a_repeated_batch_does_not_recompile(compilations, engine):
    starts, coefficients = uneven(37)
    first = batch(starts, coefficients, engine=engine)
    compilations.clear()
    second = batch(starts + 0.1, 2 * coefficients, engine=engine)
    assert not compilations
    assert np.any(first.num_steps != second.num_steps)


@pytest.mark.sampled(2)
def test_random_keys_as_data_and_as_aux():
    def fun(x, key):
        return (x - jax.random.normal(key)) ** 2, jax.random.fold_in(key, 1)

    keys = jax.random.split(jax.random.key(0), 11)
    runs = jl.solve_batch(jl.Objective(fun, (jl.each(keys),), has_aux=True), 0.0, threads=2)
    assert_solved(runs, jax.vmap(jax.random.normal)(keys))
    assert runs.aux[7] == jax.random.fold_in(keys[7], 1)
