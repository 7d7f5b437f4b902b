"""Read every burst of a recording, and recover those in which samples were dropped or inserted.

Such a burst is read forwards from its opening preamble and backwards from its closing one. The
pilots show where each reading is valid, and give the timing of the segments between two slips.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

from e2e_keras.runtime.blas import limit_blas_threads
from e2e_keras.waveform import equaliser
from e2e_keras.waveform.burst import PILOT_SPACING, PREAMBLE_SYMBOLS, BurstLayout
from e2e_keras.waveform.synchroniser import (
    MAX_CLOCK_OFFSET,
    BurstSignal,
    PreambleLock,
    ReceivedBurst,
    Synchroniser,
)
from e2e_keras.waveform.validity import estimate_validity

MAX_BURST_PERIODS = 1.1  # preambles that are further apart belong to different bursts
# A slip of a few samples is measured as a clock offset. A change of this size is examined.
MAX_CLOCK_CHANGE = 6e-6
MIN_SNR_GAIN_DB = 0.4  # for a recovered reading to replace an intact one
CLOCK_STEPS = (12e-6, 2e-6)  # of the coarse search and the fine one
MIN_VALIDITY = 0.5
MAX_INNER_SEGMENTS = 4  # that are re-acquired from the pilots, in one burst
MAX_SLIP_SAMPLES = 4096  # of such a segment, relative to the opening preamble
PILOT_THRESHOLD = 14  # for the correlation with the pilots, which is at most their count


def iterate_bursts(synchroniser: Synchroniser) -> Iterator[ReceivedBurst]:
    """Each burst of which a preamble is found. Damaged symbols have a weight of 0."""
    step = synchroniser.samples_per_symbol
    period = synchroniser.layout.period * step
    opening = synchroniser.search_preamble(0, lookback=period)
    while opening:
        clock = None
        # The first preamble found may close a burst whose start was lost.
        if opening.start > synchroniser.margin + 3 * PILOT_SPACING * step:  # see _find_valid_cells
            burst = _recover_burst(synchroniser, None, opening, clock)
            if burst.weights.any():
                yield burst
        while opening:
            start = round(opening.start)
            stop = start + round(MAX_BURST_PERIODS * period)
            burst, closing = synchroniser.read_burst(opening)
            if not closing or clock is None or abs(burst.clock - clock) > MAX_CLOCK_CHANGE:
                closing = closing or synchroniser.search_preamble(
                    start + PREAMBLE_SYMBOLS // 2 * step, stop, lookback=2 * period
                )
                recovered = _recover_burst(synchroniser, opening, closing, clock)
                is_better = recovered.snr_db > burst.snr_db + MIN_SNR_GAIN_DB
                if not burst.is_intact or (is_better and recovered.weights.mean() > 0.9):
                    burst = recovered
            yield burst
            clock, opening = burst.clock if burst.is_intact else clock, closing
        opening = synchroniser.search_preamble(stop, lookback=period)


def _recover_burst(
    synchroniser: Synchroniser,
    opening: PreambleLock | None,
    closing: PreambleLock | None,
    clock: float | None,
) -> ReceivedBurst:
    """Read a burst from one or both of its preambles. A `clock` offset of None is estimated."""
    layout = synchroniser.layout
    signals = [
        lock and BurstSignal(synchroniser, lock, is_closing)
        for lock, is_closing in ((opening, False), (closing, True))
    ]
    with limit_blas_threads():
        if clock is None:
            clock, span = 0.0, MAX_CLOCK_OFFSET
            for step in CLOCK_STEPS:
                trials = clock + step * np.arange(-round(span / step), round(span / step) + 1)
                fits = [_score_cuts(_score_cells(signals, trial)).max() for trial in trials]
                clock, span = float(trials[np.argmax(fits)]), step / 2
        scores = _score_cells(signals, clock)
        cell_count = scores.shape[1]
        cut = int(_score_cuts(scores).argmax()) if opening and closing else 0
        is_forward = np.arange(cell_count) < (cut if closing else cell_count)
        readings, is_erased = [], np.ones(cell_count, bool)
        for signal, side_scores, is_side in zip(
            signals, scores, (is_forward, ~is_forward), strict=True
        ):
            if signal:
                is_valid = _find_valid_cells(side_scores, is_side)
                readings.append(_demodulate_cells(signal, clock, is_valid))
                is_erased &= ~is_valid
        forward, backward = readings[0], readings[-1]
        is_forward = is_forward[_get_cell_indices(layout)]
        blocks = np.where(is_forward, forward.blocks, backward.blocks)
        weights = np.where(is_forward, forward.weights, backward.weights)
        if signals[0] and closing:
            for inner in _iterate_inner_segments(signals[0], clock, is_erased, synchroniser):
                blocks = np.where(inner.weights, inner.blocks, blocks)
                weights = weights + inner.weights
    shares = [each.weights.sum() + 1 for each in readings]
    noise = np.average([10 ** (-each.snr_db / 10) for each in readings], weights=shares)
    return forward._replace(
        blocks=blocks,
        weights=weights,
        is_intact=False,
        snr_db=-10 * float(np.log10(noise)),
        cut_index=int(is_forward.sum()),
    )


def _iterate_inner_segments(
    signal: BurstSignal, clock: float, is_erased: NDArray, synchroniser: Synchroniser
) -> Iterator[ReceivedBurst]:
    """Readings of the cells in `is_erased` [cells], each at a timing that their pilots show."""
    layout, step = signal.layout, synchroniser.samples_per_symbol
    pilots = np.s_[PREAMBLE_SYMBOLS:-PREAMBLE_SYMBOLS]
    times = np.rint(layout.known_indices[pilots] * step * (1 + clock)).astype(int)
    width = 2 * MAX_SLIP_SAMPLES + 1
    start = signal.lock_time - MAX_SLIP_SAMPLES
    for _ in range(MAX_INNER_SEGMENTS):
        is_searched = is_erased[:-1] & is_erased[1:]
        if is_searched.sum() <= PILOT_THRESHOLD:
            return
        output = signal.matched_filter.read_output(start, 1.0, int(times[-1]) + width)
        # [slips, pilots]. At the right slip, a row is a tone at the residual carrier offset.
        tones = np.lib.stride_tricks.sliding_window_view(output, width)[times].T
        tones *= layout.known_symbols[pilots].conj() * is_searched
        peaks = np.abs(fft.fft(tones, fft.next_fast_len(2 * len(times)))).max(1) ** 2
        metrics = peaks / ((np.abs(tones) ** 2).sum(1) + 1e-30)
        if metrics.max() < PILOT_THRESHOLD:
            return
        signal.slip = int(metrics.argmax()) - MAX_SLIP_SAMPLES
        is_valid = _find_valid_cells(_score_cells([signal], clock)[0], is_erased)
        if not is_valid.any():
            return
        yield _demodulate_cells(signal, clock, is_valid)
        is_erased = is_erased & ~is_valid


def _find_valid_cells(scores: NDArray, is_allowed: NDArray) -> NDArray:
    """[cells]. A pilot can match by chance, so one more cell is erased at each edge."""
    return ndimage.minimum_filter1d(is_allowed & (estimate_validity(scores) > MIN_VALIDITY), 3)


def _get_cell_indices(layout: BurstLayout) -> NDArray:
    """[blocks, length]: the cell of each data symbol."""
    return np.arange(len(layout.data_indices)).reshape(len(layout.signs), -1) // PILOT_SPACING


def _demodulate_cells(signal: BurstSignal, clock: float, is_valid: NDArray) -> ReceivedBurst:
    """Symbols outside the cells in `is_valid` [cells] have a weight of 0."""
    has_preamble = np.repeat([not signal.is_closing, signal.is_closing], PREAMBLE_SYMBOLS)
    is_usable = np.insert(has_preamble, PREAMBLE_SYMBOLS, is_valid[:-1] | is_valid[1:])
    burst, _ = signal.demodulate_burst(clock, is_usable)
    return burst._replace(weights=burst.weights * is_valid[_get_cell_indices(signal.layout)])


def _score_cells(signals: list[BurstSignal | None], clock: float) -> NDArray:
    """[2, cells]: for each direction, the log-likelihood ratio that a cell is valid.

    A cell is the data between two pilots. In a valid one, both pilots show the same gain.
    """
    rows = []
    for signal in signals:
        if signal is None:
            rows.append(np.array(-np.inf))
            continue
        gains, noise = equaliser.measure_pilots(
            signal.read_symbols(clock), signal.layout, signal.dc_frequency, signal.is_closing
        )
        powers = np.abs(gains) ** 2 + 1e-20
        # This is uniform from 0 to 1 for independent Gaussians.
        distance = np.abs(np.diff(gains)) ** 2 / (2 * (powers[1:] + powers[:-1]))
        ratio = noise / (2 + noise)
        rows.append(np.log(ratio / (ratio + (1 - ratio) * distance.astype(float)) ** 2))
    return np.stack(np.broadcast_arrays(*rows))


def _score_cuts(scores: NDArray) -> NDArray:
    """[cells + 1]: the fit if cells before this index are read forwards, and the rest backwards."""
    forward, backward = np.pad(np.logaddexp(0, scores).cumsum(1), [(0, 0), (1, 0)])
    return forward + backward[-1] - backward
