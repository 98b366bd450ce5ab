"""Steepest descent."""

from jaxopt_lectures.core.derivatives import Surface
from jaxopt_lectures.core.records import spec
from jaxopt_lectures.smooth.descent import LineSearchSolver
from jaxopt_lectures.smooth.geometry import Heading, Move, Point
from jaxopt_lectures.smooth.stopping import Precision


@spec
class GradientDescent(LineSearchSolver):
    """w ← w − εg, with ε from `line_search`.

    A search first tries ε = sᵀs / sᵀy from the last move (Barzilai and Borwein, 1988).
    """

    def _steer(
        self, surface: Surface, here: Point, precision: Precision, memory: None, move: Move
    ) -> Heading:
        direction = -here.gradient
        return Heading(direction=direction, guess=move.model_step(here.gradient, direction))
