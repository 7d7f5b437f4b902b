"""Layers that turn a standardised block into one logit per message, from a model of its noise."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from e2e_keras.backend import keras, tf
from e2e_keras.core.gaussian import Gaussians
from e2e_keras.models.layers import ConfiguredLayer, register_layer

# The range of the estimated noise variance, relative to that of training.
NOISE_RATIO_RANGE = (1e-3, 4.0)
NOISE_ESTIMATE_PENALTY_NATS = 3.0  # the log-likelihood penalty for using the estimated noise level


class FoldedDetector(NamedTuple):
    """logits = y·linear + y²·quadratic + bias + Σᵣ (y·projection[r])², for y [batch, D]."""

    linear: tf.Tensor  # [D, M]
    quadratic: tf.Tensor | None  # [D, M]
    projection: tf.Tensor  # [rank, D, M]
    bias: tf.Tensor  # [M]

    def compute_logits(self, y: tf.Tensor) -> tf.Tensor:
        logits = y @ self.linear + self.bias
        if self.quadratic is not None:
            logits += tf.square(y) @ self.quadratic
        for index in range(self.projection.shape[0]):
            logits += tf.square(y @ self.projection[index])
        return logits


@keras.saving.register_keras_serializable("e2e_keras")
class Subspace(ConfiguredLayer):
    """[batch, D] to logits [batch, M]: each message's Gaussian log density, up to a constant.

    With u = gain·(y − centre), a message's logit is (|basis·u|² − |u|²)/2 + bias. This holds the
    optimal detector for noise plus fading of `rank` real dimensions. With `own_noise` each message
    has its own gains, for links whose noise depends on what was sent.
    """

    def __init__(
        self, messages: int, rank: int, own_noise: bool, seed: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.messages, self.rank, self.own_noise, self.seed = messages, rank, own_noise, seed

    def build(self, shape: tuple) -> None:
        size = shape[-1]
        initializer = keras.initializers.RandomNormal(stddev=0.3 / size**0.5, seed=self.seed)
        self.centre = self.add_weight((size, self.messages), "zeros", name="centre")
        self.basis = self.add_weight((self.rank, size, self.messages), initializer, name="basis")
        gains = (size, self.messages if self.own_noise else 1)
        self.log_gain = self.add_weight(gains, "zeros", name="log_gain")
        self.bias = self.add_weight((self.messages,), "zeros", name="bias")

    def fold_weights(self) -> FoldedDetector:
        """The weights as plain matrices. Training is far better conditioned on the originals."""
        gain = tf.exp(self.log_gain)
        centre = gain * self.centre
        shift = tf.reduce_sum(self.basis * centre, 1, keepdims=True)
        residual_centre = centre - tf.reduce_sum(shift * self.basis, 0)
        return FoldedDetector(
            linear=gain * residual_centre,
            quadratic=-0.5 * tf.square(gain) if self.own_noise else None,
            projection=0.5**0.5 * gain * self.basis,
            bias=self.bias - 0.5 * tf.reduce_sum(centre * residual_centre, 0),
        )

    def call(self, y: tf.Tensor) -> tf.Tensor:
        return self.fold_weights().compute_logits(y)

    def compute_output_shape(self, shape: tuple) -> tuple:
        return (shape[0], self.messages)

    def match_gaussians(self, gaussians: Gaussians) -> None:
        """Set the weights to the maximum-likelihood detector for one Gaussian per message."""
        log_gain = -0.5 * np.log(gaussians.variance.T)
        self.centre.assign(gaussians.mean.T)
        self.basis.assign(gaussians.basis.transpose(1, 2, 0))
        self.log_gain.assign(log_gain if self.own_noise else log_gain[:, :1])
        self.bias.assign(gaussians.log_peak - gaussians.log_peak.mean())


@register_layer("NoiseJudgingSubspace")
class NoiseAdaptiveSubspace(ConfiguredLayer):
    """A `Subspace` that also estimates the noise from each block, so that it works at other SNRs.

    The part of a block outside a message's fading subspace is pure noise, in `freedom` real
    dimensions. The message is scored at the training noise level or at the level of this residual,
    whichever is more likely.
    """

    def __init__(
        self, messages: int, rank: int, own_noise: bool, freedom: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.messages, self.rank, self.own_noise, self.freedom = messages, rank, own_noise, freedom

    def build(self, shape: tuple) -> None:
        size, messages = shape[-1], self.messages

        def add_zeros(name: str, *shape: int) -> keras.Variable:
            return self.add_weight(shape, "zeros", name=name)

        # For whitened noise u: |u|² = y²·quadratic + y·linear + constant, and its part along each
        # direction of the subspace is y·projection + shift.
        self.quadratic = add_zeros("quadratic", size, messages if self.own_noise else 1)
        self.linear = add_zeros("linear", size, messages)
        self.constant = add_zeros("constant", messages)
        self.projection = add_zeros("projection", self.rank, size, messages)
        self.shift, self.cost = (add_zeros(name, self.rank, messages) for name in ("shift", "cost"))
        self.bias = add_zeros("bias", messages)

    def copy_subspace(self, subspace: Subspace) -> None:
        """Set the weights so that the logits equal those of `subspace` at the training SNR."""
        gain, centre = np.exp(subspace.log_gain.numpy()), subspace.centre.numpy()
        _, norms, directions = np.linalg.svd(subspace.basis.numpy().transpose(2, 0, 1), False)
        projection = directions.transpose(1, 2, 0) * gain
        self.quadratic.assign(gain**2)
        self.linear.assign(-2 * gain**2 * centre)
        self.constant.assign(((gain * centre) ** 2).sum(0))
        self.projection.assign(projection)
        self.shift.assign(-(projection * centre).sum(1))
        self.cost.assign(0.5 * (1 - norms.T**2))
        self.bias.assign(subspace.bias)

    def call(self, y: tf.Tensor) -> tf.Tensor:
        residual = tf.square(y) @ self.quadratic + y @ self.linear + self.constant
        logits = self.bias
        for index in range(self.rank):
            energy = tf.square(y @ self.projection[index] + self.shift[index])
            residual, logits = residual - energy, logits - self.cost[index] * energy
        ratio = tf.clip_by_value(residual / self.freedom, *NOISE_RATIO_RANGE)
        adapted = (
            residual / ratio + self.freedom * tf.math.log(ratio) + 2 * NOISE_ESTIMATE_PENALTY_NATS
        )
        return logits - 0.5 * tf.minimum(residual, adapted)

    def compute_output_shape(self, shape: tuple) -> tuple:
        return (shape[0], self.messages)


class Mixtures(NamedTuple):
    """For each component and message: a weighted Gaussian in the plane."""

    centre: NDArray  # [2, components, M]
    whitening: NDArray  # [2, 2, components, M]: makes its noise standard normal
    log_peak: NDArray  # [components, M]: the weighted log density at its centre


@keras.saving.register_keras_serializable("e2e_keras")
class MixtureDetector(ConfiguredLayer):
    """One sample [batch, 2] to logits [batch, M], with a Gaussian mixture for each message.

    It can represent the optimal detector under phase noise or heavy-tailed noise.
    """

    def __init__(self, messages: int, components: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.messages, self.components = messages, components
        table = (components, messages)
        self.centre = self.add_weight((2, *table), "zeros", name="centre")
        # Its scale is a separate weight, so that one learning rate suits any noise level.
        self.whitening = self.add_weight((2, 2, *table), "zeros", name="whitening")
        self.log_gain = self.add_weight(table, "zeros", name="log_gain")
        self.bias = self.add_weight(table, "zeros", name="bias")

    def match_mixtures(self, mixtures: Mixtures) -> None:
        """Set the weights to the maximum-likelihood detector for `mixtures`."""
        gain = np.sqrt(np.square(mixtures.whitening).sum((0, 1))) + 1e-6
        self.centre.assign(mixtures.centre)
        self.whitening.assign(mixtures.whitening / gain)
        self.log_gain.assign(np.log(gain))
        self.bias.assign(mixtures.log_peak)

    def fold_weights(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Each component's log density as [i, q, i², q², iq]·matrix [K, 5, M] + bias [K, M]."""
        whitening = self.whitening * tf.exp(self.log_gain)
        i, q, shift = whitening[:, 0], whitening[:, 1], tf.reduce_sum(whitening * self.centre, 1)
        terms = tf.stack([i * shift, q * shift, -0.5 * i * i, -0.5 * q * q, -i * q], 2)
        return tf.reduce_sum(terms, 0), self.bias - 0.5 * tf.reduce_sum(shift * shift, 0)

    def call(self, y: tf.Tensor) -> tf.Tensor:
        features = tf.concat([y, y * y, y[:, :1] * y[:, 1:]], 1)
        log_densities = [
            features @ matrix + bias
            for matrix, bias in zip(*map(tf.unstack, self.fold_weights()), strict=True)
        ]
        max_log = tf.stop_gradient(functools.reduce(tf.maximum, log_densities))
        return max_log + tf.math.log(sum(tf.exp(each - max_log) for each in log_densities))

    def compute_output_shape(self, shape: tuple) -> tuple:
        return (shape[0], self.messages)
