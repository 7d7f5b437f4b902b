"""Frame models with random weights, which between them have every layer and every topology."""

from functools import cache

import numpy as np

from e2e_keras.channels.noise import draw_complex_noise
from e2e_keras.core.units import build_bit_table
from e2e_keras.models.pair import find_layer
from e2e_keras.schemes.single_carrier.modems.learned import LearnedFrameTransceiver
from e2e_keras.schemes.single_carrier.networks.profile import ChannelProfile
from e2e_keras.schemes.single_carrier.networks.receiver import Demapper, build_full_receiver
from e2e_keras.schemes.single_carrier.networks.transmitter import (
    build_transmitter,
    calibrate_energy,
)
from e2e_keras.settings import Settings
from e2e_keras.transceivers.base import Transceiver

KINDS = {
    # A long memory, two samples per symbol, Q ignored, and a first message that is never received.
    "echoes": (
        Settings(bits=1, uses=1, pilots=0, frame=40, power="block", peak_db=1.0),
        ChannelProfile(
            (81,), 2, delay=-1, memory=32, ignores_q=True, offset=(30.0, -10.0), scale=20.0
        ),
    ),
    # Two fading antennas, a range of SNRs, and a last message that is never received.
    "antennas": (
        Settings(bits=3, uses=2, pilots=2, frame=24, snr_db=(0, 10)),
        ChannelProfile((2, 50), 2, delay=1, memory=1, fades=True),
    ),
    # Too many logits to hold at once, and messages that do not fill whole tiles.
    "wide": (Settings(bits=12, uses=3, pilots=0, frame=150), ChannelProfile((450,), 1)),
}


def build_perturbed_modem(settings, profile):
    """Every weight is perturbed, so that zero-initialised layers affect the output."""
    transmitter = build_transmitter(settings, profile, settings.frame)
    receiver = build_full_receiver(settings, profile)
    rng = np.random.default_rng(0)
    for weight in (*transmitter.trainable_weights, *receiver.trainable_weights):
        weight.assign_add(rng.normal(0, 0.1, weight.shape))
    centres = find_layer(receiver, Demapper).centres
    labels, axes = build_bit_table(settings.bits) - 0.5, (settings.bits, centres.shape[1])
    centres.assign(rng.normal(0, 0.3, centres.shape) + labels @ rng.normal(0, 0.4, axes))
    calibrate_energy(transmitter)
    return LearnedFrameTransceiver(transmitter, receiver)


@cache
def get_frame_modem(kind):
    return build_perturbed_modem(*KINDS[kind])


def draw_traffic(modem: Transceiver, block_count):
    """Messages [blocks, frame], and noise [blocks, *output_shape] at the receiver's level."""
    rng, level = np.random.default_rng(1), modem.input_level
    messages = rng.integers(2**modem.bits, size=(block_count, modem.frame), dtype=np.int32)
    noise = level.mean + level.std * draw_complex_noise(rng, (block_count, *modem.output_shape))
    return messages, noise.astype(np.complex64)
