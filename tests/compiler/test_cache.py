"""Kernels in the folder of JAX's persistent cache."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import sys, jax, jaxopt_lectures as jl
from jaxopt_lectures.compiler.targets import llvm
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_disable_most_optimizations", True)
compiled, original = [], llvm.optimised
llvm.optimised = lambda *arguments: compiled.append(1) or original(*arguments)
found = jl.root(lambda x, a: x * x - a, bracket=(0, 9), args=jl.each([4.0, 9.0]), engine="kernel")
assert abs(found.x[1] - 3) < 1e-5
print(len(compiled))
"""


def test_a_later_process_reuses_an_entry_unless_it_is_damaged(tmp_path):
    def compilations():
        command = [sys.executable, "-c", SCRIPT, str(tmp_path)]
        return int(subprocess.run(command, check=True, capture_output=True).stdout)

    assert (compilations(), compilations()) == (1, 0)
    (entry,) = (tmp_path / "jaxopt_lectures").iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-100] + bytes([whole[-100] ^ 1]) + whole[-99:])
    assert compilations() == 1 and entry.read_bytes() == whole
