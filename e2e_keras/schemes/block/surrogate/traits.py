"""Estimate a link's traits from its output for random blocks."""

import numpy as np
from numpy.typing import NDArray

from e2e_keras.channels.link import LinkTraits
from e2e_keras.core import thresholds
from e2e_keras.core.regression import solve_least_squares
from e2e_keras.core.units import Blocks, to_iq

MIN_AXIS_POWER = 0.1  # an axis is ignored below this fraction of the other's received power
MIN_COHERENCE = 0.2  # ratio of the output's dependence on the symbols to that on their power
EDGE_USES = 8  # symbols at each end of a block whose effect on its neighbours is tested


def estimate_traits(transmitted: Blocks, received: Blocks, call_indices: NDArray) -> LinkTraits:
    """From random symbols [N, uses], their outputs [N, L'] and the call index [N] of each block."""
    iq, power = to_iq(transmitted), np.abs(transmitted[..., None]) ** 2
    centred = received - received.mean(0)
    samples, received_power = to_iq(centred), np.abs(centred) ** 2
    output_features = np.concatenate([samples, received_power[..., None]], -1)

    linear = _measure_dependence(iq, samples)
    (weak, strong), axes = np.linalg.eigh(linear)
    axis = complex(*axes[:, 1] * np.sign(axes[:, 1].sum()))
    if abs(axis.imag) < 0.1:  # within the error of the estimate
        axis = 1
    squared = _measure_dependence(power, output_features).item()
    is_adjacent = call_indices[1:] == call_indices[:-1]
    symbols = np.concatenate([iq, power], -1)
    # Remove each block's effect on its own output, which would mask that of its neighbours.
    input_features, output_features = (
        _normalise_columns(each.reshape(len(transmitted), -1))
        for each in (symbols, output_features)
    )
    residual = output_features - input_features @ solve_least_squares(
        input_features, output_features
    )
    leaks = (
        _measure_dependence(symbols[:-1, -EDGE_USES:][is_adjacent], residual[1:][is_adjacent]),
        _measure_dependence(symbols[1:, :EDGE_USES][is_adjacent], residual[:-1][is_adjacent]),
    )
    return LinkTraits(
        is_coherent=bool(strong > MIN_COHERENCE * squared and strong > 0),
        axis=axis if weak < MIN_AXIS_POWER * strong and strong > 0 else None,
        has_interblock_interference=any(leak.any() for leak in leaks),
    )


def _measure_dependence(inputs: NDArray, outputs: NDArray) -> NDArray:
    """[F, F]: Σ c·cᵀ over each correlation c [F] of `inputs` [N, n, F] with `outputs` [N, ...].

    Correlations that are not significant are excluded.
    """
    block_count, _, feature_count = inputs.shape
    if block_count < 2:
        return np.zeros((feature_count, feature_count))
    left, right = (_normalise_columns(each.reshape(block_count, -1)) for each in (inputs, outputs))
    correlations = (right.T @ left / block_count).reshape(-1, feature_count)
    errors = np.sqrt((right.T**2 @ left**2).reshape(-1, feature_count)) / block_count
    is_significant = np.abs(correlations) > thresholds.CORRELATION_Z * errors + 1e-3
    significant = correlations[is_significant.any(1)]
    return significant.T @ significant


def _normalise_columns(columns: NDArray) -> NDArray:
    centred = columns - columns.mean(0, dtype=np.float64)
    spread = centred.std(0)
    return centred / np.where(spread > 1e-6 * spread.max(), spread, np.inf)
