"""The interface shared by learned, classical and served modems. NumPy in, NumPy out."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from e2e_keras.core.units import Blocks, Floats, Messages

if TYPE_CHECKING:
    from e2e_keras.waveform.burst import Waveform

MAX_CONTEXT_BLOCKS = 64  # blocks


def get_message_shape(frame: int) -> tuple[int, ...]:
    """The shape of a block's messages: () for a short block, or else (frame,)."""
    return (frame,) if frame > 1 else ()


class Decisions(NamedTuple):
    messages: Messages  # [batch], or [batch, frame]
    confidence: Floats  # the same shape: the receiver's probability for its decision


class SoftDecisions(NamedTuple):
    probabilities: Floats | None  # [batch, 2**bits]; None if the receiver gives only LLRs
    llr: Floats  # [batch, bits] or [batch, frame, bits]: log P(0)/P(1), most significant bit first


class SignalLevel(NamedTuple):
    """The mean and the standard deviation of complex samples."""

    mean: complex
    std: float

    @classmethod
    def from_samples(cls, samples: NDArray) -> SignalLevel:
        precise = samples.astype(np.complex128)
        return cls(complex(precise.mean()), float(precise.std()) or 1.0)

    @property
    def rms(self) -> float:
        return float(np.hypot(abs(self.mean), self.std))


class Transceiver(ABC):
    """Messages to samples with `encode`, and samples to LLRs with `llr`.

    Decisions come from the LLRs, unless a subclass scores whole messages and overrides `decide`.
    Bad input raises `UserError`.
    """

    bits: int
    frame: int = 1  # messages in a block. Above 1, messages and their results gain that axis
    length: int  # L: complex uses per sent block, pilots included
    received_length: int  # L': samples per received block, those of every antenna together
    # Blocks on each side that the receiver reads to decide one, up to `MAX_CONTEXT_BLOCKS`. It
    # gets one call of the link at a time, in order, whose first and last `context` are not scored.
    context: int = 0
    # [M, L], if each message always gives the same block. A modem without one may have state, so
    # its `encode` and `decode` are called in turn, from one thread of this process.
    codebook: Blocks | None = None
    output_shape: tuple[int, ...]  # the shape of a received block, for learned and served modems
    waveform: Waveform | None = None  # that it was trained through, outside `encode` and `llr`

    @abstractmethod
    def encode(self, messages: ArrayLike) -> Blocks:
        """Integers [batch] below 2**bits to complex64 [batch, L]."""

    @abstractmethod
    def llr(self, received: ArrayLike) -> Floats:
        """Real or complex blocks [batch, L'] to each bit's log P(0)/P(1), [batch, bits]."""

    def decide(self, received: ArrayLike) -> Decisions:
        """The most probable message for each block [batch, L'], with its confidence."""
        llr = self.llr(received)
        messages = (llr < 0) @ (1 << np.arange(self.bits, dtype=np.int32)[::-1])
        return Decisions(messages, np.exp(-np.logaddexp(0, -np.abs(llr)).sum(-1)))

    def decode_soft(self, received: ArrayLike) -> SoftDecisions:
        """LLRs for blocks [batch, L'], and message probabilities if the receiver computes them."""
        return SoftDecisions(None, self.llr(received))

    @property
    def input_level(self) -> SignalLevel:
        """The level of the samples that the receiver expects. The default assumes unit gain."""
        return SignalLevel.from_samples(self.encode(self.enumerate_messages()))

    def enumerate_messages(self) -> Messages:
        """The smallest batch that holds each message: [2**bits], or [batch, frame]."""
        block_count = -(-(2**self.bits) // self.frame)
        messages = np.arange(block_count * self.frame, dtype=np.int32) % 2**self.bits
        return messages.reshape(block_count, *get_message_shape(self.frame))

    def decode(self, received: ArrayLike) -> Messages:
        """Blocks [batch, L'] to int32 messages [batch]."""
        return self.decide(received).messages
