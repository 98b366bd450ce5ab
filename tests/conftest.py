import collections
import itertools
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.

import jax
import pytest

jax.config.update("jax_enable_x64", True)


def pytest_report_header():
    return f"JAX {jax.__version__} on {jax.device_count()} × {jax.devices()[0].device_kind}"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run what is sampled or exhaustive")


def pytest_collection_modifyitems(config, items):
    """Without `--all`, leave out the exhaustive tests and most cases of the sampled ones."""
    counters = collections.defaultdict(itertools.count)

    def is_kept(item):
        stride = mark.args[0] if (mark := item.get_closest_marker("sampled")) else 1
        return next(counters[item.function]) % stride == 0 and "exhaustive" not in item.keywords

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
    jax.clear_caches()


@pytest.fixture
def quick_compilation():
    """For one test of a module that sets `AS_RELEASED`."""
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", False)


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
