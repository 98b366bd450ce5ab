"""Training a multilayer perceptron with Adam on mini-batches, beside a hand-written `scan`."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

import jaxopt_lectures as jl
from benchmarks.harness import print_table, race, start

ADAM = optax.adam(1e-3)
# The layers' widths, examples, batch size and epochs.
WORKLOADS = [
    ((16, 32, 10), 4096, 32, 50),
    ((64, 128, 128, 10), 8192, 128, 20),
    ((64, 128, 128, 10), 8192, 128, 2),
    ((784, 256, 10), 8192, 256, 10),
]


def cross_entropy(layers: Any, batch: Any) -> jax.Array:
    hidden, labels = batch
    for weights, bias in layers[:-1]:
        hidden = jnp.tanh(hidden @ weights + bias)
    logits = hidden @ layers[-1][0] + layers[-1][1]
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, labels))


@functools.partial(jax.jit, static_argnums=(3, 4))
def by_hand(layers: Any, data: Any, key: jax.Array, batch_size: int, epochs: int) -> Any:
    def step(carry: Any, rows: jax.Array) -> Any:
        layers, state = carry
        batch = jax.tree.map(lambda array: array[rows], data)
        loss, gradient = jax.value_and_grad(cross_entropy)(layers, batch)
        updates, state = ADAM.update(gradient, state, layers)
        return (optax.apply_updates(layers, updates), state), loss

    def epoch(carry: Any, key: jax.Array) -> Any:
        order = jax.random.permutation(key, len(data[1]))
        return lax.scan(step, carry, order.reshape(-1, batch_size))

    (layers, _), losses = lax.scan(
        epoch, (layers, ADAM.init(layers)), jax.random.split(key, epochs)
    )
    return layers, losses


def row(widths: tuple[int, ...], count: int, batch_size: int, epochs: int, dtype: Any) -> list[str]:
    keys = map(functools.partial(jax.random.fold_in, jax.random.key(0)), itertools.count())
    layers = [
        (jax.random.normal(next(keys), (m, n), dtype) / m**0.5, jnp.zeros(n, dtype))
        for m, n in itertools.pairwise(widths)
    ]
    inputs = jax.random.normal(next(keys), (count, widths[0]), dtype)
    data, key = (inputs, jnp.argmax(inputs[:, : widths[-1]], axis=1)), next(keys)
    problem, solver = (
        jl.FiniteSum(cross_entropy, data, batched=True),
        jl.Optax(ADAM, batch_size, epochs),
    )
    (ours, found), (theirs, peer) = race(
        {
            "ours": lambda: jl.solve(problem, layers, solver, key=key).x,
            "scan": lambda: by_hand(layers, data, key, batch_size, epochs)[0],
        }
    ).values()
    return [
        f"{'–'.join(map(str, widths))}, {epochs} × {count:,} in {batch_size}s",
        jnp.dtype(dtype).name,
        f"{1e3 * ours:.0f} ms",
        f"{1e3 * theirs:.0f} ms",
        f"{theirs / ours:.2f}×",
        f"{problem.value(found):.3g} / {problem.value(peer):.3g}",
    ]


def rows() -> Iterator[list[str]]:
    for workload, dtype in itertools.product(WORKLOADS, (jnp.float64, jnp.float32)):
        yield row(*workload, dtype)


if __name__ == "__main__":
    start(__doc__)
    print_table(["network and epochs", "dtype", "ours", "scan", "speed", "losses"], rows())
