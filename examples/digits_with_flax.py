"""A Flax NNX classifier with dropout, stopped early by a callback.

The handwritten digits, by Alpaydin and Kaynak, come with scikit-learn.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxopt_lectures as jl

BATCH_SIZE, PATIENCE = 64, 10


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(64, 128, rngs=rngs)
        self.dropout = nnx.Dropout(0.2)
        self.output = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, pixels: jax.Array, key: jax.Array | None = None) -> jax.Array:
        hidden = nnx.relu(self.hidden(pixels / 16))
        if key is not None:
            hidden = self.dropout(hidden, rngs=nnx.Rngs(dropout=key))
        return self.output(hidden)


def main() -> tuple[float, int]:
    pixels, labels = load_digits(return_X_y=True)
    rest, held_out = train_test_split(jnp.arange(len(labels)), test_size=0.2, random_state=0)
    training, validation = train_test_split(rest, test_size=0.2, random_state=0)
    graph, start = nnx.split(Classifier(nnx.Rngs(0)))

    def loss(params: nnx.State, batch: Any, key: jax.Array | None = None) -> jax.Array:
        logits = nnx.merge(graph, params)(batch[0], key)
        return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]))

    validation_loss = jax.jit(lambda params: loss(params, (pixels[validation], labels[validation])))
    best = {"loss": jnp.inf, "params": start, "epochs since": 0}

    def has_stopped_improving(state: Any) -> bool:
        best["epochs since"] += 1
        if (found := validation_loss(state.x)) < best["loss"]:
            best.update({"loss": found, "params": state.x, "epochs since": 0})
        return best["epochs since"] >= PATIENCE

    steps_per_epoch = -(-len(training) // BATCH_SIZE)
    result = jl.solve(
        jl.FiniteSum(loss, (pixels[training], labels[training]), batched=True, has_key=True),
        start,
        jl.Optax(optax.adam(5e-3), BATCH_SIZE, epochs=500),
        key=jax.random.key(0),
        callback=has_stopped_improving,
        callback_every=steps_per_epoch,
    )
    guesses = nnx.merge(graph, best["params"])(pixels[held_out]).argmax(axis=1)
    accuracy, epochs = (
        float(jnp.mean(guesses == labels[held_out])),
        result.num_steps // steps_per_epoch,
    )
    print(f"Stopped after {epochs} of 500 epochs; {accuracy:.1%} of held-out digits are right.")
    return accuracy, int(epochs)


if __name__ == "__main__":
    main()
