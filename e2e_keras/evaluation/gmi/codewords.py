"""Count the errors of LDPC codewords that are sent through the link."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from e2e_keras.codes.bicm import CodedModulation
from e2e_keras.codes.ldpc import LDPC
from e2e_keras.core.statistics import estimate_event_rate
from e2e_keras.evaluation.gmi.operating_point import OperatingPoint
from e2e_keras.evaluation.monte_carlo import GROUP_COUNT, group_tallies
from e2e_keras.evaluation.results import GmiPoint
from e2e_keras.transceivers.base import Transceiver

TARGET_ERROR_COUNT = 50
BATCH_CODEWORDS = 64  # fills the decoder's lanes
LONG_BATCH_BITS = 2**22  # occupies every core
BATCH_CALLS = 8  # on a link that may draw a state once per call


def measure_codeword_errors(
    modems: Sequence[Transceiver],
    points: Sequence[GmiPoint],
    operating_point: OperatingPoint,
    code: LDPC,
    max_blocks: int,
    stop_early: bool,
) -> list[GmiPoint]:
    """`points` with the codeword errors of their `modems`, which alternate batch by batch.

    Each modem's label bits are ordered by its point's `bit_gmi`. It sends `max_blocks` frames or,
    with `stop_early`, stops at `TARGET_ERROR_COUNT`.
    """
    mappers = [CodedModulation(code, point.bit_gmi) for point in points]
    tallies = [np.zeros((0, 2))] * len(modems)  # codewords and errors
    batch_bits = BATCH_CODEWORDS * code.n
    if not stop_early and operating_point.metered.link.statistics:  # the link cannot drift
        batch_bits = max(batch_bits, LONG_BATCH_BITS)
    batch_count = max(max_blocks // math.ceil(batch_bits / (modems[0].frame * modems[0].bits)), 1)
    active = set(range(len(modems)))
    for batch in range(batch_count):
        frame_count = (batch + 1) * max_blocks // batch_count - batch * max_blocks // batch_count
        order = operating_point.create_rng("codewords turns", batch).permutation(len(modems))
        for index in filter(active.__contains__, order.tolist()):
            rows = _send_codewords(
                modems[index], mappers[index], operating_point, frame_count, batch
            )
            rows = np.concatenate([tallies[index], rows])
            tallies[index] = group_tallies(rows) if len(rows) > GROUP_COUNT**2 else rows
            if stop_early and rows[:, 1].sum() >= TARGET_ERROR_COUNT:
                active.remove(index)
        if not active:
            break
    return [_add_errors(point, rows) for point, rows in zip(points, tallies, strict=True)]


def _send_codewords(
    modem: Transceiver,
    mapper: CodedModulation,
    operating_point: OperatingPoint,
    frame_count: int,
    batch: int,
) -> NDArray:
    """Rows of (codewords, errors): one for each codeword, or call if frames may correlate."""
    rng, code = operating_point.create_rng("codewords", batch), mapper.code
    frame_bits = modem.frame * modem.bits
    count = frame_count * frame_bits // code.n
    octets = rng.integers(256, size=(count, -(-code.k // 8)), dtype=np.uint8)
    data = np.unpackbits(octets, 1, code.k)
    padding_count = frame_count * modem.frame - mapper.message_count(count)
    padding = rng.integers(2**modem.bits, size=padding_count, dtype=np.int32)
    messages = np.concatenate([mapper.messages(data), padding]).reshape(frame_count, -1)
    size, llrs = operating_point.choose_call_size(frame_count, modem.length, BATCH_CALLS), []
    for start in range(0, frame_count, size):
        frames = modem.encode(messages[start : start + size])
        llrs.append(modem.llr(operating_point.send_frames(frames, "codewords", batch, start)))
    errors = (mapper.decode(np.concatenate(llrs).reshape(-1, modem.bits), count) != data).any(1)
    rows = np.column_stack([np.ones(count), errors])
    if operating_point.metered.link.independent_blocks:
        return rows
    call_indices = np.arange(count) * code.n // (size * frame_bits)  # of each codeword's first bit
    return np.add.reduceat(rows, np.unique(call_indices, return_index=True)[1])


def _add_errors(point: GmiPoint, tallies: NDArray) -> GmiPoint:
    counts, errors = group_tallies(tallies).T
    cer, low, high = estimate_event_rate(errors, counts)
    point = replace(point, codewords=int(counts.sum()), codeword_errors=int(errors.sum()))
    return replace(point, cer=cer, cer_low=low, cer_high=high)
