"""A user's `encode` and `llr` for frames."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from e2e_keras.core.units import Floats, Messages
from e2e_keras.evaluation.user_modem import MAX_LLR, UserModem
from e2e_keras.settings import Settings
from e2e_keras.transceivers.validation import validate_blocks

MIN_TEST_MESSAGES, MIN_TEST_FRAMES = 2**16, 32


class FrameUserModem(UserModem):
    """The user's `llr` gets samples in the link's output shape."""

    RECEIVE_METHOD = "llr"

    @classmethod
    def get_codebook_settings(cls, settings: Settings) -> Settings:
        """A codeword is one message. The power limits are applied later, to whole frames."""
        return replace(settings, frame=1, pilots=0, power="average")

    def check_modem(self) -> None:
        if self.context:
            raise self.create_error(
                "a modem for frames cannot have a context: each is decoded alone"
            )
        super().check_modem()

    def sample_test_messages(self, rng: np.random.Generator) -> Messages:
        shape = (max(MIN_TEST_MESSAGES // self.frame, MIN_TEST_FRAMES), self.frame)
        return rng.integers(self.settings.message_count, size=shape, dtype=np.int32)

    def llr(self, received: ArrayLike) -> Floats:
        blocks = validate_blocks(received, self.received_length)
        llr = self.call_receiver(blocks.reshape(-1, *self.output_shape))
        shape = [len(blocks), self.frame, self.bits]
        if list(llr.shape) != shape or llr.dtype.kind == "c":
            raise self.create_error(
                f"llr must return real numbers {shape}; got {llr.dtype} {list(llr.shape)}"
            )
        if np.isnan(llr).any():
            raise self.create_error("llr returned a value that is NaN")
        return llr.astype(float).clip(-MAX_LLR, MAX_LLR).astype(np.float32)

    def estimate_mean_energy(self, messages: Messages, energies: NDArray) -> float:
        """There are too many distinct frames to track, so all count as one message."""
        self.energy_moments = self.energy_moments[:, :1]
        return super().estimate_mean_energy(np.zeros(len(energies), int), energies)
