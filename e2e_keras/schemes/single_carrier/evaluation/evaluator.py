"""The `SchemeEvaluator` of single-carrier frames."""

from dataclasses import replace

import numpy as np

from e2e_keras.channels.link import Link
from e2e_keras.codes import Code
from e2e_keras.core.units import Blocks, Messages
from e2e_keras.evaluation.evaluator import BaselineBuilder, Batch, SchemeEvaluator
from e2e_keras.evaluation.gmi.figures import plot_gmi_results
from e2e_keras.evaluation.report.figures import Plot
from e2e_keras.evaluation.results import Evaluation, GmiEvaluation
from e2e_keras.runs.directory import Run
from e2e_keras.schemes.single_carrier.evaluation import inspection
from e2e_keras.schemes.single_carrier.evaluation.baselines import FrameBaselineBuilder
from e2e_keras.schemes.single_carrier.evaluation.figures import plot_snapshot
from e2e_keras.schemes.single_carrier.evaluation.user_modem import FrameUserModem
from e2e_keras.schemes.single_carrier.modems.classical import build_frames, limit_table
from e2e_keras.schemes.single_carrier.modems.learned import LearnedFrameTransceiver
from e2e_keras.settings import Settings
from e2e_keras.transceivers.base import Transceiver

SINGLE_SNR_REMARK = (
    "The baselines' equalisers are fitted at each SNR, but the learned pair was trained at only "
    "one. To train it over a range, give train a range such as --snr-db 8:20."
)


class SingleCarrierEvaluator(SchemeEvaluator):
    user_modem_type = FrameUserModem

    def create_baseline_builder(
        self, link: Link, settings: Settings, snr_count: int, max_blocks: int | None
    ) -> BaselineBuilder:
        return FrameBaselineBuilder(settings, snr_count, max_blocks)

    def encode_messages(self, code: Code, messages: Messages, settings: Settings) -> Blocks:
        return build_frames(limit_table(code.symbols, settings), messages, settings)

    def inspect_modem(
        self, evaluation: Evaluation, modem: Transceiver, batches: list[Batch]
    ) -> Evaluation:
        if not (
            isinstance(evaluation, GmiEvaluation) and isinstance(modem, LearnedFrameTransceiver)
        ):
            return evaluation
        counts = inspection.count_multiplications(modem)
        snapshot = inspection.take_snapshot(modem, *map(np.concatenate, zip(*batches, strict=True)))
        return replace(evaluation, multiplications=counts, snapshot=snapshot)

    def explain_losses(self, settings: Settings) -> list[str]:
        return [] if isinstance(settings.snr_db, tuple) else [SINGLE_SNR_REMARK]

    def plot_results(self, evaluation: Evaluation, run: Run) -> list[Plot]:
        assert isinstance(evaluation, GmiEvaluation)
        snapshot_plots = plot_snapshot(evaluation.snapshot) if evaluation.snapshot else []
        return plot_gmi_results(evaluation, run) + snapshot_plots
