"""The errors of a trained pair on test blocks sent through the link, in time order."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.special import fdtrc

from e2e_keras.core import files, statistics
from e2e_keras.errors import UserError

FORMAT = 1
BURST_FALSE_ALARM_RATE = 1e-4  # the probability that independent errors test as bursts
GROUP_COUNT = 128  # of consecutive blocks; the variance between groups reveals bursts
MIN_ERROR_COUNT = 50  # with fewer independent errors, the BLER's upper limit is reported


@dataclass(frozen=True)
class ErrorLog:
    """The results of many short calls of the link, followed by a few long ones.

    The short calls average over any state that the link draws once per call, such as a slow fade,
    and so give the error rate. The long calls show how long bursts of errors last.
    """

    flips: NDArray[np.uint16]  # [blocks]: the decided message XOR the sent one
    confidence: NDArray[np.float32]  # [blocks]: the receiver's probability for its decision
    calls: NDArray[np.int64]  # [calls]: the number of blocks in each

    @property
    def short_call_block_count(self) -> int:
        """The number of leading blocks that were sent in short calls."""
        return int(self.calls[self.calls == self.calls[0]].sum())

    @property
    def clustered_signals(self) -> list[NDArray]:
        """Those of two series [blocks] that are bursty: the errors, and the confidence's rank.

        Confidence shows a slow fade even in calls where it causes no errors.
        """
        size, clustered = int(self.calls[0]), []
        ranks = np.searchsorted(np.sort(self.confidence), self.confidence)
        for signal in ((self.flips != 0).astype(float), ranks.astype(float)):
            groups = signal[: len(signal) // size * size].reshape(-1, size)
            if len(groups) < 2 or size < 2 or not np.ptp(signal):
                continue
            # One-way ANOVA: is the variance between groups too large for that within them?
            between, within = size * groups.mean(1).var(ddof=1), groups.var(1, ddof=1).mean()
            ratio = between / within if within else np.inf
            if fdtrc(len(groups) - 1, groups.size - len(groups), ratio) < BURST_FALSE_ALARM_RATE:
                clustered.append(signal)
        return clustered

    @property
    def bler(self) -> statistics.Interval:
        """The BLER with its 95% interval.

        If errors come in bursts, only the short calls are used, and the upper limit treats each
        call as one trial.
        """
        errors = self.flips != 0
        if not self.clustered_signals:
            return _estimate_rate(errors)
        rate, size = _estimate_rate(errors[: self.short_call_block_count]), self.calls[0]
        burst_count = errors[: self.short_call_block_count].sum() / size
        by_call = statistics.estimate_binomial_rate(burst_count, self.short_call_block_count / size)
        return rate._replace(high=max(rate.high, by_call.high))

    @property
    def has_few_errors(self) -> bool:
        """Whether the interval is wider than `MIN_ERROR_COUNT` independent errors would give."""
        value, low, high = self.bler
        return high - low > 4 * value / MIN_ERROR_COUNT**0.5

    @property
    def reported_bler(self) -> float:
        """The measured BLER or, when errors are few, the upper end of its interval."""
        return self.bler.high if self.has_few_errors else self.bler.value

    def __str__(self) -> str:
        value, low, high = self.bler
        rate = (
            f"below {high:#.3g}"
            if self.has_few_errors
            else f"{value:#.3g} ({low:#.3g} to {high:#.3g})"
        )
        counts = f"{np.count_nonzero(self.flips):,} of {len(self.flips):,} fresh blocks were wrong"
        return f"{counts}: a BLER {'' if self.has_few_errors else 'of '}{rate}"

    def write_file(self, path: Path) -> None:
        with files.write_atomically(path, overwrite=True) as temporary_path:
            np.savez_compressed(temporary_path, format=FORMAT, **vars(self))

    @classmethod
    def read(cls, path: Path) -> ErrorLog:
        with path.open("rb") as file:
            try:
                stored = dict(np.load(file))
                version, log = int(stored.pop("format")), cls(**stored)
            except Exception as error:  # the exception's type depends on which byte is damaged
                raise UserError(f"{path} is damaged") from error
        if version != FORMAT:
            raise UserError(f"{path} has format {version}; this e2e-keras reads format {FORMAT}")
        return log


def _estimate_rate(events: NDArray[np.bool_]) -> statistics.Interval:
    groups = np.array_split(events, min(GROUP_COUNT, len(events)))
    totals, blocks = np.array([(group.sum(), len(group)) for group in groups], float).T
    return statistics.estimate_event_rate(totals, blocks)


def plan_test_calls(blocks: int) -> list[int]:
    """Split `blocks` into calls: half in about 256 short ones, the rest in calls of about 4,096."""
    size = max(blocks // 2 // 256, 8)
    short = [size] * (blocks // 2 // size)
    remaining = blocks - sum(short)
    long = np.array_split(range(remaining), max(round(remaining / 4096), 1))
    return short + [len(call) for call in long]
