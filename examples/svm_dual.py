"""A support vector machine on the breast-cancer data, trained through its dual."""

import jax
import numpy as np
from sklearn import datasets, metrics, model_selection, preprocessing, svm

import jaxopt_lectures as jl

C, GAMMA = 1.0, 1 / 30


def main() -> tuple[float, float]:
    X, labels = datasets.load_breast_cancer(return_X_y=True)
    X, held_out, y, truth = model_selection.train_test_split(X, 2.0 * labels - 1, random_state=0)
    scaler = preprocessing.StandardScaler().fit(X)
    X, held_out = scaler.transform(X), scaler.transform(held_out)

    # Minimise ½ Σ αᵢαⱼ yᵢyⱼ k(xᵢ, xⱼ) − Σ αᵢ with Σ αᵢyᵢ = 0 and 0 ≤ α ≤ C.
    P = np.outer(y, y) * metrics.pairwise.rbf_kernel(X, gamma=GAMMA)
    dual = jl.solve(jl.QuadraticProgram(P, -np.ones(len(y)), [y], [0], bounds=jl.Bounds(0, C)))
    intercept = dual.multipliers.eq[0]
    scores = metrics.pairwise.rbf_kernel(held_out, X, gamma=GAMMA) @ (dual.x * y) + intercept

    accuracy = float(np.mean(np.sign(scores) == truth))
    peer = svm.SVC(C=C, gamma=GAMMA, tol=1e-9).fit(X, y).decision_function(held_out)
    difference = float(np.abs(scores - peer).max())
    print(f"{np.sum(dual.x > 1e-6)} support vectors, and {accuracy:.1%} right on held-out data.")
    print(f"The scores differ from scikit-learn's by at most {difference:.0e}.")
    return accuracy, difference


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    main()
