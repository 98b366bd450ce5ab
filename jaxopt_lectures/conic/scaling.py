"""Takes fixed variables and empty rows out of a program, and gives the rest units of its own."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxopt_lectures.conic.form import StandardForm
from jaxopt_lectures.linalg.equilibration import ruiz
from jaxopt_lectures.linalg.products import or_one
from jaxopt_lectures.linalg.sparse.matrix import largest, main_diagonal, rescaled
from jaxopt_lectures.pytrees.records import record

_PASSES, _SPREAD = 8, 2  # Of Ruiz's method: the most passes, and the balance that ends them.
# In machine epsilons. Inequalities that leave a single point may, once rounded, leave none, and
# their multipliers would then run away.
_RELAXATION = 16


@record
class Scaling:
    """x = origin + `columns`·x̂ and ŝ = `rows`·s, and the cost is multiplied by `cost`.

    A fixed variable and an absent row have the factor zero. `q` and `b` are the scaled ones.
    """

    columns: jax.Array
    rows: jax.Array
    cost: jax.Array
    q: jax.Array
    b: jax.Array

    def apply(self, form: StandardForm) -> StandardForm:
        root = self.columns * jnp.sqrt(self.cost)
        return StandardForm(
            P=None if form.P is None else rescaled(form.P, root, root),
            q=self.q,
            C=form.C.rescaled(self.rows, self.columns),
            b=self.b,
            present=self.rows > 0,
            cones=form.cones,
            box=None,
        )


def scaling_of(form: StandardForm) -> Scaling:
    """Rows and columns of C get a largest entry near 1, and then so do a typical x and cost."""
    free, separable = ~form.fixed, form.cones.is_separable
    q, b = form.q + form.curvature(form.origin), form.slack(form.origin)
    relaxation = _RELAXATION * jnp.finfo(b.dtype).eps
    rounding = relaxation * abs(form.C).times(jnp.abs(form.origin))
    b = jnp.where(jnp.abs(b) <= rounding / 4, 0, b)
    empty = separable & (abs(form.C).times(free.astype(q.dtype)) == 0)
    present = form.present & ~(empty & form.cones.is_inequality & (b >= 0))
    rows, columns = _equilibrate(form, _loose_units(form, q))
    rows *= present

    unit = Scaling(columns=columns, rows=rows, cost=jnp.ones_like(q[0]), q=columns * q, b=rows * b)
    balanced = unit.apply(form)
    curvature = 0 if balanced.P is None else _typical(largest(balanced.P, 0))
    slope = _typical(jnp.abs(unit.q))
    length = _length(replace(balanced, b=jnp.where(empty, 0, unit.b)), slope / curvature)
    cost = 1 / or_one(jnp.maximum(slope, curvature * length) * length)
    # A row without variables can only fail, and then it should fail by 1.
    rows = jnp.where(empty & (b != 0), present / jnp.abs(b), rows / length)
    margin = relaxation * (1 + rows * jnp.abs(b)) + rows * rounding
    # A limit of zero is exact. Bounds can be loosened all the same, since x is clipped to them.
    inexact = (b != 0) | (rounding > 0) | (jnp.arange(len(b)) >= form.C.num_general)
    b = rows * b + jnp.where(present & inexact & ~empty & form.cones.is_inequality, margin, 0)
    return Scaling(columns=columns * length, rows=rows, cost=cost, q=unit.q * (length * cost), b=b)


def _loose_units(form: StandardForm, q: jax.Array) -> jax.Array | float:
    """A variable in no general row gets its unit from its curvature, or from its bounds if they are
    nearer. These units have the geometric mean one, and all others are one."""
    if form.P is None:
        return 1.0
    curvatures = main_diagonal(form.P)
    is_loose = ~form.fixed & (largest(form.C.columns, 1) == 0) & (curvatures > 0)
    roots, alone = jnp.sqrt(or_one(curvatures * is_loose)), -q / or_one(curvatures)
    alone = alone if form.box is None else form.box.clip(alone)
    lengths = or_one(_typical(is_loose * roots * abs(alone))) / roots
    if form.box is not None:
        lengths = jnp.minimum(lengths, jnp.maximum(abs(form.box.lower), abs(form.box.upper)))
    logs = jnp.log(jnp.where(is_loose, lengths, 1))
    mean = jnp.sum(logs) / or_one(jnp.sum(is_loose, dtype=q.dtype))
    return jnp.where(is_loose, jnp.exp(logs - mean), 1)


def _equilibrate(form: StandardForm, loose_units: jax.Array | float) -> tuple[jax.Array, jax.Array]:
    """Ruiz's method (2001) on the general rows. Bounds follow their variables."""
    rows, columns = (own.astype(form.q.dtype) for own in (form.present, ~form.fixed))
    count, sizes = form.C.num_general, abs(form.C.columns)
    cones = form.cones if form.box is None else replace(form.cones, cones=form.cones.cones[:-1])

    def norms(units: tuple[jax.Array, jax.Array], _: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows, columns = units
        of_rows = rows * largest(rescaled(sizes, columns, None), 0)
        return cones.pooled(of_rows), or_one(columns * largest(rescaled(sizes, None, rows), 1))

    dense, columns = ruiz(norms, (rows[:count], columns), _PASSES, _SPREAD)
    columns *= loose_units
    sides = rows[count:].reshape(-1, len(columns)) / or_one(columns)
    return jnp.concatenate([dense, sides.ravel()]), columns


def _length(form: StandardForm, to_minimum: jax.Array) -> jax.Array:
    """A guess at the size of x: how far zero is from feasible, or else how far x may go."""
    lacking = (form.b < 0) | form.cones.is_equality | ~form.cones.is_separable
    shortfall = _typical(jnp.where(lacking, jnp.abs(form.b), 0))
    room = jnp.min(jnp.where(form.b > 0, form.b, jnp.inf))
    distance = jnp.minimum(room, jnp.where(to_minimum > 0, to_minimum, jnp.inf))
    return or_one(jnp.where(shortfall > 0, shortfall, distance))


def _typical(sizes: jax.Array) -> jax.Array:
    """The mean of those that are not zero."""
    return jnp.sum(sizes) / jnp.maximum(jnp.sum(sizes > 0, dtype=sizes.dtype), 1)
