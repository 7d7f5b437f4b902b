"""The PyTorch and Sionna examples. Each runs in its own process, as a user's job does."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SCRIPT = """
import sys
import numpy as np
import e2e_keras
from e2e_keras.channels.open import open_link

channel, signal_power = sys.argv[1], float(sys.argv[2])
ones = np.ones((4000, 9), np.complex64)
with open_link(channel) as link:
    first, again, other = (link.transmit(ones, 10, (seed, 0)) for seed in (1, 1, 2))
    noise = link.transmit(0 * ones, 10, (3, 0))
assert np.array_equal(first, again) and not np.array_equal(first, other)
np.testing.assert_allclose(np.var(noise), 0.1, rtol=0.05)
np.testing.assert_allclose(np.mean(np.abs(first[:, 4]) ** 2), signal_power + 0.1, rtol=0.1)
modem = e2e_keras.train(channel, bits=2, uses=4, snr_db=20, budget=2048, evaluate=False)
assert modem.evaluate(20, blocks=2000, baselines=False).point.high < 0.1  # guessing gives 0.75
"""


# For a constant input: (1.2·tanh(1/1.2))², and the gain of a delay line that is cut to 4 taps.
@pytest.mark.long
@pytest.mark.parametrize(("package", "signal_power"), [("torch", 0.67), ("sionna", 0.9)])
def test_an_example_is_seeded_and_trains_a_modem(package, signal_power, workdir, monkeypatch):
    if not find_spec(package):
        pytest.skip(f"needs {package}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    channel = f"{ROOT / 'examples' / package}_link.py:link"
    subprocess.run([sys.executable, "-c", SCRIPT, channel, str(signal_power)], check=True)
