"""Derivatives of a NumPy function by finite differences, within bounds.

No one step suits every variable: rounding spoils a short one, and curvature a long one. So a step
is checked against a table of differences, as in Gill, Murray and Wright (1981), section 8.6.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from jaxopt_lectures.core import tolerances

_RATIO = 100  # Between one step and the next to try.
_OFFSETS = (1, -1, 2, -2, 3, -3, 4, -4)  # In steps. The first that can be evaluated serve.


def jacobian(
    function: Callable[[np.ndarray], np.ndarray],
    x: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    is_differenced: bool,
) -> np.ndarray:
    """With a last axis for `x`. If `is_differenced`, the function has the errors of this one."""
    centre = function(x)
    eps = float(np.finfo(centre.dtype).eps)
    eps = tolerances.DIFFERENCE_ERROR(eps) if is_differenced else eps

    def column(index: int) -> np.ndarray:
        def along(entry: float) -> np.ndarray | None:
            if not lower[index] <= entry <= upper[index]:
                return None
            found = function(np.where(np.arange(len(x)) == index, entry, x))
            return found if np.all(np.isfinite(found) | ~np.isfinite(centre)) else None

        best, least = np.zeros(centre.shape), np.inf
        for step in _steps(x[index], upper[index] - lower[index], eps):
            slope, error = _slope(along, x[index], centre.astype(float), step, eps)
            best, least = (slope, error) if error < least else (best, least)
            if least <= tolerances.SMOOTH_DIFFERENCES(eps):
                break
        return best

    if not np.all(np.isfinite(x)):
        return np.full((*centre.shape, len(x)), np.nan)
    return np.stack([column(index) for index in range(len(x))], axis=-1)


def _steps(x: float, width: float, eps: float) -> Iterator[float]:
    """The usual one for the size of `x`, then the one for a size of 1, then shorter and longer."""
    relative, longest = tolerances.CENTRAL_DIFFERENCE(eps), min(width / 5, max(abs(x), 1) / 10)
    first, unit = (min(relative * size, longest) for size in (abs(x) or 1, max(abs(x), 1)))
    shorter = (first / _RATIO**k for k in range(1, 5))
    longer = (unit * _RATIO**k for k in range(1, 3))
    between = (unit / _RATIO**k for k in range(1, 5) if unit / _RATIO**k > first)
    steps = dict.fromkeys(itertools.chain([first, unit], between, shorter, longer))
    return (step for step in steps if 16 * np.spacing(abs(x)) < step <= longest)


def _slope(
    along: Callable[[float], np.ndarray | None],
    x: float,
    centre: np.ndarray,
    step: float,
    eps: float,
) -> tuple[np.ndarray, float]:
    """That of the polynomial through three points, or if it bends much, five; and what part of the
    function's change is rounding or of a higher order than the second."""
    nodes, row, slope = [x], [centre], np.zeros_like(centre)
    sizes = [eps * _size(centre)]  # The rounding, and then the change of each order over a step.
    for node in (x + offset * step for offset in _OFFSETS):
        if (value := along(node)) is None:
            continue
        last, row = row, [value.astype(float)]  # Newton's divided differences.
        for before, other in zip(last, reversed(nodes), strict=True):
            row.append((row[-1] - before) / ((node - other) / step))
        slope += row[-1] * np.prod((x - np.array(nodes[1:])) / step) / step
        nodes.append(node)
        sizes.append(_size(row[-1]))
        if len(nodes) == 3 and sizes[0] + sizes[2] < tolerances.SMOOTH_DIFFERENCES(eps) * sizes[1]:
            return slope, (sizes[0] + sizes[2]) / sizes[1]
        if len(nodes) == 5 and (change := sizes[1] + sizes[2]) > 0:
            return slope, (sizes[0] + sizes[3] + sizes[4]) / change
        if len(nodes) == 5:
            break
    return slope, np.inf


def _size(array: np.ndarray) -> float:
    return float(np.max(np.abs(array), initial=0, where=np.isfinite(array)))
