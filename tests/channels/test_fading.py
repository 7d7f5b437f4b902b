"""The built-in links against closed forms."""

import runpy

import numpy as np
import pytest
from scipy import integrate, special, stats

from e2e_keras.backend import tf
from e2e_keras.channels.fading import (
    BUILT_IN_CHANNELS,
    Fading,
    apply_gains,
    awgn,
    multipath,
    rayleigh,
    rician,
)
from e2e_keras.channels.noise import draw_complex_noise
from e2e_keras.core.units import compute_noise_variance, from_iq, to_iq
from e2e_keras.errors import UserError

BLOCK_COUNT = 60_000
BLOCK = np.array([1, 1j, -0.5, 1 + 1j], np.complex64)
LINKS = [awgn(), rayleigh(), rician(4), multipath(), rayleigh(True), multipath(2, 1.0, True)]
SAMPLERS = {
    "link": lambda link, blocks, snr_db: link.transmit_checked(blocks, snr_db, (1, 2)),
    "monte carlo": lambda link, *arguments: link.sample_output(
        *arguments, np.random.default_rng(1)
    ),
}


def assert_moments(received, gaussians):
    y = to_iq(received).reshape(len(received), -1)
    factors = gaussians.factors[0]
    covariance = factors.T @ factors + np.diag(gaussians.variance[0])
    tolerance = 5 * (2 / len(y)) ** 0.5 * max(covariance.max(), 1)
    np.testing.assert_allclose(y.mean(0), gaussians.mean[0], atol=tolerance)
    np.testing.assert_allclose(np.cov(y.T), covariance, atol=tolerance)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("link", LINKS, ids=str)
def test_blocks_follow_the_stated_gaussians(link, sampler):
    received = SAMPLERS[sampler](link, np.tile(BLOCK, (BLOCK_COUNT, 1)), 3.0)
    assert_moments(received, link.compute_gaussians(BLOCK[None], 3.0))


@pytest.mark.parametrize("name", ["awgn", "rayleigh", "rician", "multipath"])
def test_conventions_are_those_of_the_reference_links(shared, name):
    reference = runpy.run_path(shared / "acceptance" / "links.py")[name]
    received = reference(np.tile(BLOCK, (BLOCK_COUNT, 1)), 3.0, np.random.default_rng(0))
    assert_moments(received, BUILT_IN_CHANNELS[name]().compute_gaussians(BLOCK[None], 3.0))


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("k", [0, 1, 10])
def test_a_fade_follows_rice_and_lasts_one_block(k, sampler):
    fades = SAMPLERS[sampler](rician(k), np.ones((BLOCK_COUNT, 2), np.complex64), 100.0)
    rice = stats.rice((2 * k) ** 0.5, scale=(2 + 2 * k) ** -0.5)
    assert stats.kstest(np.abs(fades[:, 0]), rice.cdf).pvalue > 1e-3
    np.testing.assert_allclose(fades[:, 0], fades[:, 1], atol=1e-3)
    assert abs(np.corrcoef(fades[1:, 0], fades[:-1, 0])[0, 1]) < 0.02


def test_monte_carlo_noise_has_gaussian_tails():
    samples = draw_complex_noise(np.random.default_rng(0), [2_000_000], 2.0).view(np.float32)
    for level in (1, 3, 4):
        tail_count = int(np.sum(samples > level))
        assert stats.binomtest(tail_count, len(samples), special.ndtr(-level)).pvalue > 1e-3


def compute_qpsk_ber(link, snr_db):
    """Craig's integral over the fade power's moment generating function."""

    def evaluate_integrand(angle):
        mgf_argument = 1 / (2 * compute_noise_variance(snr_db) * np.sin(angle) ** 2)
        scatter = 1 / (1 + link.k)
        return np.exp(-mgf_argument * (1 - scatter) / (1 + mgf_argument * scatter)) / (
            1 + mgf_argument * scatter
        )

    return integrate.quad(evaluate_integrand, 0, np.pi / 2)[0] / np.pi


@pytest.mark.parametrize(
    "link", [awgn(), rayleigh(), rayleigh(True), rician(1), rician(7)], ids=str
)
def test_uncoded_qpsk_with_a_known_fade(link):
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (BLOCK_COUNT, 3, 2))
    received = link.transmit_checked(from_iq(signs * 0.5**0.5), 6.0, (3, 4))
    gains = from_iq(link.draw_gains_and_noise(BLOCK_COUNT, 3, (3, 4))[0])
    errors = to_iq(apply_gains(received, gains.conj())) * signs < 0
    assert (
        stats.binomtest(int(errors[:, 2, 0].sum()), BLOCK_COUNT, compute_qpsk_ber(link, 6.0)).pvalue
        > 1e-3
    )


@pytest.mark.parametrize(("ebno_db", "published"), [(0, 0.146), (10, 0.0231), (20, 2.50e-3)])
def test_uncoded_bpsk_on_rayleigh_matches_aff3ct(ebno_db, published):
    count = 300_000
    received = rayleigh().transmit_checked(np.ones((count, 1), np.complex64), ebno_db, (5, 6))
    gains = from_iq(rayleigh().draw_gains_and_noise(count, 1, (5, 6))[0])[:, 0]
    ber = np.mean((received * gains.conj()).real < 0)
    assert ber == pytest.approx(published, abs=3.5 * (published / count) ** 0.5 + published / 100)


@pytest.mark.parametrize("link", [*LINKS, multipath(6)], ids=str)
def test_a_seed_gives_the_same_blocks_from_apply_and_transmit(link):
    blocks = np.tile(BLOCK, (5, 1))
    sent = link.transmit_checked(blocks, 7.0, (1, 2))
    applied = link.apply(tf.constant(to_iq(blocks)), tf.constant(7.0), tf.constant([1, 2]))
    np.testing.assert_allclose(from_iq(applied), sent, atol=1e-5)
    assert not np.allclose(link.transmit_checked(blocks, 7.0, (1, 3)), sent)


def test_apply_compiles_with_xla_and_carries_a_gradient():
    link, iq = Fading(1.0, 2), tf.constant(to_iq(np.tile(BLOCK, (BLOCK_COUNT, 1))))

    @tf.function(jit_compile=True)
    def apply_link(iq, seed):
        with tf.GradientTape() as tape:
            tape.watch(iq)
            received = link.apply(iq, tf.constant(3.0), seed)
        return received, tape.gradient(received, iq)

    received, gradient = apply_link(iq, tf.constant([1, 2]))
    assert_moments(from_iq(received), link.compute_gaussians(BLOCK[None], 3.0))
    np.testing.assert_allclose(np.mean(gradient, 0), 0.5**0.5, atol=0.02)


@pytest.mark.parametrize(
    "parameters",
    [{"k": -1}, {"k": float("nan")}, {"k": "3"}, {"taps": 0}, {"taps": 2.5}, {"per_symbol": 2}],
)
def test_an_invalid_parameter_is_named(parameters):
    with pytest.raises(UserError, match=next(iter(parameters))):
        multipath(**parameters)
