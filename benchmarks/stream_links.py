"""Links for frames, in plain NumPy. The blocks of a call are concatenated into one stream."""

import numpy as np
from numpy.random import Generator

from benchmarks.links import Blocks, add_noise, draw_gaussian


def compress_amplitude(x: Blocks, saturation: float) -> Blocks:
    return x / (1 + np.abs(x / saturation) ** 4) ** 0.25


def ringing(x: Blocks, snr_db: float, rng: Generator) -> Blocks:
    """An amplifier that compresses, then two short echoes."""
    stream = compress_amplitude(x.ravel(), 1.3)
    stream = 0.9 * stream + 0.4j * np.roll(stream, 1) - 0.2 * np.roll(stream, 2)
    return add_noise(stream.reshape(x.shape), snr_db, rng)


def far_echoes(x: Blocks, snr_db: float, rng: Generator) -> Blocks:
    """The same amplifier, a delay of 5 uses, and paths 25 before and 30 after the strongest."""
    stream = compress_amplitude(x.ravel(), 1.3)
    stream = 0.2 * np.roll(stream, -20) + 0.9 * np.roll(stream, 5) + 0.4j * np.roll(stream, 35)
    return add_noise(stream.reshape(x.shape), snr_db, rng)


def two_antennas(x: Blocks, snr_db: float, rng: Generator) -> Blocks:
    """[batch, 2, L]: each antenna has its own Rayleigh fade, drawn once a block."""
    return add_noise(draw_gaussian(rng, len(x), 2, 1) * x[:, None], snr_db, rng)
