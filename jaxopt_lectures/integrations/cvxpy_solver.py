"""`CvxpySolver`, which imports CVXPY only when it is made."""

from typing import Any


class CvxpySolver:
    """`InteriorPoint` as a solver for CVXPY: `problem.solve(solver=jl.CvxpySolver())`.

    It works in float64. The options of `InteriorPoint` may be given here, or to `problem.solve`.
    """

    def __new__(cls, **options: Any) -> Any:
        try:
            from jaxopt_lectures.integrations.cvxpy_interface import ConicInterface
        except ImportError as error:
            raise ImportError(
                "`CvxpySolver` needs CVXPY: install `jaxopt-lectures[cvxpy]`."
            ) from error
        return ConicInterface(options)
