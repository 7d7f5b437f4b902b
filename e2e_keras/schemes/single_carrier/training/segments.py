"""Real frames, cut into the segments that an update learns from."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from e2e_keras.core.replay_buffer import ReplayBuffer
from e2e_keras.core.units import Floats, Messages, to_iq
from e2e_keras.schemes.single_carrier.networks.receiver import build_aligner
from e2e_keras.schemes.single_carrier.training.modem import SegmentModem


class Segments(NamedTuple):
    """Each is a short frame with the pilots of the one that it was cut from."""

    messages: Messages  # [..., n]
    transmitted: Floats  # [..., pilots + n·uses, 2]
    aligned: Floats  # [..., 1 + n·uses, branches, 2]


class SegmentSampler:
    """Cuts segments for `modem` from the messages that arrive within their frame's output."""

    def __init__(self, frames: ReplayBuffer, modem: SegmentModem) -> None:
        settings, profile = modem.settings, modem.profile
        self.uses, self.length = settings.uses, modem.segment_length
        span = profile.get_received_slice(settings)
        self.messages = frames.messages[:, span]
        self.pilots, symbols = np.split(to_iq(frames.transmitted), [settings.pilots], 1)
        self.symbols = symbols[:, span.start * self.uses : span.stop * self.uses]
        iq = to_iq(frames.received).reshape(len(frames), *profile.output_shape, 2)
        self.aligned = build_aligner(settings, profile)(iq).numpy()

    def sample_segments(self, shape: tuple[int, ...], rng: np.random.Generator) -> Segments:
        frame_count, message_count = self.messages.shape
        frames = rng.integers(frame_count, size=shape)
        return self._extract_segments(
            frames, rng.integers(message_count - self.length + 1, size=shape)
        )

    def list_segments(self) -> Segments:
        """All segments that do not overlap."""
        frames, indices = np.indices((len(self.messages), self.messages.shape[1] // self.length))
        return self._extract_segments(frames.ravel(), self.length * indices.ravel())

    def _extract_segments(self, frames: NDArray, starts: NDArray) -> Segments:
        def select_windows(rows: NDArray, step: int) -> NDArray:
            windows = np.lib.stride_tricks.sliding_window_view(rows, step * self.length, 1)
            return np.moveaxis(windows, -1, 2)[frames, step * starts]

        transmitted = [self.pilots[frames], select_windows(self.symbols, self.uses)]
        aligned = [self.aligned[frames, :1], select_windows(self.aligned[:, 1:], self.uses)]
        joined = (np.concatenate(parts, frames.ndim) for parts in (transmitted, aligned))
        return Segments(select_windows(self.messages, 1), *joined)


def split_frames(
    frames: ReplayBuffer, modem: SegmentModem
) -> tuple[SegmentSampler, SegmentSampler]:
    """(Frames to train on, held-out frames). A batch of one call is never held out."""
    training, held_out = (
        frames.split_holdout() if np.ptp(frames.call_indices) else (frames, frames[:0])
    )
    return SegmentSampler(training, modem), SegmentSampler(held_out, modem)
