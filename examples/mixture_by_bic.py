"""Chooses the number of a mixture's components by BIC, with restarts for each number.

Usage: python examples/mixture_by_bic.py [picture.png]
"""

import sys

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxopt_lectures as jl

TRUTH = jl.em.MixtureParams(
    weights=[0.5, 0.3, 0.2],
    means=[[0, 0], [4, 1], [1, 3.5]],
    covariances=[[[2, 1.2], [1.2, 1]], [[0.5, -0.4], [-0.4, 1.5]], [[1.5, 0], [0, 0.2]]],
)


def main(picture: str = "mixture_by_bic.png", counts: tuple[int, ...] = (1, 2, 3, 4, 5)) -> int:
    points = jl.em.GaussianMixture(np.eye(2), 3).sample(TRUTH, jax.random.key(0), 800)[0]
    # The prior keeps a component from collapsing onto a few points.
    prior, solver = jl.priors.Wishart(dof=4, scale=10), jl.EM(tol=1e-8, accelerate=True)
    problems = {count: jl.em.GaussianMixture(points, count, prior=prior) for count in counts}
    fits = {k: jl.multistart(p, 8, solver, key=jax.random.key(1)).x for k, p in problems.items()}
    scores = {count: float(problems[count].bic(x)) for count, x in fits.items()}
    best = min(scores, key=scores.get)
    print(f"BIC is lowest with {best} components.")

    figure = Figure(figsize=(9, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(counts, list(scores.values()), "o-")
    left.set(xlabel="components", ylabel="BIC", xticks=counts)
    jl.plot.mixture(problems[best], fits[best], ax=right)
    figure.savefig(picture)
    return best


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main(*sys.argv[1:2])
