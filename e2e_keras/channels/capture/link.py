"""A link fitted to a recording of what was sent and a recording of what came out."""

from functools import partial
from pathlib import Path

import numpy as np
from scipy import fft

from e2e_keras import iq
from e2e_keras.channels.capture import polynomial
from e2e_keras.channels.link import Link
from e2e_keras.channels.noise import draw_complex_noise
from e2e_keras.channels.parameters import check_range
from e2e_keras.core.display import print_status
from e2e_keras.core.seeds import Seed
from e2e_keras.core.units import Blocks, compute_noise_variance
from e2e_keras.errors import UserError
from e2e_keras.waveform import pulses

MIN_SAMPLES, MAX_SAMPLES = 2000, 2**19  # of each file; the rest of a longer one is not read
HELD_OUT_FRACTION = 0.2
WARNING_ERROR_DB, MAX_ERROR_DB = -20, -3
MAX_OVERSAMPLING = 64
CHUNK_SAMPLES = 2**15
MAX_OUT_OF_RANGE_FRACTION = 1e-3  # of a batch's samples, outside the captured amplitudes


class CaptureLink(Link):
    """Pulse shaping, the fitted polynomial, a matched filter, then noise at `snr_db`.

    Symbols of unit energy drive the polynomial at the capture's mean power, plus `drive_db`. The
    output is scaled to unit gain at the capture's power, so compression costs SNR.
    """

    snr_per_sample = True
    caveats = (
        "These results were measured through the model fitted to the capture, not through the "
        "device itself.",
    )

    def __init__(
        self,
        sent: Path,
        received: Path,
        test_sent: Path | None = None,
        test_received: Path | None = None,
        oversampling: int | None = None,
        drive_db: float = 0.0,
        memory: int = 16,
        format: str | None = None,
    ) -> None:
        check_range("drive_db", drive_db, -40, 20)
        check_range("memory", memory, 4, 128)
        if oversampling is not None:
            check_range("oversampling", oversampling, 1, MAX_OVERSAMPLING)
        if (test_sent is None) != (test_received is None):
            raise UserError("give both test_sent and test_received, or neither")
        read = partial(_read_recording, file_format=format)
        x, y = read(sent), read(received)
        peak = np.abs(x).max()
        x, y = _align_recordings(x / peak, y, x)
        if test_sent and test_received:
            self.polynomial = polynomial.fit_polynomial(x, y, memory)
            test_x = read(test_sent) / peak
            test_x, test_y = _align_recordings(test_x, read(test_received), self.polynomial(test_x))
        else:
            split = round(len(x) * (1 - HELD_OUT_FRACTION))
            x, y, test_x, test_y = x[:split], y[:split], x[split:], y[split:]
            self.polynomial = polynomial.fit_polynomial(x, y, memory)
        error = (self.polynomial(test_x) - test_y)[memory:-memory]
        self.held_out_db = float(10 * np.log10(np.mean(np.abs(error) ** 2) / np.var(test_y)))
        if not self.held_out_db < MAX_ERROR_DB:
            raise UserError(
                f"{sent} does not explain {received} (held-out error {self.held_out_db:.1f} dB); "
                "they must record one transmission at one sample rate, with no frequency offset"
            )

        self.oversampling = oversampling or _estimate_oversampling(x)
        level = float(np.sqrt(np.mean(np.abs(x) ** 2)))
        self._delay, self._gain = self._estimate_delay_and_gain(level)
        self._level = level * 10 ** (drive_db / 20)
        self._min_amplitude, self._has_warned = float(np.abs(x).min()) - 0.05, False
        print_status(
            f"Capture: held-out error {self.held_out_db:.1f} dB on {len(error):,} samples; "
            f"{self.oversampling} sample{'s' * (self.oversampling > 1)} a symbol; "
            f"covers peaks up to {-20 * np.log10(self._level):.1f} dB above unit energy."
        )
        if self.held_out_db > WARNING_ERROR_DB:
            print_status(
                "Warning: the fit leaves much of the capture unexplained, and the fitted link "
                "omits that residual. If it is not just noise, raise the memory parameter or "
                "remove any frequency offset."
            )
        if _compute_band_coverage(x, self.oversampling) < 0.9:
            print_status("Warning: the symbols use frequencies that the capture does not cover.")

    def transmit(self, blocks: Blocks, snr_db: float, seed: Seed) -> Blocks:
        rng = np.random.default_rng(seed)
        # Pulses overlap, so each block gets random neighbours, as it would in traffic.
        order, received = rng.permutation(len(blocks)), np.empty(blocks.shape, np.complex64)
        count = max(1, CHUNK_SAMPLES // (self.oversampling * blocks.shape[1]))
        out_of_range = 0
        for rows in np.array_split(order, -(-len(blocks) // count)):
            x = self._level * pulses.shape_pulses(blocks[rows].ravel(), self.oversampling)
            amplitude = np.abs(x)
            out_of_range += int(np.sum((amplitude > 1.001) | (amplitude < self._min_amplitude)))
            y = pulses.apply_matched_filter(
                self._apply_polynomial(x), self.oversampling, self._delay
            )
            received[rows] = y.reshape(len(rows), -1) / (self._gain * self._level)
        self._warn_out_of_range(out_of_range / (blocks.size * self.oversampling))
        return received + compute_noise_variance(snr_db) ** 0.5 * draw_complex_noise(
            rng, blocks.shape
        )

    def _apply_polynomial(self, x: np.ndarray) -> np.ndarray:
        """The model's output. The input is clipped to the captured peak, where the fit ends."""
        return self.polynomial(x / np.maximum(np.abs(x), 1))

    def _estimate_delay_and_gain(self, level: float) -> tuple[float, float]:
        """The matched filter's best sampling delay and its gain there, from fixed test symbols."""
        symbols = np.exp(2j * np.pi * np.random.default_rng(0).random(1024))
        y = self._apply_polynomial(level * pulses.shape_pulses(symbols, self.oversampling))
        delays = np.linspace(-1, 1, 65)
        gains = [
            abs(np.vdot(symbols, pulses.apply_matched_filter(y, self.oversampling, d)))
            for d in delays
        ]
        return float(delays[np.argmax(gains)]), float(max(gains)) / len(symbols) / level

    def _warn_out_of_range(self, fraction: float) -> None:
        if fraction > MAX_OUT_OF_RANGE_FRACTION and not self._has_warned:
            self._has_warned = True
            print_status(
                f"Warning: {fraction:.1%} of a batch's samples left the range of amplitudes that "
                "the capture covers, so the model is unreliable for them (peaks are clipped). "
                "Lower drive_db, set --peak-db, or capture a signal with a wider range."
            )


def _read_recording(path: Path, file_format: str | None) -> np.ndarray:
    chunks, count = [], 0
    for chunk in iq.stream_samples(path, file_format):
        chunks.append(chunk)
        count += len(chunk)
        if count >= MAX_SAMPLES:
            break
    if count < MIN_SAMPLES:
        raise UserError(f"{path} holds {count:,} samples; a fit needs {MIN_SAMPLES:,}")
    samples = np.concatenate(chunks)[:MAX_SAMPLES].astype(complex)
    if (samples == samples[0]).all():
        raise UserError(f"{path} holds no signal: all of its samples are equal")
    if not samples.imag.any():
        raise UserError(f"{path} holds real samples only; a capture needs both I and Q")
    return samples


def _align_recordings(
    x: np.ndarray, y: np.ndarray, predicted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Align `y` with `x`, and return the parts that overlap.

    The lag is found by correlating `y` with `predicted`, which has the timing of `x`.
    """
    size = fft.next_fast_len(len(x) + len(y))
    correlation = fft.ifft(fft.fft(y - y.mean(), size) * fft.fft(predicted, size).conj())
    lag = int(np.abs(correlation).argmax())
    x, y = (x, y[lag:]) if lag < len(y) else (x[size - lag :], y)
    count = min(len(x), len(y))
    if count < MIN_SAMPLES:
        raise UserError(
            f"at their best match the two recordings share {count:,} samples; a fit needs "
            f"{MIN_SAMPLES:,}, from one transmission"
        )
    return x[:count], y[:count]


def _compute_spectrum(x: np.ndarray, bin_count: int = 256) -> tuple[np.ndarray, np.ndarray]:
    """Ascending absolute frequencies in cycles per sample, and their fractions of the power."""
    segments = (x - x.mean())[: len(x) // bin_count * bin_count].reshape(-1, bin_count)
    segments = segments * np.hanning(bin_count)
    power, frequency = (np.abs(fft.fft(segments)) ** 2).sum(0), np.abs(fft.fftfreq(bin_count))
    order = frequency.argsort()
    return frequency[order], power[order] / power.sum()


def _estimate_oversampling(x: np.ndarray) -> int:
    """Samples per symbol, for the symbol rate that fills the bandwidth of `x`."""
    frequency, power = _compute_spectrum(x)
    # The band that holds 80% of the power hardly depends on the roll-off.
    band = 2 * frequency[np.searchsorted(power.cumsum(), 0.8)] / 0.8
    return max(1, round(1 / max(band, 1 / MAX_OVERSAMPLING)))


def _compute_band_coverage(x: np.ndarray, oversampling: int) -> float:
    """The fraction of the symbols' band in which `x` is within 25 dB of its mean there."""
    frequency, power = _compute_spectrum(x)
    in_band = power[frequency <= 0.5 / oversampling]
    return float(np.mean(in_band > in_band.mean() * 10**-2.5))
