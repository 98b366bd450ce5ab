"""The public sets of programs at default settings, beside Clarabel."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import clarabel
import jax
import numpy as np
from scipy import sparse

import jaxopt_lectures as jl
from benchmarks import harness
from benchmarks.program_sets import SETS, listed

_PEER_LIMIT = 20.0  # Seconds.
_PEER_ANSWERS = {"PrimalInfeasible": "infeasible", "DualInfeasible": "unbounded"}
# The value, or else the status; the seconds taken; and those of the first call.
Outcome = tuple[float | str, float, float]


def ours(program: Any) -> Outcome:
    first = harness.seconds(lambda: jl.solve(program))
    begin = time.perf_counter()
    result = jax.block_until_ready(jl.solve(program))
    seconds = time.perf_counter() - begin
    jax.clear_caches()
    status = jl.Status(int(result.status)).name.lower()
    return float(result.value) if result.success else status, seconds, first


def _peer_constraints(program: Any) -> Iterator[tuple[Any, np.ndarray, Any]]:
    if isinstance(program, jl.SemidefiniteProgram):
        for F0, F in zip(program.F0, program.F, strict=True):
            if F0.ndim == 1:
                yield -F.T, -F0, clarabel.NonnegativeConeT(len(F0))
                continue
            i, j = np.tril_indices(len(F0))
            weights = -np.where(i == j, 1, np.sqrt(2))
            yield (F[:, i, j] * weights).T, F0[i, j] * weights, clarabel.PSDTriangleConeT(len(F0))
        return
    if program.A is not None:
        yield program.A.tocsr(), program.b, clarabel.ZeroConeT(len(program.b))
    lower, upper = program.bounds.lower, program.bounds.upper
    identity = sparse.eye_array(len(lower), format="csr")
    rows = None if program.G is None else program.G.tocsr()
    for G, h in [(rows, program.h), (-identity, -lower), (identity, upper)]:
        if h is not None and (finite := np.isfinite(h)).any():
            yield G[finite], h[finite], clarabel.NonnegativeConeT(int(finite.sum()))


def peer(program: Any) -> Outcome:
    q = program.q if isinstance(program, jl.QuadraticProgram) else program.c
    P = program.P.tocsr() if hasattr(program, "P") else sparse.csc_matrix((len(q), len(q)))
    P = sparse.triu(P, format="csc")
    rows, limits, cones = zip(*_peer_constraints(program), strict=True)
    A = sparse.vstack(list(map(sparse.csc_matrix, rows)), format="csc")
    settings = clarabel.DefaultSettings()
    settings.verbose, settings.time_limit = False, _PEER_LIMIT
    settings.max_threads = 1
    found = clarabel.DefaultSolver(P, q, A, np.concatenate(limits), list(cones), settings).solve()
    status = str(found.status)
    answer = found.obj_val + program.constant if status == "Solved" else status
    return _PEER_ANSWERS.get(status, answer), found.solve_time, found.solve_time


def row(name: str, label: str, solve: Callable[[Any], Outcome]) -> list[Any]:
    outcomes = [(problem, *solve(jl.read_problem(problem.path))) for problem in listed(name)]
    missed = [(problem, answer) for problem, answer, *_ in outcomes if not problem.agrees(answer)]
    wrong = [
        problem.name
        for problem, answer in missed
        if not problem.is_rough and (isinstance(answer, float) or answer in _PEER_ANSWERS.values())
    ]
    seconds = [outcome[2] for outcome in outcomes]
    return [
        name,
        label,
        f"{len(outcomes) - len(missed)} of {len(outcomes)}",
        len(wrong),
        f"{statistics.geometric_mean(seconds):.4f} s",
        f"{max(seconds):.1f} s",
        f"{statistics.median(outcome[3] for outcome in outcomes):.2g} s",
        ", ".join(f"{problem.name} ({answer})" for problem, answer in missed),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("sets", nargs="*", default=SETS)
    names = list(filter(listed, harness.start(__doc__, parser).sets))
    solvers = {"`InteriorPoint`": ours, "Clarabel": peer}
    harness.print_table(
        [
            "set",
            "solver",
            "solved",
            "wrong claims",
            "geometric mean",
            "longest",
            "first call",
            "missed",
        ],
        (row(name, *solver) for name in names for solver in solvers.items()),
    )
