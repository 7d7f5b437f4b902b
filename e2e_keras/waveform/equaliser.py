"""Correct a burst's multipath, DC offset, phase noise and gain drift, from its known symbols."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import fft, linalg

from e2e_keras.core.units import Blocks
from e2e_keras.runtime.kernels import compile_kernel
from e2e_keras.waveform import filters
from e2e_keras.waveform.burst import PILOT_SPACING, PREAMBLE_SYMBOLS, BurstLayout

MAX_HALF_SPAN = 16  # the equaliser's largest span on each side, in symbols
INITIAL_COLUMN_COUNT = 26  # of the fit to one preamble: the DC tone, and 6 symbols on each side
CELL_SYMBOLS = PILOT_SPACING + 1  # symbols over which the gain is taken to be constant
TIME_CONSTANTS = 2.0 ** np.arange(-1, 9)  # in cells; the gain tracker chooses one
RIDGE = 1e-5  # relative to the input power; it regularises the matched filter's stopband
MAX_PILOT_ERROR_RATIO = 3  # relative to the preambles' error; more indicates a sample slip
MIN_RELATIVE_GAIN = 0.03  # of the mean amplitude; deeper fades are not fully inverted
# The order in which taps are added to the equaliser: the centre, then outwards.
TAP_ORDER = np.argsort(np.abs(np.arange(4 * MAX_HALF_SPAN + 1) - 2 * MAX_HALF_SPAN), kind="stable")


class EqualiserOutput(NamedTuple):
    data: Blocks  # [n], with the known symbols at unit amplitude
    snr_db: float
    carrier: float  # the residual offset, in cycles per symbol
    delay: float  # of the strongest path, in symbols
    pilots_match: bool  # whether the pilots fit as well as the preambles do


def get_preamble_slice(is_closing: bool) -> slice:
    """One preamble's part of `BurstLayout.known`."""
    return np.s_[-PREAMBLE_SYMBOLS:] if is_closing else np.s_[:PREAMBLE_SYMBOLS]


def measure_pilots(
    readings: Blocks, layout: BurstLayout, dc_frequency: float, is_closing: bool
) -> tuple[Blocks, float]:
    """Measure the pilots with an equaliser that is fitted to one preamble.

    Returns the gain at each pilot and at the preamble symbol on each side of them, and the expected
    noise-to-signal ratio of those gains. The arguments are those of `equalise_burst`.
    """
    preamble = get_preamble_slice(is_closing)
    readings = _normalise_readings(readings, is_closing)
    rows = _build_regressors(readings, layout.known_indices, dc_frequency)[:, :INITIAL_COLUMN_COUNT]
    weights = _fit_least_squares(rows[preamble], layout.known_symbols[preamble])
    gains = rows[:, : len(weights)] @ weights * layout.known_symbols.conj()
    noise = gains[preamble].var() / (abs(gains[preamble].mean()) ** 2 + 1e-9)
    # The pilots were not part of the fit, and the gain drifts between them.
    return gains[PREAMBLE_SYMBOLS - 1 : 1 - PREAMBLE_SYMBOLS], 1.3 * float(noise) + 0.01


def equalise_burst(
    readings: Blocks, layout: BurstLayout, dc_frequency: float, is_usable: NDArray, is_closing: bool
) -> EqualiserOutput:
    """`readings` has two samples per symbol, and `MAX_HALF_SPAN` extra symbols at each end.

    A DC offset appears in them as a tone at `dc_frequency` cycles per symbol. `is_usable` [known]
    selects the known symbols to fit. With `is_closing`, the fit starts from the closing preamble.
    """
    indices, known = layout.known_indices[is_usable], layout.known_symbols[is_usable]
    readings = _normalise_readings(readings, is_closing)
    rows = _build_regressors(readings, indices, dc_frequency)

    # An initial equaliser removes enough interference from the pilots to track the gain. With that
    # gain removed, the final equaliser is fitted to all known symbols.
    in_preamble = indices >= layout.period if is_closing else indices < PREAMBLE_SYMBOLS
    weights = _fit_least_squares(rows[in_preamble, :INITIAL_COLUMN_COUNT], known[in_preamble])
    gain = _GainTracker(indices, rows[:, : len(weights)] @ weights * known.conj())
    inverse = gain.compute_inverse(indices)
    amplitudes = 1 / np.abs(inverse)
    weights = _fit_least_squares(rows * (inverse * amplitudes)[:, None], known * amplitudes)
    estimates = rows[:, : len(weights)] @ weights
    gain = _GainTracker(indices, estimates * known.conj())

    taps = np.zeros(len(TAP_ORDER), np.complex64)
    taps[TAP_ORDER[: len(weights) - 1]] = weights[1:]
    unused_count = int(TAP_ORDER[: len(weights) - 1].min())
    data = filters.apply_equaliser(
        readings[unused_count:], taps[unused_count : len(taps) - unused_count], layout.period
    )
    data = data[layout.data_indices] + weights[0] * _generate_tone(
        dc_frequency, layout.data_indices
    )

    errors = np.abs(estimates * gain.compute_inverse(indices) - known) ** 2
    is_pilot = (indices >= PREAMBLE_SYMBOLS) & (indices < layout.period)
    max_error = MAX_PILOT_ERROR_RATIO * errors[~is_pilot].mean() + 0.01
    error = errors.mean() / (1 - len(weights) / len(known)) + 1e-9
    profile = np.abs((inverse * amplitudes**2 * known.conj()) @ rows[:, 1:])
    return EqualiserOutput(
        data * gain.compute_inverse(layout.data_indices),
        -10 * math.log10(error),
        gain.carrier,
        (int(TAP_ORDER[profile.argmax()]) - 2 * MAX_HALF_SPAN) / 2,
        bool(errors[is_pilot].sum() <= max_error * (is_pilot.sum() + 2)),
    )


def _normalise_readings(readings: Blocks, is_closing: bool) -> Blocks:
    count = 2 * (MAX_HALF_SPAN + PREAMBLE_SYMBOLS)
    return readings * (1 / ((readings[-count:] if is_closing else readings[:count]).std() or 1))


def _build_regressors(readings: Blocks, indices: NDArray, dc_frequency: float) -> Blocks:
    """[symbols, 1 + taps]: the DC tone, then the readings around each symbol in `TAP_ORDER`."""
    windows = np.lib.stride_tricks.sliding_window_view(readings, len(TAP_ORDER))[2 * indices]
    return np.column_stack([_generate_tone(dc_frequency, indices), windows[:, TAP_ORDER]])


def _generate_tone(frequency: float, indices: NDArray) -> Blocks:
    cycles = frequency * indices
    angles = (2 * np.pi * (cycles - np.rint(cycles))).astype(np.float32)
    tone = np.empty(len(angles), np.complex64)
    tone.real, tone.imag = np.cos(angles), np.sin(angles)
    return tone


def _fit_least_squares(rows: NDArray, targets: NDArray) -> Blocks:
    """Least squares on the leading columns, whose number is chosen by Akaike's criterion."""
    regressors = rows.astype(np.complex128)
    gram = linalg.blas.zherk(1, regressors.T, lower=True).conj()  # the lower triangle only
    adjoint_targets = (targets.conj() @ regressors).conj()
    gram[np.diag_indices_from(gram)] += RIDGE * gram.diagonal().real.mean()
    lower = linalg.cholesky(gram, lower=True, check_finite=False)
    projections = linalg.solve_triangular(lower, adjoint_targets, lower=True, check_finite=False)
    residuals = np.maximum(np.vdot(targets, targets).real - np.cumsum(np.abs(projections) ** 2), 0)
    sizes = np.arange(10, len(projections) + 1, 4)  # the tone, and whole symbols on each side
    size = sizes[np.argmin(residuals[sizes - 1] * (len(rows) + sizes) / (len(rows) - sizes))]
    upper = lower[:size, :size].conj().T
    weights = linalg.solve_triangular(upper, projections[:size], check_finite=False)
    return weights.astype(np.complex64)


class _GainTracker:
    """The complex gain over time, from its noisy `readings` at the symbol `indices`.

    Phase and amplitude are each smoothed with the time constant that best predicts a cell from the
    others. A static link is then averaged for longer, and a fast one is still tracked.
    """

    def __init__(self, indices: NDArray, readings: Blocks) -> None:
        cells = indices // CELL_SYMBOLS
        counts = np.bincount(cells).astype(float)

        def sum_by_cell(values: NDArray) -> NDArray:
            return np.bincount(cells, values.real) + 1j * np.bincount(cells, values.imag)

        # Weight the cells about equally, or the two preambles would cause ripple in the spectrum.
        spectrum = np.abs(
            fft.fft(sum_by_cell(readings) / np.maximum(counts, 1) ** 0.5, 8 * len(counts))
        )
        self.carrier = float(fft.fftfreq(len(spectrum))[spectrum.argmax()]) / CELL_SYMBOLS
        sums = sum_by_cell(readings * _generate_tone(-self.carrier, indices))
        phasors = _smooth_adaptively(sums, counts, True)
        amplitudes = _smooth_adaptively(
            (sums * np.sign(phasors).conj()).real.astype(complex), counts, False
        )
        floor = MIN_RELATIVE_GAIN * max(amplitudes.real.mean(), MIN_RELATIVE_GAIN)
        self._amplitudes = np.maximum(amplitudes.real, floor)
        self._angles = np.unwrap(np.angle(phasors))
        centres = CELL_SYMBOLS * (np.arange(len(counts)) + 0.5)
        self._times = np.where(counts, np.bincount(cells, indices) / np.maximum(counts, 1), centres)

    def compute_inverse(self, indices: NDArray) -> Blocks:
        """The reciprocal of the gain, because multiplication is much faster than division."""
        cycles = (
            np.interp(indices, self._times, self._angles) / (2 * np.pi) + self.carrier * indices
        )
        amplitudes = np.interp(indices, self._times, self._amplitudes).astype(np.float32)
        return _generate_tone(-1, cycles) * (1 / amplitudes)


@compile_kernel()
def _smooth_adaptively(sums: NDArray, counts: NDArray, is_phase_only: bool) -> NDArray:
    """Each cell's mean, with the time constant that gives the best leave-one-out prediction."""
    best, best_score = sums, -np.inf
    for time_constant in TIME_CONSTANTS:
        means, predictions = _smooth_cells(sums, counts, math.exp(-1 / time_constant))
        score = 0.0
        for cell, prediction in enumerate(predictions):
            correlation = (prediction.conjugate() * sums[cell]).real
            power = prediction.real**2 + prediction.imag**2
            if is_phase_only:
                score += correlation / math.sqrt(power + 1e-30)
            else:
                score += 2 * correlation - counts[cell] * power
        if score > best_score:
            best, best_score = means, score
    return best


@compile_kernel()
def _smooth_cells(sums: NDArray, counts: NDArray, decay: float) -> tuple[NDArray, NDArray]:
    """Each cell's mean from a random-walk Kalman smoother, with and without its own readings.

    With one reading in each cell, a reading's weight falls by `decay` with each cell.
    """
    step_variance = (1 - decay) ** 2 / decay  # the variance of a step, over that of a reading
    totals, weights = np.zeros_like(sums), np.full_like(counts, 1e-12)
    for direction in (1, -1):
        total, weight = 0j, 0.0
        for cell in np.arange(len(sums))[::direction]:
            totals[cell] += total
            weights[cell] += weight
            total, weight = total + sums[cell], weight + counts[cell]
            retention = 1 / (1 + step_variance * weight)
            total, weight = retention * total, retention * weight
    return (totals + sums) * (1 / (weights + counts)), totals * (1 / weights)
