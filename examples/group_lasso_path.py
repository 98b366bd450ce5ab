"""The path of a group lasso: 40 groups of 5 features, of which two matter.

Each solve starts from the result of the one before, which had a slightly larger weight.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxopt_lectures as jl

GROUPS, WIDTH, TRUE_GROUPS = 40, 5, [3, 17]


def main() -> list[int]:
    rng = np.random.default_rng(0)
    X, truth = rng.normal(size=(200, GROUPS, WIDTH)), np.zeros((GROUPS, WIDTH))
    truth[TRUE_GROUPS] = rng.normal(size=(2, WIDTH))
    y = np.tensordot(X, truth) + 0.5 * rng.normal(size=200)

    def fit(start: jl.Result | np.ndarray, weight: jax.Array) -> jl.Result:
        penalty = jl.penalties.GroupLasso(weight)
        return jl.least_squares(lambda w: jnp.tensordot(X, w) - y, start, penalty=penalty)

    # From this weight on, every group is zero.
    largest = np.linalg.norm(np.tensordot(y, X, 1), axis=1).max()
    weights = jnp.geomspace(1.01 * largest, largest / 100, 20)
    first = fit(np.zeros_like(truth), weights[0])
    _, path = jax.lax.scan(lambda last, weight: (fit(last, weight),) * 2, first, weights)
    assert path.success.all(), path.message
    kept = np.any(path.x != 0, axis=2)
    for weight, groups, steps in zip(weights, kept, path.num_steps, strict=True):
        print(f"Weight {weight:7.2f}: {groups.sum():2} groups after {steps:3} steps.")
    return np.flatnonzero(kept[len(weights) // 2]).tolist()


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
