"""JAX's public functions, each with arguments that it takes. New ones join by themselves."""

import functools
import importlib
import inspect
import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

MODULES = """numpy numpy.linalg numpy.fft lax lax.linalg nn scipy.special scipy.linalg scipy.fft
    scipy.signal scipy.ndimage scipy.integrate scipy.cluster.vq scipy.sparse.linalg scipy.stats"""
# These touch files or settings, or leave their result undefined.
LEFT_OUT = """save savez load fromfile set_printoptions printoptions get_printoptions empty
    empty_like empty2 dce_sink create_token after_all rng_uniform"""


def rows(shape, dtype):
    """Two of any sign, two within (0, 1), one of ties and zeros, and three that are not finite."""
    rng = np.random.default_rng([len(shape), *shape])
    x = rng.normal(size=(8, *shape)) * 2
    x[2:4], x[4] = rng.uniform(0.05, 0.95, (2, *shape)), np.round(x[4])
    if np.dtype(dtype).kind in "bi":
        return np.round(x + 1).astype(int).astype(dtype)
    flat = x.reshape(8, -1)
    flat[4, :3] = [-0.0, 0.0, 1][: flat.shape[1]]
    flat[5:, min(1, flat.shape[1] - 1)] = np.nan, np.inf, -np.inf
    if np.dtype(dtype).kind == "c":
        x = x + 1j * rng.normal(size=x.shape)
    return x.astype(dtype)


SHAPES = {"v": (4,), "m": (4, 4), "s": (), "t": (2, 2, 3)}
# A letter is an array of the dtype under test, but k holds integers and b booleans.
_CHOICES = ["v", "m", "s", "t", "k", "b", 2, 0, (2, 2), (0,)]


def _with(*patterns, **keywords):
    return lambda function: (functools.partial(function, **keywords), patterns)


def _as(call, *patterns):
    return lambda function: (functools.partial(call, function), patterns)


def _definite(m):
    return m @ m.conj().T + jnp.eye(len(m), dtype=m.dtype)


def _rebuilt(function, m):
    """Vectors have no set sign, so they are multiplied out."""
    found = sorted(function(m + m.conj().T), key=jnp.ndim)
    values, left, right = found[0], found[1], found[2] if found[2:] else found[1].conj().T
    return values, left * jnp.cos(values) @ right if len(found) == 2 else left * values @ right


_SIZED = "nonzero flatnonzero argwhere unique unique_all unique_counts unique_inverse unique_values"
_ITERATIVE = _as(lambda f, m, v: f(_definite(m), v, tol=1e-14)[0], "m", "v")
_INTO_ROWS = lax.ScatterDimensionNumbers((1,), (0,), (0,))
_SCATTER = _as(
    lambda f, m, k: f(m, (k[0] + np.arange(4))[:, None], m.T, _INTO_ROWS, mode="drop"), "m", "k"
)
RECIPES = {
    **dict.fromkeys(_SIZED.split(), _with("v", size=4)),
    **dict.fromkeys(["union1d", "intersect1d", "setdiff1d", "setxor1d"], _with("v", "v", size=4)),
    **dict.fromkeys(["eigh", "svd"], _as(_rebuilt, "m")),
    **dict.fromkeys(
        ["cholesky", "cho_factor"], _as(lambda f, m: jax.tree.leaves(f(_definite(m)))[0], "m")
    ),
    **dict.fromkeys(["cg", "gmres", "bicgstab"], _ITERATIVE),
    "cho_solve": _as(lambda f, m, v: f((m, True), v), "m", "v"),
    "lu_solve": _as(lambda f, m, v: f(jax.scipy.linalg.lu_factor(m), v), "m", "v"),
    "where": _with("b", "v", "v"),
    "clip": _with("v", "v", "s"),
    "bincount": _with("k", "v", length=4),
    "compress": _with("b", "v", size=3),
    "extract": _with("b", "v", size=3),
    "put": _with("v", "k", "v", inplace=False, mode="clip"),
    "place": _with("v", "b", "v", inplace=False),
    "put_along_axis": _with("v", "k", "s", 0, inplace=False),
    "fill_diagonal": _with("m", "s", inplace=False),
    "einsum": _as(lambda f, m, v: f("ij,j,i->j", m, v, v), "m", "v"),
    "select": _as(
        lambda f, b, v: f([b, v > 0], [v, -v]) if f is jnp.select else f(b, v, -v), "b", "v"
    ),
    "piecewise": _as(lambda f, v: f(v, [v < 0], [jnp.sin, jnp.cos]), "v"),
    "apply_along_axis": _as(lambda f, m: f(jnp.cumsum, 0, m), "m"),
    "histogramdd": _with("m", bins=3, range=[(-3.3, 3.1)] * 4),
    "reshape": _with("m", (2, 8)),
    "polyfit": _with("v", "v", 1),
    "roots": _with("v", strip_zeros=False),
    "ravel_multi_index": _as(lambda f, k: f((k, k), (3, 3), mode="clip"), "k"),
    "map_coordinates": _as(lambda f, m, v: f(m, [v, v[::-1]], 1, "reflect"), "m", "v"),
    "bessel_jn": _with("v", v=2),
    "cond": lambda f: (
        (f, ["m"]) if f is not lax.cond else (lambda v: f(v[0] > 0, jnp.sin, jnp.cos, v), ["v"])
    ),
    "switch": _as(lambda f, k, v: f(k[0], [jnp.sin, jnp.cos, jnp.abs], v), "k", "v"),
    "scan": _as(lambda f, v, m: f(lambda c, x: (c * x, c + x), v, m), "v", "m"),
    "map": _as(lambda f, m: f(jnp.cumsum, m, batch_size=3), "m"),
    "associative_scan": _as(lambda f, m: f(jnp.multiply, m), "m"),
    "fori_loop": _as(lambda f, k, v: f(0, k[0], lambda i, x: x.at[i].mul(x[i - 1]), v), "k", "v"),
    "while_loop": _as(lambda f, v: f(lambda x: (x[0] > 0.1) & (x[0] < 9), lambda x: x * 2, v), "v"),
    "reduce": _as(lambda f, m: f(m, m[0, 0] * 0, lambda a, b: a + b, [0]), "m"),
    "reduce_window": _as(lambda f, v: f(v, -np.inf, lax.max, (2,), (1,), "SAME"), "v"),
    "conv": _with("t", "t", (1,), "SAME"),
    "conv_transpose": _as(lambda f, t: f(t.mT, t[:, :, :2], (2,), "SAME"), "t"),
    "conv_general_dilated": _with("t", "t", (2,), ((2, 1),), (2,), (2,)),
    "conv_general_dilated_patches": _with("t", (2,), (1,), "SAME"),
    "dot_general": _with("t", "t", (((2,), (2,)), ((1,), (0,)))),
    "dynamic_slice": _as(lambda f, m, k: f(m, k[:2], (2, 3)), "m", "k"),
    "dynamic_update_slice": _as(lambda f, m, k: f(m, -m[:2, 1:], k[:2]), "m", "k"),
    "pad": _as(lambda f, v: f(v, 2, "reflect") if f is jnp.pad else f(v, v[0], [(1, -1, 2)]), "v"),
    "convert_element_type": _as(
        lambda f, v: [f(v, t) for t in ("?", "i1", "u4", "f4", "c16")], "v"
    ),
    "astype": _as(lambda f, v: [f(v, t) for t in ("?", "i8", "f4")], "v"),
    "bitcast_convert_type": _as(lambda f, v: f(jnp.nan_to_num(v), f"u{v.dtype.itemsize}"), "v"),
    "tridiagonal_solve": _as(lambda f, v, m: f(v.at[0].set(0), m[0], v.at[-1].set(0), m), "v", "m"),
    "custom_linear_solve": _as(
        lambda f, v: f(lambda x: 2 * x, v * 1.0, lambda _, b: b / 2, symmetric=True), "v"
    ),
    "custom_root": _as(
        lambda f, v: f(lambda x: 2 * x - v, v, lambda *_: v / 2, lambda _, y: y / 2), "v"
    ),
    **dict.fromkeys(
        ["argmax", "argmin"],
        lambda f: (
            functools.partial(f, axis=0, index_dtype="i4") if "lax" in f.__module__ else f,
            ["m"],
        ),
    ),
    **dict.fromkeys(
        ["scatter", "scatter_add", "scatter_sub", "scatter_mul", "scatter_min", "scatter_max"],
        _SCATTER,
    ),
    "gather": _as(
        lambda f, m, k: f(
            m, k[:, None], lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, 3), mode="fill"
        ),
        "m",
        "k",
    ),
    "dynamic_update_index_in_dim": _as(lambda f, m, k: f(m, -m[0], k[0], 1), "m", "k"),
    "dynamic_update_slice_in_dim": _as(lambda f, m, k: f(m, -m[:2], k[0], 0), "m", "k"),
    "broadcast_in_dim": _with("v", (4, 2), (0,)),
    "slice": _with("v", (1,), (4,), (2,)),
    "fft": lambda f: (f, ["m", "IRFFT", (6,)] if "lax" in f.__module__ else ["m"]),
    "lu_pivots_to_permutation": _as(lambda f, k: f(k % 4, 5), "k"),
    "multi_dot": _as(lambda f, m: f([m, m, m[0]]), "m"),
    "choose": _as(lambda f, k, m: f(k, m, mode="wrap"), "k", "m"),
    "unpackbits": _as(lambda f, k: f(k.astype("u1")), "k"),
    "dot_product_attention": _with("t", "t", "t"),
}


@functools.cache
def functions():
    """By their full names."""
    found, modules = {}, [f"jax.{name}" for name in MODULES.split()]
    for module in modules:
        for name, item in vars(importlib.import_module(module)).items():
            if inspect.ismodule(item) and item.__name__.startswith("jax.scipy.stats."):
                modules.append(item.__name__)
            elif callable(item) and not (inspect.isclass(item) or name[0] == "_"):
                found[f"{module}.{name}"] = item
    return {
        name: f for name, f in sorted(found.items()) if name.split(".")[-1] not in LEFT_OUT.split()
    }


def arguments(patterns, dtype):
    """Those that are arrays, with their rows. Each of a kind has its entries in another order."""
    kinds = {"k": ((4,), "i4"), "b": ((4,), bool)} | {p: (s, dtype) for p, s in SHAPES.items()}
    found = [rows(*kinds[p]) for p in patterns if p in kinds]
    return [
        np.roll(x, k, axis=tuple(range(1, x.ndim))) if x.ndim > 1 else x
        for k, x in enumerate(found)
    ]


def _of_arrays(function, patterns):
    def call(*arrays):
        given = iter(arrays)
        found = function(*(next(given) if p in (*SHAPES, "k", "b") else p for p in patterns))
        return [y for y in jax.tree.leaves(found) if isinstance(y, jax.Array)]

    return call


def traces(function, arrays):
    """Whether JAX takes these, and gives something that it computes from them."""
    try:
        with warnings.catch_warnings(action="ignore"):
            closed = jax.make_jaxpr(function)(*(x[0] for x in arrays))
    except Exception:
        return False
    return bool(arrays and any(aval.size for aval in closed.out_avals))


def calls(name):
    """For each dtype that it takes: a function of arrays, and those arrays."""
    function, short = functions()[name], name.split(".")[-1]
    if short in RECIPES:
        function, *candidates = RECIPES[short](function)
    else:
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:
            return {}
        count = sum(p.default is p.empty and p.kind < p.KEYWORD_ONLY for p in parameters)
        count = getattr(function, "nin", count)
        candidates = list(itertools.islice(_patterns(max(count, 1)), 150))
    found = {}
    for dtype in ("float64", "int32", "bool", "float32", "complex128"):
        for patterns in candidates:
            if traces(call := _of_arrays(function, patterns), arrays := arguments(patterns, dtype)):
                found[dtype], candidates = (call, arrays), [patterns]
                break
    return found


def _patterns(count):
    """The likeliest first."""
    return iter(
        sorted(
            itertools.product(
                _CHOICES[:4], *[_CHOICES if count < 5 else _CHOICES[:1]] * (count - 1)
            ),
            key=lambda own: (len(set(own)), sum(map(_CHOICES.index, own))),
        )
    )
