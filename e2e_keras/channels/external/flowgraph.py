"""A GNU Radio flowgraph, or anything else behind a pair of ZeroMQ sockets, as a link.

Blocks are sent back to back in bursts: silence, a marker, the blocks, a second marker, silence.
The markers are random, so they identify a burst and give its timing. Gain and phase are not
corrected, so a model sees the same link each time it is opened, and in a recording.
"""

import time
from collections.abc import Iterator

import numpy as np

from e2e_keras.channels import repeated_noise
from e2e_keras.channels.external import timing
from e2e_keras.channels.external.sockets import RECEIVE_ADDRESS, SEND_ADDRESS, SampleSockets
from e2e_keras.channels.external.timing import HALF_WINDOW, MARKER_LENGTH, Detection
from e2e_keras.channels.external.worker import DEFAULT_TIMEOUT
from e2e_keras.channels.link import Link
from e2e_keras.core.display import print_status
from e2e_keras.core.seeds import Seed
from e2e_keras.core.units import Blocks
from e2e_keras.errors import LinkError

# Sample counts. A burst holds at least one block. Radios get long bursts, to offset their latency.
PAYLOAD_LENGTH, RADIO_PAYLOAD_LENGTH = 2**12, 2**16
GUARD_LENGTH = 32  # zeros between a marker and the blocks
PADDING_LENGTH = 128  # zeros on each side of a burst
MAX_SPACING_ERROR = 8  # by which drift or echoes may change the distance between markers
CALIBRATION_LENGTH = 2**17
MAX_LOST_BURSTS = 64
SNR_REQUIREMENT = ", at an SNR above about -8 dB"


class FlowgraphLink(Link):
    """Sends to a ZMQ PULL Source that connects to `send`; reads a PUSH Sink bound at `receive`."""

    takes_snr = False

    def __init__(
        self,
        send: str = SEND_ADDRESS,
        receive: str = RECEIVE_ADDRESS,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self.lag = 0.0  # a sample's index in the received stream minus that in the sent one
        self.drift = 0.0  # the change in lag with each sample
        self._has_integer_lag = self._has_pooled_noise = self._allows_pooled_noise = False
        self._lost_markers: list[np.ndarray] = []  # of the latest bursts, if none was detected
        self._chunks: Iterator[Blocks] = iter(())  # the unread output for the current burst
        self._samples = np.zeros(0, np.complex64)  # the latest that were read from `_chunks`
        self._rng = np.random.default_rng()  # unseeded: an earlier job's markers must not match
        self._sockets = SampleSockets(send, receive, timeout)
        try:
            self._sockets.measure_buffering()
            self._acquire_lag()
            self._calibrate_timing()
        except BaseException:
            self.close()
            raise

    def transmit(self, blocks: Blocks, snr_db: float, seed: Seed) -> np.ndarray:
        if self._has_pooled_noise and not self._allows_pooled_noise:
            raise repeated_noise.make_repeated_noise_error(repeated_noise.POOLED_NOISE_ADVICE)
        count = max(1, self._payload_length // blocks.shape[1])
        payloads = (blocks[first : first + count].ravel() for first in range(0, len(blocks), count))
        return np.concatenate(list(map(self._transmit_payload, payloads))).reshape(blocks.shape)

    def allow_repeated_noise(self) -> bool:
        self._allows_pooled_noise = True
        return self._has_pooled_noise

    def get_stream_timing(self) -> dict[str, float]:
        return {"stream_lag": self.lag, "drift_ppm": 1e6 * self.drift}

    def close(self) -> None:
        self._sockets.close()

    @property
    def _payload_length(self) -> int:
        return RADIO_PAYLOAD_LENGTH if self._sockets.free_running else PAYLOAD_LENGTH

    @property
    def _origin(self) -> int:
        """The stream index of `_samples[0]`."""
        return self._sockets.received_count - len(self._samples)

    def _acquire_lag(self) -> None:
        """Send markers until one returns. The first try may compile code, so it is not timed."""
        deadline = None
        while deadline is None or time.monotonic() < deadline:
            marker = timing.draw_marker(self._rng)
            sent_index = self._start_burst(marker)
            if (received_index := self._search_stream(marker)) is not None:
                self.lag = received_index - sent_index
                return
            deadline = deadline or time.monotonic() + self._sockets.timeout
        raise self._sockets.make_timeout_error(SNR_REQUIREMENT)

    def _calibrate_timing(self) -> None:
        """Choose between a fixed lag and tracking a drifting clock, and check the noise."""
        measurements: list[tuple[int, int, float]] = []
        noise: list[Blocks] = []
        length = self._payload_length
        while len(noise) * length < CALIBRATION_LENGTH:
            sent_index, head, _ = self._send_burst(np.zeros(length))
            if head:
                self.lag = head.exact_start - sent_index
                measurements.append((sent_index, head.start - sent_index, self.lag))
                first = head.start - self._origin + MARKER_LENGTH + GUARD_LENGTH
                # The ends of the payload hold the markers' echoes.
                noise.append(self._samples[first:][PADDING_LENGTH : length - PADDING_LENGTH])
        self._has_pooled_noise = repeated_noise.is_pooled_stream(np.concatenate(noise))
        if self._sockets.free_running:
            return
        times, integer_lags, lags = np.transpose(measurements)
        self.drift = timing.estimate_drift(times, lags)
        if not self.drift:
            self._has_integer_lag, self.lag = True, float(np.sort(integer_lags)[len(lags) // 2])
            if np.mean(integer_lags == self.lag) < 0.8:
                print_status(
                    "Warning: no single path through the flowgraph is clearly the first strong "
                    "one, so the measured lag may differ the next time that it is opened."
                )

    def _transmit_payload(self, payload: np.ndarray) -> np.ndarray:
        """Send `payload` [n], and return the received samples [n] that are aligned with it."""
        sent_index, head, tail = self._send_burst(payload)
        offsets = MARKER_LENGTH + GUARD_LENGTH + np.arange(len(payload))
        spacing = MARKER_LENGTH + 2 * GUARD_LENGTH + len(payload)
        # Each detected marker, with its index in the sent stream.
        markers = [(sent_index + at, found) for at, found in ((0, head), (spacing, tail)) if found]
        positions = sent_index + offsets - self._origin
        if self._has_integer_lag:
            lag = round(self.lag)
            if markers and not any(index + lag in found.path_starts for index, found in markers):
                lag = markers[0][1].start - markers[0][0]
            if abs(lag - self.lag) > MAX_SPACING_ERROR:  # samples were lost; no path faded
                self.lag = lag
            return self._samples.take(positions + lag, mode="clip")
        lags = [found.exact_start - index for index, found in markers] or [self.lag]
        if not (head and tail):  # extrapolate the lost marker's lag from the drift
            first = lags[0] - (self.drift * spacing if tail else 0)
            lags = [first, first + self.drift * spacing]
        self.lag, centres = lags[1], MARKER_LENGTH / 2 + np.array([0, spacing])
        return timing.interpolate_samples(
            self._samples, positions + np.interp(offsets, centres, lags)
        )

    def _send_burst(self, payload: np.ndarray) -> tuple[int, Detection | None, Detection | None]:
        """Returns the burst's index in the sent stream, and the detections of both markers."""
        head_marker, tail_marker = timing.draw_marker(self._rng), timing.draw_marker(self._rng)
        burst = np.concatenate([head_marker, np.pad(payload, GUARD_LENGTH), tail_marker])
        sent_index, spacing = self._start_burst(burst), len(burst) - MARKER_LENGTH
        # `MAX_SPACING_ERROR` already allows for the drift over `PAYLOAD_LENGTH`.
        tail_offset = spacing + round(self.drift * max(len(payload) - PAYLOAD_LENGTH, 0))

        def read_markers(start: int | None) -> tuple[Detection | None, Detection | None]:
            if start is None or not self._read_until(
                start + tail_offset + MARKER_LENGTH + 2 * HALF_WINDOW
            ):
                raise self._sockets.make_timeout_error(SNR_REQUIREMENT)
            head = self._find_marker(head_marker, start)
            return head, self._find_marker(tail_marker, start + tail_offset)

        if self._sockets.free_running:
            head, tail = read_markers(self._search_stream(head_marker))
        else:
            head, tail = read_markers(sent_index + round(self.lag))
        # If the lag has jumped, the first or the latest lost bursts arrive instead of this one.
        candidate_markers = (
            [] if head or tail else self._lost_markers[:4] + self._lost_markers[4:][-4:]
        )
        if any(self._find_marker(marker, 0) for marker in candidate_markers):
            head, tail = read_markers(self._search_stream(head_marker))
        scale = 1 if self._has_integer_lag else max(len(payload) / PAYLOAD_LENGTH, 1)
        if head and tail and abs(tail.start - head.start - tail_offset) > scale * MAX_SPACING_ERROR:
            raise LinkError(
                f"the flowgraph returned {tail.start - head.start:,} samples for {spacing:,}; "
                "it must neither drop nor add any"
            )
        # A faded burst is kept: sending it again would hide the link's outages.
        self._lost_markers = [] if head or tail else [*self._lost_markers, head_marker, tail_marker]
        if len(self._lost_markers) > 2 * MAX_LOST_BURSTS:
            raise LinkError(
                f"the flowgraph still returns samples, but {MAX_LOST_BURSTS} consecutive bursts "
                "were not detected in them"
            )
        return sent_index, head, tail

    def _start_burst(self, burst: np.ndarray) -> int:
        """Send `burst` and read the first chunk. Returns the burst's index in the sent stream."""
        sent_index = self._sockets.sent_count + PADDING_LENGTH
        self._chunks = self._sockets.stream_response(np.pad(burst, PADDING_LENGTH))
        self._samples = next(self._chunks, self._samples[:0])
        return sent_index

    def _read_until(self, end: int) -> bool:
        """Read up to the stream index `end`. Returns False if the output ends first."""
        chunks = [self._samples]
        while self._sockets.received_count < end:
            if (chunk := next(self._chunks, None)) is None:
                return False
            chunks.append(chunk)
        self._samples = np.concatenate(chunks)
        return True

    def _find_marker(self, marker: np.ndarray, start: int) -> Detection | None:
        """Search for `marker` at the stream index `start` and, failing that, in later samples."""
        samples, origin, end = self._samples, self._origin, self._sockets.received_count
        return timing.find_marker(marker, samples, origin, start - 1, start + 1) or (
            timing.find_marker(marker, samples, origin, start - PAYLOAD_LENGTH, end)
        )

    def _search_stream(self, marker: np.ndarray) -> int | None:
        """Read until `marker` is detected, and return its stream index. None if it never is."""
        first = self._origin
        while True:
            last = self._sockets.received_count - MARKER_LENGTH - HALF_WINDOW
            if found := timing.find_marker(marker, self._samples, self._origin, first, last):
                return found.start
            first, self._samples = max(first, last), self._samples[-PAYLOAD_LENGTH:]
            if not self._read_until(self._sockets.received_count + 1):
                return None
