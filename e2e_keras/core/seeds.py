"""Stateless seeds, so that resuming or distributing a job does not change its random numbers."""

import hashlib
import zlib

import numpy as np
from numpy.typing import NDArray

Seed = tuple[int, int]  # two 31-bit words: a TensorFlow stateless seed, and NumPy entropy


def derive_seed(seed: int, purpose: str, *steps: int) -> Seed:
    """An independent seed for each (seed, purpose, steps)."""
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *steps))
    first, second = sequence.generate_state(2) >> 1
    return int(first), int(second)


def create_generator(seed: int, purpose: str, *steps: int) -> np.random.Generator:
    """A NumPy generator started from `derive_seed`."""
    return np.random.default_rng(derive_seed(seed, purpose, *steps))


def generate_keystream(label: str, size: int) -> NDArray[np.uint8]:
    """`size` pseudo-random bytes that depend only on `label`, on every platform."""
    return np.frombuffer(hashlib.shake_128(f"e2e-keras {label}".encode()).digest(size), np.uint8)
