"""Draws link outputs from the surrogate, with the latents of real blocks where there are any."""

import numpy as np
from numpy.typing import NDArray

from e2e_keras.backend import tf
from e2e_keras.core.replay_buffer import ReplayBuffer
from e2e_keras.schemes.block.networks.critic import BlockCriticInputs
from e2e_keras.schemes.block.surrogate.model import BlockSurrogate
from e2e_keras.schemes.block.surrogate.simulator import build_simulator
from e2e_keras.schemes.block.training import tuning


class BlockSimulator:
    """`noise_scale` multiplies the standard deviation of the simulated noise."""

    def __init__(self, surrogate: BlockSurrogate) -> None:
        self.surrogate = surrogate
        self.network = build_simulator(surrogate.network, surrogate.scaling)
        self.latents: tuple[NDArray, ...] = ()  # z and noise; without them, both are normal

    def infer_latents(self, blocks: ReplayBuffer, rng: np.random.Generator) -> None:
        shape = self.surrogate.shape
        if shape.rank or not shape.quantiser:
            # The oldest blocks are far from any codeword, where the surrogate fits worst.
            recent = blocks[-max(2 * len(blocks) // 3, tuning.MIN_LATENT_COUNT) :]
            self.latents = self.surrogate.infer_latents(recent, rng)

    def sample_latents(
        self, count: int, rng: np.random.Generator, noise_scale: float = 1.0
    ) -> BlockCriticInputs:
        z, noise = self.surrogate.sample_latents(count, rng)
        if self.latents:
            real_z, real_noise = self.latents
            rows = rng.integers(len(real_z), size=count)
            # Mix in the surrogate's own noise, or the receiver would overfit a few real impulses.
            weight = tuning.SURROGATE_BLOCK_WEIGHT * bool(self.surrogate.shape.components)
            is_real = rng.random((count, 1)) < len(real_z) / (len(real_z) + weight)
            z = real_z[rows].astype(np.float32)
            noise = np.where(is_real, real_noise[rows], noise).astype(np.float32)
        return BlockCriticInputs(
            z, noise, np.full(count, noise_scale, np.float32), np.zeros(count, np.float32)
        )

    def simulate_output(self, actions: tf.Tensor, draws: BlockCriticInputs) -> tf.Tensor:
        """The surrogate's output [repeats·batch, L', 2] for blocks [batch, L, 2]."""
        inputs = (actions, draws.z, draws.noise, draws.noise_scale)
        return self.network([tf.convert_to_tensor(each) for each in inputs])[0]
