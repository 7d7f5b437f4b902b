"""Fit a surrogate that is linear in its weights, by expectation-maximisation.

This needs no compilation and no learning rate, and it finds the link's lags and rank.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from e2e_keras.core.gaussian import FloatArray, Gaussians
from e2e_keras.core.regression import solve_normal_equations
from e2e_keras.schemes.block.surrogate.layout import FilterLayout

MAX_RANK = 8
MIN_BLOCKS_PER_INPUT = 6  # fewer would mostly fit the noise
RIDGE_PENALTY = 1e-2  # on the squared weights, since pilots make some regressors constant
MIN_VARIANCE = 4e-6
MAX_ARRAY_SIZE = 30_000_000  # in the largest array of a fit; further blocks are skipped
MIN_FACTOR_POWER = 0.2  # a factor's power over a block, relative to one sample's noise


Predictor = Callable[[FloatArray], Gaussians]  # blocks [N, L, 2] to the distributions of y


@dataclass(frozen=True)
class LinearFit:
    layout: FilterLayout
    weights: FloatArray  # [inputs, 1 + rank, outputs]: the mean's, then each factor's
    variance: FloatArray  # [D]

    @property
    def rank(self) -> int:
        return self.weights.shape[1] - 1

    def __call__(self, transmitted: FloatArray) -> Gaussians:
        return self.predict_outputs(self.layout.build_design_matrix(transmitted))

    def add_factors(self, extra_count: int, rng: np.random.Generator) -> LinearFit:
        """Add up to `extra_count` weak random factors, as starting values for a further fit."""
        input_count, _, output_count = self.weights.shape
        factor_count = min(extra_count, MAX_RANK - self.rank)
        factors = rng.standard_normal((input_count, factor_count, output_count))
        factors *= 0.3 * np.sqrt(np.median(self.variance) / input_count)
        return replace(self, weights=np.concatenate([self.weights, factors], 1))

    def predict_outputs(self, design: FloatArray) -> Gaussians:
        """From the design matrix of N blocks."""
        block_count, position_count, input_count = design.shape
        flat = design.reshape(-1, input_count) @ self.weights.reshape(input_count, -1)
        by_position = flat.reshape(block_count, position_count, self.rank + 1, -1)
        rows = by_position.swapaxes(1, 2).reshape(block_count, self.rank + 1, -1)
        return Gaussians(rows[:, 0], rows[:, 1:], np.broadcast_to(self.variance, rows[:, 0].shape))


def get_max_block_count(layout: FilterLayout) -> int:
    """The maximum number of blocks that a fit uses."""
    per_block = max(
        layout.input_count**2, layout.position_count * layout.tap_count * layout.features
    )
    return min(MAX_ARRAY_SIZE // max(per_block, 16 * MAX_RANK * layout.received_length), 32_768)


def is_identifiable(layout: FilterLayout, block_count: int) -> bool:
    """Whether `block_count` blocks are enough to fit `layout`."""
    return (
        min(block_count, get_max_block_count(layout)) >= MIN_BLOCKS_PER_INPUT * layout.input_count
    )


def build_initial_fit(
    layout: FilterLayout, rng: np.random.Generator, rank: int = MAX_RANK
) -> LinearFit:
    """A starting point for expectation-maximisation: a few fading echoes."""
    assert layout.lags is not None
    size = 2 * layout.received_length
    rank = min(rank, size - 1)
    weights = 0.03 * rng.standard_normal((layout.input_count, rank + 1, 2))
    for factor in range(rank):
        tap = min(layout.lags.index(0) + factor // 2, len(layout.lags) - 1) * layout.features
        rotation = [[0, 1], [-1, 0]] if factor % 2 else np.eye(2)
        weights[tap : tap + 2, 1 + factor] += np.multiply(rotation, 0.5 ** (1 + factor // 2))
    return LinearFit(layout, weights, np.full(size, 0.3))


class FactorRegression:
    """Transmitted blocks [N, L, 2] and their outputs y [N, D], prepared for one layout."""

    def __init__(
        self,
        layout: FilterLayout,
        transmitted: FloatArray,
        y: FloatArray,
        active_mask: NDArray[np.bool_],
    ) -> None:
        self.layout, self.active_mask = layout, active_mask
        self.transmitted, self.y = transmitted, y * active_mask.astype(np.float64)
        self.design = layout.build_design_matrix(self.transmitted)
        block_count, position_count, _ = self.design.shape
        self.gram = (self.design.mT @ self.design).reshape(block_count, -1)
        targets = self.y.reshape(block_count, position_count, -1)
        self.cross = (self.design.mT @ targets).reshape(block_count, -1)

    def run_em(self, start: Predictor, iteration_count: int, *, prune: bool = True) -> LinearFit:
        """Run EM from the model `start`. With `prune`, drop factors that are not significant."""
        prediction = start(self.transmitted)
        for iteration in range(iteration_count):
            if prune and iteration >= iteration_count // 2:
                prediction = self._drop_weak_factors(prediction)
            fit, prediction = self._run_em_step(prediction)
            if not fit.rank:
                break
        return fit

    def find_significant_lags(self, fit: LinearFit) -> tuple[int, ...]:
        """The lags of the latest `fit` that pass a Wald test, most significant first."""
        assert self.layout.lags is not None
        per_lag = self.layout.features * (fit.rank + 1)
        covariance = solve_normal_equations(self._normal, np.eye(len(self._normal)), RIDGE_PENALTY)
        weights = fit.weights.reshape(-1, 2) / np.sqrt(fit.variance[self.active_mask].mean())
        evidence = []
        for first in range(0, len(self.layout.lags) * per_lag, per_lag):
            indices = slice(first, first + per_lag)
            solved = np.linalg.solve(covariance[indices, indices], weights[indices])
            evidence.append(np.sum(weights[indices] * solved))
        ranked = sorted(zip(evidence, self.layout.lags, strict=True), reverse=True)
        return tuple(lag for statistic, lag in ranked if statistic > 6 * per_lag + 20)

    def _drop_weak_factors(self, prediction: Gaussians) -> Gaussians:
        """Keep the directions of z that explain more than their weights would by chance."""
        whitened = prediction.factors / np.sqrt(prediction.variance[0])
        power, axes = np.linalg.eigh(np.tensordot(whitened, whitened, ([0, 2], [0, 2])))
        power /= len(whitened)
        nats = 0.5 * len(whitened) * (power - np.log1p(power))
        keep = (power > MIN_FACTOR_POWER) & (
            nats > 3 * self.layout.input_count * self.layout.output_count
        )
        if keep.all():
            return prediction
        return replace(prediction, factors=axes[:, keep].T @ prediction.factors)

    def _run_em_step(self, prediction: Gaussians) -> tuple[LinearFit, Gaussians]:
        block_count, input_count, rows = len(self.y), self.layout.input_count, prediction.rank + 1
        z = prediction.infer_latents(self.y)
        first = np.pad(z, [(0, 0), (1, 0)], constant_values=1)
        second = first[:, :, None] * first[:, None]
        second[:, 1:, 1:] += prediction.posterior_root.mT @ prediction.posterior_root

        sums = self.gram.T @ second.reshape(block_count, -1)
        sums = sums.reshape(input_count, input_count, rows, rows).swapaxes(1, 2)
        self._normal = normal = sums.reshape(input_count * rows, -1)
        target = (self.cross.T @ first).reshape(input_count, -1, rows).swapaxes(1, 2)
        weights = solve_normal_equations(
            normal, target.reshape(input_count * rows, -1), RIDGE_PENALTY
        )
        fit = LinearFit(self.layout, weights.reshape(input_count, rows, -1), prediction.variance[0])

        new = fit.predict_outputs(self.design)
        posterior_variance = ((prediction.posterior_root @ new.factors) ** 2).sum(1)
        squared_error = (self.y - new.compute_conditional_mean(z)) ** 2 + posterior_variance
        variance = self._smooth_variances(squared_error.mean(0))

        # Standardising z (parameter expansion) saves hundreds of iterations at high SNR.
        expansion = np.linalg.cholesky(second.mean(0))
        fit = LinearFit(self.layout, expansion.T @ fit.weights, variance)
        return fit, fit.predict_outputs(self.design)

    def _smooth_variances(self, variance: FloatArray) -> FloatArray:
        """Shrink the samples' variances towards their mean, as far as sampling error allows."""
        logs = np.log(np.maximum(variance[self.active_mask], MIN_VARIANCE))
        sampling_variance = 6 / len(self.y)
        pooled = np.ones_like(variance)
        correction = (logs.mean() - logs) * sampling_variance / max(logs.var(), sampling_variance)
        pooled[self.active_mask] = np.exp(logs + correction)
        return pooled
