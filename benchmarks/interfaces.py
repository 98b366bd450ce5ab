"""Every family through each way of calling it: the first call, and then a warm one."""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import jaxopt_lectures as jl
from benchmarks import harness
from benchmarks.program_sets import listed

BATCH = 32
# Each takes a vector of data, which may be marked by `each`, and its length.
Solve = Callable[[Any, int], jl.Result]


def _design(size: int) -> np.ndarray:
    return np.random.default_rng(1).normal(size=(size, max(size // 8, 2))) / size**0.5


def _chain(size: int) -> Any:
    return scipy.sparse.diags_array([1.0, -0.7], offsets=[0, 1], shape=(size - 1, size))


def minimize(y: Any, size: int) -> jl.Result:
    def loss(x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.sum(jnp.cosh(x - y)) + jnp.sum(jnp.diff(x) ** 2)

    return jl.minimize(loss, np.zeros(size), args=(y,))


def curve_fit(y: Any, size: int) -> jl.Result:
    t = np.linspace(0, 3, size)
    return jl.curve_fit(lambda p, t: p[0] * jnp.sin(t + p[1]) + p[2], t, y, np.ones(3))


def root(y: Any, size: int) -> jl.Result:
    return jl.root(lambda x, y: 3 * x + x**3 - jnp.roll(x, 1) - y, np.zeros(size), args=(y,))


def constraints(y: Any, size: int) -> jl.Result:
    def steepness(x: jax.Array, _: jax.Array) -> jax.Array:
        return jnp.diff(x) ** 2 + x[1:] ** 2 - 0.3

    return jl.minimize(
        lambda x, y: jnp.sum((x - y) ** 2), np.zeros(size), args=(y,), ineq=steepness
    )


def lasso(y: Any, size: int) -> jl.Result:
    X, penalty = _design(size), jl.penalties.L1(0.05)
    return jl.least_squares(lambda w, X, y: X @ w - y, 0 * X[0], args=(X, y), penalty=penalty)


def dense_qp(y: Any, size: int) -> jl.Result:
    G = _chain(size).toarray()
    return jl.solve(jl.QuadraticProgram(np.eye(size), y, G=G, h=np.full(size - 1, 0.1)))


def sparse_qp(y: Any, size: int) -> jl.Result:
    P = scipy.sparse.eye_array(size)
    return jl.solve(jl.QuadraticProgram(P, y, G=_chain(size), h=np.full(size - 1, 0.1)))


# With a small and a large length of data.
FAMILIES: dict[str, tuple[Solve, int, int]] = {
    own.__name__: (own, *sizes)
    for own, *sizes in [
        (minimize, 7, 700),
        (curve_fit, 30, 7000),
        (root, 7, 150),
        (constraints, 7, 700),
        (lasso, 40, 1500),
        (dense_qp, 7, 90),
        (sparse_qp, 150, 3000),
    ]
}
WAYS = ["one solve", "in `jit`", "`each`", "`vmap`", "`grad`", "`jit(vmap(grad))`"]


def cell(run: Callable[[], Any]) -> str:
    first, warm = harness.seconds(run), min(harness.seconds(run) for _ in range(5))
    return f"{first:.1f}; {1e3 * warm:.3g}"


def row(name: str, size: int) -> list[str]:
    solve, noise = FAMILIES[name][0], np.random.default_rng(0).normal(0, 0.3, (BATCH, size))
    data = jnp.asarray(np.sin(np.linspace(0, 3, size)) + noise)

    def answer(y: Any) -> jax.Array:
        return solve(y, size).x

    slope, one = jax.grad(lambda y: jnp.sum(answer(y) ** 2)), data[0]
    calls = [(answer, one), (jax.jit(answer), one), (answer, jl.each(data))]
    calls += [(jax.vmap(answer), data), (slope, one), (jax.jit(jax.vmap(slope)), data)]
    cells = [cell(functools.partial(*call)) for call in calls]
    assert solve(jl.each(data), size).success.all()
    return [f"{name}, {size:,}", *cells]


def through_cvxpy() -> Iterator[list[str]]:
    for size in (40, 800):
        X, y = _design(size), np.sign(np.random.default_rng(0).normal(size=size))
        w = cp.Variable(X.shape[1])
        costs = {
            "lasso": cp.sum_squares(X @ w - y) + 0.1 * cp.norm1(w),
            "logistic": cp.sum(cp.logistic(-cp.multiply(y, X @ w))) + 0.1 * cp.sum_squares(w),
        }
        for name, cost in costs.items():
            problems = [cp.Problem(cp.Minimize(cost)) for _ in range(2)]
            runs = (
                functools.partial(problem.solve, solver=solver, warm_start=False)
                for problem, solver in zip(problems, (jl.CvxpySolver(), cp.CLARABEL), strict=True)
            )
            yield [f"{name}, {size}", *map(cell, runs)]


def from_the_command_line(folder: str) -> Iterator[list[str]]:
    """Each call is a process. The later ones find the first one's kernel in the `folder`."""
    for problem in (*listed("netlib")[:1], *listed("large")[:1]):
        command = [sys.executable, "-m", "jaxopt_lectures", "solve", str(problem.path)]
        settings = os.environ | {"JAXOPT_LECTURES_CACHE": folder}
        run = functools.partial(
            subprocess.check_call, command, env=settings, stdout=subprocess.DEVNULL
        )
        yield [problem.name, cell(run)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("jobs", nargs="*", default=[*FAMILIES, "cvxpy", "command"])
    names, units = harness.start(__doc__, parser).jobs, "s; ms"
    sized = [(name, size) for name in names if name in FAMILIES for size in FAMILIES[name][1:]]
    harness.print_table([units, *WAYS], (harness.in_fresh_process(row, *own) for own in sized))
    if "cvxpy" in names:
        harness.print_table([units, "CVXPY", "with Clarabel"], through_cvxpy())
    if "command" in names:
        with tempfile.TemporaryDirectory() as folder:
            harness.print_table([units, "the command line"], from_the_command_line(folder))
