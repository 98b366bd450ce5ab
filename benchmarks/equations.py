"""Dependability on CUTEst's square systems of equations, at default settings, beside SciPy.

Each starts from its standard point times `start_scale` in `equations.csv`. It is solved if no
equation exceeds 1e-8. A success that is not is a false root.
"""

import csv
import pathlib
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.flatten_util import ravel_pytree

import jaxopt_lectures as jl
from benchmarks import cutest_problems, harness

SOLVERS = {"`Dogleg`": None, "SciPy hybr": "hybr", "SciPy lm": "lm"}


def run(equations: Any, start: np.ndarray, method: str | None) -> tuple[bool, bool, int]:
    """Whether it solved them, whether it claims so, and its evaluations."""
    if method is None:
        found = jl.root(equations, start)
        evaluations = int(found.num_evals)
    else:
        fun, jac = (jax.jit(f) for f in (equations, jax.jacfwd(equations)))
        with warnings.catch_warnings(action="ignore"):
            found = scipy.optimize.root(fun, start, jac=jac, method=method, tol=1e-10)
        evaluations = found.nfev
    return (
        bool(np.abs(equations(jnp.asarray(found.x))).max() <= 1e-8),
        bool(found.success),
        evaluations,
    )


def main() -> None:
    harness.start(__doc__)
    with pathlib.Path(__file__).with_name("equations.csv").open(encoding="utf-8") as table:
        cases = [(row["name"], float(row["start_scale"])) for row in csv.DictReader(table)]
    outcomes: dict[str, dict[str, Any]] = {label: {} for label in SOLVERS}
    for name, scale in cases:
        source = cutest_problems.load(name)

        def equations(x: jax.Array, source: Any = source) -> jax.Array:
            return ravel_pytree(source.constraint(x)[0])[0]

        for label, method in SOLVERS.items():
            start = scale * np.asarray(source.y0, float)
            outcomes[label][f"{name} × {scale:g}"] = run(equations, start, method)
    harness.print_table(
        ["solver", "solved", "false roots", "false failures", "median evaluations", "unsolved"],
        (
            [
                label,
                f"{sum(solved for solved, _, _ in found.values())} of {len(found)}",
                sum(claims and not solved for solved, claims, _ in found.values()),
                sum(solved and not claims for solved, claims, _ in found.values()),
                f"{np.median([count for _, _, count in found.values()]):.0f}",
                ", ".join(case for case, (solved, _, _) in found.items() if not solved),
            ]
            for label, found in outcomes.items()
        ),
    )


if __name__ == "__main__":
    main()
