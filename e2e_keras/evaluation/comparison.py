"""Measure a learned modem and its baselines over one link, and decide the verdict."""

from collections.abc import Callable, Iterator

from e2e_keras.channels.metered import MeteredLink
from e2e_keras.codes import Code
from e2e_keras.core.display import ProgressCallback
from e2e_keras.core.units import Blocks, Messages
from e2e_keras.evaluation.emission import measure_emission
from e2e_keras.evaluation.evaluator import Baseline, BaselineSet, Batch, EvaluationJob
from e2e_keras.evaluation.metric import BatchObserver, MeasurementSpec
from e2e_keras.evaluation.planning import Plan, plan_evaluation
from e2e_keras.evaluation.results import Curve, Evaluation
from e2e_keras.evaluation.verdict import decide_verdict, describe_other_losses
from e2e_keras.runtime.blas import limit_blas_threads
from e2e_keras.transceivers.base import Transceiver

MAX_CONFIDENCE_BLOCKS = 2**20  # counting confidence halves the speed, so longer points skip it
INSPECTED_MESSAGES = 2**13
NO_SNR_REMARK = "This link takes no SNR, so it has one point and no curve."


def evaluate_modem(
    modem: Transceiver,
    job: EvaluationJob,
    on_planned: Callable[[str], None] = lambda description: None,
    on_progress: ProgressCallback = lambda fraction, detail: None,
) -> Evaluation:
    """`on_planned` receives the plan's description before any block is sent."""
    plan, link, settings = plan_evaluation(job, modem.context), job.link, job.settings
    on_planned(str(plan))
    metric, snr_db = plan.metric, plan.verdict_snr_db
    runner = _CurveEvaluator(job, plan, on_progress)
    monitors = metric.check_link(modem, runner.link, snr_db, plan.check_blocks, settings.seed)
    built, batches = BaselineSet([], []), list[Batch]()
    if plan.baseline_builder:
        built = plan.baseline_builder.build_baselines(runner.link, snr_db, job.train_receiver)

    def record_batch(messages: Messages, transmitted: Blocks, received: Blocks) -> None:
        count = -(-INSPECTED_MESSAGES // modem.frame) - sum(len(batch[0]) for batch in batches)
        if count > 0:
            batches.append((messages[:count], transmitted[:count].copy(), received[:count].copy()))

    candidates = [Baseline.from_modem("learned", "", modem), *built.baselines]
    candidates += _attach_receivers(job)
    with limit_blas_threads():
        learned, *baselines = runner.measure_curves(candidates, (*monitors, record_batch))
    emission = measure_emission(modem, runner.link, job) if settings.is_pulse_shaped else None
    on_progress(1.0, f"{runner.link.blocks_sent:,} {settings.unit} sent")

    fading = link.statistics
    bound = metric.compute_bound(fading, settings, runner.snrs, runner.modems) if fading else []
    verdict = decide_verdict(metric, learned, baselines, bound, snr_db if link.takes_snr else None)
    remarks = []
    if losses := describe_other_losses(learned, baselines, verdict):
        remarks.append(" ".join([losses, *job.evaluator.explain_losses(settings)]))
    if verdict.outcome == "better":
        remarks += job.evaluator.explain_win(modem, settings, built.traits)
    remarks += built.remarks
    if job.options.snrs is not None and not link.takes_snr:
        remarks.append(NO_SNR_REMARK)
    results = learned.points, baselines, bound, verdict, runner.link.blocks_sent
    evaluation = metric.evaluation_type(
        settings.channel, *results, [*remarks, *link.caveats], emission=emission
    )
    return job.evaluator.inspect_modem(metric.annotate_evaluation(evaluation), modem, batches)


def _attach_receivers(job: EvaluationJob) -> Iterator[Baseline]:
    """The user's baselines. A codebook gets the best receiver available for the link."""
    for name, modem in job.user_baselines:
        if isinstance(modem, Transceiver):
            yield Baseline.from_modem(name, "own", modem)
        elif exact := job.evaluator.find_exact_baseline(Code(name, modem), job.link, job.settings):
            yield exact
        else:
            yield Baseline.from_modem(name, "trained", job.train_receiver(Code(name, modem))[1])


class _CurveEvaluator:
    """Measures curves within a plan. A stage that stops early counts in full towards progress."""

    def __init__(self, job: EvaluationJob, plan: Plan, on_progress: ProgressCallback) -> None:
        self.job, self.plan, self.on_progress = job, plan, on_progress
        self.link = MeteredLink(job.link, on_sent=self._report_progress)
        self.snrs = list(plan.snrs)
        self.modems: list[Transceiver] = []  # those measured at the verdict's SNR
        self._position, self._stage_end = 0, plan.check_blocks + plan.preparation_blocks

    def _report_progress(self, block_count: int) -> None:
        self._position = min(self._position + block_count, self._stage_end)
        fraction = min(self._position / self.plan.total_blocks, 0.99)
        self.on_progress(fraction, f"{self.link.blocks_sent:,} {self.plan.unit} sent")

    def measure_curves(
        self, candidates: list[Baseline], observers: tuple[BatchObserver, ...]
    ) -> list[Curve]:
        """`candidates[0]` is the learned modem, which `observers` see at the verdict's SNR."""
        plan, job = self.plan, self.job
        curves = [Curve(each.code, each.receiver, []) for each in candidates]
        pairs = list(zip(candidates, curves, strict=True))
        for snr_db in plan.snrs:
            self._measure_points(pairs, snr_db, observers)
        if plan.extra_snr_count:
            snrs = plan.metric.suggest_extra_snrs(
                curves, job.link, job.settings, plan.verdict_snr_db
            )
            self.snrs = sorted({*snrs, *plan.snrs})
            for snr_db in sorted(set(snrs) - set(plan.snrs)):
                self._measure_points(pairs, snr_db, ())
            for curve in curves:
                curve.points.sort(key=lambda point: point.snr_db or 0)
        return curves

    def _measure_points(
        self,
        pairs: list[tuple[Baseline, Curve]],
        snr_db: float,
        observers: tuple[BatchObserver, ...],
    ) -> None:
        metric, limits, options = self.plan.metric, self.plan.limits, self.job.options
        is_verdict = snr_db == self.plan.verdict_snr_db
        max_blocks = limits.verdict if is_verdict else limits.curve
        precision = metric.verdict_precision if is_verdict else metric.curve_precision
        spec = MeasurementSpec(
            snr_db,
            max_blocks,
            precision=None if options.blocks else options.precision or precision,
            seed=self.job.settings.seed,
            importance=False if options.blocks else None,
            confidence=is_verdict and max_blocks <= MAX_CONFIDENCE_BLOCKS,
            observers=observers if is_verdict else (),
            executor=options.executor,
            coded_blocks=limits.coded_verdict if is_verdict else limits.coded_curve,
        )
        self._position = self._stage_end
        self._stage_end += (1 + self.plan.baseline_count) * (max_blocks + spec.coded_blocks)
        if not (is_verdict or options.blocks) and options.snrs is None:
            pairs = [pair for pair in pairs if not metric.is_curve_complete(pair[1])]
        modems = [candidate.get_modem(snr_db) for candidate, _ in pairs]
        points = metric.measure_modems(modems, self.link, spec) if modems else []
        for (_, curve), point in zip(pairs, points, strict=True):
            curve.points.append(point)
        if is_verdict:
            self.modems = modems
