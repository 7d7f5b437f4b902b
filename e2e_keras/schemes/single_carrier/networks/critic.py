"""The critic of a frame. For each message, with a the symbols of its neighbourhood:

    Q(s, a) = reward on a frame drawn from the surrogate + V(s) + trust·w(s)·(a − μ(s))

As for short blocks, V and w are fitted to Bellman targets from real frames.
"""

from typing import Any, NamedTuple

from e2e_keras.backend import keras, tf
from e2e_keras.models.layers import ConfiguredLayer
from e2e_keras.models.rewards import compute_bit_reward


class FrameCriticInputs(NamedTuple):
    """The critic's inputs after the messages and the actions."""

    gains: tf.Tensor  # [batch, 1, branches, 2]
    noise: tf.Tensor  # [batch, 1 + symbols, branches, 2]
    exploration: tf.Tensor  # [batch, L, 2]: a − μ(s)


@keras.saving.register_keras_serializable("e2e_keras")
class BitReward(keras.layers.Layer):
    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        return compute_bit_reward(*inputs)

    def compute_output_spec(self, inputs: list) -> keras.KerasTensor:
        return keras.KerasTensor(inputs[1].shape)


@keras.saving.register_keras_serializable("e2e_keras")
class FrameResidual(ConfiguredLayer):
    """Messages, actions and exploration to V(s) + w(s)·exploration, [batch, frame].

    Its gradient with respect to the actions is `trust`·w(s).
    """

    def __init__(self, messages: int, uses: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.messages, self.uses = messages, uses
        self.value = self.add_weight((messages,), "zeros", name="value")
        self.slope = self.add_weight((messages, 2 * uses), "zeros", name="slope")
        self.trust = self.add_weight((), "zeros", trainable=False, name="trust")

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        messages, actions, exploration = inputs
        displacement = exploration + self.trust * (actions - tf.stop_gradient(actions))
        frame = messages.shape[1]
        displacement = tf.reshape(displacement[:, -frame * self.uses :], [-1, frame, 2 * self.uses])
        linear_term = tf.reduce_sum(tf.gather(self.slope.value, messages) * displacement, -1)
        return tf.gather(self.value.value, messages) + linear_term

    def compute_output_spec(self, inputs: list) -> keras.KerasTensor:
        return keras.KerasTensor(inputs[0].shape)


def build_critic(simulator: keras.Model, receiver: keras.Model, uses: int) -> keras.Model:
    """[messages, actions, *Draws] to Q [batch, frame]. Its loss trains only the residual layer."""
    _, frame, bits = receiver.output_shape
    messages = keras.Input((frame,), dtype="int32", name="messages")
    actions, *latents = (keras.Input(each.shape[1:], name=each.name) for each in simulator.inputs)
    exploration = keras.Input(actions.shape[1:], name="exploration")
    expected = BitReward()([receiver(simulator([actions, *latents])), messages])
    residual = FrameResidual(2**bits, uses, name="residual")([messages, actions, exploration])
    value = keras.layers.Add()([expected, residual])
    return keras.Model([messages, actions, *latents, exploration], value, name="critic")
