"""Decides how much the networks learn from real blocks directly, and not from the surrogate."""

from dataclasses import dataclass

import numpy as np

from e2e_keras.core import thresholds
from e2e_keras.core.replay_buffer import ReplayBuffer
from e2e_keras.schemes.block.training import tuning
from e2e_keras.schemes.block.training.modem import TrainableModem
from e2e_keras.schemes.block.training.scorer import BlockScorer
from e2e_keras.schemes.block.training.updates import BlockUpdateLoops


@dataclass
class RealRewardPolicy:
    has_model_mismatch: bool = False  # the latest real rewards were below the surrogate's
    has_trained_receiver: bool = False  # on real blocks, because of a mismatch
    has_trained_actor: bool = False  # along the critic's fitted slope

    def test_surrogate(
        self, scorer: BlockScorer, blocks: ReplayBuffer, rng: np.random.Generator
    ) -> dict[str, float]:
        """Record whether new `blocks` get lower rewards than predicted. Returns scalars to log.

        The test is one-sided: a pessimistic surrogate gives a conservative modem, which replay
        would not improve.
        """
        blocks = blocks.select_evenly(tuning.TEST_BLOCK_COUNT)
        real, simulated = scorer.compare_rewards(blocks, rng)
        threshold = (
            thresholds.REPEATED_MISMATCH_Z
            if self.has_model_mismatch
            else thresholds.MODEL_MISMATCH_Z
        )
        is_large = (simulated - real).mean() > thresholds.MIN_MISMATCH_GAP * abs(real.mean())
        self.has_model_mismatch = bool(
            is_large and blocks.compute_z_score(simulated - real) > threshold
        )
        return {
            "check/real_reward": float(real.mean()),
            "check/simulated_reward": float(simulated.mean()),
        }

    def uses_closed_form(self, modem: TrainableModem) -> bool:
        """Whether the receiver is computed from the surrogate instead of being trained."""
        return modem.is_gaussian or bool(modem.component_count and not self.has_trained_receiver)

    def select_real_share(self, modem: TrainableModem, replay: ReplayBuffer) -> float:
        """The real blocks' weight in the receiver's loss: low if they are few, as they overfit."""
        if not self.has_model_mismatch or modem.is_gaussian:
            return 0.0
        self.has_trained_receiver = True
        weight_count = modem.networks.receiver.count_params()
        return len(replay) / (len(replay) + tuning.BLOCKS_PER_WEIGHT * weight_count)

    def select_trust(
        self, loops: BlockUpdateLoops, held_out: ReplayBuffer, rng: np.random.Generator
    ) -> float:
        """The share of the critic's fitted slope that the actor ascends."""
        trust = loops.estimate_trust(held_out, rng)
        self.has_trained_actor |= bool(trust)
        return trust

    def should_fine_tune(self, modem: TrainableModem) -> bool:
        return self.has_trained_receiver or (self.has_model_mismatch and not modem.is_gaussian)
