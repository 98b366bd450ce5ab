"""A law is often simpler as one for ln y, 1/y or y², so the search tries those too."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from jaxopt_lectures.evolution.genomes.terms import Term


@dataclasses.dataclass(frozen=True)
class View:
    """`forward` of y is modelled, and `back` undoes it with the operators that it `needs`."""

    forward: Callable[[np.ndarray], np.ndarray]
    back: Callable[[Term], Term]
    needs: tuple[str, ...] = ()

    def target(self, y: np.ndarray) -> np.ndarray:
        seen = self.forward(y)
        seen = (seen - np.mean(seen)) / np.max(np.abs(seen))
        return seen / np.std(seen)


PLAIN = View(lambda y: y, lambda term: term)


@np.errstate(all="ignore")
def views_of(y: np.ndarray, rows: np.ndarray, operators: Sequence[str]) -> list[View]:
    """Those that the operators allow, and in which these `rows` vary. Most need y of one sign."""
    views, sign = [PLAIN], ("c", float(np.sign(y[0])))
    if np.all(y * sign[1] > 0):
        views += [
            View(lambda y: np.log(np.abs(y)), lambda term: ("*", sign, ("exp", term)), ("exp",)),
            View(np.square, lambda term: ("*", sign, ("sqrt", term)), ("sqrt",)),
            View(np.reciprocal, lambda term: ("/", ("c", 1.0), term), ("/",)),
        ]
    allowed = [view for view in views if set(view.needs) <= set(operators)]
    return [view for view in allowed if np.ptp(y[rows]) and np.isfinite(view.target(y[rows])).all()]
