"""The networks of Zhang and Van Huynh's Figure 3, and a critic, which they do not describe."""

from e2e_keras.backend import keras, tf
from e2e_keras.schemes.block.networks.receiver import Scaling, create_initializer
from e2e_keras.schemes.block.reference.networks.layers import (
    HIDDEN_UNITS,
    NormalisedLookup,
    OneHotRows,
    build_scaled_input,
)
from e2e_keras.settings import Settings

RECEIVER_FILTERS = 128
CRITIC_GAIN = 20.0  # lets Q reach the size of the rewards at the paper's small learning rate


@keras.saving.register_keras_serializable("e2e_keras")
class BlockConv1D(keras.layers.Conv1D):
    """A Conv1D of width 1 on [batch, 1, channels]: a block is one step, its values the channels.

    It is computed as a matrix product, which XLA trains far faster than a convolution.
    """

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return self.activation(inputs[:, 0] @ self.kernel[0] + self.bias)[:, None]


def _build_conv(filters: int, activation: str | None, seed: int, name: str) -> BlockConv1D:
    return BlockConv1D(
        filters,
        1,
        activation=activation,
        kernel_initializer=create_initializer(seed, name),
        name=name,
    )


def build_transmitter(settings: Settings) -> keras.Model:
    """int32 messages [batch] to float32 [batch, L, 2]: Conv1D, batch norm, ELU, Conv1D, L2 norm."""
    messages = keras.Input((), dtype="int32", name="messages")
    hidden = OneHotRows(settings.message_count, HIDDEN_UNITS, settings.seed, name="hidden")(
        messages
    )
    hidden = keras.layers.Activation("elu")(keras.layers.BatchNormalization()(hidden))
    rows = _build_conv(2 * settings.uses, None, settings.seed, "symbols")(hidden)
    return keras.Model(
        messages, NormalisedLookup.from_settings(settings)([rows, messages]), name="transmitter"
    )


def build_receiver(settings: Settings, length: int, scaling: Scaling) -> keras.Model:
    """float32 [batch, length, 2] to logits [batch, M]: three Conv1D layers on y and ĥ.

    ĥ is the mean of the samples at the pilots' indices. Without pilots there is only y.
    """
    layers, seed = keras.layers, settings.seed
    iq, samples = build_scaled_input(length, scaling)
    features = layers.Flatten()(samples)
    if settings.pilots:
        pilots = layers.Cropping1D((0, max(length - settings.pilots, 0)))(samples)
        features = layers.Concatenate()([features, layers.GlobalAveragePooling1D()(pilots)])
    hidden = layers.Reshape((1, features.shape[1]))(features)
    for name in ("first", "second"):
        hidden = _build_conv(RECEIVER_FILTERS, "elu", seed, name)(hidden)
    logits = layers.Flatten()(_build_conv(settings.message_count, None, seed, "logits")(hidden))
    return keras.Model(iq, logits, name="receiver")


def build_critic(settings: Settings) -> keras.Model:
    """Messages [batch] and blocks [batch, L, 2] to Q(s, a) = V(s) + w(s)·a, [batch].

    Each message has its own slope. A dense critic gives them all much the same one, from which the
    actor learns nothing.
    """
    layers = keras.layers
    messages = keras.Input((), dtype="int32", name="messages")
    actions = keras.Input((settings.length, 2), name="actions")
    level = layers.Embedding(settings.message_count, 1, "zeros", name="level")(messages)
    slope = layers.Embedding(settings.message_count, 2 * settings.length, "zeros", name="slope")(
        messages
    )
    value = layers.Add()([level, layers.Dot(1)([slope, layers.Flatten()(actions)])])
    value = layers.Reshape(())(layers.Rescaling(CRITIC_GAIN)(value))
    return keras.Model([messages, actions], value, name="critic")
