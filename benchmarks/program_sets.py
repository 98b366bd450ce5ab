"""The public sets of linear, quadratic and semidefinite programs, and their reference answers."""

import csv
import dataclasses
import decimal
import os
import pathlib

SETS = ("netlib", "netlib_infeasible", "maros_meszaros", "sdplib", "large")


@dataclasses.dataclass(frozen=True)
class Listed:
    """`answer` is an optimal value as printed, `infeasible` or `unbounded`."""

    name: str
    path: pathlib.Path
    answer: str

    @property
    def is_rough(self) -> bool:
        return self.name.startswith("hinf")

    def agrees(self, found: float | str) -> bool:
        """To 1e-6, relative to at least 1, or to a unit in the last printed digit."""
        if isinstance(found, str) or self.answer.isalpha():
            return found == self.answer
        best = decimal.Decimal(self.answer)
        digit = 10.0 ** int(best.as_tuple().exponent) if self.path.suffix == ".dat-s" else 0
        return abs(found - float(best)) <= max(1e-6 * max(abs(float(best)), 1), digit)


def listed(name: str, size_class: str = "small") -> list[Listed]:
    """The problems of one set, or none if `JAXOPT_LECTURES_DATA` does not hold it."""
    folder = pathlib.Path(os.environ.get("JAXOPT_LECTURES_DATA", "")) / name
    if not (folder / "optima.csv").exists():
        return []
    with open(folder / "optima.csv", encoding="utf-8", newline="") as file:
        rows = [
            row for row in csv.DictReader(file) if row.get("size_class", size_class) == size_class
        ]
    return [
        Listed(
            row["name"],
            folder / row["file"],
            row.get("optimum") or row["checked_optimum"] or row["published_optimum"],
        )
        for row in rows
    ]
