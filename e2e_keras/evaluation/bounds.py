"""Theoretical limits: Shannon's 1959 sphere-packing bound on the BLER, and the capacity."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, i0e, log_ndtr, logsumexp

from e2e_keras.core.units import compute_noise_variance

GRID_SIZE = 400


def _compute_cone_error(bits: int, dimensions: int, amplitudes: NDArray) -> NDArray:
    """The probability that unit noise moves a point at each amplitude out of its 1/M cone."""
    sine_squared = betaincinv((dimensions - 1) / 2, 0.5, 2 / 2**bits)
    cotangent = np.sqrt(1 / sine_squared - 1)
    # Integrate over the norm of the noise orthogonal to the axis, which is chi-distributed.
    max_radius = np.sqrt(dimensions) + 12
    radii = (np.arange(GRID_SIZE) + 0.5) / GRID_SIZE * max_radius
    log_density = (dimensions - 2) * np.log(radii) - radii**2 / 2
    log_errors = log_ndtr(radii * cotangent - amplitudes[:, None])
    return np.exp(logsumexp(log_errors + log_density, 1) - logsumexp(log_density))


def compute_shannon_bound(
    bits: int, uses: int, snr_db: float, *, k: float = np.inf, equal_energy: bool = True
) -> float:
    """For 2**bits blocks of `uses` complex symbols, with energy 1 per use.

    Without `equal_energy` a block may have less, which is worth at most one more real dimension.
    A finite Rician `k` averages over one fade per block, and assumes that the receiver knows it.
    """
    dimensions = 2 * uses + (not equal_energy)
    amplitude = np.sqrt(2 * uses / compute_noise_variance(snr_db))
    fades, probabilities = _build_fade_grid(k, amplitude)
    return float(probabilities @ _compute_cone_error(bits, dimensions, amplitude * fades))


def compute_capacity(snr_db: float, k: float = np.inf) -> float:
    """Bits per complex use. A finite Rician `k` averages over fades that the receiver knows."""
    snr = 1 / compute_noise_variance(snr_db)
    fades, probabilities = _build_fade_grid(k, snr**0.5)
    return float(probabilities @ np.log2(1 + snr * fades**2))


def _build_fade_grid(k: float, amplitude: float) -> tuple[NDArray, NDArray]:
    """Rician gains, down to where `amplitude` is far below the noise, and their probabilities."""
    if np.isinf(k):
        return np.ones(1), np.ones(1)
    line_of_sight, scatter = np.sqrt(k / (1 + k)), 1 / (1 + k)
    min_gain = max(line_of_sight - 12 * scatter**0.5, 1e-3 * min(1 / amplitude, 1))
    fades = np.geomspace(min_gain, line_of_sight + 6 * scatter**0.5, GRID_SIZE)
    # Rice's density, times the fade again because the grid is logarithmic.
    weights = fades**2 * np.exp(-((fades - line_of_sight) ** 2) / scatter)
    weights *= i0e(2 * fades * line_of_sight / scatter)
    return fades, weights / weights.sum()
