"""A Flax classifier with BatchNorm, trained from a Python data loader.

The running means and variances are not optimised. They are the problem's `model_state`.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn
from sklearn.datasets import load_digits

import jaxopt_lectures as jl

Batch = tuple[np.ndarray, np.ndarray]


class Network(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array, is_training: bool) -> jax.Array:
        hidden = nn.Dense(64, use_bias=False)(images)
        return nn.Dense(10)(nn.relu(nn.BatchNorm(not is_training, momentum=0.9)(hidden)))


class Loader:
    """It stands for any data loader: each pass over it is one epoch, in a new order."""

    def __init__(self, images: np.ndarray, labels: np.ndarray) -> None:
        self.images, self.labels, self.rng = images, labels, np.random.default_rng(0)

    def __iter__(self) -> Iterator[Batch]:
        for rows in self.rng.permutation(len(self.labels)).reshape(-1, 50):
            yield self.images[rows], self.labels[rows]


def loss(params: Any, statistics: Any, batch: Batch) -> tuple[jax.Array, Any]:
    variables = {"params": params, **statistics}
    logits, statistics = Network().apply(variables, batch[0], True, mutable=["batch_stats"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean(), statistics


def main(epochs: int = 20) -> float:
    images, labels = load_digits(return_X_y=True)
    images = images.astype(np.float32)
    statistics = Network().init(jax.random.key(0), images[:1], False)
    params = statistics.pop("params")
    loader = Loader(images[:1500], labels[:1500])
    problem = jl.FiniteSum(loss, loader, batched=True, model_state=statistics)
    result = jl.solve(problem, params, jl.Optax(optax.adam(0.01), epochs=epochs))
    logits = Network().apply({"params": result.x, **result.model_state}, images[1500:], False)
    accuracy = float(np.mean(logits.argmax(axis=1) == labels[1500:]))
    print(f"After {result.num_steps} steps, {accuracy:.1%} of the held-out digits are right.")
    return accuracy


if __name__ == "__main__":
    main()
