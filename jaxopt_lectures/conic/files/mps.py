"""MPS and QPS files, through HiGHS."""

import pathlib
import tempfile
from typing import Any

import numpy as np
import scipy.sparse

from jaxopt_lectures.conic.files.mps_layout import free_layout
from jaxopt_lectures.conic.program import ConicProgram
from jaxopt_lectures.conic.quadratic import LinearProgram, QuadraticProgram
from jaxopt_lectures.problems.bounds import Bounds

# As wide as HiGHS allows. It drops smaller entries of a matrix, and says so with this word.
_OPTIONS = {"small_matrix_value": 1e-12, "large_matrix_value": np.inf, "infinite_cost": np.inf}
_DROPPED = "|value|"


def read_mps(text: list[str]) -> ConicProgram:
    """Rows with equal limits become Ax = b. Gx ≤ h has the upper limits, then the lower ones."""
    model = _parse(free_layout(text))
    lp, size = model.lp_, model.lp_.num_col_
    if size == 0:
        raise ValueError("there are no columns.")
    matrix = _sparse(lp.a_matrix_, lp.num_row_, size).tocsr()
    low, high, lower, upper = map(
        np.array, (lp.row_lower_, lp.row_upper_, lp.col_lower_, lp.col_upper_)
    )
    equal = low == high
    above, below = (high < np.inf) & ~equal, (low > -np.inf) & ~equal
    crossed = lower > upper  # `Bounds` would refuse these, but the file only means infeasible.
    sides = [matrix[above], -matrix[below], scipy.sparse.eye_array(size, format="csr")[crossed]]
    G, h = scipy.sparse.vstack(sides), np.concatenate([high[above], -low[below], upper[crossed]])

    fields: dict[str, Any] = {
        "bounds": Bounds(lower, np.where(crossed, np.inf, upper)),
        "constant": lp.offset_,
        "maximize": lp.sense_.name == "kMaximize",
    }
    if equal.any():
        fields |= {"A": matrix[equal], "b": low[equal]}
    if len(h):
        fields |= {"G": G, "h": h}
    if not model.hessian_.dim_:
        return LinearProgram(np.array(lp.col_cost_), **fields)
    triangle = _sparse(model.hessian_, size, size)
    P = triangle + scipy.sparse.tril(triangle, -1).T
    return QuadraticProgram(P, np.array(lp.col_cost_), **fields)


def _sparse(matrix: Any, *shape: int) -> scipy.sparse.csc_array:
    return scipy.sparse.csc_array((matrix.value_, matrix.index_, matrix.start_), shape, float)


def _parse(lines: list[str]) -> Any:
    """HiGHS's model. What it warns of it has skipped, so a warning is an error here."""
    try:
        import highspy
    except ImportError as error:
        raise ImportError(
            "Reading MPS and QPS files needs highspy: install `jaxopt-lectures[files]`."
        ) from error

    highs, complaints = highspy.Highs(), []
    for name, value in (_OPTIONS | {"log_to_console": False}).items():
        highs.setOptionValue(name, value)

    def listen(event: Any) -> None:
        kind, _, message = event.message.partition(":")
        if kind == "ERROR" or (kind == "WARNING" and _DROPPED not in message):
            complaints.append(message.strip().replace('"␣', '"'))

    highs.cbLogging.subscribe(listen)
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "problem.mps")  # The only extension that it takes.
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")
        failed = highs.readModel(str(path)) == highspy.HighsStatus.kError
    if failed or complaints:
        raise ValueError(f"malformed MPS. HiGHS says: {next(iter(complaints), 'nothing')}")
    return highs.getModel()
