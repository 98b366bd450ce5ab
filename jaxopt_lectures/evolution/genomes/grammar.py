"""Grammatical evolution (O'Neill and Ryan, 2001).

A member's numbers choose, in turn, a production for the leftmost open name. Unlike in the
original, only productions that can still be finished are on offer, so every member is a sentence.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lectures.core.options import store_count
from jaxopt_lectures.evolution.genomes.genome import Genome, below, chances, pick
from jaxopt_lectures.evolution.genomes.prefix_order import run_prefix, spans_of, spliced
from jaxopt_lectures.evolution.genomes.rules import Tables, checked_rules, tables_of
from jaxopt_lectures.pytrees.records import spec
from jaxopt_lectures.pytrees.trees import get_row

_CODONS = 2**20


@spec
class Grammar(Genome):
    """A member is `length` integers that stand for a sentence.

    Attributes:
        rules: A dict from each name to its productions. A production is a list of symbols, or text
            that spaces and `<names>` divide into them. A symbol with no rule is a token.
        start: The name of a whole sentence; by default the first.
        length: The most productions in a sentence.
    """

    rules: Any
    start: str | None = None
    _: KW_ONLY
    length: int = 48

    def __post_init__(self) -> None:
        store_count(self, "length", 1)
        given = dict(self.rules) if isinstance(self.rules, tuple) else self.rules
        object.__setattr__(self, "rules", checked_rules(given))
        if self.start is None:
            object.__setattr__(self, "start", self.rules[0][0])
        if self.start not in given:
            raise ValueError(f"`start` must be one of {', '.join(given)}; got {self.start!r}.")
        if (least := self._tables.least[self._root]) > self.length:
            raise ValueError(
                f"The grammar cannot terminate within `length`, {self.length}: its shortest "
                f"sentence takes {least} productions."
            )

    @property
    def _tables(self) -> Tables:
        return tables_of(self.rules)

    @property
    def _root(self) -> int:
        return [name for name, _ in self.rules].index(self.start)

    @property
    def vocabulary(self) -> tuple[str, ...]:
        """The tokens, in the order of their first use in the rules."""
        return self._tables.tokens

    def tokens(self, x: jax.Array) -> jax.Array:
        """The sentence as indices into `vocabulary`, padded with −1."""
        return self._derive(x)[1]

    def _derive(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The productions in the order of their use, and the tokens; both padded with −1."""
        tables, names, codons = self._tables, len(self.rules), jnp.asarray(x)
        most_tokens = self.length * max(int(np.max(tables.lengths - tables.arity)), 1)
        width = tables.bodies.shape[1]

        def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            stack, height, spare, productions, used, tokens, written = carry
            symbol = stack[height - 1]
            is_name = symbol < names
            extra = tables.cost - jnp.asarray(tables.least)[jnp.minimum(symbol, names - 1)]
            offered = (tables.owner == symbol) & (extra <= spare)
            choice = codons.at[used].get(mode="clip") % jnp.maximum(jnp.sum(offered), 1)
            chosen = jnp.argmax(jnp.cumsum(offered) > choice).astype(jnp.int32)
            body, length = get_row(
                (jnp.asarray(tables.bodies), jnp.asarray(tables.lengths)), chosen
            )
            return (
                lax.dynamic_update_slice(stack, body, (height - 1,)),
                height - 1 + is_name * length,
                spare - is_name * extra[chosen],
                productions.at[jnp.where(is_name, used, self.length)].set(chosen, mode="drop"),
                used + is_name,
                tokens.at[jnp.where(is_name, most_tokens, written)].set(
                    symbol - names, mode="drop"
                ),
                written + ~is_name,
            )

        start = (
            jnp.full((self.length + 1) * width, self._root, jnp.int32),
            jnp.int32(1),
            jnp.int32(self.length - tables.least[self._root]),
            jnp.full(self.length, -1, jnp.int32),
            jnp.int32(0),
            jnp.full(most_tokens, -1, jnp.int32),
            jnp.int32(0),
        )
        end = lax.while_loop(lambda carry: carry[1] > 0, step, start)
        return end[3], end[5]

    def evaluate(self, x: jax.Array, meanings: Mapping[str, Sequence[Any]]) -> jax.Array:
        """The sentence's value. `meanings` has the form of `rules`: for each production a function
        of the values of the names in it, or with none just an array. All broadcast together."""
        functions: list[Callable[..., Any]] = []
        for name, own in self.rules:
            if len(meanings.get(name, ())) != len(own):
                raise ValueError(f"`meanings` needs {len(own)} entries for {name}, like its rule.")
            functions += [f if callable(f) else lambda f=f: f for f in meanings[name]]
        counts = self._tables.arity.tolist()
        pairs = list(zip(functions, counts, strict=True))
        blank = jnp.asarray(sum(jnp.zeros_like(f()) for f, count in pairs if count == 0))
        blank = blank.astype(blank.dtype)
        for _ in range(2):  # A function may widen the shape or the dtype of its operands.
            kinds = [jax.eval_shape(f, *[blank] * count) for f, count in pairs]
            shape = jnp.broadcast_shapes(*(kind.shape for kind in kinds))
            blank = jnp.zeros(shape, jnp.result_type(*kinds))

        def branch(f: Callable[..., Any], count: int) -> Callable[..., jax.Array]:
            return lambda *given: jnp.full_like(blank, f(*given[:count]))

        branches = [branch(lambda top: top, 1), *(branch(*pair) for pair in pairs)]
        codes = self._derive(x)[0] + 1
        return run_prefix(
            jnp.array([1, *counts], jnp.int32)[codes],
            self.length,
            lambda index, operands: lax.switch(codes[index], branches, *operands),
            blank,
            max(1, *counts),
            self.length,
        )

    def sample(self, key: jax.Array) -> jax.Array:
        return below(chances(key, self.length), _CODONS)

    def _phrases(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For each number, the name that it expands or −1, and the length of its phrase."""
        productions = self._derive(x)[0]
        change = jnp.where(productions < 0, 0, jnp.asarray(self._tables.arity)[productions] - 1)
        return jnp.where(
            productions < 0, -1, jnp.asarray(self._tables.owner)[productions]
        ), spans_of(change)

    def mutate(self, key: jax.Array, x: jax.Array) -> jax.Array:
        """Change one choice that is in use, or derive one phrase anew."""
        for_choice, for_phrase = jax.random.split(key)
        chance, (names, spans) = chances(for_choice, 2), self._phrases(x)
        index, fresh = pick(chance[0], names >= 0), self.sample(for_phrase)
        places = jnp.arange(self.length)
        changed = jnp.where(places == index, fresh, x)
        regrown = jnp.where(places >= index, fresh, x)
        hole, piece = (index, spans[index]), (index, self._phrases(regrown)[1][index])
        return jnp.where(chance[1] < 0.4, changed, spliced(x, hole, regrown, piece))

    def crossover(self, key: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        """A phrase of `b` takes the place of one with the same name in `a`."""
        chance = chances(key, 2)
        (names, spans), (their_names, their_spans) = self._phrases(a), self._phrases(b)
        here = pick(chance[0], (names >= 0) & jnp.any(names[:, None] == their_names, axis=1))
        there = pick(chance[1], their_names == names[here])
        return spliced(a, (here, spans[here]), b, (there, their_spans[there]))

    def show(self, x: jax.Array) -> str:
        return " ".join(self.vocabulary[i] for i in np.asarray(_tokens(self, x)) if i >= 0)

    def is_valid(self, x: jax.Array) -> jax.Array:
        return jnp.all(x >= 0)

    def distance(self, a: jax.Array, b: jax.Array) -> jax.Array:
        first, second = self._derive(a)[0], self._derive(b)[0]
        return jnp.mean(first != second, where=(first >= 0) | (second >= 0), dtype=jnp.float32)


_tokens = jax.jit(Grammar.tokens)
