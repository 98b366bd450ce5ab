"""Translates between CVXPY's conic form and `ConeProgram`."""

import dataclasses
import time
from typing import Any, ClassVar

import jax
import numpy as np
from cvxpy import settings
from cvxpy.constraints import PSD, SOC, ExpCone, PowCone3D
from cvxpy.reductions.solution import Solution, failure_solution
from cvxpy.reductions.solvers.conic_solvers.conic_solver import ConicSolver
from cvxpy.reductions.solvers.utilities import extract_dual_value, get_dual_values

from jaxopt_lectures.api.solving import solve
from jaxopt_lectures.conic.cone_program import ConeProgram
from jaxopt_lectures.conic.cones.kinds import (
    ConeList,
    Exponential,
    Nonnegative,
    Power,
    SecondOrder,
    Semidefinite,
)
from jaxopt_lectures.conic.interior_point import InteriorPoint
from jaxopt_lectures.core.status import Status
from jaxopt_lectures.pytrees.trees import are_alike

_NAME = "JAXOPT_LECTURES"
_STATUSES = {
    "CONVERGED": settings.OPTIMAL,
    "INFEASIBLE": settings.INFEASIBLE,
    "UNBOUNDED": settings.UNBOUNDED,
    "MAX_STEPS": settings.USER_LIMIT,
}
_INACCURATE = 1e-5  # The error up to which a run that has stalled still gives its point.
_RUNAWAY = 1e8  # Scaled multipliers of this size have grown toward a certificate.


class ConicInterface(ConicSolver):
    SUPPORTED_CONSTRAINTS: ClassVar = [
        *ConicSolver.SUPPORTED_CONSTRAINTS,
        SOC,
        ExpCone,
        PowCone3D,
        PSD,
    ]
    EXP_CONE_ORDER: ClassVar = [0, 1, 2]
    MIP_CAPABLE = False

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__()
        self._solver = dataclasses.replace(InteriorPoint(tries_active_set=True), **options)
        self._options = dataclasses.asdict(self._solver)

    def __eq__(self, other: object) -> bool:
        """CVXPY drops its cache, and the warm start, when it gets an unequal solver."""
        return isinstance(other, ConicInterface) and self._options == other._options

    def __hash__(self) -> int:
        return hash(_NAME)

    def name(self) -> str:
        return _NAME

    def import_solver(self) -> None:
        return

    def supports_quad_obj(self) -> bool:
        return True

    def cite(self, data: Any) -> str:
        return ""

    def solve_via_data(
        self, data: Any, warm_start: bool, verbose: bool, solver_opts: Any, solver_cache: Any = None
    ) -> Any:
        options = {name: own for name, own in solver_opts.items() if name != "use_quad_obj"}
        solver = dataclasses.replace(self._solver, **options)
        cache = {} if solver_cache is None else solver_cache
        with jax.enable_x64(True):
            begin, program = time.perf_counter(), _program(data, solver)
            last = cache.get(_NAME) if warm_start else None
            fits = last is not None and are_alike(last.x, np.zeros(len(program.q)))
            result = cache[_NAME] = jax.device_get(solve(program, last if fits else None, solver))
            if verbose:
                print(result)
        return result, time.perf_counter() - begin

    def invert(self, solution: Any, inverse_data: Any) -> Solution:
        result, seconds = solution
        duals: dict[int, Any] = {}
        status = _status(result)
        facts = {
            settings.SOLVE_TIME: seconds,
            settings.NUM_ITERS: int(result.num_steps),
            settings.EXTRA_STATS: result,
        }
        kinds = {self.EQ_CONSTR: result.multipliers.eq, self.NEQ_CONSTR: result.multipliers.ineq}
        for kind, own in kinds.items():
            duals |= get_dual_values(np.array(own), extract_dual_value, inverse_data[kind])
        if status not in settings.SOLUTION_PRESENT:
            return failure_solution(status, facts, duals if status == settings.INFEASIBLE else {})
        value = float(result.value) + inverse_data[settings.OFFSET]
        return Solution(
            status, value, {inverse_data[self.VAR_ID]: np.array(result.x)}, duals, facts
        )


def _status(result: Any) -> str:
    """A run that has stalled reports the outcome that it came near to, if any."""
    if result.status != Status.STALLED:
        return _STATUSES.get(Status(int(result.status)).name, settings.SOLVER_ERROR)
    farkas, ray = result.state.farkas, result.state.ray
    if result.optimality < _INACCURATE:
        return settings.OPTIMAL_INACCURATE
    if ray.error < min(farkas.error, _INACCURATE) and not result.state.has_ray:
        return settings.UNBOUNDED_INACCURATE
    if farkas.error < _INACCURATE or np.abs(farkas.point).max() > _RUNAWAY:
        return settings.INFEASIBLE_INACCURATE
    return settings.UNBOUNDED_INACCURATE if result.state.has_ray else settings.SOLVER_ERROR


def _program(data: Any, solver: InteriorPoint) -> ConeProgram:
    sizes, rows, limits = data[ConicSolver.DIMS], data[settings.A].tocsr(), data[settings.B]
    cones = [Nonnegative(sizes.nonneg), *map(SecondOrder, sizes.soc), *map(Semidefinite, sizes.psd)]
    cones += [Exponential()] * sizes.exp + [*map(Power, sizes.p3d)]
    count = sizes.zero
    G, h, A, b = rows[count:], limits[count:], rows[:count], limits[:count]
    if sizes.psd:  # CVXPY means the symmetric part of a block, even of a triangular one.
        mirrored = np.arange(len(h))
        for _, (own, *others) in ConeList(cones).groups:
            mirrored[own] = others[0] if others else own
        G, h = (G + G[mirrored]) / 2, (h + h[mirrored]) / 2
    program = ConeProgram(data.get(settings.P), data[settings.C], G, h, cones, A, b)
    if program.linear_solver_for(solver.linear_solver) == "sparse":
        return program
    # Dense programs of one size share their compiled code, whatever their zeros.
    matrices = {name: getattr(program, name) for name in "PGA"}
    return dataclasses.replace(
        program, **{n: m.toarray() for n, m in matrices.items() if m is not None}
    )
