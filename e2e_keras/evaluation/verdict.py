"""Compare the learned modem with its baselines. A win needs 95% intervals that do not overlap."""

import itertools

from e2e_keras.evaluation.metric import Metric
from e2e_keras.evaluation.results import Bound, Comparison, Curve, Verdict, format_snr

MAX_INTERPOLATION_GAP_DB = 5


def decide_verdict(
    metric: Metric, learned: Curve, baselines: list[Curve], bound: Bound, snr_db: float | None
) -> Verdict:
    """Compare at `snr_db`. To be better, the learned modem must beat every baseline."""
    verdict_type = metric.evaluation_type.VERDICT_TYPE
    for bound_snr_db, limit in bound:
        point = learned.get_point(bound_snr_db)
        if point and (violation := metric.describe_violation(point, limit)):
            sentence = (
                f"Fault: the {metric.name}{format_snr(bound_snr_db)}, {point}, is {violation}, "
                "which no modem can beat, so this measurement cannot be trusted."
            )
            return verdict_type("fault", sentence, snr_db)
    point = learned.get_point(snr_db)
    assert point is not None
    measured = [(curve, other) for curve in baselines if (other := curve.get_point(snr_db))]
    if not measured:
        sentence = (
            f"The learned pair's {metric.name}{format_snr(snr_db)} is {point}; no baseline was "
            "measured."
        )
        return metric.annotate_verdict(verdict_type("alone", sentence, snr_db), point, None)

    superior = [(curve, other) for curve, other in measured if other.is_better_than(point)]
    tied_or_superior = [
        (curve, other) for curve, other in measured if not point.is_better_than(other)
    ]
    outcome = "worse" if superior else "tied" if tied_or_superior else "better"
    best, best_point = min(superior or tied_or_superior or measured, key=lambda pair: pair[1].rank)
    margin = metric.compare_results(
        Comparison(outcome, learned, point, baselines, best, best_point)
    )
    sentence = (
        f"The learned pair is {outcome} {'with' if outcome == 'tied' else 'than'} the best "
        f"baseline ({best.name}){format_snr(snr_db)}: {metric.name} {margin.description}."
    )
    verdict = verdict_type(outcome, sentence, snr_db, best.name, margin.factor, margin.gain_db)
    return metric.annotate_verdict(verdict, point, best_point)


def describe_other_losses(learned: Curve, baselines: list[Curve], verdict: Verdict) -> str | None:
    """The SNRs at which a baseline wins, unless the verdict already reports a loss."""
    snrs = [
        f"{point.snr_db:g}"
        for point in learned.points
        if verdict.outcome in ("better", "tied")
        and any(
            (other := curve.get_point(point.snr_db)) and other.is_better_than(point)
            for curve in baselines
        )
    ]
    return f"A baseline beats the learned pair at {', '.join(snrs)} dB." if snrs else None


def find_crossing(
    samples: list[tuple[float, float]], level: float, near_snr_db: float
) -> float | None:
    """The interpolated SNR nearest to `near_snr_db` where (SNR, value) pairs rise past `level`."""
    crossings = [
        left + (right - left) * (level - below) / (above - below)
        for (left, below), (right, above) in itertools.pairwise(samples)
        if below <= level <= above and below < above and right - left <= MAX_INTERPOLATION_GAP_DB
    ]
    return min(crossings, key=lambda snr_db: abs(snr_db - near_snr_db), default=None)


def format_gain(gain_db: float) -> str:
    return f"{abs(gain_db):.1f} dB" if abs(gain_db) >= 0.1 else "under 0.1 dB"
