"""Generalised mutual information (GMI) as a `Metric`, with optional LDPC codewords."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from e2e_keras.channels.fading import Fading
from e2e_keras.channels.link import Link
from e2e_keras.channels.metered import MeteredLink
from e2e_keras.channels.repeated_noise import check_frame_noise, count_check_frames
from e2e_keras.codes.bicm import code_for
from e2e_keras.codes.ldpc import LDPC
from e2e_keras.core.units import Blocks
from e2e_keras.errors import UserError
from e2e_keras.evaluation import results
from e2e_keras.evaluation.bounds import compute_capacity
from e2e_keras.evaluation.gmi.accumulator import GmiAccumulator
from e2e_keras.evaluation.gmi.code_rate import TARGET_CER, compute_required_gmi
from e2e_keras.evaluation.gmi.codewords import measure_codeword_errors
from e2e_keras.evaluation.gmi.operating_point import OperatingPoint
from e2e_keras.evaluation.metric import BatchObserver, BlockLimits, MeasurementSpec, Metric
from e2e_keras.evaluation.monte_carlo import check_sample_count, run_monte_carlo
from e2e_keras.evaluation.options import EvaluationOptions
from e2e_keras.evaluation.results import Bound, Comparison, Curve, Evaluation, Margin, Point
from e2e_keras.evaluation.verdict import find_crossing, format_gain
from e2e_keras.settings import Settings, validate_integer
from e2e_keras.transceivers.base import Transceiver

MEASURED_GMI_TAG, SIMULATED_GMI_TAG = "gmi/real", "gmi/simulated"  # in a history's scalars
# A size is (uses, minimum frames): long frames are few, and each may have its own fade.
VERDICT_SIZE, CURVE_SIZE, MIN_SIZE = (2**18, 32), (2**15, 8), (2**12, 4)
MAX_FULL_SIZE_MESSAGES = 512  # per use; a receiver scores every message, so more get fewer frames
DEFAULT_CODE_LENGTH, MAX_CODE_LENGTH = 8192, 2**17  # bits
VERDICT_CODEWORDS, CURVE_CODEWORDS = 1024, 256
# The waterfall is sampled at these standard deviations of a codeword's GMI from the required GMI.
WATERFALL_Z_SCORES = (-1, 0.3, 1.6, 2.9)
CODEWORD_GMI_STD = 0.9  # times 1/√n, at rate 1/2


def count_frames(size: tuple[int, int], settings: Settings, divisor: float = 1) -> int:
    return max(int(size[0] / divisor) // settings.length, size[1])


@dataclass(frozen=True)
class GmiMetric(Metric):
    """A block is a frame."""

    code: LDPC | None = None  # if set, each point also sends its codewords

    name, key, label, axis_scale = "GMI", "gmi", "GMI (bits per channel use)", "linear"
    higher_is_better = True
    point_type, evaluation_type = results.GmiPoint, results.GmiEvaluation
    verdict_precision, curve_precision = 0.002, 0.01
    min_round_growth, is_check_capped = 1.25, False

    @property
    def code_length(self) -> int:
        return self.code.n if self.code else DEFAULT_CODE_LENGTH

    def apply_options(self, options: EvaluationOptions) -> Metric:
        rate, length = options.code_rate, options.code_length
        if options.executor is not None:
            raise UserError("--scheduler is for short blocks only; evaluate frames without it")
        if rate is None:
            if length is not None:
                raise UserError("--code-length needs --code-rate")
            return self
        if isinstance(rate, bool) or not isinstance(rate, int | float):
            raise UserError(f"the code rate must be a number such as 0.75; got {rate!r}")
        length = DEFAULT_CODE_LENGTH if length is None else length
        return GmiMetric(
            code_for(rate, validate_integer("code_length", length, 1, MAX_CODE_LENGTH))
        )

    def get_snr_span_db(self, link: Link) -> float:
        return 6

    def get_default_limits(self, link: Link, settings: Settings) -> BlockLimits:
        coded = (
            self._count_coded_frames(n, settings) for n in (VERDICT_CODEWORDS, CURVE_CODEWORDS)
        )
        return BlockLimits(*_count_uncoded_frames(settings), *coded)

    def get_min_limits(self, settings: Settings, defaults: BlockLimits) -> BlockLimits:
        uncoded, coded = count_frames(MIN_SIZE, settings), self._count_coded_frames(1, settings)
        return BlockLimits(uncoded, uncoded, coded, coded)

    def _count_coded_frames(self, codeword_count: int, settings: Settings) -> int:
        bit_count = codeword_count * self.code.n if self.code else 0
        return math.ceil(bit_count / (settings.frame * settings.bits))

    def get_sweep_limits(self, settings: Settings) -> tuple[int, float]:
        return _count_uncoded_frames(settings)[0], self.verdict_precision

    def count_check_blocks(self, link: Link, length: int, max_blocks: int | None) -> int:
        return 0 if link.seeded else count_check_frames(length)

    def check_link(
        self, modem: Transceiver, link: MeteredLink, snr_db: float, block_count: int, seed: int
    ) -> tuple[BatchObserver, ...]:
        operating_point, call_indices = OperatingPoint(link, snr_db, seed), itertools.count()

        def send_frames(frames: Blocks) -> Blocks:
            received = operating_point.send_frames(frames, "check", next(call_indices))
            return received.reshape(len(frames), *link.spec.output_shape)

        if block_count:
            check_frame_noise(send_frames, modem.length)
        # Reject a mismatched link before the baselines are built. Seeded links keep the length.
        check_sample_count(modem, link.spec.sample_count if block_count else modem.length)
        return ()

    def measure_modems(
        self, modems: Sequence[Transceiver], link: MeteredLink, spec: MeasurementSpec
    ) -> list[Point]:
        operating_point = OperatingPoint(link, spec.snr_db, spec.seed)
        accumulators = [
            GmiAccumulator(
                modem, operating_point, self.code_length, () if index else spec.observers
            )
            for index, modem in enumerate(modems)
        ]
        points = cast(list[results.GmiPoint], run_monte_carlo(self, accumulators, spec))
        if self.code:
            stop_early = spec.precision is not None
            points = measure_codeword_errors(
                modems, points, operating_point, self.code, spec.coded_blocks, stop_early
            )
        return list(points)

    def compute_relative_margin(self, points: Sequence[Point]) -> float:
        """Relative to the highest GMI, since a weak baseline's may be near 0."""
        gmis, lows, highs = np.transpose([point.score for point in points])
        return float((highs - lows).max() / 2 / max(np.abs(gmis).max(), 1e-9))

    def suggest_extra_snrs(
        self, curves: list[Curve], link: Link, settings: Settings, verdict_snr_db: float
    ) -> list[float]:
        """SNRs in the waterfalls, predicted from the learned and the best baseline's GMI."""
        assert self.code
        rate, length = self.code.rate, self.code.n
        std = CODEWORD_GMI_STD * 2 * (rate * (1 - rate) / length) ** 0.5
        bit_gmis = compute_required_gmi(rate, length) + std * np.array(WATERFALL_Z_SCORES)
        max_gmi = (
            settings.frame
            * settings.bits
            / settings.length
            / link.compute_overhead(settings.length)
        )
        crossings = [
            find_crossing(_compute_envelope(group), gmi, verdict_snr_db)
            for group in (curves[:1], curves[1:])
            for gmi in (bit_gmis * max_gmi).tolist()
        ]
        return [round(snr_db, 1) for snr_db in crossings if snr_db is not None]

    def compute_bound(
        self, fading: Fading, settings: Settings, snrs: list[float], modems: Sequence[Transceiver]
    ) -> Bound:
        """The capacity. With block fading, each frequency of a multipath link fades as one path."""
        if fading.per_symbol and fading.taps > 1:
            return []
        return [(snr_db, compute_capacity(snr_db, fading.k)) for snr_db in snrs]

    def describe_violation(self, point: Point, bound: float) -> str | None:
        gmi, low, _ = point.score
        is_violated = 2 * low - gmi > bound  # doubled to avoid false alarms near the capacity
        return f"above the link's capacity of {bound:.3f} bits per use" if is_violated else None

    def compare_results(self, comparison: Comparison) -> Margin:
        gmi, other = comparison.point.score[0], comparison.baseline_point.score[0]
        values = f"{gmi:.3f} against {other:.3f} bits per use"
        if comparison.outcome == "tied":
            return Margin(f"{values}, and the 95% intervals overlap", None)
        gain_db, suffix = _compute_gain_db(comparison.point, comparison.baselines)
        difference = f"a {'gain' if gmi > other else 'loss'} of {abs(gmi - other):.3f} bit"
        return Margin(f"{values}, {difference}{suffix}", gain_db)

    def annotate_verdict(
        self, verdict: results.Verdict, point: Point, baseline: Point | None
    ) -> results.Verdict:
        assert isinstance(verdict, results.GmiVerdict) and isinstance(point, results.GmiPoint)
        assert isinstance(baseline, results.GmiPoint | None)
        sentence, rate = verdict.sentence, point.code_rate
        if rate is not None:
            sentence += (
                f" For {self.code_length:,}-bit LDPC codewords at an error rate of "
                f"{TARGET_CER:.0%}, "
            )
            if rate:
                sentence += f"the learned pair's highest code rate is about {rate:.2f}"
            else:
                sentence += "no code rate is low enough for the learned pair"
            if baseline and baseline.code_rate:
                sentence += f"; that baseline's highest is {baseline.code_rate:.2f}"
            sentence += "."
        gain_bits = point.gmi - baseline.gmi if baseline else None
        return replace(verdict, sentence=sentence, gain_bits=gain_bits, code_rate=rate)

    def annotate_evaluation(self, evaluation: Evaluation) -> Evaluation:
        assert isinstance(evaluation, results.GmiEvaluation)
        return replace(evaluation, code={"k": self.code.k, "n": self.code.n} if self.code else None)

    def get_training_baseline(
        self, evaluation: Evaluation, settings: Settings
    ) -> tuple[str, float] | None:
        """The best baseline, if it was measured on the run's own link at the training SNR."""
        best, snr_db = evaluation.best_baseline, evaluation.verdict.snr_db
        if best and evaluation.own_link and snr_db in (None, settings.middle_snr_db):
            return best[0].name, best[1].score[0]
        return None


def _count_uncoded_frames(settings: Settings) -> list[int]:
    """The default limits at the verdict's SNR and at each other SNR."""
    divisor = max(settings.message_count / settings.uses / MAX_FULL_SIZE_MESSAGES, 1)
    return [count_frames(size, settings, divisor) for size in (VERDICT_SIZE, CURVE_SIZE)]


def _compute_envelope(curves: list[Curve]) -> list[tuple[float, float]]:
    """(SNR, the highest GMI of any curve), by increasing SNR."""
    envelope: dict[float, float] = {}
    for point in (point for curve in curves for point in curve.points):
        if point.snr_db is not None:
            envelope[point.snr_db] = max(point.score[0], envelope.get(point.snr_db, -math.inf))
    return sorted(envelope.items())


def _compute_gain_db(point: Point, baselines: list[Curve]) -> tuple[float | None, str]:
    """The extra SNR that the baselines need for the GMI of `point`, and the verdict's clause."""
    if point.snr_db is None:
        return None, ""
    (gmi, low, high), envelope = point.score, _compute_envelope(baselines)
    if (snr_db := find_crossing(envelope, gmi, point.snr_db)) is not None:
        return snr_db - point.snr_db, f", or {format_gain(snr_db - point.snr_db)}"
    snrs, gmis = zip(*envelope, strict=True)
    if snrs[-1] > point.snr_db and max(gmis) < low:
        limit = f"up to {snrs[-1]:g} dB"
        return None, f"; no baseline reaches that learned GMI at any SNR measured, {limit}"
    if snrs[0] < point.snr_db and min(gmis) > high:
        limit = f"down to {snrs[0]:g} dB"
        return None, f"; a baseline exceeds that learned GMI at every SNR measured, {limit}"
    return None, ""
