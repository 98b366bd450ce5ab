"""What the search for a probe's length takes for noise."""

import types

import jax.numpy as jnp
import pytest

from jaxopt_lectures.judge.lengths import LengthSearch
from jaxopt_lectures.judge.probes import Probe

NOISE = 1e-6


def noise_after(*end_slopes):
    """Each probe has unit length, these slopes at its two ends, and an unchanged value."""
    search, yes, zero = LengthSearch.begin(jnp.array(NOISE)), jnp.array(True), jnp.array(0.0)
    for first, last in end_slopes:
        probe = Probe(
            point=types.SimpleNamespace(value=jnp.array(10.0)),
            is_finite=yes,
            is_blocked=~yes,
            is_nearby=yes,
            s=jnp.ones(1),
            y=jnp.array([last - first]),
            rise=zero,
            slope=jnp.array(first),
            rounding=zero,
        )
        search, _ = search.after(probe, zero, ~yes, zero + 1, zero + 0.01, NOISE / 10)
    return float(search.noise)


def test_one_equal_value_across_a_valley_is_chance():
    assert noise_after((-0.01, 0.03)) == NOISE


def test_two_equal_values_across_a_valley_are_rounding():
    assert noise_after((-0.01, 0.03), (-0.02, 0.14)) == pytest.approx((0.14 - 0.02) / 2)


def test_an_equal_value_down_a_slope_is_rounding():
    assert noise_after((-0.03, -0.01)) == pytest.approx((0.03 + 0.01) / 2)
