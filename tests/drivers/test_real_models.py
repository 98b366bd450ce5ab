"""Models made of other libraries, and parts that no kernel can run."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lectures as jl
from tests.helpers import assert_close

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about the CPU's choice"),
]


def assert_on_kernel(*call, **keywords):
    found = jl.explain(*call, **keywords)
    assert found.engine == "kernel", found.reason


@pytest.mark.parametrize("index", range(12))
@pytest.mark.sampled(3)
def test_a_real_model_runs_on_a_kernel_and_ends_where_jax_sees_a_minimum(index):
    pytest.importorskip("numpyro")
    from benchmarks import models

    model = list(models.MODELS.values())[index](count=5)
    assert_on_kernel(*models.call_of(model))
    result = jl.solve_batch(*models.call_of(model))
    measure = jax.jit(jax.value_and_grad(model.cost))
    assert result.success.all()
    for k in range(5):
        x, row = jax.tree.map(lambda leaf, k=k: leaf[k], (result.x, model.data))
        value, slope = measure(x, row)
        assert_close(result.value[k], value, 1e-6)
        assert optax.tree.norm(slope) < 1e-4 * optax.tree.norm(measure(model.start, row)[1])


def test_a_failed_check_ends_only_its_own_solve():
    equinox = pytest.importorskip("equinox")

    def cost(x, a):
        return (x - equinox.error_if(a, a < 0, "negative")) ** 2

    call = jl.Objective(cost, args=(jl.each(np.array([1.0, -1.0, 3.0])),)), 0.0
    assert_on_kernel(*call)
    result = jl.solve_batch(*call)
    assert list(result.status) == [jl.Status.CONVERGED, jl.Status.NOT_FINITE, jl.Status.CONVERGED]
    assert_close(result.x[::2], np.array([1.0, 3.0]), 1e-8)


def test_a_trial_point_that_fails_a_check_is_rejected():
    equinox = pytest.importorskip("equinox")
    result = jl.minimize(lambda x: (equinox.error_if(x, x > 0.5, "too far") - 0.25) ** 2, 0.0)
    assert result.success and abs(result.x - 0.25) < 1e-8


def test_an_integrator_that_runs_out_of_steps_gives_no_fit():
    diffrax = pytest.importorskip("diffrax")

    def decay(rate, end):
        term = diffrax.ODETerm(lambda t, y, _: -rate * y)
        return diffrax.diffeqsolve(term, diffrax.Heun(), 0, end, 0.01, 1.0, max_steps=200).ys[0]

    ends = jl.each(np.array([1.0, 5.0]))
    result = jl.solve_batch(jl.Objective(lambda r, t: (decay(r, t) - 0.5) ** 2, (ends,)), 1.0)
    assert list(result.status) == [jl.Status.CONVERGED, jl.Status.NOT_FINITE]
    assert abs(result.x[0] - np.log(2)) < 1e-4


def test_times_out_of_order_give_no_fit():
    tinygp = pytest.importorskip("tinygp")

    def cost(x, t):
        kernel = tinygp.kernels.quasisep.Exp(scale=jnp.exp(x))
        return -tinygp.GaussianProcess(kernel, t, diag=0.5).log_probability(jnp.sin(t))

    times = jl.each(np.array([[0, 1, 2, 3, 4.0], [0, 1, 2.01, 2, 4]]))
    result = jl.solve_batch(jl.Objective(cost, (times,)), 0.0)
    assert list(result.status) == [jl.Status.CONVERGED, jl.Status.NOT_FINITE]


@pytest.mark.parametrize("around", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_what_does_not_depend_on_x_does_not_cost_the_kernel(around):
    def cost(x, own, shared):
        radii = [jnp.max(abs(jnp.linalg.eigvals(a))) for a in (own, shared)]
        return jnp.sum((x - jnp.stack(radii)) ** 2)

    def problem(own, shared):
        return jl.Objective(cost, args=(jl.each(own), shared))

    own, shared = np.split(np.random.default_rng(0).normal(size=(10, 3, 3)), [9])
    assert_on_kernel(problem(own, shared[0]), np.zeros(2))
    x = around(lambda *a: jl.solve_batch(problem(*a), np.zeros(2)).x)(own, shared[0])
    expected = np.broadcast_arrays(*(abs(np.linalg.eigvals(a)).max(1) for a in (own, shared)))
    assert_close(x, np.transpose(expected), 1e-8)


def test_explain_gives_every_obstacle_with_its_line():
    def cost(x):
        roots = jnp.linalg.eigvals(jnp.eye(2) * x).real
        jax.debug.callback(lambda _: None, x)
        return jnp.sum(roots**2)

    first, reason = (
        inspect.getsourcelines(cost)[1],
        jl.explain(jl.Objective(cost), np.ones(2)).reason,
    )
    assert f"`eig`, which kernels lack (at {__file__}:{first + 1})" in reason
    assert f"into Python (at {__file__}:{first + 2})" in reason


def bowl(x):
    return jnp.sum((x - 0.5) ** 2)


def rows_cost(w, row):
    return (row @ w - 1) ** 2


KEY, BOX = jax.random.key(0), jl.Objective(bowl, bounds=jl.Bounds(-2, 2))
OTHERS = {
    "CMA-ES": (BOX, np.zeros(4), jl.CMAES()),
    "differential evolution": (BOX, np.zeros(4), jl.DifferentialEvolution()),
    "genetic": (jl.Objective(bowl), None, jl.GeneticAlgorithm(jl.genomes.Bits(8), population=64)),
    "mini-batches": (
        jl.FiniteSum(rows_cost, np.ones((64, 3))),
        np.zeros(3),
        jl.Optax(optax.sgd(0.1), batch_size=8),
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_solvers_that_draw_numbers_take_the_kernel(name):
    assert_on_kernel(*OTHERS[name], key=jl.each(jax.random.split(KEY, 16)))


def test_small_semidefinite_programs_take_the_kernel():
    """The least t with tI − A ⪰ 0 is A's largest eigenvalue."""
    a = np.random.default_rng(0).normal(size=(9, 4, 4))
    program = jl.SemidefiniteProgram(np.ones(1), jl.each(a + a.mT), np.eye(4)[None])
    assert_on_kernel(program)
    assert_close(jl.solve_batch(program).x[:, 0], np.linalg.eigvalsh(a + a.mT)[:, -1], 1e-7)
