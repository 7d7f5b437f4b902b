"""GMI from LLRs. An LLR is log P(0)/P(1), and the most significant bit comes first."""

import math

import numpy as np
from numpy.typing import NDArray

from e2e_keras.core.units import Floats, build_bit_table

MAX_EXPONENT = 60  # nats; beyond it, exp() would give subnormal numbers, which are slow


def compute_llr_margins(llr: Floats, messages: NDArray) -> Floats:
    """LLRs [..., bits] of `messages` [...], signed so that a correct decision is positive."""
    return llr * (1 - 2 * build_bit_table(llr.shape[-1]).astype(np.float32))[messages]


def compute_bit_loss(margins: NDArray) -> NDArray:
    """log₂(1 + e^−margin). One minus its mean is the GMI of a label bit."""
    log_term = np.log1p(np.exp(-np.minimum(np.abs(margins), MAX_EXPONENT)))
    return (log_term - np.minimum(margins, 0)) / math.log(2)
