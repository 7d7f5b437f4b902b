"""Predict the highest usable rate of the 5G LDPC code from uncoded frames."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from e2e_keras.codes.ldpc import MAX_RATE

TARGET_CER = 0.01  # the codeword error rate at the predicted code rate
MIN_SEGMENT_COUNT, MAX_SEGMENT_COUNT = 8, 2**16
# The GMI per code bit that the decoder needs beyond the code rate, keyed by rate, as measured by
# `python -m benchmarks.code_margin`. A code of length n needs `SHORT_CODE_PENALTY`/√n more.
DECODER_MARGINS = {0.0: 0.01, 0.1: 0.018, 0.3: 0.029, 0.5: 0.031, 0.75: 0.026, 0.95: 0.012}
SHORT_CODE_PENALTY = 0.35


def compute_required_gmi(rate: float | NDArray, length: int) -> float | NDArray:
    """The mean GMI per code bit at which a codeword of `length` bits decodes."""
    margin = np.interp(rate, list(DECODER_MARGINS), list(DECODER_MARGINS.values()))
    return rate + margin + SHORT_CODE_PENALTY * 2 * np.sqrt(rate * (1 - rate) / length)


class CodewordGmiAccumulator:
    """The GMI of each segment of `length` label bits, which one codeword would fill.

    A codeword's decoding depends on its own GMI, so under slow fading the mean GMI is optimistic.
    """

    def __init__(self, length: int) -> None:
        self.length, self.gmis, self._pending = length, np.zeros(0), np.zeros(0, np.float32)

    def add_losses(self, losses: NDArray) -> None:
        """`losses` [n] is the cross-entropy, in bits, of the next label bits in the order sent."""
        if len(self.gmis) < MAX_SEGMENT_COUNT:
            stream = np.concatenate([self._pending, losses])
            complete, self._pending = np.split(stream, [len(stream) // self.length * self.length])
            self.gmis = np.append(self.gmis, 1 - complete.reshape(-1, self.length).mean(1, float))

    def predict_max_rate(self) -> float | None:
        """A multiple of 0.01; 0 if no rate suffices, and None below `MIN_SEGMENT_COUNT`."""
        if len(self.gmis) < MIN_SEGMENT_COUNT:
            return None
        # Fading gives a heavy tail, so use the quantile. With few samples, also fit a Gaussian.
        quantile = np.quantile(self.gmis, TARGET_CER, method="lower")
        if len(self.gmis) < 2 / TARGET_CER:
            quantile = min(quantile, self.gmis.mean() + ndtri(TARGET_CER) * self.gmis.std(ddof=1))
        rates = np.arange(3, math.floor(100 * MAX_RATE) + 1) / 100
        return float(rates[compute_required_gmi(rates, self.length) <= quantile].max(initial=0))
