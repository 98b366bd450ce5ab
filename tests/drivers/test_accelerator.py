"""The code that only an accelerator takes gives the CPU's answers."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lectures as jl
from jaxopt_lectures.drivers import schedule
from jaxopt_lectures.linalg.products import sums_by_label
from tests.helpers import ROOT, assert_close, assert_solved, rosenbrock

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
CENTRES = np.array([[-5.0, 0.0], [5.0, 1.0]])
POINTS = np.repeat(CENTRES, 3000, 0) + RNG.normal(size=(6000, 2))
MEANS = POINTS.reshape(2, -1, 2).mean(1)


@pytest.fixture(autouse=True)
def _on_an_accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(schedule, "_platform", lambda _: "gpu")
    monkeypatch.setitem(sys.modules, "cuda", None)


def test_without_nvidias_bindings_a_batch_goes_to_xla_in_many_lanes():
    call = jl.Objective(rosenbrock), jl.each(RNG.uniform(-2, 2, (100, 2))), jl.LBFGS()
    found = jl.explain(*call)
    assert (found.engine, found.lanes, found.threads) == ("xla", 100, 1)
    assert "the extra `cuda`" in found.reason
    for keywords in ({}, {"progress": True}):
        assert_solved(jl.solve_batch(*call, **keywords), np.ones((100, 2)))


def test_a_finite_sum_takes_larger_blocks(monkeypatch):
    problem = jl.FiniteSum(lambda x, row: jnp.sum((x - row) ** 2), np.tile(POINTS, (50, 1)))
    assert_solved(jl.solve(problem, np.zeros(2), jl.BFGS(), engine="xla"), MEANS.mean(0))
    block = problem._block
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    assert block >= 8 * problem._block


def test_sums_by_label_need_no_scatter():
    def sums(labels):
        return sums_by_label(POINTS, labels, 3)

    labels = np.repeat([2, 0], 3000)
    assert "scatter" not in str(jax.make_jaxpr(sums)(labels))
    assert_close(sums(labels) / 3000, np.array([MEANS[1], [0, 0], MEANS[0]]))


def test_em_sums_in_a_fixed_order():
    def clusters(points):
        return jl.solve(jl.em.KMeans(points, 2), CENTRES / 2, engine="xla")

    assert "scatter-add" not in str(jax.make_jaxpr(clusters)(POINTS))
    assert_solved(clusters(POINTS), MEANS)


def test_a_population_breeds_in_one_block():
    solver = jl.GeneticAlgorithm(jl.genomes.Bits(12), population=5000, max_steps=10)
    assert jl.minimize(jnp.sum, None, solver).value == 0


@pytest.mark.slow
@pytest.mark.sampled(1)
@pytest.mark.timeout(1600)
def test_the_gpu_benchmark_runs_in_its_small_mode(request):
    pytest.importorskip("optimistix")
    parts = [] if request.config.getoption("--all") else ["linear_fit", "sparse_program", "fits"]
    command = [sys.executable, "-m", "benchmarks.gpu", "--small", *parts]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "16 fits" in done.stdout, done.stdout + done.stderr
