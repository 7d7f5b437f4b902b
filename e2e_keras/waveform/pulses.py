"""Exact root-raised-cosine shaping of a periodic symbol sequence, in the frequency domain."""

import numpy as np
from scipy import fft

ROLL_OFF = 0.2


def shape_pulses(symbols: np.ndarray, oversampling: int) -> np.ndarray:
    """Symbols [n] to samples [n·oversampling] of the same mean power."""
    if oversampling == 1:
        return symbols
    spectrum = np.tile(fft.fft(symbols), oversampling)
    return oversampling * fft.ifft(spectrum * _compute_response(len(spectrum), oversampling))


def apply_matched_filter(samples: np.ndarray, oversampling: int, delay: float = 0.0) -> np.ndarray:
    """The inverse of `shape_pulses`: the matched filter, read `delay` samples late."""
    if oversampling == 1:
        return samples
    advance = np.exp(2j * np.pi * delay * fft.fftfreq(len(samples)).astype(np.float32))
    spectrum = fft.fft(samples) * _compute_response(len(samples), oversampling) * advance
    return fft.ifft(spectrum.reshape(oversampling, -1).mean(0))


def _compute_response(size: int, oversampling: int) -> np.ndarray:
    frequency = np.abs(fft.fftfreq(size, 1 / oversampling)).astype(np.float32)  # in symbol rates
    return np.cos(np.pi / 2 * np.clip((frequency - 0.5) / ROLL_OFF + 0.5, 0, 1))
