"""A context-free grammar, as tables of integers."""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Rules = tuple[tuple[str, tuple[tuple[str, ...], ...]], ...]


def checked_rules(rules: Any) -> Rules:
    """Each name with its productions, and each of those as its symbols."""
    if not isinstance(rules, Mapping) or not rules:
        raise TypeError(
            '`rules` must be a dict from names to lists of productions, such as {"<e>": '
            f'["x", "<e> + <e>"]}}; got {rules!r}.'
        )

    def symbols(name: str, production: Any) -> tuple[str, ...]:
        if isinstance(production, str):
            production = re.findall(r"<\w[\w-]*>|(?:(?!<\w[\w-]*>)\S)+", production)
        if not (isinstance(production, Sequence) and all(isinstance(s, str) for s in production)):
            raise TypeError(f"A production of {name} must be text or a list of it: {production!r}.")
        for symbol in production:
            if re.fullmatch(r"<\w[\w-]*>", symbol) and symbol not in rules:
                raise ValueError(f"A production of {name} uses {symbol}, which has no rule.")
        return tuple(production)

    for name, productions in rules.items():
        if not isinstance(productions, list | tuple) or not productions:
            raise ValueError(
                f"The rule for {name} must be a list of productions, got {productions!r}."
            )
    return tuple((name, tuple(symbols(name, p) for p in own)) for name, own in rules.items())


@dataclasses.dataclass(frozen=True)
class Tables:
    """Productions are numbered through all rules. A symbol is a name's index, or the number of
    names plus a token's index.

    Attributes:
        tokens: The symbols that have no rule.
        owner, arity, cost: For each production its name, the names in it, and the fewest
            expansions that finish it.
        bodies, lengths: Its symbols, the last first, and their number.
        least: For each name, the least cost.
    """

    tokens: tuple[str, ...]
    owner: np.ndarray
    arity: np.ndarray
    cost: np.ndarray
    bodies: np.ndarray
    lengths: np.ndarray
    least: np.ndarray


@functools.lru_cache(maxsize=16)
def tables_of(rules: Rules) -> Tables:
    names = [name for name, _ in rules]
    productions = [(name, body) for name, own in rules for body in own]
    least = dict.fromkeys(names, math.inf)

    def cost(body: tuple[str, ...]) -> float:
        return 1 + sum(least.get(symbol, 0) for symbol in body)

    for _ in names:
        least |= {name: min(map(cost, own)) for name, own in rules}
    if endless := [name for name in names if least[name] == math.inf]:
        raise ValueError(
            f"The grammar cannot terminate: every production of {', '.join(endless)} leads to one "
            "of them again. Add one that holds only tokens."
        )
    tokens = tuple(dict.fromkeys(s for _, body in productions for s in body if s not in least))
    index = {symbol: number for number, symbol in enumerate([*names, *tokens])}
    width = max(1, *(len(body) for _, body in productions))

    def table(rows: list[Any]) -> np.ndarray:
        return np.minimum(rows, 2**30).astype(np.int32)

    return Tables(
        tokens=tokens,
        owner=table([index[name] for name, _ in productions]),
        arity=table([sum(symbol in least for symbol in body) for _, body in productions]),
        cost=table([cost(body) for _, body in productions]),
        bodies=table(
            [[index[s] for s in b[::-1]] + [0] * (width - len(b)) for _, b in productions]
        ),
        lengths=table([len(body) for _, body in productions]),
        least=table(list(least.values())),
    )
