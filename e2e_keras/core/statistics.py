"""95% intervals for a mean of per-block losses, such as 0 or 1 for a block error.

For losses from 0 to 1, the interval is Clopper-Pearson, computed on the number of independent
trials that would give the same variance (Korn and Graubard's effective sample size). For plain
counts of independent errors that is the number of blocks, and the interval is exact.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, ndtri, stdtrit

TAIL = 0.025
MAX_CORRELATION = 0.9
MIN_DEGREES_OF_FREEDOM, MIN_GROUP_COUNT = 2, 3
MAX_IID_VARIANCE_RATIO = 1.1  # up to this multiple of the binomial variance, errors count as i.i.d.


class Interval(NamedTuple):
    value: float
    low: float
    high: float


class MeanEstimate(NamedTuple):
    value: float
    standard_error: float
    margin: float  # the half-width of the 95% interval

    def is_above(self, other: MeanEstimate, z_score: float) -> bool:
        """Whether `value` exceeds that of `other` by `z_score` standard errors of the gap."""
        gap_error = math.hypot(self.standard_error, other.standard_error)
        return self.value - other.value > z_score * gap_error


def estimate_mean(values: NDArray, call_indices: NDArray) -> MeanEstimate:
    """The mean of per-block `values` [N], whose blocks went in the link calls `call_indices` [N].

    A link may draw a fade once per call, so the variance is estimated between calls. A single
    call gives an infinite error.
    """
    _, groups, counts = np.unique(call_indices, return_inverse=True, return_counts=True)
    totals, mean = np.bincount(groups, values), float(values.mean(dtype=float))
    if len(counts) < 2:
        return MeanEstimate(mean, math.inf, math.inf)
    if len(counts) < MIN_GROUP_COUNT:
        error = float(np.ptp(totals / counts)) / 2
        return MeanEstimate(mean, error, float(stdtrit(1, 1 - TAIL)) * error)
    variance, inflation = _estimate_variance(totals, counts)
    margin = float(ndtri(1 - TAIL)) * math.sqrt(variance * inflation)
    return MeanEstimate(mean, math.sqrt(variance), margin)


def estimate_binomial_rate(errors: float, trials: float) -> Interval:
    """The Clopper-Pearson interval for independent errors. With none, only `high` is useful."""
    low = betaincinv(errors, trials - errors + 1, TAIL) if errors > 0 else 0.0
    high = betaincinv(errors + 1, trials - errors, 1 - TAIL) if errors < trials else 1.0
    return Interval(float(errors / trials), float(low), float(high))


def _estimate_rate(mean: float, variance: float, blocks: float) -> Interval:
    if not 0 < mean < 1 or variance <= 0:
        return estimate_binomial_rate(min(mean, 1) * blocks, blocks)
    trials = mean * (1 - mean) / variance
    _, low, high = estimate_binomial_rate(mean * trials, trials)
    # With under one effective error, `low` falls to nearly 0. Markov's inequality gives a lower
    # limit of TAIL * mean, however the losses cluster.
    return Interval(float(mean), max(low, float(TAIL * mean)), high)


def estimate_iid_rate(total: float, squares: float, blocks: float) -> Interval:
    """The interval for independent losses, from their sum and the sum of their squares."""
    mean = total / blocks
    return _estimate_rate(mean, (squares / blocks - mean**2) / blocks, blocks)


def estimate_bursty_rate(totals: NDArray, squares: float, blocks: NDArray) -> Interval:
    """The interval for losses that may come in bursts, from groups of consecutive blocks.

    `totals` and `blocks` [groups] are each group's summed loss and size. The interval is never
    narrower than that of `estimate_iid_rate`. Bursts as long as a group correlate neighbouring
    groups, which widens it further.
    """
    count = blocks.sum()
    mean, (variance, inflation) = totals.sum() / count, _estimate_variance(totals, blocks)
    if not variance:
        return estimate_iid_rate(totals.sum(), squares, count)
    iid_variance = (squares / count - mean**2) / count
    # Clopper-Pearson already allows for a small count of independent errors.
    inflation = inflation if variance > MAX_IID_VARIANCE_RATIO * iid_variance else 1
    return _estimate_rate(mean, max(variance * inflation, iid_variance), count)


def estimate_event_rate(events: NDArray, counts: NDArray) -> Interval:
    """`estimate_bursty_rate` for `events` [groups] among `counts` [groups] trials."""
    return estimate_bursty_rate(events, events.sum(), counts)


def estimate_unbounded_loss(totals: NDArray, counts: NDArray) -> Interval:
    """Like `estimate_bursty_rate`, for losses that may exceed 1. It needs `MIN_GROUP_COUNT`."""
    mean, (variance, inflation) = totals.sum() / counts.sum(), _estimate_variance(totals, counts)
    margin = ndtri(1 - TAIL) * (variance * inflation) ** 0.5
    min_margin = estimate_binomial_rate(0, counts.sum()).high  # for losses too rare to observe
    return Interval(
        float(mean), float(max(mean - margin, 0)), float(mean + max(margin, min_margin))
    )


def _estimate_variance(totals: NDArray, blocks: NDArray) -> tuple[float, float]:
    """The variance of the mean (0 if unknown), and a factor for that estimate's uncertainty."""
    count, groups = blocks.sum(), len(blocks)
    residuals = totals - totals.sum() / count * blocks
    sum_squares = residuals @ residuals
    if groups < MIN_GROUP_COUNT or not sum_squares > 0:
        return 0.0, 1.0
    correlation = np.clip(residuals[1:] @ residuals[:-1] / sum_squares, 0, MAX_CORRELATION)
    correlation_factor = (1 + correlation) / (1 - correlation)
    # A few large bursts give a poor variance estimate, so use Satterthwaite's degrees of freedom.
    excess_kurtosis = ((residuals**2 / sum_squares) ** 2).sum() - 1 / groups
    effective_groups = 2 / max(excess_kurtosis, 2 / groups) / correlation_factor
    degrees_of_freedom = max(effective_groups - 1, MIN_DEGREES_OF_FREEDOM)
    inflation = (stdtrit(degrees_of_freedom, 1 - TAIL) / ndtri(1 - TAIL)) ** 2
    return sum_squares * groups / (groups - 1) / count**2 * correlation_factor, inflation
