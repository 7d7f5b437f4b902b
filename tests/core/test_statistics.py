"""Coverage of the interval of a mean, on links whose state outlasts a block."""

import math

import numpy as np
import pytest

from e2e_keras.core.statistics import estimate_mean

TRIAL_COUNT = 1000


def sample_rewards(rng, call_count, call_size, fade_std=1.0, calls_per_fade=1):
    """Zero-mean rewards with a Rayleigh-fading term that is constant within a call."""
    powers = rng.exponential(size=call_count // calls_per_fade).repeat(calls_per_fade * call_size)
    fading = np.log1p(10 * powers) - 2.0146425  # e**0.1 * E1(0.1) is the mean
    rewards = fade_std * fading + 0.3 * rng.standard_normal(len(powers))
    return rewards, np.arange(call_count).repeat(call_size)


@pytest.mark.parametrize(
    ("call_count", "call_size", "calls_per_fade"),
    [(2, 2, 1), (4, 2, 1), (16, 2, 1), (60, 16, 1), (60, 68, 1), (60, 16, 3)],
)
def test_margin_covers_the_mean_with_per_call_fades(call_count, call_size, calls_per_fade):
    rng = np.random.default_rng(0)
    estimates = [
        estimate_mean(*sample_rewards(rng, call_count, call_size, 1.0, calls_per_fade))
        for _ in range(TRIAL_COUNT)
    ]
    assert np.mean([abs(each.value) <= each.margin for each in estimates]) >= 0.92


def test_margin_stays_narrow_for_independent_blocks():
    rng = np.random.default_rng(0)
    margins = [estimate_mean(*sample_rewards(rng, 60, 16, 0.0)).margin for _ in range(100)]
    assert np.mean(margins) == pytest.approx(1.96 * 0.3 / math.sqrt(60 * 16), rel=0.15)


def test_equal_modems_are_rarely_ranked_apart():
    rng = np.random.default_rng(0)
    estimates = [estimate_mean(*sample_rewards(rng, 60, 16)) for _ in range(2 * TRIAL_COUNT)]
    leads = [a.is_above(b, 1) for a, b in zip(estimates[::2], estimates[1::2], strict=True)]
    assert np.mean(leads) == pytest.approx(0.16, abs=0.05)  # the Gaussian tail beyond 1


def test_single_call_gives_no_finite_margin():
    estimate = estimate_mean(np.array([1.0, 3.0]), np.zeros(2, int))
    assert (estimate.value, estimate.margin) == (2, math.inf)
