"""Orders of n things."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lectures.core.options import store_count
from jaxopt_lectures.evolution.genomes.genome import Genome, below, chances
from jaxopt_lectures.pytrees.records import spec


@spec
class Permutation(Genome):
    """A member holds each of 0, …, `n` − 1 once."""

    n: int

    def __post_init__(self) -> None:
        store_count(self, "n", 1)

    def sample(self, key: jax.Array) -> jax.Array:
        return jax.random.permutation(key, jnp.arange(self.n, dtype=jnp.int32))

    def mutate(self, key: jax.Array, x: jax.Array) -> jax.Array:
        """Reverse a stretch, rotate it, or swap its ends."""
        chance = chances(key, 4)
        places, first, last = self._stretch(chance)
        length = last - first + 1
        rotated = first + (places - first + 1 + below(chance[3], length - 1)) % length
        source = jnp.where(chance[2] < 0.3, rotated, first + last - places)
        inside = (places >= first) & (places <= last)
        moves = jnp.where(chance[2] < 0.75, inside, (places == first) | (places == last))
        return x[jnp.where(moves, source, places)]

    def crossover(self, key: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        """A stretch of `a` stays in place, and the rest follow in the order that `b` has."""
        places, first, last = self._stretch(chances(key, 2))
        kept = (places >= first) & (places <= last)
        is_free = ~jnp.zeros(self.n, bool).at[a].set(kept)[b]
        rank = jnp.cumsum(is_free, dtype=jnp.int32) - 1
        target = jnp.where(rank < first, rank, rank + last - first + 1)
        return jnp.asarray(a).at[jnp.where(is_free, target, self.n)].set(b, mode="drop")

    def _stretch(self, chance: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """All places, and two different ones in order."""
        one = below(chance[0], self.n)
        other = (one + 1 + below(chance[1], self.n - 1)) % self.n
        return jnp.arange(self.n, dtype=jnp.int32), jnp.minimum(one, other), jnp.maximum(one, other)

    def show(self, x: jax.Array) -> str:
        return " ".join(map(str, np.asarray(x)))

    def is_valid(self, x: jax.Array) -> jax.Array:
        return jnp.all(jnp.sort(x) == jnp.arange(self.n))
