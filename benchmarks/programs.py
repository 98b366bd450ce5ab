"""The public sets of programs at default settings, beside Clarabel, and on LPs beside HiGHS."""

import argparse
import statistics
import time
from collections.abc import Iterator
from typing import Any

import clarabel
import highspy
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


def highs(program: Any) -> Outcome:
    solver, size = highspy.Highs(), len(program.c)
    for option in ("output_flag", False), ("threads", 1), ("time_limit", _PEER_LIMIT):
        solver.setOptionValue(*option)
    solver.addVars(size, program.bounds.lower, program.bounds.upper)
    solver.changeColsCost(size, np.arange(size), program.c)
    for matrix, limits, room in (program.A, program.b, 0), (program.G, program.h, np.inf):
        if matrix is not None:
            rows = matrix.tocsr()
            entries = rows.nnz, rows.indptr[:-1], rows.indices, rows.data
            solver.addRows(len(limits), limits - room, limits, *entries)
    seconds = harness.seconds(solver.run)
    status = solver.modelStatusToString(solver.getModelStatus()).lower()
    answer = solver.getObjectiveValue() + program.constant if status == "optimal" else status
    return answer, seconds, seconds


def rows(name: str) -> Iterator[list[Any]]:
    programs = [(problem, jl.read_problem(problem.path)) for problem in listed(name)]
    for kind in dict.fromkeys(type(program) for _, program in programs):
        solvers = {"`InteriorPoint`": ours, "Clarabel": peer}
        solvers |= {"HiGHS": highs} if kind is jl.LinearProgram else {}
        for label, solve in solvers.items():
            outcomes = [
                (own, *solve(program)) for own, program in programs if type(program) is kind
            ]
            yield row(f"{name}, {kind.__name__}", label, outcomes)


def row(name: str, label: str, outcomes: list[Any]) -> list[Any]:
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
        (own for name in names for own in rows(name)),
    )
