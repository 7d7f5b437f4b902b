"""A link's output by *branch*: one antenna, or one of the sampling instants within a use."""

import math

import numpy as np
from numpy.typing import NDArray

from e2e_keras.core.units import Blocks


def split_branches(received: Blocks, output_shape: tuple[int, ...], branch_count: int) -> NDArray:
    """Flat outputs [batch, K·L'] as [batch, instants, branches]."""
    antenna_count = math.prod(output_shape[:-1])
    step = branch_count // antenna_count
    length = output_shape[-1] // step * step
    samples = received.reshape(len(received), antenna_count, -1)[..., :length]
    by_instant = np.moveaxis(samples.reshape(len(received), antenna_count, -1, step), 1, 2)
    return by_instant.reshape(len(received), -1, branch_count)
