"""A surrogate's linear part: which features of which symbols affect each received sample."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Feature counts of `compute_features`.
LINEAR_FEATURES, POWER_FEATURES, NONLINEAR_FEATURES = 2, 3, 8


@dataclass(frozen=True)
class FilterLayout:
    """With `lags`, sample t is a filter on symbols t − lag. With None, the map is a full matrix.

    With several `profiles` the filter changes along the block, as a drifting phase requires.
    Stored networks hold the field names.
    """

    length: int  # L
    received_length: int  # L'
    lags: tuple[int, ...] | None
    features: int = LINEAR_FEATURES
    profiles: int = 1

    @property
    def is_time_invariant(self) -> bool:
        """Whether the filter is constant along the block."""
        return self.lags is not None and self.profiles == 1

    @property
    def position_count(self) -> int:
        """The number of output positions at which the filter is applied."""
        return 1 if self.lags is None else self.received_length

    @property
    def tap_count(self) -> int:
        """Input symbols of each position."""
        return self.length if self.lags is None else len(self.lags)

    @property
    def cosines(self) -> NDArray[np.float32]:
        """[positions, profiles]: the basis for a weight's variation; the first is constant."""
        times = (np.arange(self.position_count) + 0.5) / self.position_count
        return np.cos(np.pi * np.outer(times, np.arange(self.profiles))).astype(np.float32)

    @property
    def input_count(self) -> int:
        """Regressors at each position, the constant ones included."""
        return (self.tap_count * self.features + 1) * self.profiles

    @property
    def output_count(self) -> int:
        """Real dimensions at each position."""
        return 2 * self.received_length // self.position_count

    def extract_windows(self, features: Any, ops: Any = np) -> Any:
        """[N, L, features] to each position's inputs, [N, positions, taps·features].

        `ops` is NumPy or `keras.ops`, so the fit and the network share this one filter.
        """
        if self.lags is None:
            return ops.reshape(features, [-1, 1, math.prod(features.shape[1:])])
        margin = max(map(abs, self.lags)) + max(self.received_length - self.length, 0)
        padded = ops.pad(features, [[0, 0], [margin, margin], [0, 0]])
        taps = [padded[:, margin - lag :][:, : self.received_length] for lag in self.lags]
        return ops.concatenate(taps, -1)

    def compute_features(self, iq: Any, ops: Any = np) -> Any:
        """Blocks [N, L, 2] to [N, L, features]. A zero symbol gives zeros.

        The odd terms describe an amplifier and the even ones an envelope detector. Their gain
        saturates, so they extrapolate safely to amplitudes that were never sent.
        """
        i, q = iq[..., 0], iq[..., 1]
        power = i * i + q * q
        drive = power / (1 + power)
        terms = [i, q, drive, power / 4, i * drive, q * drive, i * drive**2, q * drive**2]
        return ops.stack(terms[: self.features], -1)

    def build_design_matrix(self, iq: NDArray) -> NDArray:
        """Blocks [N, L, 2] to regressors [N, positions, inputs]; constants come last."""
        windows = self.extract_windows(self.compute_features(iq.astype(np.float64)))
        windows = np.pad(windows, [(0, 0), (0, 0), (0, 1)], constant_values=1)
        return (windows[..., None] * self.cosines[:, None]).reshape(*windows.shape[:2], -1)
