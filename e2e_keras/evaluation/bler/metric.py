"""Block error rate as a `Metric`."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from e2e_keras.channels import repeated_noise
from e2e_keras.channels.fading import Fading
from e2e_keras.channels.link import Link
from e2e_keras.channels.metered import MeteredLink
from e2e_keras.errors import UserError
from e2e_keras.evaluation.bler import noise_reuse
from e2e_keras.evaluation.bler.accumulator import BlerAccumulator
from e2e_keras.evaluation.bounds import compute_shannon_bound
from e2e_keras.evaluation.metric import BatchObserver, BlockLimits, MeasurementSpec, Metric
from e2e_keras.evaluation.monte_carlo import run_monte_carlo
from e2e_keras.evaluation.options import EvaluationOptions
from e2e_keras.evaluation.results import Bound, Comparison, Curve, Evaluation, Margin, Point
from e2e_keras.evaluation.verdict import find_crossing, format_gain
from e2e_keras.settings import Settings
from e2e_keras.transceivers.base import Transceiver

VERDICT_BLOCKS = 2**20  # on a built-in link; a quarter on others, and again at other SNRs
MAX_POINT_WORK = 2**32  # blocks × messages × length × taps, which bounds the time of large shapes
MIN_VERDICT_BLOCKS = 2**15  # without a cap
MIN_POINT_BLOCKS = 100  # under a cap
MIN_ERROR_COUNT = 50  # before an interval may stop the measurement
CHECK_DIVISOR = 16  # the check for repeated noise uses this fraction of `max_blocks`
NEGLIGIBLE_BLER = 1e-9  # a default curve ends below it


class BlerMetric(Metric):
    name, key, label, axis_scale = "BLER", "bler", "BLER", "log"
    higher_is_better = False
    point_type, evaluation_type = Point, Evaluation
    verdict_precision, curve_precision = 0.01, 0.05
    min_round_growth, is_check_capped = 1.1, True

    def apply_options(self, options: EvaluationOptions) -> Metric:
        if (options.code_rate, options.code_length) != (None, None):
            raise UserError(
                "--code-rate and --code-length need a run of frames; train it with --frame"
            )
        return self

    def get_snr_span_db(self, link: Link) -> float:
        return 10 if link.statistics else 6

    def get_default_limits(self, link: Link, settings: Settings) -> BlockLimits:
        fading = link.statistics
        block_work = settings.message_count * settings.length * (fading.taps if fading else 1)
        work_limit = max(MAX_POINT_WORK // block_work, MIN_VERDICT_BLOCKS)
        verdict_blocks = min(VERDICT_BLOCKS // (1 if fading else 4), work_limit)
        return BlockLimits(verdict_blocks, verdict_blocks // 4)

    def get_min_limits(self, settings: Settings, defaults: BlockLimits) -> BlockLimits:
        return BlockLimits(MIN_POINT_BLOCKS * defaults.verdict // defaults.curve, MIN_POINT_BLOCKS)

    def get_sweep_limits(self, settings: Settings) -> tuple[int, float]:
        return 1_000_000, 0.05

    def count_check_blocks(self, link: Link, length: int, max_blocks: int | None) -> int:
        share = (
            repeated_noise.MAX_CHECK_BLOCKS if max_blocks is None else max_blocks // CHECK_DIVISOR
        )
        return 0 if link.seeded else repeated_noise.choose_check_size(share)

    def check_link(
        self, modem: Transceiver, link: MeteredLink, snr_db: float, block_count: int, seed: int
    ) -> tuple[BatchObserver, ...]:
        return noise_reuse.check_noise(modem, link, snr_db, block_count, seed)

    def measure_modems(
        self, modems: Sequence[Transceiver], link: MeteredLink, spec: MeasurementSpec
    ) -> list[Point]:
        baseline_spec = replace(spec, confidence=False, observers=())
        accumulators = [
            BlerAccumulator(modem, link, baseline_spec if index else spec)
            for index, modem in enumerate(modems)
        ]
        if not link.link.statistics:
            return run_monte_carlo(self, accumulators, spec)
        # A built-in link is stationary, so each modem has its own sampler and stopping time.
        points = []
        for accumulator in accumulators:
            remaining = spec.max_blocks - accumulator.choose_sampler()
            points += run_monte_carlo(self, [accumulator], replace(spec, max_blocks=remaining))
        return points

    def compute_relative_margin(self, points: Sequence[Point]) -> float:
        return max(point.precision for point in points)

    def has_enough_samples(self, points: Sequence[Point]) -> bool:
        return min(point.errors for point in points) >= MIN_ERROR_COUNT

    def is_curve_complete(self, curve: Curve) -> bool:
        return bool(curve.points) and curve.points[-1].bler < NEGLIGIBLE_BLER

    def compute_bound(
        self, fading: Fading, settings: Settings, snrs: list[float], modems: Sequence[Transceiver]
    ) -> Bound:
        """Shannon's bound for the strongest codeword. It assumes known fades, so no pilots."""
        codebooks = [modem.codebook for modem in modems if modem.codebook is not None]
        if not codebooks or (fading.tap_variance and (fading.taps > 1 or fading.per_symbol)):
            return []
        symbols = np.concatenate(codebooks)[:, settings.pilots :]
        energies = (np.abs(symbols) ** 2).mean(1, dtype=np.float64)
        offset_db = 10 * np.log10(energies.max())
        is_equal = bool(energies.min() > 0.9999 * energies.max())
        shape = (settings.bits, settings.uses)
        return [
            (
                snr_db,
                compute_shannon_bound(
                    *shape, snr_db + offset_db, k=fading.k, equal_energy=is_equal
                ),
            )
            for snr_db in snrs
        ]

    def describe_violation(self, point: Point, bound: float) -> str | None:
        is_violated = 2 * point.high - point.bler < bound  # doubled to avoid false alarms
        return f"under Shannon's bound of {bound:.3g}" if is_violated else None

    def compare_results(self, comparison: Comparison) -> Margin:
        outcome, point, other = comparison.outcome, comparison.point, comparison.baseline_point
        factor = other.bler / point.bler if point.bler and other.bler else None
        rates = " against ".join(
            f"{each.bler:#.3g}" if each.bler else f"below {each.high:#.3g}"
            for each in (point, other)
        )
        if outcome == "tied":
            has_errors = point.errors or other.errors
            reason = "the 95% intervals overlap" if has_errors else "neither made an error"
            return Margin(f"{rates}, and {reason}", None, factor)
        better_point, worse_point = (point, other) if outcome == "better" else (other, point)
        if better_point.bler:
            ratio = _format_factor(worse_point.bler / better_point.bler)
        else:
            ratio = f"at least {_format_factor(worse_point.low / better_point.high)}"
        description = f"{rates}, {ratio} {'lower' if outcome == 'better' else 'higher'}"
        if (gain_db := _compute_gain_db(comparison)) is not None:
            description += f", a {'gain' if gain_db > 0 else 'loss'} of {format_gain(gain_db)}"
        return Margin(description, gain_db, factor)


def _compute_gain_db(comparison: Comparison) -> float | None:
    """The extra SNR that the baseline needs for the same BLER."""
    point, other, snr_db = comparison.point, comparison.baseline_point, comparison.point.snr_db
    if snr_db is None or not (point.bler and other.bler):
        return None
    if (crossing := _find_snr(comparison.best_baseline, point.bler, snr_db)) is not None:
        return crossing - snr_db
    if (crossing := _find_snr(comparison.learned, other.bler, snr_db)) is not None:
        return snr_db - crossing
    return None


def _find_snr(curve: Curve, bler: float, near_snr_db: float) -> float | None:
    samples = [
        (point.snr_db, -math.log(point.bler))
        for point in curve.points
        if point.bler and point.snr_db is not None
    ]
    return find_crossing(samples, -math.log(bler), near_snr_db)


def _format_factor(factor: float) -> str:
    return f"{factor:,.0f}x" if factor >= 100 else f"{factor:#.3g}x"
