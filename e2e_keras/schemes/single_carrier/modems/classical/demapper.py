"""From equalised points to LLRs, with a Gaussian for each point of the constellation."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse.csgraph import connected_components

from e2e_keras.core.units import Blocks, Floats, build_bit_table, from_iq, to_iq

MAX_JOINT_BITS = 6  # larger constellations are split into independent parts, such as QAM's two axes
TILE_VALUES = 2**17
MIN_LOGIT = -60.0  # relative to the maximum; avoids slow subnormal results of exp()
MIN_VARIANCE = 1e-6  # float32 cannot resolve the distances to a sharper point
PRIOR_POINTS = 4  # the weight, in samples, of the pooled variance in each point's estimate


@dataclass(frozen=True)
class Subconstellation:
    """A subset of a message's `bits` that alone determines some real `axes` of its symbols."""

    bits: NDArray
    axes: NDArray
    labels: NDArray  # [M]: the value of these bits in each message
    centres: NDArray  # [2**len(bits), len(axes)]
    variances: NDArray  # of the same shape, for unit noise

    def compute_means(self, points: Floats, weights: Floats, values: NDArray) -> Floats:
        """[columns, N]: posterior means of `values` [centres, columns] at `points` [axes, N]."""
        sums = self.compute_sums(points, weights, values)[0]
        return sums[:-1] / sums[-1]

    def compute_sums(
        self, points: Floats, weights: Floats, values: NDArray
    ) -> tuple[Floats, Floats]:
        """Likelihood-weighted sums of `values` and of 1, [columns + 1, N], and log scales [N]."""
        points, weights = points[self.axes], weights[self.axes]
        features = np.vstack([weights * points**2, weights * points, weights, weights[:1] ** 0])
        terms = [-np.ones_like(self.centres), 2 * self.centres, -(self.centres**2)]
        volumes = -np.log(self.variances).sum(1, keepdims=True)
        kernel = np.hstack([*(term / self.variances for term in terms), volumes]).astype("f") / 2
        values = np.vstack([values.T, np.ones(len(values))]).astype(np.float32)
        sums = np.empty((len(values), points.shape[1]), np.float32)
        peaks = np.empty(points.shape[1], np.float32)
        step = max(TILE_VALUES // len(kernel), 256)
        for first in range(0, points.shape[1], step):
            logits = kernel @ features[:, first : first + step]
            logits -= logits.max(0, out=peaks[first : first + step])
            np.exp(np.maximum(logits, MIN_LOGIT, out=logits), out=logits)
            sums[:, first : first + step] = values @ logits
        return sums, peaks

    def fit_points(self, points: Floats, weights: Floats, messages: NDArray) -> Self:
        """Fit centres and variances, with shrinkage towards the ideal grid and pooled variance."""
        labels, count = self.labels[messages], len(self.centres)
        sample_counts = np.bincount(labels, minlength=count)
        centres, variances = [], []
        for axis, ideal in zip(self.axes, self.centres.T, strict=True):
            values, weight = points[axis].astype(float), weights[axis].astype(float)
            total_weights = np.bincount(labels, weight, count) + 1e-12
            means = np.bincount(labels, weight * values, count) / total_weights
            design = np.column_stack([ideal, np.ones(count)])
            root = np.sqrt(total_weights)
            grid = design @ np.linalg.lstsq(root[:, None] * design, root * means)[0]
            variance = np.mean(weight * (values - means[labels]) ** 2) + MIN_VARIANCE
            centre = grid + _shrink_deviations(means - grid, variance / total_weights)
            squares = np.bincount(labels, weight * (values - centre[labels]) ** 2, count)
            pooled = squares.sum() / len(labels) + MIN_VARIANCE
            ratios = (squares / pooled + PRIOR_POINTS) / (sample_counts + PRIOR_POINTS)
            centres.append(centre)
            log_ratios = _shrink_deviations(np.log(ratios), 2 / (sample_counts + PRIOR_POINTS))
            variances.append(pooled * np.exp(log_ratios))
        variances = np.maximum(np.transpose(variances), MIN_VARIANCE)
        return replace(self, centres=np.transpose(centres), variances=variances)


def _shrink_deviations(deviations: NDArray, error_variance: NDArray) -> NDArray:
    """Shrink `deviations` towards 0 by empirical Bayes, given their `error_variance`."""
    prior_variance = max(np.sum(deviations**2 / error_variance - 1), 0) / np.sum(1 / error_variance)
    return deviations * prior_variance / (prior_variance + error_variance)


@dataclass(frozen=True)
class GaussianDemapper:
    """`points` are complex [batch, messages·uses], and `noise`, of that shape, is their variance.

    Once fitted, it needs the noise only up to a constant factor.
    """

    parts: list[Subconstellation]
    bits: int
    uses: int

    @classmethod
    def from_table(cls, table: Blocks) -> Self:
        """For the symbols `table` [2**bits, uses] in circular Gaussian noise."""
        rows, bits = to_iq(table).reshape(len(table), -1), len(table).bit_length() - 1
        labels, parts = build_bit_table(bits), []
        for part_bits, axes in _group_bits(rows, bits):
            part_labels = labels[:, part_bits] @ (1 << np.arange(len(part_bits))[::-1])
            centres = rows[np.unique(part_labels, return_index=True)[1]][:, axes].astype(float)
            variances = np.full_like(centres, 0.5)
            parts.append(Subconstellation(part_bits, axes, part_labels, centres, variances))
        return cls(parts, bits, table.shape[1])

    def fit_points(self, points: Blocks, noise: Floats, messages: NDArray) -> Self:
        """Fit each point's centre and variance to the known `messages` [batch, messages]."""
        columns = self._to_columns(points, noise)
        parts = [part.fit_points(*columns, messages.ravel()) for part in self.parts]
        return replace(self, parts=parts)

    def llr(self, points: Blocks, noise: Floats) -> Floats:
        """[batch, messages, bits]."""
        columns = self._to_columns(points, noise)
        llr = np.empty((points.size // self.uses, self.bits), np.float32)
        for part in self.parts:
            ones = build_bit_table(len(part.bits))
            probabilities = part.compute_means(*columns, np.hstack([1 - ones, ones]))
            zero, one = np.split(np.log(probabilities), 2)
            llr[:, part.bits] = (zero - one).T
        return llr.reshape(len(points), -1, self.bits)

    def compute_moments(self, points: Blocks, noise: Floats) -> tuple[Blocks, Floats]:
        """The expected value and the expected energy of each symbol that was sent."""
        columns = self._to_columns(points, noise)
        moments = np.zeros((2, *columns[0].shape), np.float32)
        for part in self.parts:
            part_moments = part.compute_means(*columns, np.hstack([part.centres, part.centres**2]))
            moments[:, part.axes] = part_moments.reshape(2, len(part.axes), -1)
        means, squares = moments.transpose(0, 2, 1).reshape(2, *points.shape, 2)
        return from_iq(means), squares[..., 0] + squares[..., 1]

    def compute_log_likelihood(self, points: Blocks, noise: Floats) -> Floats:
        """[batch]: the log-likelihood of each frame's points, apart from a constant."""
        columns, total = self._to_columns(points, noise), np.zeros(len(points), np.float32)
        for part in self.parts:
            (sums,), peaks = part.compute_sums(*columns, part.centres[:, :0])
            total += (np.log(sums) + peaks).reshape(len(points), -1).sum(1)
        return total

    def get_centres(self) -> Blocks:
        """[2**bits, uses]: the mean received symbols of each message."""
        rows = np.zeros((2**self.bits, 2 * self.uses))
        for part in self.parts:
            rows[:, part.axes] = part.centres[part.labels]
        return from_iq(rows.reshape(len(rows), -1, 2))

    def _to_columns(self, points: Blocks, noise: Floats) -> tuple[Floats, Floats]:
        """The points and their weights, each [axes, batch·messages]."""
        weights = (1 / noise).astype(np.float32).reshape(-1, self.uses).T.repeat(2, 0)
        return to_iq(points).reshape(-1, 2 * self.uses).T, weights


def _group_bits(rows: Floats, bits: int) -> list[tuple[NDArray, NDArray]]:
    """The bits and the axes of each part of the table `rows` [2**bits, axes]."""
    flipped = np.arange(len(rows)) ^ (1 << np.arange(bits)[::-1, None])
    dependencies = np.abs(rows[flipped] - rows).max(1) > 1e-5 * np.abs(rows).max()  # [bits, axes]
    if bits <= MAX_JOINT_BITS:
        return [(np.arange(bits), np.flatnonzero(dependencies.any(0)))]
    count, group = connected_components(dependencies @ dependencies.T)
    members = [np.flatnonzero(group == index) for index in range(count)]
    return [(member, np.flatnonzero(dependencies[member].any(0))) for member in members]
