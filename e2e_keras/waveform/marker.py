"""Detect known symbols in a stream of samples.

A marker is correlated in short segments, whose powers are summed. Detection therefore tolerates any
gain, phase and DC offset, a carrier offset, and independent fading in each segment.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammainccinv

from e2e_keras.runtime.kernels import compile_kernel

TILE_SIZE = 512  # start indices scored together, sized for the L1 cache


class MarkerDetector:
    """`symbols` [segments, n] arrive `offsets` [segments, n] samples after the marker's start."""

    def __init__(self, symbols: NDArray, offsets: NDArray) -> None:
        power = np.mean(np.abs(symbols) ** 2, 1, keepdims=True)
        self.symbols = (symbols / np.sqrt(power + 1e-12)).astype(np.complex64)
        self.offsets = np.ascontiguousarray(offsets, np.int64)
        self.span = int(self.offsets.max()) + 1

    @classmethod
    def from_symbols(cls, symbols: NDArray, segment_length: int, stride: int = 1) -> MarkerDetector:
        """For `symbols` [n] that arrive `stride` samples apart."""
        offsets = stride * np.arange(len(symbols))
        return cls(symbols.reshape(-1, segment_length), offsets.reshape(-1, segment_length))

    def compute_threshold(self, false_alarm_rate: float) -> float:
        """The score that noise exceeds at no more than `false_alarm_rate` of the starts."""
        return float(gammainccinv(len(self.symbols), false_alarm_rate)) / len(self.symbols)

    def compute_scores(self, samples: NDArray) -> NDArray:
        """The score at each start: 1 on average for noise, and at most a segment's length."""
        centred = _normalise_samples(samples)
        scores = np.zeros(max(len(samples) - self.span + 1, 0), np.float32)
        _add_scores(centred.real.copy(), centred.imag.copy(), self.symbols, self.offsets, scores)
        return scores / len(self.symbols)

    def correlate_segments(self, samples: NDArray, starts: NDArray) -> NDArray:
        """[segments, starts]: each segment's correlation."""
        received = _normalise_samples(samples)[self.offsets[..., None] + starts]
        return np.einsum("sn,snp->sp", self.symbols.conj(), received)


def _normalise_samples(samples: NDArray) -> NDArray:
    """Remove the mean, and scale so that squaring cannot overflow."""
    parts = np.nan_to_num(
        np.ascontiguousarray(samples, np.complex64).view(np.float32), True, 0, 0, 0
    )
    scaled = (parts / (np.abs(parts).max(initial=0) or 1)).view(np.complex64)
    return scaled - scaled.sum() / max(len(scaled), 1)


@compile_kernel(fastmath=True)
def _add_scores(
    i: NDArray, q: NDArray, symbols: NDArray, offsets: NDArray, scores: NDArray
) -> None:
    sum_i, sum_q, energy = (
        np.empty(TILE_SIZE, "f4"),
        np.empty(TILE_SIZE, "f4"),
        np.empty(TILE_SIZE, "f4"),
    )
    for first in range(0, len(scores), TILE_SIZE):
        tile = scores[first : first + TILE_SIZE]
        for segment in range(len(symbols)):
            sum_i[:], sum_q[:], energy[:] = 0, 0, 1e-30
            for index in range(symbols.shape[1]):
                start, known = first + offsets[segment, index], symbols[segment, index]
                received_i, received_q = i[start:], q[start:]
                for n in range(len(tile)):
                    sum_i[n] += received_i[n] * known.real + received_q[n] * known.imag
                    sum_q[n] += received_q[n] * known.real - received_i[n] * known.imag
                    energy[n] += received_i[n] * received_i[n] + received_q[n] * received_q[n]
            for n in range(len(tile)):
                tile[n] += (sum_i[n] * sum_i[n] + sum_q[n] * sum_q[n]) / energy[n]
