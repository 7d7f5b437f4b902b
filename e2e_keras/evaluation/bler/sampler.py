"""Count the errors of one link call. Each call has its own seed, so any worker can run it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from e2e_keras.channels.metered import MeteredLink
from e2e_keras.core import seeds, statistics
from e2e_keras.core.units import Blocks, compute_ebno_db
from e2e_keras.evaluation.bler.importance import MAX_WEIGHT, BiasedLink
from e2e_keras.evaluation.metric import BatchObserver
from e2e_keras.evaluation.monte_carlo import check_sample_count
from e2e_keras.evaluation.results import Point
from e2e_keras.transceivers.base import Transceiver

MIN_EFFECTIVE_ERRORS = 20  # of equal weight, for a weighted estimate to be reliable
CONFIDENCE_THRESHOLD = 0.5
MIN_BURST_COUNT = 4  # groups with errors, for their variance to describe the bursts
MIN_FADING_VARIATION = 0.25  # the relative deviation of received energy between calls that fade

# The columns of a tally. Losses are weighted, and a bit loss is a fraction of the message's bits.
BLOCKS, ERRORS, BIT_ERRORS, UNCONFIDENT, CONFIDENT_ERRORS = range(5)
LOSS, LOSS_SQUARES, BIT_LOSS, BIT_LOSS_SQUARES = range(5, 9)
CALLS, CALL_ENERGY, CALL_ENERGY_SQUARES = range(9, 12)


@dataclass(frozen=True)
class ErrorSampler:
    modem: Transceiver
    link: MeteredLink
    snr_db: float
    seed: seeds.Seed
    confidence: bool = False
    observers: tuple[BatchObserver, ...] = ()  # not called under importance sampling
    biased: BiasedLink | None = None

    def score_calls(self, calls: list[range]) -> NDArray:
        """[calls, columns]. A call is the range of block indices that it scores."""
        return np.array([self._score_call(call) for call in calls])

    def _score_call(self, call: range) -> list[float]:
        modem, (seed, stream) = self.modem, self.seed
        rng = seeds.create_generator(seed, "messages", stream, call.start)
        block_count = len(call) + 2 * modem.context
        if self.biased:
            messages, received, gains, noise = self.biased.sample_blocks(block_count, rng)
        else:
            messages = rng.integers(2**modem.bits, size=block_count, dtype=np.int32)
            transmitted = modem.encode(messages)
            if fading := self.link.link.statistics:
                received = fading.sample_output(transmitted, self.snr_db, rng)
            else:
                link_seed = seeds.derive_seed(seed, "link", stream, call.start)
                received = self.link.send_blocks(transmitted, self.snr_db, link_seed)
            for observe in self.observers:
                observe(messages, transmitted, received)
        check_sample_count(modem, received.shape[1])
        scored = slice(modem.context, modem.context + len(call))
        confidence_counts = [0, 0]
        if self.confidence:
            decoded, confidence = modem.decide(received)
            is_confident = confidence[scored] >= CONFIDENCE_THRESHOLD
            is_error = (decoded != messages)[scored]
            confidence_counts = [int(np.sum(~is_confident)), int(np.sum(is_confident & is_error))]
        else:
            decoded = modem.decode(received)
        flips = decoded ^ messages
        errors = np.flatnonzero(flips[scored]) + modem.context
        loss = np.ones(len(errors))
        if self.biased:
            loss = self.biased.compute_weights(messages[errors], gains[errors], noise[errors])
        bit_errors = np.bitwise_count(flips[errors])
        bit_loss = loss * bit_errors / modem.bits
        sums = (loss.sum(), (loss**2).sum(), bit_loss.sum(), (bit_loss**2).sum())
        energy_sums = [0.0] * 3 if self.link.link.independent_blocks else _sum_energy(received)
        return [len(call), len(errors), bit_errors.sum(), *confidence_counts, *sums, *energy_sums]

    def estimate_point(self, tallies: NDArray) -> Point:
        """From the tallies of consecutive groups of blocks."""
        total, link, modem = tallies.sum(0), self.link.link, self.modem

        def estimate_rate(loss: int, squares: int) -> statistics.Interval:
            if not link.statistics:
                losses, counts = tallies[:, loss], tallies[:, BLOCKS]
                rate = statistics.estimate_bursty_rate(losses, total[squares], counts)
                if np.count_nonzero(losses) < MIN_BURST_COUNT and _has_call_fading(total):
                    # The deep fades that cause most errors may not have occurred in any call.
                    unobserved = statistics.estimate_binomial_rate(0, total[CALLS]).high
                    return rate._replace(high=max(rate.high, unobserved))
                return rate
            rate = statistics.estimate_iid_rate(total[loss], total[squares], total[BLOCKS])
            if self.biased and not 0 < MIN_EFFECTIVE_ERRORS * total[squares] < total[loss] ** 2:
                # A few weights dominate, so the bias misses this receiver's errors. Widen the
                # interval by the errors that the unbiased fraction of the draws could have missed.
                missed = MAX_WEIGHT * statistics.estimate_binomial_rate(0, total[BLOCKS]).high
                return rate._replace(high=min(rate.high + missed, 1.0))
            return rate

        symbol_count = modem.length * link.compute_overhead(modem.length)
        return Point(
            self.snr_db if link.takes_snr else None,
            compute_ebno_db(self.snr_db, symbol_count, modem.bits) if link.takes_snr else None,
            int(total[ERRORS]),
            int(total[BLOCKS]),
            *estimate_rate(LOSS, LOSS_SQUARES),
            int(total[BIT_ERRORS]),
            *estimate_rate(BIT_LOSS, BIT_LOSS_SQUARES),
            "importance" if self.biased else "plain",
            unsure=int(total[UNCONFIDENT]) if self.confidence else None,
            sure_errors=int(total[CONFIDENT_ERRORS]) if self.confidence else None,
        )


def _sum_energy(received: Blocks) -> list[float]:
    """The last three columns. The product of two halves' means has no bias from the noise."""
    energies = (np.abs(received).astype(float) ** 2).mean(1)
    first, second = energies[::2].mean(), energies[int(len(energies) > 1) :: 2].mean()
    return [1, (first + second) / 2, first * second]


def _has_call_fading(total: NDArray) -> bool:
    mean_square = total[CALL_ENERGY_SQUARES] * total[CALLS]
    return bool(mean_square > (1 + MIN_FADING_VARIATION**2) * total[CALL_ENERGY] ** 2)
