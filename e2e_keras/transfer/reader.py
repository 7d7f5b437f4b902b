"""The interface of an outer code's reader."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from e2e_keras.transfer.header import BurstHeader
from e2e_keras.transfer.stream import SampleStream

if TYPE_CHECKING:
    from e2e_keras.transfer.burst_modem import BurstModem

type DecodedGroup = tuple[BurstHeader, bytes | None]  # None if it could not be decoded


class GroupReader(ABC):
    """Decodes the groups in one recording."""

    burst_modem: BurstModem | None = None  # None without a waveform
    has_closing_burst = False
    unread_burst_count = 0  # bursts that were detected, but whose header could not be decoded
    margin = math.inf  # the minimum GMI above the code's threshold, in bits per message

    @abstractmethod
    def iterate_groups(self, stream: SampleStream) -> Iterator[DecodedGroup]:
        """Read until `stream` ends or is idle."""

    @abstractmethod
    def count_uses(self, header: Any) -> int:
        """The symbols transmitted for the whole file that `header` belongs to."""
