"""The trainable table of symbols that every learned transmitter starts from."""

from typing import Any

import numpy as np

from e2e_keras.backend import keras, tf
from e2e_keras.core.seeds import create_generator
from e2e_keras.core.units import Blocks, from_iq, to_iq
from e2e_keras.models.layers import ConfiguredLayer
from e2e_keras.models.pair import find_layer
from e2e_keras.models.power import add_pilots, clip_peaks, compute_energy_per_use, normalise_energy
from e2e_keras.settings import Settings


@keras.saving.register_keras_serializable("e2e_keras")
class UnitInterval(keras.constraints.Constraint):
    def __call__(self, weight: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(weight, 0.0, 1.0)


@keras.saving.register_keras_serializable("e2e_keras")
class Codebook(ConfiguredLayer):
    """A trainable table: int32 messages [batch] to blocks [batch, pilots + uses, 2].

    Direction and level are separate weights, so that a codeword at full energy still has a
    gradient towards backing off, which a saturating amplifier needs.
    """

    def __init__(
        self, messages: int, uses: int, pilots: int, power: str, peak: float | None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.messages, self.uses, self.pilots = messages, uses, pilots
        self.power, self.peak = power, peak
        self.direction = self.add_weight((messages, uses, 2), "zeros", name="direction")
        level_count = messages if power == "block" else 1
        self.level = self.add_weight(
            (level_count, 1, 1), "ones", constraint=UnitInterval(), name="level"
        )

    def call(self, messages: tf.Tensor) -> tf.Tensor:
        symbols = normalise_energy(self.direction.value, self.power) * self.level.value
        return tf.gather(add_pilots(clip_peaks(symbols, self.peak), self.pilots), messages)

    def compute_output_shape(self, shape: tuple) -> tuple:
        return (*shape, self.pilots + self.uses, 2)

    def compute_output_spec(self, messages: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(self.compute_output_shape(messages.shape))


def draw_random_symbols(settings: Settings, purpose: str) -> Blocks:
    """Gaussian codewords [M, uses], each scaled to unit energy per use."""
    shape = (settings.message_count, settings.uses, 2)
    symbols = from_iq(create_generator(settings.seed, purpose).standard_normal(shape))
    symbols /= np.sqrt(np.mean(np.abs(symbols) ** 2, axis=1, keepdims=True))
    return symbols


def set_symbols(transmitter: keras.Model, symbols: Blocks) -> None:
    """Make the transmitter send `symbols` [M, uses], scaled down where they exceed a limit."""
    table = find_layer(transmitter, Codebook)
    iq = to_iq(symbols)
    table.direction.assign(normalise_energy(iq, table.power))
    table.level.assign(np.sqrt(np.minimum(compute_energy_per_use(iq, table.power), 1)))


def compute_codebook(transmitter: keras.Model, bits: int) -> Blocks:
    """complex64 [M, L]: the block that any transmitter sends for each message."""
    return from_iq(transmitter(np.arange(2**bits, dtype=np.int32), training=False))
