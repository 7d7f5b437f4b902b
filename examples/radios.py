"""Two cheap radios that share no clock, simulated at 4 samples per symbol.

    e2e-keras train --channel examples/radios.py:link --samples-per-symbol 4 --snr-db 14 \\
        --bits 4 --uses 1 --pilots 0 --frame 1024

`python examples/radios.py SENT.cf32 RECEIVED.cf32` passes a recording through the same radios.
"""

import sys
from pathlib import Path

import numpy as np
from scipy import signal

SAMPLES_PER_SYMBOL = 4
UPSAMPLING = 8  # factor before linear interpolation


def resample_clock(samples, delay=0.0, clock_ppm=0.0):
    """The samples after `delay`, at a receiver whose clock is `clock_ppm` fast."""
    upsampled = signal.resample_poly(samples, UPSAMPLING, 1)
    ratio = 1 + 1e-6 * clock_ppm
    times = (np.arange(int(len(samples) * ratio + delay) + 1) - delay) / ratio
    return np.interp(UPSAMPLING * times, np.arange(len(upsampled)), upsampled, left=0, right=0)


def simulate_radios(sent, snr_db, rng):
    """One start of both radios, each of which draws its own offsets."""
    amplified = sent / (1 + np.abs(sent / 1.5) ** 4) ** 0.25
    echoed = signal.lfilter([1, 0, 0, 0, 0, 0.25 * np.exp(2j * np.pi * rng.random())], 1, amplified)
    received = resample_clock(np.pad(echoed, (0, 300)), rng.uniform(0, 200), rng.uniform(-80, 80))
    steps = 2 * np.pi * rng.uniform(-0.008, 0.008) + rng.normal(0, 0.001, len(received))
    received *= np.exp(1j * (np.cumsum(steps) + rng.uniform(0, 2 * np.pi)))
    deviation = np.sqrt(SAMPLES_PER_SYMBOL / 2 * 10 ** (-snr_db / 10))
    received += rng.normal(0, deviation, 2 * len(received)).view(complex) + 0.1j
    return (rng.uniform(0.02, 0.2) * received).astype(np.complex64)


def link(bursts, snr_db, rng):
    """Bursts [batch, samples] to [batch, samples + 256]."""
    return np.stack([simulate_radios(burst, snr_db, rng)[: len(burst) + 256] for burst in bursts])


if __name__ == "__main__":
    if len(sys.argv) != 3 or not Path(sys.argv[1]).is_file() or Path(sys.argv[2]).exists():
        sys.exit("give a cf32 recording that exists, then the name of one that does not")
    recording = np.fromfile(sys.argv[1], np.complex64)
    simulate_radios(recording, 14, np.random.default_rng()).tofile(sys.argv[2])
