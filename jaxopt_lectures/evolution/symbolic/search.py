"""Breeds trees on islands, and keeps the best of each size."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lectures.compiler.calls.rows import map_rows
from jaxopt_lectures.core import tolerances
from jaxopt_lectures.core.status import Status
from jaxopt_lectures.evolution.genetic import GeneticAlgorithm, GeneticState
from jaxopt_lectures.evolution.genomes.tree import CONSTANT, Expression, Tree
from jaxopt_lectures.evolution.scoring import ranked
from jaxopt_lectures.evolution.symbolic.pairing import best_pairs
from jaxopt_lectures.evolution.symbolic.tuning import error_of, tuned
from jaxopt_lectures.linalg.tolerances import eps_of
from jaxopt_lectures.problems.objective import Objective
from jaxopt_lectures.pytrees.records import record
from jaxopt_lectures.pytrees.trees import blank, select

_ISLAND = 200  # Members on each.
_PARSIMONY = (0.05, 0.5)  # What a node costs in ln(error), from the first island to the last.
_PAIRED = 20  # One member in so many is a new pair.
_TUNED = 10  # One member in so many has its constants tuned in a generation,
_TUNING_POINTS, _TUNING_STEPS = 32, 8  # on so few points, in so many steps.
_PATIENCE, _GAIN = 15, 0.5  # A population that gains no more than this in ln(error) is replaced.
_AFTER_EXACT = 12  # Generations in which an exact formula may still shrink.
_OUTSIDE = Objective(None)


@record
class ParetoFront:
    """For each size the best tree so far, and its error relative to the target's variance."""

    trees: Expression
    errors: jax.Array


def exact_error(dtype: Any) -> float:
    """A relative error below this is rounding."""
    return tolerances.EXACT_FORMULA(eps_of(dtype))


def search(
    genome: Tree,
    X: jax.Array,
    targets: list[jax.Array],
    key: jax.Array,
    population: int,
    generations: int,
) -> tuple[list[ParetoFront], int]:
    """A front for each target, and the generations taken. Each fresh population has one target,
    of zero mean and unit variance."""
    islands = max(count for count in range(1, population // _ISLAND + 2) if population % count == 0)
    solver = GeneticAlgorithm(
        genome,
        population=population,
        keep=0.1,
        mutate=0.45,
        selection="tournament",
        tournament_size=5,
        islands=islands if population >= 2 * islands else 1,
        migrate_every=10,
        patience=_PATIENCE,
        tol=_GAIN,
        max_steps=2**30,
    )
    trees = blank(jax.eval_shape(genome.sample, key), genome.max_size)
    fronts = [ParetoFront(trees=trees, errors=jnp.full(genome.max_size, jnp.inf, X.dtype))] * len(
        targets
    )
    done = exact = 0
    # The first target has every other turn.
    turns = itertools.cycle([turn for other in range(len(targets)) for turn in (other, 0)][1:])
    while done < generations and not exact:
        turn, state = next(turns), _fresh(solver, jax.random.fold_in(key, done))
        while done < generations and exact < _AFTER_EXACT and int(state.status) == Status.RUNNING:
            generation = _compiled_generation(jax.default_backend())
            state, fronts[turn] = generation(solver, state, fronts[turn], X, targets[turn])
            done += 1
            exact += np.min(np.asarray(fronts[turn].errors)) < exact_error(X.dtype)
    return jax.device_get(fronts), done


@jax.jit
def _fresh(solver: GeneticAlgorithm, key: jax.Array) -> GeneticState:
    return solver.init(_OUTSIDE, None, key)


@functools.cache
def _compiled_generation(backend: str) -> Any:
    """On a CPU, LLVM's full effort takes a third longer, for a generation that is no faster."""
    options = {"xla_backend_optimization_level": 1} if backend == "cpu" else None
    return jax.jit(_generation, compiler_options=options)


def _generation(
    solver: GeneticAlgorithm,
    state: GeneticState,
    front: ParetoFront,
    X: jax.Array,
    target: jax.Array,
) -> tuple[GeneticState, ParetoFront]:
    genome = solver.genome
    assert isinstance(genome, Tree)
    trees, state = solver._asked(_OUTSIDE, state)
    keys = jax.random.split(jax.random.fold_in(state.key, 5), 4)
    for_choice, for_points, for_constants, for_pairs = keys
    points = jax.random.permutation(for_points, len(target))[:_TUNING_POINTS]
    if {"*", "/"} & set(genome.operators):  # They take the places of some children.
        count = len(trees.nodes) // _PAIRED
        pairs = best_pairs(genome, trees, for_pairs, X[points], target[points], count)
        trees = jax.tree.map(lambda rows, new: rows.at[: len(new)].set(new), trees, pairs)
    errors_of = functools.partial(map_rows, lambda tree: ranked(error_of(genome, tree, X, target)))
    errors, sizes = errors_of(trees), genome.size(trees)
    parsimony = jnp.resize(np.geomspace(*_PARSIMONY, solver.islands), errors.shape)

    def fitness(errors: jax.Array) -> jax.Array:
        return jnp.log(errors + exact_error(errors.dtype)) + parsimony * sizes

    # The better a tree, the likelier it is to be tuned, but any may be.
    count = -(-len(errors) // _TUNED)
    priorities = fitness(errors) / 2 - jax.random.gumbel(for_choice, errors.shape)
    has_constants = jnp.any(trees.nodes == CONSTANT, axis=1)
    worth = has_constants & ~_are_repeats(errors, sizes, solver.islands)
    chosen = jnp.argsort(jnp.where(worth, priorities, jnp.inf))[:count]
    old = jax.tree.map(lambda leaf: leaf[chosen], trees)
    new = jax.vmap(
        lambda tree, key: tuned(genome, tree, key, X[points], target[points], _TUNING_STEPS)
    )(old, jax.random.split(for_constants, count))
    new_errors = errors_of(new)
    constants = jnp.where((new_errors < errors[chosen])[:, None], new.constants, old.constants)
    trees = trees._replace(constants=trees.constants.at[chosen].set(constants))
    errors = errors.at[chosen].min(new_errors)

    values = jnp.where(_are_repeats(errors, sizes, solver.islands), jnp.inf, fitness(errors))
    by_size = jnp.where(sizes == jnp.arange(1, genome.max_size + 1)[:, None], errors, jnp.inf)
    best = jnp.argmin(by_size, axis=1)
    rival = ParetoFront(
        trees=jax.tree.map(lambda leaf: leaf[best], trees), errors=jnp.min(by_size, axis=1)
    )
    front = jax.vmap(select)(rival.errors < front.errors, rival, front)
    return solver._told(_OUTSIDE, state, trees, values.astype(state.value.dtype)), front


def _are_repeats(errors: jax.Array, sizes: jax.Array, islands: int) -> jax.Array:
    """Trees with the error of a smaller one on their island. They would crowd out all others."""
    marks = jnp.round(jnp.log(errors + exact_error(errors.dtype)) * 1e4).reshape(-1, islands)
    order = jnp.lexsort((sizes.reshape(marks.shape), marks), axis=0)
    in_order = jnp.take_along_axis(marks, order, axis=0)
    repeats = jnp.pad(in_order[1:] == in_order[:-1], ((1, 0), (0, 0)))
    return jnp.put_along_axis(repeats, order, repeats, axis=0, inplace=False).ravel()
