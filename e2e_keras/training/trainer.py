"""The interface of all trainers. They return metrics and state, and write no run directory."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from numpy.typing import NDArray

from e2e_keras.backend import keras
from e2e_keras.channels.metered import MeteredLink
from e2e_keras.core.error_log import ErrorLog
from e2e_keras.core.gmi_log import GmiLog
from e2e_keras.core.units import Blocks
from e2e_keras.models.pair import ModemNetworks

State = dict[str, NDArray]  # plain arrays only: it is stored as .npz, never pickled


class CheckpointVersionError(Exception):
    """Another version of the trainer wrote the checkpoint."""


@dataclass(frozen=True)
class Progress:
    fraction: float  # of the whole job, 0 to 1
    step: int  # updates so far
    blocks_sent: int
    bler: float | None  # a running estimate and, in the last round, the final test's result
    scalars: dict[str, float] = field(default_factory=dict)  # "reward", "losses/actor", ...


@dataclass(frozen=True)
class TrainingResult:
    """What a run stores beside its transmitter and receiver."""

    sample_blocks: Blocks  # [N, L]: transmitted blocks, for the constellation plot
    codebook: Blocks | None = None  # [M, L], if each message always gives the same block
    critic: keras.Model | None = None
    remarks: list[str] = field(default_factory=list)  # sentences for the summary of `train`
    error_log: ErrorLog | None = None  # of the final test
    gmi_log: GmiLog | None = None  # of the final test


class Trainer(ABC):
    """Learns in rounds. A new trainer that is given `get_state()` continues exactly."""

    metered_link: MeteredLink

    @property
    @abstractmethod
    def is_finished(self) -> bool: ...

    @property
    @abstractmethod
    def networks(self) -> ModemNetworks:
        """The current models. Available after the first `run_round` or `set_state`."""

    @abstractmethod
    def run_round(self) -> Progress:
        """Run the next round, which takes at most a few seconds plus the link's own time."""

    @abstractmethod
    def get_state(self) -> State: ...

    @abstractmethod
    def set_state(self, state: State) -> None: ...

    @abstractmethod
    def get_result(self) -> TrainingResult: ...
