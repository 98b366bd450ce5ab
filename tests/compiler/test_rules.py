"""Every rule on arrays against XLA, on small arrays and on those that need loops.

A new rule adds a line to `CASES`. Each takes a matrix x, a vector v as long as its rows, and
integers k, some of them out of range. They may differ between the lanes or be shared.
"""

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from jaxopt_lectures.compiler.footprint import footprint
from jaxopt_lectures.compiler.ir.scalars import Unsupported
from jaxopt_lectures.compiler.lowering import elementwise
from jaxopt_lectures.compiler.lowering.interpreter import RULES
from tests.compiler.helpers import assert_same, on_kernel, on_xla, trace


def definite(x):
    return x @ x.T / x.shape[1] + jnp.eye(len(x))


def spoiled(x, k):
    """With a NaN in some lanes, and ties."""
    return jnp.round(x).at[1, 2].set(jnp.where(k[0] > 2, jnp.nan, -0.0))


@jax.custom_vjp
def clipped(x):
    return 2 * x


clipped.defvjp(lambda x: (2 * x, None), lambda _, g: (jnp.clip(g, -1, 1),))


def collatz(x, v, k):
    def step(carry):
        n, count, rows = carry
        return jnp.where(n % 2, 3 * n + 1, n // 2), count + 1, jnp.roll(rows, 1, 0) + v

    return lax.while_loop(lambda carry: carry[0] > 1, step, (abs(k[0]) + 1, 0, x))


def solves(x, v, k):
    square = definite(x) + jnp.triu(x[:, : len(x)]) / 9
    return [
        lax.linalg.triangular_solve(
            square,
            x if left else x.T,
            left_side=left,
            lower=low,
            transpose_a=turn,
            unit_diagonal=unit,
        )
        for left, low, turn, unit in [
            (1, 1, 0, 0),
            (1, 0, 0, 1),
            (0, 1, 0, 0),
            (1, 1, 1, 0),
            (0, 0, 1, 0),
        ]
    ]


CASES = {
    "views": lambda x, v, k: (
        x.T,
        x[::-1, 1::2],
        x.reshape(-1)[3:],
        x[None, 2],
        x.T.reshape(x.shape),
    ),
    "joins": lambda x, v, k: (
        jnp.vstack([x, v]),
        jnp.hstack([x, 2 * x]).T @ x,
        jnp.stack([v, -v], 1),
    ),
    "splits": lambda x, v, k: (jnp.split(x, [1, 3], 1), jnp.unstack(x[:3]), jnp.tile(x, (2, 2))),
    "pad": lambda x, v, k: [lax.pad(x, v[0], [(1, 2, 0), p]) for p in [(2, 1, 2), (-1, -2, 1)]],
    "empty arrays": lambda x, v, k: (x[:0].sum(0), x[:, :0] @ x[:0], jnp.append(v[:0], v), x[:0]),
    "empty matrices": lambda x, v, k: (
        jnp.linalg.solve(x[:0, :0], v[:0]),
        jnp.linalg.slogdet(x[:0, :0]),
    ),
    "constants": lambda x, v, k: (jnp.eye(*x.shape) * x, np.arange(len(v)) ** 0.5 * v, jnp.tril(x)),
    "identities": lambda x, v, k: (
        lax.optimization_barrier(lax.stop_gradient(jnp.copy(x))),
        jax.device_put(checkpoint_name(v, "v")),
        lax.empty((3,), x.dtype).at[:].set(1),
    ),
    "sums": lambda x, v, k: (x.sum(), x.sum(0), (x * v).sum(1), (1 + x / 9).prod(0), k.sum()),
    "extremes": lambda x, v, k: [
        f(spoiled(x, k), a) for f in (jnp.max, jnp.min) for a in (0, 1, None)
    ],
    "their places": lambda x, v, k: [
        f(spoiled(x, k), a) for f in (jnp.argmax, jnp.argmin) for a in (0, 1)
    ],
    "logic": lambda x, v, k: ((x > 1).any(0), (x > -1).all(1), jnp.bitwise_xor.reduce(k), k.max()),
    "cumulative": lambda x, v, k: (
        [f(x / 2, 1) for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin)],
        lax.cumlogsumexp(x, 0, reverse=True),
    ),
    "any reduction": lambda x, v, k: lax.reduce(
        (x, -x), (0.0, 0.0), lambda a, b: (a[0] + b[0], jnp.maximum(a[1], b[1])), [1]
    ),
    "products": lambda x, v, k: (
        x @ v,
        v @ x.T,
        x.T @ x,
        x @ x.T,
        jnp.einsum("i,j->ij", v, v),
        k @ k,
    ),
    "batched products": lambda x, v, k: jnp.einsum(
        "bij,bjk->bik", jnp.stack([x, x**2]), jnp.stack([x.T, -x.T])
    ),
    "complex products": lambda x, v, k: ((x * 1j + 1) @ jnp.exp(1j * v), jnp.cumsum(v * 1j)[k]),
    "masks": lambda x, v, k: ((x > 0) * jnp.log(x), (v > 0) * jnp.log(x)),
    "quotients": lambda x, v, k: (x / v[0], x / v, x / 3, v / v),
    "dynamic_slice": lambda x, v, k: (lax.dynamic_slice(x, k[:2], (2, 3)), x[k[2]], v[k[3]]),
    "dynamic_update_slice": lambda x, v, k: (
        lax.dynamic_update_slice(x, -x[:2, :3], k[:2]),
        lax.dynamic_update_index_in_dim(x, v, k[2].astype("u1"), 0) + x,
    ),
    "gather": lambda x, v, k: (
        [x.at[k].get(mode=mode) for mode in ("clip", "fill")] + [x[k, k[::-1]]]
    ),
    "batched gather": lambda x, v, k: jnp.take_along_axis(x[:4], k[:4, None], 1, mode="clip"),
    "scatter": lambda x, v, k: (
        x.at[:, k[:1]].set(7.0),
        v.at[1].set(0),
        x.at[k[0]].set(v, mode="clip"),
    ),
    "scatter with repeats": lambda x, v, k: [
        getattr(v.at[k], how)(v[:1] + k) for how in ("add", "subtract", "multiply", "min", "max")
    ],
    "slope of a gather": lambda x, v, k: jax.grad(lambda x: jnp.sum(x[:, k] ** 2))(x),
    "sort": lambda x, v, k: (jnp.sort(spoiled(x, k), 0), jnp.argsort(jnp.round(v)), jnp.median(v)),
    "interpolation": lambda x, v, k: jnp.interp(x, jnp.linspace(-1, 1, len(v)), v),
    "convolution": lambda x, v, k: (
        jnp.convolve(v, x[0, :3]),
        lax.conv_general_dilated(
            x[None, None], x[None, None, :2, :2], (2, 1), [(1, 0), (0, 2)], (1, 2), (2, 1)
        ),
    ),
    "cholesky": lambda x, v, k: jnp.linalg.cholesky(
        jnp.stack([definite(x), definite(x) - k[0] / 4])
    ),
    "triangular_solve": solves,
    "lu": lambda x, v, k: (
        jax.scipy.linalg.lu_factor(x[:, : len(x)]),
        jnp.linalg.solve(definite(x), x),
    ),
    "cond": lambda x, v, k: lax.cond(k[0] > 1, lambda: (x, v @ v), lambda: (x * v, 1.0)),
    "switch": lambda x, v, k: lax.switch(
        k[0], [jnp.sin, lambda x: x, lambda x: x[::-1], jnp.zeros_like], x
    ),
    "while": collatz,
    "while for each entry": lambda x, v, k: jax.vmap(lambda n: collatz(x, v, n[None]))(k),
    "scan": lambda x, v, k: [
        lax.scan(lambda c, row: (jnp.tanh(c + row), c @ row), v, x, reverse=r)
        for r in (False, True)
    ],
    "swapping scan": lambda x, v, k: lax.fori_loop(
        0, 45, lambda _, c: (c[1], c[0] / 2 + c[1] / 3), (x, -x)
    ),
    "slope of a scan": lambda x, v, k: jax.grad(
        lambda v: lax.scan(lambda c, r: (jnp.sin(c * r), None), v, x)[0].sum()
    )(v),
    "custom derivatives": lambda x, v, k: (
        jax.value_and_grad(lambda v: (clipped(v) * jax.checkpoint(jax.nn.softplus)(v)).sum())(v),
        clipped(jax.nn.relu(v)),
        jax.custom_batching.sequential_vmap(jnp.cos)(v),
    ),
    "platforms": lambda x, v, k: lax.platform_dependent(v, tpu=jnp.sin, default=jnp.cos),
}

# Names from other versions of JAX, and what needs several devices or a solve.
ELSEWHERE = """checkpoint closed_call empty empty2 call_hi_primitive stack unstack tile kernel pvary
    sharding_constraint reshard mesh_cast"""


def arguments(shape, rows=7):
    rng = np.random.default_rng(0)
    k = rng.integers(-2, shape[1] + 3, (rows, 5), np.int32)
    k[0], k[1, 0] = [0, 1, 1, 2, 1], 2
    return rng.normal(size=(rows, *shape)), rng.normal(size=(rows, shape[1])), k


@pytest.mark.parametrize("shape", [(4, 5), (18, 21), (6, 45)], ids=str)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(2)
def test_rule(name, shape):
    x, v, k = arguments(shape)
    assert_same(on_kernel(CASES[name], x, v, k), on_xla(CASES[name], x, v, k), 2000, floor=1)


@pytest.mark.parametrize(
    ("mapped", "options"),
    [
        ([False, True, False], {}),
        ([False, False, True], {"lanes": 2}),
        ([True, True, True], {"lanes": 1, "vectorises_loops": True}),
    ],
    ids=["shared matrix", "own indices", "one lane"],
)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(4)
def test_rule_on_other_layouts(name, mapped, options):
    inputs = [x if own else x[2] for x, own in zip(arguments((6, 19)), mapped, strict=True)]
    found = on_kernel(CASES[name], *inputs, mapped=mapped, **options)
    assert_same(found, on_xla(CASES[name], *inputs, mapped=mapped), 2000, floor=1)


def test_every_rule_has_a_case():
    jaxprs = (trace(case, arguments((4, 5)), [True] * 3) for case in CASES.values())
    tested = {name for closed in jaxprs for name in footprint(closed).primitives}
    scalar = {*elementwise._OF_REALS, *elementwise._OF_COMPLEX, "bitcast_convert_type"}
    assert set(RULES) - tested - scalar - set(ELSEWHERE.split()) == set()


def test_a_long_sum_keeps_its_digits():
    x = np.random.default_rng(0).uniform(1, 2, (2, 300_000)).astype(np.float32)
    np.testing.assert_allclose(on_kernel(jnp.sum, x)[0], x.sum(1, float), 1e-6)
    np.testing.assert_allclose(on_kernel(jnp.cumsum, x)[0], x.cumsum(1, float), 1e-6)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (jnp.fft.fft, "`fft`"),
        (lambda x: x.astype(jnp.bfloat16) * 2, "bfloat16"),
        (lambda x: jnp.linalg.cholesky(x[0] * jnp.eye(70)), "order 70"),
        (lambda x: jnp.sort(jnp.tile(x, 50)), "`sort`"),
        (lambda x: lax.polygamma(3.0, x), "`polygamma`"),
        (lambda x: x.at[jnp.array([0])].apply(jnp.sin), "`scatter`"),
    ],
)
def test_what_has_no_rule_is_named(function, message):
    with pytest.raises(Unsupported, match=message):
        on_kernel(function, np.ones((2, 3)))


def test_an_unknown_parameter_is_refused(monkeypatch):
    monkeypatch.setitem(RULES, "rev", lambda b, out, x: x)
    with pytest.raises(Unsupported, match="`rev` with the parameter `dimensions`"):
        on_kernel(jnp.flip, np.ones((2, 3)))
