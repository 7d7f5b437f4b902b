"""The critic that contains the surrogate.

    Q(s, a) = reward on a block drawn from the surrogate + V(s) + trust·w(s)·(a − anchor(s))

The first term gives a precise gradient from few transmissions. V and w are fitted to Bellman
targets from real blocks, so they correct the surrogate's errors. `trust`, from 0 to 1, is the
fraction of w that held-out blocks confirm.
"""

from typing import Any, NamedTuple

from e2e_keras.backend import keras, tf
from e2e_keras.models.layers import ConfiguredLayer
from e2e_keras.models.rewards import compute_reward

TRUST_RADIUS = 0.4  # per axis: the fitted slope is attenuated beyond this distance from the anchor


class BlockCriticInputs(NamedTuple):
    """The critic's inputs after the message and the action. Each action may have several draws."""

    z: tf.Tensor  # [repeats·batch, rank]
    noise: tf.Tensor  # [repeats·batch, D]
    noise_scale: tf.Tensor  # [repeats·batch]: multiplies the noise
    trust: tf.Tensor  # [batch]: multiplies the measured slope


def split_repeats(draws: tf.Tensor, blocks: tf.Tensor) -> tf.Tensor:
    """`draws` [repeats·batch, ...] as [repeats, batch, ...], for `blocks` [batch, ...]."""
    batch = tf.shape(blocks)[0]
    return tf.reshape(draws, [tf.shape(draws)[0] // batch, batch, *draws.shape[1:]])


@keras.saving.register_keras_serializable("e2e_keras")
class Reward(keras.layers.Layer):
    """Logits, messages [batch] and `Draw`'s score to each message's mean reward over its draws.

    The score only adds a gradient.
    """

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        logits, messages, score = inputs
        rewards = compute_reward(logits, tf.tile(messages, tf.shape(score) // tf.shape(messages)))
        advantage = tf.stop_gradient(rewards - tf.reduce_mean(rewards))
        rewards += advantage * (score - tf.stop_gradient(score))
        return tf.reduce_mean(split_repeats(rewards, messages), 0)


@keras.saving.register_keras_serializable("e2e_keras")
class Residual(ConfiguredLayer):
    """Messages, actions and trust to V(s) + trust·w(s)·(a − anchor(s)), [batch]."""

    def __init__(self, messages: int, length: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.messages, self.length = messages, length
        shape = (messages, length, 2)
        self.value = self.add_weight((messages,), "zeros", name="value")
        self.slope = self.add_weight(shape, "zeros", name="slope")
        self.anchor = self.add_weight(shape, "zeros", trainable=False, name="anchor")

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        messages, actions, trust = inputs
        displacement = actions - tf.gather(self.anchor.value, messages)
        mean_square = tf.reduce_mean(tf.square(displacement), [1, 2])
        attenuation = tf.math.rsqrt(1 + mean_square / TRUST_RADIUS**2)
        linear_term = tf.reduce_sum(tf.gather(self.slope.value, messages) * displacement, [1, 2])
        return tf.gather(self.value.value, messages) + trust * attenuation * linear_term


def build_critic(
    simulator: keras.Model, receiver: keras.Model, simulates: bool = True
) -> keras.Model:
    """[messages, actions, *Draws] to Q [batch]. The critic's loss trains only its "residual" layer.

    Without `simulates` that layer is all of Q, as in plain DDPG with a linear critic.
    """
    messages, trust = keras.Input((), dtype="int32", name="message"), keras.Input((), name="trust")
    actions, *draws = (keras.Input(each.shape[1:], name=each.name) for each in simulator.inputs)
    received, score = simulator([actions, *draws])
    expected = Reward()([receiver(received), messages, score])
    residual = Residual(receiver.output_shape[1], actions.shape[1], name="residual")
    value = residual([messages, actions, trust])
    value = keras.layers.Add()(
        [expected if simulates else 0 * keras.ops.stop_gradient(expected), value]
    )
    return keras.Model([messages, actions, *draws, trust], value, name="critic")
