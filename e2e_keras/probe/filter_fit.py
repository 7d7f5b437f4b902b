"""Fit a linear model to a link's output for repeated patterns.

    received[p, r] = Σ gain[p, r] · (filter ∗ pattern[p]) + Σ path_gain[p, r] · delayed pattern[p]

The filter spans every lag and is shared by all blocks, so it may be longer than a block. Its gain
is fitted per block, as is the gain of each path that fades independently of it. An output such as a
real signal also has an *image*: a second filter, of the pattern's conjugate.

Shapes use P patterns, R repeats of each, and W samples per block. The second half of the patterns
negates the first.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from e2e_keras.core.regression import solve_normal_equations

Z_THRESHOLD = 5  # standard errors
MIN_POWER_RATIO = 1e-10  # the resolution of float32, which caps power ratios at 100 dB
MIN_PATH_POWER = 1e-6  # relative to the received power
MIN_PHASE_SLOPE = 1e-6  # radians per use; a smaller one may be rounding
DAMPING = 1e-4  # of a Gauss-Newton step, relative to the mean curvature
MAX_ITERATION_COUNT = 12
CONVERGENCE_TOLERANCE = 1e-3  # relative decrease of the residual power


@dataclass(frozen=True)
class FilterFit:
    """For C components: the signal, and its image if it has one."""

    taps: NDArray  # [C, lags]
    phase_slopes: NDArray  # [C]: frequency offsets in radians per use
    gains: NDArray  # [P, R, C]
    basis: NDArray  # [P, C + paths, W]: the regressors that have a gain per block
    linear: NDArray  # [P, R, W]
    residual: NDArray  # [P, R, W]


def fit_filter(
    delayed: NDArray, received: NDArray, taps: NDArray, phase_slopes: NDArray, paths: NDArray
) -> FilterFit:
    """Refine `taps` [C, lags] and `phase_slopes` [C] by Gauss-Newton iteration.

    `delayed` [P, C, lags, W] are the filters' inputs and `received` is [P, R, W]. `paths`
    [P, paths, C, W] are the inputs of the independently fading paths, zero in other components.
    """
    component_count, previous_power = len(taps), math.inf
    tap_indices, identity = np.arange(taps.shape[1]), np.eye(component_count)[..., None]
    min_power = MIN_POWER_RATIO * compute_power(received).mean()
    for _ in range(MAX_ITERATION_COUNT):
        carriers = build_carriers(phase_slopes, received.shape[2])
        filtered = (taps[:, None] @ delayed)[:, :, 0] * carriers
        basis = np.concatenate([filtered, (paths * carriers).sum(2)], 1)
        inverse = np.linalg.pinv(basis)
        gains = received @ inverse
        linear = gains @ basis
        residual = received - linear
        fit = FilterFit(taps, phase_slopes, gains[..., :component_count], basis, linear, residual)
        power = compute_power(residual).mean()
        if power >= (1 - CONVERGENCE_TOLERANCE) * previous_power - min_power:
            break
        previous_power = power
        # Phase ramps are applied at the filter's input, where the taps cannot mimic them.
        times = np.arange(received.shape[2])
        ramps = times * filtered - ((taps * tap_indices)[:, None] @ delayed)[:, :, 0] * carriers
        ramps = np.concatenate([ramps[:, :, None] * identity, times * paths * carriers], 1)
        phase_slopes = _refine_slopes(ramps, gains, inverse, fit)
        taps = taps + _solve_tap_update(delayed, carriers, inverse, fit)
        taps *= build_carriers(fit.phase_slopes - phase_slopes, len(tap_indices))
    return fit


def _solve_tap_update(
    delayed: NDArray, carriers: NDArray, inverse: NDArray, fit: FilterFit
) -> NDArray:
    """[C, lags]: regress the residual on the part of `delayed` that is orthogonal to the basis."""
    shape = fit.taps.shape
    targets = fit.gains.conj().mT @ fit.residual * carriers.conj()
    gradient = np.einsum("pclw,pcw->cl", delayed, targets.conj()).conj()
    # The Gram matrix affects only the rate of convergence, so single precision is enough.
    gram = np.zeros(shape * 2, np.complex64)
    weights = 2 * merge_negated(fit.gains.conj().mT @ fit.gains)
    scale = np.abs(weights).mean() or 1
    for index, weight in enumerate((weights / scale).astype(np.complex64)):
        rows = (delayed[index] * carriers[:, None]).reshape(fit.taps.size, -1)
        rows = (rows - rows @ inverse[index] @ fit.basis[index]).astype(np.complex64)
        gram += (rows.conj() @ rows.T).reshape(gram.shape) * weight[:, None, :, None]
    gram = gram.reshape(fit.taps.size, -1)
    penalty = DAMPING * float(gram.diagonal().real.mean() or 1)
    return solve_normal_equations(gram, gradient.ravel() / scale, penalty).reshape(shape)


def _refine_slopes(ramps: NDArray, gains: NDArray, inverse: NDArray, fit: FilterFit) -> NDArray:
    """[C]: each component's new phase slope, or 0 where it is not significant.

    `ramps` [P, C + paths, C, W] are the basis times the sample index.
    """
    slopes = np.zeros_like(fit.phase_slopes)
    for index, ramp in enumerate(np.unstack(ramps, axis=2)):
        derivative = 1j * gains @ (ramp - ramp @ inverse @ fit.basis)
        curvature = np.vecdot(derivative, derivative).real.mean() or 1
        steps = merge_negated(np.vecdot(derivative, fit.residual).real.mean(1)) / curvature
        slope = fit.phase_slopes[index] + steps.mean()
        if abs(slope) > Z_THRESHOLD * compute_standard_error(steps) + MIN_PHASE_SLOPE:
            slopes[index] = slope
    return slopes


def find_fading_paths(candidates: NDArray, fit: FilterFit, max_count: int) -> dict[int, float]:
    """The index and power of each of the `candidates` [P, n, W] that explains part of the residual.

    Paths are found and subtracted one at a time, with a separate gain in each block.
    """
    powers: dict[int, float] = {}
    scale = compute_power(fit.linear).mean() or 1
    residual = (fit.residual / scale**0.5).astype(np.complex64)
    candidates = candidates - candidates @ np.linalg.pinv(fit.basis) @ fit.basis
    candidates = candidates.astype(np.complex64)
    while len(powers) < max_count:
        excess = compute_excess_power(candidates, residual, len(fit.taps) + len(powers))
        index = int(excess.mean(0).argmax())
        power = float(excess[:, index].mean())
        if power <= max(Z_THRESHOLD * compute_standard_error(excess[:, index]), MIN_PATH_POWER):
            break
        powers[index] = power * scale
        direction = normalise_rows(candidates[:, index, None])
        residual -= residual @ direction.conj().mT * direction
        candidates -= candidates @ direction.conj().mT * direction
    return powers


def compute_excess_power(candidates: NDArray, residual: NDArray, fitted_count: int = 0) -> NDArray:
    """[P/2, n]: the power of `residual` [P, R, W] along each of the `candidates` [P, n, W].

    It excludes what one degree of freedom would explain by chance, after `fitted_count` others.
    """
    powers, width = np.abs(candidates) ** 2, residual.shape[2]
    chance = np.matvec(powers, compute_power(residual.mT)) / (width - fitted_count)
    explained = compute_power(candidates @ residual.conj().mT) / width
    return merge_negated((explained - chance) / (powers.sum(2) + MIN_POWER_RATIO))


def correct_overfitting(fit: FilterFit) -> tuple[NDArray, float]:
    """The residual [P, R, W] with the power that the taps absorbed restored.

    Also returns the fraction of the noise and distortion that the gains absorbed. That depends on
    their spectrum, so each residual is projected on another pattern's basis and compared with white
    noise.
    """
    pattern_count, regressor_count, width = fit.basis.shape
    fraction = regressor_count / width
    absorbed = fit.taps.size / (pattern_count / 2 * (width - regressor_count))
    weights, repeated = compute_repeated_residual(fit)
    odd = (repeated - np.roll(repeated, pattern_count // 2, 0)) / 2  # a filter fits only this part
    residual = fit.residual + ((1 - absorbed) ** -0.5 - 1) * weights * odd
    own = np.linalg.qr(fit.basis.mT)[0].conj()
    other = np.roll(own, pattern_count // 4, 0)
    projected = regressor_count * compute_power(residual @ other).mean()
    overlap = (np.abs(own.conj().mT @ other) ** 2).sum((1, 2)).mean()
    if_white = compute_power(residual).mean() * (regressor_count - overlap) / (1 - fraction)
    return residual, min(fraction * projected / (if_white or 1), (1 + fraction) / 2)


def compute_repeated_residual(fit: FilterFit) -> tuple[NDArray, NDArray]:
    """The signal's gains at unit norm [P, R, 1], and the residual's coefficient [P, 1, W]."""
    weights = np.linalg.pinv(fit.gains[..., :1]).conj().mT
    weights *= np.linalg.norm(fit.gains[..., :1], axis=1, keepdims=True)
    return weights, weights.conj().mT @ fit.residual


def build_carriers(phase_slopes: NDArray, width: int) -> NDArray:
    """[C, width], with zero phase at the start of the block."""
    return np.exp(1j * np.outer(phase_slopes, np.arange(width)))


def merge_negated(values: NDArray) -> NDArray:
    """Average `values` [P, ...] over each pattern and its negative, which are not independent."""
    return np.mean(np.split(values, 2), 0)


def compute_power(blocks: NDArray) -> NDArray:
    return np.vecdot(blocks, blocks).real / blocks.shape[-1]


def compute_standard_error(values: NDArray) -> float:
    return float(values.std() / math.sqrt(len(values)))


def normalise_rows(rows: NDArray) -> NDArray:
    return rows / np.sqrt(np.vecdot(rows, rows).real + MIN_POWER_RATIO)[..., None]
