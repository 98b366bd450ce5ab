"""The solver that a problem gets when the user names none."""

import functools
from typing import Any

import optax

from jaxopt_lectures.conic.interior_point import InteriorPoint
from jaxopt_lectures.conic.program import ConicProgram
from jaxopt_lectures.core.chart import Chart
from jaxopt_lectures.core.flat import FlatView
from jaxopt_lectures.core.least_squares import LeastSquares
from jaxopt_lectures.core.records import PyTree
from jaxopt_lectures.core.solver import Solver
from jaxopt_lectures.fitting.levenberg_marquardt import LevenbergMarquardt
from jaxopt_lectures.smooth.bfgs import BFGS
from jaxopt_lectures.smooth.lbfgs import LBFGS
from jaxopt_lectures.training.optax_solver import Optax
from jaxopt_lectures.training.proximal_gradient import ProximalGradient

# BFGS copes better with poor conditioning; past this size its n² work per step outweighs that.
_LARGEST_DENSE = 100


def default_solver(problem: Any, x: PyTree, **options: Any) -> Solver:
    """`InteriorPoint` for a program; Adam with `has_key`; `ProximalGradient` under a Laplace
    prior; `LevenbergMarquardt` for a sum of squares; otherwise `BFGS` up to 100 variables, and
    `LBFGS` beyond."""
    if isinstance(problem, ConicProgram):
        return InteriorPoint(**options)
    chart = Chart(problem, x)
    if problem.has_key:
        steps = options.pop("max_steps", 10_000)
        return Optax(_annealed_adam(steps), epochs=steps, **options)
    if chart.has_kinks:
        return ProximalGradient(**options)
    if isinstance(problem, LeastSquares) and chart.is_gaussian:
        return LevenbergMarquardt(**options)
    return (BFGS if FlatView(x).size <= _LARGEST_DENSE else LBFGS)(**options)


@functools.lru_cache(maxsize=16)  # A new optimiser would compile anew.
def _annealed_adam(steps: int) -> optax.GradientTransformation:
    return optax.adam(optax.cosine_decay_schedule(0.01, max(steps, 1)))
