"""A dozen models as scientists write them, each with a batch of simulated data sets."""

import dataclasses
from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import numpyro
import numpyro.distributions as dist
import tinygp
from jax.scipy import special
from numpyro.infer.util import potential_energy

from benchmarks import harness


@dataclasses.dataclass(frozen=True)
class Model:
    """A `function(x, row)` of each row of the `data`: residuals if it `is_fit`, or else a cost."""

    function: Callable[[Any, Any], jax.Array]
    start: Any
    data: Any
    is_fit: bool = False
    tol: float | None = None

    def cost(self, x: Any, row: Any) -> jax.Array:
        found = self.function(x, row)
        return found @ found / 2 if self.is_fit else found


def _fit(curve: Any, start: Any, count: int, noise: float, tol: float | None = None) -> Model:
    """To curves whose parameters lie within a fifth of the `start`."""
    rng, start = np.random.default_rng(0), np.array(start, float)
    clean = jax.jit(lambda rows: jax.lax.map(curve, rows))(
        start * rng.uniform(0.8, 1.2, (count, len(start)))
    )
    data = clean + noise * rng.normal(size=clean.shape)
    return Model(lambda x, y: curve(x) - y, start, data, True, tol)


def predators(count: int = 256) -> Model:
    """Lotka and Volterra's equations, by diffrax's adaptive Tsit5 with its default adjoint."""
    times = np.linspace(0, 6, 16)

    def field(t: Any, y: jax.Array, p: jax.Array) -> jax.Array:
        return jnp.stack([(p[0] - p[1] * y[1]) * y[0], (p[2] * y[0] - p[3]) * y[1]])

    def curve(p: jax.Array) -> jax.Array:
        return diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            diffrax.Tsit5(),
            t0=0.0,
            t1=6.0,
            dt0=0.1,
            y0=jnp.array([2.0, 1.0]),
            args=p,
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol=1e-6, atol=1e-8),
        ).ys.ravel()

    return _fit(curve, [1.0, 0.5, 0.4, 0.9], count, 0.02, tol=harness.by_precision(1e-5, 1e-3))


def _process_data(count: int, points: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    times = np.sort(rng.uniform(0, points / 4, points))
    covariance = np.exp(-((times[:, None] - times) ** 2) / 2) + 0.1 * np.eye(points)
    return times, rng.normal(size=(count, points)) @ np.linalg.cholesky(covariance).T


def gaussian_process(count: int = 128, points: int = 80) -> Model:
    """The marginal likelihood, through a Cholesky factorisation of order 80."""
    times, data = _process_data(count, points)

    def cost(x: jax.Array, y: jax.Array) -> jax.Array:
        height, length, noise = jnp.exp(x)
        shape = jnp.exp(-(((times[:, None] - times) / length) ** 2) / 2)
        lower = jnp.linalg.cholesky(height * shape + noise * jnp.eye(points))
        white = jax.scipy.linalg.solve_triangular(lower, y, lower=True)
        return white @ white / 2 + jnp.sum(jnp.log(jnp.diag(lower)))

    return Model(cost, np.array([0.0, 0.0, -1.0]), data)


def light_curve(count: int = 256, points: int = 100) -> Model:
    """A Matérn process, by tinygp's quasiseparable solver."""
    times, data = _process_data(count, points)

    def cost(x: jax.Array, y: jax.Array) -> jax.Array:
        sigma, scale, noise = jnp.exp(x)
        kernel = tinygp.kernels.quasisep.Matern32(scale=scale, sigma=sigma)
        return -tinygp.GaussianProcess(kernel, times, diag=noise).log_probability(y)

    return Model(cost, np.array([0.0, 0.0, -1.0]), data)


def reconvolution(count: int = 2048) -> Model:
    """Two lifetimes, convolved by FFT with an instrument's response in 250 channels."""
    times = np.linspace(0, 25, 250)
    response = np.exp(-(((times - 2) / 0.3) ** 2) / 2)

    def curve(p: jax.Array) -> jax.Array:
        decay = p[0] * jnp.exp(-times / p[1]) + p[2] * jnp.exp(-times / p[3])
        spectrum = jnp.fft.rfft(decay) * jnp.fft.rfft(response / response.sum())
        return jnp.fft.irfft(spectrum, len(times)) + p[4]

    return _fit(curve, [2.0, 0.7, 1.0, 4.0, 0.1], count, 0.01)


def rician(count: int = 4096) -> Model:
    """Magnitudes of a decaying MRI signal at 32 echoes, whose likelihood has a Bessel function."""
    rng, times = np.random.default_rng(0), np.linspace(0, 3, 32)
    signal = rng.uniform(4, 8, (count, 1)) * np.exp(-times * rng.uniform(0.6, 1.2, (count, 1)))
    data = np.hypot(
        signal + 0.5 * rng.normal(size=signal.shape), 0.5 * rng.normal(size=signal.shape)
    )

    def cost(x: jax.Array, y: jax.Array) -> jax.Array:
        mean, variance = jnp.exp(x[0] - x[1] * times), jnp.exp(x[2])
        bessel = jnp.log(special.i0e(y * mean / variance))
        return jnp.sum(x[2] + (y - mean) ** 2 / (2 * variance) - bessel)

    return Model(cost, np.array([1.5, 1.0, 0.0]), data)


def mixed_logit(count: int = 512) -> Model:
    """A simulated likelihood: 24 people choose 6 times, and 16 tastes are drawn for each."""
    rng = np.random.default_rng(0)
    prices = rng.normal(size=(count, 24, 6))
    utility = 0.5 + (1 + rng.normal(size=(count, 24, 1))) * prices
    signs = np.sign(utility + rng.logistic(size=prices.shape))

    def cost(x: jax.Array, row: Any) -> jax.Array:
        prices, signs, key = row
        tastes = x[1] + x[2] * jax.random.normal(key, (16, 24, 1))
        each = jnp.sum(jax.nn.log_sigmoid(signs * (x[0] + tastes * prices)), axis=2)
        return -jnp.sum(special.logsumexp(each, axis=0))

    keys = jax.random.split(jax.random.key(0), count)
    return Model(cost, np.array([0.0, 0.5, 0.5]), (prices, signs, keys))


def robust_regression(count: int = 2048) -> Model:
    """The posterior mode of a NumPyro model with Student's errors."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(60, 4))
    data = rng.normal(size=(count, 4)) @ inputs.T + 0.5 * rng.standard_t(4, (count, 60))

    def model(y: jax.Array) -> None:
        weights = numpyro.sample("weights", dist.Normal(0, 2).expand([4]).to_event(1))
        scale = numpyro.sample("scale", dist.HalfNormal(1))
        freedom = numpyro.sample("freedom", dist.Gamma(2, 0.1))
        numpyro.sample("y", dist.StudentT(freedom, inputs @ weights, scale), obs=y)

    start = {"weights": np.zeros(4), "scale": np.array(0.0), "freedom": np.array(2.0)}
    return Model(lambda x, y: potential_energy(model, (y,), {}, x), start, data)


def transit_times(count: int = 2048) -> Model:
    """A tracer's breakthrough curve, which is an incomplete gamma function."""
    times = np.linspace(0.25, 12, 40)
    return _fit(lambda p: p[0] * special.gammainc(p[1], times / p[2]), [1, 3, 1.2], count, 0.01)


def energy_levels(count: int = 1024) -> Model:
    """The eigenvalues of a spin 5/2 in a crystal field, at six magnetic fields."""
    m = np.arange(2.5, -3, -1)
    raising = np.diag(np.sqrt(8.75 - m[1:] * (m[1:] + 1)), 1)
    axial, rhombic = np.diag(m**2 - 8.75 / 3), (raising @ raising + raising.T @ raising.T) / 2
    zeeman = np.linspace(0.5, 3, 6)[:, None, None] * (np.diag(m) + (raising + raising.T) / 2)

    def curve(p: jax.Array) -> jax.Array:
        return jnp.linalg.eigvalsh(p[0] * axial + p[1] * rhombic + p[2] * zeeman).ravel()

    return _fit(curve, [1.0, 0.2, 1.4], count, 0.02)


def separable(count: int = 2048) -> Model:
    """Variable projection: three peaks, whose heights `lstsq` finds within the model."""
    rng, times = np.random.default_rng(0), np.linspace(-4, 4, 48)

    def basis(p: jax.Array) -> jax.Array:
        return 1 / (1 + ((times[:, None] - p[:3]) / p[3]) ** 2)

    def residuals(p: jax.Array, y: jax.Array) -> jax.Array:
        return basis(p) @ jnp.linalg.lstsq(basis(p), y)[0] - y

    start = np.array([-2.0, 0.3, 1.8, 0.5])
    clean = jax.vmap(basis)(start * rng.uniform(0.9, 1.1, (count, 4))) @ np.array([1.0, 2.0, 1.5])
    return Model(residuals, start, clean + 0.02 * rng.normal(size=clean.shape), True)


def cooling_fin(count: int = 2048) -> Model:
    """A boundary value problem on 64 points, by lineax's tridiagonal solver."""
    places = np.linspace(0, 1, 64)

    def curve(p: jax.Array) -> jax.Array:
        beside = -(63**2) * (1 + p[0] * places[1:])
        middle = p[1] - jnp.pad(beside, (1, 0)) - jnp.pad(beside, (0, 1))
        operator = lineax.TridiagonalLinearOperator(middle, beside, beside)
        return lineax.linear_solve(operator, p[2] * jnp.exp(-10 * places)).value

    # As a cost, because the peer's Levenberg–Marquardt trips lineax's check of its solution.
    fit = _fit(curve, [1.0, 8.0, 60.0], count, 0.002)
    return Model(lambda x, y: fit.cost(jnp.exp(x), y) / 64, np.log(fit.start), fit.data)


def impedance(count: int = 2048) -> Model:
    """A ladder of three cells with constant phase, a complex system at each of 20 frequencies."""
    s = 1j * np.geomspace(0.01, 100, 20)
    chain = np.array([[1, -1, 0], [-1, 2, -1], [0, -1, 1]])

    def curve(p: jax.Array) -> jax.Array:
        shunts = (p[1] * s ** p[2] + p[3])[:, None, None] * np.eye(3)
        z = jnp.linalg.solve(chain / p[0] + shunts, np.array([1, 0, 0j]))[:, 0]
        return jnp.concatenate([z.real, z.imag])

    return _fit(curve, [1.0, 0.5, 0.75, 0.2], count, 0.005)


MODELS = {
    "An adaptive ODE (diffrax)": predators,
    "A Gaussian process of order 80": gaussian_process,
    "A quasiseparable process (tinygp)": light_curve,
    "A reconvolution fit (FFT)": reconvolution,
    "A Rician likelihood (Bessel)": rician,
    "A simulated likelihood (random numbers)": mixed_logit,
    "A robust regression (NumPyro)": robust_regression,
    "Transit times (incomplete gamma)": transit_times,
    "Energy levels (`eigh`)": energy_levels,
    "Variable projection (`lstsq`)": separable,
    "A boundary value problem (lineax)": cooling_fin,
    "An impedance (complex `solve`)": impedance,
}
