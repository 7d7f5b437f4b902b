"""Estimate the rate that frames would achieve on a fitted link, and suggest a frame shape."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from e2e_keras.probe.stream_fit import EPSILON, StreamFit
from e2e_keras.settings import LIMITS

FREQUENCY_COUNT, MAX_FADE_COUNT = 128, 256  # that the rate is averaged over
MAX_NOISE_ORDER = 8  # of the autoregressive model of the noise's spectrum
MIN_ROWS_PER_WEIGHT = 200  # in that model; with fewer, white noise would seem predictable
NOISE_FLOOR = 1e-6  # relative to the signal's power; the fit cannot measure weaker noise
RESIDUAL_DISTORTION = 0.25  # the fraction of distortion that a learned modem cannot remove
MIN_LINEAR_FRACTION = 0.02  # of the signal's power; below it, the link is a power detector
MIN_SECOND_AXIS_GAIN = 1.05  # the ratio to one axis's rate that is needed to use both I and Q
IMPULSE_THRESHOLD = 25  # times the median noise power
SHAPING_LOSS_BITS = 0.1  # per axis, between the capacity and a learned constellation's GMI
MARGIN_BITS = 0.425  # per axis, by which a message should exceed the link's rate
MIN_CODE_RATE = 0.4  # below which a message is spread over more uses
MIN_BITS_PER_USE = 0.02
LONG_FRAME_USES, FADING_FRAME_USES, FADING_PILOT_COUNT = 1024, 64, 4
MAX_UNTRACKED_POWER = 0.25  # of drift and varying echoes, relative to the noise: about 1 dB


@dataclass(frozen=True)
class FrameShape:
    """The settings of a frame command, and the estimate behind them. The fields are JSON keys."""

    bits: int
    uses: int
    pilots: int
    frame: int
    bits_per_use: float  # the link's estimated rate, before pilot overhead

    @property
    def settings(self) -> dict[str, int]:
        return {"bits": self.bits, "uses": self.uses, "pilots": self.pilots, "frame": self.frame}


def choose_frame_shape(fit: StreamFit, max_uses: int = LONG_FRAME_USES) -> FrameShape | None:
    """A frame of up to `max_uses`, or None if the link is too weak or varies too fast."""
    rate, axis_count = estimate_rate(fit)
    untracked = fit.drift_power + fit.varying_echo_power
    if rate < MIN_BITS_PER_USE or untracked > MAX_UNTRACKED_POWER * (fit.noise_power - untracked):
        return None
    max_bits = int(LIMITS["bits"][1]) * axis_count // 2
    bits = min(max(round(rate + MARGIN_BITS * axis_count), 1), max_bits)
    uses = max(int(MIN_CODE_RATE / rate), 1)
    length = max_uses
    if fit.has_fading:  # short frames give training more fades, but edge effects must stay small
        power = (np.abs(fit.taps) ** 2).sum((0, 1, 3))
        max_lag = int(np.abs(fit.lags[power > 0.01 * power.max()]).max())
        min_uses = 2 ** math.ceil(math.log2(16 * max_lag + 1))
        length = min(max(FADING_FRAME_USES * uses, min_uses), max_uses)
    return FrameShape(bits, uses, FADING_PILOT_COUNT * fit.has_fading, max(length // uses, 2), rate)


def estimate_rate(fit: StreamFit) -> tuple[float, int]:
    """Bits per use after a linear MMSE equaliser, and how many axes (1 or 2) carry them."""
    gains = fit.gains[:: -(-len(fit.gains) // MAX_FADE_COUNT)]
    taps = (fit.taps * gains[..., None, None, None]).reshape(len(gains), -1, *fit.taps.shape[2:])
    taps = np.concatenate([taps.real, taps.imag], 1)  # [fades, outputs, lags, 2]
    signal = np.mean(taps**2, (0, 1)).sum() + EPSILON  # of a complex sample
    # A learned constellation compensates for a memoryless nonlinearity, so it counts as signal.
    nonlinear = fit.memoryless_power
    linear_fraction = signal / (signal + nonlinear)
    if linear_fraction < MIN_LINEAR_FRACTION:
        capacity = math.log2(1 + nonlinear / (fit.noise_power + NOISE_FLOOR * nonlinear)) / 2
        return _subtract_shaping_loss(capacity, 1), 1
    taps /= linear_fraction**0.5
    whitener = _estimate_whitener(fit, NOISE_FLOOR * signal)
    response = whitener @ (_build_dft_matrix(fit.lags) @ taps).swapaxes(1, 2)
    snr = response.conj().mT @ response  # [fades, frequencies, 2, 2]: I and Q, each at unit energy

    best_axis = np.linalg.eigh(snr.real.mean((0, 1)))[1][:, 1:]
    axis_snr = best_axis.T @ snr @ best_axis / 2
    if (rate := _compute_mmse_rate(snr / 2)) > MIN_SECOND_AXIS_GAIN * _compute_mmse_rate(axis_snr):
        return rate, 2
    # One axis then gets all of the energy. More drive distorts more, so only a linear link gains.
    noise_power = fit.noise_power + NOISE_FLOOR * signal
    return _compute_mmse_rate(axis_snr * (1 + noise_power / (noise_power + nonlinear))), 1


def _estimate_whitener(fit: StreamFit, floor: float) -> NDArray:
    """[frequencies, outputs, outputs]: whitens the noise and distortion over time and outputs.

    It is the prediction error filter of an autoregressive model, with white noise of power `floor`
    added on each real output.
    """
    # Impulses are excluded, since a receiver learns to discount them.
    energy = (np.abs(fit.noise) ** 2).sum((1, 3), keepdims=True)
    is_regular = energy <= IMPULSE_THRESHOLD * np.median(energy)
    noise = fit.noise * is_regular / is_regular.mean() ** 0.5
    noise = (noise + RESIDUAL_DISTORTION**0.5 * fit.distortion).swapaxes(1, 2)
    noise = np.concatenate([noise.real, noise.imag], 2).reshape(*noise.shape[:2], -1)
    block_count, use_count, output_count = noise.shape
    max_order = block_count * use_count // (MIN_ROWS_PER_WEIGHT * output_count)
    order = min(MAX_NOISE_ORDER, use_count // 2, max_order)
    windows = sliding_window_view(noise, order + 1, axis=1).mT  # the oldest sample comes first
    windows = windows.reshape(-1, (order + 1) * output_count)
    covariance = windows.T @ windows / len(windows) + floor * np.eye(windows.shape[1])
    taps = np.linalg.inv(np.linalg.cholesky(covariance))[-output_count:]
    taps = taps.reshape(output_count, order + 1, output_count)
    return (_build_dft_matrix(np.arange(order, -1, -1)) @ taps).swapaxes(0, 1)


def _build_dft_matrix(lags: NDArray) -> NDArray:
    return np.exp(-2j * np.pi * np.outer(np.arange(FREQUENCY_COUNT) / FREQUENCY_COUNT, lags))


def _compute_mmse_rate(snr: NDArray) -> float:
    """Bits per use, from the SNR [fades, frequencies, axes, axes]."""
    axis_count = snr.shape[-1]
    errors = np.linalg.inv(np.eye(axis_count) + snr).mean(1).real
    return _subtract_shaping_loss(float(-np.log2(np.linalg.det(errors)).mean() / 2), axis_count)


def _subtract_shaping_loss(capacity: float, axis_count: int) -> float:
    return capacity - SHAPING_LOSS_BITS * min(capacity / 2, axis_count)
