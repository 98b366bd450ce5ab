"""Random programs with a planted solution or certificate. All of a kind have the same shapes."""

import numpy as np

import jaxopt_lectures as jl

N, EQUALITIES, INEQUALITIES = 8, 3, 10


def planted(seed, outcome="solved", decades=0.0):
    """The data of a QP, and its optimal value if it has one.

    By the seed, P has any rank from zero up, rows repeat or have no limit, constraints touch
    without a multiplier, and variables are free or fixed. Rows, columns and cost are then scaled
    by up to 10 to the power ±`decades`.
    """
    rng = np.random.default_rng(seed)
    x, ray = rng.normal(size=(2, N))
    root = rng.normal(size=(N, N)) * (np.arange(N) < rng.choice([0, 2, N]))[:, None]
    A, G = rng.normal(size=(EQUALITIES, N)), rng.normal(size=(INEQUALITIES, N))
    if rng.random() < 0.3:
        A[1], G[1] = 2 * A[0], G[0]
    rows = np.concatenate([G, -np.eye(N), np.eye(N)])
    slack = rng.choice([0, 0.3, 2, np.inf, 1e30, 1e9], len(rows), p=[0.3, 0.2, 0.1, 0.2, 0.1, 0.1])
    z = rng.random(len(rows)) * (slack == 0) * (rng.random(len(rows)) < 0.8)
    y = rng.normal(size=EQUALITIES)
    q = -(root.T @ root @ x + A.T @ y + rows.T @ z)
    if "unbounded" in outcome:
        root, A = (M - np.outer(M @ ray, ray) / (ray @ ray) for M in (root, A))
        slack[rows @ ray > 0] = np.inf
        q -= ray * (q @ ray + 1) / (ray @ ray)
    if "infeasible" in outcome:  # The last row of G is minus a sum of others, with too low a limit.
        weights = rng.random(len(rows)) * (slack < 3) * (np.arange(len(rows)) != INEQUALITIES - 1)
        weights *= (np.abs(rows @ ray) < 1e-9) | ("unbounded" not in outcome)
        rows[INEQUALITIES - 1] = -(weights @ rows + y @ A)
        slack[INEQUALITIES - 1] = -weights @ np.minimum(slack, 3) - 0.1
    limits = rows @ x + slack
    h, lower, upper = np.split(np.where(slack > 1e20, np.inf, limits), [INEQUALITIES, -N])
    d, e, f, c = (
        10 ** rng.uniform(-decades, decades, k) for k in (N, EQUALITIES, INEQUALITIES, ())
    )
    data = {
        "P": c * (root * d).T @ (root * d),
        "q": c * q * d,
        "A": e[:, None] * A * d,
        "b": e * (A @ x),
        "G": f[:, None] * rows[:INEQUALITIES] * d,
        "h": np.where(slack[:INEQUALITIES] == 1e30, 1e30, f * h),
        "lower": -lower / d,
        "upper": upper / d,
    }
    return data, c * (x @ root.T @ root @ x / 2 + q @ x), c


def planted_batch(count, outcome="solved", decades=0.0):
    """As `planted`, stacked; with the unit of each cost."""
    data, values, units = zip(*(planted(s, outcome, decades) for s in range(count)), strict=True)
    return {k: np.stack([d[k] for d in data]) for k in data[0]}, np.array(values), np.array(units)


def as_program(data, wrap=lambda array: array):
    data = {name: wrap(array) for name, array in data.items()}
    bounds = jl.Bounds(data.pop("lower"), data.pop("upper"))
    return jl.QuadraticProgram(**data, bounds=bounds)


def planted_semidefinite(seed, orders=(3, 3, -2), size=4):
    """c, F0 and F, with the x and the dual blocks that solve them. A negative order is diagonal."""
    rng = np.random.default_rng(seed)
    x, c, F0, F, duals = rng.normal(size=size), 0, [], [], []
    for order in orders:
        k = abs(order)
        basis = np.linalg.qr(rng.normal(size=(k, k)))[0] if order > 0 else np.eye(k)
        spectrum, held = rng.uniform(0.5, 2, k), np.arange(k) == 0
        S, Y = ((basis * spectrum * part) @ basis.T for part in (~held, held))
        slopes = rng.normal(size=(size, k, k))
        slopes += slopes.mT
        if order < 0:
            S, Y, slopes = (np.diagonal(M, axis1=-2, axis2=-1) for M in (S, Y, slopes))
        c = c + slopes.reshape(size, -1) @ Y.ravel()
        F0.append(np.tensordot(x, slopes, 1) - S)
        F.append(slopes)
        duals.append(Y)
    return (c, F0, F), x, duals
