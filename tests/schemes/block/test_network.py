"""The surrogate's NumPy fit and its Keras network are one filter."""

import numpy as np
import pytest

from e2e_keras.core.replay_buffer import ReplayBuffer
from e2e_keras.schemes.block.networks.receiver import Scaling
from e2e_keras.schemes.block.surrogate.layout import NONLINEAR_FEATURES, FilterLayout
from e2e_keras.schemes.block.surrogate.linear import LinearFit
from e2e_keras.schemes.block.surrogate.model import BlockSurrogate
from e2e_keras.schemes.block.surrogate.network import SurrogateShape


@pytest.mark.parametrize(
    "layout",
    [
        FilterLayout(5, 5, (0,)),
        FilterLayout(5, 8, (2, -1, 7), NONLINEAR_FEATURES),
        FilterLayout(5, 3, (0, 1), profiles=3),
        FilterLayout(5, 7, None, NONLINEAR_FEATURES),
    ],
    ids=str,
)
def test_the_network_matches_the_linear_fit(layout):
    rng, size = np.random.default_rng(0), 2 * layout.received_length
    weights = rng.normal(size=(layout.input_count, 3, layout.output_count))
    fit = LinearFit(layout, weights, rng.uniform(0.1, 1, size))
    transmitted = rng.normal(size=(4, 5, 2))
    model = BlockSurrogate(SurrogateShape(layout, 2, (True,) * size), Scaling(), 0)
    model.assign_weights(
        fit, ReplayBuffer(*np.zeros((2, 1)), np.zeros((1, size // 2)), np.zeros(1))
    )
    for name in ("mean", "factors", "variance"):
        actual, expected = (
            getattr(model.predict_moments(transmitted), name),
            getattr(fit(transmitted), name),
        )
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_window_holds_each_symbol_at_its_lag():
    windows = FilterLayout(3, 4, (1, -1)).extract_windows(np.arange(1.0, 4)[None, :, None])
    assert windows[0].T.tolist() == [[0, 1, 2, 3], [2, 3, 0, 0]]
