"""The interface through which a scheme supplies its baselines and figures to an evaluation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from e2e_keras.channels.link import Link, LinkTraits
from e2e_keras.channels.metered import MeteredLink
from e2e_keras.codes import Code
from e2e_keras.core.units import Blocks, Messages
from e2e_keras.evaluation.metric import Metric
from e2e_keras.evaluation.options import EvaluationOptions
from e2e_keras.evaluation.report.figures import Plot
from e2e_keras.evaluation.results import Evaluation
from e2e_keras.evaluation.user_modem import UserBaseline, UserModem
from e2e_keras.runs.directory import Run
from e2e_keras.settings import Settings
from e2e_keras.transceivers.base import Transceiver

# Trains our receiver for a code, or for the best classical code if None. Returns the code's name.
TrainReceiver = Callable[[Code | None], tuple[str, Transceiver]]
Batch = tuple[Messages, Blocks, Blocks]  # messages, transmitted, received


class Baseline(NamedTuple):
    code: str
    receiver: str
    get_modem: Callable[[float], Transceiver]  # for an SNR in dB

    @classmethod
    def from_modem(cls, code: str, receiver: str, modem: Transceiver) -> Baseline:
        return cls(code, receiver, lambda snr_db: modem)


class BaselineSet(NamedTuple):
    baselines: list[Baseline]
    remarks: list[str]  # on the properties of the link that the baselines were built for
    traits: LinkTraits = LinkTraits()


class BaselineBuilder(ABC):
    """States the cost of a scheme's baselines before any block is sent, and then builds them."""

    max_baseline_count: int
    max_trial_blocks: int  # sent to choose and fit them, without the receivers' training
    trained_receiver_count: int = 0
    has_context: bool = False  # whether a receiver may read across block edges

    @abstractmethod
    def build_baselines(
        self, link: MeteredLink, verdict_snr_db: float, train_receiver: TrainReceiver
    ) -> BaselineSet:
        """Each has the learned modem's block length, pilots and power limits."""


@dataclass(frozen=True)
class SchemeEvaluator(ABC):
    metric: Metric
    user_modem_type: ClassVar[type[UserModem]]

    @abstractmethod
    def create_baseline_builder(
        self, link: Link, settings: Settings, snr_count: int, max_blocks: int | None
    ) -> BaselineBuilder:
        """Its cost must not fall as `max_blocks`, the cap on the whole evaluation, rises."""

    def find_exact_baseline(self, code: Code, link: Link, settings: Settings) -> Baseline | None:
        """`code` with its maximum-likelihood receiver, if that is known for `link`."""
        return None

    @abstractmethod
    def encode_messages(self, code: Code, messages: Messages, settings: Settings) -> Blocks:
        """[batch, L]: `messages` as symbols of `code`, with the run's pilots and power limits."""

    def inspect_modem(
        self, evaluation: Evaluation, modem: Transceiver, batches: list[Batch]
    ) -> Evaluation:
        """`evaluation` with details of `modem`, from its first blocks at the verdict's SNR."""
        return evaluation

    def explain_win(self, modem: Transceiver, settings: Settings, traits: LinkTraits) -> list[str]:
        """Remarks that qualify the outcome "better"."""
        return []

    def explain_losses(self, settings: Settings) -> list[str]:
        """Remarks on why a baseline may win at an SNR other than the verdict's."""
        return []

    @abstractmethod
    def plot_results(self, evaluation: Evaluation, run: Run) -> list[Plot]:
        """The report's figures of the metric and of the learned modem."""


@dataclass(frozen=True)
class EvaluationJob:
    """Everything that an evaluation needs, except the learned modem."""

    evaluator: SchemeEvaluator
    link: Link
    settings: Settings  # the run's, except that `channel` names `link`
    options: EvaluationOptions
    train_receiver: TrainReceiver
    receiver_budget: int = 0  # the blocks that one `train_receiver` call sends
    user_baselines: Sequence[UserBaseline] = ()
