"""Estimate a link's gain, delay, distortion and noise from repeated patterns.

A cycle of random patterns is sent many times, so each pattern always has the same neighbours. The
output is split into a linear part and a residual. The part of the residual that repeats with the
pattern is distortion, and the remainder is noise. Shapes are those of `filter_fit`.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from e2e_keras.probe.filter_fit import (
    MIN_POWER_RATIO,
    Z_THRESHOLD,
    FilterFit,
    build_carriers,
    compute_excess_power,
    compute_power,
    compute_repeated_residual,
    compute_standard_error,
    correct_overfitting,
    find_fading_paths,
    fit_filter,
    merge_negated,
    normalise_rows,
)

MIN_LAG_USES, MAX_LAG_USES = -64, 128
MIN_SAMPLES_PER_TAP = 3
MIN_LISTED_POWER = 0.003  # relative to the strongest path; weaker paths do not count as memory
MIN_IMAGE_POWER = 0.1  # relative to the signal; a weaker image is IQ imbalance, so distortion
MIN_AXIS_FRACTION = 0.8  # of the signal's power, on the axis of a link that passes only one
MIN_DISTORTION = 1e-6  # relative to the signal
MAX_PHASE_COUNT = 8  # sampling phases that are tried at each sample rate

# What a link's filter sees beyond the ends of a block: the block's other end, zeros, or the
# adjacent blocks. A later one is assumed only if it fits significantly better.
Padding = Literal["cyclic", "zeros", "stream"]


@dataclass(frozen=True)
class LinkResponse:
    """The part of a link's output that depends on its input. The fields are JSON keys."""

    lag: int  # uses, to the strongest path
    memory: int  # uses from the first path to the last
    gain_db: float
    phase_deg: float  # of the strongest path's mean gain
    fading: float  # the fraction of the signal's power whose gain varies between blocks
    frequency_offset: float  # cycles per use
    distortion_db: float | None  # relative to the linear signal; None if too weak to measure
    snr_db: float
    correlation: float  # of the gain or of the noise power, between adjacent blocks
    smears: bool  # whether there is inter-block interference
    samples_per_use: int = 1  # the other fields describe the best sampling phase
    inverted: bool = False  # the spectrum is inverted; the other fields describe the conjugate
    # The angle of the only axis that the link passes; the other fields assume unit energy on it.
    axis_deg: float | None = None


class _Acquisition(NamedTuple):
    """The strongest path in one decimation of the output."""

    energy: float  # per block; 0 if no path is significant
    lag: int
    phase_slopes: NDArray  # [C], in radians per use
    inverted: bool
    samples_per_use: int
    received: NDArray  # [P, R, W], conjugated if `inverted`


def estimate_response(patterns: NDArray, received: NDArray) -> LinkResponse | None:
    """From `patterns` [P, L] and one antenna's output [P, R, L']. None if it is not coherent."""
    length = patterns.shape[1]
    # A long output may be oversampled, have a tail, or both.
    max_step = received.shape[2] // length
    min_step = max(-(-(received.shape[2] - MAX_LAG_USES) // length), max_step - 4, 2)
    decimations = [(1, 0)] + [
        (step, phase)
        for step in range(min(min_step, max(max_step, 2)), max_step + 1)
        for phase in range(0, step, -(-step // MAX_PHASE_COUNT))
    ]
    acquisitions = (
        _acquire_signal(patterns, received[..., phase::step][..., : length + MAX_LAG_USES], step)
        for step, phase in decimations
    )
    acquisition = max(acquisitions, key=lambda each: each.energy)
    if not acquisition.energy:
        return None

    if acquisition.received.shape[2] != length:
        return _fit_response(patterns, acquisition, "zeros")[0]
    fits = (_fit_response(patterns, acquisition, padding) for padding in get_args(Padding))
    best_response, best_unexplained = next(fits)
    for response, unexplained in fits:
        improvement = merge_negated(best_unexplained - unexplained)
        if _is_significantly_positive(improvement - MIN_POWER_RATIO * acquisition.energy):
            best_response, best_unexplained = response, unexplained
    return best_response


def _shift_patterns(patterns: NDArray, width: int, padding: Padding) -> tuple[NDArray, NDArray]:
    """The lags, and a view [P, lags, width] of the patterns delayed by each."""
    length = patterns.shape[1]
    if padding == "cyclic":
        first, last = -(length // 2), (length - 1) // 2
        padded = np.pad(patterns, [(0, 0), (last, -first)], "wrap")
    elif padding == "zeros":
        first, last = max(MIN_LAG_USES, 1 - length), min(MAX_LAG_USES, width - 1)
        padded = np.pad(patterns, [(0, 0), (last, width - length - first)])
    else:  # lags that are half a cycle apart differ only in sign
        first, last = MIN_LAG_USES, min(MAX_LAG_USES, patterns.size // 2 + MIN_LAG_USES - 1)
        stream = np.pad(patterns.ravel(), (last, -first), "wrap")
        padded = sliding_window_view(stream, last - first + width)[::length]
    return np.arange(first, last + 1), sliding_window_view(padded, width, axis=1)[:, ::-1]


def _acquire_signal(patterns: NDArray, received: NDArray, samples_per_use: int) -> _Acquisition:
    """Search the lags and frequency offsets of the signal and of its image."""
    width = received.shape[2]
    padding: Padding = "stream" if width == patterns.shape[1] else "zeros"
    lags, delayed = _shift_patterns(patterns, width, padding)
    directions, slopes, statistics = normalise_rows(delayed), [], []
    for samples in (received, received.conj()):
        slopes.append(_estimate_phase_slope(delayed, samples))
        samples = samples * build_carriers(np.array([-slopes[-1]]), width)
        # Averaging coherently finds a weak constant path, and averaging powers a fading one.
        gains = merge_negated(np.vecdot(directions, samples.mean(1, keepdims=True)))
        coherent = gains * gains.mean(0).conj() / width
        statistics.append([coherent, compute_excess_power(directions, samples)])
    powers = np.mean(statistics, 2).real  # [signal or image, statistic, lags]
    errors = np.std(statistics, 2) / math.sqrt(len(patterns) / 2)
    significant = powers * (powers > Z_THRESHOLD * errors)
    stronger, statistic, index = np.unravel_index(significant.argmax(), powers.shape)
    power, image = significant[stronger, statistic, index], (1 - stronger, statistic, index)
    # An image of similar power, as a real signal has, means that neither spectrum is inverted.
    has_image = powers[image] > MIN_IMAGE_POWER * power + Z_THRESHOLD / 2 * errors[image]
    inverted = bool(stronger and not has_image)
    return _Acquisition(
        energy=power * width,
        lag=int(lags[index]),
        phase_slopes=np.array([slopes[0], -slopes[1]] if has_image else [slopes[stronger]]),
        inverted=inverted,
        samples_per_use=samples_per_use,
        received=received.conj() if inverted else received,
    )


def _estimate_phase_slope(delayed: NDArray, received: NDArray) -> float:
    """A coarse frequency offset in radians per use, or 0 if it is not significant.

    It correlates the products of adjacent samples, which do not depend on a block's phase.
    """
    products = (received[..., 1:] * received[..., :-1].conj()).mean(1)
    correlations = merge_negated(
        np.einsum("plw,plw,pw->pl", delayed[..., 1:].conj(), delayed[..., :-1], products)
    )
    strongest = correlations[:, np.abs(correlations.mean(0)).argmax()]
    mean, margin = strongest.mean(), Z_THRESHOLD * compute_standard_error(strongest)
    return float(np.angle(mean)) if min(abs(mean), abs(mean - abs(mean))) > margin else 0.0


def _fit_response(
    patterns: NDArray, acquisition: _Acquisition, padding: Padding
) -> tuple[LinkResponse, NDArray]:
    """The response, and the power [P] of the noise and distortion."""
    path_powers, main, full = _fit_paths(patterns, acquisition, padding)
    lag = max(path_powers, key=path_powers.__getitem__)
    listed = [
        each for each, power in path_powers.items() if power >= MIN_LISTED_POWER * path_powers[lag]
    ]

    residual, absorbed = correct_overfitting(full)
    unexplained = compute_power(residual).mean(1) / (1 - absorbed)
    noise = float(unexplained.mean())
    signal = max(compute_power(full.linear).mean() - noise * absorbed, MIN_POWER_RATIO * noise)
    distortion = min(_estimate_distortion(full.linear, residual) / (1 - absorbed), noise / signal)
    if distortion:  # it may arise before or after the fading
        variances = (_compute_repeat_variance(residual, each) for each in (main.gains[..., :1], 1))
        noise = min(variances) / (1 - absorbed)
    noise = max(noise, MIN_POWER_RATIO * signal)
    varying = _compute_repeat_variance(full.linear, 1) - noise * absorbed

    # The gain excludes the zeros before and after each delayed block.
    lags, delayed = _shift_patterns(patterns, residual.shape[2], padding)
    weights = [path_powers.get(each, 0) for each in lags.tolist()]
    gain = signal / np.average(compute_power(delayed).mean(0), weights=weights)
    gains = main.gains[..., 0] * main.taps[0, np.abs(main.taps[0]).argmax()]
    axis = _estimate_axis(main, noise)
    if axis is not None:  # it carries half of the transmitted energy
        gain, gains = 2 * gain, gains * np.exp(1j * axis)
    series = gains, compute_power(residual) + MIN_POWER_RATIO * signal
    response = LinkResponse(
        lag=lag,
        memory=max(listed) - min(listed),
        gain_db=10 * math.log10(gain),
        phase_deg=float(np.angle(gains.mean(), deg=True)),
        fading=float(np.clip(varying / signal, 0, 1)),
        frequency_offset=float(full.phase_slopes[0]) / (2 * np.pi),
        distortion_db=10 * math.log10(distortion) if distortion > MIN_DISTORTION else None,
        snr_db=10 * math.log10(gain / noise),
        correlation=max(map(_compute_block_correlation, series)),
        smears=padding == "stream",
        samples_per_use=acquisition.samples_per_use,
        inverted=acquisition.inverted,
        axis_deg=axis and math.degrees(axis),
    )
    return response, unexplained


def _fit_paths(
    patterns: NDArray, acquisition: _Acquisition, padding: Padding
) -> tuple[dict[int, float], FilterFit, FilterFit]:
    """The power at each significant lag, and the fits without and with independent fading."""
    received, slopes = acquisition.received, acquisition.phase_slopes
    (pattern_count, length), width = patterns.shape, received.shape[2]
    lags, delayed = _shift_patterns(patterns, width, padding)
    max_tap_count = pattern_count // 2 * width // (MIN_SAMPLES_PER_TAP * len(slopes))
    nearest = np.sort(np.abs(lags - acquisition.lag).argsort(stable=True)[:max_tap_count])
    lags, delayed = lags[nearest], delayed[:, nearest[0] : nearest[-1] + 1]
    delayed = np.stack([delayed, delayed.conj()], 1) if len(slopes) > 1 else delayed[:, None]
    energies = width * compute_power(delayed[:, 0]).mean(0)

    taps = np.zeros(delayed.shape[1:3], complex)
    taps[:, np.abs(lags - acquisition.lag).argmin()] = 1
    paths = np.zeros((pattern_count, 0, len(slopes), width))
    main = full = fit_filter(delayed, received, taps, slopes, paths)
    powers = compute_power(main.gains.reshape(-1, len(slopes)).T) @ np.abs(main.taps) ** 2
    # Distortion does not average out over the repeats, or between a pattern and its negative.
    error = compute_power(compute_repeated_residual(main)[1]).mean() / received[::2, :, 0].size
    powers *= (powers * energies > Z_THRESHOLD**2 * error * len(slopes)) | (powers == powers.max())

    # A path needs at least half a block of samples for a gain per block.
    candidate_indices = np.flatnonzero(energies >= min(length / 2, energies.max()))
    carriers = build_carriers(main.phase_slopes, width)[:, None]
    candidates = (delayed[:, :, candidate_indices] * carriers).reshape(pattern_count, -1, width)
    if fading_powers := find_fading_paths(candidates, main, width - length // 2 - len(slopes)):
        components, columns = np.divmod(list(fading_powers), len(candidate_indices))
        indices = candidate_indices[columns]
        np.add.at(powers, indices, width * np.array([*fading_powers.values()]) / energies[indices])
        paths = delayed[:, components, indices, None] * np.eye(len(slopes))[components, :, None]
        full = fit_filter(delayed, received, main.taps, main.phase_slopes, paths)
    return dict(zip(lags.tolist(), powers.tolist(), strict=True)), main, full


def _estimate_axis(fit: FilterFit, noise_power: float) -> float | None:
    """The angle in radians, within ±90°, of the only axis of the symbols that the link passes.

    A link passes one axis if the image's response is the signal's, rotated by twice that angle.
    """
    width = fit.basis.shape[2]
    if len(fit.taps) < 2 or abs(np.ptp(fit.phase_slopes)) * width > 1:
        return None
    cross = np.vecdot(fit.gains[..., 0], fit.gains[..., 1]).mean() / fit.gains.shape[1]
    scales = np.sqrt(compute_power(fit.basis).mean(0)) / np.linalg.norm(fit.taps, axis=1)
    cross *= np.vdot(*fit.taps) * scales.prod()
    signal = compute_power(fit.linear).mean() - 2 * noise_power / width
    return float(np.angle(cross)) / 2 if 0.5 + abs(cross) / signal > MIN_AXIS_FRACTION else None


def _compute_repeat_variance(samples: NDArray, gains: NDArray | int) -> float:
    """The variance of `samples` [P, R, W] over the repeats that `gains` do not explain."""
    gains, repeat_count = np.broadcast_to(gains, (*samples.shape[:2], 1)), samples.shape[1]
    deviations = samples - gains * (np.linalg.pinv(gains) @ samples)
    return float(compute_power(deviations).mean()) * repeat_count / (repeat_count - 1)


def _estimate_distortion(linear: NDArray, residual: NDArray) -> float:
    """The residual power that repeats with the pattern, over the signal's; 0 if not significant."""
    # Two blocks' linear parts give the ratio of their gains, which also scales their residuals.
    gain_products, residual_products = (
        first @ second.conj().mT
        for first, second in (np.split(x, 2, 1) for x in (linear, residual))
    )
    repeated = (residual_products * gain_products.conj()).real.mean((1, 2))
    ratios = repeated / (compute_power(gain_products).mean(1) + np.finfo(float).tiny)
    if not _is_significantly_positive(ratios):
        return 0.0
    return max(float(np.average(ratios, weights=compute_power(linear).mean(1))), 0.0)


def _is_significantly_positive(values: NDArray) -> bool:
    """Test the mean and also the signs, since a few high-peak patterns may dominate the mean."""
    statistics = values, np.sign(values)
    return any(each.mean() > Z_THRESHOLD * compute_standard_error(each) for each in statistics)


def _compute_block_correlation(series: NDArray) -> float:
    """The lag-1 correlation of `series` [P, R] in time, after subtracting each pattern's mean."""
    centred = (series - series.mean(1, keepdims=True)).T.ravel()
    energy = np.vdot(centred, centred).real + MIN_POWER_RATIO * np.vdot(series, series).real
    return float(abs(np.vdot(centred[:-1], centred[1:])) / (energy or 1))
