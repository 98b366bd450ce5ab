"""Optax passes extra arguments by name."""

import inspect
from collections.abc import Callable
from typing import Any


def keywords_for(function: Callable[..., Any], offer: dict[str, Any]) -> dict[str, Any]:
    """The part of `offer` that `function` takes."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: given for name, given in offer.items() if takes_all or name in parameters}
