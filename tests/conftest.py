import collections
import gc
import itertools
import os
import shutil
import subprocess
import sys
import zlib

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.
# A test may patch the package's code, which no key of a kernel on disk would show.
os.environ["JAXOPT_LECTURES_CACHE"] = ""

import jax
import numpy as np
import pytest

from jaxopt_lectures.compiler import translation
from jaxopt_lectures.compiler.request import Request
from jaxopt_lectures.tracing.caches import clear_own_caches

translation.VERIFIES = True
jax.config.update("jax_enable_x64", True)
# Tracing makes millions of objects that live on, and searching them for cycles would take a sixth
# of the time.
gc.set_threshold(200_000)


def clear_caches():
    jax.clear_caches()
    clear_own_caches()


def _sample_of_this_commit():
    """It changes with the commit and the Python, so that every sampled case gets its turn."""
    git = shutil.which("git")
    head = git and subprocess.run(
        [git, "rev-parse", "HEAD"], cwd=os.path.dirname(__file__), capture_output=True
    )
    return zlib.crc32(head.stdout if head else b"") % 1000 + sys.version_info.minor


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every test and every case")
    parser.addoption(
        "--sample", type=int, default=_sample_of_this_commit(), help="which sampled cases to run"
    )


def pytest_report_header(config):
    devices = f"{jax.device_count()} × {jax.devices()[0].device_kind}"
    return f"JAX {jax.__version__} on {devices}; --sample={config.getoption('--sample')}"


def pytest_collection_modifyitems(config, items):
    """Without `--all`, leave out the exhaustive tests, and most sampled cases."""
    sample = config.getoption("--sample")
    counters = collections.defaultdict(itertools.count)

    def is_kept(item):
        stride = 3 if item.get_closest_marker("slow") else 1
        stride = mark.args[0] if (mark := item.get_closest_marker("sampled")) else stride
        # Each function has a phase of its own, so that all samples take about as long.
        phase = zlib.crc32(item.originalname.encode())
        has_turn = (next(counters[item.function]) + phase + sample) % stride == 0
        return has_turn and item.get_closest_marker("exhaustive") is None

    if not config.getoption("--all"):
        kept = {item: is_kept(item) for item in items}
        config.hook.pytest_deselected(items=[item for item in items if not kept[item]])
        items[:] = filter(kept.get, items)


@pytest.fixture(autouse=True, scope="module")
def _compilation(request):
    """Compiling is nearly all of a test's time, and on a CPU half of that goes into optimising.

    A module that sets `AS_RELEASED` gets the code that users get.
    """
    quick = jax.default_backend() == "cpu" and not hasattr(request.module, "AS_RELEASED")
    jax.config.update("jax_disable_most_optimizations", quick)
    yield
    clear_caches()


@pytest.fixture(autouse=True)
def _no_fault_of_the_compiler(request, monkeypatch):
    """XLA would take over, and hide the compiler's fault."""
    excuse = Request.excuse

    def checked(self, reason):
        assert "compiler failed" not in str(reason) or "a_fault_of" in request.node.name
        return excuse(self, reason)

    monkeypatch.setattr(Request, "excuse", checked)


@pytest.fixture(params=[np.float32, np.float64])
def precision(request):
    """Runs a test with either as JAX's default."""
    with jax.enable_x64(request.param == np.float64):
        yield request.param


@pytest.fixture
def quick_compilation():
    """For one test of a module that sets `AS_RELEASED`."""
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def patch_traced_code(monkeypatch):
    """`monkeypatch.setattr`, for code of which JAX may hold a trace."""
    clear_caches()
    yield monkeypatch.setattr
    clear_caches()


@pytest.fixture
def compilations():
    """A list that grows by one whenever XLA compiles a program."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
