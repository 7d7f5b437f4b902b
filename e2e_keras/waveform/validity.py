"""Locate the damaged parts of a burst, from how well its known symbols match."""

import numpy as np
from numpy.typing import NDArray

from e2e_keras.runtime.kernels import compile_kernel

TRANSITIONS_PER_BURST = 0.05  # the prior for changes between valid and damaged


@compile_kernel()
def estimate_validity(scores: NDArray) -> NDArray:
    """[n]: the posterior probability that each of n consecutive observations is valid.

    `scores` [n] are log P(observation | valid) / P(observation | damaged), as float64. This is the
    forward-backward algorithm on a two-state Markov chain.
    """
    transition = TRANSITIONS_PER_BURST / len(scores)
    likelihoods = np.exp(scores)
    odds = likelihoods.copy()
    for direction in (1, -1):
        prior = 1.0
        for index in np.arange(len(scores))[::direction]:
            odds[index] *= prior
            posterior = prior * likelihoods[index]
            prior = (posterior + transition) / (1 + transition * posterior)
    return odds / (1 + odds)
