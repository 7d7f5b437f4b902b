"""The sockets to a flowgraph's ZeroMQ blocks. They carry a plain stream of complex64."""

import time
from collections.abc import Iterator

import numpy as np

from e2e_keras.channels.external.worker import make_timeout_error, validate_timeout
from e2e_keras.core.units import Blocks
from e2e_keras.errors import LinkError, UserError, import_optional

SEND_ADDRESS, RECEIVE_ADDRESS = "tcp://127.0.0.1:5555", "tcp://127.0.0.1:5556"
SAMPLE_DTYPE = np.dtype("<c8")
IDLE_SECONDS = 0.25  # without a sample, after which the flowgraph counts as drained
# The following are sample counts.
TRANSMIT_BUFFER = 2**17  # a HackRF's; a driver transmits only full buffers
MAX_LATENCY = 2**22  # between sending a burst and receiving it
MAX_SURPLUS = 2**14  # output beyond the input, above which the source is free-running
FLUSH_SIZES = (2**12, 2**15, 2**18)  # zeros sent at successive idle periods


class SampleSockets:
    """Binds a PUSH socket at `send`, connects a PULL socket to `receive`, and counts samples."""

    def __init__(self, send: str, receive: str, timeout: float) -> None:
        self._zmq = zmq = import_optional("zmq", "zmq")
        self._send_address, self.timeout = send, validate_timeout(timeout)
        self.sent_count = self.received_count = 0
        self.free_running = False  # samples arrive even when none are sent, as from a radio
        self._queued_count = 0  # samples sent that the output has not caught up with
        self._retained_count = 0  # samples that stay in the flowgraph when its input pauses
        self._context = zmq.Context()
        # Sockets copy this when they are created. If it is set later, closing can block for ever.
        self._context.linger = 0
        self._push, self._pull = self._context.socket(zmq.PUSH), self._context.socket(zmq.PULL)
        self._push.sndtimeo = round(1000 * timeout)
        try:
            # Binding first stops a second job here, before it can take half of the samples.
            self._push.bind(send)
            self._pull.connect(receive)
        except zmq.ZMQError as error:
            self.close()
            raise UserError(
                f"cannot open the flowgraph's sockets: {error}. Only one job can use a flowgraph, "
                "whose PULL Source must connect and whose PUSH Sink must bind"
            ) from error

    def measure_buffering(self) -> None:
        """Wait for output, then detect a free-running source or count the retained samples."""
        zeros = np.zeros(FLUSH_SIZES[0], SAMPLE_DTYPE)
        next(self.stream_response(zeros))
        # An earlier job's samples are a surplus too, but they stop arriving.
        deadline = time.monotonic() + 2 * IDLE_SECONDS
        # More output than input may be a slow radio, with long pauses between its buffers.
        while len(self._receive_samples(IDLE_SECONDS if self.received_count <= len(zeros) else 2)):
            if self.free_running and time.monotonic() > deadline:
                return
        self.free_running = False
        self._retained_count = self._queued_count = max(self._queued_count, 0)

    def stream_response(self, burst: Blocks) -> Iterator[Blocks]:
        """Send `burst` [n], and yield the output in chunks until the burst must have passed.

        Zeros follow the burst for as long as the caller reads. Only time spent waiting for the
        flowgraph counts towards the timeout, so the caller may compile code between chunks.
        """
        self._discard_pending()
        burst_end = self.received_count + len(burst)
        padding = TRANSMIT_BUFFER if self.free_running else self._retained_count
        self._send_samples(np.pad(burst, (0, padding)))
        feed_limit, flush_sizes = self.sent_count + MAX_LATENCY // 2, list(FLUSH_SIZES)
        started, waited, live_count = time.monotonic(), 0.0, 0
        while waited < self.timeout:
            is_backlog = self._pull.poll(0)
            waited -= time.monotonic()
            chunk = self._receive_samples(IDLE_SECONDS)
            waited += time.monotonic()
            if self.free_running:
                # Replace what the transmitter has consumed, so that a buffer of any size fills.
                if self._queued_count < TRANSMIT_BUFFER and self.sent_count < feed_limit:
                    deficit = TRANSMIT_BUFFER + MAX_SURPLUS - self._queued_count
                    self._send_samples(np.zeros(max(deficit, len(chunk))))
            elif not len(chunk) and flush_sizes:
                self._retained_count = min(max(self._queued_count, 0), TRANSMIT_BUFFER)
                self._send_samples(np.zeros(flush_sizes.pop(0)))
            elif not len(chunk) and self.received_count >= burst_end:
                return
            if len(chunk):
                yield chunk
            # A backlog may predate the flushing zeros, so it counts only after the timeout.
            live_count += 0 if is_backlog else len(chunk)
            is_overdue = live_count > MAX_LATENCY // 2 or time.monotonic() > started + self.timeout
            if is_overdue and self.received_count > burst_end + MAX_LATENCY:
                return
        if self.received_count < burst_end:
            raise self.make_timeout_error()

    def make_timeout_error(self, requirement: str = "") -> LinkError:
        """`requirement` extends the list of things to check."""
        return make_timeout_error(
            "the flowgraph",
            self.timeout,
            f"{self.sent_count:,} samples went in and {self.received_count:,} came out. Check that "
            "it is running, that its ZMQ blocks have the right addresses, the type complex and "
            f"Pass Tags off, and that it gives one sample for each that it takes{requirement}",
        )

    def close(self) -> None:
        self._context.destroy()

    def _send_samples(self, samples: np.ndarray) -> None:
        samples = samples.astype(SAMPLE_DTYPE)
        try:
            # A PULL Source that has split a message waits for another before it passes the rest on.
            self._push.send(samples[:-1].tobytes())
            self._push.send(samples[-1:].tobytes())
        except self._zmq.Again:
            raise LinkError(
                f"no flowgraph took samples from {self._send_address} within {self.timeout:g} s; "
                "start one whose ZMQ PULL Source connects there"
            ) from None
        self.sent_count += len(samples)
        self._queued_count = max(self._queued_count, 0) + len(samples)

    def _receive_samples(self, timeout: float) -> Blocks:
        """The pending samples, or else the first to arrive within `timeout` seconds, if any."""
        messages: list[bytes] = []
        while len(messages) < 256 and self._pull.poll(0 if messages else 1000 * timeout):
            messages.append(self._pull.recv())
        if any(len(message) % SAMPLE_DTYPE.itemsize for message in messages):
            raise LinkError(
                "the flowgraph sent part of a sample; its ZMQ PUSH Sink must have the type "
                "complex, with Pass Tags off"
            )
        samples = np.frombuffer(b"".join(messages), SAMPLE_DTYPE)
        self.received_count += len(samples)
        self._queued_count = max(self._queued_count - len(samples), -MAX_SURPLUS)
        self.free_running |= self._queued_count == -MAX_SURPLUS
        return samples

    def _discard_pending(self) -> None:
        """Drop the output since the previous burst, such as a radio's noise."""
        deadline = time.monotonic() + 1
        while len(self._receive_samples(0)) and time.monotonic() < deadline:
            pass
