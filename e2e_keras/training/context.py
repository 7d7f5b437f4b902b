"""What the components of one training share: its initialisation and its update counters."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from e2e_keras.codes import Code
from e2e_keras.core import seeds
from e2e_keras.models.pair import ModemNetworks
from e2e_keras.runtime.xla import require_finite
from e2e_keras.settings import Settings


class Initialisation(NamedTuple):
    """Where the transmitter starts, and whether it learns."""

    networks: ModemNetworks | None = None  # of the run that `--init` names
    is_fixed: bool = False  # True for a baseline: only the receiver learns
    code: Code | None = None  # of a fixed transmitter; None selects the best classical code


@dataclass
class TrainingContext:
    """The position in the schedule, from which every random draw of an update is seeded."""

    settings: Settings
    round_index: int = 0
    step: int = 0  # updates so far
    bler: float | None = None  # the latest estimate

    def __post_init__(self) -> None:
        self.scalars: dict[str, float] = {}  # of the current round, by TensorBoard tag

    def create_rng(self, purpose: str) -> np.random.Generator:
        return seeds.create_generator(self.settings.seed, purpose, self.round_index, self.step)

    def record_updates(self, rate_schedule: NDArray, **losses: float) -> None:
        """Count one update for each entry of `rate_schedule`, and log their mean `losses`."""
        self.step += len(rate_schedule)
        require_finite(self.step, *losses.values())
        self.scalars |= {f"losses/{name}": loss for name, loss in losses.items()}


def build_cosine_decay(loop_count: int, update_count: int) -> NDArray:
    """Learning-rate factors [loop_count, update_count] that fall from 1 to 0."""
    angles = np.linspace(0, np.pi / 2, loop_count * update_count)
    return np.cos(angles).reshape(loop_count, update_count) ** 2
