"""Short blocks, as in the paper: one message per block, judged by its block error rate."""

import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING

from e2e_keras.channels.link import Link
from e2e_keras.errors import UserError
from e2e_keras.evaluation.bler.metric import BlerMetric
from e2e_keras.schemes.base import Scheme
from e2e_keras.schemes.block.training import tuning
from e2e_keras.settings import Settings

if TYPE_CHECKING:
    from e2e_keras.evaluation.evaluator import SchemeEvaluator
    from e2e_keras.models.pair import ModemNetworks
    from e2e_keras.training.context import Initialisation
    from e2e_keras.training.rounds import Schedule
    from e2e_keras.training.trainer import Trainer
    from e2e_keras.transceivers.networks import KerasTransceiver

REFERENCE_TRAINERS = {
    "ddpg-paper": "paper:PaperTrainer",
    "alternating": "alternating:AlternatingTrainer",
    "backprop": "backprop:BackpropTrainer",
}


class BlockScheme(Scheme):
    metric = BlerMetric()

    @property
    def evaluator(self) -> SchemeEvaluator:
        from e2e_keras.schemes.block.evaluation.evaluator import BlockEvaluator

        return BlockEvaluator(self.metric)

    def get_default_budget(self, settings: Settings) -> int:
        return tuning.get_default_budget(settings)

    def build_schedule(
        self,
        settings: Settings,
        link: Link,
        initialisation: Initialisation,
        journal_directory: Path | None,
    ) -> Schedule:
        from e2e_keras.schemes.block.training.schedule import BlockSchedule

        return BlockSchedule(settings, link, initialisation, journal_directory)

    def build_modem(self, networks: ModemNetworks, settings: Settings) -> KerasTransceiver:
        from e2e_keras.schemes.block.modems.learned import LearnedBlockTransceiver

        return LearnedBlockTransceiver(*networks, settings.bits)

    def register_layers(self) -> None:
        import e2e_keras.schemes.block.modems.learned  # noqa: F401

    def build_trainer(
        self,
        settings: Settings,
        link: Link,
        init_networks: ModemNetworks | None = None,
        journal_directory: Path | None = None,
    ) -> Trainer:
        if settings.trainer not in REFERENCE_TRAINERS:
            return super().build_trainer(settings, link, init_networks, journal_directory)
        if init_networks is not None:
            raise UserError(f"only the ddpg trainer takes --init; got {settings.trainer}")
        name = f"{__name__}.reference.{REFERENCE_TRAINERS[settings.trainer]}"
        return pkgutil.resolve_name(name)(settings, link)


SCHEME = BlockScheme()
