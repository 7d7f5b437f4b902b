"""A generalised memory polynomial: the usual behavioural model of an amplifier with memory."""

from dataclasses import dataclass

import numpy as np

from e2e_keras.core.regression import solve_normal_equations

# Each nonlinear branch is x[n]·|x[n − lag]|^power, given here as (lag, power).
BRANCHES = [(0, power) for power in range(1, 7)] + [(-1, 1), (-1, 2), (1, 1), (1, 2)]
NONLINEAR_DELAYS = range(-1, 4)
RIDGE = 1e-7  # regularises the fit at frequencies that the capture hardly excites
CHUNK_SAMPLES = 8192  # samples whose terms are held in memory at once


@dataclass(frozen=True)
class MemoryPolynomial:
    """y[n] = offset + Σ weights[d, b]·branch_b[n − delays[d]], for |x| up to 1."""

    delays: np.ndarray  # [D]
    weights: np.ndarray  # [D, branches]
    offset: complex

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """The output [n] for the input `x` [n], which is treated as periodic."""
        margin = int(np.abs(self.delays).max()) + 1  # a branch looks one sample further
        padded = np.pad(x.astype(np.complex64), margin, "wrap")
        y = np.full(len(x), self.offset, np.complex64)
        for first in range(0, len(x), CHUNK_SAMPLES):
            chunk = y[first : first + CHUNK_SAMPLES]
            filtered = self.weights @ _compute_branches(
                padded[first : first + len(chunk) + 2 * margin]
            )
            for delay, row in zip(self.delays, filtered, strict=True):
                chunk += row[margin - delay :][: len(chunk)]
        return y


def fit_polynomial(x: np.ndarray, y: np.ndarray, memory: int) -> MemoryPolynomial:
    """Least squares on aligned `x` and `y` [n], with echoes up to `memory` samples late."""
    delays = np.arange(-(memory // 2), memory + 1)
    branches = _compute_branches(x.astype(np.complex64))
    mask = np.zeros((len(delays), len(branches)), bool)
    mask[:, 0] = mask[np.isin(delays, NONLINEAR_DELAYS)] = True
    delay_indices, branch_indices = np.nonzero(mask)
    gram = np.zeros((len(delay_indices) + 2,) * 2, complex)  # the terms, a constant, and y
    for first in range(memory, len(x) - memory, CHUNK_SAMPLES):
        n = np.arange(first, min(first + CHUNK_SAMPLES, len(x) - memory))
        terms = branches[branch_indices[:, None], n - delays[delay_indices, None]]
        columns = np.vstack([terms, np.ones(len(n)), y[n]], dtype=complex)
        gram += columns.conj() @ columns.T
    solution = solve_normal_equations(gram[:-1, :-1], gram[:-1, -1], RIDGE * gram[0, 0].real)
    weights = np.zeros(mask.shape, np.complex64)
    weights[mask] = solution[:-1]
    return MemoryPolynomial(delays, weights, complex(solution[-1]))


def _compute_branches(x: np.ndarray) -> np.ndarray:
    """[branches, n]: x, its conjugate (for IQ imbalance), then `BRANCHES`."""
    envelope = np.abs(x)
    nonlinear = [x * np.roll(envelope, lag) ** power for lag, power in BRANCHES]
    return np.stack([x, x.conj(), *nonlinear])
