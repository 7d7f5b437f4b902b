"""The interface that turns a burst's messages into samples, and received samples into LLRs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from numpy.typing import NDArray

from e2e_keras.core.units import Floats, Messages
from e2e_keras.iq.raw import Samples
from e2e_keras.transceivers.base import Transceiver
from e2e_keras.transfer.ldpc.group import MIN_BURST_BITS, BurstCapacity
from e2e_keras.transfer.stream import SampleStream

if TYPE_CHECKING:
    from e2e_keras.transfer.burst_modem import BurstModem


class BurstReading(NamedTuple):
    """A burst as read from one of its ends. One that slipped gives a reading from each."""

    llr: Floats  # [messages, bits]; 0 where samples are missing
    is_intact: bool  # False if samples may have slipped within the burst


class BurstCarrier(ABC):
    """Each burst has `frame_count` frames, and starts with `reserved_count` known messages."""

    burst_modem: BurstModem | None = None

    def __init__(self, transceiver: Transceiver, use_count: int, reserved_count: int = 0) -> None:
        """A burst spans `use_count` uses, or more if it needs them to hold `MIN_BURST_BITS`."""
        self.transceiver, frame, bits = transceiver, transceiver.frame, transceiver.bits
        min_frame_count = math.ceil((MIN_BURST_BITS / bits + reserved_count) / frame)
        self.frame_count = max(math.ceil(use_count / transceiver.length), min_frame_count)
        self.capacity = BurstCapacity(self.frame_count * frame - reserved_count, bits)
        self.unread_marker_count = 0  # markers whose known messages this model cannot decode

    @abstractmethod
    def count_uses(self, burst_count: int) -> int:
        """The symbols transmitted for `burst_count` bursts."""

    @abstractmethod
    def send_bursts(self, bursts: Iterable[Messages]) -> Iterator[Samples]:
        """Each burst is an array of `capacity.message_count` messages."""

    @abstractmethod
    def receive_bursts(self, stream: SampleStream) -> Iterator[BurstReading]: ...

    def _average_by_message(self, weights: NDArray) -> Floats:
        """Weights of uses [frames, length] to [frames, frame, 1]. Pilots lead each frame."""
        frame, length = self.transceiver.frame, self.transceiver.length
        by_message = weights[:, length % frame :].reshape(len(weights), frame, -1)
        return by_message.mean(2, "f4", keepdims=True)
