"""Decides when to save a run, and whether a saved one is the run at hand."""

import contextlib
import os
import pathlib
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lectures.core.abilities import HasOptimizer, ability
from jaxopt_lectures.core.batch import Batch
from jaxopt_lectures.core.result import Result
from jaxopt_lectures.drivers import segments
from jaxopt_lectures.drivers.checkpoints import archive, identity, migration
from jaxopt_lectures.drivers.devices import as_on_first_host, to_host
from jaxopt_lectures.drivers.loop import Progress, Task
from jaxopt_lectures.pytrees.records import PyTree
from jaxopt_lectures.pytrees.trees import from_bits, key_type, leaf_names, shape_of_bits

_SHARE = 1 / 20  # Of the time, that saving may take.
_PERIOD = 1.0  # Seconds.
_PROBED = 8  # Solves of a batch.
_ROUNDING = 256  # So many ε may separate two machines' values of one function.


class Snapshot(NamedTuple):
    """The results of the `first` solves, the `count` that are under way, and their starts."""

    first: int
    count: int  # type: ignore[assignment]
    ended: Result | None
    progress: Progress
    origin: PyTree


class CheckpointManager:
    """Keeps the run that `call` describes in `folder`."""

    def __init__(self, folder: Any, call: dict[str, Any]) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f"`checkpoint` must be the path of a folder, got {folder!r}.")
        self._folder, self._call = pathlib.Path(folder), call
        self._began, self._spent, self._cost = time.monotonic(), 0.0, 0.0
        self._lock, self._saved_at = contextlib.ExitStack(), self._began

    def close(self) -> None:
        """Let another run use the folder."""
        self._lock.close()

    def resume(self, tasks: Batch, is_batch: bool, is_shared: bool) -> Snapshot | None:
        """What the folder holds, if anything. It must come before any saving.

        If the run `is_shared` by several processes, they all gather its state and the first writes.
        """
        self._tasks, self._is_batch, self._is_shared = tasks, is_batch, is_shared
        self._description = {
            path: text
            for name, part in self._call.items()
            for path, text in identity.describe(name, part)
        }
        if self._folder.is_file():
            raise NotADirectoryError(
                f"`checkpoint` must be a folder, but {self._folder} is a file."
            )
        self._captured = identity.describe_captured(tasks.one)
        self._folder.mkdir(parents=True, exist_ok=True)
        if not (is_shared and jax.process_index()):
            self._lock.enter_context(archive.locked(self._folder))
        if (found := archive.read(self._folder)) is None:
            return None
        header, arrays = found
        saved = migration.migrated_call(header["call"])
        if difference := identity.first_difference(saved, self._description):
            self._refuse(*difference)
        if kind := identity.changed_capture(header.get("captured", {}), self._captured):
            self._refuse("problem", f"an array of {kind} that its function closes over has changed")
        first, count, single = header["first"], header["count"], tasks.one
        progress = segments.begin.eval_shape(single)
        ended = segments.report.eval_shape((single, progress)) if first else None
        if (version := header["format"]) < archive.FORMAT:
            arrays = self._migrated(version, "ended", ended, arrays, slice(first))
            for name, like in (("progress", progress), ("origin", progress.state.x)):
                arrays = self._migrated(version, name, like, arrays, slice(first, first + count))
        snapshot = Snapshot(
            first,
            count,
            self._restored("ended", ended, arrays, (first,)),
            self._restored("progress", progress, arrays, (count,) * self._is_batch),
            self._restored("origin", progress.state.x, arrays, (count,) * self._is_batch),
        )
        for name, now in self._probes(snapshot).items():
            was, eps = arrays[name], _ROUNDING * jnp.finfo(now.dtype).eps
            if name == "solver" and version == 1:
                eps = max(eps, migration.rounding_of_updates(snapshot.origin))
            # The start sets the scale of rounding where the function has since come near zero.
            slack = (
                eps
                * np.max(np.abs(was), axis=1, keepdims=True, initial=0, where=np.isfinite(was))
                / _ROUNDING
            )
            if was.shape != now.shape or not np.allclose(now, was, eps, slack, equal_nan=True):
                self._refuse(name, "a function in it gives other values than it did")
        return snapshot

    def _refuse(self, argument: str, reason: str) -> NoReturn:
        raise archive.CheckpointError(
            f"The checkpoint {self._folder / archive.NAME} is from a run with another {argument}: "
            f"{reason}. Give this run a folder of its own."
        )

    def _migrated(
        self, version: int, name: str, like: PyTree, arrays: dict[str, np.ndarray], solves: slice
    ) -> dict[str, np.ndarray]:
        def new_state(rows: list[Any], x: PyTree) -> PyTree:
            return segments.begin(replace(self._tasks.inputs(rows), x0=x)).state

        def new_states(x: PyTree) -> PyTree:
            rows = [leaf[solves] for leaf in self._tasks.rows]
            return (jax.vmap(new_state) if self._is_batch else new_state)(rows, x)

        return migration.migrated(version, name, like, arrays, new_states)

    def _restored(
        self, name: str, like: PyTree, arrays: dict[str, np.ndarray], leading: tuple[int, ...]
    ) -> PyTree:
        def restore(place: int, path: str, leaf: Any) -> jax.Array:
            wanted, found = shape_of_bits(leaf), arrays.get(archive.leaf_key(name, place))
            shape = (*leading, *wanted.shape)
            if found is None or (found.shape, found.dtype) != (shape, wanted.dtype):
                self._refuse(
                    "solver or precision", f"it has no `{path}` of {wanted.dtype}{list(shape)}"
                )
            return from_bits(jax.device_put(found), key_type(leaf))

        paths = leaf_names(name, like)
        leaves = list(map(restore, range(len(paths)), paths, jax.tree.leaves(like)))
        if archive.leaf_key(name, len(paths)) in arrays:
            self._refuse("solver or precision", f"its `{name}` has more arrays than this run's")
        return jax.tree.unflatten(jax.tree.structure(like), leaves)

    def _probes(self, snapshot: Snapshot) -> dict[str, np.ndarray]:
        """What the user's code computes, in a few of the solves that are under way."""
        paths = (path for path, text in self._description.items() if text == identity.FUNCTION)
        with_code = {path.split(".")[0] for path in paths}
        rows = np.unique(np.linspace(0, snapshot.count - 1, _PROBED).astype(int))
        cases = [self._solve_at(snapshot, row) for row in rows] if with_code else []
        found = {}
        if "problem" in with_code:
            found["problem"] = np.stack([to_host(_of_problem(*case)) for case in cases])
        if "solver" in with_code:
            found["solver"] = np.stack([to_host(_of_solver(*case[:2])) for case in cases])
        return found

    def _solve_at(self, snapshot: Snapshot, row: int) -> tuple[Task, PyTree, PyTree]:
        """Its task, its start and its present point."""
        points = (snapshot.origin, snapshot.progress.state.x)
        if not self._is_batch:
            return self._tasks.one, *points
        task = self._tasks.inputs([leaf[snapshot.first + row] for leaf in self._tasks.rows])
        origin, x = jax.tree.map(lambda leaf: to_host(leaf)[row], points)
        return task, origin, x

    def is_overdue(self) -> bool:
        return as_on_first_host(time.monotonic() - self._saved_at > _PERIOD, self._is_shared)

    def save_if_cheap(self, snapshot: Callable[[], Snapshot]) -> None:
        is_cheap = self._spent + self._cost <= _SHARE * (time.monotonic() - self._began)
        if as_on_first_host(is_cheap, self._is_shared):
            self.save(snapshot())

    def save(self, snapshot: Snapshot) -> None:
        if not self._spent:
            self._probes(snapshot)  # Compiling them is no part of what saving costs.
        begin, arrays = time.monotonic(), self._probes(snapshot)
        for name in ("ended", "progress", "origin"):
            for place, leaf in enumerate(jax.tree.leaves(getattr(snapshot, name))):
                arrays[archive.leaf_key(name, place)] = to_host(leaf)
        header = {"call": self._description, "first": snapshot.first, "count": snapshot.count}
        header["captured"] = self._captured
        if not (self._is_shared and jax.process_index()):
            archive.write(self._folder, header, arrays)
        self._cost = float(as_on_first_host(time.monotonic() - begin, self._is_shared))
        self._spent, self._saved_at = self._spent + self._cost, time.monotonic()


@jax.jit
def _of_problem(task: Task, origin: PyTree, x: PyTree) -> jax.Array:
    return jnp.concatenate([task.problem.fingerprint(point) for point in (origin, x)])


@jax.jit
def _of_solver(task: Task, origin: PyTree) -> jax.Array:
    return ability(task.solver, HasOptimizer).fingerprint(origin)
