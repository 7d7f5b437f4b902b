"""Power limits and pilots, which every transmitter and all exploration obey."""

import numpy as np

from e2e_keras.backend import tf
from e2e_keras.core.units import Blocks, from_iq, to_iq
from e2e_keras.settings import Settings

EPSILON = 1e-12
MAX_RANDOM_AMPLITUDE = 2.0  # protects an attached amplifier from the Gaussian's tails


def compute_energy_per_use(symbols: tf.Tensor, power: str) -> tf.Tensor:
    axes = [1, 2] if power == "block" else [0, 1, 2]
    return 2 * tf.reduce_mean(tf.square(symbols), axes, keepdims=True)


def normalise_energy(symbols: tf.Tensor, power: str) -> tf.Tensor:
    """Scale [batch, uses, 2] to unit energy per use, in each "block" or on "average"."""
    return symbols * tf.math.rsqrt(compute_energy_per_use(symbols, power) + EPSILON)


def clip_peaks(symbols: tf.Tensor, peak: float | None) -> tf.Tensor:
    """Scale down each symbol of [..., 2] whose amplitude is above `peak`."""
    if peak is None:
        return symbols
    energy = tf.reduce_sum(tf.square(symbols), -1, keepdims=True)
    return symbols * peak * tf.math.rsqrt(tf.maximum(energy, peak**2))


def add_pilots(symbols: tf.Tensor, pilots: int) -> tf.Tensor:
    """[batch, uses, 2] to [batch, pilots + uses, 2], starting with symbols of value 1."""
    pilot_values = np.zeros((pilots + symbols.shape[1], 2), np.float32)
    pilot_values[:pilots, 0] = 1
    return tf.pad(symbols, [[0, 0], [pilots, 0], [0, 0]]) + pilot_values


def limit_power(symbols: tf.Tensor, settings: Settings) -> tf.Tensor:
    """Any symbols [batch, uses, 2] as blocks [batch, L, 2] that may be sent. Never amplifies."""
    symbols *= tf.math.rsqrt(tf.maximum(compute_energy_per_use(symbols, settings.power), 1.0))
    return add_pilots(clip_peaks(symbols, settings.peak_amplitude), settings.pilots)


def limit_complex_power(symbols: Blocks, settings: Settings) -> Blocks:
    """`limit_power` for complex arrays: symbols [batch, uses] to blocks [batch, L]."""
    return from_iq(limit_power(to_iq(symbols), settings))


def draw_random_blocks(settings: Settings, count: int, rng: np.random.Generator) -> Blocks:
    """Gaussian blocks [count, L] within the power limits, for identifying the link."""
    symbols = 0.5**0.5 * rng.standard_normal((count, settings.symbol_count, 2), np.float32)
    return from_iq(limit_power(clip_peaks(symbols, MAX_RANDOM_AMPLITUDE), settings))
