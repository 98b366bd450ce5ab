"""All of a GPU's kernel that can be checked without a card."""

import functools
import gc
import importlib.util
import inspect
import pathlib
import re
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lectures as jl
from jaxopt_lectures.compiler import kernels
from jaxopt_lectures.compiler.calls import launching
from jaxopt_lectures.compiler.ir.refusal import Unsupported
from jaxopt_lectures.compiler.pipeline import generate
from jaxopt_lectures.compiler.request import Request
from jaxopt_lectures.compiler.targets import cuda, ptx
from jaxopt_lectures.drivers.schedule import Plan
from tests.compiler import stand_in, test_elementwise, test_rules, workloads
from tests.compiler.helpers import assert_same, on_xla, trace
from tests.helpers import assert_close, assert_solved, rosenbrock

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="has a card"),
]


def kernel_of(closed, target=ptx.Threads):
    return target().kernel(generate(closed, [True] * len(closed.in_avals), target()))


def assemble(kernel, folder):
    """The bytes of stack, and of spilled registers, that NVIDIA's assembler reports for an H100."""
    pytest.importorskip("nvidia.cuda_nvcc")
    package = pathlib.Path(*importlib.util.find_spec("nvidia.cuda_nvcc").submodule_search_locations)
    (folder / "kernel.ptx").write_text(kernel.ptx)
    command = [package / "bin" / "ptxas", "-v", "-arch=sm_90", "kernel.ptx"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ".extern" not in kernel.ptx  # Nothing would link it.
    return [int(re.search(rf"(\d+) bytes {what}", done.stderr)[1]) for what in ("stack", "spill")]


def minimise_to_a_tol(start):
    return jl.minimize(workloads.rosenbrock, start, jl.BFGS(tol=1e-3), engine="xla").x


@pytest.mark.parametrize(
    ("function", "length", "most_stack", "most_spilled"),
    [
        (minimise_to_a_tol, 10, 1024, 512),
        (workloads.fit, 64, 4096, 2048),
    ],  # A fit has the judge too.
)
def test_the_headline_kernels_fit_the_registers(
    function, length, most_stack, most_spilled, tmp_path
):
    stack, spilled = assemble(kernel_of(workloads.traced(function, length, np.float32)), tmp_path)
    assert stack <= most_stack and spilled <= most_spilled


@pytest.mark.parametrize("name", test_rules.CASES)
@pytest.mark.sampled(5)
def test_every_rule_assembles(name, tmp_path, monkeypatch):
    monkeypatch.setattr(ptx.Threads, "most_scratch", 2**16)  # So that a thread takes each.
    closed = trace(test_rules.CASES[name], test_rules.arguments((4, 19)), [True] * 3)
    assert assemble(kernel_of(closed), tmp_path)[0] < 2**16


# One case differs between platforms by design, and the other takes the stand-in too long.
@pytest.mark.parametrize("name", sorted(set(test_rules.CASES) - {"platforms", "spectra"}))
@pytest.mark.sampled(5)
def test_every_rule_runs_on_a_warp(name, driver, tmp_path):
    case, inputs = test_rules.CASES[name], test_rules.arguments((6, 45), rows=3)
    kernel = kernel_of(closed := trace(case, inputs, [True] * 3), ptx.Warps)
    assemble(kernel, tmp_path)
    driver.texts[kernel.ptx] = kernel._text
    shapes = [jax.ShapeDtypeStruct((3, *x.shape), x.dtype) for x in closed.out_avals]
    launch = functools.partial(kernel, rows=3, lanes=2)
    found = launching._results(kernel, launch, shapes, *inputs)
    assert_same(found, on_xla(case, *inputs), 2000, floor=1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_function_assembles(dtype, tmp_path):
    functions = test_elementwise.EXACT | test_elementwise.ROUNDED
    closed = jax.make_jaxpr(lambda x: [f(x) for f in functions.values()])(dtype(1))
    assert assemble(kernel_of(closed), tmp_path)[1] == 0


def test_what_a_card_lacks_is_named():
    with pytest.raises(Unsupported, match="fmod"):
        kernel_of(jax.make_jaxpr(jax.lax.rem)(1.0, 2.0))
    with pytest.raises(Unsupported, match="bytes of working memory"):
        kernel_of(jax.make_jaxpr(lambda x: jnp.cumsum(x) @ x)(np.ones(10_000)))


@pytest.mark.parametrize(
    ("function", "size", "rows", "cause"),
    [
        (jnp.sin, 10, None, "single solve"),
        (jnp.sin, 3000, 9, "3,000 entries"),
        (lambda x: jnp.cumsum(x) @ x, 2000, 9, "working memory"),
    ],
)
def test_a_gpu_leaves_large_solves_to_xla_unless_asked(function, size, rows, cause, driver):
    call = jax.make_jaxpr(function)(np.ones(size)), [rows is not None], rows, "cuda"
    with pytest.raises(Unsupported, match=f'{cause}.*engine="kernel"'):
        kernels.find_kernel(*call, Request())
    assert kernels.find_kernel(*call, Request(is_forced=True)).takes_warps


@pytest.fixture
def driver(monkeypatch):
    """With this, what is lowered for the CPU launches a GPU's kernel on the stand-in."""
    driver = stand_in.Driver()

    def find_kernel(closed, mapped, rows, platform, *rest):
        kernel = kernels.find_kernel(closed, mapped, rows, "cuda", *rest)
        driver.texts[kernel.ptx] = kernel._text
        return kernel

    monkeypatch.setattr(launching, "find_kernel", find_kernel)
    monkeypatch.setattr(Plan, "_direct", lambda *_: None)  # As on a GPU, nothing bypasses XLA.
    monkeypatch.setattr(cuda, "check_bindings", lambda: None)
    monkeypatch.setattr(cuda, "buffer_callback", stand_in.on_device)
    monkeypatch.setattr(cuda, "_first_device", lambda: 0)
    monkeypatch.setattr(cuda, "driver", lambda: driver)
    yield driver
    jax.clear_caches()
    gc.collect()
    cuda._RETIRED.clear()
    assert not driver.contexts


def test_warps_take_row_after_row(driver):
    starts = np.random.default_rng(0).uniform(-2, 2, (200, 2))

    @jax.jit
    def solve(starts):
        problem = jl.Objective(rosenbrock, 1.0)
        return [jl.solve_batch(problem, jl.each(starts), lanes=n) for n in (64, None)]

    few, many = solve(starts)
    assert_solved(few, np.ones((200, 2)))
    jax.tree.map(np.testing.assert_array_equal, few, many)
    assert sorted(driver.blocks) == [1, 2] and len(driver.modules) == 1


def test_a_large_solve_has_a_warp(driver):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(700, 3)), rng.normal(size=(3, 700))
    problem = jl.LeastSquares(lambda w, y: X @ w - y, args=(jl.each(y),))

    def solve(lanes):
        run = jax.jit(lambda x0: jl.solve_batch(problem, x0, engine="kernel", lanes=lanes))
        return jax.block_until_ready(run(np.ones(3)))

    few, many = solve(2), solve(None)
    assert_solved(few, np.linalg.lstsq(X, y.T)[0].T)
    jax.tree.map(np.testing.assert_array_equal, few, many)
    assert driver.blocks == [2, 3]


def test_a_derivative_launches_with_the_real_drivers_signatures(driver):
    def root(a):
        return jl.minimize(lambda x: x**4 / 4 - a * x, 1.0, engine="kernel").x

    a = np.linspace(1, 2, 5)
    assert_close(jax.jit(jax.vmap(jax.grad(root)))(a), a ** (-2 / 3) / 3)
    assert_close(root(8.0), 2)
    assert len(driver.blocks) == 3
    calls = len(driver.calls)
    jax.clear_caches()
    gc.collect()
    assert len(driver.calls) == calls  # A stream might be capturing.
    assert_close(root(27.0), 3)
    assert len(driver.modules) == 1
    real = pytest.importorskip("cuda.bindings.driver")
    for name, count in set(driver.calls):
        assert len(inspect.signature(getattr(real, name)).parameters) == count, name


def test_the_drivers_errors_reach_the_caller(driver):
    driver.cuLaunchKernel = lambda *arguments: (701,)
    with pytest.raises(Exception, match="`cuLaunchKernel` failed with 701"):
        jax.block_until_ready(jl.minimize(jnp.cosh, 1.0, engine="kernel"))


def test_a_fault_of_the_driver_leaves_the_solve_to_xla(driver):
    driver.cuModuleLoadData = lambda address: (222,)
    problem, starts = jl.Objective(jnp.cosh), jl.each(np.ones(3))
    assert_solved(jax.jit(lambda: jl.solve_batch(problem, starts))(), np.zeros(3))
    with pytest.raises(ValueError, match="`cuModuleLoadData` failed with 222"):
        jl.minimize(jnp.cosh, 1.0, engine="kernel")
