"""The waveform's receiver: find each burst, and recover its carrier and its clock.

It uses only the preambles and pilots, so it works with any constellation.
"""

import math
from collections import deque
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

from e2e_keras.core.units import Blocks, Floats
from e2e_keras.runtime.blas import limit_blas_threads
from e2e_keras.waveform import equaliser, filters
from e2e_keras.waveform.burst import PREAMBLE_SYMBOLS, Waveform, build_layout, generate_qpsk
from e2e_keras.waveform.marker import MarkerDetector
from e2e_keras.waveform.window import MAX_AMPLITUDE, SampleWindow, Segment

MAX_CARRIER_OFFSET = 0.01  # cycles per sample
MAX_CLOCK_OFFSET = 150e-6  # relative; the documented limit is 100 ppm
SEGMENT_SYMBOLS = 8  # of the preamble, which are correlated coherently
CARRIER_STEP = 0.08  # cycles per symbol between trials; half a step off costs a segment 1.5 dB
SCAN_SYMBOLS = 4096  # searched at a time
FALSE_ALARM_RATE = 1e-5  # of the coarse search, per start index
# For the correlation with a whole preamble. Noise averages 1, and exceeds this once in 10¹⁰.
PREAMBLE_THRESHOLD = 30
CLOSING_THRESHOLD = 16  # for the correlation between a burst's two preambles
MAX_ECHO_SYMBOLS = 24  # the delay after a first path within which a stronger one is sought
INTERPOLATION = 16  # steps between two FFT bins or two readings
MAX_RECENT_BURSTS = 4096


class PreambleLock(NamedTuple):
    start: float  # of a preamble, in samples
    carrier: float  # cycles per sample, after undoing any spectral inversion
    is_inverted: bool


class ReceivedBurst(NamedTuple):
    blocks: Blocks  # [batch, L], at unit gain
    weights: Floats  # [batch, L]: each symbol's reliability, from 0 (erased) to 1
    is_intact: bool  # no samples slipped: the closing preamble was on time and the pilots fit
    snr_db: float  # of the pilots and preambles, after the equaliser
    carrier: float  # cycles per sample
    clock: float  # the relative offset of the receiver's clock; positive is fast
    is_inverted: bool
    # Symbols from this index on were read back from the next preamble, so they may belong to a
    # later burst. None if the burst was read in one direction.
    cut_index: int | None = None


class Synchroniser:
    """Iterates over the bursts in `window`, each of `block_count` blocks of `length` uses."""

    def __init__(
        self, window: SampleWindow, waveform: Waveform, block_count: int, length: int
    ) -> None:
        self.window, self.waveform = window, waveform
        self.layout = build_layout(block_count, length)
        self.samples_per_symbol = waveform.samples_per_symbol
        self.max_drift = math.ceil(MAX_CLOCK_OFFSET * self.layout.period) + 1  # symbols
        half_span = filters.get_half_span(waveform.roll_off) + equaliser.MAX_HALF_SPAN
        self.margin = (half_span + self.max_drift) * self.samples_per_symbol
        self._preamble = generate_qpsk("preamble", PREAMBLE_SYMBOLS)
        self._marker = MarkerDetector.from_symbols(self._preamble, SEGMENT_SYMBOLS, 2)
        self._clock = 0.0  # the latest measured clock offset

    def __iter__(self) -> Iterator[ReceivedBurst]:
        step, lock = self.samples_per_symbol, self.search_preamble(0)
        while lock:
            burst, closing = self.read_burst(lock)
            yield burst
            lock = closing or self.search_preamble(round(lock.start) + PREAMBLE_SYMBOLS // 2 * step)

    def search_preamble(
        self, index: int, stop: float = math.inf, lookback: int = 0
    ) -> PreambleLock | None:
        """The first preamble that starts between the samples `index` and `stop`.

        `lookback` samples before the search position are retained.
        """
        scan, step = (
            min(SCAN_SYMBOLS, self.layout.period - PREAMBLE_SYMBOLS // 2),
            self.samples_per_symbol,
        )
        max_trial = math.ceil(MAX_CARRIER_OFFSET * step / CARRIER_STEP - 0.5 - 1e-9)
        carriers = CARRIER_STEP / step * np.arange(-max_trial, max_trial + 1)
        symbol_count, max_echo = scan + MAX_ECHO_SYMBOLS + PREAMBLE_SYMBOLS, MAX_ECHO_SYMBOLS * step
        index = index or -max_echo  # the stream may start within a preamble
        while index < stop and self.window.has_sample(max(index, 0) + PREAMBLE_SYMBOLS // 2 * step):
            self.window.discard_before(index - self.margin - lookback)
            segment = self.window.read_segment(index, symbol_count * step, may_have_onset=True)
            detections = []
            for carrier, inverted in product(carriers.tolist(), (False, True)):
                trial = PreambleLock(index, carrier, inverted)
                matched = _build_matched_filter(segment, self.waveform, trial)
                readings = matched.read_output(0, step / 2, 2 * symbol_count)
                detections += self._detect_preamble(readings, trial, 2 * scan)
            if detections:
                latest = min(lock.start for _, lock in detections) + max_echo
                candidates = [each for each in detections if each[1].start <= latest]
                # A real signal matches equally well both ways, and is not inverted.
                _, lock = max(candidates, key=lambda each: each[0] / (1 + each[1].is_inverted))
                return lock if lock.start < stop else None
            index += scan * step
        return None

    def _detect_preamble(
        self, readings: Blocks, trial: PreambleLock, start_count: int
    ) -> list[tuple[float, PreambleLock]]:
        """The first preamble that begins within `start_count` readings, if any, with its metric."""
        scores, step = self._marker.compute_scores(readings), self.samples_per_symbol
        threshold = self._marker.compute_threshold(FALSE_ALARM_RATE)
        for first in np.flatnonzero(scores[:start_count] > threshold).tolist():
            peak = first + int(scores[first:][: 2 * MAX_ECHO_SYMBOLS].argmax())
            tone = readings[peak::2][:PREAMBLE_SYMBOLS] * self._preamble.conj()
            powers = np.abs(fft.fft(tone, INTERPOLATION * PREAMBLE_SYMBOLS)) ** 2
            metric = float(powers.max() / (np.vdot(tone, tone).real + 1e-30))
            if metric > PREAMBLE_THRESHOLD:
                carrier = trial.carrier + fft.fftfreq(len(powers))[powers.argmax()] / step
                return [
                    (
                        metric,
                        PreambleLock(trial.start + peak * step / 2, carrier, trial.is_inverted),
                    )
                ]
        return []

    def read_burst(self, lock: PreambleLock) -> tuple[ReceivedBurst, PreambleLock | None]:
        """The burst that starts at `lock` and, if it is intact, its closing preamble's lock."""
        self.window.discard_before(round(lock.start) - self.margin)
        signal = BurstSignal(self, lock)
        if period := self._measure_period(signal):
            self._clock = period / (self.layout.period * self.samples_per_symbol) - 1
        is_usable = (self.layout.known_indices < self.layout.period) | bool(period)
        burst, delay = signal.demodulate_burst(self._clock, is_usable)
        if not (period and burst.is_intact):
            return burst._replace(is_intact=False), None
        # The strongest path may move, so the equaliser's centre is kept on it.
        carrier = -burst.carrier if lock.is_inverted else burst.carrier
        return burst, PreambleLock(lock.start + period + delay, carrier, lock.is_inverted)

    def _measure_period(self, signal: BurstSignal) -> float | None:
        """Samples from the opening preamble to the closing one, or None if that is not found.

        The two are correlated with each other, so multipath and distortion do not bias the result.
        """
        step, max_lag = self.samples_per_symbol, 2 * self.max_drift
        nominal, read_output = self.layout.period * step, signal.matched_filter.read_output
        opening = read_output(signal.lock_time, step / 2, 2 * PREAMBLE_SYMBOLS)
        candidates = read_output(
            signal.lock_time + nominal - self.max_drift * step, step / 2, len(opening) + 2 * max_lag
        )
        size = fft.next_fast_len(len(candidates))
        cross = fft.fft(candidates, size) * fft.fft(opening, size).conj()
        padded = np.insert(cross, size // 2, np.zeros((INTERPOLATION - 1) * size))
        match = np.abs(INTERPOLATION * fft.ifft(padded)[: 2 * max_lag * INTERPOLATION + 1]) ** 2
        peak = int(match.argmax())
        closing = candidates[round(peak / INTERPOLATION) :][: len(opening)]
        energies = np.vdot(opening, opening).real * np.vdot(closing, closing).real
        if (
            not 0 < peak < len(match) - 1
            or PREAMBLE_SYMBOLS * match[peak] <= CLOSING_THRESHOLD * energies
        ):
            return None
        before, top, after = match[peak - 1 : peak + 2].tolist()
        fraction = (before - after) / (2 * (before - 2 * top + after) or 1)
        return nominal + ((peak + fraction) / INTERPOLATION - max_lag) * step / 2


class BurstSignal:
    """The matched filter's output for the burst that `lock` opens or, if `is_closing`, closes."""

    def __init__(
        self, synchroniser: Synchroniser, lock: PreambleLock, is_closing: bool = False
    ) -> None:
        self.layout, self.is_closing, self._lock = synchroniser.layout, is_closing, lock
        self._waveform, step = synchroniser.waveform, synchroniser.samples_per_symbol
        self._lock_symbol = self.layout.period if is_closing else 0
        start = round(lock.start) - self._lock_symbol * step - synchroniser.margin
        count = (self.layout.period + PREAMBLE_SYMBOLS) * step + 2 * synchroniser.margin
        segment = synchroniser.window.read_segment(start, count).interpolate_isolated()
        self._is_valid = segment.is_valid
        self.matched_filter = _build_matched_filter(segment, self._waveform, lock)
        self.lock_time = lock.start - start
        self.dc_frequency = -lock.carrier * step  # of a DC offset, in cycles per symbol
        self.slip = 0  # samples inserted after the opening preamble; negative if they were dropped

    def read_symbols(self, clock: float) -> Blocks:
        """Two readings per symbol, with the equaliser's margins, for the clock offset `clock`."""
        spacing, extra = self._waveform.samples_per_symbol * (1 + clock), equaliser.MAX_HALF_SPAN
        start = self.lock_time - (self._lock_symbol + extra) * spacing
        count = 2 * (self.layout.period + PREAMBLE_SYMBOLS + 2 * extra)
        readings = self.matched_filter.read_output(start, spacing / 2, count)
        if self.slip:
            first = 2 * (PREAMBLE_SYMBOLS + 2 * extra)
            shifted = self.matched_filter.read_output(start + self.slip, spacing / 2, count)
            readings[first:] = shifted[first:] * np.exp(2j * np.pi * self._lock.carrier * self.slip)
        return readings

    def demodulate_burst(self, clock: float, is_usable: NDArray) -> tuple[ReceivedBurst, float]:
        """The burst, and the delay of its strongest path in samples.

        The equaliser is fitted to the known symbols that `is_usable` [known] selects.
        """
        layout, lock, step = self.layout, self._lock, self._waveform.samples_per_symbol
        spacing = step * (1 + clock)
        missing = np.zeros(layout.period + PREAMBLE_SYMBOLS, np.float32)  # the share of each pulse
        if not self._is_valid.all():
            shares = ndimage.gaussian_filter1d((~self._is_valid).astype(np.float32), 0.4 * step)
            times = self.lock_time + spacing * (np.arange(len(missing)) - self._lock_symbol)
            times[PREAMBLE_SYMBOLS:] += self.slip
            missing = shares.take(np.rint(times).astype(int), mode="clip")
        is_present = missing[layout.known_indices] < 0.1
        if is_present[equaliser.get_preamble_slice(self.is_closing)].mean() > 0.4:
            is_usable = is_usable & is_present
        with limit_blas_threads():
            result = equaliser.equalise_burst(
                self.read_symbols(clock),
                layout,
                -lock.carrier * spacing,
                is_usable,
                self.is_closing,
            )
        blocks = result.data.reshape(len(layout.signs), -1) * layout.signs
        missing = missing[layout.data_indices].reshape(blocks.shape)
        # The error that missing samples cause, relative to the noise.
        distortion = missing * np.maximum(missing, 1 / step) * 10 ** (result.snr_db / 10)
        carrier = lock.carrier + result.carrier / spacing
        burst = ReceivedBurst(
            blocks * self._waveform.known_amplitude,
            np.maximum(1 - missing, 0) / (1 + distortion),
            result.pilots_match,
            result.snr_db,
            -carrier if lock.is_inverted else carrier,
            clock,
            lock.is_inverted,
        )
        return burst, result.delay * spacing


def _build_matched_filter(
    segment: Segment, waveform: Waveform, lock: PreambleLock
) -> filters.PolyphaseFilter:
    """The output noise is white at one reading per symbol."""
    parts = segment.samples.view(np.float32).clip(-MAX_AMPLITUDE, MAX_AMPLITUDE)
    samples = parts.view(np.complex64)
    samples -= samples.mean()
    samples *= segment.is_valid
    samples *= 1 / max(np.abs(parts).max(), 1e-30)
    taps = filters.build_pulse_bank(waveform.samples_per_symbol, waveform.roll_off)
    return filters.PolyphaseFilter(
        samples.conj() if lock.is_inverted else samples, taps, lock.carrier
    )


class SyncStatistics:
    """Measurements of the most recent `MAX_RECENT_BURSTS` intact bursts."""

    def __init__(self) -> None:
        self.intact_count = 0
        self._recent: deque[tuple[float, float, float, bool]] = deque(maxlen=MAX_RECENT_BURSTS)

    def add_burst(self, burst: ReceivedBurst) -> None:
        if burst.is_intact:
            self.intact_count += 1
            self._recent.append((burst.snr_db, burst.carrier, burst.clock, burst.is_inverted))

    def compute_medians(self) -> dict[str, float]:
        """`snr_db`, `carrier_offset` in cycles per sample, `clock_ppm`, and `inverted` (0 or 1)."""
        snr_db, carrier, clock, inverted = np.median(self._recent, 0).tolist()
        offsets = {"carrier_offset": carrier, "clock_ppm": 1e6 * clock}
        return {"snr_db": snr_db, **offsets, "inverted": round(inverted)}


def describe_synchronisation(medians: dict[str, float]) -> str:
    """The result of `SyncStatistics.compute_medians` as text."""
    return (
        f"SNR {medians['snr_db']:z.1f} dB, carrier offset {medians['carrier_offset']:+z.3%} of the "
        f"sample rate, clock offset {medians['clock_ppm']:+z.0f} ppm"
        + (", spectrum inverted" if medians["inverted"] else "")
    )
