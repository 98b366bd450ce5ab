"""Makes `mask * x` a choice between x and zero, as in `(t > 1) * sqrt(t - 1)`.

XLA does so for a boolean mask of the product's shape, and so JAX takes False · NaN for 0. But
`vmap` and `jacfwd` broadcast the mask, and a batch or a Jacobian would then get NaN.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.tracing.quirks import bind
from jaxopt_lectures.tracing.rewriting import equations, evaluate


@dataclasses.dataclass(frozen=True)
class _Mask:
    """The `numbers` that some `flags` were converted to."""

    numbers: Any
    flags: Any


def _converts_flags(eqn: Any) -> bool:
    return (
        eqn.primitive.name == "convert_element_type"
        and eqn.invars[0].aval.dtype == bool
        and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact)
    )


def has_mask(jaxpr: Any) -> bool:
    return any(map(_converts_flags, equations(jaxpr)))


def evaluate_with_choices(jaxpr: Any, *operands: Any) -> list[Any]:
    return evaluate(jaxpr, operands, _rule, _numbers)


def _numbers(x: Any) -> Any:
    return x.numbers if isinstance(x, _Mask) else x


def _rule(eqn: Any, inputs: list[Any]) -> list[Any]:
    operands = list(map(_numbers, inputs))
    outputs = bind(eqn, operands)
    if _converts_flags(eqn):
        return [_Mask(outputs[0], operands[0])]
    for x in inputs if eqn.primitive.name == "mul" else ():
        if isinstance(x, _Mask) and jnp.shape(x.flags) == jnp.shape(outputs[0]):
            return [lax.select(x.flags, outputs[0], lax.full_like(outputs[0], 0))]
    return outputs
