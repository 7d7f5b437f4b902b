"""Complex Gaussian noise."""

import math
from collections.abc import Sequence

import numpy as np

from e2e_keras.core.units import Blocks, from_iq


def draw_complex_noise(
    rng: np.random.Generator, shape: Sequence[int], variance: float = 1.0
) -> Blocks:
    """Circular Gaussian samples, by the Box-Muller method on 32-bit uniforms.

    That is faster than NumPy's own sampler, and has longer tails than TensorFlow's.
    """
    words = rng.bit_generator.random_raw(math.prod(shape)).view(np.uint32)
    radius, angle = words.astype(np.float32).reshape(2, *shape)
    radius += 0.5
    radius *= 2.0**-32
    np.log(radius, out=radius)
    radius *= -variance
    np.sqrt(radius, out=radius)
    angle *= 2 * np.pi * 2.0**-32
    iq = np.empty((*shape, 2), np.float32)
    np.multiply(radius, np.cos(angle), out=iq[..., 0])
    np.multiply(radius, np.sin(angle, out=angle), out=iq[..., 1])
    return from_iq(iq)
