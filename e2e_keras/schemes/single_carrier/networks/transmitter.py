"""A frame's transmitter, which is DDPG's actor: a table, then a precoder with memory."""

from typing import Any

import numpy as np

from e2e_keras.backend import keras, tf
from e2e_keras.core import seeds
from e2e_keras.core.units import Blocks, Messages, from_iq
from e2e_keras.models.codebook import Codebook
from e2e_keras.models.layers import ConfiguredLayer, build_zero_init_dense
from e2e_keras.models.pair import find_layer
from e2e_keras.models.power import add_pilots, clip_peaks, compute_energy_per_use
from e2e_keras.schemes.single_carrier.networks.layers import Neighbours, apply_gate, build_dense
from e2e_keras.schemes.single_carrier.networks.profile import ChannelProfile
from e2e_keras.settings import Settings

MAX_PRECODER_USES, PRECODER_UNITS = 4, 64
CALIBRATION_MESSAGE_COUNT, SAMPLE_MESSAGE_COUNT = 2**18, 2**12
ENERGY_MARGIN = 1.001  # about the error of a mean energy measured on that many messages


@keras.saving.register_keras_serializable("e2e_keras")
class PowerLimits(ConfiguredLayer):
    """Symbols [batch, frame·uses, 2] to blocks [batch, L, 2] that may be sent. Never amplifies.

    The mean energy is that of the batch in training. Otherwise it is the stored `energy`, so that
    no block depends on another.
    """

    def __init__(self, pilots: int, power: str, peak: float | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pilots, self.power, self.peak = pilots, power, peak
        self.energy = self.add_weight((), "ones", trainable=False, name="energy")

    def call(self, symbols: tf.Tensor, training: bool = False) -> tf.Tensor:
        measured = training or self.power == "block"
        energy = compute_energy_per_use(symbols, self.power) if measured else self.energy
        symbols *= tf.math.rsqrt(tf.maximum(energy, 1.0))
        return add_pilots(clip_peaks(symbols, self.peak), self.pilots)

    def compute_output_shape(self, shape: tuple) -> tuple:
        return shape[0], self.pilots + shape[1], 2


def build_transmitter(settings: Settings, profile: ChannelProfile, frame: int) -> keras.Model:
    """int32 messages [batch, frame] to float32 [batch, pilots + frame·uses, 2].

    No weight depends on `frame`, so weights trained on a segment apply to the full frame.
    """
    messages = keras.Input((frame,), dtype="int32", name="messages")
    table = Codebook(settings.message_count, settings.uses, 0, "average", None, name="table")
    rows = keras.layers.Reshape((frame, 2 * settings.uses))(table(messages))
    if half_window := profile.compute_half_window(MAX_PRECODER_USES, settings.uses):
        hidden = window = Neighbours(half_window)(rows)
        seed = seeds.derive_seed(settings.seed, "precoder")[0]
        for name in ("first", "second"):
            hidden = apply_gate(
                build_dense(PRECODER_UNITS, name, seed)(hidden), window, f"{name}_gate", seed
            )
        paths = [build_zero_init_dense(rows.shape[-1], "linear")(window)]
        paths += [build_zero_init_dense(rows.shape[-1], "correction")(hidden)]
        rows = keras.layers.Add()([rows, *paths])
    symbols = keras.layers.Reshape((frame * settings.uses, 2))(rows)
    if profile.ignores_q:
        symbols = keras.layers.Rescaling([1.0, 0.0])(symbols)
    blocks = PowerLimits(settings.pilots, settings.power, settings.peak_amplitude, name="limits")(
        symbols
    )
    return keras.Model(messages, blocks, name="transmitter")


def sample_frames(transmitter: keras.Model) -> Blocks:
    """complex64 [batch, L]: a few frames in which all messages are about equally common."""
    return from_iq(transmitter(_draw_balanced_messages(transmitter, SAMPLE_MESSAGE_COUNT)))


def calibrate_energy(transmitter: keras.Model, centred: bool = False) -> None:
    """Store the mean energy that the precoder gives to equally likely messages.

    If `centred`, their mean is first moved to zero, since it would be a line in the spectrum.
    """
    if not any(isinstance(layer, Neighbours) for layer in transmitter.layers):
        return  # a table alone meets the limit exactly
    limits = find_layer(transmitter, PowerLimits)
    unlimited = keras.Model(transmitter.input, limits.input)
    parts = np.array_split(_draw_balanced_messages(transmitter, CALIBRATION_MESSAGE_COUNT), 16)
    symbols = np.concatenate([unlimited(part) for part in parts if len(part)])
    if centred:
        bias = transmitter.get_layer("linear").bias
        symbols = symbols.reshape(-1, bias.shape[0])
        mean = symbols.mean(0, float)
        bias.assign_sub(mean.astype(np.float32))
        symbols = symbols - mean
    limits.energy.assign(2 * np.square(symbols).mean(dtype=float) * ENERGY_MARGIN)


def _draw_balanced_messages(transmitter: keras.Model, count: int) -> Messages:
    frame, messages = transmitter.input_shape[1], find_layer(transmitter, Codebook).messages
    balanced = np.arange(max(count // frame, 1) * frame, dtype=np.int32) % messages
    return seeds.create_generator(0, "even").permutation(balanced).reshape(-1, frame)
