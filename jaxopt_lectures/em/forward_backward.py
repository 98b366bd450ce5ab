"""Inference in a hidden Markov chain. Arrays are (steps, states, sequences).

The filter is p(sₜ | y₁…yₜ), and the smoother goes back from it (Rabiner, 1989, rescaled):

    γₜ(i) = filterₜ(i) Σⱼ Aᵢⱼ γₜ₊₁(j) / predictionₜ₊₁(j)

Rescaled probabilities are fast, and exact while every transition is possible. If one is not, a
state whose probability underflows may be the only one to explain what follows, so the same
recursions then run on logarithms.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_lectures.core.records import record
from jaxopt_lectures.core.trees import in_any_lane
from jaxopt_lectures.em.blocks import Block, Blocks
from jaxopt_lectures.em.probabilities import LOG_ZERO, exact, log, normalise_logs

_WRITTEN_OUT = 8  # Up to this many states, a sum term by term beats a reduction.


@record
class Smoothed:
    """Attributes:
    log_likelihood: One for each sequence.
    states: γ, and zero past the end of a sequence.
    transitions: The expected number of each, (K, K).
    """

    log_likelihood: jax.Array
    states: jax.Array
    transitions: jax.Array


@dataclasses.dataclass(frozen=True)
class _Arithmetic:
    times: Callable[[jax.Array, jax.Array], jax.Array]
    over: Callable[[jax.Array, jax.Array], jax.Array]
    total: Callable[[jax.Array], jax.Array]  # Along the first axis.
    from_log: Callable[[jax.Array], jax.Array]
    to_log: Callable[[jax.Array], jax.Array]
    to_plain: Callable[[jax.Array], jax.Array]

    def apply(self, matrix: jax.Array, vectors: jax.Array) -> jax.Array:
        """Mᵀv for each sequence."""
        return self.total(self.times(matrix[:, :, None], vectors[:, None]))


def _sum(terms: jax.Array) -> jax.Array:
    return sum(terms[1:], terms[0]) if len(terms) <= _WRITTEN_OUT else jnp.sum(terms, axis=0)


def _same(array: jax.Array) -> jax.Array:
    return array


_PLAIN = _Arithmetic(jnp.multiply, jnp.divide, _sum, jnp.exp, jnp.log, _same)
_LOGS = _Arithmetic(
    times=jnp.add,
    over=lambda a, b: jnp.where(b < LOG_ZERO / 2, LOG_ZERO, a - b),
    total=lambda logs: jnp.maximum(normalise_logs(logs)[1], LOG_ZERO),
    from_log=_same,
    to_log=_same,
    to_plain=jnp.exp,
)


def smooth(initial: jax.Array, transition: jax.Array, logs: jax.Array, live: jax.Array) -> Smoothed:
    """`logs` are the emissions' log-densities; `live` (steps, sequences) marks the real steps."""
    logs = _with_initial(initial, logs)
    top = lax.stop_gradient(jnp.max(logs, axis=1))
    logs -= top[:, None]
    # Below this, a probability that has underflowed could still matter.
    formats = jnp.finfo(logs.dtype)
    sparse = in_any_lane(jnp.min(transition) < float(formats.tiny / formats.eps) ** 0.5)
    found = lax.cond(
        sparse,
        lambda: _smooth(_LOGS, log(transition), logs, live),
        lambda: _smooth(_PLAIN, transition, logs, live),
    )
    return dataclasses.replace(found, log_likelihood=exact(found.log_likelihood + jnp.sum(top, 0)))


def _with_initial(initial: jax.Array, logs: jax.Array) -> jax.Array:
    first = jnp.arange(len(logs))[:, None, None] == 0
    return jnp.maximum(logs + jnp.where(first, log(initial)[:, None], 0), LOG_ZERO)


def _smooth(ring: _Arithmetic, matrix: jax.Array, logs: jax.Array, live: jax.Array) -> Smoothed:
    def forward(prediction: jax.Array, emission: jax.Array) -> tuple[jax.Array, Any]:
        joint = ring.times(prediction, emission)
        evidence = ring.total(joint)
        filtered = ring.over(joint, evidence)
        following = ring.apply(matrix, filtered)
        return following, (filtered, following, evidence)

    one = ring.from_log(jnp.zeros_like(logs[0]))
    last, (filtered, following, evidence) = lax.scan(forward, one, ring.from_log(logs))

    def backward(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, Any]:
        revision = ring.over(later, step[1])
        smoothed = ring.times(step[0], ring.apply(matrix.T, revision))
        smoothed = ring.over(smoothed, ring.total(smoothed))  # Or rounding would build up.
        return smoothed, (smoothed, revision)

    smoothed, revisions = lax.scan(backward, last, (filtered, following), reverse=True)[1]
    onward = jnp.concatenate([live[1:], jnp.zeros_like(live[:1])])

    def transitions(block: Block) -> jax.Array:
        before, after = (jnp.moveaxis(block.of(a), 1, 0) for a in (filtered, revisions))
        pairs = ring.times(ring.times(before[:, None], matrix[:, :, None, None]), after)
        counted = block.of(onward) & block.fresh[:, None]
        return jnp.sum(jnp.where(counted, ring.to_plain(pairs), 0), axis=(2, 3))

    return Smoothed(
        log_likelihood=jnp.sum(jnp.where(live, ring.to_log(evidence), 0), axis=0),
        states=jnp.where(live[:, None], ring.to_plain(smoothed), 0),
        transitions=Blocks(len(logs), logs[0].size).fold(transitions),
    )


def best_paths(
    initial: jax.Array, transition: jax.Array, logs: jax.Array, live: jax.Array
) -> jax.Array:
    """Viterbi's (1967) likeliest states, (steps, sequences), and −1 past the end of a sequence."""
    logs, matrix = _with_initial(initial, logs), log(transition)[:, :, None]
    stay = jnp.arange(len(transition), dtype=jnp.int32)[:, None]

    def forward(scores: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, Any]:
        emission, is_live = step
        routes = (scores - jnp.max(scores, axis=0))[:, None] + matrix
        best = jnp.maximum(jnp.max(routes, axis=0) + emission, LOG_ZERO)
        origins = jnp.argmax(routes, axis=0).astype(jnp.int32)
        return jnp.where(is_live, best, scores), jnp.where(is_live, origins, stay)

    def backward(state: jax.Array, origins: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.take_along_axis(origins, state[None], axis=0)[0], state

    scores, origins = lax.scan(forward, logs[0], (logs[1:], live[1:]))
    end = jnp.argmax(scores, axis=0).astype(jnp.int32)
    first, rest = lax.scan(backward, end, origins, reverse=True)
    return jnp.where(live, jnp.concatenate([first[None], rest]), -1)
