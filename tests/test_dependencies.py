"""One use of each dependency. `make test-floors` runs these on the oldest versions allowed."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse

import jaxopt_lectures as jl
from jaxopt_lectures.compiler.pipeline import generate
from jaxopt_lectures.compiler.targets import cuda, probation, ptx
from jaxopt_lectures.drivers.checkpoints import archive
from tests.helpers import assert_solved, rosenbrock

pytestmark = [pytest.mark.slow, pytest.mark.sampled(1)]
AS_RELEASED = True


def test_llvmlite_and_tqdm():
    starts = jl.each(np.random.default_rng(0).uniform(0, 2, (20, 3)))
    runs = jl.solve_batch(jl.Objective(rosenbrock), starts, engine="kernel", progress=True)
    assert_solved(runs, np.ones((20, 3)))


def test_llvmlite_for_a_gpu():
    closed, target = jax.make_jaxpr(jnp.sin)(np.ones(3)), ptx.Threads()
    code = generate(closed, [True], target)
    assert ".entry run" in target.kernel(code).ptx


def test_platformdirs(monkeypatch):
    monkeypatch.setenv("JAXOPT_LECTURES_CACHE", "")
    assert probation._verdict.__wrapped__() == "passed"


def test_qdldl_and_scipy():
    P = scipy.sparse.diags_array([-1.0, 3, -1], offsets=[-1, 0, 1], shape=(30, 30)).tocsc()
    program = jl.QuadraticProgram(P, -np.ones(30), bounds=jl.Bounds(0))
    found = jl.solve(program, solver=jl.InteriorPoint(linear_solver="sparse"))
    assert_solved(found, np.linalg.solve(P.toarray(), np.ones(30)))


def test_optax_and_matplotlib():
    solver = jl.Optax(optax.sgd(0.5), max_steps=100)
    run = jl.minimize(lambda x: jnp.cosh(x - 1), 0.0, solver, history=True)
    np.testing.assert_allclose(run.x, 1, 1e-6)
    pytest.importorskip("matplotlib").use("agg")
    assert jl.plot.convergence(run).lines


def test_cvxpy():
    cp = pytest.importorskip("cvxpy")
    x = cp.Variable()
    value = cp.Problem(cp.Maximize(x), [x <= 4]).solve(solver=jl.CvxpySolver())
    np.testing.assert_allclose(value, 4, 1e-6)


def test_cuda_bindings():
    driver = pytest.importorskip("cuda.bindings.driver")
    names = re.findall(r'["\.](cu[A-Z]\w+)', inspect.getsource(cuda))
    assert len(names) > 10 and all(hasattr(driver, name) for name in names)


def test_filelock(tmp_path):
    with archive.locked(tmp_path), pytest.raises(jl.CheckpointError, match="Another run"):
        jl.minimize(jnp.cosh, 1.0, checkpoint=tmp_path)
    assert jl.minimize(jnp.cosh, 1.0, checkpoint=tmp_path).success
