"""The semidefinite bound on a graph's largest cut, and a cut by random rounding."""

import jax
import numpy as np

import jaxopt_lectures as jl


def random_graph(nodes: int = 40) -> np.ndarray:
    edges = np.triu(np.random.default_rng(0).random((nodes, nodes)) < 0.2, 1)
    return (edges | edges.T).astype(float)


def main(adjacency: np.ndarray) -> tuple[float, float]:
    # Signs s cut sᵀLs/4 edges, and if diag(x) ⪰ L/4 that is at most Σ xᵢ.
    nodes = len(adjacency)
    quarter = (np.diag(adjacency.sum(axis=1)) - adjacency) / 4
    units = [np.diag(row) for row in np.eye(nodes)]
    bound = jl.solve(jl.SemidefiniteProgram(np.ones(nodes), [quarter], [units]))

    # The multiplier is the relaxation of ssᵀ. As a covariance it suggests signs.
    (covariance,) = bound.multipliers.ineq
    signs = np.sign(np.random.default_rng(0).multivariate_normal(np.zeros(nodes), covariance, 500))
    cut = np.sum(signs @ quarter * signs, axis=1).max()
    print(f"No cut has more than {bound.value:.3f} edges, and rounding found one with {cut:.0f}.")
    return float(bound.value), float(cut)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main(random_graph())
