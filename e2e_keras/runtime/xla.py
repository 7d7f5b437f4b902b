"""XLA compilation, and the check that what it computed is finite."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from e2e_keras.backend import tf
from e2e_keras.errors import DivergenceError


def compile_xla(function: Callable) -> Callable:
    return tf.function(function, jit_compile=True, autograph=False)


def sum_steps(
    step: Callable[[tf.Tensor], Sequence], count: tf.Tensor | int, results: int
) -> tf.Tensor:
    """Loop `step(index)` in the graph, `count` times. Returns the sums of its scalar results."""
    return tf.while_loop(
        lambda index, _: index < count,
        lambda index, totals: (index + 1, totals + tf.stack(step(index))),
        (0, tf.zeros(results)),
    )[1]


def require_finite(step: int, *arrays: ArrayLike) -> None:
    if not all(np.isfinite(each).all() for each in arrays):
        raise DivergenceError(
            f"training diverged by step {step:,}: a loss or a weight is not finite"
        )
