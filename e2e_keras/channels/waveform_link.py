"""A link that works on samples, wrapped in a waveform so that it takes blocks like any other."""

import math
import zlib
from collections import deque
from collections.abc import Iterator

import numpy as np

from e2e_keras.channels.link import Link
from e2e_keras.core import seeds
from e2e_keras.core.seeds import Seed
from e2e_keras.core.units import Blocks, from_iq
from e2e_keras.errors import LinkError
from e2e_keras.waveform import diagnosis
from e2e_keras.waveform.burst import (
    PILOT_SPACING,
    Waveform,
    build_layout,
    count_burst_blocks,
    generate_qpsk,
)
from e2e_keras.waveform.synchroniser import ReceivedBurst, Synchroniser, SyncStatistics
from e2e_keras.waveform.window import SampleWindow

TRAILING_SYMBOLS = 64  # of silence, so that a delay does not push a burst out of the output
MAX_LOST_BURSTS = 16  # before the first intact one
RETAINED_CHUNKS = 256
# Symbols that identify a burst. A whole number of pilot periods leaves the payload's pilots in the
# positions that they have in a file's burst.
ID_LENGTH = 5 * PILOT_SPACING
ID_THRESHOLD = 23  # other symbols reach this correlation with a probability of e**-23, or 1e-10


class WaveformLink(Link):
    """Sends blocks through `link` in bursts, and returns the synchroniser's output."""

    def __init__(self, link: Link, waveform: Waveform) -> None:
        self.link, self.waveform, self.takes_snr = link, waveform, link.takes_snr
        self.caveats = link.caveats
        self.reception = SyncStatistics()
        self.received_samples = np.zeros(
            0, np.complex64
        )  # the raw received samples of the latest burst
        self._lost_count = 0
        self._earlier_ids: deque[Blocks] = deque(maxlen=MAX_LOST_BURSTS)

    def compute_overhead(self, length: int) -> float:
        return self.waveform.compute_overhead(length)

    def get_sync_statistics(self) -> dict[str, float]:
        return self.reception.compute_medians() if self.reception.intact_count else {}

    def allow_repeated_noise(self) -> bool:
        return self.link.allow_repeated_noise()

    def close(self) -> None:
        self.link.close()

    def transmit(self, blocks: Blocks, snr_db: float, seed: Seed) -> Blocks:
        if self.link.snr_per_sample:  # the matched filter gains this back
            snr_db -= 10 * math.log10(self.waveform.samples_per_symbol)
        parts = np.array_split(blocks, -(-len(blocks) // count_burst_blocks(blocks.shape[1])))
        return np.concatenate(
            [
                self._transmit_blocks(
                    part, snr_db, seeds.derive_seed(seed[0], "burst", seed[1], index)
                )
                for index, part in enumerate(parts)
            ]
        )

    def _transmit_blocks(self, blocks: Blocks, snr_db: float, seed: Seed) -> Blocks:
        """Send `blocks` [batch, L] as one burst. If the burst is lost, the output is noise."""
        # The burst is sent as one long block, so apply here the signs that a file's blocks get.
        signs = build_layout(*blocks.shape).signs
        signs = signs * signs[0]
        # Equal calls get equal identifiers, so that a seed reproduces the output.
        burst_id = generate_qpsk(
            f"burst {seed} {snr_db:g} {zlib.crc32(blocks.tobytes())}", ID_LENGTH
        )
        symbols = np.append(self.waveform.known_amplitude * burst_id, signs * blocks)
        burst = self._transmit_burst(symbols, burst_id, snr_db, seed)
        self._earlier_ids.append(burst_id)
        if burst:
            self.reception.add_burst(burst)
        if not self.reception.intact_count:
            self._lost_count += 1
            if self._lost_count >= MAX_LOST_BURSTS:
                cause = (
                    diagnosis.diagnose_fault(self.received_samples, self.waveform)
                    or "the signal is too weak"
                )
                raise LinkError(f"no burst came back whole from the link: {cause}")
        if burst:
            return signs * burst.blocks[0, ID_LENGTH:].reshape(blocks.shape)
        # A lost burst is not sent again, since that would hide the link's outages.
        noise = np.random.default_rng(seed).standard_normal((*blocks.shape, 2), np.float32)
        return from_iq(0.5**0.5 * noise)

    def _transmit_burst(
        self, symbols: Blocks, burst_id: Blocks, snr_db: float, seed: Seed
    ) -> ReceivedBurst | None:
        """Send `symbols` [n], and return the received burst that starts with `burst_id`, if any."""
        padding = TRAILING_SYMBOLS * self.waveform.samples_per_symbol
        samples = np.pad(self.waveform.modulate_burst(symbols[None]), (0, padding))
        chunks: deque[Blocks] = deque(maxlen=RETAINED_CHUNKS)

        def record_chunks() -> Iterator[Blocks]:
            for chunk in self.link.stream_burst(samples, snr_db, seed):
                chunks.append(chunk)
                yield chunk

        has_stale_burst = False
        for burst in Synchroniser(SampleWindow(record_chunks()), self.waveform, 1, len(symbols)):
            if _has_id(burst, burst_id):
                break
            has_stale_burst |= any(_has_id(burst, each) for each in self._earlier_ids)
        else:
            if has_stale_burst:
                raise LinkError(
                    "the link returned an earlier burst instead of the one just sent; a call must "
                    "flush the transmitter's buffer with zeros, and receive until its burst arrives"
                )
            burst = None
        self.received_samples = np.concatenate([samples[:0], *chunks])[-2 * len(samples) :]
        return burst


def _has_id(burst: ReceivedBurst, burst_id: Blocks) -> bool:
    """Whether `burst` starts with `burst_id`. Only phases count, so an impulse cannot decide."""
    phases = np.sign(burst.blocks[0, :ID_LENGTH])
    return abs(np.vdot(burst_id, phases)) ** 2 > ID_THRESHOLD * ID_LENGTH
