"""Kernels on disk."""

import collections
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxopt_lectures as jl
from jaxopt_lectures.compiler.targets import cache, llvm
from jaxopt_lectures.drivers import loop
from jaxopt_lectures.drivers.direct import compiled
from tests.conftest import clear_caches
from tests.helpers import assert_solved

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs the CPU's kernels")

SECRET = 1234.56789012345
Pair = collections.namedtuple("Pair", "root square")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXOPT_LECTURES_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "is_source_loaded", lambda: True)
    monkeypatch.setattr(compiled, "_was_source_loaded", lambda: True)
    yield tmp_path / "kernels"
    clear_caches()


@pytest.fixture
def work_of(folder, monkeypatch):
    """What a call traces and compiles when nothing is left in memory."""
    seen, begin, compile_code = [], loop.Task.begin, llvm.machine_code
    monkeypatch.setattr(loop.Task, "begin", lambda self: seen.append("trace") or begin(self))
    monkeypatch.setattr(llvm, "machine_code", lambda *a: seen.append("code") or compile_code(*a))
    return lambda call: (clear_caches(), seen.clear(), call(), set(seen))[-1]


def roots(scale=1.0):
    function = lambda x, a: (x * x - scale * a, {"pair": Pair(x, x * x)})  # noqa: E731
    found = jl.root(function, bracket=(0, 99), args=jl.each([4.0, 9.0]), has_aux=True)
    assert_solved(found, np.sqrt(scale * np.array([4, 9])), 1e-5)
    np.testing.assert_array_equal(found.aux["pair"].root, found.x)


def test_a_kernel_is_found_without_tracing_unless_something_differs(work_of, monkeypatch):
    assert work_of(roots) == {"trace", "code"} and not work_of(roots)
    assert "code" in work_of(lambda: roots(2.0))
    with jax.enable_x64(False):
        assert "code" in work_of(roots)
    monkeypatch.setattr(cache, "source_digest", lambda: "another release")
    assert work_of(roots) == {"trace", "code"}


@pytest.mark.slow
def test_a_sparse_solve_is_found_by_its_pattern(work_of):
    def fit(offset, scale):
        rows = scipy.sparse.diags_array([scale, 1.0], offsets=[0, offset], shape=(80, 80))
        program = jl.QuadraticProgram(
            scipy.sparse.eye_array(80), np.ones(80), A=rows, b=np.ones(80)
        )
        assert_solved(jl.solve(program), np.linalg.solve(rows.toarray(), np.ones(80)))

    assert "code" in work_of(lambda: fit(1, 2.0)) and not work_of(lambda: fit(1, 3.0))
    assert "trace" in work_of(lambda: fit(-1, 2.0))


def test_a_function_that_calls_jitted_ones_is_found_too(work_of):
    def solve():
        assert_solved(
            jl.minimize(lambda x: jnp.linalg.norm(jnp.diff(x, prepend=2.0)) ** 2, np.ones(2)),
            np.full(2, 2.0),
        )

    def solve_many():
        starts = jl.each(np.ones((2, 2)))
        assert_solved(
            jl.minimize(lambda x: jnp.sum(jax.nn.softplus(x) - x / 2), starts), np.zeros((2, 2))
        )

    assert all(work_of(call) and not work_of(call) for call in (solve, solve_many))


def test_a_constant_that_changed_in_place_leaves_no_stale_kernel(folder):
    def bowl(centre):
        return jax.jit(lambda x: jnp.sum((x - centre) ** 2))

    first, starts = bowl(centre := np.array([1.0, 2])), jl.each(np.zeros((2, 2)))
    jl.minimize(lambda x: first(x), np.zeros(2))
    centre += 5
    jl.minimize(lambda x: first(x), starts)
    clear_caches()
    second = bowl(np.array([1.0, 2]))
    assert_solved(jl.minimize(lambda x: second(x), starts), np.array([[1, 2]] * 2))


def test_an_edited_rule_for_a_derivative_is_not_stale(work_of):
    def solve(target):
        flat = jax.custom_jvp(lambda x: x**2)
        flat.defjvp(lambda x, dx: (flat(*x), 2 * (x[0] - target) * dx[0]))
        solver = jl.GradientDescent(line_search=jl.FixedStep(0.5), max_steps=1, tol=0.0)
        assert jl.solve_batch(jl.Objective(lambda x: flat(x)), jl.each([5.0]), solver).x == target

    assert work_of(lambda: solve(1.0)) and work_of(lambda: solve(2.0))


@pytest.mark.parametrize("harm", ["cut", "flipped", "swapped", "gone"])
def test_a_damaged_or_foreign_entry_is_compiled_again(harm, work_of, folder):
    work_of(roots)
    index, code = sorted(folder.iterdir(), key=os.path.getsize)
    whole = code.read_bytes()
    flipped = whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]
    code.write_bytes({"cut": whole[:99], "flipped": flipped}.get(harm, index.read_bytes()))
    if harm == "gone":
        code.unlink()
    assert "code" in work_of(roots) and not work_of(roots)


def test_no_data_can_be_read_from_it_and_it_is_the_users_alone(work_of, folder):
    table = np.full(100, SECRET)
    function = jax.jit(lambda x: jnp.sum((x - table) ** 2) * SECRET)
    work_of(lambda: assert_solved(jl.minimize(function, 0.0), SECRET))
    for path in folder.iterdir():
        assert table[:1].tobytes() not in path.read_bytes()
        assert os.name != "posix" or not (path.stat().st_mode | folder.stat().st_mode) & 0o077


@pytest.mark.skipif(os.name != "posix", reason="is about permissions")
def test_a_folder_that_others_can_write_is_not_used(folder):
    cache.write(b"key", b"content")
    assert cache.read(b"key") == b"content"
    folder.chmod(0o777)
    assert cache.read(b"key") is None


def test_the_oldest_entries_make_room_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    (cache.folder() / "notes.txt").write_bytes(bytes(9000))
    for k in range(6):
        cache.write(bytes([k]), bytes(1000))
        os.utime(cache._path(folder, bytes([k])), (k, k))
    assert [k for k in range(6) if cache.read(bytes([k]))] == [3, 4, 5]
    assert (folder / "notes.txt").exists()


def test_writers_can_share_it(folder):
    def turn(k):
        cache.write(b"key", bytes([k]) * 10**5)
        return len(set(cache.read(b"key")))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(turn, range(40))) == {1}
    assert len(list(folder.iterdir())) == 1


def test_a_folder_that_cannot_be_had_costs_only_the_cache(work_of, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXOPT_LECTURES_CACHE", str(tmp_path / "file" / "below"))
    assert work_of(roots) and work_of(roots)


def test_a_source_that_has_changed_since_the_import_is_not_trusted(monkeypatch):
    monkeypatch.setattr(cache, "FIRST_IMPORT", 0)
    assert not cache.is_source_loaded()


SCRIPT = """
import sys, jax.numpy as jnp, numpy as np, jaxopt_lectures as jl
t = np.linspace(0, 3, int(sys.argv[1]))
fit = jl.curve_fit(lambda p, t: p["a"] * jnp.exp(-t), t, 2 * np.exp(-t), {"a": 1.0})
assert fit.success and abs(fit.x["a"] - 2) < 1e-5
heavy = "optax scipy.sparse scipy.special jaxopt_lectures.em jaxopt_lectures.compiler.pipeline"
print(*(name for name in heavy.split() if name in sys.modules))
"""


@pytest.mark.slow
def test_a_second_process_loads_neither_the_compiler_nor_what_it_does_not_use(folder):
    def imported(length):
        command = [sys.executable, "-c", SCRIPT, str(length)]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()

    assert imported(20) == ["jaxopt_lectures.compiler.pipeline"] and not imported(77)


@pytest.mark.slow
def test_the_package_may_first_be_used_under_jit():
    call = "jl.minimize(lambda x: (x - a) ** 2, 0.0, tol=1e-4).x"
    script = f"import jax, jaxopt_lectures as jl; print(jax.jit(lambda a: {call})(3.0))"
    found = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    assert abs(float(found.stdout) - 3) < 1e-3
