"""The code in the manual runs, and gives what it claims."""

import re
import runpy

import jax
import pytest

from tests.helpers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.sampled(1)]

AS_RELEASED = True
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}
SLOW = ("sparse.md", "tour.md", "evolution.md", "em.md")


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=[pytest.mark.exhaustive] * (page in SLOW)) for page in PAGES]
)
def test_page(page, tmp_path, request, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page != "README.md":
        request.getfixturevalue("quick_compilation")
    code = "\n".join(PAGES[page])
    assert "assert " in code
    script = tmp_path / "page.py"
    script.write_text(code, encoding="utf-8")
    with jax.enable_x64("jax_enable_x64" in code):  # As in a new process.
        runpy.run_path(str(script))
