"""A codebook with a linear equaliser that reads across block edges, fitted to known blocks."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from e2e_keras.core.regression import RIDGE, solve_least_squares
from e2e_keras.core.units import Blocks, Floats, Messages, to_iq
from e2e_keras.schemes.block.modems.classical import ClassicalTransceiver
from e2e_keras.schemes.block.networks.receiver import Projection
from e2e_keras.schemes.block.surrogate.layout import NONLINEAR_FEATURES, FilterLayout

MAX_HALF_WINDOW = 16  # symbols that the equaliser sees on each side of a block
BLOCKS_PER_TAP = 8  # with fewer, the span is shortened, since the taps would mostly fit noise


def compute_context(length: int) -> int:
    """Blocks of `length` uses at each end of a call whose neighbours are missing."""
    return -(-MAX_HALF_WINDOW // length)


class EqualisedTransceiver(ClassicalTransceiver):
    """Least-squares taps on I and Q estimate a block's symbols, to find the nearest codeword.

    The decision uses each codeword's mean equalised value and the noise's covariance. `calls` holds
    the (messages [batch], received [batch, L']) of some calls of the link. A long output first goes
    through a `projection`.
    """

    def __init__(
        self,
        codebook: Blocks,
        pilots: int,
        calls: Sequence[tuple[Messages, Blocks]],
        projection: Projection | None = None,
    ) -> None:
        super().__init__(codebook, self._compute_logits)
        self.received_length, self.context = calls[0][1].shape[1], compute_context(self.length)
        self.projection, first = projection, calls[0][1]
        first = projection.apply(first) if projection else first
        sample_count, self.offset = first.shape[1], complex(first.mean())
        inner = slice(self.context, -self.context)
        messages = np.concatenate([transmitted[inner] for transmitted, _ in calls])
        limit = (len(messages) // BLOCKS_PER_TAP // 2 - sample_count) // 2
        self.half_window = int(np.clip(limit, 1, MAX_HALF_WINDOW * sample_count / self.length))

        windows = np.concatenate([self._extract_windows(received)[inner] for _, received in calls])
        symbols = to_iq(codebook[:, pilots:])
        taps = solve_least_squares(windows, symbols.reshape(len(codebook), -1)[messages])
        estimates = windows @ taps
        uses = symbols.shape[1]
        features = FilterLayout(uses, uses, None, NONLINEAR_FEATURES).build_design_matrix(symbols)[
            :, 0
        ]
        if len(messages) < BLOCKS_PER_TAP * features.shape[1]:
            features = FilterLayout(uses, uses, None).build_design_matrix(symbols)[:, 0]
        centres = features @ solve_least_squares(features[messages], estimates)

        errors = estimates - centres[messages]
        powers, axes = np.linalg.eigh(errors.T @ errors / len(errors))
        whitening = axes / np.sqrt(powers.clip(0) + RIDGE * powers.max() + 1e-12)
        self.taps = (taps @ whitening).astype(np.float32)
        self.centres = (centres @ whitening).astype(np.float32)

    def _extract_windows(self, received: Blocks) -> Floats:
        """[batch, taps]: the I and Q of each block of one call and of its surroundings."""
        received = self.projection.apply(received) if self.projection else received
        stream = np.pad(received.ravel() - np.complex64(self.offset), self.half_window)
        width, step = received.shape[1] + 2 * self.half_window, received.shape[1]
        return to_iq(sliding_window_view(stream, width)[::step]).reshape(len(received), -1)

    def _compute_logits(self, received: Blocks) -> Floats:
        estimates = self._extract_windows(received) @ self.taps
        return estimates @ self.centres.T - (self.centres**2).sum(1) / 2
