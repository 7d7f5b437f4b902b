"""Seeded link calls of frames at one SNR."""

from dataclasses import dataclass

import numpy as np

from e2e_keras.channels.metered import MeteredLink
from e2e_keras.core import seeds
from e2e_keras.core.units import Blocks
from e2e_keras.evaluation.monte_carlo import GROUP_COUNT, encode_snr

MAX_CALL_SYMBOLS = 2**17  # bounds the memory


@dataclass(frozen=True)
class OperatingPoint:
    """Calls with the same `purpose` and `steps` get the same seed.

    On a seeded link, all modems therefore meet the same messages, fades and noise.
    """

    metered: MeteredLink
    snr_db: float
    seed: int

    def create_rng(self, purpose: str, *steps: int) -> np.random.Generator:
        return seeds.create_generator(self.seed, purpose, encode_snr(self.snr_db), *steps)

    def send_frames(self, frames: Blocks, purpose: str, *steps: int) -> Blocks:
        """One call, from [batch, L] to [batch, samples]."""
        rng = self.create_rng(f"{purpose} link", *steps)
        if fading := self.metered.link.statistics:
            return self.metered.record_output(fading.sample_output(frames, self.snr_db, rng))
        link_seed = tuple(rng.integers(2**31, size=2).tolist())
        return self.metered.send_blocks(frames, self.snr_db, link_seed)

    def send_in_calls(self, frames: Blocks, purpose: str, call_count: int = GROUP_COUNT) -> Blocks:
        size = self.choose_call_size(len(frames), frames.shape[1], call_count)
        starts = range(0, len(frames), size)
        return np.concatenate([self.send_frames(frames[n : n + size], purpose, n) for n in starts])

    def choose_call_size(self, frame_count: int, length: int, call_count: int) -> int:
        """Frames per call. `call_count` calls average out a state that is drawn once per call."""
        size = frame_count if self.metered.link.independent_blocks else frame_count // call_count
        return max(min(size, MAX_CALL_SYMBOLS // length), 1)
