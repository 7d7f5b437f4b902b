"""Two links on which none of the trainer's constants was tuned. Do not tune against them.

Each maps complex blocks [batch, L] to received blocks; `CASES` gives settings at which 8 bits
have a moderate BLER.
"""

import numpy as np

CASES = {
    "first": {"uses": 8, "pilots": 1, "snr_db": 6.0},
    "second": {"uses": 12, "pilots": 0, "snr_db": 7.0},
}


def _draw_unit_noise(rng, shape):
    return (rng.standard_normal(shape) + 1j * rng.standard_normal(shape)) / 2**0.5


def first(x, snr_db, rng):
    """A battery sensor received by a direct-conversion receiver in a shared band.

    A compressing amplifier, a free-running crystal, an interfering tone in a third of the blocks,
    carrier leakage, and a 4-bit converter whose output is in raw counts.
    """
    batch_size, length = x.shape
    time, power = np.arange(length), np.abs(x) ** 2

    def draw_carrier(cycles):
        return np.exp(2j * np.pi * (rng.random((batch_size, 1)) + cycles * time))

    y = x / (1 + (power / 1.6) ** 3) ** (1 / 6) * np.exp(0.25j * power / (1 + power))
    y = y * draw_carrier(rng.normal(0.012, 0.008, (batch_size, 1)))
    y += (
        0.9
        * (rng.random((batch_size, 1)) < 1 / 3)
        * draw_carrier(rng.normal(0.22, 0.01, (batch_size, 1)))
    )
    y += 10 ** (-snr_db / 20) * _draw_unit_noise(rng, y.shape) + (0.35 - 0.2j)
    counts = np.clip(np.floor(3.5 * np.stack([y.real, y.imag])), -8, 7) + 8
    return counts[0] + 1j * counts[1]


def second(x, snr_db, rng):
    """A power-line modem, whose output is real, in millivolts, and longer than its input.

    A carrier at a quarter of the sample rate with two samples per use, a clipping line driver, a
    ringing cable whose loss varies with the load, and impulsive noise.
    """
    batch_size, length = x.shape
    passband = (np.repeat(x, 2, axis=1) * 1j ** np.arange(2 * length)).real
    driven = 1.1 * np.tanh(passband / 1.1)
    cable = [0.78, 0.42, -0.3, 0.0, 0.27, -0.18, 0.1]
    y = sum(tap * np.pad(driven, [(0, 0), (lag, 6 - lag)]) for lag, tap in enumerate(cable))
    y = y * 10 ** (rng.normal(0, 1.5, (batch_size, 1)) / 20)
    impulses = np.where(rng.random(y.shape) < 0.04, 7.0, 1.0)
    y += 10 ** (-snr_db / 20) / 2**0.5 * impulses * rng.standard_normal(y.shape)
    return 0.004 * y + 0.011
