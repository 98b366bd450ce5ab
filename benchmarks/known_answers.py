"""Seeded problems with known answers, in changed coordinates.

Each family is stated in variables u of size one. A solver sees x = origin + units·u, a value with
a factor and a constant, constraints in units of their own, and maybe a start at x = 0. Each of
these changes is made to half of the problems.

An answer is *right* if it lies within 16 times what the dtype allows: the rounding of x, plus the
distance at which the value changes by its own rounding. Both are measured in the metric of the
Hessian at the solution, so an ill-conditioned problem is held to its value.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxopt_lectures as jl

_MARGIN = 16


@dataclasses.dataclass
class Sample:
    """A batch: its `problem` holds `each`, and the arrays have a row for each solve.

    Attributes:
        answer: The minimiser, or None if no point is feasible.
        metric: R, where ‖R(x − answer)‖ is the error in the family's own units.
        constant: The size of the value at the answer, in those units.
    """

    problem: Any
    start: np.ndarray
    answer: np.ndarray | None
    metric: np.ndarray
    constant: np.ndarray

    def is_right(self, x: Any) -> np.ndarray:
        if self.answer is None:
            return np.zeros(len(self.start), bool)
        eps = np.finfo(self.start.dtype).eps
        error = np.linalg.norm(_times(self.metric, np.asarray(x, float) - self.answer), axis=1)
        rounding = np.linalg.norm(_times(abs(self.metric), eps * abs(self.answer)), axis=1)
        return error <= _MARGIN * (rounding + np.sqrt(eps * (1 + self.constant)))

    def outcomes(self, result: Any) -> tuple[np.ndarray, np.ndarray]:
        """Which solves succeeded rightly, and which claim what is false."""
        status = np.asarray(result.status)
        converged, right = status == jl.Status.CONVERGED, self.is_right(result.x)
        infeasible, unbounded = status == jl.Status.INFEASIBLE, status == jl.Status.UNBOUNDED
        if self.answer is None:
            return infeasible, converged | unbounded
        return converged & right, (converged & ~right) | infeasible | unbounded


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("kij,kj->ki", matrices, vectors)


class Changes:
    """Those of `count` problems in `size` variables. Sizes are in decades, fewer in float32."""

    def __init__(self, seed: int, count: int, size: int, dtype: Any) -> None:
        self.rng, self.count, self.size = np.random.default_rng(seed), count, size
        self.dtype, self.digits = dtype, 8 if dtype == np.float64 else 3.5
        self.units = self.factors(size, self.digits / 2)
        signs = self.rng.choice([-1, 1], (count, size)) * self.half()
        self.origin = self.rounded(signs * self.units * 10 ** self.uniform(0, self.digits, size))
        self.factor = self.factors(1, 6)[:, 0]
        self.constant = (self.half() * 10 ** self.uniform(0, self.digits * 0.6, 1))[:, 0]
        self.target = self.rounded(self.normal(size))

    def normal(self, *shape: int) -> np.ndarray:
        return self.rng.normal(size=(self.count, *shape))

    def uniform(self, low: float, high: float, *shape: int) -> np.ndarray:
        return self.rng.uniform(low, high, (self.count, *shape))

    def half(self) -> np.ndarray:
        return self.uniform(0, 1, 1) < 0.5

    def factors(self, size: int, decades: float) -> np.ndarray:
        return self.rounded(10 ** (self.half() * self.uniform(-decades, decades, size)))

    def rounded(self, array: np.ndarray) -> np.ndarray:
        return array.astype(self.dtype).astype(float)

    def rotation(self) -> np.ndarray:
        return np.linalg.qr(self.normal(self.size, self.size))[0]

    def root(self, decades: Any) -> np.ndarray:
        """R, where RᵀR has the least eigenvalue one and a condition number of so many decades."""
        values = 10 ** (np.linspace(0, 0.5, self.size) * decades)
        return self.rounded(values[..., None] * self.rotation())

    def each(self, *arrays: np.ndarray) -> tuple[Any, ...]:
        return tuple(jl.each(array.astype(self.dtype)) for array in arrays)

    def args(self, **data: np.ndarray) -> tuple[Any]:
        data |= {"origin": self.origin, "units": self.units, "target": self.target}
        data |= {"factor": self.factor, "constant": self.constant}
        return (dict(zip(data, self.each(*data.values()), strict=True)),)

    def sample(self, problem: Any, root: Any = None, from_zero: bool = True) -> Sample:
        answer = self.origin + self.units * self.target
        start = answer + self.units * self.uniform(-2, 2, self.size)
        start = np.where(self.half() & from_zero, 0, start).astype(self.dtype)
        metric = (np.eye(self.size) if root is None else root) / self.units[:, None]
        return Sample(problem, start, answer, metric, self.constant)


def _offset(x: Any, data: Any) -> Any:
    """u, less the answer."""
    return (x - data["origin"]) / data["units"] - data["target"]


def _value(plain: Any, data: Any) -> Any:
    return data["factor"] * (plain + data["constant"])


def _quadratic(x: Any, data: Any) -> Any:
    return _value(jnp.sum((data["root"] @ _offset(x, data)) ** 2) / 2, data)


def _bowl(x: Any, data: Any) -> Any:
    w = data["root"] @ _offset(x, data)
    return _value(jnp.sum(w**2 / 4 + w**2 / (2 + 2 * jnp.sqrt(1 + w**2))), data)


def bowls(seed: int, count: int, dtype: Any) -> Sample:
    """Convex and not quadratic, with the condition number 100 at the answer."""
    changes = Changes(seed, count, 5, dtype)
    root = changes.root(2)
    return changes.sample(jl.Objective(_bowl, changes.args(root=root)), root)


def _valley(x: Any, data: Any) -> Any:
    u = _offset(x, data) + 1
    return _value(100 * (u[1] - u[0] ** 2) ** 2 + (1 - u[0]) ** 2, data)


def valleys(seed: int, count: int, dtype: Any) -> Sample:
    """Rosenbrock's."""
    changes, root = Changes(seed, count, 2, dtype), np.array([[-20, 10], [1, 0]]) * 2**0.5
    return changes.sample(jl.Objective(_valley, changes.args()), root, from_zero=False)


def harsh_quadratics(seed: int, count: int, dtype: Any, size: int = 8) -> Sample:
    """With condition numbers up to 10¹², or 10⁵ in float32."""
    changes = Changes(seed, count, size, dtype)
    root = changes.root(changes.uniform(2, 1.5 * changes.digits, 1))
    return changes.sample(jl.Objective(_quadratic, changes.args(root=root)), root)


def _line_residuals(p: Any, t: Any, y: Any) -> Any:
    return (p[0] * t + p[1] - y) / len(t) ** 0.5


def _line(p: Any, t: Any, y: Any) -> Any:
    return jnp.sum(_line_residuals(p, t, y) ** 2)


def lines(seed: int, count: int, dtype: Any, as_fit: bool = False) -> Sample:
    """Against times far from zero, as Unix times are."""
    changes = Changes(seed, count, 2, dtype)
    u, offset = np.linspace(-1, 1, 20), 10 ** changes.uniform(0, changes.digits, 1)
    t = changes.rounded(changes.units[:, :1] * (offset + u))
    y = changes.rounded(changes.normal(1) + 3 * u + changes.normal(20) / 3)
    centred = t - t.mean(1, keepdims=True)
    slope = (centred * y).sum(1) / (centred**2).sum(1)
    answer = np.stack([slope, y.mean(1) - slope * t.mean(1)], 1)
    metric = np.stack([t, np.ones_like(t)], 2) / 20**0.5
    kind, function = (jl.LeastSquares, _line_residuals) if as_fit else (jl.Objective, _line)
    start = np.zeros((count, 2), dtype)
    return Sample(kind(function, changes.each(t, y)), start, answer, metric, np.zeros(count))


def line_fits(seed: int, count: int, dtype: Any) -> Sample:
    return lines(seed, count, dtype, as_fit=True)


def _bent_residuals(x: Any, data: Any) -> Any:
    w = data["root"] @ _offset(x, data)
    left = jnp.sqrt(data["constant"])[None]
    return data["factor"] * jnp.concatenate([(w + w / jnp.sqrt(1 + w**2)) / 2, left])


def fits(seed: int, count: int, dtype: Any) -> Sample:
    """Nonlinear residuals, of which one is constant."""
    changes = Changes(seed, count, 4, dtype)
    root = changes.root(2)
    return changes.sample(jl.LeastSquares(_bent_residuals, changes.args(root=root)), root)


def _tilted(x: Any, data: Any) -> Any:
    v = _offset(x, data)
    return _value(jnp.sum((data["root"] @ v) ** 2) / 2 - data["pull"] @ v, data)


def _plane(x: Any, data: Any) -> Any:
    return data["rows"][0] * (data["normals"][0] @ _offset(x, data))


def _ball_and_wall(x: Any, data: Any) -> Any:
    v, normals = _offset(x, data), data["normals"]
    return data["rows"][1:] * jnp.stack([v @ v / 4 + normals[1] @ v, normals[2] @ v - 1])


def constrained(seed: int, count: int, dtype: Any) -> Sample:
    """A convex quadratic on a plane, within a ball that binds and a wall that does not."""
    changes = Changes(seed, count, 4, dtype)
    normals = changes.rotation()[:, :3]
    pull = _times(normals[:, :2].mT, changes.uniform(0.5, 2, 2))
    rows = changes.factors(3, changes.digits / 2)
    args = changes.args(root=changes.root(1), pull=pull, normals=normals, rows=rows)
    return changes.sample(jl.Objective(_tilted, args, eq=_plane, ineq=_ball_and_wall))


def _polytope(changes: Changes, active: int, gap: float = 0) -> tuple[Any, ...]:
    """A rotated box with its rows in any units, on `active` sides of which the answer lies; and
    the slope in x that keeps it there. With a `gap`, two sides pass each other by that much."""
    normals, size = changes.rotation(), changes.size
    slack = changes.uniform(1, 3, 2 * size) * (np.arange(2 * size) >= active)
    slack[:, size] = -gap if gap else slack[:, size]
    rows = changes.factors(2 * size, changes.digits / 2)
    sides = np.concatenate([normals, -normals], 1) / changes.units[:, None]
    G = changes.rounded(rows[..., None] * sides)
    h = _times(G, changes.origin + changes.units * changes.target) + rows * slack
    return G, h, -_times(sides[:, :active].mT, changes.uniform(0.5, 2, active))


def linear_programs(seed: int, count: int, dtype: Any, gap: float = 0) -> Sample:
    changes = Changes(seed, count, 4, dtype)
    G, h, slope = _polytope(changes, 4, gap)
    c, G, h = changes.each(changes.factor[:, None] * slope, G, h)
    sample = changes.sample(jl.LinearProgram(c, G=G, h=h))
    return dataclasses.replace(sample, constant=np.zeros(count))


def infeasible_programs(seed: int, count: int, dtype: Any) -> Sample:
    return dataclasses.replace(linear_programs(seed, count, dtype, gap=1), answer=None)


def quadratic_programs(seed: int, count: int, dtype: Any) -> Sample:
    changes = Changes(seed, count, 4, dtype)
    G, h, slope = _polytope(changes, 2)
    root, factor = changes.root(1) / changes.units[:, None], changes.factor[:, None]
    P = changes.rounded(factor[..., None] * (root.mT @ root))
    q = factor * slope - _times(P, changes.origin + changes.units * changes.target)
    P, q, G, h = changes.each(P, q, G, h)
    sample = changes.sample(jl.QuadraticProgram(P, q, G=G, h=h), changes.root(0) / 3)
    return dataclasses.replace(sample, constant=np.zeros(count))


def semidefinite_programs(seed: int, count: int, dtype: Any) -> Sample:
    """At the answer a matrix of order three has rank one, which fixes the three variables."""
    changes = Changes(seed, count, 3, dtype)
    corner = np.zeros((3, 3, 3))
    corner[[0, 1, 2, 2], [1, 2, 1, 2], [1, 2, 2, 1]] = 1, 1, 0.5**0.5, 0.5**0.5
    edge = changes.normal(3, 3, 3) * np.array([[1], [0], [0]]) / 8
    plain = np.einsum("kij,jab->kiab", changes.rotation(), corner) + edge + edge.mT
    plain /= changes.units[..., None, None]
    slope = np.einsum("kiaa,ka->ki", plain[..., 1:, 1:], changes.uniform(0.5, 2, 2))
    turn = changes.rotation() * changes.factors(1, changes.digits / 4)[..., None]
    F = np.einsum("kpa,kiab,kqb->kipq", turn, plain, turn)
    F = changes.rounded((F + F.mT) / 2)
    F0 = np.einsum("ki,kiab->kab", changes.origin + changes.units * changes.target, F)
    F0 -= turn[:, :, :1] * turn[:, None, :, 0]
    c, F0, F = changes.each(changes.factor[:, None] * slope, F0, F)
    sample = changes.sample(jl.SemidefiniteProgram(c, [F0], [F]))
    return dataclasses.replace(sample, constant=np.zeros(count))


Family = Callable[[int, int, Any], Sample]
_SMOOTH = (bowls, valleys, harsh_quadratics, lines)
WELL_CONDITIONED = (
    bowls,
    fits,
    constrained,
    linear_programs,
    quadratic_programs,
    semidefinite_programs,
)
FAMILIES: dict[str, tuple[Family, ...]] = {
    **dict.fromkeys(["BFGS", "LBFGS", "DFP", "MemorylessBFGS", "ConjugateGradient"], _SMOOTH),
    **dict.fromkeys(["GradientDescent", "ProximalGradient", "Newton", "NewtonCG"], _SMOOTH),
    **dict.fromkeys(["LevenbergMarquardt", "GaussNewton"], (fits, line_fits)),
    **dict.fromkeys(["SQP", 'SQP(hessian="bfgs")'], (constrained, *_SMOOTH)),
    **dict.fromkeys(["AugmentedLagrangian", "QuadraticPenalty"], (constrained, *_SMOOTH)),
    "InteriorPoint": (
        linear_programs,
        quadratic_programs,
        semidefinite_programs,
        infeasible_programs,
    ),
    **dict.fromkeys(["CMAES", "DifferentialEvolution"], (bowls, valleys)),
}


_VARIANTS = {'SQP(hessian="bfgs")': jl.SQP(hessian="bfgs")}


def solver_named(name: str) -> Any:
    return _VARIANTS[name] if name in _VARIANTS else getattr(jl, name)()


def solve(sample: Sample, solver: Any) -> Any:
    return jl.solve_batch(sample.problem, jl.each(sample.start), solver)
