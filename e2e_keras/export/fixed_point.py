"""A codebook as signed integers, within the power limits that it was trained under."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from e2e_keras.core.units import Blocks, from_iq, to_iq
from e2e_keras.settings import Settings


class FixedPoint(NamedTuple):
    integers: NDArray[np.int16]  # [M, L, 2]; each represents its value / 2**fraction_bits
    word_bits: int  # the sign included
    fraction_bits: int

    @property
    def codebook(self) -> Blocks:
        return from_iq(self.integers * 2.0**-self.fraction_bits)


def quantise_codebook(codebook: Blocks, word_bits: int, settings: Settings) -> FixedPoint:
    """Round to the nearest step, or towards zero where that would break a power limit."""
    max_scale = (2 ** (word_bits - 1) - 1) / (float(np.abs(to_iq(codebook)).max()) or 1.0)
    fraction_bits = math.floor(math.log2(max_scale * (1 + 1e-6)))
    scale = 2.0**fraction_bits
    exact = to_iq(codebook).astype(np.float64) * scale
    rounded = np.rint(exact)
    symbols, exact_symbols = rounded[:, settings.pilots :], exact[:, settings.pilots :]
    if settings.peak_amplitude is not None:
        exceeds_peak = np.linalg.norm(symbols, axis=2) > settings.peak_amplitude * scale
        symbols[exceeds_peak] = np.trunc(exact_symbols[exceeds_peak])
    groups = (len(codebook) if settings.power == "block" else 1, -1)
    limited = _limit_energy(symbols.reshape(groups), exact_symbols.reshape(groups), scale**2 / 2)
    symbols[:] = limited.reshape(symbols.shape)
    return FixedPoint(rounded.astype(np.int16), word_bits, fraction_bits)


def _limit_energy(rounded: NDArray, exact: NDArray, mean_square: float) -> NDArray:
    """Round values towards zero until each row's mean square is at most `mean_square`.

    The values that were closest to being rounded down are changed first.
    """
    lower = np.trunc(exact)
    order = np.argsort(np.abs(exact - lower), axis=1, stable=True)
    saving = np.take_along_axis(rounded**2 - lower**2, order, 1)
    excess = (rounded**2).sum(1, keepdims=True) - mean_square * rounded.shape[1]
    lowered = np.empty(rounded.shape, bool)
    np.put_along_axis(lowered, order, saving.cumsum(1) - saving < excess, 1)
    return np.where(lowered, lower, rounded)
