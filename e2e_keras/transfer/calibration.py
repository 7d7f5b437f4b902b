"""Restore a recording to the timing, scale, phase and offset that the receiver was trained on.

Each correction is scored by the likelihood that the receiver gives to known messages. This works
with any receiver, local or served, and needs no model of the link.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from e2e_keras.core.units import Blocks, Messages, build_bit_table
from e2e_keras.iq.raw import Samples
from e2e_keras.transceivers.base import SignalLevel, Transceiver

PHASORS = np.exp(2j * np.pi * np.arange(8) / 8)
GAINS = 2.0 ** np.arange(-14, 15)
SEARCH_BLOCKS = 32  # enough to choose among coarse corrections
MAX_AMPLITUDE = 1e9  # corrupt samples must not overflow the receiver
MAX_BATCH_PROBABILITIES = 2**20
PHASE_STEPS = ((0.4j, 0),)  # (log gain, offset relative to the standard deviation)
ALL_STEPS = (*PHASE_STEPS, (0.4, 0), (0, 0.2), (0, 0.2j))


class Correction(NamedTuple):
    gain: complex = 1
    offset: complex = 0

    def correct_blocks(self, blocks: Blocks) -> Blocks:
        parts = (blocks * np.complex128(self.gain) + self.offset).view(np.float64)
        return parts.clip(-MAX_AMPLITUDE, MAX_AMPLITUDE).astype(np.float32).view(np.complex64)


class Calibrator:
    def __init__(self, transceiver: Transceiver) -> None:
        self.transceiver, self.trained_level = transceiver, transceiver.input_level

    def match_level(self, samples: Samples) -> Iterator[Correction]:
        """Corrections that restore the training level, at 8 phases, with and without an offset."""
        level, target = SignalLevel.from_samples(samples), self.trained_level
        for phasor in PHASORS:
            yield Correction(phasor * target.rms / level.rms)
            gain = phasor * target.std / level.std
            for mean in {target.mean, 0j}:  # under fading, the pilots average to zero
                yield Correction(gain, mean - gain * level.mean)

    def scan_gains(self, samples: Samples) -> Iterator[Correction]:
        """Corrections over a wide range of gains, for when matching the training level fails."""
        spread = SignalLevel.from_samples(samples).std
        return (Correction(gain * phasor / spread) for gain, phasor in product(GAINS, PHASORS))

    def search_timing(
        self, samples: Samples, known: Messages, shifts: range, corrections: Sequence[Correction]
    ) -> tuple[int, Correction]:
        """The best of `shifts` for the start of `known` in `samples`, and of `corrections`."""
        known, length = known[:SEARCH_BLOCKS], self.transceiver.received_length
        views = (samples[shift:][: len(known) * length].reshape(-1, length) for shift in shifts)
        losses = np.array([self.compute_losses(blocks, known, corrections) for blocks in views])
        shift, best = divmod(int(losses.argmin()), len(corrections))
        return shifts[shift], corrections[best]

    def refine_correction(
        self, blocks: Blocks, known: Messages, best: Correction, steps: Sequence[tuple]
    ) -> Correction:
        """Refine `best` by a compass search. The gain is applied about the blocks' mean."""
        level, size = SignalLevel.from_samples(blocks), 1.0
        for _ in range(40):
            trials = [best]
            for (log_gain, shift), delta in product(steps, (size, -size)):
                gain = best.gain * np.exp(delta * log_gain)
                offset_change = (best.gain - gain) * level.mean + delta * shift * abs(
                    gain
                ) * level.std
                trials.append(Correction(gain, best.offset + offset_change))
            best_index = self.compute_losses(blocks, known, trials).argmin()
            best, size = trials[best_index], size if best_index else size / 2
            if size < 1 / 64:
                break
        return best

    def compute_losses(
        self,
        blocks: Blocks,
        known: Messages,
        corrections: Sequence[Correction],
        max_loss: float = np.inf,
    ) -> NDArray:
        """[corrections]: the cross-entropy in nats of `known`, which start each block.

        Each message adds at most `max_loss`.
        """
        bits, frame = self.transceiver.bits, self.transceiver.frame
        signs = 2.0 * build_bit_table(bits)[known.reshape(len(blocks), -1)] - 1
        batch_size = max(1, (MAX_BATCH_PROBABILITIES >> bits) // (len(blocks) * frame))
        losses = []
        for start in range(0, len(corrections), batch_size):
            trials = np.concatenate(
                [each.correct_blocks(blocks) for each in corrections[start:][:batch_size]]
            )
            llr = self.transceiver.llr(trials).reshape(-1, len(blocks), frame, bits)
            by_message = np.logaddexp(0, signs * llr[:, :, : signs.shape[1]]).sum(3)
            losses.append(by_message.clip(max=max_loss).sum((1, 2)))
        return np.concatenate(losses)
