"""Ten physical laws for symbolic regression, with the range of each variable."""

from collections.abc import Callable

import numpy as np

Law = tuple[Callable[..., np.ndarray], list[tuple[float, float]]]

LAWS: dict[str, Law] = {
    "gravitation": (lambda m, n, r: 6.674e-11 * m * n / r**2, [(1, 9), (1, 9), (1, 5)]),
    "mechanical energy": (lambda m, v, h: m * v**2 / 2 + 9.81 * m * h, [(1, 5), (1, 9), (1, 5)]),
    "pendulum": (lambda length, g: 2 * np.pi * np.sqrt(length / g), [(0.2, 3), (1.5, 12)]),
    "ideal gas": (lambda n, T, V: 8.314 * n * T / V, [(1, 5), (200, 500), (1, 5)]),
    "parallel resistors": (lambda a, b: a * b / (a + b), [(1, 10), (1, 10)]),
    "decay": (lambda n, t, tau: n * np.exp(-t / tau), [(1, 10), (0.5, 5), (1, 4)]),
    "projectile range": (lambda v, angle: v**2 * np.sin(2 * angle) / 9.81, [(5, 30), (0.1, 1.3)]),
    "relativistic mass": (
        lambda m, v, c: m / np.sqrt(1 - (v / c) ** 2),
        [(1, 5), (0.5, 2), (3, 6)],
    ),
    "Doppler shift": (lambda f, u, v: f * (343 + u) / (343 - v), [(1, 9), (5, 120), (5, 120)]),
    "distance": (lambda a, b, c, d: np.hypot(a - c, b - d), [(1, 5)] * 4),
}


def sample(law: Law, count: int, seed: int, beyond: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Points in the ranges, or with every variable up to a fifth of its range above it."""
    function, ranges = law
    low, high = np.transpose(ranges)
    low, high = (high, high + (high - low) / 5) if beyond else (low, high)
    X = np.random.default_rng(seed).uniform(low, high, (count, len(ranges)))
    return X, function(*X.T)


def is_recovered(law: Law, predict: Callable[[np.ndarray], np.ndarray]) -> bool:
    X, y = sample(law, 500, 1, beyond=True)
    return bool(np.max(np.abs(predict(X) - y)) <= 1e-8 * np.max(np.abs(y)))
