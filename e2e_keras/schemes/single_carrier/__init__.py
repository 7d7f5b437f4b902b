"""Single-carrier frames: a stream of messages under an outer code, judged by its GMI."""

from pathlib import Path
from typing import TYPE_CHECKING

from e2e_keras.channels.link import Link
from e2e_keras.evaluation.gmi.metric import GmiMetric
from e2e_keras.schemes.base import Scheme
from e2e_keras.schemes.single_carrier.training import tuning
from e2e_keras.settings import Settings

if TYPE_CHECKING:
    from e2e_keras.evaluation.evaluator import SchemeEvaluator
    from e2e_keras.models.pair import ModemNetworks
    from e2e_keras.training.context import Initialisation
    from e2e_keras.training.rounds import Schedule
    from e2e_keras.transceivers.networks import KerasTransceiver


class SingleCarrierScheme(Scheme):
    metric = GmiMetric()

    @property
    def evaluator(self) -> SchemeEvaluator:
        from e2e_keras.schemes.single_carrier.evaluation.evaluator import SingleCarrierEvaluator

        return SingleCarrierEvaluator(self.metric)

    def get_default_budget(self, settings: Settings) -> int:
        return tuning.get_default_budget(settings)

    def build_schedule(
        self,
        settings: Settings,
        link: Link,
        initialisation: Initialisation,
        journal_directory: Path | None,
    ) -> Schedule:
        from e2e_keras.schemes.single_carrier.training.schedule import SingleCarrierSchedule

        return SingleCarrierSchedule(settings, link, initialisation, journal_directory)

    def build_modem(self, networks: ModemNetworks, settings: Settings) -> KerasTransceiver:
        from e2e_keras.schemes.single_carrier.modems.learned import LearnedFrameTransceiver

        return LearnedFrameTransceiver(*networks)

    def register_layers(self) -> None:
        import e2e_keras.schemes.single_carrier.modems.learned  # noqa: F401


SCHEME = SingleCarrierScheme()
