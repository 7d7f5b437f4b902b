"""The final receiver: calibrated at the link's true noise level, and robust to other SNRs."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from e2e_keras.backend import keras
from e2e_keras.core.replay_buffer import ReplayBuffer
from e2e_keras.core.units import to_iq
from e2e_keras.models.pair import find_layer
from e2e_keras.schemes.block.networks.detectors import NoiseAdaptiveSubspace, Subspace
from e2e_keras.schemes.block.networks.receiver import Projection
from e2e_keras.schemes.block.training import tuning
from e2e_keras.schemes.block.training.modem import TrainableModem
from e2e_keras.schemes.block.training.simulator import BlockSimulator

MAX_LOGIT_COUNT = 2**22  # in memory at once


class ReceiverCalibration(NamedTuple):
    """How the final receiver differs from the one used in training."""

    logit_scale: float = 1.0
    noise_dimensions: int = 0  # real ones, from which the noise is estimated; 0 for no estimate


def build_final_receiver(
    modem: TrainableModem, calibration: ReceiverCalibration, projection: Projection | None = None
) -> keras.Model:
    trained = modem.networks.receiver
    if calibration == ReceiverCalibration() and projection is None:
        return trained
    receiver = modem.build_receiver(
        projection=projection,
        logit_scale=calibration.logit_scale,
        noise_freedom=calibration.noise_dimensions,
    )
    weights = {layer.name: layer.get_weights() for layer in trained.layers}
    for layer in receiver.layers:
        if isinstance(layer, NoiseAdaptiveSubspace):
            layer.copy_subspace(find_layer(trained, Subspace))
        elif layer.weights and layer.name in weights:
            layer.set_weights(weights[layer.name])
    return receiver


def calibrate_receiver(
    modem: TrainableModem,
    simulator: BlockSimulator,
    held_out: ReplayBuffer | None,
    rng: np.random.Generator,
) -> ReceiverCalibration:
    """Calibrate on held-out real blocks, and on simulated ones, which matter if those are few.

    `held_out` is None if the surrogate is exact. The logits are then true log-likelihoods already.
    """
    message_count, shape = modem.settings.message_count, modem.surrogate.shape
    count = min(MAX_LOGIT_COUNT // message_count, 4 * tuning.TEST_BLOCK_COUNT)  # a power of two
    messages = np.arange(count, dtype=np.int32) % message_count
    draws = simulator.sample_latents(count, rng)
    received = simulator.simulate_output(to_iq(modem.codebook)[:count], draws).numpy()
    weights = np.full(count, tuning.SURROGATE_BLOCK_WEIGHT / count)
    if held_out is not None:
        real = held_out.select_evenly(count)
        messages = np.concatenate([messages, real.messages])
        received = np.concatenate([received, to_iq(real.received)])
        weights = np.append(weights, np.ones(len(real)))

    def fit_logit_scale(noise_dimensions: int) -> tuple[ReceiverCalibration, float]:
        unscaled = ReceiverCalibration(1.0, noise_dimensions)
        logits = build_final_receiver(modem, unscaled)(received).numpy()

        def compute_cross_entropy(log_scale: float) -> float:
            log_probabilities = log_softmax(np.float32(np.exp(log_scale)) * logits, 1)
            rewards = np.take_along_axis(log_probabilities, messages[:, None], 1)[:, 0]
            return float(-np.average(rewards, weights=weights))

        if held_out is None:
            return unscaled, compute_cross_entropy(0.0)
        bounds, options = np.log(tuning.LOGIT_SCALE_RANGE), {"xatol": 0.01}
        fit = minimize_scalar(
            compute_cross_entropy, bounds=bounds, method="bounded", options=options
        )
        return ReceiverCalibration(float(np.exp(fit.x)), noise_dimensions), fit.fun

    fixed_noise, fixed_loss = fit_logit_scale(0)
    dimensions = int(modem.surrogate.active_mask.sum()) - shape.rank
    if modem.component_count or shape.quantiser or dimensions < tuning.MIN_NOISE_DIMENSIONS:
        return fixed_noise
    estimated_noise, loss = fit_logit_scale(dimensions)
    is_loss_acceptable = loss < tuning.MAX_NOISE_ESTIMATION_COST * fixed_loss + 1e-4
    return estimated_noise if is_loss_acceptable else fixed_noise
