"""A small task for each of the eight genomes. Each returns what it found, and how good that is."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lectures as jl
from jaxopt_lectures import genomes

KEY = jax.random.key(0)


def breed(genome: genomes.Genome, cost: Any, **options: Any) -> tuple[str, float]:
    best = jl.minimize(cost, None, jl.GeneticAlgorithm(genome, **options), key=KEY)
    return genome.show(best.x), float(best.value)


def knapsack() -> tuple[str, float]:
    """The most valuable load that weighs at most 165. It is worth 309."""
    weights = np.array([23, 31, 29, 44, 53, 38, 63, 85, 89, 82])
    prices = np.array([92, 57, 49, 68, 60, 43, 67, 84, 87, 72])
    return breed(genomes.Bits(10), lambda x: jnp.where(x @ weights <= 165, -(x @ prices), 0))


def circles() -> tuple[str, float]:
    """Five points in a unit square, as far apart as can be: √2/2."""

    def closeness(points: jax.Array) -> jax.Array:
        distances = jnp.linalg.norm(points[:, None] - points, axis=-1)
        return -jnp.min(distances + 9 * jnp.eye(5))

    return breed(genomes.Reals(0, np.ones((5, 2))), closeness)


def tour() -> tuple[str, float]:
    """The shortest round trip through a 4 × 5 grid of drill holes takes 20 unit steps."""
    holes = jnp.array([x + 1j * y for x in range(4) for y in range(5)])
    return breed(genomes.Permutation(20), lambda x: jnp.sum(abs(holes[x] - holes[jnp.roll(x, 1)])))


def keypad() -> tuple[str, float]:
    """A ring of 27 key presses that holds all 27 codes of three keys: a de Bruijn sequence."""

    def missing(x: jax.Array) -> jax.Array:
        codes = 9 * x + 3 * jnp.roll(x, -1) + jnp.roll(x, -2)
        return jnp.sum(jnp.all(codes != jnp.arange(27)[:, None], axis=1))

    return breed(genomes.String("123", 27), missing)


def network() -> tuple[str, float]:
    """The fewest links that join 7 machines within two hops, with at most 3 ports each: 9."""

    def cost(links: jax.Array) -> jax.Array:
        near = links + jnp.eye(7)
        faults = jnp.sum(near @ near == 0) / 2 + jnp.sum(jnp.maximum(links.sum(axis=1) - 3, 0))
        return links.sum() / 2 + 2 * faults

    return breed(genomes.Graph(7), cost)


def kepler() -> tuple[str, float]:
    """A planet's year from its distance, both in the Earth's units."""
    distance = np.array([0.387, 0.723, 1.0, 1.524, 5.203, 9.537])
    year = np.array([0.241, 0.615, 1.0, 1.881, 11.862, 29.457])
    tree = genomes.Tree(1, ["+", "*", "/", "sqrt"], constants=False, names=["a"])

    def cost(x: Any) -> jax.Array:
        return jnp.max(abs(tree.evaluate(x, distance) / year - 1)) + 0.001 * tree.size(x)

    return breed(tree, cost)


def larger() -> tuple[str, float]:
    """A program that returns the larger of two numbers, from examples."""
    pairs = np.random.default_rng(0).normal(0, 3, (100, 2))
    machine = genomes.Program(2, ["+", "-"], length=5, names=["a", "b"])
    return breed(machine, lambda x: jnp.mean(abs(machine.evaluate(x, pairs) - pairs.max(axis=1))))


def circuit() -> tuple[str, float]:
    """The smallest circuit for a vote among three inputs takes 9 symbols."""
    a, b, c = np.indices((2, 2, 2)).reshape(3, 8).astype(bool)
    logic = genomes.Grammar({"<e>": ["(<e> and <e>)", "(<e> or <e>)", "not <e>", "a", "b", "c"]})
    truth = {"<e>": [jnp.logical_and, jnp.logical_or, jnp.logical_not, a, b, c]}
    symbols = {"<e>": [lambda p, q: 1 + p + q] * 2 + [lambda p: 1 + p, 1, 1, 1]}

    def cost(x: jax.Array) -> jax.Array:
        wrong = jnp.sum(logic.evaluate(x, truth) != (1 * a + b + c >= 2))
        return 100 * wrong + logic.evaluate(x, symbols)

    return breed(logic, cost)


def main(*names: str) -> dict[str, float]:
    found = {}
    for task in (knapsack, circles, tour, keypad, network, kepler, larger, circuit):
        if task.__name__ in (names or [task.__name__]):
            text, found[task.__name__] = task()
            print(f"{task.__doc__}\n{text}\nCost: {found[task.__name__]:.4g}\n")
    return found


if __name__ == "__main__":
    main()
