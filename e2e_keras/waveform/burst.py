"""The waveform's transmitter. A burst is data blocks with pilots, between two preambles.

In a stream of bursts, the preamble that closes one burst opens the next.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from e2e_keras.core.seeds import generate_keystream
from e2e_keras.core.units import Blocks
from e2e_keras.settings import DEFAULT_ROLL_OFF, Settings
from e2e_keras.waveform import filters

PREAMBLE_SYMBOLS = 256  # symbols
PILOT_SPACING = 48  # data symbols between two pilots
BURST_USES = 2**14  # data symbols in a full burst
RAMP_SYMBOLS = 40  # symbols of silence at each end, in which the pulses rise and fall
QPSK_PEAK = 1.4  # about the amplitude that shaped QPSK of unit power reaches


class BurstLayout(NamedTuple):
    """Symbol indices in a burst, counted from the start of its opening preamble."""

    known_indices: NDArray  # both preambles and the pilots, in order
    known_symbols: Blocks  # the symbols at those indices, at unit power
    data_indices: NDArray
    # [blocks, 1]: a random sign per block, so that a non-zero mean causes no spectral line.
    signs: NDArray
    period: int  # where the closing preamble starts


def generate_qpsk(label: str, count: int) -> Blocks:
    """Pseudo-random QPSK symbols that depend only on `label`."""
    return np.exp(0.5j * np.pi * (generate_keystream(label, count) % 4 + 0.5)).astype(np.complex64)


@lru_cache(16)
def build_layout(block_count: int, length: int) -> BurstLayout:
    """The layout of a burst of `block_count` blocks of `length` uses."""
    uses, pilot_count = np.arange(block_count * length), block_count * length // PILOT_SPACING
    period, preamble_indices = (
        PREAMBLE_SYMBOLS + len(uses) + pilot_count,
        np.arange(PREAMBLE_SYMBOLS),
    )
    pilot_indices = PREAMBLE_SYMBOLS + PILOT_SPACING + (PILOT_SPACING + 1) * np.arange(pilot_count)
    preamble = generate_qpsk("preamble", PREAMBLE_SYMBOLS)
    return BurstLayout(
        np.concatenate([preamble_indices, pilot_indices, period + preamble_indices]),
        np.concatenate([preamble, generate_qpsk("pilots", pilot_count), preamble]),
        PREAMBLE_SYMBOLS + uses + uses // PILOT_SPACING,
        1 - 2 * (generate_keystream("signs", block_count)[:, None] % 2).astype(np.float32),
        period,
    )


def count_burst_blocks(length: int) -> int:
    """The number of blocks of `length` uses in a full burst."""
    return math.ceil(BURST_USES / length)


@dataclass(frozen=True)
class Waveform:
    samples_per_symbol: int
    roll_off: float = DEFAULT_ROLL_OFF
    peak: float | None = None  # the largest amplitude of a sample

    @classmethod
    def from_settings(cls, settings: Settings) -> Waveform:
        return cls(settings.samples_per_symbol, settings.roll_off, settings.peak_amplitude)

    @property
    def known_amplitude(self) -> float:
        """The amplitude of the preamble and pilots, low enough to stay below the peak limit."""
        return min((self.peak or math.inf) / QPSK_PEAK, 1.0)

    @staticmethod
    def compute_overhead(length: int) -> float:
        """Transmitted symbols per data symbol, in a stream of full bursts."""
        block_count = count_burst_blocks(length)
        return build_layout(block_count, length).period / (block_count * length)

    def modulate_burst(self, blocks: Blocks) -> Blocks:
        """Blocks [batch, L] as the samples of one burst."""
        return np.concatenate(list(self.modulate_bursts([blocks])))

    def modulate_bursts(self, bursts: Iterable[Blocks]) -> Iterator[Blocks]:
        """The samples of consecutive `bursts`, each of which is an array [batch, L]."""
        step, samples = self.samples_per_symbol, None
        for blocks in bursts:
            # Bursts are joined mid-preamble, where both have the same neighbouring symbols.
            first = 0 if samples is None else (RAMP_SYMBOLS + PREAMBLE_SYMBOLS // 2) * step
            samples = self._shape_burst(blocks)
            yield samples[first : -(RAMP_SYMBOLS + PREAMBLE_SYMBOLS // 2) * step]
        if samples is not None:
            yield samples[-(RAMP_SYMBOLS + PREAMBLE_SYMBOLS // 2) * step :]

    def count_stream_symbols(self, burst_count: int, block_count: int, length: int) -> int:
        """The length of `modulate_bursts` in symbols, for bursts of `block_count` blocks."""
        return (
            burst_count * build_layout(block_count, length).period
            + PREAMBLE_SYMBOLS
            + 2 * RAMP_SYMBOLS
        )

    def _shape_burst(self, blocks: Blocks) -> Blocks:
        layout = build_layout(*blocks.shape)
        symbols = np.empty(layout.period + PREAMBLE_SYMBOLS, np.complex64)
        symbols[layout.known_indices] = self.known_amplitude * layout.known_symbols
        symbols[layout.data_indices] = (layout.signs * blocks).ravel()
        samples = filters.shape_symbols(
            np.pad(symbols, RAMP_SYMBOLS), self.samples_per_symbol, self.roll_off
        )
        if self.peak is None:
            return samples
        return filters.limit_peaks(
            samples, self.peak, (1 + self.roll_off) / 2 / self.samples_per_symbol
        )
