"""Rewards and errors of a modem on real or simulated blocks. Nothing here sends blocks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from e2e_keras.backend import keras, tf
from e2e_keras.core.replay_buffer import ReplayBuffer
from e2e_keras.core.units import Floats, to_iq
from e2e_keras.models.rewards import compute_reward, detect_errors
from e2e_keras.runtime.xla import compile_xla
from e2e_keras.schemes.block.networks.detectors import FoldedDetector, Subspace
from e2e_keras.schemes.block.training.modem import TrainableModem
from e2e_keras.schemes.block.training.simulator import BlockSimulator
from e2e_keras.transceivers.layer_graph import LayerGraph

TILE_LOGIT_COUNT, TILE_ROW_COUNT = 2**19, 2048
QUICK_BLOCK_COUNT, PRECISE_LOGIT_COUNT = 4096, 10**8
NOISE_SCALE_STEP, MAX_NOISE_SCALE = 1.12, 1e3  # the step is about 1 dB


class Scores(NamedTuple):
    rewards: Floats  # [N]
    errors: NDArray[np.bool_]  # [N]


class BlockScorer:
    """If `is_compiled`, it uses XLA, which takes about a second to start."""

    def __init__(self, modem: TrainableModem, simulator: BlockSimulator, is_compiled: bool) -> None:
        self.modem, self.simulator, self.is_compiled = modem, simulator, is_compiled
        self._wiring = LayerGraph.from_model(modem.networks.receiver)
        self._score: Callable = self._score_tile
        self._simulate: Callable = simulator.simulate_output
        if is_compiled:
            self._score, self._simulate = compile_xla(self._score), compile_xla(self._simulate)

    def score_real(self, blocks: ReplayBuffer) -> Scores:
        received = to_iq(blocks.received)
        return self._score_tiles(len(blocks), lambda rows: (blocks.messages[rows], received[rows]))

    def score_simulated(
        self, block_count: int, rng: np.random.Generator, noise_scale: float = 1.0
    ) -> Scores:
        codebook = to_iq(self.modem.codebook)

        def simulate_tile(rows: NDArray) -> tuple:
            draws = self.simulator.sample_latents(len(rows), rng, noise_scale)
            messages = rows[: len(codebook)].astype(np.int32) % len(codebook)
            return np.resize(messages, len(rows)), self._simulate(codebook[messages], draws)

        return self._score_tiles(block_count, simulate_tile)

    def compare_rewards(
        self, blocks: ReplayBuffer, rng: np.random.Generator
    ) -> tuple[Floats, Floats]:
        """The rewards [N] of real `blocks`, and the rewards [N] that the surrogate predicts."""
        transmitted = to_iq(blocks.transmitted)

        def simulate_tile(rows: NDArray) -> tuple:
            draws = self.simulator.sample_latents(len(rows), rng)
            return blocks.messages[rows], self._simulate(transmitted[rows], draws)

        simulated = self._score_tiles(len(blocks), simulate_tile)
        return self.score_real(blocks).rewards, simulated.rewards

    def estimate_bler(
        self, rng: np.random.Generator, noise_scale: float = 1.0, is_precise: bool = False
    ) -> float:
        """The block error rate on the surrogate."""
        modem = self.modem
        width = max(modem.settings.message_count, 256) * max(
            len(modem.surrogate.active_mask) // 32, 1
        )
        block_count = max(PRECISE_LOGIT_COUNT // width * is_precise, QUICK_BLOCK_COUNT)
        return float(self.score_simulated(block_count, rng, noise_scale).errors.mean())

    def find_noise_scale(self, bler: float, rng: np.random.Generator) -> float:
        """The smallest noise scale, from 1, at which the simulated error rate reaches `bler`."""
        low, high = 1.0, 1.0
        while high < MAX_NOISE_SCALE and self.estimate_bler(rng, high) < bler:
            low, high = high, 2 * high
        while high / low > NOISE_SCALE_STEP:
            middle = (low * high) ** 0.5
            low, high = (middle, high) if self.estimate_bler(rng, middle) < bler else (low, middle)
        return high

    def _score_tile(
        self, folded: dict[str, FoldedDetector], messages: tf.Tensor, received: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        def apply_layer(layer: keras.Layer, inputs: Any) -> Any:
            return (
                folded[layer.name].compute_logits(inputs) if layer.name in folded else layer(inputs)
            )

        logits = self._wiring.run_layers(tf.convert_to_tensor(received), apply_layer)
        return compute_reward(logits, messages), detect_errors(logits, messages)

    def _score_tiles(self, block_count: int, get_tile: Callable[[NDArray], tuple]) -> Scores:
        """Every tile has one shape, which fits the cache and compiles once."""
        size = min(TILE_LOGIT_COUNT // self.modem.settings.message_count, TILE_ROW_COUNT)
        tiles = np.arange(-(-block_count // size) * size).reshape(-1, size) % block_count
        # Results kept as small tensors would fragment the heap, by gigabytes at 12 bits.
        rewards, errors = np.empty(tiles.shape, np.float32), np.empty(tiles.shape, bool)
        # With many messages, folding the detector's weights costs more than a tile does.
        layers = self.modem.networks.receiver.layers
        folded = {
            layer.name: layer.fold_weights() for layer in layers if isinstance(layer, Subspace)
        }
        for index, rows in enumerate(tiles):
            rewards[index], errors[index] = self._score(folded, *get_tile(rows))
        return Scores(rewards.ravel()[:block_count], errors.ravel()[:block_count])
