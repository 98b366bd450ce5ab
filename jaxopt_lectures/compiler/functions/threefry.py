"""Threefry-2x32 with 20 rounds, the hash behind JAX's random numbers (Salmon et al., 2011).

A pair of 32-bit words is one uint64 here, with the first in its low half. So a key is a scalar.
"""

import numpy as np

from jaxopt_lectures.compiler.ir.scalars import Expr, convert

WORD, PAIR = np.dtype("uint32"), np.dtype("uint64")

_PARITY = 0x1BD11BDA
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def pair(first: Expr, second: Expr) -> Expr:
    return convert(first, PAIR) | (convert(second, PAIR) << 32)


def first_word(both: Expr) -> Expr:
    return convert(both, WORD)


def second_word(both: Expr) -> Expr:
    return convert(both >> 32, WORD)


def threefry(key0: Expr, key1: Expr, x0: Expr, x1: Expr) -> Expr:
    keys = key0, key1, key0 ^ key1 ^ _PARITY
    x0, x1 = x0 + key0, x1 + key1
    for group in range(1, 6):
        for turn in _ROTATIONS[(group - 1) % 2]:
            x0 = x0 + x1
            x1 = ((x1 << turn) | (x1 >> (32 - turn))) ^ x0
        x0, x1 = x0 + keys[group % 3], x1 + (keys[(group + 1) % 3] + group)
    return pair(x0, x1)
