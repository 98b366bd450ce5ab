"""What every solver promises. A new solver adds one line to `SOLVERS`."""

import dataclasses
import functools
import pathlib
import re
import shutil
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxopt_lectures as jl
from jaxopt_lectures import Status
from jaxopt_lectures.drivers import schedule
from jaxopt_lectures.drivers.checkpoints import fields
from tests.helpers import assert_close, assert_full_precision, assert_solved, assert_status


@functools.cache
def _sum_of_squares(residuals):
    def fun(x, *args):
        found, aux = residuals(x, *args)
        return sum(jnp.sum(jnp.abs(r * jnp.conj(r))) for r in jax.tree.leaves(found)) / 2, aux

    return fun


def as_objective(residuals, *args):
    return jl.Objective(_sum_of_squares(residuals), args, has_aux=True)


def as_least_squares(residuals, *args):
    return jl.LeastSquares(residuals, args, has_aux=True)


def as_program(residuals, target, *rest):
    """The sum of squares of the residuals, linearised where they are zero."""
    zero = jnp.stack([target, target**2]) if residuals is valley else target
    J = jax.jacfwd(lambda x: residuals(x, target, *rest)[0])(zero)
    P = J.T @ J
    return jl.QuadraticProgram(P, -P @ zero, constant=zero @ P @ zero / 2)


def as_model(residuals, *args):
    """Its M-step is the best of several fractions of a Gauss–Newton step."""

    def e_step(x, args):
        r, J = residuals(x, *args)[0], jax.jacfwd(lambda x: residuals(x, *args)[0])(x)
        return jnp.linalg.solve(J, r) if len(r) == 2 else r / jnp.diag(J), -r @ r / 2

    def m_step(x, step, args):
        trials = x - 0.5 ** jnp.arange(8, dtype=x.dtype)[:, None] * step
        return trials[jnp.argmax(jax.vmap(e_step, (0, None))(trials, args)[1])]

    return jl.em.LatentModel(e_step, m_step, args)


def as_equations(residuals, *args):
    return jl.Equations(residuals, args, has_aux=True)


def as_fixed_point(residuals, *args):
    """The map is half of Newton's step."""

    def image(x, *args):
        (r, aux), J = residuals(x, *args), jax.jacfwd(lambda x: residuals(x, *args)[0])(x)
        return x - (jnp.linalg.solve(J, r) if len(r) == 2 else r / jnp.diag(J)) / 2, aux

    return jl.FixedPoint(image, args, has_aux=True)


def as_bracket(residuals, *args):
    """The first residual, along the floor of the valley."""

    def fun(x, *args):
        found, aux = residuals(jnp.concatenate([x, x**2]), *args)
        return found[0], aux

    return jl.Equations(fun, args, jl.Bounds(-3, 4), has_aux=True)


class Entry(NamedTuple):
    make: Callable  # Takes `tol` and `max_steps`.
    pose: Callable = as_objective  # Turns residuals into a problem that the solver takes.
    exempt: tuple[str, ...] = ()  # Tests that do not apply.
    descends: bool = True  # Whether the value never rises.
    has_function: bool = True  # Whether its problem has a function, with an aux, and a start.
    has_gradient: bool = True  # Without one, x is only as accurate as the root of the value.
    ending: Status = Status.CONVERGED
    for_size: Callable = lambda size: {}  # Options that depend on the number of variables.
    size: int = 2  # How many of the valley's variables it takes.

    @property
    def start(self):
        return START[: self.size]

    @property
    def answer(self):
        return np.array([1.5, 2.25])[: self.size]


def chain(max_steps=10_000, **options):
    first = jl.GradientDescent(max_steps=min(max_steps, 2), **options)
    return jl.Chain(first, jl.BFGS(max_steps=max_steps - first.max_steps, **options))


_SGD = optax.sgd(optax.piecewise_constant_schedule(0.04, {4: 0.4}))
# With a step size of the user's, a run can neither adapt to units nor chase an edge or infinity.
_OWN_STEPS = (
    "test_default_tol_ignores_units",
    "test_a_kink_is_a_minimum_and_a_wall_is_not",
    "test_unbounded",
)
# A program or a model has no function. Their own tests have counterparts of these.
_OF_FUNCTIONS = (
    *_OWN_STEPS[1:],
    "test_tol_and_max_steps",
    "test_a_tol_below_the_noise_is_not_claimed",
    "test_pytree_of_mixed_dtypes",
    "test_a_start_at_the_minimiser_stays",
    "test_bounds",
)
# A search goes on from a NaN, and a kink is a minimum like any other.
_OF_GRADIENTS = ("test_tol_and_max_steps", "test_not_finite_at_the_start", _OWN_STEPS[1])
# Equations have no gradient to bound, and no solution at a minimum that is no root.
_OF_MINIMA = ("test_tol_and_max_steps", "test_bounds", *_OWN_STEPS[1:])
_OF_SYSTEMS = ("test_pytree_of_mixed_dtypes", "test_lowers_for_cuda_and_stays_on_the_device")
_OF_CONVERGENCE = (
    *_OF_FUNCTIONS,
    *_OWN_STEPS,
    "test_not_finite_at_the_start",
    "test_solve_under_jit_and_vmap_with_a_bad_lane",
)


def reals(size):
    return {"genome": jl.genomes.Reals(-3, np.full(size, 3, np.float64 if size == 2 else "f"))}


SOLVERS = {
    "GradientDescent": Entry(jl.GradientDescent),
    "ConjugateGradient": Entry(jl.ConjugateGradient),
    "MemorylessBFGS": Entry(jl.MemorylessBFGS),
    "DFP": Entry(jl.DFP),
    "BFGS": Entry(jl.BFGS),
    "LBFGS": Entry(jl.LBFGS),
    "Newton": Entry(jl.Newton),
    "NewtonCG": Entry(jl.NewtonCG),
    "Chain": Entry(chain),
    "ProximalGradient": Entry(jl.ProximalGradient),
    "Optax": Entry(
        functools.partial(jl.Optax, _SGD, max_steps=50_000), exempt=_OWN_STEPS, descends=False
    ),
    "GaussNewton": Entry(jl.GaussNewton, as_least_squares, ("test_unbounded",)),
    "LevenbergMarquardt": Entry(jl.LevenbergMarquardt, as_least_squares, ("test_unbounded",)),
    "matrix-free": Entry(
        functools.partial(jl.LevenbergMarquardt, linear_solver="matrix_free"),
        as_least_squares,
        ("test_unbounded",),
    ),
    "SQP": Entry(jl.SQP),
    "Barrier": Entry(jl.Barrier, descends=False),
    "AugmentedLagrangian": Entry(jl.AugmentedLagrangian),
    "QuadraticPenalty": Entry(jl.QuadraticPenalty),
    "InteriorPoint": Entry(jl.InteriorPoint, as_program, _OF_FUNCTIONS, False, has_function=False),
    "EM": Entry(jl.EM, as_model, _OF_FUNCTIONS, has_function=False),
    "Dogleg": Entry(jl.Dogleg, as_equations, _OF_MINIMA),
    "Anderson": Entry(jl.Anderson, as_fixed_point, (*_OF_MINIMA, _OF_SYSTEMS[0]), False),
    "Chandrupatla": Entry(
        jl.Chandrupatla,
        as_bracket,
        (*_OF_MINIMA, *_OF_SYSTEMS, "test_not_finite_at_the_start"),
        size=1,
    ),
    "CMAES": Entry(jl.CMAES, exempt=_OF_GRADIENTS, has_gradient=False),
    "DifferentialEvolution": Entry(
        jl.DifferentialEvolution, exempt=_OF_GRADIENTS, has_gradient=False
    ),
    "NelderMead": Entry(jl.NelderMead, exempt=_OF_GRADIENTS[:1], has_gradient=False),
    "GeneticAlgorithm": Entry(
        functools.partial(jl.GeneticAlgorithm, **reals(2)),
        exempt=_OF_CONVERGENCE,
        ending=Status.FINISHED,
        for_size=reals,
    ),
}
# Without `--all`, one solver in so many gets the whole contract, and the others only `_ALWAYS`.
_TURNS = 8
_ALWAYS = (
    "test_result_describes_its_point",
    "test_not_finite_at_the_start",
    "test_a_start_at_the_minimiser_stays",
    "test_a_step_keeps_shapes_and_dtypes",
)


@pytest.fixture(params=SOLVERS, scope="module")  # One solver's tests share compiled programs.
def solver_name(request):
    return request.param


@pytest.fixture
def entry(request, solver_name):
    test = request.function.__name__
    if test in SOLVERS[solver_name].exempt:
        pytest.skip("does not apply to this solver")
    turn = (list(SOLVERS).index(solver_name) + request.config.getoption("--sample")) % _TURNS
    if not (turn == 0 or test in _ALWAYS or request.config.getoption("--all")):
        pytest.skip("runs with --all, or with another --sample")
    return SOLVERS[solver_name]


def valley(x, target, scale=1.0):
    """A curved valley, with zero residuals at (target, target²) only."""
    return scale * jnp.stack([x[0] - target, 3 * (x[1] - x[0] ** 2)]), {"sum": x[0] + x[1]}


def offsets(x, target):
    cubic = jax.tree.map(lambda a, b: (a - b) + (a - b) * jnp.abs(a - b) ** 2 / 10, x, target)
    return cubic, None


START = np.array([-1.0, 2.0])
FIXTURES = pathlib.Path(__file__).parent / "fixtures"


def test_every_exported_solver_is_here():
    exported = (getattr(jl, name) for name in jl.__all__)
    solvers = {c.__name__ for c in exported if isinstance(c, type) and issubclass(c, jl.Solver)}
    assert solvers - {"Solver"} <= set(SOLVERS)


def test_result_describes_its_point(entry):
    problem = entry.pose(valley, 1.5, 1.0)
    result = jl.solve(problem, entry.start, entry.make())
    assert_status(result, entry.ending)
    assert_close(result.x, entry.answer)
    assert result.success and result.message.startswith(entry.ending.name.title())
    assert result.status.dtype == jnp.int32
    assert_close(result.value, problem.value(result.x), 1e-15 if entry.has_function else 1e-13)
    assert_close(result.aux, {"sum": 3.75} if entry.has_function else None)
    assert 0 < result.num_iterations <= result.num_steps <= result.num_evals
    chex.assert_trees_all_equal(result.state.x, result.x)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_default_tol_ignores_units(entry, dtype):
    with jax.enable_x64(dtype == np.float64):
        for scale in (1e-4, 1.0, 1e6):  # The value scales by 1e-8 and 1e12.
            result = jl.solve(
                entry.pose(valley, 1.5, scale), entry.start.astype(dtype), entry.make()
            )
            assert_solved(result, entry.answer, tol=np.finfo(dtype).eps ** 0.5)
            assert result.x.dtype == result.value.dtype == dtype


def test_tol_and_max_steps(entry, compilations):
    problem = entry.pose(offsets, np.zeros(2))
    start = np.array([3.0, -2.0])  # The gradient is about (21, −6).
    loose = jl.solve(problem, start, entry.make(tol=10.0, max_steps=4))
    compilations.clear()
    tight = jl.solve(problem, start, entry.make(tol=0.0, max_steps=4))
    assert not compilations
    assert_status(loose, Status.CONVERGED)
    assert 0 < loose.optimality <= 10 and loose.num_steps > 0
    assert_close(loose.optimality, np.abs(jax.grad(problem.value)(loose.x)).max(), 1e-12)
    assert_status(tight, Status.MAX_STEPS)
    assert tight.num_steps == 4 and not tight.success and "max_steps" in tight.message
    assert tight.value <= loose.value


def noisy_valley(x, target):
    residuals, aux = valley(x, target)
    return residuals + lax.stop_gradient(1e-9 * jnp.sin(1e15 * x)), aux


def test_a_tol_below_the_noise_is_not_claimed(entry):
    solver = entry.make(tol=1e-14, max_steps=500)
    result = jl.solve(entry.pose(noisy_valley, 1.5), entry.start, solver)
    assert result.status in (Status.STALLED, Status.MAX_STEPS) or result.optimality <= 1e-14


def test_a_method_that_may_halt_must_be_judged(monkeypatch):
    monkeypatch.delattr(jl.Anderson, "judged")
    problem, solver = jl.FixedPoint(jnp.cos), jl.Anderson()
    with pytest.raises(NotImplementedError, match="`Anderson` may halt, so it needs a `judged"):
        solver.step(problem, solver.init(problem, 1.0))


def test_pytree_of_mixed_dtypes(entry):
    start = {
        "double": np.zeros((2, 1)),
        "single": [np.ones(2, np.float32), np.float32(0)],
        "complex": np.array([1j, 0]),
        "integer": 3,
        "none": None,
        "empty": np.zeros(0),
    }
    target = {
        "double": np.array([[1.0], [-2.0]]),
        "single": [np.array([0.25, 2.0]), 0.5],
        "complex": np.array([1 - 1j, 0.5j]),
        "integer": 1.5,
        "none": None,
        "empty": np.zeros(0),
    }
    result = jl.solve(entry.pose(offsets, target), start, entry.make())
    assert_solved(result, target, tol=5e-5)
    chex.assert_trees_all_equal_shapes_and_dtypes(
        result.x, jax.tree.map(jnp.asarray, start | {"integer": 3.0})
    )


@pytest.mark.parametrize("engine", ["auto", "xla"])
def test_solve_under_jit_and_vmap_with_a_bad_lane(entry, engine):
    @jax.jit
    @jax.vmap
    def solve(target):
        return jl.solve(
            entry.pose(valley, target), entry.start, entry.make(tol=1e-10), engine=engine
        )

    result = solve(jnp.array([1.0, jnp.nan, -0.5]))
    assert result.status.tolist() == [Status.CONVERGED, Status.NOT_FINITE, Status.CONVERGED]
    answers = np.array([[1, 1], [-0.5, 0.25]])[:, : entry.size]
    assert_close(result.x[::2], answers, 1e-7 if entry.has_gradient else 1e-5)
    assert entry.pose is as_bracket or np.all(result.x[1] == START)
    assert np.all(result.optimality[::2] <= 1e-10)


@pytest.mark.sampled(3)
def test_scan_over_steps_matches_solve_and_then_changes_nothing(entry):
    problem, solver = entry.pose(valley, 1.5, 1.0), entry.make()
    result = jl.solve(problem, entry.start, solver)

    @jax.jit
    def by_hand(problem, solver):
        def step(state, _):
            return (solver.step(problem, state),) * 2

        return lax.scan(
            step, solver.init(problem, entry.start), length=2 * int(result.num_steps) + 50
        )

    last, path = by_hand(problem, solver)
    assert_status(last, entry.ending)
    assert_close(last.x, result.x)
    first_finished = jax.tree.map(lambda leaf: leaf[last.num_steps - 1], path)
    assert first_finished.status == entry.ending
    jax.tree.map(np.testing.assert_array_equal, first_finished, last)
    assert np.all(np.diff(path.value) <= 1e-14) or not entry.descends


@pytest.mark.parametrize(("start", "target"), [(START, np.nan), ([np.inf, 0], 1.0)])
def test_not_finite_at_the_start(entry, start, target):
    target = target if entry.has_function else np.nan
    result = jl.solve(entry.pose(valley, target, 1.0), np.array(start, float), entry.make())
    assert_status(result, Status.NOT_FINITE)
    assert result.num_steps == 0 and not result.success


def _hostile(x, kink, wall):
    """Falls toward (2, 0), with a kink on the way at x₀ = 1, or NaN beyond it."""
    barrier = jnp.where(x[0] > wall, jnp.nan, 0.0)
    beyond = kink * jnp.maximum(x[0] - 1, 0)
    return jnp.stack([2 - x[0] + beyond + barrier, x[1]]), None


@pytest.mark.parametrize(
    ("kink", "wall", "status"), [(3.0, np.inf, Status.CONVERGED), (0.0, 1.0, Status.NOT_FINITE)]
)
def test_a_kink_is_a_minimum_and_a_wall_is_not(entry, kink, wall, status):
    problem = entry.pose(_hostile, kink, wall)
    result = jl.solve(problem, np.array([-1.3, 0.0]), entry.make())
    assert_status(result, status)
    assert_close(result.x, np.array([1.0, 0.0]), 1e-6)
    assert_close(result.value, 0.5, 1e-6)


def _slope(x, curvature):
    return x[0] + x[1] / 2 + curvature * jnp.sum(x**2)


@pytest.mark.parametrize("curvature", [0.0, -1.0])
def test_unbounded(entry, curvature):
    result = jl.solve(jl.Objective(_slope, curvature), entry.start, entry.make())
    assert_status(result, Status.UNBOUNDED)
    assert np.all(np.isfinite(result.x)) and result.value < -1e20


def test_a_start_at_the_minimiser_stays(entry):
    result = jl.solve(entry.pose(valley, 1.5, 1.0), entry.answer, entry.make())
    assert_solved(result, entry.answer, tol=0)


def trapped_valley(x, lower, upper):
    """Zero outside the bounds, so that a solver which looked there would stay."""
    residuals, aux = valley(x, 1.5)
    return jnp.where(jnp.all((lower <= x) & (x <= upper)), residuals, 0), aux


INF = np.inf


@pytest.mark.parametrize(
    ("lower", "upper", "x", "gradient"),
    [
        ([-2, -2], [2, 3], [1.5, 2.25], [0, 0]),
        ([-INF, -INF], [1, INF], [1, 1], [-0.5, 0]),
        ([2, 0], [INF, 3.5], [2, 3.5], [18.5, -4.5]),  # The start lies outside.
        ([0.5, -INF], [0.5, INF], [0.5, 0.25], [-1, 0]),
        ([1.5, 0], [3, 2.25], [1.5, 2.25], [0, 0]),  # Touches both without leaning on them.
    ],
)
def test_bounds(entry, lower, upper, x, gradient):
    lower, upper, gradient = (np.array(values, float) for values in (lower, upper, gradient))
    problem = entry.pose(trapped_valley, lower, upper)
    result = jl.solve(
        dataclasses.replace(problem, bounds=jl.Bounds(lower, upper)), entry.start, entry.make()
    )
    assert_solved(result, x, 1e-7 if entry.has_gradient else 1e-6)
    if not entry.has_gradient:
        assert result.multipliers.lower is None
        return
    assert_close(result.multipliers.lower, np.maximum(gradient, 0))
    assert_close(result.multipliers.upper, np.maximum(-gradient, 0))


@pytest.mark.sampled(3)
def test_lowers_for_cuda_and_stays_on_the_device(entry, monkeypatch):
    monkeypatch.setattr(schedule, "_platform", lambda _: "gpu")
    size = 20  # Large enough for library factorisations.

    def solve(starts):
        problem = entry.pose(offsets, jnp.ones(size, jnp.float32))
        if hasattr(problem, "bounds"):
            problem = dataclasses.replace(problem, bounds=jl.Bounds(0, 2))
        solver = entry.make(**entry.for_size(size))
        return jl.multistart(problem, starts, solver, lanes=4).x, jl.solve(
            problem, starts[0], solver
        ).x

    starts = jax.ShapeDtypeStruct((10, size), jnp.float32)
    text = jax.export.export(jax.jit(solve), platforms=["cuda"])(starts).mlir_module()
    calls = re.findall(r"custom_call @(\S+)", text)
    assert "stablehlo.while" in text and not any("callback" in c or "lapack" in c for c in calls)
    if entry.has_function:  # Which has no product of its own.
        assert_full_precision(text)


def test_a_step_keeps_shapes_and_dtypes(entry):
    problem = entry.pose(valley, 1.5, 1.0)
    solver = entry.make()
    first = jax.eval_shape(solver.init, problem, entry.start.astype(np.float32))
    chex.assert_trees_all_equal_shapes_and_dtypes(
        first, jax.eval_shape(solver.step, problem, first)
    )


def test_strict_settings_of_jax(entry):
    problem = entry.pose(valley, 1.5, 1.0)
    with jax.debug_nans(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        result = jl.solve(problem, entry.start, entry.make())
    assert_status(result, entry.ending)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_checkpoint_of_an_earlier_release_resumes(entry, solver_name, version, tmp_path):
    """A release saved each of these after two steps, or at its end if that came sooner."""
    if not (saved := FIXTURES / f"format_{version}" / "solvers" / f"{solver_name}.npz").exists():
        pytest.skip("the solver is newer than this format")
    shutil.copy(saved, tmp_path / "checkpoint.npz")
    problem, seen = entry.pose(valley, 1.5, 1.0), []
    result = jl.solve(problem, entry.start, entry.make(), checkpoint=tmp_path, callback=seen.append)
    assert seen[0].num_steps == min(3, result.num_steps)
    assert_status(result, entry.ending)
    assert_close(result.x, entry.answer)


def test_a_run_goes_on_from_the_core_of_a_checkpoint(entry, tmp_path, monkeypatch):
    """As after a release that changed the solver's state."""
    problem, seen = entry.pose(valley, 1.5, 1.0), []
    run = functools.partial(jl.solve, problem, entry.start, entry.make(), checkpoint=tmp_path)
    paused = run(callback=lambda _: True, callback_every=3)
    monkeypatch.setattr(fields, "layout_of", lambda _: "another")
    result = run(callback=seen.append)
    assert seen[0].num_steps in (paused.num_steps + 1, result.num_steps)
    assert seen[0].value <= paused.value + 1e-12 or not entry.descends
    assert_status(result, entry.ending)
    assert_close(result.x, entry.answer)
