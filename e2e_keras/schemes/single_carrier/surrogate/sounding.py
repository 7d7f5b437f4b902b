"""Estimate a link's delay, memory and fading from its output for random frames."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import fft
from scipy.special import ndtr, stdtrit

from e2e_keras.core import thresholds
from e2e_keras.core.units import Blocks
from e2e_keras.errors import UserError
from e2e_keras.models.branches import split_branches
from e2e_keras.schemes.single_carrier.networks.profile import ChannelProfile

MAX_BRANCH_COUNT = 16
MAX_DELAY_USES, MAX_MEMORY_USES = 256, 64  # uses, on either side
MIN_PATH_POWER = 1e-4  # of the strongest path's power
MIN_Q_POWER = 0.01  # Q is ignored if its received power is below this fraction of I's
MIN_FADING_POWER = 0.005  # a gain that varies by a smaller fraction of its power is constant


def count_branches(output_shape: tuple[int, ...], length: int) -> int:
    """Samples per use, in outputs of `output_shape` for blocks of `length` uses."""
    if output_shape[-1] < length:
        raise UserError(
            f"frames need a sample for every use, but the link returns {output_shape[-1]:,} "
            f"samples for {length:,} uses"
        )
    branch_count = math.prod(output_shape[:-1]) * (output_shape[-1] // length)
    if branch_count > MAX_BRANCH_COUNT:
        raise UserError(
            f"the link returns {branch_count:,} samples per use, but frames support at most "
            f"{MAX_BRANCH_COUNT}; decimate its output"
        )
    return branch_count


def estimate_channel_profile(
    transmitted: Blocks,
    received: Blocks,
    output_shape: tuple[int, ...],
    pilot_count: int,
    is_pulse_shaped: bool = False,
) -> ChannelProfile:
    """From frames [N, L] of independent random symbols, and their flat outputs [N, K·L'].

    Shaped pulses overlap in the amplifier, so such a link has memory even without an echo.
    """
    branch_count = count_branches(output_shape, transmitted.shape[1])
    samples = split_branches(received, output_shape, branch_count)
    offset = complex(samples[:, pilot_count:].mean(dtype=complex))
    scale = float(samples[:, pilot_count:].std(dtype=complex).real) or 1.0
    symbols = transmitted[:, pilot_count:]
    limit = min(MAX_DELAY_USES, symbols.shape[1] // 2)
    lags = np.arange(-limit, limit + 1)

    samples, power = (samples - offset) / scale, np.abs(symbols) ** 2
    inputs = [symbols, symbols.conj(), power - power.mean()]
    halves = _correlate_inputs(inputs, samples, pilot_count + lags)
    path_powers = _estimate_path_powers(halves)
    if not path_powers.any():
        raise UserError(
            "the link's output is not correlated with the symbols sent; check the link with "
            "probe, or use short blocks (--frame 1) if its fading changes with every symbol"
        )
    peak = int(path_powers.argmax())
    distances = np.abs(lags - lags[peak])
    is_path = (path_powers > MIN_PATH_POWER * path_powers[peak]) & (distances <= MAX_MEMORY_USES)
    varying = _estimate_fading_power(*halves[:, :, peak])
    path_lags = pilot_count + lags[is_path]
    axis_inputs = ([axis, axis**2 - np.mean(axis**2)] for axis in (symbols.imag, symbols.real))
    axis_halves = (_correlate_inputs(each, samples, path_lags) for each in axis_inputs)
    by_q, by_i = (_estimate_path_powers(each).sum() for each in axis_halves)
    return ChannelProfile(
        output_shape,
        branch_count,
        delay=int(lags[peak]),
        memory=max(int(distances[is_path].max()), int(is_pulse_shaped)),
        fades=bool(varying > MIN_FADING_POWER * path_powers[peak]),
        ignores_q=bool(by_q < MIN_Q_POWER * by_i),
        offset=(offset.real, offset.imag),
        scale=scale,
    )


def _estimate_fading_power(first: NDArray, second: NDArray) -> float:
    """The variance of a path's gain between frames, from its estimates [N, ...] in each half frame.

    It is 0 unless it is significant. The difference between the halves gives the estimation noise.
    """
    first, second = first - first.mean(0), second - second.mean(0)
    shared = _sum_products(first, second).mean()
    noise = _sum_products(*[first - second] * 2).mean() / 2
    threshold = _compute_t_threshold(thresholds.FADING_Z, 2 * len(first) - 2)
    return float(shared) if shared > threshold * noise / len(first) ** 0.5 else 0.0


def _compute_t_threshold(z_threshold: float, degrees_of_freedom: int) -> float:
    """The Student's t threshold with the tail probability of a Gaussian `z_threshold`."""
    return -float(stdtrit(max(degrees_of_freedom, 1), ndtr(-z_threshold)))


def _correlate_inputs(inputs: list[NDArray], samples: NDArray, lags: NDArray) -> NDArray:
    """`_correlate_halves` for each of the `inputs`: [2, N, lags, branches, inputs]."""
    return np.stack([_correlate_halves(each, samples, lags) for each in inputs], -1)


def _estimate_path_powers(halves: NDArray) -> NDArray:
    """[lags]: the power of each path, fading or not, and 0 where it is not significant.

    The two halves of a frame share its paths but not its noise, so their product is unbiased.
    """
    powers = _compute_significant_mean(_sum_products(*halves))
    return np.maximum(powers, _estimate_static_powers(halves.mean(0)))


def _correlate_halves(signal: NDArray, samples: NDArray, lags: NDArray) -> NDArray:
    """[2, N, lags, branches]: of each half of `signal` [N, n] with `samples` [N, T, branches]."""
    symbol_count = signal.shape[1]
    first = np.arange(symbol_count) < symbol_count // 2
    parts = np.stack([signal * half / half.sum() for half in (first, ~first)])
    size = fft.next_fast_len(samples.shape[1] + symbol_count)
    spectra = fft.fft(parts / (signal.std() or 1), size).conj()[..., None]
    return fft.ifft(spectra * fft.fft(samples, size, 1), axis=2)[:, :, lags]


def _sum_products(first: NDArray, second: NDArray) -> NDArray:
    return (first * second.conj()).real.sum((-2, -1))


def _compute_significant_mean(values: NDArray) -> NDArray:
    """The mean over the frames (the first axis), or 0 where it is not significant."""
    mean, threshold = values.mean(0), _compute_t_threshold(thresholds.PATH_Z, len(values) - 1)
    deviation, peak = values.std(0, ddof=1), mean.argmax()
    # The strongest path's spread includes its fading, so take the noise from the other lags.
    deviation[peak] = min(deviation[peak], np.median(deviation))
    return np.where(mean > threshold * deviation / len(values) ** 0.5, mean, 0)


def _estimate_static_powers(correlations: NDArray) -> NDArray:
    """[lags]: the power of the paths that all frames share, from [N, lags, branches, inputs]."""
    power = np.abs(correlations.mean(0)) ** 2
    error_variance = np.median(correlations.var(0, ddof=1), 0) / len(correlations)
    return np.where(power > thresholds.PATH_Z**2 * error_variance, power, 0).sum((-2, -1))
