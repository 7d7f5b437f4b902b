"""Each sample's noise as a mixture of Gaussians, whose shapes depend on the transmitted symbols.

Component k turns circular noise n into  offsetₖ + scaleₖ·(√(1 + |βₖ|²)·n + βₖ·n̄).  β stretches the
noise along one direction and keeps its area. This one form covers noise that is signal-dependent,
non-circular, heavy-tailed or multimodal. The weights do not depend on the symbol, so a draw is
differentiable with respect to the symbol.
"""

from typing import Any, NamedTuple

import numpy as np

from e2e_keras.backend import keras, tf

PARAMETER_COUNT = 9  # for each component: a scale, and four complex numbers
OFFSET_INDICES = slice(1, 5)  # of those parameters
MAX_LOG_SCALE = 6.0

Axes = tuple[tf.Tensor, tf.Tensor]  # I and Q


def split_axes(values: tf.Tensor) -> Axes:
    """[..., D] to I and Q [..., L']."""
    return values[..., 0::2], values[..., 1::2]


def join_axes(i: tf.Tensor, q: tf.Tensor) -> tf.Tensor:
    """The inverse of `split_axes`."""
    return tf.reshape(tf.stack([i, q], -1), [*tf.unstack(tf.shape(i))[:-1], 2 * i.shape[-1]])


def multiply_axes(left: Axes, right: Axes) -> Axes:
    return left[0] * right[0] - left[1] * right[1], left[0] * right[1] + left[1] * right[0]


class NoiseComponents(NamedTuple):
    """Each broadcasts to [components, batch, L'], in units of the surrogate's deviation.

    The components come first because a CPU sums far faster over an outer axis than an inner one.
    """

    log_weight: tf.Tensor
    log_scale: tf.Tensor
    offset_i: tf.Tensor
    offset_q: tf.Tensor
    beta_i: tf.Tensor
    beta_q: tf.Tensor

    @classmethod
    def from_outputs(
        cls, shapes: tf.Tensor, log_weight: tf.Tensor, mean: tf.Tensor, active_mask: np.ndarray
    ) -> NoiseComponents:
        """From the `Mixture` layer's outputs, and the received samples' `mean` [batch, D].

        Offsets and stretches each have a fixed part and a part that rotates with the sample's mean.
        Phase noise then has the same parameters for every symbol, and is learned from all of them.
        """
        log_scale, *parts = tf.unstack(tf.transpose(shapes, [3, 2, 0, 1]))
        i, q = split_axes(mean * active_mask)  # so that the fit leaves a constant axis unchanged
        size = tf.math.rsqrt(0.5 + tf.square(i) + tf.square(q))
        direction = (i * size, q * size)
        rotated_parts = (
            *multiply_axes(parts[2:4], direction),
            *multiply_axes(parts[6:8], multiply_axes(direction, direction)),
        )
        pairs = zip(parts[0:2] + parts[4:6], rotated_parts, strict=True)
        offset_i, offset_q, beta_i, beta_q = (fixed + rotated for fixed, rotated in pairs)
        active_i, active_q = split_axes(active_mask)
        return cls(
            tf.transpose(log_weight)[..., None],
            MAX_LOG_SCALE * tf.tanh(log_scale / MAX_LOG_SCALE),
            *(active_i * offset_i, active_q * offset_q),
            *(active_i * active_q * beta_i, active_i * active_q * beta_q),
        )

    def select_components(self, choices: tf.Tensor) -> NoiseComponents:
        """The component that `choices` [..., batch, L'] selects for each sample, in that shape."""
        order = np.arange(self.log_scale.shape[0], dtype=np.float32)[:, None, None]
        one_hot = tf.cast(choices[..., None, :, :] == order, tf.float32)
        return NoiseComponents(*(tf.reduce_sum(one_hot * each, -3) for each in self))

    def transform_axes(self, values: Axes, power: int) -> Axes:
        """With `power` 1, the linear part of the map from circular noise. With −1, its inverse."""
        direct_gain = tf.sqrt(1 + tf.square(self.beta_i) + tf.square(self.beta_q))
        conjugate_term = multiply_axes((self.beta_i, self.beta_q), (values[0], -values[1]))
        scale = tf.exp(power * self.log_scale)
        i, q = (
            scale * (direct_gain * v + power * a)
            for v, a in zip(values, conjugate_term, strict=True)
        )
        return i, q

    def transform_noise(self, noise: tf.Tensor) -> tf.Tensor:
        """Standard normal [..., batch, D] as the noise of the selected components."""
        i, q = self.transform_axes(split_axes(noise), 1)
        return join_axes(i + self.offset_i, q + self.offset_q)

    def whiten_noise(self, noise: tf.Tensor) -> Axes:
        """Noise [batch, D] as the standard normal values that would give it in each component."""
        i, q = split_axes(noise)
        return self.transform_axes((i - self.offset_i, q - self.offset_q), -1)

    def compute_log_joint(self, noise: tf.Tensor, active_mask: np.ndarray) -> tf.Tensor:
        """[components, batch, L']: log p(component, sample) for `noise` [batch, D]."""
        axes = zip(self.whiten_noise(noise), split_axes(active_mask), strict=True)
        return self.log_weight - sum(on * (0.5 * tf.square(n) + self.log_scale) for n, on in axes)

    def compute_variance(self) -> tf.Tensor:
        """[batch, D]: of the whole mixture."""
        ones = tf.ones_like(self.log_scale)
        columns = self.transform_axes((ones, 0 * ones), 1), self.transform_axes((0 * ones, ones), 1)
        axes = zip(*columns, (self.offset_i, self.offset_q), strict=True)
        weight = tf.exp(self.log_weight)
        return join_axes(*(tf.reduce_sum(weight * sum(map(tf.square, each)), 0) for each in axes))


@keras.saving.register_keras_serializable("e2e_keras")
class Mixture(keras.layers.Layer):
    """Hidden features of each sample's symbols, [batch, L', units], to its mixture components.

    It returns shapes [batch, L', components, PARAMETER_COUNT] and log weights [batch, components].
    The class name is part of its weights' path in stored networks.
    """

    def __init__(self, components: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.components = components

    def build(self, shape: tuple) -> None:
        # From a narrow component to a wide and rare one, each off centre in its own direction.
        count, constant = self.components, keras.initializers.Constant
        order, start = np.linspace(0, 1, count), np.zeros((count, PARAMETER_COUNT))
        start[:, 0] = 1.6 * order**2 - 0.6
        start[:, OFFSET_INDICES] = 0.2 * np.cos(
            2.4 * np.arange(count)[:, None] + 1.6 * np.arange(4)
        )
        self.kernel = self.add_weight((shape[-1], *start.shape), "zeros", name="kernel")
        self.bias = self.add_weight(start.shape, constant(start), name="bias")
        self.logits = self.add_weight((count,), constant(-2 * order**3), name="logits")

    def call(self, features: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        log_weight = tf.nn.log_softmax(self.logits)
        is_offset = np.zeros(PARAMETER_COUNT, np.float32)
        is_offset[OFFSET_INDICES] = 1
        # The noise has a mean of zero, so that scaling it does not change the signal.
        kernel, bias = (
            each - is_offset * tf.reduce_sum(tf.exp(log_weight)[:, None] * each, -2, keepdims=True)
            for each in (self.kernel, self.bias)
        )
        flat = tf.reshape(features, [-1, features.shape[2]]) @ tf.reshape(
            kernel, [features.shape[2], -1]
        )
        shapes = tf.reshape(flat + tf.reshape(bias, [-1]), [-1, features.shape[1], *bias.shape])
        return shapes, log_weight + tf.zeros_like(features[:, 0, :1])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"components": self.components}
