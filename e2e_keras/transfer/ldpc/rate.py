"""Choose the code rate and the interleaving depth from a link's measured GMI."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from e2e_keras.core.gmi_log import GmiLog
from e2e_keras.errors import UserError
from e2e_keras.evaluation.gmi.code_rate import compute_required_gmi
from e2e_keras.runs.directory import Run
from e2e_keras.transfer.ldpc.group import (
    CLASS_COUNT,
    MAX_RATE,
    MIN_RATE,
    RATE_STEPS,
    BurstCapacity,
    LdpcHeader,
)
from e2e_keras.transfer.measurements import find_newest_point

CODEWORD_MARGIN_SIGMAS = 4.0  # of a codeword's GMI; about 3 codewords in 10⁵ fall below it
CALL_MARGIN_SIGMAS = 0.5  # of the variation between calls, which may last for a whole file
GMI_MARGIN = 0.003  # per label bit, since a link drifts from its measurement
MIN_PADDED_RATE = 0.3  # lower rates slow the decoder, so spare space is not used for them
VALID_STEPS = range(round(MIN_RATE * RATE_STEPS), round(MAX_RATE * RATE_STEPS) + 1)


def load_gmi_log(run: Run) -> GmiLog:
    """The GMI from training, or from the newest evaluation if that is more precise or worse."""
    log, point = run.gmi_log(), find_newest_point(run)
    if point is None:
        return log
    try:
        gmi = float(np.mean(point["bit_gmi"]))
        error = abs(gmi * (point["gmi_high"] - point["gmi_low"]) / (point["gmi"] or 1)) / 4
    except (KeyError, TypeError, ValueError) as cause:
        raise UserError(f"an evaluation of run {run.name!r} is damaged; give --rate") from cause
    if error < log.error or gmi + 2 * error < log.gmi - 2 * log.error:
        return log._replace(bit_gmi=point["bit_gmi"], error=error)
    return log


def choose_plan(
    log: GmiLog | None,
    burst_capacity: BurstCapacity,
    size: int,
    depths: Sequence[int],
    rate: float | None,
) -> LdpcHeader:
    """The first header of the shortest recording of `size` bytes in which groups rarely fail.

    A given `rate` is kept and needs no `log`. It gets the deepest groups that the file fills.
    """
    ranks = np.argsort(np.argsort(log.bit_gmi)) if log else np.zeros(burst_capacity.bits, int)
    classes = tuple((ranks * min(CLASS_COUNT, burst_capacity.bits) // burst_capacity.bits).tolist())
    headers = [
        LdpcHeader(burst_capacity, VALID_STEPS[0], classes, file_size=size, depth=depth)
        for depth in depths
    ]
    if rate is not None:
        if rate > MAX_RATE:
            raise UserError(f"the LDPC code's rate may be up to {MAX_RATE}; got {rate}")
        headers = [replace(header, rate_steps=round(rate * RATE_STEPS)) for header in headers]
        return _select_shortest(headers, 1.02)
    assert log
    candidates = (_find_max_rate(log, header) for header in headers)
    if not (feasible := [header for header in candidates if header]):
        raise UserError(
            f"a GMI of {log.gmi * burst_capacity.bits:.2g} bits per message is too low or too "
            "variable for the LDPC code; train with more uses or fewer bits, or give --rate if the "
            "link is better than it was measured to be"
        )
    # Groups are sent whole, so any space that the file leaves can hold parity at no cost.
    header = _select_shortest(feasible, 1.0)
    while header.rate > MIN_PADDED_RATE:
        if (
            stronger := replace(header, rate_steps=header.rate_steps - 1)
        ).group_count > header.group_count:
            break
        header = stronger
    return header


def _select_shortest(headers: list[LdpcHeader], tolerance: float) -> LdpcHeader:
    """The last header that needs at most `tolerance` times the minimum number of bursts."""
    min_count = min(header.group_count * header.depth for header in headers)
    return [
        header for header in headers if header.group_count * header.depth <= tolerance * min_count
    ][-1]


def _find_max_rate(log: GmiLog, header: LdpcHeader) -> LdpcHeader | None:
    """`header` at the highest rate that is safe at its depth."""
    safe_count = bisect.bisect(
        VALID_STEPS,
        False,
        key=lambda rate_steps: _is_unsafe(log, replace(header, rate_steps=rate_steps)),
    )
    return replace(header, rate_steps=VALID_STEPS[safe_count - 1]) if safe_count else None


def _is_unsafe(log: GmiLog, header: LdpcHeader) -> bool:
    spread = log.compute_codeword_std(
        header.codeword_messages, header.depth * header.burst_capacity.message_count
    )
    uncertainty = 2 * log.error + CALL_MARGIN_SIGMAS * math.sqrt(log.call_variance) + GMI_MARGIN
    required = compute_required_gmi(
        header.rate, header.codeword_messages * header.burst_capacity.bits
    )
    return bool(log.gmi - uncertainty - CODEWORD_MARGIN_SIGMAS * spread < required)
