"""A picture holds the numbers of its result, and a result prints in a few lines."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxopt_lectures as jl
from tests.helpers import assert_close

pytestmark = pytest.mark.slow


@pytest.fixture
def ax():
    return Figure().subplots()


PROBLEM = jl.Objective(lambda x: (x["a"] ** 2 - 1) ** 2 + x["a"] / 4 + x["b"] ** 2)


@pytest.fixture(scope="module")
def best():
    starts = {"a": np.array([2.0, -2, 1.5, np.nan]), "b": np.ones(4)}
    return jl.multistart(PROBLEM, starts, jl.BFGS(max_steps=50), history="x")


def test_convergence_draws_every_run_to_its_end(best, ax):
    assert jl.plot.convergence({"all": best.runs}, minimum=best.value, ax=ax) is ax
    assert [len(line.get_xdata()) for line in ax.lines] == (best.runs.num_steps + 1).tolist()
    assert ax.get_yscale() == "log" and len(ax.get_legend().texts) == 1


def test_paths_lie_on_a_map(best, ax):
    assert jl.plot.paths(PROBLEM, best, ax=ax) is ax and ax.collections
    assert_close(ax.lines[0].get_xydata()[[0, -1]], np.array([[-2, 1], [best.x["a"], 0]]))


def test_minima_are_counted(best, ax):
    levels = jl.plot.minima(best, ax=ax).lines[0].get_xydata()
    assert_close(levels, np.array([[best.value, 1], [best.runs.value[0], 2]]))


def test_the_band_of_a_constant_is_its_standard_error(ax):
    def level(x, t):
        return x + 0 * t

    t, y = np.arange(4.0), np.array([1.0, 2, 3, 6])
    result = jl.curve_fit(level, t, y, 0.0)
    band = jl.plot.fit(level, t, y, result, ax=ax).collections[-1].get_paths()[0].vertices[:, 1]
    assert_close((band.min(), band.max()), (3 - y.std(ddof=1), 3 + y.std(ddof=1)))
    assert "standard_errors  1.08012" in repr(result)


@pytest.mark.parametrize(("form", "spread"), [("tied", np.diag([4.0, 1])), ("diag", [[4.0, 1]])])
def test_an_ellipse_lies_two_deviations_out(form, spread, ax):
    x = jl.em.MixtureParams(np.ones(1), np.array([[1.0, 0]]), np.array(spread))
    a, b = jl.plot.mixture(jl.em.GaussianMixture(np.eye(2), 1, form), x, ax=ax).lines[0].get_data()
    assert_close((a - 1) ** 2 / 4 + b**2, 4.0)


def test_a_tree_shows_every_node(ax):
    genome = jl.genomes.Tree(1, ["*", "sin"], max_size=5, names=["t"])
    like = jax.eval_shape(genome.sample, jax.random.key(0))
    member = like._replace(nodes=np.array([4, 3, 1, 2, 0]), constants=np.array([0, 0, 3.0, 0, 0]))
    texts = jl.plot.tree(member, genome, ax=ax).texts
    assert {text.get_text(): text.get_position()[1] for text in texts} == {
        "sin": 0,
        "×": -1,
        "3": -2,
        "t": -2,
    }


def test_a_missing_history_is_named(ax):
    with pytest.raises(ValueError, match="`history=True`"):
        jl.plot.convergence(jl.minimize(jnp.square, 1.0), ax=ax)


def test_a_result_prints_in_a_few_lines(best):
    lines = repr(best).splitlines()
    assert lines[0].startswith("MultistartResult: CONVERGED after") and len(lines) == 6
    assert lines[-1].endswith("3 CONVERGED, 1 NOT_FINITE") and "x['a']" in lines[3]
    assert repr(best.runs).startswith("Result: 3 CONVERGED, 1 NOT_FINITE")
    assert "..." in repr(jax.eval_shape(lambda: best))


def test_a_fit_has_its_residuals_and_a_line_has_a_parabola_for_its_profile():
    def line(p, t):
        return p["slope"] * t + p["offset"]

    t, y = np.arange(5.0), np.array([0.1, 0.9, np.nan, 3.2, 3.8])
    fit = jl.curve_fit(line, t, y, {"slope": 0, "offset": 0}, nan_policy="omit")
    (panel,) = jl.plot.fit(line, t, y, fit).child_axes
    np.testing.assert_allclose(np.array(panel.lines[0].get_ydata(), float), y - line(fit.x, t))
    profile, parabola = jl.plot.profile(
        jl.CurveFit(line, t, y, nan_policy="omit"), fit, "slope"
    ).lines
    np.testing.assert_allclose(profile.get_ydata(), parabola.get_ydata(), atol=1e-9)
