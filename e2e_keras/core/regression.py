"""Least-squares helpers for fitting models to a link."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

RIDGE = 1e-6  # times the regressors' mean power; regularises weakly excited directions


def solve_normal_equations(gram: NDArray, cross: NDArray, penalty: float) -> NDArray:
    """Ridge regression's weights, from the sums XᴴX [n, n] and XᴴY [n, ...]."""
    return np.linalg.solve(gram + penalty * np.eye(len(gram)), cross)


def solve_least_squares(inputs: NDArray, targets: NDArray) -> NDArray:
    """The least-squares weights [n, ...] from `inputs` [rows, n] to `targets` [rows, ...]."""
    adjoint = inputs.conj().T.astype(np.result_type(inputs, np.float64))
    gram = adjoint @ inputs
    return solve_normal_equations(
        gram, adjoint @ targets, RIDGE * (gram.trace().real / len(gram) or 1)
    )


def stack_delayed_blocks(blocks: NDArray, lags: Iterable[int], width: int | None = None) -> NDArray:
    """[batch, lags, width or L]: each block [batch, L] delayed by each lag, with zero padding."""
    lags, (batch, length) = list(lags), blocks.shape
    delayed = np.zeros((batch, len(lags), width or length), blocks.dtype)
    for index, lag in enumerate(lags):
        start, end = max(lag, 0), min(length + lag, delayed.shape[2])
        if start < end:
            delayed[:, index, start:end] = blocks[:, start - lag : end - lag]
    return delayed
