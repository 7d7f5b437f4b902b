"""A short optical link with memory: intensity modulation, dispersion and a photodiode.

e2e-keras train --channel examples/fibre.py:link --bits 2 --uses 1 --pilots 0 --frame 1024 \\
    --snr-db 20
"""

import numpy as np
from scipy import fft, signal

OVERSAMPLING = 4  # samples per symbol inside the link
SYMBOL_RATE, WAVELENGTH, FIBRE_LENGTH = 50e9, 1550e-9, 8e3  # baud, metres and metres
DISPERSION, LIGHT_SPEED = 17e-6, 3e8  # s/m² and m/s
MODULATION_DEPTH = 0.6  # at unit amplitude


def link(x, snr_db, rng):
    """x: complex64 [batch, L], sent as one stream. Q is ignored, and the output is real.

    All the noise is on that one axis, where its variance is 10^(−snr_db/10).
    """
    drive = signal.resample(x.real.ravel(), OVERSAMPLING * x.size)
    field = np.sqrt(np.clip(1 + MODULATION_DEPTH * drive, 0, 2))
    frequency_hz = fft.fftfreq(len(field), 1 / (OVERSAMPLING * SYMBOL_RATE))
    phase = np.pi * DISPERSION * FIBRE_LENGTH * WAVELENGTH**2 / LIGHT_SPEED * frequency_hz**2
    current = np.abs(fft.ifft(fft.fft(field) * np.exp(1j * phase))) ** 2
    y = signal.resample(current - 1, x.size).reshape(x.shape) / MODULATION_DEPTH
    return y + 10 ** (-snr_db / 20) * rng.standard_normal(x.shape)
