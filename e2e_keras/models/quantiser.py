"""A low-resolution converter at a link's output, detected from its few distinct values."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from e2e_keras.backend import keras, tf
from e2e_keras.core.gaussian import FloatArray, Gaussians

MAX_LEVEL_COUNT = 8  # a finer converter is modelled as additive noise
UNBOUNDED = 1e3  # represents infinity, in standardised units


@dataclass(frozen=True)
class Quantiser:
    """`levels[0]` are the I values and `levels[1]` the Q values, ascending and equally many."""

    levels: tuple[tuple[float, ...], ...]

    @classmethod
    def detect_levels(cls, y: FloatArray) -> Quantiser | None:
        """From standardised blocks [N, D]."""
        axes = [np.unique(y[:, axis::2]) for axis in range(2)]
        level_count = max(map(len, axes))
        if not 1 < level_count <= MAX_LEVEL_COUNT:
            return None
        padded = [np.pad(axis, (0, level_count - len(axis)), "edge") for axis in axes]
        return cls(tuple(tuple(axis.tolist()) for axis in padded))

    @classmethod
    def from_levels(cls, levels: list | None) -> Quantiser | None:
        """From `levels` as JSON stores them."""
        return cls(tuple(map(tuple, levels))) if levels else None

    def get_steps(self, size: int) -> tuple[FloatArray, FloatArray, FloatArray]:
        """For D = `size`: the lowest level [D], and each step's threshold and height [steps, D]."""
        levels = np.tile(np.array(self.levels, np.float32).T, size // 2)
        heights = np.diff(levels, axis=0)
        return levels[0], np.where(heights > 0, levels[:-1] + heights / 2, UNBOUNDED), heights

    def find_cell(self, y: Any, ops: Any = np) -> tuple[Any, Any]:
        """The thresholds below and above y [..., D]. `ops` is NumPy or `keras.ops`."""
        thresholds, low, high = self.get_steps(y.shape[-1])[1], -UNBOUNDED, UNBOUNDED
        for rising, falling in zip(thresholds, thresholds[::-1], strict=True):
            low, high = ops.where(y > rising, rising, low), ops.where(y > falling, high, falling)
        return low, high

    def compute_log_probability(
        self, y: tf.Tensor, centre: tf.Tensor, deviation: tf.Tensor
    ) -> tf.Tensor:
        """The log probability that Gaussian values quantise to y. All are [..., D]."""
        low, high = self.find_cell(y, keras.ops)
        scale = 0.5**0.5 / deviation
        cell = tf.math.erf((high - centre) * scale) - tf.math.erf((low - centre) * scale)
        return tf.math.log(0.5 * cell + 1e-5)

    def sample_inputs(
        self, y: FloatArray, centre: FloatArray, deviation: FloatArray, rng: np.random.Generator
    ) -> FloatArray:
        """Draw values [N, D] before the quantiser, from the Gaussian truncated to y's cell."""
        low, high = self.find_cell(y)
        quantile = rng.uniform(*(special.ndtr((end - centre) / deviation) for end in (low, high)))
        return np.clip(centre + deviation * special.ndtri(quantile.clip(1e-9, 1 - 1e-9)), low, high)

    def compute_moments(self, inputs: Gaussians) -> Gaussians:
        """A Gaussian approximation of the output (Bussgang), with one noise level for all rows."""
        lowest, thresholds, heights = self.get_steps(inputs.mean.shape[1])
        fading = (inputs.factors**2).sum(1)
        spread = np.sqrt(inputs.variance + fading)
        margin = (inputs.mean - thresholds[:, None]) / spread
        above, heights = special.ndtr(margin), heights[:, None]
        rise = (heights * above).sum(0)
        square = ((2 * heights.cumsum(0) - heights) * heights * above).sum(0)
        gain = (heights * np.exp(-0.5 * margin**2)).sum(0) / (np.sqrt(2 * np.pi) * spread)
        variance = np.maximum((square - rise**2 - gain**2 * fading).mean(0), 0.05)
        return Gaussians(
            lowest + rise, gain[:, None] * inputs.factors, np.broadcast_to(variance, rise.shape)
        )
