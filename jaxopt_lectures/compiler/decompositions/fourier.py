"""Fourier transforms of any length. Van Loan (1992) has each of the methods."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_lectures.compiler.decompositions.loops import for_each
from jaxopt_lectures.compiler.lowering.interpreter import decomposition

_RADICES = (4, 2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31)


def _roots(powers: np.ndarray, n: int, dtype: Any) -> np.ndarray:
    """exp(−2πi · powers / n), exact at every quarter turn."""
    quarters = np.rint(4 * powers / n).astype(int)
    turns = np.array([1, -1j, -1, 1j])[quarters % 4]
    return (turns * np.exp(-0.5j * np.pi * (4 * powers - quarters * n) / n)).astype(dtype)


def _times_i(z: jax.Array) -> jax.Array:
    return lax.complex(-z.imag, z.real)


def _scaled(z: jax.Array, factor: float) -> jax.Array:
    return lax.complex(z.real * factor, z.imag * factor)


def _butterfly(x: jax.Array) -> jax.Array:
    """The transform of a length in `_RADICES`. Entries k and n − k share their products."""
    if (n := len(x)) == 2:
        return jnp.stack([x[0] + x[1], x[0] - x[1]])
    if n == 4:
        even, odd = x[:2] + x[2:], x[:2] - x[2:]
        turned = _times_i(odd[1])
        return jnp.stack([even[0] + even[1], odd[0] - turned, even[0] - even[1], odd[0] + turned])
    places = np.arange(1, (n + 1) // 2)
    roots = _roots(np.outer(places, places), n, x.dtype)
    sums, differences = x[1 : n // 2 + 1] + x[: n // 2 : -1], x[1 : n // 2 + 1] - x[: n // 2 : -1]
    even = x[0] + lax.complex(roots.real @ sums.real, roots.real @ sums.imag)
    odd = lax.complex(-roots.imag @ differences.imag, roots.imag @ differences.real)
    return jnp.concatenate([x[:1] + jnp.sum(sums), even + odd, (even - odd)[::-1]])


def _stage(radix: int, x: jax.Array, twiddles: jax.Array) -> tuple[jax.Array, None]:
    def one(inputs: tuple[jax.Array, jax.Array]) -> jax.Array:
        y = _butterfly(inputs[0])
        return jnp.concatenate([y[:1], y[1:] * inputs[1]])

    return lax.map(one, (x.reshape(radix, -1).T, twiddles)).ravel(), None


def _transform(x: jax.Array) -> jax.Array:
    """Pease's form, whose stages differ only in their twiddles, and so are one loop."""
    n, radices = len(x), list[int]()
    for radix in _RADICES:
        while n // math.prod(radices) % radix == 0:
            radices.append(radix)
    if math.prod(radices) < n:
        return _by_chirps(x)
    done = 1
    for radix, stages in itertools.groupby(radices):
        twiddles = []
        for _ in stages:
            powers = np.outer(np.arange(n // radix) // done * done, np.arange(1, radix))
            twiddles.append(_roots(powers, n, x.dtype))
            done *= radix
        x = lax.scan(functools.partial(_stage, radix), x, np.stack(twiddles))[0]
    reversed_digits = np.arange(n, dtype=np.int32).reshape(radices).T.ravel()
    return x.at[reversed_digits].get(wrap_negative_indices=False)


def _inverse(x: jax.Array) -> jax.Array:
    return _scaled(_transform(x.conj()).conj(), 1 / len(x))


def _by_chirps(x: jax.Array) -> jax.Array:
    """Bluestein's convolution, for a length with a large prime factor."""
    n = len(x)
    length = min(f << (math.ceil((2 * n - 1) / f) - 1).bit_length() for f in (1, 3, 5))
    chirp, kernel = _roots(np.arange(n) ** 2, 2 * n, complex), np.zeros(length, complex)
    kernel[:n], kernel[:-n:-1] = chirp.conj(), chirp[1:].conj()
    chirp, spectrum = chirp.astype(x.dtype), np.fft.fft(kernel).astype(x.dtype)
    return _inverse(_transform(jnp.pad(x * chirp, (0, length - n))) * spectrum)[:n] * chirp


def _of_reals(x: jax.Array) -> jax.Array:
    """The even and the odd entries go through one complex transform of half the length."""
    if (n := len(x)) % 2:
        return _transform(lax.complex(x, jnp.zeros_like(x)))[: n // 2 + 1]
    z = _transform(lax.complex(x[::2], x[1::2]))
    inner, mirrored = z[1:], z[:0:-1].conj()
    weights = (1 - 1j * _roots(np.arange(1, n // 2), n, z.dtype)) / 2
    first, last = z[:1].real + z[:1].imag, z[:1].real - z[:1].imag
    return jnp.concatenate([first, mirrored + (inner - mirrored) * weights, last])


def _to_reals(n: int, y: jax.Array) -> jax.Array:
    """The entries that must be real are taken to be so."""
    if n % 2:
        return _inverse(jnp.concatenate([y[:1].real, y[1:], y[:0:-1].conj()])).real
    inner, mirrored = y[1:-1], y[-2:0:-1].conj()
    weights = (1 + 1j * _roots(np.arange(1, n // 2), n, y.dtype).conj()) / 2
    first = lax.complex((y[:1].real + y[-1:].real) / 2, (y[:1].real - y[-1:].real) / 2)
    z = _inverse(jnp.concatenate([first, mirrored + (inner - mirrored) * weights]))
    return jnp.stack([z.real, z.imag], axis=1).ravel()


@decomposition("fft")
def _fft(x: jax.Array, *, fft_type: Any, fft_lengths: Any) -> jax.Array:
    last: dict[str, Callable[[jax.Array], jax.Array]] = {
        "FFT": _transform,
        "IFFT": _inverse,
        "RFFT": _of_reals,
        "IRFFT": functools.partial(_to_reals, fft_lengths[-1]),
    }
    is_inverse = fft_type.name.startswith("I")
    steps: list[Any] = [
        (axis, _inverse if is_inverse else _transform) for axis in range(-len(fft_lengths), -1)
    ]
    steps.append((-1, last[fft_type.name]))
    for axis, function in steps if is_inverse else steps[::-1]:
        x = jnp.moveaxis(for_each(function, 1, jnp.moveaxis(x, axis, -1)), -1, axis)
    return x
