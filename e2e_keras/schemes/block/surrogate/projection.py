"""Project a long output, such as an oversampled one, onto its signal subspace."""

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from e2e_keras.core import thresholds
from e2e_keras.core.units import Blocks, to_iq
from e2e_keras.errors import UserError
from e2e_keras.schemes.block.networks.receiver import Projection, Scaling
from e2e_keras.schemes.block.surrogate.layout import FilterLayout
from e2e_keras.schemes.block.surrogate.linear import is_identifiable

MAX_OUTPUT_SAMPLES = 8192  # samples per block
MARGIN_SAMPLES = 8  # beyond two for each symbol, for a filter's tail
MIN_SAVED_SAMPLES = 64  # below this, the surrogate is fast enough without a projection
MAX_TAIL_SAMPLES = 512  # samples beyond two a symbol that can be trained on without a projection
POWER_ITERATION_COUNT = 4


def check_output_size(sample_count: int) -> None:
    if sample_count > MAX_OUTPUT_SAMPLES:
        raise UserError(
            f"the link returns {sample_count:,} samples per block, but training supports at most "
            f"{MAX_OUTPUT_SAMPLES:,}; decimate its output"
        )


def is_long_output(sample_count: int, length: int) -> bool:
    """Whether a projection speeds up the surrogate, for blocks of `length` uses."""
    return sample_count >= 2 * length + MARGIN_SAMPLES + MIN_SAVED_SAMPLES


def should_project(sample_count: int, length: int, block_count: int) -> bool:
    """Whether to project, if the surrogate will be selected from `block_count` blocks.

    A projection loses the order of the samples, so the surrogate must then be a full matrix.
    """
    if not is_long_output(sample_count, length):
        return False
    if is_identifiable(FilterLayout(length, 2 * length + MARGIN_SAMPLES, None), block_count):
        return True
    if sample_count > 2 * length + MAX_TAIL_SAMPLES:
        raise UserError(
            f"the link returns {sample_count:,} samples for a block of {length} uses, too many "
            "to model with this budget; decimate its output, shorten the block or raise --budget"
        )
    return False


def fit_projection(received: Blocks, length: int) -> Projection:
    """From the outputs [N, L'] for random blocks of `length` uses.

    Principal components from few blocks are mostly noise, so the frequencies that hold only noise
    are dropped first, if other blocks confirm that this keeps more of the signal.
    """
    retained_count = 2 * length + MARGIN_SAMPLES
    scaling = Scaling.from_received(received)
    centred = (received - received.mean(0)) / np.float32(scaling.scale)
    training, held_out = centred[len(centred) // 8 :], _flatten_iq(centred[: len(centred) // 8])

    def measure_retained_power(in_band: bool) -> float:
        components = _find_principal_components(training, 2 * retained_count, in_band)
        return float(np.square(held_out @ components).sum())

    in_band = max(True, False, key=measure_retained_power)
    return Projection(scaling, _find_principal_components(centred, 2 * retained_count, in_band))


def _flatten_iq(blocks: Blocks) -> NDArray:
    return to_iq(blocks).reshape(len(blocks), -1)


def _find_principal_components(centred: Blocks, count: int, in_band: bool) -> NDArray[np.float32]:
    """[2L', count]: the strongest principal components, by subspace iteration, in linear time."""
    if in_band:
        spectrum = fft.fft(centred)
        power = np.mean(np.abs(spectrum) ** 2, 0)
        floor = np.median(power) * (1 + thresholds.OCCUPIED_BIN_Z / len(centred) ** 0.5)
        floor = min(floor, np.sort(power)[-count // 2])  # enough bins for the directions
        centred = fft.ifft(spectrum * (power >= floor))
    y = _flatten_iq(centred)
    basis = np.random.default_rng(0).standard_normal((y.shape[1], count), np.float32)
    for _ in range(POWER_ITERATION_COUNT):
        basis = np.linalg.qr(y.T @ (y @ basis))[0]
    return basis @ np.linalg.eigh(np.cov((y @ basis).T))[1][:, ::-1].astype(np.float32)
