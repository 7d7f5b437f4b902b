"""The Monte Carlo loop: send rounds of link calls until every interval is narrow enough."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from e2e_keras.channels.link import Link
from e2e_keras.errors import UserError
from e2e_keras.evaluation.metric import MeasurementSpec, Metric
from e2e_keras.evaluation.results import Point
from e2e_keras.transceivers.base import MAX_CONTEXT_BLOCKS, Transceiver

GROUP_COUNT = 32  # of consecutive blocks; the variance between groups gives the interval
MIN_SCORED_PER_CONTEXT = 8  # scored blocks in a full call, for each block of context
MAX_ROUND_CALLS = 8192  # bounds the memory
MAX_ROUND_GROWTH = 8


class Accumulator(ABC):
    """One modem's sums at one SNR. A call is a range of block indices, whose start seeds it."""

    modem: Transceiver
    link: Link
    first_round_size: int  # blocks scored before the first stopping decision
    max_call_size: int

    @abstractmethod
    def choose_call_size(self, start: int, stop: int) -> int:
        """The preferred blocks per call for the round from block index `start` to `stop`."""

    @abstractmethod
    def create_order_rngs(self, calls: list[range]) -> Iterable[np.random.Generator]:
        """For each call, the generator that shuffles the modems."""

    @abstractmethod
    def accumulate_calls(self, calls: list[range]) -> None:
        """Send and score the blocks of `calls`."""

    @abstractmethod
    def estimate_point(self) -> Point:
        """The estimates and intervals from all calls so far."""


def run_monte_carlo(
    metric: Metric, accumulators: Sequence[Accumulator], spec: MeasurementSpec
) -> list[Point]:
    """All modems score the same blocks. The widest interval sets the size of the next round."""
    first, precision = accumulators[0], spec.precision
    context = max(accumulator.modem.context for accumulator in accumulators)
    min_size = max(MIN_SCORED_PER_CONTEXT * context, 1)
    max_size = max(first.max_call_size, min_size)
    overhead = 0 if precision is None else 2 * context  # per call, charged to `max_blocks`
    scored, remaining = 0, spec.max_blocks
    if remaining <= overhead:
        raise UserError(f"this receiver needs over {overhead} blocks at each SNR; got {remaining}")
    target = remaining if precision is None else first.first_round_size
    while True:
        stop = min(target, scored + remaining, scored + MAX_ROUND_CALLS * max_size)
        size = max(min(first.choose_call_size(scored, stop), max_size), min_size)
        call_count, remainder = divmod(remaining, size + overhead)
        stop = min(stop, scored + call_count * size + max(remainder - overhead, 0))
        calls = [range(start, min(start + size, stop)) for start in range(scored, stop, size)]
        _run_round(accumulators, calls)
        points = [accumulator.estimate_point() for accumulator in accumulators]
        scored, remaining = stop, remaining - (stop - scored) - len(calls) * overhead
        if remaining <= overhead:
            return points
        if precision is not None:
            excess = metric.compute_relative_margin(points) / precision
            if excess <= 1 and metric.has_enough_samples(points):
                return points
            growth = np.clip(1.05 * excess**2, metric.min_round_growth, MAX_ROUND_GROWTH)
            target = math.ceil(scored * growth)


def _run_round(accumulators: Sequence[Accumulator], calls: list[range]) -> None:
    if accumulators[0].link.seeded:  # the seed determines the output, so order is irrelevant
        for accumulator in accumulators:
            accumulator.accumulate_calls(calls)
        return
    # The link may drift, so the modems alternate. A fixed order could alias with a periodic link.
    for call, rng in zip(calls, accumulators[0].create_order_rngs(calls), strict=True):
        for index in rng.permutation(len(accumulators)):
            accumulators[index].accumulate_calls([call])


def count_context_blocks(scored_count: int) -> int:
    """The maximum unscored blocks that accompany `scored_count` blocks, for any `context`."""
    return 2 * (scored_count // MIN_SCORED_PER_CONTEXT + MAX_CONTEXT_BLOCKS)


def group_tallies(tallies: NDArray) -> NDArray:
    """Sum consecutive rows, whose first column counts blocks, into at most `GROUP_COUNT`."""
    ends = tallies[:, 0].cumsum()
    groups = (ends - tallies[:, 0] / 2) * GROUP_COUNT // ends[-1]
    return np.add.reduceat(tallies, np.unique(groups, return_index=True)[1])


def check_sample_count(modem: Transceiver, sample_count: int) -> None:
    if sample_count != modem.received_length:
        raise UserError(
            f"this link returns {sample_count} samples per block, but the receiver was "
            f"trained on {modem.received_length}"
        )


def encode_snr(snr_db: float) -> int:
    """`snr_db` as a step of a seed."""
    return round(snr_db * 1000) % 2**32
