"""A least-squares equaliser on I and Q: linear, or with Volterra terms."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from e2e_keras.core.regression import solve_normal_equations
from e2e_keras.core.units import Blocks, Floats, from_iq, to_iq

# Volterra terms are formed from the nearest real values: 2 symbols each way, or 4 on a real signal.
# Few known symbols get fewer values, since the 275 terms of 10 would mostly fit noise.
VOLTERRA_VALUE_COUNT, REDUCED_VALUE_COUNT, MIN_FULL_VOLTERRA_SYMBOLS = 10, 6, 12_000
MAX_VOLTERRA_VALUE = 2.0  # in a product, so that one impulse or deep fade is not raised to a power
MIN_AXIS_POWER_RATIO = (
    0.01  # an axis is unused if it has less than this fraction of the other's power
)
RIDGE = 1e-5  # relative to the features' mean power, since their sums are float32
TILE_SYMBOLS = 2048  # symbols


class Equaliser:
    """Estimates the symbols at the instants `data_slice` of samples [batch, instants, branches].

    It is fitted to the transmitted `symbols` by weighted least squares, and spans `half_window`
    instants on either side. Given a `linear` equaliser, it is a Volterra equaliser. Its products
    are then formed from the linear one's output, so they need not span the delay spread.
    """

    axes: NDArray  # which of I (0) and Q (1) the link passes

    def __init__(
        self,
        samples: NDArray,
        data_slice: slice,
        symbols: Blocks,
        weights: Floats,
        half_window: int,
        linear: Equaliser | None = None,
    ) -> None:
        self.data_slice, self.half_window, self.linear = data_slice, half_window, linear
        targets, roots = to_iq(symbols).reshape(-1, 2), np.sqrt(weights, dtype="f").ravel()
        gram, cross = np.zeros(()), np.zeros(())
        if linear:
            is_reduced = len(targets) < MIN_FULL_VOLTERRA_SYMBOLS
            count = REDUCED_VALUE_COUNT if is_reduced else VOLTERRA_VALUE_COUNT
            self.value_indices = self._list_nearest_indices(linear.axes)[:count]
        for rows, features in self._iterate_features(samples):
            features *= roots[rows]
            gram = gram + features @ features.T
            cross = cross + features @ (targets[rows] * roots[rows, None])
        taps = solve_normal_equations(gram, cross, RIDGE * np.trace(gram) / len(gram))
        self.taps = taps.astype(np.float32)
        power = (taps * cross).sum(0)
        self.axes = np.flatnonzero(power >= MIN_AXIS_POWER_RATIO * power.max())

    def __call__(self, samples: NDArray) -> Blocks:
        points = np.concatenate([tile.T @ self.taps for _, tile in self._iterate_features(samples)])
        return from_iq(points).reshape(len(samples), -1)

    def _list_nearest_indices(self, axes: NDArray) -> NDArray:
        """Indices in a window of I and Q, nearest to its middle first."""
        lags = sorted(range(-self.half_window, self.half_window + 1), key=abs)
        return np.array([2 * (self.half_window + lag) + axis for lag in lags for axis in axes])

    def _iterate_features(self, samples: NDArray) -> Iterator[tuple[slice, Floats]]:
        """Tiles of the data symbols of all frames, each with its features [features, symbols]."""
        windows = self._extract_windows(samples)[:, self.data_slice]
        if self.linear:
            equalised = self._extract_windows(self.linear(samples)[..., None])
        total = windows.shape[0] * windows.shape[1]
        for first in range(0, total, TILE_SYMBOLS):
            end = min(first + TILE_SYMBOLS, total)
            frames, indices = np.divmod(np.arange(first, end), windows.shape[1])
            features = [np.ones((1, len(frames)), np.float32), windows[frames, indices].T]
            if self.linear:
                values = equalised[frames, indices[None], self.value_indices[:, None]]
                features += _compute_products(values.clip(-MAX_VOLTERRA_VALUE, MAX_VOLTERRA_VALUE))
            yield slice(first, first + TILE_SYMBOLS), np.concatenate(features)

    def _extract_windows(self, samples: NDArray) -> Floats:
        """A view [batch, instants, values] of the window around each instant, padded with zeros."""
        batch, instants, branches = samples.shape
        padded = np.zeros((batch, instants + 2 * self.half_window, branches), np.complex64)
        padded[:, self.half_window : self.half_window + instants] = samples
        flat, step = padded.reshape(batch, -1).view(np.float32), 2 * branches
        return sliding_window_view(flat, (2 * self.half_window + 1) * step, 1)[:, ::step]


def _compute_products(values: Floats) -> list[Floats]:
    """Second- and third-order products of `values` [n, symbols], in groups [terms, symbols]."""
    second_order = [value * values[: index + 1] for index, value in enumerate(values)]
    stacked, ends = np.concatenate(second_order), np.cumsum([len(group) for group in second_order])
    return [stacked, *(value * stacked[:end] for value, end in zip(values, ends, strict=True))]
