"""Transmitted blocks and the link's outputs. Rewards are recomputed, so no block is sent twice."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from e2e_keras.core import thresholds
from e2e_keras.core.units import Blocks, Messages

HOLDOUT_INTERVAL = 6  # calls


@dataclass(frozen=True)
class ReplayBuffer:
    """Blocks in order of transmission."""

    messages: Messages  # [N], or [N, frame]
    transmitted: Blocks  # [N, L]
    received: Blocks  # [N, L']
    call_indices: NDArray[np.int64]  # [N]: the index of the link's call that carried each block

    def __len__(self) -> int:
        return len(self.messages)

    def __getitem__(self, rows: slice | np.ndarray) -> ReplayBuffer:
        return ReplayBuffer(*(column[rows] for column in vars(self).values()))

    def __add__(self, newer: ReplayBuffer) -> ReplayBuffer:
        pairs = zip(vars(self).values(), vars(newer).values(), strict=True)
        return ReplayBuffer(*map(np.concatenate, pairs))

    def split_holdout(self) -> tuple[ReplayBuffer, ReplayBuffer]:
        """(Blocks to train on, held-out blocks).

        A block never changes sets. Whole calls are held out, since a call's blocks may share a
        fade.
        """
        held_out = self.call_indices % HOLDOUT_INTERVAL == 0
        return self[~held_out], self[held_out]

    def select_evenly(self, max_count: int) -> ReplayBuffer:
        """At most `max_count` blocks, evenly spaced."""
        return self[:: max(-(-len(self) // max_count), 1)]

    def compute_z_score(self, differences: NDArray) -> float:
        """The z-score of one value per block [N], allowing for correlation within calls."""
        return compute_z_score(differences, self.call_indices)


def estimate_significant_slope(
    predicted: NDArray, measured: NDArray, groups: NDArray | None = None
) -> float:
    """The regression slope of the `measured` changes [N] on the `predicted` ones [N].

    It is capped at 1, and is 0 unless it is significantly positive.
    """
    products = (predicted - predicted.mean()) * (measured - measured.mean())
    if compute_z_score(products, groups) <= thresholds.CRITIC_SLOPE_Z:
        return 0.0
    return min(float(products.mean() / predicted.var()), 1.0)


def compute_z_score(differences: NDArray, groups: NDArray | None = None) -> float:
    """How many standard errors the mean of paired differences [N] lies above zero.

    Differences with the same index in `groups` [N] may be correlated.
    """
    if len(differences) < 2:
        return 0.0
    centred = differences - differences.mean(dtype=np.float64)
    sum_of_squares = centred @ centred
    if groups is not None:
        totals = np.bincount(np.unique(groups, return_inverse=True)[1], centred)
        sum_of_squares = max(
            sum_of_squares, totals @ totals * len(totals) / max(len(totals) - 1, 1)
        )
    return float(differences.sum(dtype=np.float64) / (np.sqrt(sum_of_squares) + 1e-12))
