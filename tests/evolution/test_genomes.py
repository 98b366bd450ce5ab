"""Every operator returns a valid member, and every interpreter agrees with Python."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sympy

from jaxopt_lectures import genomes
from jaxopt_lectures.evolution.genomes.operators import OPERATORS
from tests.helpers import assert_close

KEY = jax.random.key(0)
BRACKETS = {"<s>": ["<s><s>", "( <s> )", "[<list>]"], "<list>": ["", ["x", "<list>"]]}


def is_tree(nodes, arities):
    """Whether the codes, less their padding, are exactly one tree in prefix order."""
    used = np.trim_zeros(nodes, "b")
    missing = 1 + np.cumsum([arities[code] - 1 for code in used])
    return 0 not in used and missing[-1] == 0 and np.all(missing[:-1] > 0)


def is_bracketed(grammar, tokens):
    text = "".join(grammar.vocabulary[index] for index in tokens if index >= 0)
    text, before = re.sub(r"\[x*\]", "s", text), None
    while text != before:
        text, before = re.sub(r"\(s\)|ss", "s", text), text
    return text == "s"


GRAMMAR = genomes.Grammar(BRACKETS, length=12)
GENOMES = {
    "bits": (genomes.Bits(13), lambda x: x.dtype == bool and x.shape == (13,)),
    "reals": (
        genomes.Reals({"a": np.array([0, -1e-3, 2]), "b": -5}, {"a": np.array([1, 0, 2]), "b": 5}),
        lambda x: np.all((x["a"] >= [0, -1e-3, 2]) & (x["a"] <= [1, 0, 2])) and abs(x["b"]) <= 5,
    ),
    "permutation": (genomes.Permutation(9), lambda x: sorted(x) == list(range(9))),
    "one thing": (genomes.Permutation(1), lambda x: list(x) == [0]),
    "string": (genomes.String("abc", 7), lambda x: set(x) <= {0, 1, 2}),
    "graph": (genomes.Graph(6), lambda x: np.all(x == x.T) and not x.diagonal().any()),
    "digraph": (genomes.Graph(4, directed=True, density=0.2), lambda x: not x.diagonal().any()),
    "tree": (
        genomes.Tree(2, ["+", "sin"], max_size=10),
        lambda x: is_tree(x.nodes, {1: 0, 2: 0, 3: 0, 4: 2, 5: 1}),
    ),
    "binary tree": (
        genomes.Tree(1, ["*"], max_size=4, constants=False),
        lambda x: is_tree(x.nodes, {2: 0, 3: 2}),
    ),
    "program": (genomes.Program(1, length=5), lambda x: np.all((x >= 0) & (x < [5, 2, 6, 6]))),
    "grammar": (GRAMMAR, lambda tokens: is_bracketed(GRAMMAR, tokens)),
}


def rows(tree):
    tree = jax.device_get(tree)
    count = len(jax.tree.leaves(tree)[0])
    return [jax.tree.map(lambda leaf, i=i: leaf[i], tree) for i in range(count)]


@pytest.mark.parametrize("name", GENOMES)
@pytest.mark.sampled(3)
def test_every_operator_returns_a_valid_member(name):
    genome, is_valid = GENOMES[name]

    def generation(members, key):
        keys = jax.random.split(key, (2, 40))
        partners = jax.tree.map(lambda leaf: jnp.roll(leaf, 1, axis=0), members)
        children = jax.vmap(genome.crossover)(keys[0], members, partners)
        mutants = jax.vmap(genome.mutate)(keys[1], children)
        return mutants, (members, children, mutants)

    @jax.jit
    def lineage():
        first = jax.vmap(genome.sample)(jax.random.split(KEY, 40))
        found = jax.lax.scan(generation, first, jax.random.split(KEY, 15))[1]
        found = jax.tree.map(
            lambda *leaves: jnp.stack(leaves).reshape(1800, *leaves[0].shape[2:]), *found
        )
        return (
            found,
            jax.vmap(genome.is_valid)(found),
            jax.vmap(getattr(genome, "tokens", lambda x: x))(found),
        )

    members, accepted, readable = lineage()
    assert all(map(is_valid, rows(readable))) and accepted.all()
    members = rows(members)
    assert (
        isinstance(genome.show(members[-1]), str) and genome.distance(members[0], members[0]) == 0
    )
    if name != "one thing":
        texts = list(map(repr, members[:100] + members[600:700] + members[1200:1300]))
        assert np.mean(np.array(texts[:100]) != texts[100:200]) > 0.1
        assert np.mean(np.array(texts[100:200]) != texts[200:]) > 0.2


def sampled(genome, inputs, count=60):
    members = jax.jit(jax.vmap(genome.sample))(jax.random.split(KEY, count))
    return zip(
        rows(members), jax.jit(jax.vmap(genome.evaluate, (0, None)))(members, inputs), strict=True
    )


@np.errstate(all="ignore")
def test_a_tree_computes_what_sympy_reads_in_its_text():
    genome, inputs = (
        genomes.Tree(2, list(OPERATORS)),
        np.random.default_rng(0).uniform(0.5, 2, (3, 2)),
    )
    compared = 0
    for member, outputs in sampled(genome, inputs):
        if np.all(np.abs(outputs) < 1e6):
            formula = sympy.sympify(genome.show(member))
            expected = [complex(formula.subs({"x0": a, "x1": b}).evalf()).real for a, b in inputs]
            assert_close(outputs, np.array(expected), 1e-8)
            compared += 1
    assert compared > 30


def test_a_tree_has_derivatives():
    genome = genomes.Tree(1, ["*", "sin"], max_size=5)
    member = genome.sample(KEY)._replace(
        nodes=jnp.array([4, 3, 1, 2, 0]), constants=jnp.array([0, 0, 3.0, 0, 0])
    )
    assert genome.show(member) == "sin(3*x0)"
    assert_close(jax.grad(lambda x: genome.evaluate(member, x))(0.5), 3 * np.cos(1.5))


def test_a_program_computes_what_its_listing_does():
    genome = genomes.Program(2, ["+", "-", "*", "max"], length=10, num_registers=3)
    inputs, listings = np.random.default_rng(0).normal(size=(5, 2)), []
    for member, outputs in sampled(genome, inputs):
        listings.append(genome.show(member))
        for (x0, x1), output in zip(inputs, outputs, strict=True):
            exec(listings[-1], cells := {"x0": x0, "x1": x1})
            assert output == pytest.approx(cells["r0"])
    assert any(" and " in listing for listing in listings)


def test_a_sentence_means_what_it_says():
    rules = {"<e>": ["(<e>-<e>)", "pick(<e>,<d>,<e>)", "<d>"], "<d>": ["x", "2"]}
    genome, x = genomes.Grammar(rules, length=20), np.arange(4.0)

    def pick(a, b, c):
        return 3 * a + b * c

    meanings = {"<e>": [jnp.subtract, pick, lambda d: d], "<d>": [x, 2]}
    members = jax.vmap(genome.sample)(jax.random.split(KEY, 40))
    outputs = jax.jit(jax.vmap(lambda member: genome.evaluate(member, meanings)))(members)
    for member, output in zip(members, outputs, strict=True):
        assert_close(output, eval(genome.show(member), {"x": x, "pick": pick}))


def test_order_crossover_keeps_a_stretch_and_the_order_of_the_rest():
    a, b = np.arange(8), np.array([5, 2, 7, 0, 3, 6, 1, 4])
    children = jax.vmap(lambda key: genomes.Permutation(8).crossover(key, a, jnp.array(b)))
    allowed = [
        [*rest[:i], *a[i:j], *rest[i:]]
        for i, j in itertools.combinations(range(9), 2)
        for rest in [[gene for gene in b if gene not in a[i:j]]]
    ]
    assert all(child in allowed for child in children(jax.random.split(KEY, 50)).tolist())


def test_a_string_goes_to_indices_and_back():
    genome = genomes.String("abc ", 5)
    assert genome.show(genome.encode("a cab")) == "a cab"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: genomes.Grammar({"<a>": ["<b> x"], "<b>": ["<a>", "<b>"]}),
            "cannot terminate.*<a>, <b>",
        ),
        (
            lambda: genomes.Grammar({"<a>": ["<b><b>"], "<b>": ["x"]}, length=2),
            "takes 3 productions",
        ),
        (lambda: genomes.Grammar({"<a>": ["<typo>"]}), "<typo>, which has no rule"),
        (lambda: genomes.Tree(1, ["+", "tan"]), "got 'tan'"),
        (lambda: genomes.Tree(2, names=["a", "b c"]), "'b c' in `names`"),
        (lambda: genomes.Reals(0, np.inf), "must be finite"),
        (lambda: genomes.Reals([0, 3], [1, 2]), "leave no room"),
        (lambda: genomes.String("aba", 3), "each once"),
        (lambda: genomes.String("ab", 3).encode("abc"), "'c' is not in the alphabet"),
    ],
)
def test_a_wrong_genome_names_its_fault(make, message):
    with pytest.raises(ValueError, match=message):
        make()
