"""Pr[rain] = w₁·cloudy + w₂·spring, from maximum likelihood through MAP to a posterior prediction.

The days are simulated. `cloudy` and `spring` are degrees between 0 and 1, and each day's record is
the share of the day's hours with rain, up to Gaussian noise.
"""

from typing import Any

import jax
import numpy as np
from jax.scipy.stats import norm

import jaxopt_lectures as jl

TRUTH, NOISE, PRIOR_SCALE = np.array([0.6, 0.2]), 0.2, 0.3
TOMORROW = np.array([0.9, 0.5])


def simulate(days: int = 12) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    weather = rng.uniform(size=(days, 2))
    return weather, weather @ TRUTH + NOISE * rng.normal(size=days)


def surprise(w: jax.Array, day: Any) -> jax.Array:
    weather, rain = day
    return -norm.logpdf(rain, weather @ w, NOISE)


def main() -> dict[str, Any]:
    days, start = simulate(), np.zeros(2)
    likeliest = jl.solve(jl.FiniteSum(surprise, days), start).x
    print(f"Maximum likelihood: w = {likeliest}")

    problem = jl.FiniteSum(surprise, days, prior=jl.priors.Gaussian(PRIOR_SCALE))
    mode = jl.solve(problem, start).x
    print(f"MAP:                w = {mode}")

    def mostly_wet(w: jax.Array) -> jax.Array:
        return norm.sf(0.5, TOMORROW @ w, NOISE)

    posterior = jl.laplace(problem, mode)
    chance = posterior.predict(mostly_wet, jax.random.key(0), 20_000)
    print(f"Posterior:          w = {mode} ± {np.sqrt(np.diag(posterior.covariance))}")
    print(f"Rain for over half of tomorrow: {mostly_wet(mode):.1%} by MAP, {chance:.1%} by Bayes.")
    return {"likeliest": likeliest, "mode": mode, "chance": chance}


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    np.set_printoptions(precision=3)
    main()
