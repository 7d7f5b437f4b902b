"""The package stays off the caller's default device. A second logical CPU represents a GPU."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import tensorflow as tf
from e2e_keras import load, train

[cpu] = tf.config.list_physical_devices("CPU")  # configuring fails if the import initialised it
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
tf.debugging.set_log_device_placement(True)

def link(blocks, snr_db, rng):
    with tf.device("CPU:1"):
        tf.math.lgamma(3.0)
    return blocks + 10 ** (-snr_db / 20) * rng.normal(size=blocks.shape)

with tf.device("CPU:1"):
    train(link, name="m", bits=2, uses=2, trainer="alternating", budget=2048, evaluate=False)
    modem = load("m")
    modem.decode_soft(modem.encode([0, 1]))
    modem.evaluate(10, channel="rayleigh", blocks=200, baselines=False)
    modem.export(format="npz")
"""


@pytest.mark.long
def test_only_the_link_runs_on_the_callers_device(workdir, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", "0")
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    operations = re.findall(r"Executing op (\S+) in device \S+CPU:1", result.stderr + result.stdout)
    assert set(operations) - {"_EagerConst"} == {"Lgamma"}
