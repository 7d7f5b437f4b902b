"""Random access to a stream of samples, with its missing samples and spikes masked."""

import math
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from e2e_keras.core.units import Blocks

CELL_SAMPLES = 32  # the signal level is the peak amplitude in a cell of this many samples
SPIKE_RATIO = 4  # an amplitude above this multiple of the signal level is a spike
MAX_SPIKE_CELLS = 4  # a longer rise in level is treated as a change of gain
MAX_LEVEL_STEP = 8  # the largest change of gain in a segment, relative to its upper quartile
MAX_AMPLITUDE = 1e15  # filters clip corrupt samples to this, so as not to overflow float32


class Segment(NamedTuple):
    samples: Blocks  # [n]; the mean of the valid samples replaces each invalid one
    is_valid: NDArray  # [n]

    @classmethod
    def from_samples(
        cls, samples: Blocks, cell_size: int = CELL_SAMPLES, max_step: float = MAX_LEVEL_STEP
    ) -> Segment:
        """Mask non-finite samples, spikes, and cells of zeros, with which drivers fill gaps."""
        is_valid = np.isfinite(samples)
        samples = np.where(is_valid, samples, 0)
        amplitudes = np.maximum(np.abs(samples.real), np.abs(samples.imag))
        peaks = np.maximum.reduceat(amplitudes, np.arange(0, len(samples), cell_size)).astype(float)
        if not peaks.any():
            return cls(samples, np.zeros_like(is_valid))
        level = np.quantile(peaks[peaks > 0], 0.75, method="lower")
        if peaks.min() == 0 or peaks.max() > SPIKE_RATIO * level:
            sustained = ndimage.grey_opening(peaks, MAX_SPIKE_CELLS + 1)
            limits = np.where(peaks, SPIKE_RATIO * sustained.clip(level, max_step * level), -1)
            is_valid &= amplitudes <= limits.repeat(cell_size)[: len(samples)]
        if not is_valid.all():
            samples[~is_valid] = samples[is_valid].mean(dtype=complex)
        return cls(samples, is_valid)

    @property
    def valid_samples(self) -> Blocks:
        """[n]; a single zero if no sample is valid."""
        return self.samples[self.is_valid] if self.is_valid.any() else np.zeros(1, np.complex64)

    def interpolate_isolated(self) -> Segment:
        """For oversampled signals: restore each invalid sample whose two neighbours are valid."""
        samples, is_valid = self.samples.copy(), self.is_valid.copy()
        indices = 1 + np.flatnonzero(is_valid[:-2] & ~is_valid[1:-1] & is_valid[2:])
        samples[indices] = samples[indices - 1] / 2 + samples[indices + 1] / 2
        is_valid[indices] = True
        return Segment(samples, is_valid)


class SampleWindow:
    """Buffers `chunks`, and reads samples by their index in the stream."""

    def __init__(self, chunks: Iterable[Blocks], pulse_spacing: int = 1) -> None:
        """A signal may be zero between pulses that are `pulse_spacing` samples apart on average."""
        self._chunks = iter(chunks)
        self._cell_size = max(CELL_SAMPLES, 2 * pulse_spacing)
        self._buffer: deque[tuple[int, Blocks]] = deque()
        self._start_index = self._end_index = 0

    def has_sample(self, index: int) -> bool:
        """Whether the stream extends to `index`. Reads chunks until that is known."""
        while self._end_index <= index and (chunk := next(self._chunks, None)) is not None:
            self._buffer.append((self._end_index, chunk))
            self._end_index += len(chunk)
        return index < self._end_index

    def read_segment(self, start: int, count: int, *, may_have_onset: bool = False) -> Segment:
        """Samples outside the stream, and discarded ones, are invalid.

        With `may_have_onset`, a sustained rise in level of any size is valid.
        """
        self.has_sample(start + count - 1)
        samples = np.full(count, np.nan, np.complex64)
        for offset, chunk in self._buffer:
            low = max(start, offset, self._start_index)
            if low < (high := min(start + count, offset + len(chunk))):
                samples[low - start : high - start] = chunk[low - offset : high - offset]
        max_step = math.inf if may_have_onset else MAX_LEVEL_STEP
        return Segment.from_samples(samples, self._cell_size, max_step)

    def discard_before(self, index: int) -> None:
        self._start_index = max(self._start_index, index)
        while self._buffer and self._buffer[0][0] + len(self._buffer[0][1]) <= index:
            self._buffer.popleft()

    def get_retained_chunks(self) -> list[Blocks]:
        """The samples that have been read from the stream and not discarded."""
        return [chunk[max(self._start_index - offset, 0) :] for offset, chunk in self._buffer]
