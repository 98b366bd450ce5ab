"""The 27 nonlinear regression problems of NIST's Statistical Reference Datasets.

Their `.dat` files are read from `nist/` in the folder named by `JAXOPT_LECTURES_DATA`.
"""

import os
import pathlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.numpy import exp, pi

Model = Callable[[jax.Array, jax.Array], jax.Array]


def _saturation(b: jax.Array, t: jax.Array) -> jax.Array:
    return b[0] * (1 - exp(-b[1] * t))


def _chwirut(b: jax.Array, t: jax.Array) -> jax.Array:
    return exp(-b[0] * t) / (b[1] + b[2] * t)


def _decays(b: jax.Array, t: jax.Array) -> jax.Array:
    return b[0] * exp(-b[1] * t) + b[2] * exp(-b[3] * t) + b[4] * exp(-b[5] * t)


def _two_peaks(b: jax.Array, t: jax.Array) -> jax.Array:
    first, second = (t - b[3]) / b[4], (t - b[6]) / b[7]
    return b[0] * exp(-b[1] * t) + b[2] * exp(-(first**2)) + b[5] * exp(-(second**2))


def _cubics(b: jax.Array, t: jax.Array) -> jax.Array:
    return (b[0] + t * (b[1] + t * (b[2] + t * b[3]))) / (1 + t * (b[4] + t * (b[5] + t * b[6])))


def _cycles(b: jax.Array, t: jax.Array) -> jax.Array:
    def wave(period: jax.Array | float, first: int) -> jax.Array:
        return b[first] * jnp.cos(2 * pi * t / period) + b[first + 1] * jnp.sin(2 * pi * t / period)

    return b[0] + wave(12, 1) + wave(b[3], 4) + wave(b[6], 7)


MODELS: dict[str, Model] = {
    "Bennett5": lambda b, t: b[0] * (b[1] + t) ** (-1 / b[2]),
    "BoxBOD": _saturation,
    "Chwirut1": _chwirut,
    "Chwirut2": _chwirut,
    "DanWood": lambda b, t: b[0] * t ** b[1],
    "ENSO": _cycles,
    "Eckerle4": lambda b, t: b[0] / b[1] * exp(-(((t - b[2]) / b[1]) ** 2) / 2),
    "Gauss1": _two_peaks,
    "Gauss2": _two_peaks,
    "Gauss3": _two_peaks,
    "Hahn1": _cubics,
    "Kirby2": lambda b, t: (b[0] + t * (b[1] + t * b[2])) / (1 + t * (b[3] + t * b[4])),
    "Lanczos1": _decays,
    "Lanczos2": _decays,
    "Lanczos3": _decays,
    "MGH09": lambda b, t: b[0] * t * (t + b[1]) / (t * (t + b[2]) + b[3]),
    "MGH10": lambda b, t: b[0] * exp(b[1] / (t + b[2])),
    "MGH17": lambda b, t: b[0] + b[1] * exp(-t * b[3]) + b[2] * exp(-t * b[4]),
    "Misra1a": _saturation,
    "Misra1b": lambda b, t: b[0] * (1 - 1 / (1 + b[1] * t / 2) ** 2),
    "Misra1c": lambda b, t: b[0] * (1 - 1 / jnp.sqrt(1 + 2 * b[1] * t)),
    "Misra1d": lambda b, t: b[0] * b[1] * t / (1 + b[1] * t),
    "Nelson": lambda b, t: b[0] - b[1] * t[0] * exp(-b[2] * t[1]),
    "Rat42": lambda b, t: b[0] / (1 + exp(b[1] - b[2] * t)),
    "Rat43": lambda b, t: b[0] / (1 + exp(b[1] - b[2] * t)) ** (1 / b[3]),
    "Roszman1": lambda b, t: b[0] - b[1] * t - jnp.arctan(b[2] / (t - b[3])) / pi,
    "Thurber": _cubics,
}


class Dataset(NamedTuple):
    model: Model
    t: np.ndarray
    y: np.ndarray
    starts: np.ndarray  # The far start, then the near one.
    certified: np.ndarray
    standard_errors: np.ndarray


def folder() -> pathlib.Path | None:
    root = os.environ.get("JAXOPT_LECTURES_DATA")
    return path if root and (path := pathlib.Path(root, "nist")).is_dir() else None


def load(directory: pathlib.Path, name: str) -> Dataset:
    lines = (directory / f"{name}.dat").read_text(encoding="ascii").splitlines()
    words = [line.split() for line in lines]
    # "b1 = start 1, start 2, certified value, standard deviation"; the data begin on line 61.
    parameters = np.array(
        [w[2:] for w in words if len(w) == 6 and w[1] == "=" and w[0] != "y"], float
    ).T
    columns = np.loadtxt(lines[60:]).T
    y = np.log(columns[0]) if name == "Nelson" else columns[0]  # Its model is for log y.
    return Dataset(MODELS[name], columns[1:].squeeze(), y, parameters[:2], *parameters[2:])


def digits(found: np.ndarray, certified: np.ndarray) -> float:
    """How many digits of the worst entry agree, of the 11 that are certified."""
    worst = np.nan_to_num(np.abs(np.asarray(found) / certified - 1), nan=1).max()
    return float(-np.log10(np.clip(worst, 1e-11, 1)))
