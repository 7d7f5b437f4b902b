"""A link as a Python function.

e2e-keras train --channel examples/numpy_link.py:link --snr-db 6 --pilots 0
"""

import numpy as np


def link(x, snr_db, rng):
    """A limiter, an echo and noise. x: complex64 [batch, L]; snr_db and rng are optional."""
    y = x / np.maximum(np.abs(x), 1)
    y[:, 1:] += 0.4j * y[:, :-1]
    noise = rng.standard_normal(y.shape) + 1j * rng.standard_normal(y.shape)
    return y + 10 ** (-snr_db / 20) / np.sqrt(2) * noise
