"""Fit the frame trainer's model of a link: a fixed response times a gain per block and antenna.

The residual is then tested for the two effects that frames cannot track: a gain that changes within
a block, and echoes that change between blocks.

Shapes use N blocks, K antennas, T uses, and S samples per use.
"""

import math
from dataclasses import dataclass
from itertools import combinations_with_replacement, product

import numpy as np
from numpy.typing import NDArray

from e2e_keras.core import thresholds
from e2e_keras.core.regression import solve_least_squares, stack_delayed_blocks
from e2e_keras.core.units import to_iq
from e2e_keras.models.branches import split_branches
from e2e_keras.schemes.single_carrier.surrogate.sounding import MIN_FADING_POWER

NONLINEAR_LAGS = range(-1, 3)  # uses from the strongest path
ALTERNATION_COUNT = 3  # alternating fits of the gains and the response
DRIFT_BASIS_SIZE = 8  # half cosines along a block
AMPLITUDE_KNOTS = np.linspace(0.25, 2, 8)  # of a symbol's piecewise linear gain
DISTORTION_LEAKAGE = 0.05  # the fraction of the distortion that a varying gain can explain
EPSILON = 1e-30


@dataclass(frozen=True)
class StreamFit:
    """Each power is a mean over all samples."""

    lags: NDArray  # [lags], in uses
    taps: NDArray  # complex [K, S, lags, 2]: the linear response to I and to Q
    gains: NDArray  # complex [N, K], or ones [1, K] without fading
    memoryless_power: float  # of the memoryless nonlinearity
    distortion: NDArray  # complex [N, K, T, S]: nonlinear interference from neighbouring symbols
    noise: NDArray  # complex [N, K, T, S]: the residual
    drift_power: float  # explained by gain changes within a block
    varying_echo_power: float  # explained by echo changes between blocks

    @property
    def noise_power(self) -> float:
        return _compute_power(self.noise)

    @property
    def has_fading(self) -> bool:
        return len(self.gains) > 1


def split_antennas(received: NDArray, output_shape: tuple[int, ...], branch_count: int) -> NDArray:
    """Link outputs [N, *output_shape] as [N, K, T, S]."""
    samples = split_branches(received, output_shape, branch_count)
    return samples.reshape(*samples.shape[:2], math.prod(output_shape[:-1]), -1).swapaxes(1, 2)


def shift_stream(blocks: NDArray, lags: NDArray, call_indices: NDArray) -> NDArray:
    """[N, lags, L]: delayed `blocks`, where those with equal `call_indices` [N] are contiguous."""
    calls = np.split(blocks, np.flatnonzero(np.diff(call_indices)) + 1)
    delayed = np.concatenate(
        [stack_delayed_blocks(call.reshape(1, -1), lags)[0] for call in calls], 1
    )
    return delayed.reshape(len(lags), *blocks.shape).swapaxes(0, 1)


def fit_stream(delayed: NDArray, lags: NDArray, samples: NDArray) -> StreamFit:
    """Fit from the `delayed` input blocks [N, lags, T] and the link's output [N, K, T, S]."""
    samples = samples.astype(complex)
    block_count, antenna_count, use_count, samples_per_use = samples.shape
    gains = np.ones((1, antenna_count), complex)
    taps, linear = _fit_terms(_build_linear_terms(delayed), samples, gains)
    non_inverted, inverted = (
        _estimate_varying_power(_expand_lags(each), samples - linear)
        for each in (delayed, delayed.conj())
    )
    if inverted.max() > 2 * non_inverted.max():
        delayed = delayed.conj()
    path_powers = (np.abs(taps[:, :, :-1]) ** 2).mean((0, 1)).reshape(-1, 2).mean(1)
    path_powers += np.maximum(non_inverted, inverted)
    path_powers += _estimate_square_law_power(delayed, samples - linear)
    peak = int(path_powers.argmax())

    memoryless_terms = _build_memoryless_terms(delayed[:, peak])
    terms = np.concatenate(
        [_build_linear_terms(delayed), memoryless_terms, _build_neighbour_terms(delayed, peak)], -1
    )
    predicted = _fit_terms(terms, samples, gains)[1]
    fading = _estimate_varying_power(_expand_lags(delayed[:, peak, None]), samples - predicted)
    leakage = DISTORTION_LEAKAGE * _compute_power(predicted - linear)
    has_fading = fading.item() > MIN_FADING_POWER * path_powers[peak] + leakage
    if has_fading:
        gains, predicted, samples = _fit_with_fading(terms, delayed[:, peak], samples)
    linear_count = taps.shape[-1]
    taps, linear = _fit_terms(terms[..., :linear_count], samples, gains)
    _, memoryless = _fit_terms(
        terms[..., : linear_count + memoryless_terms.shape[-1]], samples, gains
    )

    # Each fitted weight and gain absorbs one sample's noise.
    row_count, block_gains = block_count * use_count, gains[..., None, None]
    freedom = row_count - terms.shape[-1] - has_fading * block_count / samples_per_use
    noise = (samples - predicted * block_gains) * (row_count / max(freedom, 1)) ** 0.5
    signal = predicted if has_fading else predicted - predicted.mean((0, 2), keepdims=True)
    orders = np.arange(1, min(DRIFT_BASIS_SIZE, use_count // 2) + 1)[:, None]
    ramps = np.cos(np.pi * orders * (np.arange(use_count) + 0.5) / use_count)[..., None]
    others = np.concatenate([np.delete(delayed, peak, 1), delayed[:, peak, None].conj()], 1)
    ramps, others, retained = ramps * signal[:, :, None], _expand_lags(others), 1
    if has_fading:
        ramps, others = _remove_signal(signal, ramps), _remove_signal(signal, others)
        retained = 1 - np.abs(signal) ** 2 / _compute_energy(signal, (2, 3))
    drift = _estimate_varying_power(ramps, noise, retained).sum()
    drift += _estimate_offset_power(ramps, noise, gains)
    varying_echoes = _estimate_varying_power(others, noise, retained).sum()
    leakage = DISTORTION_LEAKAGE * _compute_power((predicted - linear) * block_gains)
    return StreamFit(
        lags=lags,
        taps=taps[:, :, :-1].reshape(antenna_count, -1, len(lags), 2),
        gains=gains,
        memoryless_power=_compute_power((memoryless - linear) * block_gains),
        distortion=(predicted - memoryless) * block_gains,
        noise=noise,
        drift_power=max(float(drift) - leakage, 0),
        varying_echo_power=max(float(varying_echoes) - leakage, 0),
    )


def _fit_with_fading(
    terms: NDArray, strongest: NDArray, samples: NDArray
) -> tuple[NDArray, NDArray, NDArray]:
    """Gains [N, K], the prediction before them, and `samples` without the receiver's DC offset."""
    centred = samples - samples.mean((0, 2), keepdims=True)
    power = (np.abs(np.einsum("nt,nkts->nks", strongest.conj(), centred)) ** 2).sum(0)
    # The first estimate is the strongest path's symbols, at each antenna's best sampling phase.
    predicted = strongest[:, None, :, None] * (power == power.max(1, keepdims=True))[:, None]
    for _ in range(ALTERNATION_COUNT):
        constant = _remove_signal(predicted, np.ones_like(predicted)[:, :, None])[:, :, 0]
        offset = (constant.conj() * samples).sum((0, 2), keepdims=True)
        samples = samples - offset / _compute_energy(constant, (0, 2))
        predicted = _fit_terms(terms, samples, _estimate_gains(predicted, samples))[1]
    return _estimate_gains(predicted, samples), predicted, samples


def _estimate_square_law_power(delayed: NDArray, residual: NDArray) -> NDArray:
    """[lags]: the power of `residual` [N, K, T, S] that the symbols' power at each lag explains."""
    power = np.abs(delayed) ** 2
    power -= power.mean(0)
    covariance = np.tensordot(power, residual, ((0, 2), (0, 2))) / power[:, 0].size
    return (np.abs(covariance) ** 2).mean((1, 2)) / np.maximum(power.var((0, 2)), 0.1)


def _build_linear_terms(delayed: NDArray) -> NDArray:
    """[N, T, 2·lags + 1]: I and Q at each lag, then a constant."""
    axes = to_iq(delayed.swapaxes(1, 2)).reshape(len(delayed), delayed.shape[2], -1)
    return np.concatenate([axes, np.ones_like(axes[..., :1])], -1, dtype=float)


def _build_memoryless_terms(symbols: NDArray) -> NDArray:
    """[N, T, terms]: basis functions for a memoryless nonlinearity of `symbols` [N, T]."""
    distances = np.abs(np.abs(symbols)[..., None] - AMPLITUDE_KNOTS)
    splines = np.maximum(1 - distances / AMPLITUDE_KNOTS[0], 0)
    products = [axis[..., None] * splines for axis in (symbols.real, symbols.imag)]
    return np.concatenate([splines, *products, *_build_monomials(symbols[..., None])], -1)


def _build_neighbour_terms(delayed: NDArray, peak: int) -> NDArray:
    """[N, T, terms]: products of the symbols near the strongest path, which has index `peak`."""
    first = max(peak + NONLINEAR_LAGS.start, 0)
    neighbours = delayed[:, first : peak + NONLINEAR_LAGS.stop].swapaxes(1, 2)
    pairs = product(_build_monomials(neighbours)[:2], repeat=2)
    products = [left[..., 1:] * right[..., :-1] for left, right in pairs]
    return np.concatenate(_build_monomials(np.delete(neighbours, peak - first, -1)) + products, -1)


def _build_monomials(symbols: NDArray) -> list[NDArray]:
    """I and Q, then their products up to the third order. They saturate, as real links do."""
    bounded = symbols / np.sqrt(1 + np.abs(symbols) ** 2)
    return [
        np.prod(factors, 0)
        for order in (1, 2, 3)
        for factors in combinations_with_replacement((bounded.real, bounded.imag), order)
    ]


def _fit_terms(terms: NDArray, samples: NDArray, gains: NDArray) -> tuple[NDArray, NDArray]:
    """Weights [K, S, terms], and their output [N, K, T, S] before the gains."""
    weights = []
    for gain, received in zip(gains.T[..., None, None], samples.swapaxes(0, 1), strict=True):
        inputs = (terms * np.abs(gain)).reshape(-1, terms.shape[-1])
        targets = np.ascontiguousarray(received * np.exp(-1j * np.angle(gain)))
        weights.append(solve_least_squares(inputs, targets.view(float).reshape(len(inputs), -1)))
    outputs = np.stack([terms @ each for each in weights], 1)
    return np.stack(weights).view(complex).swapaxes(1, 2), outputs.view(complex)


def _estimate_gains(predicted: NDArray, samples: NDArray) -> NDArray:
    return (predicted.conj() * samples).sum((2, 3)) / _compute_energy(predicted, (2, 3))[..., 0, 0]


def _compute_power(samples: NDArray) -> float:
    return float(np.mean(np.abs(samples) ** 2))


def _compute_energy(samples: NDArray, axes: tuple[int, ...]) -> NDArray:
    return (np.abs(samples) ** 2).sum(axes, keepdims=True) + EPSILON


def _expand_lags(delayed: NDArray) -> NDArray:
    """Delayed blocks [N, lags, T] as regressors [N, 1, lags, T, 1]."""
    return delayed[:, None, :, :, None]


def _remove_signal(signal: NDArray, regressors: NDArray) -> NDArray:
    """The `regressors` [N, K, n, T, S], made orthogonal to `signal` in each block."""
    signal = signal[:, :, None]
    overlap = (signal.conj() * regressors).sum(3, keepdims=True)
    return regressors - signal * overlap / _compute_energy(signal, (3,))


def _estimate_varying_power(
    regressors: NDArray, residual: NDArray, retained: NDArray | float = 1
) -> NDArray:
    """[n]: the power of `residual` [N, K, T, S] that each regressor explains with a gain per block.

    The `regressors` broadcast to [N, K, n, T, S]. `retained` is the fraction of each sample's noise
    that remains in `residual`. A power that is not significant is given as 0.
    """
    subscripts = "nkcts,nkts->nkcs"
    power, energy = np.abs(regressors) ** 2, np.abs(residual) ** 2 / np.maximum(retained, 1e-6)
    # Excluding each sample's product with itself removes the bias, whatever its noise variance.
    products = np.abs(np.einsum(subscripts, regressors.conj(), residual)) ** 2
    products -= np.einsum(subscripts, power, energy)
    pairs = (power.sum(3) ** 2 - (power**2).sum(3)).mean((0, 1, 3))
    scale = power.mean((0, 1, 3, 4)) / np.where(pairs > EPSILON, pairs, np.inf)
    estimates = products.mean((1, 3)) * scale
    return np.where(_is_significant(estimates), estimates.mean(0), 0)


def _estimate_offset_power(ramps: NDArray, residual: NDArray, gains: NDArray) -> float:
    """The power explained by a frequency offset, which is easier to detect than general drift."""
    ramp = ramps[:, :, :1] * gains[..., None, None, None]
    scores = (ramp.conj() * residual[:, :, None]).imag.sum((1, 2, 3, 4))
    if not _is_significant(scores * np.sign(scores.mean())):
        return 0.0
    return float(scores.sum() ** 2 / (np.abs(ramp) ** 2).sum() / residual.size)


def _is_significant(values: NDArray) -> NDArray:
    return values.mean(0) > thresholds.FADING_Z * values.std(0) / len(values) ** 0.5
