"""The transmitter and receiver under training, for segments and for whole frames."""

import numpy as np
from numpy.typing import NDArray

from e2e_keras.core.information import compute_bit_loss, compute_llr_margins
from e2e_keras.core.replay_buffer import ReplayBuffer
from e2e_keras.core.units import Blocks, Floats, Messages, from_iq, to_iq
from e2e_keras.models.pair import ModemNetworks
from e2e_keras.schemes.single_carrier.networks.profile import ChannelProfile
from e2e_keras.schemes.single_carrier.networks.receiver import build_full_receiver, build_receiver
from e2e_keras.schemes.single_carrier.networks.transmitter import (
    build_transmitter,
    calibrate_energy,
)
from e2e_keras.schemes.single_carrier.training import tuning
from e2e_keras.settings import Settings

CHUNK_MESSAGE_COUNT = 2**14


class SegmentModem:
    """Its `networks` work on `batch_size` segments of `segment_length` messages at a time."""

    def __init__(self, settings: Settings, profile: ChannelProfile) -> None:
        self.settings, self.profile = settings, profile
        self.segment_length = tuning.get_segment_length(settings, profile)
        self.batch_size = tuning.BATCH_MESSAGE_COUNT // self.segment_length
        self.networks = ModemNetworks(
            build_transmitter(settings, profile, self.segment_length),
            build_receiver(settings, profile, self.segment_length),
        )
        self.initial_weights = self.networks.get_weights()
        self._frame_networks = ModemNetworks(
            build_transmitter(settings, profile, settings.frame),
            build_full_receiver(settings, profile),
        )

    def get_frame_networks(self) -> ModemNetworks:
        """Models of whole frames, with the current weights."""
        self._frame_networks.set_weights(self.networks.get_weights())
        return self._frame_networks

    def calibrate_power(self) -> None:
        """Measure the mean energy on whole frames, since a precoder differs at a frame's ends."""
        transmitter = self.get_frame_networks().transmitter
        calibrate_energy(transmitter, centred=self.settings.is_pulse_shaped)
        self.networks.transmitter.set_weights(transmitter.get_weights())

    def encode_frames(self, messages: Messages) -> Blocks:
        """[N, frame] to [N, L]."""
        transmitter = self.get_frame_networks().transmitter
        chunks = _split_chunks(messages, messages.size)
        return from_iq(np.concatenate([transmitter(chunk) for chunk in chunks]))

    def compute_bit_losses(self, frames: ReplayBuffer) -> Floats:
        """[N, frame, bits]: the cross-entropy of each label bit, in bits."""
        receiver = self.get_frame_networks().receiver
        iq = to_iq(frames.received).reshape(-1, *receiver.input_shape[1:])
        chunks = (_split_chunks(each, frames.messages.size) for each in (iq, frames.messages))
        margins = (
            compute_llr_margins(receiver(y).numpy(), s) for y, s in zip(*chunks, strict=True)
        )
        return np.concatenate([compute_bit_loss(each) for each in margins])


def _split_chunks(frames: NDArray, message_count: int) -> list[NDArray]:
    """A few frames at a time, so that memory does not grow with their number."""
    return np.array_split(frames, min(-(-message_count // CHUNK_MESSAGE_COUNT), len(frames)))
