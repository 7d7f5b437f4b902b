"""Layers that the two published transceivers share.

Their transmitters are computed on all M messages at once and then looked up. That is cheaper than
a batch of one-hot vectors, and makes the average power exact whatever the batch holds.
"""

from typing import Any

from e2e_keras.backend import keras, tf
from e2e_keras.models.layers import ConfiguredLayer
from e2e_keras.models.power import add_pilots, clip_peaks, normalise_energy
from e2e_keras.schemes.block.networks.receiver import Scaling, create_initializer
from e2e_keras.settings import Settings

HIDDEN_UNITS = 256  # both papers use M units, at M = 256; a fixed width keeps the cost linear in M


@keras.saving.register_keras_serializable("e2e_keras")
class OneHotRows(ConfiguredLayer):
    """[M, 1, units]: what a Dense or width-1 Conv1D layer gives for each one-hot message."""

    def __init__(self, messages: int, units: int, seed: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.messages, self.units, self.seed = messages, units, seed
        self.kernel = self.add_weight(
            (messages, units), create_initializer(seed, "one_hot"), name="kernel"
        )
        self.bias = self.add_weight((units,), "zeros", name="bias")

    def call(self, _: tf.Tensor) -> tf.Tensor:
        return (self.kernel + self.bias)[:, None]


@keras.saving.register_keras_serializable("e2e_keras")
class NormalisedLookup(ConfiguredLayer):
    """Rows [M, 1, 2·uses] and messages [batch] to L2-normalised blocks [batch, L, 2]."""

    def __init__(self, pilots: int, power: str, peak: float | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pilots, self.power, self.peak = pilots, power, peak

    @classmethod
    def from_settings(cls, settings: Settings) -> NormalisedLookup:
        return cls(settings.pilots, settings.power, settings.peak_amplitude, name="normalise")

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        rows, messages = inputs
        symbols = normalise_energy(tf.reshape(rows, (rows.shape[0], -1, 2)), self.power)
        return tf.gather(add_pilots(clip_peaks(symbols, self.peak), self.pilots), messages)


@keras.saving.register_keras_serializable("e2e_keras")
class Equalise(keras.layers.Layer):
    """Samples y [batch, L', 2] and an estimate h [batch, 2] to y·h*/(|h|² + REGULARISATION)."""

    REGULARISATION = 0.25  # limits the noise gain in a deep fade

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        samples, estimate = inputs
        tap = estimate / (
            tf.reduce_sum(tf.square(estimate), 1, keepdims=True) + self.REGULARISATION
        )
        real, imag = tf.unstack(samples, axis=2)
        cosine, sine = tap[:, :1], tap[:, 1:]
        return tf.stack([real * cosine + imag * sine, imag * cosine - real * sine], 2)


def build_scaled_input(
    length: int, scaling: Scaling
) -> tuple[keras.KerasTensor, keras.KerasTensor]:
    """A receiver's input [batch, length, 2], and the same with the link's gain removed.

    The offset stays: on a Rician link it is part of the pilot.
    """
    iq = keras.Input((length, 2), name="iq")
    amplitude = (scaling.scale**2 + abs(scaling.offset) ** 2 / 2) ** 0.5
    return iq, keras.layers.Rescaling(1 / amplitude, name="scaling")(iq)
