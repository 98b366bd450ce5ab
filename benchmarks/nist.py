"""NIST's 27 nonlinear regressions from both starts, at default settings, beside SciPy.

A run is solved if every parameter has 6 of the certified digits and the run reports success.
"""

import functools
import warnings

import jax
import numpy as np
import scipy.optimize

import jaxopt_lectures as jl
from benchmarks import harness, nist_problems
from benchmarks.nist_problems import Dataset, digits


def ours(data: Dataset) -> list[tuple[np.ndarray, bool, np.ndarray]]:
    fits = [jl.curve_fit(data.model, data.t, data.y, start) for start in data.starts]
    return [(fit.x, bool(fit.success), fit.standard_errors) for fit in fits]


def with_scipy(data: Dataset) -> list[tuple[np.ndarray, bool, None]]:
    residuals = jax.jit(lambda b: data.model(b, data.t) - data.y)
    jacobian = jax.jit(jax.jacfwd(residuals))
    fit = functools.partial(
        scipy.optimize.least_squares,
        lambda b: np.array(residuals(b)),
        jac=lambda b: np.array(jacobian(b)),
    )
    with warnings.catch_warnings(action="ignore"):
        return [(found.x, found.success, None) for found in map(fit, data.starts)]


def main() -> None:
    harness.start(__doc__)
    if (folder := nist_problems.folder()) is None:
        print("Skipped: set JAXOPT_LECTURES_DATA to a folder that holds nist/*.dat.")
        return
    datasets = {name: nist_problems.load(folder, name) for name in nist_problems.MODELS}
    rows = []
    for solver, fit in {"`curve_fit`": ours, "SciPy `least_squares`": with_scipy}.items():
        solved, short, error_digits = [], 0, []
        for name, data in datasets.items():
            for x, success, errors in fit(data):
                reached = digits(x, data.certified)
                solved += [reached] * (success and reached >= 6)
                short += success and reached < 6
                # Lanczos1's residuals are rounding, and so are its certified errors.
                if errors is not None and name != "Lanczos1":
                    error_digits.append(digits(errors, data.standard_errors))
            jax.clear_caches()
        fewest = f"{min(error_digits):.1f}" if error_digits else ""
        rows.append((solver, f"{len(solved)} of 54", short, f"{min(solved):.1f}", fewest))
    harness.print_table(
        ["call", "solved", "success short of 6 digits", "fewest digits", "in standard errors"], rows
    )


if __name__ == "__main__":
    main()
