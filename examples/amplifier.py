"""Writes a capture of a simulated power amplifier with memory. Replace it by your own recordings.

    python examples/amplifier.py pa_in.cf32 pa_out.cf32
    e2e-keras probe --channel capture:sent=pa_in.cf32,received=pa_out.cf32,oversampling=4

The first file is the test signal, which can also be played through a real amplifier. The second is
what a signal analyser would record at the output, with its own delay, gain, phase and noise.
"""

import sys
from pathlib import Path

import numpy as np
from scipy import signal

SAMPLE_COUNT, SAMPLES_PER_SYMBOL = 2**16, 4
BANDWIDTH = 1.2  # in symbol rates, as for pulses with a roll-off of 0.2
LEVEL = 0.25  # the test signal's RMS amplitude, which keeps its peaks within ±1
SATURATION = 1.4 * LEVEL  # the input amplitude at which the amplifier saturates
ANALYSER_SNR_DB = 45


def draw_noise(rng, count):
    return rng.normal(0, 0.5**0.5, 2 * count).view(complex)


def draw_stimulus(rng):
    """Band-limited Gaussian noise, whose peaks cover those of any likely constellation."""
    band = signal.firwin(129, BANDWIDTH / SAMPLES_PER_SYMBOL)
    noise = signal.convolve(draw_noise(rng, SAMPLE_COUNT), band, "same")
    return LEVEL * noise / noise.std()


def amplify_signal(x):
    """An input filter, Rapp compression with AM/PM, supply droop, and an output mismatch."""
    x = signal.lfilter([0.85, 0.15], 1, x)
    drive = np.abs(x / SATURATION) ** 2
    y = x / (1 + drive**2) ** 0.25 * np.exp(0.4j * drive / (1 + drive))
    y *= 1 - 0.1 * signal.lfilter([0.4], [1, -0.6], np.abs(y / SATURATION) ** 2)
    return signal.lfilter([1, 0, 0, 0.12j], 1, y)


def record_signal(y, rng):
    y = 0.5 * np.exp(1j) * np.pad(y, (137, 0))
    return y + y.std() * 10 ** (-ANALYSER_SNR_DB / 20) * draw_noise(rng, len(y))


if __name__ == "__main__":
    paths = [Path(name) for name in sys.argv[1:]]
    if len(paths) != 2 or paths[0] == paths[1] or any(path.exists() for path in paths):
        sys.exit("give the names of two cf32 files that do not exist: the input, then the output")
    rng = np.random.default_rng(0)
    sent = draw_stimulus(rng)
    for path, samples in zip(paths, (sent, record_signal(amplify_signal(sent), rng)), strict=True):
        samples.astype(np.complex64).tofile(path)
        print(f"Wrote {path}: {len(samples):,} samples")
