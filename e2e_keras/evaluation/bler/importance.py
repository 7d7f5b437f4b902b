"""Importance sampling on built-in links: make errors frequent, then weight by likelihood ratio.

Fades are drawn deeper than on the real link, and the noise is shifted halfway to a neighbouring
codeword. A fraction of the draws is left unbiased, which bounds the weights. The estimate is
unbiased for any receiver.
"""

import functools

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_ndtr, logsumexp, softmax

from e2e_keras.channels.fading import Fading, apply_gains
from e2e_keras.channels.noise import draw_complex_noise
from e2e_keras.codes.catalogue import compute_squared_distances
from e2e_keras.core.units import Blocks, Messages, compute_noise_variance
from e2e_keras.runtime.tiles import count_tile_rows

MAX_NEIGHBOUR_COUNT = 255
UNSHIFTED_FRACTION = 0.3
TILT_FRACTIONS = np.array([0, 1 / 64, 1 / 16, 1 / 4, 1])  # of the nearest codeword's Chernoff tilt
MAX_WEIGHT = len(TILT_FRACTIONS) / UNSHIFTED_FRACTION


@functools.lru_cache(maxsize=1)  # a curve repeats the call at each SNR
def _find_neighbours(samples: bytes, message_count: int) -> tuple[NDArray, NDArray]:
    """The indices [M, N] of each codeword's nearest neighbours, and their squared distances."""
    codebook = np.frombuffer(samples, np.complex64).reshape(message_count, -1)
    count = min(MAX_NEIGHBOUR_COUNT, message_count - 1)
    nearest = np.empty((message_count, count), np.int16)
    squared = np.empty((message_count, count))
    for rows in np.array_split(np.arange(message_count), 1 + message_count // 512):
        distances = compute_squared_distances(codebook[rows], codebook)
        distances[np.arange(len(rows)), rows] = np.inf
        nearest[rows] = np.argpartition(distances, count - 1)[:, :count]
        squared[rows] = np.take_along_axis(distances, nearest[rows], 1)
    return nearest, squared


class BiasedLink:
    """Draws messages and their received blocks for one codebook [M, L] at one SNR."""

    def __init__(self, link: Fading, codebook: Blocks, snr_db: float) -> None:
        self.link, self.codebook, self.noise_variance = (
            link,
            codebook,
            compute_noise_variance(snr_db),
        )
        self.nearest, squared = _find_neighbours(codebook.tobytes(), len(codebook))
        fades = codebook.shape[1] if link.per_symbol else 1
        self.tilts = TILT_FRACTIONS * squared.min(1).mean() / (4 * self.noise_variance) / fades
        self.variance_scales = 1 / (1 + self.tilts * link.tap_variance)
        self.shift = float(link.mean_gains[0] * self.variance_scales[-1] / 2)
        costs = self.shift**2 * squared / self.noise_variance
        log_errors = log_ndtr(-np.sqrt(2 * costs))
        self.cumulative = softmax(log_errors).cumsum()
        self.log_ratios = log_errors - logsumexp(log_errors) + np.log(len(codebook)) - costs

    def sample_blocks(
        self, count: int, rng: np.random.Generator
    ) -> tuple[Messages, Blocks, Blocks, Blocks]:
        """(messages, received blocks, gains, noise)."""
        codebook, link = self.codebook, self.link
        pairs = np.searchsorted(self.cumulative[:-1], rng.random(count))
        is_shifted = rng.random(count) > UNSHIFTED_FRACTION
        uniform = rng.integers(len(codebook), size=count)
        messages = np.where(is_shifted, pairs // self.nearest.shape[1], uniform).astype(np.int32)
        transmitted = codebook[messages]
        neighbours = codebook[np.where(is_shifted, self.nearest.ravel()[pairs], messages)]
        noise = draw_complex_noise(rng, transmitted.shape, self.noise_variance)
        noise = noise + self.shift * (neighbours - transmitted)
        variance_scale = rng.choice(self.variance_scales, (count, 1, 1)).astype(np.float32)
        gains = link.draw_gains(transmitted, rng, variance_scale)
        return messages, apply_gains(transmitted, gains) + noise, gains, noise

    def compute_weights(self, messages: Messages, gains: Blocks, noise: Blocks) -> NDArray:
        """[batch]: the likelihood of each draw on the real link over that on the biased one."""
        rows = count_tile_rows(len(self.codebook))
        shift_ratios = np.empty(len(messages))
        with np.errstate(over="ignore"):  # a weight too small for float64 is zero
            for start in range(0, len(messages), rows):
                tile = slice(start, start + rows)
                shift_ratios[tile] = self._compute_shift_ratio(messages[tile], noise[tile])
            noise_ratios = UNSHIFTED_FRACTION + (1 - UNSHIFTED_FRACTION) * shift_ratios
            return 1 / self._compute_fade_ratio(gains) / noise_ratios

    def _compute_fade_ratio(self, gains: Blocks) -> NDArray:
        _, taps, fades = gains.shape
        power = (np.abs(gains.astype(np.complex128)) ** 2).sum((1, 2))
        scales, direct_power = self.variance_scales, float(self.link.mean_gains[0]) ** 2
        log_means = fades * (taps * np.log(scales) - self.tilts * scales * direct_power)
        return np.exp(-power[:, None] * self.tilts - log_means).mean(1)

    def _compute_shift_ratio(self, messages: Messages, noise: Blocks) -> NDArray | float:
        if not self.shift:
            return 1.0
        projections = noise.view(np.float32) @ self.codebook.view(np.float32).T
        gaps = np.take_along_axis(projections, self.nearest[messages], 1)
        gaps -= np.take_along_axis(projections, messages[:, None], 1)
        slope = 2 * self.shift / self.noise_variance
        return np.exp(self.log_ratios[messages] + slope * gaps).sum(1)
