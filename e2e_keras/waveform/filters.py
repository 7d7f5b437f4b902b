"""The waveform's root-raised-cosine filters, for streams of any length."""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from e2e_keras.core.units import Blocks
from e2e_keras.runtime.kernels import compile_kernel

PHASE_COUNT = 256  # of a polyphase filter, between two samples
KAISER_BETA = 2.0  # lowers the sidelobes by 10 dB, and adds no interference above −50 dB
CANCELLATION_PASSES = 6
CANCELLATION_GAIN = 1.5  # filtering shrinks the cancellation signal, so it is scaled up
ROTATION_STEP = 256  # samples


def get_half_span(roll_off: float) -> int:
    """Symbols on each side of a pulse's centre."""
    return max(math.ceil(3.5 / roll_off), 6)


def evaluate_pulse(times: NDArray, roll_off: float) -> NDArray:
    """The unit-energy root-raised-cosine pulse at `times`, in symbols."""
    quarter = np.pi * times + np.pi / 4, np.pi * times - np.pi / 4
    edges = np.sinc(roll_off * times + 0.25) * np.cos(quarter[0])
    edges += np.sinc(roll_off * times - 0.25) * np.cos(quarter[1])
    inside = 1 - (times / get_half_span(roll_off)) ** 2
    taper = np.i0(KAISER_BETA * np.sqrt(np.maximum(inside, 0))) / np.i0(KAISER_BETA) * (inside >= 0)
    return taper * ((1 - roll_off) * np.sinc((1 - roll_off) * times) + roll_off * edges)


@cache
def build_pulse_bank(step: int, roll_off: float, phase_count: int = PHASE_COUNT) -> NDArray:
    """[phases + 1, taps]: the pulse at `step` samples per symbol, delayed by 0 to 1 sample."""
    half_width = -(-get_half_span(roll_off) * step // 8) * 8  # a multiple of the SIMD width
    times = (
        np.arange(1 - half_width, half_width + 1) - np.linspace(0, 1, phase_count + 1)[:, None]
    ) / step
    taps = evaluate_pulse(times, roll_off)
    return (taps / np.sqrt(np.mean(np.sum(taps[:-1] ** 2, 1)) / step)).astype(np.float32)


def shape_symbols(symbols: Blocks, samples_per_symbol: int, roll_off: float) -> Blocks:
    """Symbols [n] to samples [n·samples_per_symbol] of the same mean power, with no delay."""
    taps = build_pulse_bank(1, roll_off, samples_per_symbol)[:-1]
    half_width = taps.shape[1] // 2
    padded = np.pad(symbols.astype(np.complex64), (half_width - 1, half_width))
    samples = np.empty((len(symbols), samples_per_symbol), np.complex64)
    for phase, row in enumerate(taps):
        samples[:, phase].real = np.correlate(padded.real, row)
        samples[:, phase].imag = np.correlate(padded.imag, row)
    return samples.ravel()


def limit_peaks(samples: Blocks, peak: float, band: float) -> Blocks:
    """Limit `samples` to the amplitude `peak`. `band` is the band edge, in cycles per sample.

    Peaks are first cancelled in band, so that the final clipping causes little spectral regrowth.
    """
    size = fft.next_fast_len(len(samples))
    frequency = np.abs(fft.fftfreq(size)).astype(np.float32)
    passband = (
        CANCELLATION_GAIN * np.sin(np.pi / 2 * np.clip(5 * (1 - frequency / band), 0, 1)) ** 2
    )

    def compute_excess(limit: float) -> Blocks:
        return samples * (1 - limit / np.maximum(np.abs(samples), limit))

    for _ in range(CANCELLATION_PASSES):
        samples = (
            samples
            - fft.ifft(fft.fft(compute_excess(0.98 * peak), size) * passband)[: len(samples)]
        )
    return samples - compute_excess(peak * (1 - 1e-6))


@cache
def build_lowpass_bank(decimation: float) -> NDArray:
    """[phases + 1, taps]: a windowed sinc that passes 1 / `decimation` of the band."""
    half_width = 8 * math.ceil(2 * decimation)
    times = np.arange(1 - half_width, half_width + 1) - np.linspace(0, 1, PHASE_COUNT + 1)[:, None]
    taps = np.sinc(times / decimation) * np.i0(6 * np.sqrt(1 - (times / half_width) ** 2))
    return (taps / taps.sum(1, keepdims=True)).astype(np.float32)


class PolyphaseFilter:
    """Shifts `samples` down by `carrier` cycles per sample, and filters them at fractional times.

    `taps` [phases + 1, n] is the impulse response, delayed by 0 to 1 sample.
    """

    def __init__(self, samples: Blocks, taps: NDArray, carrier: float) -> None:
        self._taps = taps
        self._i, self._q = np.zeros((2, len(samples) + 2 * self._taps.shape[1]), np.float32)
        padding = self._taps.shape[1]
        _rotate_samples(samples, carrier, self._i[padding:], self._q[padding:])

    def read_output(self, first: float, step: float, count: int) -> Blocks:
        """At `count` times from `first`, all in samples. Far outside the samples it gives 0."""
        result = np.zeros(count, np.complex64)
        origin = first + self._taps.shape[1] // 2 + 1
        _apply_polyphase(self._i, self._q, self._taps, float(origin), float(step), result)
        return result


@compile_kernel(fastmath=True)
def _rotate_samples(samples: NDArray, carrier: float, i: NDArray, q: NDArray) -> None:
    fine = np.exp(-2j * np.pi * carrier * np.arange(ROTATION_STEP)).astype(np.complex64)
    for first in range(0, len(samples), ROTATION_STEP):
        coarse = np.complex64(np.exp(-2j * np.pi * carrier * first))
        part, part_i, part_q = samples[first : first + ROTATION_STEP], i[first:], q[first:]
        for n in range(len(part)):
            rotated = part[n] * fine[n] * coarse
            part_i[n], part_q[n] = rotated.real, rotated.imag


@compile_kernel(fastmath=True)
def _apply_polyphase(
    i: NDArray, q: NDArray, taps: NDArray, origin: float, step: float, out: NDArray
) -> None:
    width = taps.shape[1]
    for n in range(len(out)):
        time = origin + n * step
        first = int(time)
        if time >= 0 and first + width <= len(i):
            row, part_i, part_q = (
                taps[int((time - first) * PHASE_COUNT + 0.5)],
                i[first:],
                q[first:],
            )
            sum_i = sum_q = np.float32(0)
            for tap in range(width):
                sum_i += row[tap] * part_i[tap]
                sum_q += row[tap] * part_q[tap]
            out[n] = complex(sum_i, sum_q)


def apply_equaliser(readings: Blocks, taps: NDArray, count: int) -> Blocks:
    """[count]: one output per symbol from the filter `taps` on `readings` at two per symbol."""
    result = np.zeros(count, np.complex64)
    _apply_decimating(readings.real.copy(), readings.imag.copy(), taps.astype(np.complex64), result)
    return result


@compile_kernel(fastmath=True)
def _apply_decimating(i: NDArray, q: NDArray, taps: NDArray, out: NDArray) -> None:
    sum_i, sum_q = np.zeros(len(out), "f4"), np.zeros(len(out), "f4")
    for parity in range(2):
        branch_i, branch_q = i[parity::2].copy(), q[parity::2].copy()
        for lag in range((len(taps) + 1 - parity) // 2):
            tap, part_i, part_q = taps[2 * lag + parity], branch_i[lag:], branch_q[lag:]
            for n in range(len(out)):
                sum_i[n] += part_i[n] * tap.real - part_q[n] * tap.imag
                sum_q[n] += part_i[n] * tap.imag + part_q[n] * tap.real
    for n in range(len(out)):
        out[n] = complex(sum_i[n], sum_q[n])
