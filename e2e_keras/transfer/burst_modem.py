"""Send a file's blocks as a stream of pulse-shaped bursts, and receive them."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from e2e_keras.core.units import Blocks
from e2e_keras.iq.raw import Samples
from e2e_keras.waveform import recovery
from e2e_keras.waveform.burst import Waveform, count_burst_blocks
from e2e_keras.waveform.synchroniser import ReceivedBurst, Synchroniser, SyncStatistics
from e2e_keras.waveform.window import SampleWindow

MAX_ENERGY = 0.999  # so that ripple in the pulses cannot lift the mean power above 1
# Trailing silence, because a clock offset can push the last samples out of a recording. It fits in
# a pipe's buffer, so the sender gets no broken pipe if the receiver exits first.
SILENCE_SAMPLES = 4096


class BurstModem:
    """Sends and receives bursts, each of `block_count` blocks of `length` channel uses."""

    def __init__(self, waveform: Waveform, length: int, block_count: int | None = None) -> None:
        self.waveform, self.length = waveform, length
        self.block_count = block_count or count_burst_blocks(length)
        self.statistics = SyncStatistics()
        self._silence_symbols = math.ceil(SILENCE_SAMPLES / waveform.samples_per_symbol)

    def count_uses(self, block_count: int) -> int:
        """The symbols transmitted for `block_count` blocks, including the trailing silence."""
        burst_count = math.ceil(block_count / self.block_count)
        symbol_count = self.waveform.count_stream_symbols(
            burst_count, self.block_count, self.length
        )
        return symbol_count + self._silence_symbols

    def modulate_bursts(self, bursts: Iterable[Blocks]) -> Iterator[Samples]:
        def limit_energy(blocks: Blocks) -> Blocks:
            energy = np.vdot(blocks, blocks).real / blocks.size
            return blocks * math.sqrt(MAX_ENERGY / max(energy, MAX_ENERGY))

        yield from self.waveform.modulate_bursts(map(limit_energy, bursts))
        yield np.zeros(self._silence_symbols * self.waveform.samples_per_symbol, np.complex64)

    def demodulate_bursts(self, window: SampleWindow) -> Iterator[ReceivedBurst]:
        synchroniser = Synchroniser(window, self.waveform, self.block_count, self.length)
        for burst in recovery.iterate_bursts(synchroniser):
            self.statistics.add_burst(burst)
            yield burst

    def split_bursts(self, symbols: Iterable[Samples], codebook: Blocks) -> Iterator[Blocks]:
        """Group concatenated short blocks into bursts. Random codewords pad the last burst."""
        size, rest = self.block_count * self.length, np.zeros(0, np.complex64)
        for chunk in symbols:
            whole, rest = np.split(rest := np.append(rest, chunk), [len(rest) // size * size])
            yield from whole.reshape(-1, self.block_count, self.length)
        if len(rest):
            padding = np.random.default_rng(0).choice(codebook, (size - len(rest)) // self.length)
            yield np.append(rest, padding).reshape(self.block_count, -1)
