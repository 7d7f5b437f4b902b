"""The properties of a link that determine the architecture of a frame's networks."""

import math
from dataclasses import dataclass

from e2e_keras.settings import Settings


@dataclass(frozen=True)
class ChannelProfile:
    """A *branch* is one antenna, or one of the sampling instants within a use."""

    output_shape: tuple[int, ...]  # of one block: (L',), or (K, L') for K antennas
    branches: int
    delay: int = 0  # uses, to the strongest path
    memory: int = 0  # uses, from the strongest path to the furthest one on either side
    fades: bool = False  # whether the gain changes from block to block
    ignores_q: bool = False
    offset: tuple[float, float] = (0.0, 0.0)  # I and Q of the outputs' mean
    scale: float = 1.0  # their standard deviation

    def __post_init__(self) -> None:
        for name in ("output_shape", "offset"):  # JSON gives lists
            object.__setattr__(self, name, tuple(getattr(self, name)))

    def compute_half_window(self, max_uses: int, uses: int) -> int:
        """Messages on each side of a network's window, which spans at most `max_uses`.

        Inverting an echo takes a filter several times as long as its delay.
        """
        return math.ceil(min(3 * self.memory, max_uses) / uses)

    @property
    def instant_count(self) -> int:
        """Uses that an output spans, any tail included."""
        return math.prod(self.output_shape) // self.branches

    def get_received_slice(self, settings: Settings) -> slice:
        """The messages whose strongest path falls within the output."""
        start = settings.pilots + self.delay
        end = (self.instant_count - start) // settings.uses
        return slice(math.ceil(max(-start, 0) / settings.uses), min(end, settings.frame))
