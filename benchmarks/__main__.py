"""Runs every benchmark whose peers are installed, each in a process of its own."""

import importlib.util
import subprocess
import sys

NEEDS = {
    "multistart": ["optimistix"],
    "large_problem": ["optimistix"],
    "batch_fit": ["optimistix"],
    "training": [],
    "batch_qp": ["qpax"],
    "nist": [],
    "programs": ["highspy", "clarabel"],
    "constrained": [],
    "em": ["sklearn", "hmmlearn"],
    "evolution": [],
    "cutest": ["sif2jax"],
    "cutest_constrained": ["sif2jax"],
}

for name, packages in NEEDS.items():
    if missing := [package for package in packages if importlib.util.find_spec(package) is None]:
        print(f"Skipping {name}, which needs {' and '.join(missing)}.", flush=True)
    else:
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
