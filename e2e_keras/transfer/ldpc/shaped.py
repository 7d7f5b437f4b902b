"""Pulse-shaped bursts, for a link that takes several samples per symbol."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future

import numpy as np

from e2e_keras.core.units import Messages
from e2e_keras.iq.raw import Samples
from e2e_keras.runtime.tiles import CORE_COUNT, thread_pool
from e2e_keras.transceivers.base import Transceiver
from e2e_keras.transfer.burst_modem import BurstModem
from e2e_keras.transfer.ldpc.carrier import BurstCarrier, BurstReading
from e2e_keras.transfer.stream import SampleStream
from e2e_keras.waveform.burst import BURST_USES
from e2e_keras.waveform.synchroniser import ReceivedBurst


class ShapedCarrier(BurstCarrier):
    burst_modem: BurstModem

    def __init__(self, transceiver: Transceiver) -> None:
        super().__init__(transceiver, BURST_USES)
        assert transceiver.waveform
        self.burst_modem = BurstModem(transceiver.waveform, transceiver.length, self.frame_count)

    def count_uses(self, burst_count: int) -> int:
        return self.burst_modem.count_uses(burst_count * self.frame_count)

    def send_bursts(self, bursts: Iterable[Messages]) -> Iterator[Samples]:
        frames = (self.transceiver.encode(burst.reshape(self.frame_count, -1)) for burst in bursts)
        return self.burst_modem.modulate_bursts(frames)

    def receive_bursts(self, stream: SampleStream) -> Iterator[BurstReading]:
        """Demaps earlier bursts in threads while the synchroniser reads the next one."""
        pending: deque[Future[list[BurstReading]]] = deque()
        for index, burst in enumerate(self.burst_modem.demodulate_bursts(stream.open_window())):
            pending.append(thread_pool.submit(self._demap_burst, burst))
            # After a damaged burst the synchroniser searches, which may never end on a live stream,
            # so flush first. The first burst runs alone because it initialises the receiver.
            while len(pending) > (min(index, 2 * CORE_COUNT) if burst.is_intact else 0):
                yield from pending.popleft().result()

    def _demap_burst(self, burst: ReceivedBurst) -> list[BurstReading]:
        llr = self.transceiver.llr(burst.blocks)
        sides = [burst.weights]
        if burst.cut_index and burst.cut_index < burst.weights.size:
            is_forward = np.arange(burst.weights.size).reshape(len(llr), -1) < burst.cut_index
            sides = [burst.weights * is_forward, burst.weights * ~is_forward]
        return [
            BurstReading(
                (llr * self._average_by_message(side)).reshape(self.capacity), burst.is_intact
            )
            for side in sides
        ]
