"""What a kind of modem provides to the shared training and evaluation loops."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING

from e2e_keras.channels.link import Link
from e2e_keras.evaluation.metric import Metric
from e2e_keras.settings import Settings

if TYPE_CHECKING:
    from e2e_keras.codes import Code
    from e2e_keras.evaluation.evaluator import SchemeEvaluator
    from e2e_keras.models.pair import ModemNetworks
    from e2e_keras.training.context import Initialisation
    from e2e_keras.training.rounds import RoundTrainer, Schedule
    from e2e_keras.training.trainer import Trainer
    from e2e_keras.transceivers.networks import KerasTransceiver


class Scheme(ABC):
    """Methods import what they need, since sweeps and option checks run without TensorFlow."""

    metric: Metric

    @property
    @abstractmethod
    def evaluator(self) -> SchemeEvaluator:
        """The baselines and the figures of an evaluation by `metric`."""

    @abstractmethod
    def get_default_budget(self, settings: Settings) -> int:
        """The blocks that the default trainer sends without `--budget`."""

    @abstractmethod
    def build_schedule(
        self,
        settings: Settings,
        link: Link,
        initialisation: Initialisation,
        journal_directory: Path | None,
    ) -> Schedule:
        """The default trainer's rounds, with the networks and the surrogate that they train."""

    @abstractmethod
    def build_modem(self, networks: ModemNetworks, settings: Settings) -> KerasTransceiver: ...

    @abstractmethod
    def register_layers(self) -> None:
        """Import every module whose Keras layers a stored run may name."""

    def build_trainer(
        self,
        settings: Settings,
        link: Link,
        init_networks: ModemNetworks | None = None,
        journal_directory: Path | None = None,
    ) -> Trainer:
        """`init_networks` are those of `--init`. The journal stores the blocks received."""
        from e2e_keras.training.context import Initialisation
        from e2e_keras.training.rounds import RoundTrainer

        initialisation = Initialisation(init_networks)
        return RoundTrainer(self.build_schedule(settings, link, initialisation, journal_directory))

    def build_baseline_trainer(
        self,
        settings: Settings,
        link: Link,
        code: Code | None,
        journal_directory: Path | None = None,
    ) -> RoundTrainer:
        """The default trainer with the transmitter fixed to `code`, or the best classical one."""
        from e2e_keras.training.context import Initialisation
        from e2e_keras.training.rounds import RoundTrainer

        initialisation = Initialisation(is_fixed=True, code=code)
        return RoundTrainer(self.build_schedule(settings, link, initialisation, journal_directory))
