"""Texts of one length."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lectures.core.options import store_count
from jaxopt_lectures.evolution.genomes.genome import (
    Genome,
    below,
    chances,
    inheritance,
    mutation_sites,
)
from jaxopt_lectures.pytrees.records import spec


@spec
class String(Genome):
    """A member is `length` indices into the `alphabet`: a string, or a list of symbols."""

    alphabet: Sequence[str]
    length: int

    def __post_init__(self) -> None:
        store_count(self, "length", 1)
        symbols = self.alphabet
        if not (isinstance(symbols, Sequence) and all(isinstance(s, str) for s in symbols)):
            raise TypeError(f"`alphabet` must be a string or a list of them, got {symbols!r}.")
        if not symbols or len(set(symbols)) < len(symbols):
            raise ValueError(f"`alphabet` must hold some symbols, each once; got {symbols!r}.")
        object.__setattr__(
            self, "alphabet", symbols if isinstance(symbols, str) else tuple(symbols)
        )

    def encode(self, text: Sequence[str]) -> jax.Array:
        """The indices of the symbols in `text`, of any length."""
        if unknown := [symbol for symbol in text if symbol not in tuple(self.alphabet)]:
            raise ValueError(f"{unknown[0]!r} is not in the alphabet {self.alphabet!r}.")
        return jnp.array([self.alphabet.index(symbol) for symbol in text], jnp.int32)

    def sample(self, key: jax.Array) -> jax.Array:
        return below(chances(key, self.length), len(self.alphabet))

    def mutate(self, key: jax.Array, x: jax.Array) -> jax.Array:
        (where, what), count = chances(key, 2, self.length), len(self.alphabet)
        return jnp.where(mutation_sites(where), (x + 1 + below(what, count - 1)) % count, x)

    def crossover(self, key: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(inheritance(key, self.length), b, a)

    def show(self, x: jax.Array) -> str:
        joint = "" if all(len(symbol) == 1 for symbol in self.alphabet) else " "
        return joint.join(self.alphabet[index] for index in np.asarray(x))

    def is_valid(self, x: jax.Array) -> jax.Array:
        return jnp.all((x >= 0) & (x < len(self.alphabet)))
