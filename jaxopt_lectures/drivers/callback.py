"""Runs in legs, and shows the state to the user's `callback` between them."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lectures.core.each import Each
from jaxopt_lectures.core.options import check_count
from jaxopt_lectures.core.records import record
from jaxopt_lectures.core.result import Result
from jaxopt_lectures.core.solver import is_running
from jaxopt_lectures.core.trees import is_traced
from jaxopt_lectures.drivers.loop import Progress, Task
from jaxopt_lectures.drivers.schedule import map_batch

_PERIOD = 1000  # Milliseconds between calls, unless the user counts in steps.
_LEG = 250  # Milliseconds that a leg should then take,
_GROWTH = 8  # though none is more than this many times as long as the last.
_WRAP = 2**31  # The clock and the counters must fit an int32.


@record
class Pace:
    """The next leg has `length` steps, ends at step `target`, and began at the time `began`."""

    length: Any
    target: Any
    began: Any
    last_call: Any


@dataclasses.dataclass(frozen=True)
class Observer:
    """The host's side. It keeps nothing itself, so a compiled loop can call it too."""

    callback: Callable[[Any], Any]
    every: int | None

    @classmethod
    def of(cls, callback: Any, every: Any) -> "Observer | None":
        if callback is None:
            if every is not None:
                raise ValueError("`callback_every` was given without a `callback`.")
            return None
        if not callable(callback):
            raise TypeError(f"`callback` must be a function of the state, got {callback!r}.")
        return cls(callback, None if every is None else check_count("callback_every", every, 1))

    def first_pace(self) -> Pace:
        return _pace(self.every or 1, self.every or 1, 0, 0)

    def __call__(self, state: Any, pace: Pace, live: Any = True) -> tuple[np.ndarray, Pace]:
        """Which solves to stop, and the next leg. Under `vmap`, a lane may no longer be `live`."""
        stop = np.zeros(np.shape(state.status), bool)
        length, target, began, last_call = map(int, dataclasses.astuple(pace))
        if self.every is None:
            ended = not np.any(np.asarray(state.status) == 0)
            due = ended or target == 1 or _since(last_call) >= _PERIOD
            length = min(max(length * _LEG // max(_since(began), 1), 1), _GROWTH * length)
        else:
            due = np.max(np.asarray(state.num_steps)) == target
        if due and live:
            answer = self.callback(state)
            if isinstance(answer, bool) or getattr(answer, "dtype", None) == np.dtype(bool):
                stop |= np.asarray(answer)
            last_call = _now()
        return stop, _pace(length, target + length, _now(), last_call)


def _pace(*numbers: int) -> Pace:
    length, target, began, last_call = (np.int32(min(number, _WRAP - 1)) for number in numbers)
    return Pace(length=length, target=target, began=began, last_call=last_call)


def _now() -> int:
    return time.monotonic_ns() // 10**6 % _WRAP


def _since(then: int) -> int:
    return (_now() - then) % _WRAP


def run_observed(
    task: Task, observer: Observer, size: int | None = None, threads: int | None = None
) -> Result:
    """One solve, or a batch of `size` that all keep step, so that the callback sees them all."""

    def call(function: Any, own: tuple[Any, ...], *shared: Any) -> Any:
        if size is None:
            return function((task, own, *shared))
        return map_batch(function, (task, Each(own), *shared), size, threads)

    def leg(carry: tuple[Any, ...], observe: Callable[..., Any]) -> tuple[Any, ...]:
        progress, stopped, pace, live = carry
        progress = call(_travel, (progress, stopped), pace.target)
        stop, pace = observe(progress.state, pace, live)
        stopped |= stop
        return progress, stopped, pace, jnp.any(is_running(progress.state) & ~stopped)

    progress = call(_begin, ())
    carry = (progress, jnp.zeros(progress.state.status.shape, bool), observer.first_pace(), True)
    if is_traced(progress):
        shapes = jax.eval_shape(lambda: carry[1:3])
        on_host = functools.partial(jax.pure_callback, observer, shapes, vmap_method="sequential")
        carry = lax.while_loop(lambda carry: carry[-1], lambda carry: leg(carry, on_host), carry)
    else:  # Here the callback may itself use JAX, and what it raises reaches the caller.
        while carry[-1]:
            carry = leg(carry, observer)
    return call(_report, (carry[0],))


@jax.jit
def _begin(inputs: tuple[Task, Any]) -> Progress:
    return inputs[0].begin()


@jax.jit
def _travel(inputs: tuple[Task, tuple[Progress, jax.Array], jax.Array]) -> Progress:
    task, (progress, stopped), target = inputs
    return lax.while_loop(
        lambda at: is_running(at.state) & ~stopped & (at.state.num_steps < target),
        task.advance,
        progress,
    )


@jax.jit
def _report(inputs: tuple[Task, tuple[Progress]]) -> Result:
    task, (progress,) = inputs
    return task.report(task.stop(progress))
