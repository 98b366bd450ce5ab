import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.

import jax
import pytest

jax.config.update("jax_enable_x64", True)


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
def compilations():
    """A list that grows by one whenever XLA compiles a program."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
