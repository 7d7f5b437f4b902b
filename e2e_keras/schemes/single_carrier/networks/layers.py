"""Layers that the transmitter, the surrogate and the receiver of a frame share.

They work on rows [batch, messages, features]. Complex numbers are pairs on the last axis, since
LiteRT and C have no complex type.
"""

import math
from typing import Any

import numpy as np

from e2e_keras.backend import keras, tf
from e2e_keras.core import seeds
from e2e_keras.models.layers import ConfiguredLayer

WEIGHT_SCALE = 2.5  # of the initial weights' variance; with less, the units start almost linear
EDGE_SCALES = (1, 4, 16)  # messages


def multiply_complex(a: tf.Tensor, b: tf.Tensor, conjugate: bool = False) -> tf.Tensor:
    """a·b, or a·b*, for complex numbers [..., 2]."""
    (ai, aq), (bi, bq) = tf.split(a, 2, -1), tf.split(b, 2, -1)
    bq = -bq if conjugate else bq
    return tf.concat([ai * bi - aq * bq, ai * bq + aq * bi], -1)


@keras.saving.register_keras_serializable("e2e_keras", "FrameNeighbours")
class Neighbours(ConfiguredLayer):
    """Each row with the `reach` rows on either side, earliest first, and zeros beyond the ends."""

    def __init__(self, reach: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.reach = reach

    def call(self, rows: tf.Tensor) -> tf.Tensor:
        # Two stages of windows need only 2√size slices, so XLA compiles them much faster.
        _, count, features = rows.shape
        size = 2 * self.reach + 1
        stride = math.isqrt(size)
        span = -(-size // stride) * stride
        padded = tf.pad(rows, [[0, 0], [self.reach, span - self.reach - 1], [0, 0]])
        partial = tf.concat([padded[:, i : i + count + span - stride] for i in range(stride)], -1)
        window = tf.concat([partial[:, i : i + count] for i in range(0, span, stride)], -1)
        return window[..., : size * features]

    def compute_output_shape(self, shape: tuple) -> tuple:
        return (*shape[:2], (2 * self.reach + 1) * shape[2])


@keras.saving.register_keras_serializable("e2e_keras")
class EdgeBias(keras.layers.Layer):
    """Adds a bias near the ends of a frame, where the neighbours of a message are unknown."""

    def build(self, shape: tuple) -> None:
        self.kernel = self.add_weight((2 * len(EDGE_SCALES), shape[-1]), "zeros", name="kernel")

    def compute_bias(self, count: int) -> tf.Tensor:
        """[count, features]."""
        proximity = np.exp(-np.arange(count)[:, None] / EDGE_SCALES).astype(np.float32)
        return tf.matmul(np.hstack([proximity, proximity[::-1]]), self.kernel)

    def call(self, rows: tf.Tensor) -> tf.Tensor:
        return rows + self.compute_bias(rows.shape[1])

    def compute_output_shape(self, shape: tuple) -> tuple:
        return shape


def build_dense(units: int, name: str, seed: int) -> keras.layers.Dense:
    weights = keras.initializers.VarianceScaling(
        WEIGHT_SCALE, seed=seeds.derive_seed(seed, name)[0]
    )
    return keras.layers.Dense(units, kernel_initializer=weights, name=name)


def apply_silu(rows: keras.KerasTensor) -> keras.KerasTensor:
    return keras.layers.Activation("silu")(rows)


def apply_gate(
    hidden: keras.KerasTensor, window: keras.KerasTensor, name: str, seed: int
) -> keras.KerasTensor:
    """SiLU units, each multiplied by a tanh gate computed from `window`.

    Distortion is mostly products of neighbouring symbols, which plain units are slow to learn. The
    gate saturates, so that an outlier is not raised to a power.
    """
    gate = keras.layers.Activation("tanh")(build_dense(hidden.shape[-1], name, seed)(window))
    return keras.layers.Multiply()([apply_silu(hidden), gate])


def choose_width(half_window: int) -> int:
    """Units in a hidden layer. A network without neighbours needs fewer."""
    return 64 if half_window else 32
