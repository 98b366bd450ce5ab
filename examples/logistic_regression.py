"""Logistic regression on the Wisconsin breast-cancer data, checked against scikit-learn.

The data, by Wolberg, Mangasarian and Street, come with scikit-learn.
"""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

import jaxopt_lectures as jl


def loss(params: dict[str, jax.Array], features: jax.Array, labels: jax.Array) -> jax.Array:
    """The negative log-likelihood, with a unit Gaussian prior on the weights."""
    logits = features @ params["weights"] + params["bias"]
    return jnp.sum(jax.nn.softplus(logits) - labels * logits) + jnp.sum(params["weights"] ** 2) / 2


def main() -> float:
    features, labels = load_breast_cancer(return_X_y=True)
    features = scale(features)
    start = {"weights": jnp.zeros(features.shape[1]), "bias": 0.0}
    result = jl.minimize(loss, start, args=(features, labels))

    peer = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(features, labels)
    ours = np.append(result.x["weights"], result.x["bias"])
    difference = np.abs(ours - np.append(peer.coef_, peer.intercept_)).max()
    print(f"Logistic regression on {len(labels)} tumours with {features.shape[1]} features")
    print(f"  {result.message}")
    print(f"  Loss {result.value:.6f} after {result.num_evals} evaluations.")
    print(f"  The coefficients differ from scikit-learn's by at most {difference:.1e}.")
    return float(difference)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
