"""The `Link` interface, which is all that trainers and the evaluation know about a link."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from e2e_keras.core.seeds import Seed
from e2e_keras.core.units import Blocks, from_iq, to_iq
from e2e_keras.errors import LinkError

if TYPE_CHECKING:
    from e2e_keras.backend import tf
    from e2e_keras.channels.fading import Fading


@dataclass(frozen=True)
class LinkTraits:
    """The properties of a link that decide which classical modem suits it."""

    is_coherent: bool = True  # the output follows the phase of the input
    axis: complex | None = None  # the only direction that gets through; 1 if Q is ignored
    has_interblock_interference: bool = False  # a block disturbs its neighbours

    def __str__(self) -> str:
        descriptions = {
            "returns no steady carrier phase": not self.is_coherent,
            "ignores Q": self.axis == 1,
            "passes only one axis of the symbols": self.axis not in (None, 1),
            "smears each block into its neighbours": self.has_interblock_interference,
        }
        return " and ".join(text for text, holds in descriptions.items() if holds)


class Link(ABC):
    """Turns transmitted blocks into received ones. Subclasses implement `transmit`.

    The attributes declare a link's capabilities, so that callers need no isinstance checks.
    """

    takes_snr = True  # False: one operating point, so `snr_db` is ignored and there is no curve
    independent_blocks = False  # True: fading and noise are known to be independent between blocks
    seeded = False  # True: the output depends only on input and seed, in any process
    is_differentiable = False  # True: it has `apply`, which XLA can fuse into a loop
    snr_per_sample = False  # True: `snr_db` sets the noise per sample, even when oversampled
    caveats: tuple[str, ...] = ()  # sentences that every evaluation on this link must show

    @property
    def statistics(self) -> "Fading | None":
        """The link's exact fading model, if known, for optimal receivers and fast sampling."""
        return None

    def allow_repeated_noise(self) -> bool:
        """Allow sending even if repeated noise was found on opening. Returns whether it was."""
        return False

    def get_stream_timing(self) -> dict[str, float]:
        """The `stream_lag` in samples and `drift_ppm` that the link removes, if it is a stream."""
        return {}

    def get_sync_statistics(self) -> dict[str, float]:
        """What a waveform's synchroniser has measured, as `SyncStatistics` summarises it."""
        return {}

    def compute_overhead(self, length: int) -> float:
        """Transmitted symbols, overhead included, per channel use of a block of `length` uses."""
        return 1.0

    def stream_burst(self, samples: Blocks, snr_db: float, seed: Seed) -> Iterator[Blocks]:
        """Send one burst of `samples` [n], and yield the received samples in chunks."""
        received = self.transmit_checked(samples[None], snr_db, seed)[0]
        if received.ndim > 1 and len(received) > 1:
            raise LinkError(
                f"a waveform supports only one antenna; the link returned {len(received)}"
            )
        yield received.ravel()

    @abstractmethod
    def transmit(self, blocks: Blocks, snr_db: float, seed: Seed) -> ArrayLike:
        """complex64 [batch, L] to [batch, L'] or [batch, K, L'], at Es/N0 = `snr_db`."""

    def transmit_checked(self, blocks: Blocks, snr_db: float, seed: Seed) -> Blocks:
        """`transmit`, with its output validated and converted to complex64."""
        received = np.asarray(self.transmit(blocks, snr_db, seed))
        if received.dtype.kind not in "biufc":
            raise LinkError(f"the link must return numbers; got {received.dtype} values")
        if received.ndim not in (2, 3) or len(received) != len(blocks) or not received.size:
            raise LinkError(
                f"the link must return shape [{len(blocks)}, samples] or [{len(blocks)}, antennas, "
                f"samples]; got {list(received.shape)}"
            )
        with np.errstate(over="ignore"):
            received = received.astype(np.complex64)
        if not np.isfinite(received).all():
            raise LinkError("the link returned samples that are NaN, infinite or beyond float32")
        return received

    def close(self) -> None:  # noqa: B027
        """Release processes and sockets."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class SimulatedLink(Link):
    """A link written in TensorFlow, so that XLA can fuse it into a loop."""

    seeded = is_differentiable = snr_per_sample = True

    @abstractmethod
    def apply(self, iq: "tf.Tensor", snr_db: "tf.Tensor", seed: "tf.Tensor") -> "tf.Tensor":
        """float32 [batch, L, 2] to [batch, L', 2]; scalar `snr_db`, stateless int32 `seed` [2]."""

    def transmit(self, blocks: Blocks, snr_db: float, seed: Seed) -> Blocks:
        from e2e_keras.backend import tf, use_cpu

        arguments = to_iq(blocks), np.float32(snr_db), np.array(seed, np.int32)
        with use_cpu():
            return from_iq(self.apply(*map(tf.constant, arguments)))
