"""Array conventions and decibel conversions."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

Messages = NDArray[np.int32]  # [batch], each below 2**bits
Blocks = NDArray[np.complex64]  # [batch, length]
Floats = NDArray[np.float32]


def to_iq(blocks: ArrayLike) -> Floats:
    """Real or complex [..., length] as float32 [..., length, 2]."""
    return np.ascontiguousarray(blocks, np.complex64)[..., None].view(np.float32)


def from_iq(iq: ArrayLike) -> Blocks:
    """Float [..., length, 2] as complex64 [..., length]."""
    return np.ascontiguousarray(iq, np.float32).view(np.complex64)[..., 0]


def compute_noise_variance(snr_db: float) -> float:
    """Variance per complex sample, half on each axis, at Es/N0 = `snr_db`."""
    return 10 ** (-snr_db / 10)


def compute_ebno_db(snr_db: float, length: float, bits: int) -> float:
    """Eb/N0 of a block of `length` uses, pilots included, that carries `bits`."""
    return snr_db + 10 * math.log10(length / bits)


def build_bit_table(bits: int) -> NDArray[np.uint8]:
    """[2**bits, bits]: each message's bits, most significant first."""
    return (np.arange(2**bits)[:, None] >> np.arange(bits)[::-1] & 1).astype(np.uint8)
