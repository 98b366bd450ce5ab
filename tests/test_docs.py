"""The code in the manual, and the examples, run and give what they claim."""

import pathlib
import re
import runpy

import jax
import pytest

AS_RELEASED = True
ROOT = pathlib.Path(__file__).parent.parent
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", PAGES)
def test_page(page, tmp_path):
    code = "\n".join(PAGES[page])
    assert "assert " in code
    script = tmp_path / "page.py"
    script.write_text(code, encoding="utf-8")
    with jax.enable_x64("jax_enable_x64" in code):  # As in a new process.
        runpy.run_path(str(script))


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]


def test_logistic_regression_agrees_with_scikit_learn():
    assert example("logistic_regression")() < 1e-7


def test_lennard_jones_finds_the_published_minimum():
    assert example("lennard_jones")(count=128) == pytest.approx(-44.326801, abs=1e-6)


def test_decay_maps_have_honest_error_bars(tmp_path):
    picture = tmp_path / "maps.png"
    assert example("decay_maps")(str(picture), side=48) == pytest.approx(0.683, abs=0.04)
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_the_tuned_ridge_is_the_best_on_a_grid():
    tuned, on_grid = example("tune_ridge")()
    assert tuned == pytest.approx(on_grid, rel=0.01)
