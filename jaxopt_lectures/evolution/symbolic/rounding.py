"""Gives each constant of a formula no more digits than the data call for."""

from collections.abc import Callable, Iterator

from jaxopt_lectures.evolution.genomes.terms import Term, is_leaf
from jaxopt_lectures.evolution.symbolic.algebra import tidy

Path = tuple[int, ...]


def shortened(term: Term, is_good: Callable[[Term], bool]) -> Term:
    """`term`, tidied and with rounder constants, as far as it stays good."""
    for _ in range(2):  # Zeros and ones of the first round can make other constants merge.
        term = neat if is_good(neat := tidy(term)) else term
        constants = list(_constants(term, ()))
        for digits in range(16):
            for path, value in list(constants):
                rounded = float(f"{value:.{digits}g}") if digits else 0.0
                if rounded == value or is_good(_with(term, path, rounded)):
                    term = _with(term, path, rounded)
                    constants.remove((path, value))
    return neat if is_good(neat := tidy(term)) else term


def _constants(term: Term, path: Path) -> Iterator[tuple[Path, float]]:
    if term[0] == "c" and isinstance(term[1], float):  # An int is a power.
        yield path, term[1]
    for index in range(1, 1 if is_leaf(term) else len(term)):
        yield from _constants(term[index], (*path, index))


def _with(term: Term, path: Path, value: float) -> Term:
    if not path:
        return ("c", value)
    return (*term[: path[0]], _with(term[path[0]], path[1:], value), *term[path[0] + 1 :])
