"""Update rules and a schedule, as plain optax parts."""

from jaxopt_lectures.training.rules import momentum, robbins_monro, two_gradient_momentum

__all__ = ["momentum", "robbins_monro", "two_gradient_momentum"]
