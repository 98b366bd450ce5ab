"""The strongest native peer for each job, core for core: hand-written C, DAQP and scikit-learn.

Times are CPU time over all threads, and the peers get one. An error is the largest gradient, KKT
residual or relative excess of the value.
"""

import argparse
import ctypes
import functools
import pathlib
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import daqp
import jax
import jax.numpy as jnp
import numpy as np
import threadpoolctl
from sklearn import linear_model

import jaxopt_lectures as jl
from benchmarks import batch_fit, batch_qp, harness

# A job's name, its peer's name, our run, the peer's, and the error of what either gives.
Job = tuple[str, str, Callable[[], Any], Callable[[], Any], Callable[[Any], Any]]


def _real() -> np.dtype:
    return jnp.zeros(0).dtype


@functools.cache
def _fit_peaks() -> Any:
    real, exp = ("double", "exp") if _real() == np.float64 else ("float", "expf")
    flags = ["-O3", "-march=native", "-mprefer-vector-width=512", "-ffast-math", "-shared", "-fPIC"]
    flags += [f"-Dreal={real}", f"-DEXP={exp}", f"-DEPSILON=(real){np.finfo(_real()).eps}"]
    with tempfile.TemporaryDirectory() as folder:
        source, target = pathlib.Path(__file__).with_name("peak_fit.c"), f"{folder}/peak_fit.so"
        subprocess.run(["cc", *flags, "-c", source, "-o", f"{target}.o"], check=True)
        # Linking with -ffast-math would flush subnormals in the whole process.
        subprocess.run(["cc", "-shared", f"{target}.o", "-o", target, "-lm"], check=True)
        function = ctypes.CDLL(target).fit_peaks
    array = np.ctypeslib.ndpointer(_real(), flags="C")
    function.argtypes = [array, array, array, ctypes.c_long, ctypes.c_long, ctypes.c_double]
    return function


def _fits(count: int, points: int) -> Job:
    curves = batch_fit.make_curves(count, points).astype(_real())
    t, on_device = np.linspace(-5, 5, points, dtype=_real()), jnp.asarray(curves)

    def peer() -> np.ndarray:
        found = np.tile(batch_fit.GUESS.astype(_real()), (count, 1))
        _fit_peaks()(found, t, curves, count, points, harness.by_precision(1e-11, 1e-5))
        return found

    error = functools.partial(batch_fit.largest_gradient, curves=on_device)
    name = f"{count:,} fits of {points:,} points"
    return name, "hand-written C", lambda: batch_fit.ours(on_device), peer, error


def fits() -> Iterator[Job]:
    if shutil.which("cc"):
        yield from (_fits(16_384, 64), _fits(2048, 1024))


def _programs(
    name: str, data: tuple[Any, ...], ours: Callable[[], Any], is_set_up_once: bool = False
) -> Job:
    P, q, A, b, G, h = (np.array(own, float) for own in data)
    rows, upper = np.concatenate([A, G], axis=1), np.concatenate([b, h], axis=1)
    lower, count = np.concatenate([b, np.full_like(h, -1e30)], axis=1), b.shape[1]
    kinds = np.repeat([5, 0], [count, h.shape[1]]).astype(ctypes.c_int)
    each = list(zip(P, q, rows, upper, lower, strict=True))

    (model := daqp.Model()).setup(*each[0], kinds)

    def updated(q: np.ndarray) -> Any:
        model.update(f=q)
        return model.solve()

    def peer() -> tuple[np.ndarray, ...]:
        found = [updated(own[1]) if is_set_up_once else daqp.solve(*own, kinds) for own in each]
        multipliers = np.array([own[3]["lam"] for own in found])
        return np.array([own[0] for own in found]), *np.split(multipliers, [count], axis=1)

    return name, "DAQP", ours, peer, lambda found: batch_qp.kkt_error(data, *found).max()


def programs() -> Iterator[Job]:
    data = batch_qp.random_programs()
    yield _programs("1,024 QPs of 16 variables", data, lambda: batch_qp.ours(data))

    P, A, b, G, h = (data[k][0] for k in (0, 2, 3, 4, 5))

    def sharing() -> tuple[jax.Array, ...]:
        found = jl.solve_batch(jl.QuadraticProgram(P, jl.each(data[1]), A, b, G, h))
        return found.x, found.multipliers.eq, found.multipliers.ineq

    copies = [jnp.broadcast_to(own[0], own.shape) for own in data]
    name = "The same, differing only in q"
    yield _programs(name, (copies[0], data[1], *copies[2:]), sharing, is_set_up_once=True)


def lasso() -> Iterator[Job]:
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(500, 2000)), rng.normal(size=2000) * (rng.random(2000) < 0.05)
    X, y = X.astype(_real()), (X @ weights + rng.normal(size=500)).astype(_real())
    alphas = np.abs(X.T @ y).max() / 500 * np.geomspace(1, 0.02, 20)
    by_columns, args, tol = (
        np.asfortranarray(X),
        jax.device_put((X, y)),
        harness.by_precision(1e-10, 1e-5),
    )

    def residuals(w: jax.Array, X: jax.Array, y: jax.Array) -> jax.Array:
        return X @ w - y

    def fit(start: Any, alpha: float) -> jl.Result:
        return jl.least_squares(residuals, start, args=args, penalty=jl.penalties.L1(500 * alpha))

    def path() -> jax.Array:
        found: Any = np.zeros(2000)
        for alpha in alphas:
            found = fit(found, alpha)
        return found.x

    def peer(alphas: np.ndarray) -> np.ndarray:
        options = {"alphas": alphas, "tol": tol, "max_iter": 100_000, "copy_X": False}
        return linear_model.lasso_path(by_columns, y, **options)[1][:, -1]

    def error(w: np.ndarray) -> float:
        slope = X.T @ (X @ (w := np.asarray(w, float)) - y) / 500
        return np.max(np.where(w, abs(slope + alphas[-1] * np.sign(w)), abs(slope) - alphas[-1]))

    one = functools.partial(fit, np.zeros(2000), alphas[-1])
    yield (
        "A lasso of 500 × 2,000",
        "scikit-learn",
        lambda: one().x,
        lambda: peer(alphas[-1:]),
        error,
    )
    yield "Its path of 20 weights", "scikit-learn", path, lambda: peer(alphas), error


def row(name: str, peer_name: str, ours: Any, peer: Any, error: Any) -> list[str]:
    errors = [f"{float(error(run())):.0e}" for run in (peer, ours)]
    with threadpoolctl.threadpool_limits(1):
        theirs, own = harness.cpu_race(peer, ours, rounds=15)
    times = f"{theirs * 1e3:.3g} ms", f"{own * 1e3:.3g} ms"
    return [name, peer_name, *times, f"{theirs / own:.2f}×", *errors]


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (fits, programs, lasso)}
    parser = argparse.ArgumentParser()
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    names = harness.start(__doc__, parser).jobs
    harness.print_table(
        ["job", "peer", "its time", "ours", "speed", "its error", "our error"],
        (row(*job) for name in names for job in jobs[name]()),
    )
