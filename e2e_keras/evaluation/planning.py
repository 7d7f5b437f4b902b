"""The block limits of an evaluation, fixed before it sends any block."""

import math
from dataclasses import dataclass, replace

from e2e_keras.codes import Code
from e2e_keras.errors import UserError
from e2e_keras.evaluation.emission import count_emission_blocks
from e2e_keras.evaluation.evaluator import BaselineBuilder, EvaluationJob
from e2e_keras.evaluation.metric import BlockLimits, Metric
from e2e_keras.evaluation.monte_carlo import count_context_blocks
from e2e_keras.evaluation.options import check_executor_support
from e2e_keras.settings import LIMITS, parse_snr_grid
from e2e_keras.transceivers.base import Transceiver

MAX_EXTRA_SNR_COUNT = 8  # added to a default curve, where the codeword error rate falls
MIN_BLOCKS_PER_CONTEXT = 4  # at a point, so that at least half of its blocks are scored


@dataclass(frozen=True)
class Plan:
    """Every count is a maximum."""

    metric: Metric
    snrs: tuple[float, ...]
    verdict_snr_db: float
    extra_snr_count: int
    limits: BlockLimits
    baseline_builder: BaselineBuilder | None
    baseline_count: int  # the user's included
    preparation_blocks: int  # to choose the baselines and train their receivers
    check_blocks: int  # to check that the link's noise does not repeat
    overhead_blocks: int  # the receivers' context, and the emission measurement
    unit: str  # "blocks" or "frames"

    def count_point_blocks(self, limits: BlockLimits) -> int:
        """The blocks that all points of all modems send under `limits`."""
        curve_point_count = len(self.snrs) + self.extra_snr_count - 1
        curve_blocks = curve_point_count * (limits.curve + limits.coded_curve)
        return (1 + self.baseline_count) * (limits.verdict + limits.coded_verdict + curve_blocks)

    @property
    def total_blocks(self) -> int:
        unscored = self.preparation_blocks + self.check_blocks + self.overhead_blocks
        return unscored + self.count_point_blocks(self.limits)

    def __str__(self) -> str:
        points = "one point" if len(self.snrs) == 1 else f"{len(self.snrs)} SNRs"
        text = (
            f"The evaluation will send at most {self.total_blocks:,} {self.unit}: {points} for the "
            "learned pair"
        )
        if self.baseline_count:
            text += " and its baselines, and "
            text += f"{self.preparation_blocks:,} to choose and train the baselines"
        if self.extra_snr_count:
            text += f". That allows for {self.extra_snr_count} more SNRs, "
            text += "where the codeword errors fall"
        return f"{text}."


def plan_evaluation(job: EvaluationJob, context: int = 0) -> Plan:
    """Raises `UserError`, with the lowest sufficient cap, if `max_blocks` is too low.

    `context` is that of the learned modem.
    """
    evaluator, link, settings, options = job.evaluator, job.link, job.settings, job.options
    metric = evaluator.metric.apply_options(options)
    check_executor_support(link, options.executor)
    snrs = _choose_snrs(metric, job)
    default_limits, min_limits = _choose_limits(metric, job)
    has_waterfall = default_limits.coded_curve and options.snrs is None and link.takes_snr
    extra_snr_count = MAX_EXTRA_SNR_COUNT if has_waterfall else 0
    emission_blocks, user_receiver_count = count_emission_blocks(settings), 0
    for name, modem in job.user_baselines:
        if isinstance(modem, Transceiver):
            context = max(context, modem.context)
        elif not evaluator.find_exact_baseline(Code(name, modem), link, settings):
            user_receiver_count += 1
    if options.blocks is None:
        verdict, curve = (max(n, MIN_BLOCKS_PER_CONTEXT * context) for n in min_limits[:2])
        min_limits = min_limits._replace(verdict=verdict, curve=curve)

    def build_plan(limits: BlockLimits, max_blocks: int | None) -> Plan:
        """The trials and the noise check are sized as fractions of `max_blocks`."""
        cap = max_blocks and max(max_blocks - emission_blocks, 1)
        builder, baseline_count, has_context = None, len(job.user_baselines), bool(context)
        receiver_count, trial_blocks, overhead_blocks = user_receiver_count, 0, emission_blocks
        if options.baselines:
            snr_count = len(snrs) + extra_snr_count
            builder = evaluator.create_baseline_builder(link, settings, snr_count, cap)
            baseline_count += builder.max_baseline_count
            receiver_count += builder.trained_receiver_count
            trial_blocks = builder.max_trial_blocks
            has_context |= builder.has_context
        if options.blocks and has_context:
            point_count = (1 + baseline_count) * len(snrs)
            overhead_blocks += point_count * count_context_blocks(options.blocks)
        return Plan(
            metric=metric,
            snrs=snrs,
            verdict_snr_db=min(snrs, key=lambda snr_db: abs(snr_db - settings.middle_snr_db)),
            extra_snr_count=extra_snr_count,
            limits=limits,
            baseline_builder=builder,
            baseline_count=baseline_count,
            preparation_blocks=trial_blocks + receiver_count * job.receiver_budget,
            check_blocks=metric.count_check_blocks(link, settings.length, cap),
            overhead_blocks=overhead_blocks,
            unit=settings.unit,
        )

    if options.max_blocks is None:
        return build_plan(default_limits, None)
    plan = build_plan(min_limits, options.max_blocks)
    if plan.total_blocks > options.max_blocks:
        # The total rises with the cap, in steps. Its lowest fixed point fits every higher cap.
        required = 1
        while (plan := build_plan(min_limits, required)).total_blocks > required:
            required = plan.total_blocks
        if required > options.max_blocks:
            raise UserError(
                f"this evaluation needs {required:,} {settings.unit}, but the cap is "
                f"{options.max_blocks:,}; raise it, or measure fewer SNRs with --snr-db"
                f"{', or add --no-baselines' * options.baselines}"
            )
    if options.blocks:
        return plan
    remaining_blocks, divisor = (
        options.max_blocks - plan.total_blocks,
        plan.count_point_blocks(default_limits),
    )
    shares = zip(min_limits, default_limits, strict=True)
    return replace(
        plan, limits=BlockLimits(*(low + remaining_blocks * n // divisor for low, n in shares))
    )


def _choose_snrs(metric: Metric, job: EvaluationJob) -> tuple[float, ...]:
    """By default at most 15 SNRs, centred on the middle of the training range."""
    link, settings, options = job.link, job.settings, job.options
    if options.snrs is None:
        low, high = settings.snr_range
        half_span = max(metric.get_snr_span_db(link), (high - low) / 2)
        step = 2 * math.ceil(half_span / 14)
        count = math.ceil(half_span / step)
        grid = (round(settings.middle_snr_db + step * n, 9) for n in range(-count, count + 1))
        snrs = tuple(snr for snr in grid if LIMITS["snr_db"][0] <= snr <= LIMITS["snr_db"][1])
    else:
        snrs = parse_snr_grid(options.snrs)
    return snrs if link.takes_snr else (settings.middle_snr_db,)


def _choose_limits(metric: Metric, job: EvaluationJob) -> tuple[BlockLimits, BlockLimits]:
    """The limits without a cap, and the lowest limits under one."""
    link, settings, options = job.link, job.settings, job.options
    defaults = metric.get_default_limits(link, settings)
    if options.precision is not None:
        defaults = defaults._replace(curve=defaults.verdict)
    minimum, blocks = metric.get_min_limits(settings, defaults), options.blocks
    if blocks is None:
        return defaults, minimum
    if blocks < minimum.coded_curve:
        raise UserError(
            f"a codeword fills {minimum.coded_curve:,} {settings.unit}; give --blocks at least that"
        )
    fixed = BlockLimits(blocks, blocks)
    if defaults.coded_curve:  # `blocks` then counts the coded blocks
        uncoded = min(blocks, defaults.verdict)
        fixed = BlockLimits(uncoded, uncoded, blocks, blocks)
    return fixed, fixed
