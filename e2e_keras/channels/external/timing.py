"""Timing recovery for a symbol-rate flowgraph, from random markers around each burst."""

from typing import NamedTuple

import numpy as np

SEGMENT_COUNT, SEGMENT_LENGTH = 16, 32
MARKER_LENGTH = SEGMENT_COUNT * SEGMENT_LENGTH
HALF_WINDOW = 32  # samples on either side of the strongest path that are searched for other paths
FALSE_ALARM_PROBABILITY = 1e-12
# Fractions of the strongest path's power. The first is not round, to avoid ties in test channels.
STRONG_PATH_FRACTION, MIN_PATH_FRACTION = 0.42, 0.1
SINC_TAPS = np.arange(-15, 17)


class Detection(NamedTuple):
    start: int  # the stream index of the marker's first sample, on the earliest strong path
    exact_start: float  # the same, to a fraction of a sample
    path_starts: frozenset[int]  # the same, on each path above `MIN_PATH_FRACTION`


def draw_marker(rng: np.random.Generator) -> np.ndarray:
    """Random QPSK [MARKER_LENGTH] in which every segment sums to zero."""
    points = np.exp(0.5j * np.pi * (np.arange(4) + 0.5))
    return rng.permuted(np.resize(points, (SEGMENT_COUNT, SEGMENT_LENGTH)), axis=1).ravel()


def find_marker(
    marker: np.ndarray, samples: np.ndarray, origin: int, first: int, last: int
) -> Detection | None:
    """Search for a marker that starts between the stream indices `first` and `last`.

    `origin` is the stream index of `samples[0]`.
    """
    first, last = max(first - origin, 0), min(last - origin, len(samples) - MARKER_LENGTH)
    if last < first:
        return None
    from e2e_keras.waveform.marker import MarkerDetector  # Numba is slow to load

    correlator = MarkerDetector.from_symbols(marker, SEGMENT_LENGTH)
    scores = correlator.compute_scores(samples[first : last + MARKER_LENGTH])
    if scores.max() < correlator.compute_threshold(FALSE_ALARM_PROBABILITY):
        return None
    first = max(first + int(scores.argmax()) - HALF_WINDOW, 0)
    window = samples[first : first + 2 * HALF_WINDOW + MARKER_LENGTH]
    scores = correlator.compute_scores(window)
    correlations = correlator.correlate_segments(window, np.arange(len(scores)))
    first += origin
    path_powers = (scores - 1) / (scores.max() - 1)
    start = int(np.argmax(path_powers >= STRONG_PATH_FRACTION))
    grid = start + np.linspace(-1, 1, 129)
    interpolated = correlations @ np.sinc(np.arange(len(scores))[:, None] - grid)
    exact_start = grid[(np.abs(interpolated) ** 2).sum(0).argmax()]
    path_starts = first + np.flatnonzero(path_powers >= MIN_PATH_FRACTION)
    return Detection(first + start, first + float(exact_start), frozenset(path_starts.tolist()))


def interpolate_samples(samples: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """`samples` at fractional `positions`, by a windowed sinc."""
    indices = np.floor(positions).astype(int)[:, None] + SINC_TAPS
    distance = (indices - positions[:, None]).astype(np.float32)
    weights = np.sinc(distance) * np.sinc(distance / SINC_TAPS[-1])
    return (samples.take(indices, mode="clip") * weights).sum(1) / weights.sum(1)


def estimate_drift(times: np.ndarray, lags: np.ndarray) -> float:
    """The slope of `lags` over `times`, or 0 if it is not significant against their scatter."""
    half = len(times) // 2
    changes = lags[-half:] - lags[:half]
    change = np.median(changes)
    if abs(change) < max(0.05, 4 * np.median(np.abs(changes - change))):
        return 0.0
    return float(np.median(changes / (times[-half:] - times[:half])))
