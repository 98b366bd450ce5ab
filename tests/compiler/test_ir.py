"""The printer, the verifier, and what the passes promise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxopt_lectures.compiler import pipeline
from jaxopt_lectures.compiler.ir import arrays, statements
from jaxopt_lectures.compiler.ir.printer import text_of
from jaxopt_lectures.compiler.ir.verifier import Malformed, check_graph, check_program
from jaxopt_lectures.compiler.targets.cpu import Cpu
from jaxopt_lectures.compiler.targets.processor import host
from jaxopt_lectures.compiler.translation import translate
from tests.compiler.helpers import assert_same, on_kernel, on_xla, trace

TARGET = Cpu(host(), 4, False)


def closed_norm():
    return jax.make_jaxpr(lambda x: jnp.sqrt(jnp.sum(x * x)))(np.ones(50))


def test_a_reduction_stays_a_node_until_it_is_scheduled():
    closed = closed_norm()
    graph = translate(closed, "cpu").graph
    assert [type(node) for node in graph.nodes] == [arrays.Reduce, arrays.Map]
    assert "float64[50]" in text_of(graph) and "sqrt" in text_of(graph)
    program = pipeline.schedule(closed, [False], TARGET)
    assert "50" in text_of(program) and "fma" in text_of(program)


def test_the_verifier_finds_a_graph_out_of_order_or_of_the_wrong_type():
    graph = translate(closed_norm(), "cpu").graph
    graph.nodes.reverse()
    with pytest.raises(Malformed, match="not defined"):
        check_graph(graph)
    graph.nodes.reverse()
    graph.nodes[0].reduced = (49,)
    with pytest.raises(Malformed, match="cannot give"):
        check_graph(graph)


def test_the_verifier_finds_a_read_of_what_was_never_written():
    program = pipeline.schedule(closed_norm(), [False], TARGET)
    del program.statements[0]
    with pytest.raises(Malformed, match="before it is written"):
        check_program(program)


def repeated(i, x, k):
    def step(carry):
        return carry[0] + 1, carry[1].at[i].add(carry[1][i - 1] / 9)

    return lax.while_loop(lambda carry: carry[0] < k, step, (0, x))[1]


UPDATES = {
    "from a neighbour": lambda i, x, k: x.at[i].set(x[i - 1] / 2 + x[i]),
    "at each lane's own index": lambda i, x, k: x.at[i * k % len(x)].add(x[i - 1]),
    "a swap": lambda i, x, k: x.at[i].set(x[-i]).at[-i].set(x[i]),
    "a stretch": lambda i, x, k: lax.dynamic_update_slice(x, lax.dynamic_slice(x, [i], [20]), [k]),
    "in a branch": lambda i, x, k: lax.cond(x[i] > 0, lambda: x.at[i].set(x[i - 1]), lambda: x),
    "in a loop that lanes leave one by one": repeated,
}


@pytest.mark.parametrize("name", UPDATES)
def test_an_indexed_update_in_a_loop_copies_nothing(name, monkeypatch):
    def sweep(x, k):
        return lax.fori_loop(1, len(x), lambda i, x: UPDATES[name](i, x, k), x)

    def copies_in_inner_loops(region, owners, depth=0):
        for own in region.statements:
            if isinstance(own, statements.Branch | statements.Loop):
                is_loop = isinstance(own, statements.Loop)
                yield from copies_in_inner_loops(own.body, owners, depth + is_loop)
            elif isinstance(own, statements.Copy) and depth > 1:  # The outermost is over rows.
                yield owners[own.source] is not owners[own.target]

    def assign_storage(program, *rest, assign=pipeline.assign_storage):
        storage = assign(program, *rest)
        copies.extend(copies_in_inner_loops(program, storage.owners))
        return storage

    copies, x, k = [], np.random.default_rng(0).normal(size=(7, 300)), np.arange(7) % 4
    monkeypatch.setattr(pipeline, "assign_storage", assign_storage)
    assert_same(on_kernel(sweep, x, k), on_xla(sweep, x, k), floor=1)
    assert copies and not any(copies)


def test_costly_work_that_never_changes_leaves_the_loop():
    def walk(x, seed):
        return lax.fori_loop(
            0, 99, lambda _, x: x / 2 + jax.random.normal(jax.random.key(seed), (50,)), x
        )

    arguments = np.ones((3, 50)), np.arange(3)
    (loop,) = (
        n for n in translate(trace(walk, arguments, [True] * 2), "cpu").graph.nodes if n.blocks
    )
    assert "threefry" not in text_of(loop.body) and "erf_inv" not in text_of(loop.body)
    assert_same(on_kernel(walk, *arguments), on_xla(walk, *arguments), 2000, floor=1)


def test_a_sum_of_squares_stores_none_of_its_terms():
    closed = jax.make_jaxpr(lambda x: jnp.sum(jnp.sin(x) ** 2))(np.ones(5000))
    assert pipeline.generate(closed, [False], TARGET).scratch < 5000
