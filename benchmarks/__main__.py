"""Runs every benchmark whose peers are installed, each in a process of its own."""

import importlib.util
import subprocess
import sys

NEEDS = {
    "multistart": ["optimistix"],
    "scale": [],
    "working_day": ["optimistix"],
    "first_calls": [],
    "compile_times": [],
    "interfaces": ["cvxpy"],
    "large_problem": ["optimistix"],
    "batch_fit": ["optimistix"],
    "models": ["optimistix", "diffrax", "lineax", "tinygp", "numpyro"],
    "arithmetic": ["optimistix"],
    "laboratory": ["iminuit"],
    "inner_solves": ["optimistix"],
    "roots": ["optimistix"],
    "control": ["osqp"],
    "sparse_control": ["piqp"],
    "trajectories": ["casadi"],
    "engines": [],
    "training": [],
    "batch_qp": ["qpax"],
    "native": ["optimistix", "qpax", "daqp", "sklearn"],
    "nist": [],
    "sparse_fits": [],
    "programs": ["highspy", "clarabel"],
    "constrained": [],
    "false_success": [],
    "em": [],
    "evolution": [],
    "equations": ["sif2jax"],
    "cutest": ["sif2jax"],
    "cutest_constrained": ["sif2jax"],
    "cutest_barrier": ["sif2jax", "casadi"],
}

# The others are held to references that float32 cannot reach, or choose their own precisions.
IN_FLOAT32 = {
    **dict.fromkeys(["multistart", "scale", "large_problem", "batch_fit", "batch_qp"], ()),
    **dict.fromkeys(["arithmetic", "inner_solves", "roots", "engines", "constrained", "em"], ()),
    **dict.fromkeys(["native", "control", "sparse_control", "models", "trajectories"], ()),
    "evolution": ("genetic", "symbolic"),
}

failed = []
for name, packages in NEEDS.items():
    if missing := [package for package in packages if importlib.util.find_spec(package) is None]:
        print(f"Skipping {name}, which needs {' and '.join(missing)}.", flush=True)
    else:
        for flags in [[], ["--float32", *IN_FLOAT32[name]]] if name in IN_FLOAT32 else [[]]:
            if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *flags]).returncode:
                failed.append(" ".join([name, *flags]))
sys.exit(f"Failed: {', '.join(failed)}." if failed else 0)
