"""The marker that starts every burst. Detecting it needs no model of the link.

Two codewords alternate in the pattern of a Golay sequence. On any link, some feature of the
received signal follows that pattern: the samples if the phase is stable, or their energies and lag
products if each block fades independently.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtri

from e2e_keras.core.units import Blocks, Messages
from e2e_keras.iq.raw import Samples

STAGE_COUNT = 7
BLOCK_COUNT = 2**STAGE_COUNT
LAGS = (0, 1, 2)
FALSE_ALARM_RATE = 1e-6  # per sample of noise, at most


def _correlate_pattern(values: NDArray, stride: int) -> NDArray:
    """Σ pattern[b]·values[n + b·stride] at each n, in two additions a step (Budišin)."""
    first = second = values
    for step in range(STAGE_COUNT):
        early, late = first[: -stride << step], second[stride << step :]
        first, second = early + late, early - late
    return second


def _sum_blocks(values: NDArray, stride: int) -> NDArray:
    for step in range(STAGE_COUNT):
        values = values[: -stride << step] + values[stride << step :]
    return values


PATTERN = _correlate_pattern(np.eye(BLOCK_COUNT), 1)[0]  # ±1, summing to 0


def _compute_features(samples: NDArray) -> list[NDArray]:
    """Four arrays shaped like `samples`, which run along the last axis."""
    return [samples, *(samples * np.roll(samples, lag, -1).conj() for lag in LAGS)]


def _compute_power(values: NDArray) -> NDArray:
    return values.real**2 + values.imag**2


def build_messages(codebook: Blocks) -> Messages:
    """The marker, made of two codewords [M, L] whose features are far apart."""
    features = np.hstack(_compute_features(codebook))
    first = _compute_power(features - features.mean(0)).sum(1).argmax()
    second = _compute_power(features - features[first]).sum(1).argmax()
    return np.where(PATTERN > 0, first, second).astype(np.int32)


def compute_metric(samples: Samples, length: int) -> NDArray:
    """The detection metric at each start, for blocks of `length` samples. Above 1 is a marker.

    This is a sum of squared correlation coefficients, so scale, phase and offset do not matter.
    """
    sparse = samples[::17]
    centred = samples.astype(np.complex128) - complex(*map(np.median, (sparse.real, sparse.imag)))
    features = _compute_features(centred)
    metric = np.zeros(len(samples) - (BLOCK_COUNT - 1) * length)
    for feature in features:
        energy = _sum_blocks(_compute_power(feature), length)
        variance = energy * (1 + 1e-9) - _compute_power(_sum_blocks(feature, length)) / BLOCK_COUNT
        metric += _compute_power(_correlate_pattern(feature, length)) / (variance + 1e-300)
    threshold = chdtri(len(features) * length, FALSE_ALARM_RATE)
    return np.convolve(metric, np.ones(length), "valid") / threshold
