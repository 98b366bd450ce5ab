"""One of two processes that share a batch and a population. Arguments: port, rank, folder."""

import sys

import jax
import numpy as np

port, rank, folder = sys.argv[1:]
jax.distributed.initialize(
    f"127.0.0.1:{port}", 2, int(rank), coordinator_bind_address=f"127.0.0.1:{port}"
)

import jaxopt_lectures as jl  # noqa: E402
from tests.helpers import assert_close, rosenbrock  # noqa: E402

problem, starts = jl.Objective(rosenbrock, 5.0), np.random.default_rng(0).uniform(-2, 2, (11, 3))
alone = jl.multistart(problem, starts, jl.BFGS())
for keywords in ({}, {"checkpoint": folder}):
    shared = jl.multistart(problem, starts, jl.BFGS(), devices=jax.devices(), **keywords)
    assert_close((shared.runs.x, shared.runs.status), (alone.runs.x, alone.runs.status))

solver = jl.GeneticAlgorithm(jl.genomes.Bits(9), population=15, max_steps=3)
alone, shared = (jl.minimize(jax.numpy.sum, None, solver, devices=d) for d in (None, jax.devices()))
np.testing.assert_array_equal(shared.state.fitness, alone.state.fitness)
print(f"{jax.device_count()} devices agree")
