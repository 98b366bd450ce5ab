"""Vectors of bits."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lectures.core.options import store_count
from jaxopt_lectures.evolution.genomes.genome import (
    Genome,
    chances,
    coin_flips,
    inheritance,
    mutation_sites,
)
from jaxopt_lectures.pytrees.records import spec


@spec
class Bits(Genome):
    """A member is `n` booleans. A mutation flips one or a few."""

    n: int

    def __post_init__(self) -> None:
        store_count(self, "n", 1)

    def sample(self, key: jax.Array) -> jax.Array:
        return coin_flips(key, self.n)

    def mutate(self, key: jax.Array, x: jax.Array) -> jax.Array:
        return x ^ mutation_sites(chances(key, self.n))

    def crossover(self, key: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(inheritance(key, self.n), b, a)

    def show(self, x: jax.Array) -> str:
        return "".join("01"[int(bit)] for bit in np.asarray(x))
