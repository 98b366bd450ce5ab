"""Starts for a problem that has finite bounds."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lectures.core.batch import Batch
from jaxopt_lectures.core.box import Box
from jaxopt_lectures.core.each import Each, is_each, one_solve, unmarked
from jaxopt_lectures.core.flat import FlatView, as_start, start_shapes
from jaxopt_lectures.problems.bounds import Bounds
from jaxopt_lectures.pytrees.records import PyTree
from jaxopt_lectures.pytrees.trees import is_traced

_BITS = 24  # As many as a float32 holds.


def starts_within(
    bounds: Bounds | None, count: int | None, key: jax.Array | None, check: Callable[[PyTree], None]
) -> PyTree:
    """`count` well-spread points within the bounds, or for None their centre.

    `check(shapes)` raises if the problem cannot take points of those shapes.
    """
    needed = "`x0` is needed" if count is None else f"`starts` cannot be the count {count}"
    if bounds is None or not _all_finite((bounds.lower, bounds.upper)):
        raise ValueError(f"{needed}: a problem has starts of its own only within finite `bounds`.")
    if any(map(is_each, jax.tree.leaves(bounds, is_leaf=is_each))):
        raise ValueError(f"{needed}: the `bounds` differ between the solves.")
    shapes = bounds.shapes()
    try:
        check(shapes)
    except (TypeError, IndexError) as error:
        if getattr(shapes, "shape", None) != ():
            raise
        raise ValueError(
            f"{needed}: scalar `bounds` do not tell the shape of x. Give them that shape."
        ) from error

    view = FlatView(shapes)
    box = Box.of(bounds.per_leaf(shapes), shapes, view.dtype)

    def place(fraction: jax.Array) -> PyTree:
        return view.unravel(box.clip((1 - fraction) * box.lower + fraction * box.upper))

    if count is None:
        return place(jnp.asarray(0.5))
    return jax.vmap(place)(_sobol(count, view.size, key).astype(view.dtype) / 2**_BITS)


def starts_around(bounds: Bounds | None, x0: PyTree, count: int, key: jax.Array | None) -> PyTree:
    """Likewise for points like `x0`, which gives the entries that lack a finite bound.

    Either may hold `each`, and so then does the result, with the starts along its second axis.
    """
    shapes = start_shapes(one_solve(x0))
    sides = (bounds or Bounds()).per_leaf(shapes)
    if not is_traced(sides) and not any(
        np.isfinite(lower).any() and np.isfinite(upper).any() for lower, upper in unmarked(sides)
    ):
        raise ValueError(f"`starts` can be a count, such as {count}, only within finite `bounds`.")
    batch = Batch.of((bounds, x0))
    found = _placed(batch, _sobol(count, FlatView(shapes).size, key))
    return Each(found) if batch.rows else found


@jax.jit
def _placed(batch: Batch, points: jax.Array) -> PyTree:
    def of_one(row: list[jax.Array]) -> PyTree:
        bounds, x0 = batch.inputs(row)
        view = FlatView(x0 := as_start(x0))
        box, fractions = Box.of(bounds.per_leaf(x0), x0, view.dtype), points / 2**_BITS
        within = box.clip((1 - fractions) * box.lower + fractions * box.upper)
        is_bounded = jnp.isfinite(box.lower) & jnp.isfinite(box.upper)
        return jax.vmap(view.unravel)(jnp.where(is_bounded, within, view.ravel(x0)))

    return jax.vmap(of_one)(batch.rows) if batch.rows else of_one([])


def _all_finite(sides: PyTree) -> bool:
    return all(
        isinstance(leaf, jax.core.Tracer) or (leaf is not None and np.isfinite(leaf).all())
        for leaf in jax.tree.leaves(sides, is_leaf=lambda node: node is None)
    )


def _sobol(count: int, size: int, key: jax.Array | None) -> jax.Array:
    """Scrambled Sobol' points as integers. `key` flips their bits, which keeps their spread."""
    from scipy.stats import qmc  # Slow to import, and seldom needed.

    if size > qmc.Sobol.MAXDIM:
        raise ValueError(
            f"`starts` can be a count for at most {qmc.Sobol.MAXDIM:,} variables, not {size:,}."
        )
    sequence = qmc.Sobol(size, seed=0)
    # The first point comes by itself, or SciPy warns about any count that is no power of two.
    points = np.concatenate([sequence.random(1), sequence.random(count - 1)])
    integers = jnp.asarray((points * 2**_BITS).astype(np.int32))
    if key is None:
        return integers
    return integers ^ jax.random.randint(key, (size,), 0, 2**_BITS, jnp.int32)
