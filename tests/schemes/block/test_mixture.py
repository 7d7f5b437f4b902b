"""The noise mixture: its density, draws and detector agree, and it fits non-Gaussian noise."""

import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp

from benchmarks import links
from e2e_keras.backend import tf
from e2e_keras.core.replay_buffer import ReplayBuffer
from e2e_keras.core.units import from_iq, to_iq
from e2e_keras.schemes.block.networks.critic import build_critic
from e2e_keras.schemes.block.networks.detectors import MixtureDetector
from e2e_keras.schemes.block.networks.receiver import Scaling, build_receiver
from e2e_keras.schemes.block.surrogate.layout import NONLINEAR_FEATURES, FilterLayout
from e2e_keras.schemes.block.surrogate.model import BlockSurrogate
from e2e_keras.schemes.block.surrogate.network import SurrogateShape
from e2e_keras.schemes.block.surrogate.simulator import build_simulator

POINTS = np.array([[1], [-0.3 + 0.8j]], np.complex64)


def build_surrogate(rank=0, length=1):
    layout = FilterLayout(length, length, (0,), NONLINEAR_FEATURES)
    return BlockSurrogate(
        SurrogateShape(layout, rank, (True, True) * length, True, None, 4), Scaling(), 0
    )


def build_perturbed_surrogate(rank=0, length=1):
    model, rng = build_surrogate(rank, length), np.random.default_rng(0)
    model.network.set_weights(
        [w + rng.normal(0, 0.05, w.shape) for w in model.network.get_weights()]
    )
    return model


def build_buffer(transmitted, received):
    return ReplayBuffer(
        np.zeros(len(transmitted), np.int32), transmitted, received, np.arange(len(transmitted))
    )


def simulate_outputs(model, transmitted, rng):
    ones = np.ones(len(transmitted), np.float32)
    y = model.predict_distribution(to_iq(transmitted)).simulate_output(
        *model.sample_latents(len(transmitted), rng), ones
    )
    return from_iq(y.numpy().reshape(len(transmitted), -1, 2))


@pytest.mark.parametrize("rank", [0, 1])
def test_the_density_integrates_to_one_and_has_the_moments_of_the_draws(rank):
    model = build_perturbed_surrogate(rank)
    rng = np.random.default_rng(1)
    axis = np.arange(-25, 25, 0.2)
    grid = (axis[:, None] + 1j * axis).reshape(-1, 1).astype(np.complex64)
    transmitted = np.tile(POINTS[:1], (len(grid), 1))
    mass = (
        np.exp(model.compute_log_density(build_buffer(transmitted, grid), rng))
        * 0.2**2
        / (2 * np.pi)
    )
    assert mass.sum() == pytest.approx(1, abs=0.02)
    drawn = to_iq(simulate_outputs(model, transmitted, rng))[:, 0]
    moments = model.predict_moments(to_iq(POINTS[:1]))
    variance = moments.variance[0] + (moments.factors[0] ** 2).sum(0)
    by_density = np.cov(to_iq(grid)[:, 0].T, aweights=mass)
    np.testing.assert_allclose(np.cov(drawn.T), by_density, atol=0.08 * variance.max())
    np.testing.assert_allclose(drawn.var(0), variance, rtol=0.08)
    np.testing.assert_allclose(drawn.mean(0), moments.mean[0], atol=0.04)


def test_the_evidence_under_fading_is_the_integral_over_the_fade():
    model, rng = build_perturbed_surrogate(rank=1, length=4), np.random.default_rng(1)
    bias = model.network.get_layer("filter").bias
    bias.assign_add(np.outer([0, 1, 0], np.ones(8)))  # a strong factor
    transmitted = links.draw_gaussian(rng, 4000, 4).astype(np.complex64)
    blocks = build_buffer(transmitted, simulate_outputs(model, transmitted, rng))
    outputs, y = model.predict_distribution(to_iq(transmitted)), Scaling().apply(blocks.received)
    fades = np.arange(-6, 6, 0.05, dtype=np.float32)[:, None]
    joint = [outputs.compute_log_likelihood(y, np.tile(z, (len(y), 1))) - z**2 / 2 for z in fades]
    exact = logsumexp(joint, 0) + np.log(0.05 / np.sqrt(2 * np.pi))
    assert model.compute_log_density(blocks, rng).mean() == pytest.approx(exact.mean(), abs=0.04)


def test_several_draws_for_an_action_give_the_value_and_gradient_of_its_copies():
    model, rng = build_perturbed_surrogate(rank=1, length=2), np.random.default_rng(1)
    receiver = build_receiver(4, 2, Scaling(), rank=1)
    critic = build_critic(build_simulator(model.network, Scaling()), receiver)
    actions, messages = tf.constant(to_iq(links.draw_gaussian(rng, 3, 2))), tf.constant([2, 0, 3])
    draws = [*map(tf.constant, model.sample_latents(15, rng)), tf.ones(15)]
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(actions)
        shared = critic([messages, actions, *draws, tf.zeros(3)])
        copies = [tf.tile(messages, [5]), tf.tile(actions, [5, 1, 1])]
        separate = tf.reduce_mean(tf.reshape(critic([*copies, *draws, tf.zeros(15)]), [5, 3]), 0)
    np.testing.assert_allclose(shared, separate, atol=1e-4)
    gradients = [tape.gradient(value, actions).numpy() for value in (shared, separate)]
    assert np.abs(gradients[0] - gradients[1]).max() < 1e-3 * np.abs(gradients[0]).max()


def test_the_matched_detector_is_the_models_likelihood():
    model, rng = build_perturbed_surrogate(), np.random.default_rng(1)
    received = links.draw_gaussian(rng, 50, 1).astype(np.complex64)
    densities = [
        model.compute_log_density(build_buffer(np.tile(p, (50, 1)), received), rng) for p in POINTS
    ]
    detector = MixtureDetector(2, 4)
    detector.match_mixtures(model.predict_mixtures(POINTS))
    logits = detector(to_iq(received)[:, 0])
    np.testing.assert_allclose(log_softmax(logits, 1), log_softmax(densities, 0).T, atol=1e-3)


def test_the_mixture_fits_bimodal_heavy_tailed_noise_that_rotates_with_the_symbol():
    def link(x, rng):
        tangential = 0.5j * x * rng.choice([-1, 1], x.shape)
        return (
            x
            + tangential
            + np.where(rng.random(x.shape) < 0.05, 2, 0.15) * links.draw_gaussian(rng, *x.shape)
        )

    def measure_statistics(received, transmitted):
        """The spread along the symbol, and the fractions between the modes and far outside them."""
        noise = (received - transmitted) / transmitted
        return np.median(abs(noise.real)), np.mean(abs(noise.imag) < 0.2), np.mean(abs(noise) > 1.5)

    model, rng = build_surrogate(), np.random.default_rng(0)
    transmitted = np.exp(2j * np.pi * rng.random((30_000, 1))).astype(np.complex64)
    taps = np.zeros(model.network.get_layer("filter").taps.shape)
    taps[:2, 0, 0] = np.eye(2)
    model.network.get_layer("filter").taps.assign(taps)
    model.refit_weights(build_buffer(transmitted, link(transmitted, rng)), rng, pass_count=10)
    real = measure_statistics(link(transmitted, rng), transmitted)
    modelled = measure_statistics(simulate_outputs(model, transmitted, rng), transmitted)
    assert modelled[0] == pytest.approx(real[0], rel=0.2)
    assert modelled[1] < 0.05  # a Gaussian of the same power has 0.27
    assert modelled[2] == pytest.approx(real[2], rel=0.3)


def test_a_real_link_stays_real():
    shape = SurrogateShape(
        FilterLayout(1, 1, (0,), NONLINEAR_FEATURES), 0, (True, False), True, None, 4
    )
    model, rng = BlockSurrogate(shape, Scaling(), 0), np.random.default_rng(0)
    transmitted = links.draw_gaussian(rng, 2000, 1).astype(np.complex64)
    model.refit_weights(
        build_buffer(transmitted, abs(links.add_noise(transmitted, 10, rng)) ** 2 + 0j),
        rng,
        pass_count=1,
    )
    assert not simulate_outputs(model, transmitted, rng).imag.any()
