"""Read a live stream, which may pause or never end, as a series of finite recordings."""

import math
import queue
import threading
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from e2e_keras.iq.raw import Samples
from e2e_keras.waveform.window import SampleWindow, Segment

IDLE_TIMEOUTS_S = (0.5, 1.5)  # before the first empty chunk, and from that to the second
MAX_REREAD_RATIO = 3  # of retained samples to new ones, for a short idle period to end a pass
MIN_CHUNK_SAMPLES = 2**15
MAX_QUEUED_CHUNKS = 64
EXCERPT_SAMPLES = 2**18
EMPTY_CHUNK = np.zeros(0, np.complex64)


def mark_idle_periods(chunks: Iterable[Samples]) -> Iterator[Samples]:
    """Join short chunks, and insert an empty one after each of `IDLE_TIMEOUTS_S` of a stall."""
    items: queue.Queue[Samples | Exception | None] = queue.Queue(MAX_QUEUED_CHUNKS)

    def fill_queue() -> None:
        try:
            for chunk in chunks:
                items.put(chunk)
            items.put(None)
        except Exception as error:
            items.put(error)

    threading.Thread(target=fill_queue, daemon=True).start()
    pending, pending_count, timeouts = [EMPTY_CHUNK], 0, iter(list[float]())
    while True:
        try:
            item = items.get(timeout=next(timeouts, None))
        except queue.Empty:
            item = EMPTY_CHUNK
        if isinstance(item, Exception):
            raise item
        is_active = item is not None and len(item) > 0
        if item is not None:
            pending.append(item)
            pending_count += len(item)
        if pending_count >= (MIN_CHUNK_SAMPLES if is_active else 1):
            yield np.concatenate(pending)
            pending, pending_count = [], 0
        if item is None:
            return
        if is_active:
            timeouts = iter(IDLE_TIMEOUTS_S)
        else:
            yield EMPTY_CHUNK


class SampleStream:
    """The input of a reader. An empty chunk in `chunks` marks an idle period.

    An idle period ends the reader's windows, so that it decodes what has arrived. The next pass
    starts with the samples that those windows retained, so a pause loses nothing. To keep the
    cost linear, a pass with few new samples ends only at a second consecutive empty chunk.
    """

    def __init__(self, chunks: Iterable[Samples]) -> None:
        self._chunks = iter(chunks)
        self._windows: list[SampleWindow] = []
        self._retained: list[list[Samples]] = []  # by each window of the previous pass
        self.is_idle = True  # the pass's input has paused, so another pass will follow
        self._reread_count = 0  # samples that the current pass took from the previous one
        self._recent: list[Samples] = []
        self._excerpt, self._excerpt_energy = EMPTY_CHUNK, -1.0

    def start_pass(self) -> bool:
        """False once the stream has ended."""
        has_input, self.is_idle, self._windows = self.is_idle, False, []
        self._reread_count = sum(map(len, self._retained[0])) if self._retained else 0
        return has_input

    def open_window(
        self, source: Iterable[Samples] | None = None, pulse_spacing: int = 1
    ) -> SampleWindow:
        """A window on the stream, or on a `source` that is computed from an earlier window."""
        retained = self._retained.pop(0) if self._retained else []
        chunks = chain(retained, self._iterate_until_idle() if source is None else source)
        self._windows.append(SampleWindow(chunks, pulse_spacing))
        return self._windows[-1]

    def get_excerpt(self) -> Samples:
        """The part of the stream that has the most energy, for diagnosis."""
        self._update_excerpt()
        return self._excerpt

    def _iterate_until_idle(self) -> Iterator[Samples]:
        new_count, was_empty = 0, False
        for chunk in self._chunks:
            if not len(chunk):
                if new_count and (was_empty or MAX_REREAD_RATIO * new_count >= self._reread_count):
                    self._retained = [window.get_retained_chunks() for window in self._windows]
                    self.is_idle = True
                    return
                was_empty = True
                continue
            new_count, was_empty = new_count + len(chunk), False
            self._recent.append(chunk)
            if sum(map(len, self._recent)) >= EXCERPT_SAMPLES:
                self._update_excerpt()
            yield chunk

    def _update_excerpt(self) -> None:
        if self._recent:
            sparse = np.concatenate([chunk[::61] for chunk in self._recent])
            samples = Segment.from_samples(sparse, max_step=math.inf).samples
            if (energy := len(samples) * samples.var(dtype=complex).real) > self._excerpt_energy:
                self._excerpt, self._excerpt_energy = np.concatenate(self._recent), energy
        self._recent = []
