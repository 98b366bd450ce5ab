"""Fits whose scales invite a false success."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lectures as jl
from jaxopt_lectures import Status
from tests.helpers import assert_close, assert_status

S = np.arange(21.0)


def line(p, t):
    return p[0] * t + p[1]


def decay(p, t):
    return p[0] * jnp.exp(-p[1] * t) + p[2]


@pytest.mark.parametrize(
    ("x64", "t", "y"),
    [
        (True, 1.7e9 + 180 * S, 1 + S / 10),
        (True, 1e5 + 5 * S, 1e4 + S / 20),
        (False, 2000 + S, 1e4 + S / 4),
        (False, 2000 + S, 6e9 + 8e7 * S),
    ],
)
@pytest.mark.sampled(2)
def test_a_line_far_from_the_origin(x64, t, y):
    for guess in (0.0, 1e-10, 1.0, -1e6):
        with jax.enable_x64(x64):
            fit = jl.curve_fit(line, t, y, np.full(2, guess))
        assert_status(fit, Status.CONVERGED)
        np.testing.assert_allclose(fit.x, np.polyfit(t, y, 1), 1e-7 if x64 else 2e-3)


def test_a_guess_many_orders_too_small():
    truth = np.array([1e15, 3e-6, 1e14])
    fit = jl.curve_fit(decay, 5e4 * S, decay(truth, 5e4 * S), np.array([1, 3e-6, 1]))
    assert_status(fit, Status.CONVERGED)
    np.testing.assert_allclose(fit.x, truth, 1e-9)


def test_one_large_parameter_does_not_excuse_the_others():
    def peak(p, t):
        return p[0] * jnp.exp(-(((t - p[1]) / p[2]) ** 2) / 2) + p[3]

    t, truth = 59_000 + (S - 10) / 4, np.array([1, 59_000, 0.5, 1])
    y = np.asarray(peak(truth, t))
    with jax.enable_x64(False):
        fit = jl.curve_fit(peak, t, y, np.array([1, 59_000.25, 0.5, 0]))
    assert_status(fit, Status.CONVERGED)
    np.testing.assert_allclose(fit.x, truth, 1e-4)


def test_float32_in_extreme_units():
    y = np.asarray(decay([1, 3, 0.1], S / 20)) + np.cos(7 * S) / 50
    guess = np.array([0.5, 1.5, 0.1])
    with jax.enable_x64(False):
        plain = jl.curve_fit(decay, S / 20, y, guess)
        for height, rate in [(1e-12, 1e9), (1e15, 1e-6)]:
            units = np.array([height, rate, height])
            fit = jl.curve_fit(decay, S / 20 / rate, height * y, guess * units)
            assert_status(fit, Status.CONVERGED)
            assert_close(fit.x / units, plain.x, 1e-4)
            assert_close(fit.standard_errors / units, plain.standard_errors, 1e-4)


@pytest.mark.parametrize("loss", [jl.losses.Huber, jl.losses.Cauchy])
@pytest.mark.sampled(2)
def test_huge_outliers_in_float32(loss):
    for outlier in (1e10, 1e20):
        y = np.where(S % 9 == 4, outlier, 2 * np.exp(-S / 4))
        with jax.enable_x64(False):
            fit = jl.curve_fit(decay, S / 6, y, np.array([1.0, 1, 0]), loss=loss(0.02))
        assert_status(fit, Status.CONVERGED)
        assert_close(fit.x, np.array([2, 1.5, 0]), 0.02)


def test_integer_timestamps_without_float64():
    with jax.enable_x64(False):
        fit = jl.curve_fit(line, np.arange(21) * 10**9, S, np.zeros(2))
    np.testing.assert_allclose(fit.x[0], 1e-9, 1e-5)


def test_a_valley_too_flat_for_float32_gradients_is_followed_to_its_floor():
    t = np.linspace(1, 1.7, 50, dtype=np.float32)
    powers = np.vander(t.astype(float), 6, increasing=True)  # Its condition number is 1e6.
    noise = 1e-3 * np.random.default_rng(0).normal(size=(200, 50))
    y = (powers @ [1, -1, 1, -1, 1, 0.2] + noise).astype(np.float32)
    with jax.enable_x64(False):
        fits = jl.curve_fit(lambda p, t: jnp.polyval(p[::-1], t), t, jl.each(y), np.zeros(6))
    squares = np.sum((np.asarray(fits.x, float) @ powers.T - y) ** 2, axis=1)
    assert fits.success.all()
    np.testing.assert_allclose(squares, np.linalg.lstsq(powers, y.T.astype(float))[1], 2e-3)


@pytest.mark.parametrize("height", [jnp.add, jnp.multiply, lambda a, _: a])
@pytest.mark.sampled(2)
def test_redundant_parameters_converge_in_float32(height):
    y = 2 * np.exp(-S / 5) + 1e-3 * np.random.default_rng(0).normal(size=(200, 21))
    with jax.enable_x64(False):
        fits = jl.curve_fit(
            lambda p, t: height(p[0], p[2]) * jnp.exp(-p[1] * t), S / 5, jl.each(y), np.ones(3)
        )
    assert fits.success.all()
    np.testing.assert_allclose(height(fits.x[:, 0], fits.x[:, 2]), 2, 2e-3)


@pytest.mark.usefixtures("precision")
def test_two_like_terms_that_start_alike_are_told_apart():
    """Their start lies on a plane of symmetry, in which the best point is a saddle."""
    t, rng = S / 4, np.random.default_rng(0)
    heights, rates = rng.uniform(0.8, 1.2, (2, 50, 2, 1))
    y = np.sum(heights * np.exp(-rates * np.array([[1], [4]]) * t), axis=1)

    def decays(p, t):
        return p[0] * jnp.exp(-p[1] * t) + p[2] * jnp.exp(-p[3] * t)

    fits = jl.curve_fit(decays, t, jl.each(y), np.ones(4))
    assert fits.success.all()
    np.testing.assert_allclose(np.sort(fits.x[:, 1::2]), rates[..., 0] * [1, 4], 1e-3)
