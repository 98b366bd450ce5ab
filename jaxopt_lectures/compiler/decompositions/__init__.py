"""Primitives that are written in JAX, in terms of others that have rules. Each file registers its
own as it is imported. They are loops with short bodies, since LLVM is slow on long ones."""

from jaxopt_lectures.compiler.decompositions import (
    elimination,
    fourier,
    gamma,
    orthogonal,
    sequences,
    sorting,
    windows,
)

__all__ = ["elimination", "fourier", "gamma", "orthogonal", "sequences", "sorting", "windows"]
