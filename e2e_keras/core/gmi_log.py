"""The GMI of each label bit on real frames, and how it varies over time."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MIN_COHERENCE_USES = 2**15  # the minimum duration assumed for a fade that outlasts a call
CORRELATION_Z_SCORE = 3.0  # standard errors at which neighbouring calls count as correlated


class GmiLog(NamedTuple):
    """Statistics of the GMI per label bit, which is at most 1. All variances refer to it."""

    bit_gmi: list[float]  # most significant first
    error: float  # the standard error of their mean
    message_variance: float
    frame_variance: float  # within a call of the link
    call_variance: float  # extra variance between calls, from slow fades and restarts
    frame: int  # messages
    hold: int  # the link's coherence time, in messages

    @classmethod
    def from_losses(cls, losses: NDArray, call_indices: NDArray, uses: int) -> GmiLog:
        """From the GMI `losses` [N, frame, bits] and the frames' `call_indices` [N].

        The call numbers are in increasing order. `uses` is the number of channel uses in a message.
        """
        messages = losses.mean(2, float)
        frames, frame = messages.mean(1), messages.shape[1]
        _, call, sizes = np.unique(call_indices, return_inverse=True, return_counts=True)
        means = np.bincount(call, frames) / sizes
        degrees_of_freedom = len(frames) - len(means)
        within = messages.var() / frame
        if degrees_of_freedom:
            within = np.sum((frames - means[call]) ** 2) / degrees_of_freedom
        overall = means.var(ddof=1) if len(means) > 1 else within
        between = max(overall - within * np.mean(1 / sizes), 0)
        coherence_calls = _estimate_coherence_calls(means)
        return cls(
            (1 - losses.mean((0, 1), float)).tolist(),
            math.sqrt(within / len(frames) + between * min(coherence_calls / len(means), 1)),
            float(messages.var()),
            float(within),
            float(between),
            frame,
            max(MIN_COHERENCE_USES // uses, round(2 * coherence_calls * sizes.mean() * frame)),
        )

    @property
    def gmi(self) -> float:
        return float(np.mean(self.bit_gmi))

    def compute_codeword_std(self, message_count: int, interleaver_span: int) -> float:
        """The standard deviation of the mean GMI of a codeword of `messages` messages.

        The codeword is interleaved over `interleaver_span` consecutive messages.
        """
        fading = max(self.frame_variance - self.message_variance / self.frame, 0)
        return math.sqrt(
            self.message_variance / message_count
            + fading * min(self.frame / interleaver_span, 1)
            + self.call_variance * min(self.hold / interleaver_span, 1)
        )


def _estimate_coherence_calls(means: NDArray) -> int:
    """The link's coherence time in calls, estimated from each call's mean loss."""
    centred = means - means.mean()
    covariance = np.correlate(centred, centred, "full")[len(means) - 1 :]
    if len(means) < 3 or covariance[1] <= CORRELATION_Z_SCORE * covariance[0] / len(means) ** 0.5:
        return 1
    # A state that lasts T calls keeps half of its covariance at a lag of T/2.
    return 2 * (1 + int(np.argmax(np.append(covariance[1:], -np.inf) <= covariance[1] / 2)))
