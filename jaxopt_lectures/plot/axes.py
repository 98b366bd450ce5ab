"""The one place that imports matplotlib."""

from typing import Any


def given_or_new(ax: Any) -> Any:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("`jl.plot` needs matplotlib: `pip install matplotlib`.") from error
    return pyplot.subplots(layout="constrained")[1]
