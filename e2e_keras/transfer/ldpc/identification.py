"""Identify a damaged burst, and erase its invalid parts, by using its header as pilots.

A header's messages are scattered over the whole burst, and are known once the header is.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from e2e_keras.core.information import compute_bit_loss, compute_llr_margins
from e2e_keras.core.units import Floats
from e2e_keras.transfer.ldpc.group import LdpcHeader
from e2e_keras.waveform.validity import estimate_validity

MIN_MESSAGE_SCORE = -4.0  # nats; an isolated confident error must not erase its neighbours
MAX_SEQUENCE_DISTANCE = 3  # from a known header to an inferred one
# An inferred header must score this many nats above 1.5 times the score of the second best.
MIN_SCORE_GAP = 12.0
CUT_COUNT = 8  # positions at which two readings of a burst are spliced, to decode its header


def merge_llrs(first: Floats, second: Floats) -> Floats:
    """Combine two readings of the same bits. Unlike a sum, this ignores a repeated reading."""
    return np.maximum(first, second).clip(min=0) + np.minimum(first, second).clip(max=0)


def iterate_combinations(readings: Sequence[Floats]) -> Iterator[Floats]:
    """Combinations of the last of `readings` with earlier ones, which may be of the same burst."""
    *earlier, latest = readings
    parts = np.arange(len(latest))[:, None] * CUT_COUNT // len(latest)
    for other in reversed(earlier):
        yield merge_llrs(other, latest)
        for cut in range(CUT_COUNT):  # this part is erased, since it may hold a slip
            yield other * (parts < cut) + latest * (parts > cut)
            yield latest * (parts < cut) + other * (parts > cut)


def infer_header(llr: Floats, neighbour: LdpcHeader) -> LdpcHeader | None:
    """The header near `neighbour` in sequence that matches a part of `llr` best, if one does."""
    offsets = range(-min(neighbour.sequence, MAX_SEQUENCE_DISTANCE), MAX_SEQUENCE_DISTANCE + 1)
    headers = [replace(neighbour, sequence=neighbour.sequence + offset) for offset in offsets]
    totals = np.cumsum([_score_header(llr, header)[1] for header in headers], 1)
    scores = (totals - np.minimum.accumulate(totals, 1)).max(1)  # of the best contiguous part
    second, best = np.argsort(scores)[-2:]
    return headers[best] if scores[best] > MIN_SCORE_GAP + 1.5 * scores[second] else None


def mask_invalid_parts(llr: Floats, header: LdpcHeader) -> Floats:
    """Erase the parts of a burst's `llr` in which the messages of its `header` do not match."""
    indices, scores = _score_header(llr, header)
    validity = ((estimate_validity(scores) - 0.1) / 0.8).clip(0, 1)
    if validity.min() == 1:
        return llr
    weights = np.interp(np.arange(len(llr)), indices, validity)[:, None]
    # The LLR of a bit that is valid with the probability `weights`, and otherwise random.
    mixed = 2 * np.arctanh(np.minimum(weights, 1 - 1e-9) * np.tanh(llr / 2))
    return np.where(weights < 1, mixed, llr).astype(np.float32)


def _score_header(llr: Floats, header: LdpcHeader) -> tuple[NDArray, NDArray]:
    """The header's message indices, ascending, and their log-likelihoods against random ones."""
    order = np.argsort(indices := header.header_indices)
    margins = compute_llr_margins(llr[indices], header.encode_header())
    scores = math.log(2) * (1 - compute_bit_loss(margins)).sum(1, float)
    return indices[order], scores[order].clip(min=MIN_MESSAGE_SCORE)
