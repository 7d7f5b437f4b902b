"""A link's byte error statistics, measured on real blocks that training did not use."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from e2e_keras.codes.reed_solomon import ERASURE_THRESHOLDS
from e2e_keras.errors import UserError
from e2e_keras.runs.directory import Run
from e2e_keras.transceivers.base import Decisions
from e2e_keras.transfer import packing
from e2e_keras.transfer.measurements import find_newest_point

if TYPE_CHECKING:
    from e2e_keras.core.error_log import ErrorLog

MIN_ERROR_COUNT = 400  # that an evaluation needs for its low-confidence count to be used
MEMORYLESS_CHANNELS = ("awgn", "rayleigh", "rician", "multipath")  # a new fade for every block
DEFAULT_BURST_LENGTH = 2048  # blocks; for when the measurements do not show it

# (low-confidence blocks, confident errors) per block error, if only the BLER is known. Errors in
# deep fades mostly have low confidence, and errors in noise seldom do. The tests measure both.
FADING_RATIOS, NOISE_RATIOS = (0.97, 0.22), (0.6, 0.75)


class MeasuredBler(NamedTuple):
    """The error rates that an evaluation measured."""

    bler: float
    high: float  # the BLER's upper limit
    # (low-confidence blocks, confident errors) per block error; None if too few were counted.
    ratios: tuple[float, float] | None


class ErrorModel(NamedTuple):
    """The link draws a state, such as a fade, and holds it for `burst_length` blocks.

    Within a state, byte errors are independent. An erasure costs one parity byte, and an error that
    was not erased costs two. Each decoding attempt erases a different set of bytes.
    """

    bits: int  # per message
    bler: float  # an upper limit
    burst_length: int
    weights: NDArray  # [states]: how often each is drawn, at the BLER's upper limit
    observed_weights: NDArray  # [states]: how often each was drawn in the measurement
    erased: NDArray  # [attempts, states]: the fraction of bytes that are erased
    errors: NDArray  # [attempts, states]: the fraction that are in error and not erased

    @classmethod
    def from_run(cls, run: Run) -> ErrorModel:
        """From the test that ended training or, if the run has none, from its evaluation."""
        bits, channel = run.settings.bits, run.settings.channel
        log, evaluated = run.read_error_log(), _load_evaluation(run)
        if log is not None:
            high = log.bler.high
            if evaluated and not evaluated.bler <= high <= evaluated.high:
                high = evaluated.high  # it is more precise, or the link has become worse
            return cls.from_log(log, bits, high)
        if evaluated is None:
            raise UserError(
                f"run {run.name!r} has no errors measured at its training SNR; "
                "run evaluate, or give --rate"
            )
        burst_length = 1 if channel in MEMORYLESS_CHANNELS else DEFAULT_BURST_LENGTH
        ratios = evaluated.ratios or (
            FADING_RATIOS if channel in ("rayleigh", "rician") else NOISE_RATIOS
        )
        return cls.from_bler(bits, evaluated.high, ratios, burst_length)

    @classmethod
    def from_bler(
        cls,
        bits: int,
        bler: float,
        ratios: tuple[float, float] = NOISE_RATIOS,
        burst_length: int = 1,
    ) -> ErrorModel:
        """A worst-case model from the BLER alone: each block error corrupts its own bytes."""
        # A binary decision's confidence is at least 1/2.
        low_confidence, confident_errors = ratios if bits > 1 else (0, 1)
        errors = 1 - (1 - min(confident_errors * bler, 1)) ** _count_blocks_per_byte(bits)
        erased = min(
            1 - (1 - min(low_confidence * bler, 1)) ** _count_blocks_per_byte(bits), 1 - errors
        )
        weights = np.array([1 - erased - errors, erased, errors])
        return cls(
            bits, bler, burst_length, weights, weights, np.array([[0, 1, 0]]), np.array([[0, 0, 1]])
        )

    @classmethod
    def from_log(cls, log: ErrorLog, bits: int, high: float | None = None) -> ErrorModel:
        """Each short call is one state. An extra, all-error state raises the BLER to `high`."""
        high = log.bler.high if high is None else high
        burst_length, size = _estimate_burst_length(log), int(log.calls[0])
        # The long calls would give a few of a bursty link's states too much weight.
        blocks = log.short_call_block_count if burst_length > 1 else len(log.flips) // size * size
        # Eight copies of a state's blocks make whole bytes, whatever their number.
        flips, confidence = (
            np.tile(each[:blocks].reshape(-1, size), 8) for each in (log.flips, log.confidence)
        )
        decisions = Decisions(flips.ravel().astype(np.int32), confidence.ravel().astype(np.float32))
        values, byte_confidence = packing.join_messages(decisions, bits, blocks * bits)
        is_error = values.reshape(len(flips), -1) != 0
        low_confidence = (
            byte_confidence.reshape(is_error.shape)
            < np.array([0, *ERASURE_THRESHOLDS])[:, None, None]
        )
        erased, errors = low_confidence.mean(2), (is_error & ~low_confidence).mean(2)

        # Model unobserved errors on the observed ones, plus two confident, isolated errors.
        bler, prior_bler = np.mean(flips != 0), 2 / blocks
        prior = prior_bler * _count_blocks_per_byte(bits)
        unobserved = min(max(high - bler, 0) * (is_error.mean() + prior) / (bler + prior_bler), 1)
        confident = (errors.mean(1, keepdims=True) + prior) / (is_error.mean() + prior)
        observed_weights = np.append(np.full(len(is_error), 1 / len(is_error)), 0)
        weights = np.append(observed_weights[:-1] * (1 - unobserved), unobserved)
        erased, errors = np.hstack([erased, 1 - confident]), np.hstack([errors, confident])
        return cls(bits, high, burst_length, weights, observed_weights, erased, errors)


def _count_blocks_per_byte(bits: int) -> float:
    """The mean number of blocks that a byte spans."""
    return (8 + bits - math.gcd(8, bits)) / bits


def _estimate_burst_length(log: ErrorLog) -> int:
    """Blocks for which the link may hold its state: 1 if they seem independent."""
    centred = (
        signal - signal[: log.short_call_block_count].mean() for signal in log.clustered_signals
    )
    return max(
        (max(int(log.calls[0]), _estimate_duration(signal, log)) for signal in centred), default=1
    )


def _estimate_duration(signal: NDArray, log: ErrorLog) -> int:
    """The burst length in a zero-mean `signal` [blocks], doubled since few bursts are observed."""
    size, long_calls = int(log.calls[0]), signal[log.short_call_block_count :]
    means = signal[: log.short_call_block_count].reshape(-1, size).mean(1)
    max_length = max(DEFAULT_BURST_LENGTH, int(log.calls.max()))
    if len(long_calls) < DEFAULT_BURST_LENGTH:
        return max_length
    cells = long_calls[: len(long_calls) // size * size].reshape(-1, size).mean(1)
    covariance = np.correlate(cells, cells, "full")[len(cells) - 1 :] / len(cells)
    if covariance[0] < means.var() / 4:  # the long calls missed the bursts in the short ones
        return max_length
    # A burst of T blocks keeps half of its covariance at a lag of T/2. Lag 0 holds noise too.
    half_lag = 1 + int(np.argmax(np.append(covariance[1:], -np.inf) <= abs(covariance[1]) / 2))
    return min(4 * half_lag * size, max_length)


def _load_evaluation(run: Run) -> MeasuredBler | None:
    if (point := find_newest_point(run)) is None:
        return None
    try:
        errors, limit = point["errors"], float(point["high"])
        if point["method"] != "plain":
            return MeasuredBler(float(point["bler"]), limit, None)
        is_counted = point.get("unsure") is not None and errors >= MIN_ERROR_COUNT
        ratios = (point["unsure"] / errors, point["sure_errors"] / errors) if is_counted else None
        return MeasuredBler(errors / point["blocks"], limit, ratios)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"an evaluation of run {run.name!r} is damaged; give --rate") from error
