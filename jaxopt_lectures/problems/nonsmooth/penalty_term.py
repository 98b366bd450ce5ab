"""A problem's `penalty`, which may be a pytree prefix of penalties, as one term for the whole x."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lectures.core.flat import FlatView
from jaxopt_lectures.problems.bounds import Bounds
from jaxopt_lectures.problems.nonsmooth.penalties import L1, ElasticNet, Penalty, PenaltyPrior
from jaxopt_lectures.problems.prefix import per_leaf, subtrees
from jaxopt_lectures.pytrees.records import PyTree, Scalar, spec
from jaxopt_lectures.pytrees.trees import leaf_names, typed_like
from jaxopt_lectures.tracing.staging import stage


def penalty_value(prefix: PyTree, x: PyTree) -> Any:
    def checked(penalty: Penalty, part: PyTree) -> jax.Array:
        if jnp.shape(value := penalty.value(part)):
            raise ValueError(f"`{type(penalty).__name__}.value` must return one number.")
        return value

    pairs = subtrees("penalty", prefix, x, Penalty)
    return sum(checked(penalty, part) for penalty, part in pairs if penalty)


def proximal_point(prefix: PyTree, x: PyTree, step: Scalar) -> PyTree:
    def checked(penalty: Penalty, part: PyTree) -> PyTree:
        found = penalty.proximal(part, step)
        if jax.tree.map(jnp.shape, found) != jax.tree.map(jnp.shape, part):
            raise ValueError(f"`{type(penalty).__name__}` must give a point shaped like its input.")
        return typed_like(found, part)

    pairs = subtrees("penalty", prefix, x, Penalty)
    parts = [checked(penalty, part) if penalty else part for penalty, part in pairs]
    return jax.tree.unflatten(jax.tree.structure(x), jax.tree.leaves(parts))


def as_prior(prefix: PyTree, x: PyTree, count: int) -> PyTree:
    """The same term as priors with kinks at zero, for which there are better methods; or None."""

    def is_penalty(node: Any) -> bool:
        return isinstance(node, Penalty)

    kinds = {type(penalty) for penalty in jax.tree.leaves(prefix, is_leaf=is_penalty)}
    if not kinds <= {L1, ElasticNet} or any(map(jnp.iscomplexobj, jax.tree.leaves(x))):
        return None
    return jax.tree.map(lambda penalty: PenaltyPrior(penalty, count), prefix, is_leaf=is_penalty)


def check_bounds_apart(prefix: PyTree, bounds: Bounds | None, x: PyTree) -> None:
    """Clipping a proximal point to the bounds is right only for an entrywise penalty."""
    rows = (
        leaf_names("x", x),
        per_leaf("penalty", prefix, x, Penalty),
        (bounds or Bounds()).per_leaf(x),
    )
    for where, penalty, sides in zip(*rows, strict=True):
        is_free = all(isinstance(side, float) and np.isinf(side) for side in sides)
        if penalty and not (penalty.is_entrywise or is_free):
            raise ValueError(
                f"`{where}` has both bounds and the penalty `{type(penalty).__name__}`, which "
                "mixes its entries. Put the bounds into a `Penalty` or a `Projection` of your own."
            )


@spec
class StagedPenalty(Penalty):
    """Stands in for a prefix whose bounds have been checked."""

    staged_value: Callable[..., Any]
    staged_proximal: Callable[..., Any]

    is_entrywise = True

    @classmethod
    def of(cls, prefix: PyTree, x: PyTree) -> "StagedPenalty":
        step = jax.ShapeDtypeStruct((), FlatView(x).dtype)
        value, proximal = (
            jax.tree_util.Partial(f, prefix) for f in (penalty_value, proximal_point)
        )
        return cls(stage(value, x), stage(proximal, x, step))

    def value(self, x: PyTree) -> jax.Array:
        return self.staged_value(x)

    def proximal(self, x: PyTree, step: Scalar) -> PyTree:
        return self.staged_proximal(x, jnp.asarray(step, FlatView(x).dtype))
