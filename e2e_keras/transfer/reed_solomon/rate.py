"""Choose the Reed-Solomon code rate and the interleaving depth."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from e2e_keras.errors import UserError
from e2e_keras.transfer.reed_solomon import marker
from e2e_keras.transfer.reed_solomon.error_model import ErrorModel
from e2e_keras.transfer.reed_solomon.group import (
    CODEWORD_BYTES,
    HEADER_BYTES,
    HEADER_PARITY,
    PAYLOAD_BLOCKS,
    ReedSolomonHeader,
)

MIN_RATE, MAX_RATE = 0.05, 0.99
MIN_PADDED_RATE = 0.25  # lower rates slow the decoder, so spare space is not used for them
MIN_PARITY = 16  # bytes, by default, since a link drifts from its measurement
MAX_CODEWORD_FAILURE_RATE = 1e-7
# Accept a recording this much longer for a shallower group, which needs less memory and is cheaper
# to resend.
LENGTH_TOLERANCE = 1.02
MAX_GROUP_MISS_RATE = 1e-5  # the accepted probability that a group has no readable header


class CodePlan(NamedTuple):
    rate: float
    depth: int  # bursts in a group


def count_parity_bytes(rate: float) -> int:
    return CODEWORD_BYTES - round(rate * CODEWORD_BYTES)


def choose_plan(
    model: ErrorModel, size: int, depths: Sequence[int], rate: float | None = None
) -> CodePlan:
    """The plan for the shortest recording of `size` bytes in which groups rarely fail.

    `depths` are in ascending order. A given `rate` is kept, and gets the depth that suits it best.
    """
    deficit, header = _choose_header(model, size, depths, rate)
    depth = header.depth
    if rate is not None:
        return CodePlan(rate, depth)
    # If parity is insufficient only because the measurement is uncertain, use the lowest rate.
    if (
        deficit
        and _choose_header(model._replace(weights=model.observed_weights), size, depths, None)[0]
    ):
        raise UserError(
            f"a BLER of up to {model.bler:.2g} is too high for the outer code; train with more "
            "uses or fewer bits, or give --rate if the link is better than it was measured to be"
        )
    # Deep groups are sent whole, so any space that the file leaves can hold parity at no cost.
    while size and depth > 1 and header.parity < count_parity_bytes(MIN_PADDED_RATE):
        stronger = replace(header, parity=header.parity + 1)
        if stronger.group_count > header.group_count:
            break
        header = stronger
    return CodePlan(1 - header.parity / CODEWORD_BYTES, depth)


def _choose_header(
    model: ErrorModel, size: int, depths: Sequence[int], rate: float | None
) -> tuple[int, ReedSolomonHeader]:
    """The best choice's deficit in parity bytes, and its first header."""
    compute_failure_rates, header_loss = (
        cache(partial(_compute_failure_rates, model, CODEWORD_BYTES)),
        _compute_header_loss(model),
    )
    risks = {}
    for depth in depths:
        # Blocks between a codeword's bytes. At depth 1, a burst may hold only one codeword.
        spacing = depth * PAYLOAD_BLOCKS / CODEWORD_BYTES if depth > 1 else 8 / model.bits
        run_length = min(math.ceil(model.burst_length / max(spacing, 1)), CODEWORD_BYTES)
        required = max(
            MIN_PARITY, int((compute_failure_rates(run_length) > MAX_CODEWORD_FAILURE_RATE).sum())
        )
        parity = (
            min(required, count_parity_bytes(MIN_RATE))
            if rate is None
            else count_parity_bytes(rate)
        )
        header = ReedSolomonHeader(model.bits, parity, file_size=size, depth=depth)
        risks[header] = max(required - parity, 0), max(header_loss**depth, MAX_GROUP_MISS_RATE)
    min_risk = min(risks.values())
    block_counts = {
        header: header.payload_burst_blocks for header, risk in risks.items() if risk == min_risk
    }
    return min_risk[0], next(
        h for h in block_counts if block_counts[h] <= LENGTH_TOLERANCE * min(block_counts.values())
    )


def _compute_header_loss(model: ErrorModel) -> float:
    """The probability that a header is unreadable, or that an error burst hides its marker."""
    run_length = min(math.ceil(model.burst_length * model.bits / 8), HEADER_BYTES)
    unreadable = _compute_failure_rates(
        model, HEADER_BYTES, run_length if model.burst_length > 1 else 1
    )
    outage = model.weights @ (model.errors[0] + model.erased[0] > 1 / 2)
    return max(
        unreadable[HEADER_PARITY], outage ** math.ceil(marker.BLOCK_COUNT / model.burst_length)
    )


def _compute_failure_rates(model: ErrorModel, length: int, run_length: int) -> NDArray:
    """[parity]: the codeword failure rate, if runs of `run_length` bytes share a state.

    The distribution of the parity needed comes from its generating function, by an inverse FFT.
    """
    z = np.exp(-2j * np.pi * np.fft.rfftfreq(2 * length + 2))[:, None, None]
    byte = 1 + model.erased * (z - 1) + model.errors * (z**2 - 1)  # [z, attempts, states]
    run_count, rest = divmod(length, run_length)
    codeword = (byte**run_length @ model.weights) ** run_count * (byte**rest @ model.weights)
    return (1 - np.fft.irfft(codeword, axis=0).cumsum(0)).min(1)
