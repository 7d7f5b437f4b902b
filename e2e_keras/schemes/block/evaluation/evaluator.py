"""The `SchemeEvaluator` of short blocks."""

import numpy as np

from e2e_keras.channels.link import Link, LinkTraits
from e2e_keras.codes import Code
from e2e_keras.codes.selection import list_suitable_codes
from e2e_keras.core.units import Blocks, Messages
from e2e_keras.evaluation.bler.figures import plot_bler_results
from e2e_keras.evaluation.evaluator import Baseline, BaselineBuilder, SchemeEvaluator
from e2e_keras.evaluation.report.figures import Plot
from e2e_keras.evaluation.results import Evaluation
from e2e_keras.runs.directory import Run
from e2e_keras.schemes.block.evaluation import baselines
from e2e_keras.schemes.block.evaluation.figures import plot_codebook
from e2e_keras.schemes.block.evaluation.user_modem import BlockUserModem
from e2e_keras.settings import Settings
from e2e_keras.transceivers.base import Transceiver


class BlockEvaluator(SchemeEvaluator):
    user_modem_type = BlockUserModem

    def create_baseline_builder(
        self, link: Link, settings: Settings, snr_count: int, max_blocks: int | None
    ) -> BaselineBuilder:
        if link.statistics:
            return baselines.ExactBaselineBuilder(link.statistics, settings, max_blocks)
        return baselines.TrainedBaselineBuilder(settings, max_blocks)

    def find_exact_baseline(self, code: Code, link: Link, settings: Settings) -> Baseline | None:
        fading = link.statistics
        return baselines.build_exact_baseline(code, fading, settings) if fading else None

    def encode_messages(self, code: Code, messages: Messages, settings: Settings) -> Blocks:
        return baselines.build_codebook(code, settings)[messages]

    def explain_win(self, modem: Transceiver, settings: Settings, traits: LinkTraits) -> list[str]:
        codebook = modem.encode(np.arange(settings.message_count))
        for code in list_suitable_codes(settings, traits, faded=True):
            if np.allclose(codebook, baselines.build_codebook(code, settings), atol=1e-4):
                return [
                    f"The learned codebook is a classical one ({code.name}) that training kept."
                ]
        return []

    def plot_results(self, evaluation: Evaluation, run: Run) -> list[Plot]:
        codebook_plots = plot_codebook(run.read_codebook(), run.settings.pilots)
        return plot_bler_results(evaluation, run.read_history()) + codebook_plots
