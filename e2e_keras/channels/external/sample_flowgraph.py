"""A flowgraph that carries a waveform's samples. The waveform's synchroniser does its timing."""

from collections.abc import Iterator

import numpy as np

from e2e_keras.channels import repeated_noise
from e2e_keras.channels.external.sockets import RECEIVE_ADDRESS, SEND_ADDRESS, SampleSockets
from e2e_keras.channels.external.worker import DEFAULT_TIMEOUT
from e2e_keras.channels.link import Link
from e2e_keras.core.seeds import Seed
from e2e_keras.core.units import Blocks

PADDING_SAMPLES = 1024  # zeros after a burst, which cover the flowgraph's lag
NOISE_CHECK_SAMPLES = 2**17  # of silence, whose output is checked for pooled noise


class SampleFlowgraphLink(Link):
    """Uses the same sockets as `FlowgraphLink`, but adds only zero padding, and no markers."""

    takes_snr = False

    def __init__(
        self,
        send: str = SEND_ADDRESS,
        receive: str = RECEIVE_ADDRESS,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        self._sockets = SampleSockets(send, receive, timeout)
        self._has_pooled_noise = self._allows_pooled_noise = False
        try:
            self._sockets.measure_buffering()
            noise = self.transmit(np.zeros((1, NOISE_CHECK_SAMPLES), np.complex64), 0, (0, 0))
        except BaseException:
            self.close()
            raise
        self._has_pooled_noise = repeated_noise.is_pooled_stream(noise[0])

    def allow_repeated_noise(self) -> bool:
        self._allows_pooled_noise = True
        return self._has_pooled_noise

    def transmit(self, blocks: Blocks, snr_db: float, seed: Seed) -> Blocks:
        """Return as many samples as were sent, without aligning them."""
        received = np.zeros(0, np.complex64)
        for chunk in self.stream_burst(blocks.ravel(), snr_db, seed):
            if len(received := np.concatenate([received, chunk])) >= blocks.size:
                return received[: blocks.size].reshape(blocks.shape)
        raise self._sockets.make_timeout_error()

    def stream_burst(self, samples: Blocks, snr_db: float, seed: Seed) -> Iterator[Blocks]:
        if self._has_pooled_noise and not self._allows_pooled_noise:
            raise repeated_noise.make_repeated_noise_error(repeated_noise.POOLED_NOISE_ADVICE)
        for chunk in self._sockets.stream_response(np.pad(samples, (0, PADDING_SAMPLES))):
            yield np.nan_to_num(chunk, nan=0, posinf=0, neginf=0)

    def close(self) -> None:
        self._sockets.close()
