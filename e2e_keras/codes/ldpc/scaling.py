"""Channel LLRs of any scale to the fixed-point values that belief propagation needs.

Belief propagation depends on the scale of its input, so the decoder discards the caller's. It
chooses the gain at which the LLRs imply as much mutual information as the code needs in its
waterfall region. There, where the gain matters most, true LLRs get a gain near 1. The decoder
then corrects the gain from how often its checks fail, which matters for unequal reliabilities.

Numba's cache watches only decoder.py: after a change here, delete the `__pycache__` directory.
"""

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

STEPS_PER_NAT = 32
# Normalised magnitudes. Both are far from the limits of float32, to keep a wide dynamic range.
MEAN_MAGNITUDE, INFINITE_MAGNITUDE = 2.0**60, 2.0**100
# The entropy of a bit whose LLR is x is close to (1 + ENTROPY_CURVATURE·x²)⁻⁴ bits.
ENTROPY_CURVATURE = np.float32(0.045)
# The waterfall is where information/entropy = (ODDS + SHORT_CODE_ODDS/√(k·(1 − R)))·R/(1 − R),
# for code rate R. Both constants are fitted to simulations on AWGN.
ODDS, SHORT_CODE_ODDS = 1.25, 8.0
MAX_ENTROPY = 0.9  # per finite LLR, when the infinite ones alone carry enough information
MIN_ENTROPY = 0.01  # of a codeword: below it, every LLR is almost saturated
# Observed over expected conflicts is about the square of the gain over the true one. Too low a gain
# does more harm than too high a one.
TARGET_CONFLICT_RATIO = 1.1
MAX_GAIN_FACTOR, ENTROPY_DECAY = 2.0, 0.85  # in one correction
MAX_GAIN = 2.0**100
MAX_NEWTON_STEPS, NEWTON_TOLERANCE = 40, 0.25  # relative change of the squared gain

_compile = numba.njit(fastmath={"reassoc", "contract"}, error_model="numpy")


@_compile
def normalise_llrs(llr: NDArray, normalised: NDArray) -> None:
    """Fill `normalised` [distinct bits] from `llr` [n]: remove the scale, and sum repeated bits."""
    total: Any = 0.0
    count = np.float32(0)
    for i in range(len(llr)):
        magnitude = abs(llr[i])
        total += magnitude if magnitude < np.float32(np.inf) else np.float32(0)
        count += np.float32(magnitude < np.float32(np.inf))
    scale = MEAN_MAGNITUDE * count / total if total else 1.0
    normalised[:] = 0
    for start in range(0, len(llr), len(normalised)):
        repeat = llr[start : start + len(normalised)]
        for i in range(len(repeat)):
            value = min(max(repeat[i] * scale, -INFINITE_MAGNITUDE), INFINITE_MAGNITUDE)
            normalised[i] += np.float32(value)


@_compile
def _compute_entropy(normalised: NDArray, gain: float) -> tuple[float, float]:
    """The entropy of the bits that are not erased, and minus its derivative by log(gain²)."""
    one, factor = np.float32(1), np.float32(gain)
    entropy = slope = np.float32(0)
    for i in range(len(normalised)):
        llr = min(abs(normalised[i]) * factor, np.float32(1e3))
        llr = max(llr, np.float32(1e-6))  # subnormal squares are slow
        root = one / (one + ENTROPY_CURVATURE * llr * llr)
        term = (root * root) * (root * root) if normalised[i] else np.float32(0)
        entropy += term
        slope += term * (one - root)
    return float(entropy), float(4.0 * slope)


@_compile
def _solve_gain(normalised: NDArray, target_entropy: float, gain: float) -> float:
    """Newton's method on gain², in which the entropy is convex, starting from `gain`."""
    for _ in range(MAX_NEWTON_STEPS):
        entropy, slope = _compute_entropy(normalised, gain)
        change = (entropy - target_entropy) / (slope + 1e-6)
        gain = min(gain * np.sqrt(max(1 + change, 1 / 16)), MAX_GAIN)
        if abs(change) < NEWTON_TOLERANCE:
            break
    return gain


@_compile
def choose_gain(normalised: NDArray, k: int) -> float:
    """The gain that puts a codeword of `k` data bits in its waterfall region."""
    erased_count = infinite_count = np.float32(0)
    for i in range(len(normalised)):
        erased_count += np.float32(normalised[i] == 0)
        infinite_count += np.float32(abs(normalised[i]) >= np.float32(INFINITE_MAGNITUDE / 2))
    count: Any = len(normalised) - erased_count
    if count == infinite_count:
        return 1.0
    redundancy = max(count - k, 1)
    odds = (ODDS + SHORT_CODE_ODDS / np.sqrt(k * redundancy / count)) * k / redundancy
    entropy = min(count / (1 + odds), MAX_ENTROPY * (count - infinite_count))
    # Equal magnitudes would need 1/1.2 of this; the spread of real ones adds entropy.
    initial_llr = 1.2 * np.sqrt(((count / entropy) ** 0.25 - 1) / ENTROPY_CURVATURE)
    return _solve_gain(normalised, entropy, initial_llr / MEAN_MAGNITUDE)


@_compile
def estimate_gain_factor(observed: int, expected: int) -> float:
    """The factor that should correct the gain, from the decoder's sums of conflicts."""
    factor = np.sqrt(TARGET_CONFLICT_RATIO * expected / observed) if observed else np.inf
    return min(max(factor, 1 / MAX_GAIN_FACTOR), MAX_GAIN_FACTOR)


@_compile
def adjust_gain(normalised: NDArray, gain: float, factor: float) -> float:
    """`gain`·`factor`. The largest factor also skips any gap between strong and weak LLRs."""
    if factor < MAX_GAIN_FACTOR:
        return min(gain * factor, MAX_GAIN)
    entropy = _compute_entropy(normalised, gain)[0]
    if entropy < MIN_ENTROPY:
        return MAX_GAIN
    return min(max(gain * factor, _solve_gain(normalised, ENTROPY_DECAY * entropy, gain)), MAX_GAIN)


@_compile
def quantise_llrs(normalised: NDArray, gain: float, max_llr: float, quantised: NDArray) -> None:
    """Fill `quantised` with int16 steps. Rounding away from zero keeps a tiny LLR's sign."""
    factor = np.float32(gain)
    for i in range(len(normalised)):
        llr = min(abs(normalised[i]) * factor, np.float32(max_llr))
        steps = np.int32(np.ceil(np.float32(STEPS_PER_NAT) * llr))
        quantised[i] = -steps if normalised[i] < 0 else steps
