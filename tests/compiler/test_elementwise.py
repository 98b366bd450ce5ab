"""Every scalar rule against XLA, on the values where rules go wrong. A new rule adds a name."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax

from tests.compiler.helpers import assert_same, on_kernel


def named(names):
    return {name: getattr(lax, name) for name in names.split() if hasattr(lax, name)}


EXACT = named("neg abs sign floor ceil is_finite sqrt square round") | {
    "round to even": jnp.round,
    "relu": lambda x: (lax.max(x, x.dtype.type(0)), lax.min(x, x.dtype.type(0))),
    "bounded by −0": lambda x: (lax.max(x, x.dtype.type(-0.0)), lax.min(x, x.dtype.type(-0.0))),
    "conversions": lambda x: [
        x.astype(t) for t in ["f4", "f8", "i1", "i4", "i8", "u1", "u4", "u8", "bool"]
    ],
    "bitcast": lambda x: x.view(f"u{x.dtype.itemsize}"),
}
ROUNDED = named(
    "rsqrt cbrt exp exp2 expm1 log log2 log1p logistic sin cos tan asin acos atan sinh cosh tanh "
    "asinh acosh atanh erf erfc erf_inv"
) | {
    "integer_pow": lambda x: [x**n for n in (-3, -1, 0, 1, 2, 5)],
    "constant powers": lambda x: [x**p for p in (0.5, 2.0, -1.0, 1.5)],
    "slope of asin": jax.grad(lax.asin),
}
EXACT_PAIRS = named("add sub mul div rem max min eq ne lt le gt ge nextafter") | {
    "largest size": lambda x, y: lax.max(abs(x), abs(y)),
    "clamp": lambda x, y: lax.clamp(x, y, x.dtype.type(2)),
    "total order": lambda x, y: jnp.searchsorted(x[None], y),
}
ROUNDED_PAIRS = named("pow atan2") | {
    "polynomial": lambda x, y: jnp.polyval(jnp.stack([y, y.dtype.type(1)]), abs(x) * y)
}
OF_INTEGERS = named(
    "add sub mul div rem max min eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor shift_left "
    "shift_right_logical shift_right_arithmetic"
) | {
    "unary": lambda x, _: (-x, ~x, jnp.abs(x), lax.sign(x), lax.population_count(x), x**3),
    "conversions": lambda x, _: [x.astype(t) for t in ["f4", "f8", "i1", "i8", "u2", "u8", "bool"]],
    "select_n": lambda x, y: lax.select_n(jnp.clip(x, 0, 2).astype("i4"), x, y, ~y),
    "as exponent": lambda x, _: lax.pow(-1.5, x.astype("i1").astype("i4") // 2),
}
OF_COMPLEX = named("add sub mul div pow eq ne") | {
    "unary": lambda z, _: [f(z) for f in named("neg abs conj real imag square").values()],
    "elementary": lambda z, _: [f(z) for f in named("exp log sqrt rsqrt sin cos tanh").values()],
    "parts": lambda z, w: (lax.complex(z.real, w.imag), z.real.astype(z.dtype), z.astype("c16")),
    "powers": lambda z, w: (z**-2, jnp.where(w.real > 0, z, 1j)),
}

# Here XLA is the one that is wrong, so SciPy or NumPy judges.
REFERENCES = {"sinh": np.sinh, "cosh": np.cosh, "exp2": np.exp2, "erfc": scipy.special.erfc}


def edges(dtype):
    info = np.finfo(dtype)
    sizes = [0, 1e-30, 1e-9, 0.1, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 7.25, 30, 88, 127, 128, 709, 1e4]
    sizes += [2.0**31, 2.0**32, 2.0**63, 2.0**64, 1e22, info.max / 16, info.max, np.inf]
    return np.array([*sizes, *-np.array(sizes), np.nan], dtype)


def pairs(values):
    return map(np.array, zip(*itertools.product(values, values), strict=True))


def check(function, *arguments, ulps=0, reference=None):
    found = on_kernel(function, *arguments)
    with np.errstate(all="ignore"):
        expected = jax.tree.leaves((reference or jax.jit(jax.vmap(function)))(*arguments))
    assert_same(found, list(map(np.asarray, expected)), ulps)
    return found, expected


def assert_same_zeros(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_array_equal(np.signbit(a[b == 0]), np.signbit(b[b == 0]))


floats = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@floats
@pytest.mark.parametrize("name", EXACT | ROUNDED)
def test_functions_of_a_float(name, dtype):
    function, ulps = (EXACT | ROUNDED)[name], 0 if name in EXACT else 16
    assert_same_zeros(*check(function, edges(dtype), ulps=ulps, reference=REFERENCES.get(name)))


@floats
@pytest.mark.parametrize("name", EXACT_PAIRS | ROUNDED_PAIRS)
def test_functions_of_two_floats(name, dtype):
    function, ulps = (EXACT_PAIRS | ROUNDED_PAIRS)[name], 0 if name in EXACT_PAIRS else 16
    assert_same_zeros(*check(function, *pairs(edges(dtype)), ulps=ulps))


@floats
def test_the_gamma_function_and_its_derivatives(dtype):
    x = edges(dtype)
    x = np.concatenate([x[~(abs(x) > 1e5)], np.array([np.inf, -np.inf, 1e30], dtype)])
    check(
        lax.lgamma,
        x,
        ulps=16,
        reference=lambda x: scipy.special.gammaln(np.where(x == -np.inf, 0, x)),
    )
    # SciPy gives an infinity at zero, where XLA and the kernel give NaN as at the other poles.
    check(lax.digamma, x, ulps=256, reference=scipy.special.psi)
    check(
        jax.grad(lax.digamma),
        x[(x > 1e-10) & (x < np.inf)],
        ulps=16,
        reference=lambda x: scipy.special.zeta(2, x),
    )


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64])
def test_integers(dtype):
    info = np.iinfo(dtype)
    values = [0, 1, 2, 7, 8, 31, 32, 63, 64, 100, info.max - 1, info.max, info.min, -1, -2, -33]
    values = np.array([v for v in values if v >= info.min], dtype)
    check(lambda x, y: [f(x, y) for f in OF_INTEGERS.values()], *pairs(values), ulps=8)


def test_booleans():
    functions = named("bitwise_and bitwise_or bitwise_xor max min eq ne lt le gt ge").values()
    check(
        lambda x, y: [*(f(x, y) for f in functions), ~x, x.astype("i4"), x.astype("f4")],
        *pairs([False, True]),
    )


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("name", OF_COMPLEX)
def test_complex_numbers(name, dtype):
    values = np.array([1, -2, 1j, -0.5j, 3 + 4j, -1.5 + 0.25j, -2 - 3j, 0.125 - 5j], dtype)
    arguments = list(pairs(values))
    expected = jax.tree.leaves(jax.jit(jax.vmap(OF_COMPLEX[name]))(*arguments))
    assert_same(on_kernel(OF_COMPLEX[name], *arguments), list(map(np.asarray, expected)))


def spread(low, high, signed=True):
    """Sizes that are even in their logarithm, and as many that are even themselves."""

    def draw(rng, info):
        a, b = max(low, 4 * float(info.tiny)), min(high, float(info.max) / 2)
        sizes = [np.exp(rng.uniform(np.log(a), np.log(b), 400)), rng.uniform(a, min(b, 12), 400)]
        return np.concatenate(sizes) * (rng.choice([-1, 1], 800) if signed else 1)

    return draw


# Each with its arguments, and the most ulps by which it may miss the true value.
ACCURACY = {
    "exp": (spread(1e-20, 750), 2),
    "expm1": (spread(0, 750), 3),
    "log": (spread(0, np.inf, False), 2),
    "log1p": (spread(0, np.inf, False), 2),
    "sin": (spread(0, np.inf), 3),
    "cos": (spread(0, np.inf), 3),
    "tan": (spread(0, np.inf), 5),
    "atan": (spread(0, np.inf), 3),
    "asin": (spread(0, 1), 4),
    "acos": (spread(0, 1), 4),
    "sinh": (spread(0, 750), 4),
    "cosh": (spread(0, 750), 3),
    "tanh": (spread(0, 750), 4),
    "asinh": (spread(0, np.inf), 3),
    "acosh": (spread(1, np.inf, False), 3),
    "atanh": (spread(0, 1), 3),
    "cbrt": (spread(0, np.inf, False), 2),
    "erf": (spread(0, 30), 3),
    "erfc": (spread(1e-9, 30), 8),
    "erf_inv": (spread(0, 1), 5),
    "lgamma": (spread(0, 1e30, False), 8),
    "digamma": (spread(3, np.inf, False), 8),
}


def assert_within_ulps(found, exact, ulps):
    mpmath, info = pytest.importorskip("mpmath"), np.finfo(found.dtype)
    normal = [
        (a, b) for a, b in zip(found, exact, strict=True) if 4 * info.tiny < abs(b) < info.max
    ]
    errors = [abs(mpmath.mpf(float(a)) - b) / float(np.spacing(abs(a))) for a, b in normal]
    assert len(errors) > len(found) / 3 and max(errors) <= ulps


@floats
@pytest.mark.parametrize("name", ACCURACY)
def test_accuracy_over_the_whole_range(name, dtype):
    mpmath, (draw, ulps) = pytest.importorskip("mpmath"), ACCURACY[name]
    x = draw(np.random.default_rng(0), np.finfo(dtype)).astype(dtype)
    exact = getattr(mpmath, {"erf_inv": "erfinv", "lgamma": "loggamma"}.get(name, name))
    with mpmath.workprec(100):
        values = [exact(mpmath.mpf(float(v))) for v in x]
        assert_within_ulps(on_kernel(getattr(lax, name), x)[0], values, ulps)


@floats
def test_accuracy_of_powers(dtype):
    mpmath, rng, info = pytest.importorskip("mpmath"), np.random.default_rng(0), np.finfo(dtype)
    x = np.concatenate([spread(0, np.inf, False)(rng, info), rng.uniform(0.6, 1.5, 800)]).astype(
        dtype
    )
    y = (rng.uniform(-1, 1, len(x)) * np.log(info.max) / np.log(x)).astype(dtype)
    with mpmath.workprec(100):
        exact = [mpmath.mpf(float(a)) ** float(b) for a, b in zip(x, y, strict=True)]
        assert_within_ulps(on_kernel(lax.pow, x, y)[0], exact, 3)
