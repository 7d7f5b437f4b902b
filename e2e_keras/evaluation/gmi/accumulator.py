"""Accumulate the GMI and the uncoded error rates of one modem."""

from collections.abc import Iterable, Sequence

import numpy as np

from e2e_keras.core import statistics
from e2e_keras.core.information import compute_bit_loss, compute_llr_margins
from e2e_keras.core.units import Floats, compute_ebno_db
from e2e_keras.evaluation import monte_carlo
from e2e_keras.evaluation.gmi.code_rate import CodewordGmiAccumulator
from e2e_keras.evaluation.gmi.operating_point import MAX_CALL_SYMBOLS, OperatingPoint
from e2e_keras.evaluation.metric import BatchObserver
from e2e_keras.evaluation.monte_carlo import GROUP_COUNT, Accumulator, group_tallies
from e2e_keras.evaluation.results import GmiPoint
from e2e_keras.transceivers.base import Transceiver

FIRST_ROUND_MESSAGES = 2**15  # and at least `GROUP_COUNT` frames
MAX_TALLY_ROWS = 4096  # beyond it, rows are summed into groups


class GmiAccumulator(Accumulator):
    def __init__(
        self,
        modem: Transceiver,
        operating_point: OperatingPoint,
        code_length: int,
        observers: Sequence[BatchObserver] = (),
    ) -> None:
        self.modem, self.operating_point, self.observers = modem, operating_point, observers
        self.link = operating_point.metered.link
        self.first_round_size = max(FIRST_ROUND_MESSAGES // modem.frame, GROUP_COUNT)
        self.max_call_size = MAX_CALL_SYMBOLS // modem.length
        # Frames, frame errors, bit errors and loss: of each frame, or call if frames may correlate.
        self.tallies = np.zeros((0, 4))
        self.bit_losses = np.zeros(modem.bits)  # the summed cross-entropy of each label bit
        self.codewords = CodewordGmiAccumulator(code_length)

    def choose_call_size(self, start: int, stop: int) -> int:
        return self.operating_point.choose_call_size(stop, self.modem.length, GROUP_COUNT)

    def create_order_rngs(self, calls: list[range]) -> Iterable[np.random.Generator]:
        return (self.operating_point.create_rng("measure turns", call.start) for call in calls)

    def accumulate_calls(self, calls: list[range]) -> None:
        modem = self.modem
        for call in calls:
            rng = self.operating_point.create_rng("messages", call.start)
            messages = rng.integers(2**modem.bits, size=(len(call), modem.frame), dtype="i")
            transmitted = modem.encode(messages)
            received = self.operating_point.send_frames(transmitted, "measure", call.start)
            monte_carlo.check_sample_count(modem, received.shape[1])
            for observe in self.observers:
                observe(messages, transmitted, received)
            self._add_margins(compute_llr_margins(modem.llr(received), messages))

    def _add_margins(self, margins: Floats) -> None:
        """`margins` [frames, frame, bits] are one call's LLRs, positive where they are correct."""
        losses = compute_bit_loss(margins)
        # An LLR of 0 counts as half an error.
        errors = np.count_nonzero(margins < 0, (1, 2)) + np.count_nonzero(margins == 0, (1, 2)) / 2
        rows = np.column_stack(
            [np.ones(len(losses)), errors > 0, errors, losses.sum((1, 2), float)]
        )
        rows = rows if self.link.independent_blocks else rows.sum(0, keepdims=True)
        self.tallies = np.concatenate([self.tallies, rows])
        if len(self.tallies) > MAX_TALLY_ROWS:
            self.tallies = group_tallies(self.tallies)
        self.bit_losses += np.einsum("fmb->b", losses, dtype=float)
        self.codewords.add_losses(losses.ravel())

    def estimate_point(self) -> GmiPoint:
        modem, link, snr_db = self.modem, self.link, self.operating_point.snr_db
        frame_counts, frame_errors, bit_errors, losses = group_tallies(self.tallies).T
        frame_bits = modem.frame * modem.bits
        symbol_count = modem.length * link.compute_overhead(modem.length)
        bit_counts, max_gmi = frame_counts * frame_bits, frame_bits / symbol_count
        loss = statistics.estimate_unbounded_loss(losses, bit_counts)
        if len(losses) < statistics.MIN_GROUP_COUNT:  # the variance is unknown
            loss = loss._replace(low=0.0, high=max(loss.high, 1.0))
        return GmiPoint(
            snr_db if link.takes_snr else None,
            compute_ebno_db(snr_db, symbol_count, frame_bits) if link.takes_snr else None,
            int(frame_errors.sum()),
            int(frame_counts.sum()),
            *statistics.estimate_event_rate(frame_errors, frame_counts),
            round(bit_errors.sum()),
            *statistics.estimate_event_rate(bit_errors, bit_counts),
            "plain",
            gmi=max_gmi * (1 - loss.value),
            gmi_low=max_gmi * (1 - loss.high),
            gmi_high=max_gmi * (1 - loss.low),
            bit_gmi=(1 - self.bit_losses / frame_counts.sum() / modem.frame).tolist(),
            code_rate=self.codewords.predict_max_rate(),
        )
