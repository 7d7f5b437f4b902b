"""Fits the receiver to the current codebook, in closed form or by gradient descent."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from e2e_keras.core import seeds, thresholds
from e2e_keras.core.replay_buffer import ReplayBuffer
from e2e_keras.core.units import to_iq
from e2e_keras.schemes.block.training import tuning
from e2e_keras.schemes.block.training.real_rewards import RealRewardPolicy
from e2e_keras.schemes.block.training.updates import BlockUpdateLoops, LoopParameters
from e2e_keras.training.collector import BlockCollector
from e2e_keras.training.context import TrainingContext, build_cosine_decay
from e2e_keras.training.fine_tuning import fine_tune_receiver


@dataclass(frozen=True)
class ReceiverOptimizer:
    context: TrainingContext
    collector: BlockCollector
    loops: BlockUpdateLoops
    policy: RealRewardPolicy

    @property
    def uses_closed_form(self) -> bool:
        return self.policy.uses_closed_form(self.loops.modem)

    def update_closed_form(self, noise_scale: float = 1.0) -> None:
        if self.uses_closed_form:
            self.loops.modem.match_receiver(noise_scale)

    def find_noise_scale(self, bler: float) -> float:
        return self.loops.scorer.find_noise_scale(bler, self.context.create_rng("noise scale"))

    def estimate_reward(self, noise_scale: float = 1.0) -> float:
        """Log and return the mean reward on a fixed set of simulated blocks."""
        self.update_closed_form(noise_scale)
        context, rng = self.context, seeds.create_generator(self.context.settings.seed, "progress")
        scores = self.loops.scorer.score_simulated(tuning.TEST_BLOCK_COUNT, rng, noise_scale)
        context.bler = float(scores.errors.mean())
        context.scalars["reward"] = float(scores.rewards.mean())
        return context.scalars["reward"]

    def select_replay(self, exploration: float = 0.0) -> tuple[ReplayBuffer, ReplayBuffer]:
        """The real blocks that are close to the current codewords: (replay, held out)."""
        replay_buffer = self.collector.replay_buffer
        blocks = replay_buffer[self.collector.archived_count :]
        if len(blocks):
            offsets = to_iq(blocks.transmitted - self.loops.modem.codebook[blocks.messages])
            distances = np.sqrt(np.mean(offsets[:, self.context.settings.pilots :] ** 2, (1, 2)))
            blocks = blocks[distances <= max(2 * exploration, np.quantile(distances, 0.1), 1e-4)]
        replay, held_out = blocks.split_holdout()
        replay = replay if len(replay) else replay_buffer.split_holdout()[0]
        return replay, held_out.select_evenly(tuning.TEST_BLOCK_COUNT)

    def run_loop(self, replay: ReplayBuffer, real_share: float, rate_schedule: NDArray) -> None:
        noise_scale = self.find_noise_scale(tuning.FINAL_BLER)
        rate_scale = self.loops.compute_rate_scales(noise_scale)[1]
        parameters = LoopParameters(rate_schedule, 0.0, rate_scale, noise_scale, real_share)
        loss = self.loops.run_receiver_loop(replay, parameters, self.context.create_rng("receiver"))
        self.context.record_updates(rate_schedule, receiver=loss)

    def fit_receiver(self, rate_scale: float, real_share: float = 0.0) -> None:
        """Fit the receiver at `rate_scale` times the usual learning rate."""
        if not self.uses_closed_form:
            replay = self.select_replay()[0]
            for rate_schedule in rate_scale * build_cosine_decay(3, self.loops.update_count):
                self.run_loop(replay, real_share, rate_schedule)
        self.estimate_reward()

    def fine_tune_on_surrogate(self, held_out: ReplayBuffer) -> None:
        """Train on the latest surrogate, unless that is significantly worse on `held_out`."""
        networks, score = self.loops.modem.networks, partial(self._score_clipped, held_out)
        tolerance = -thresholds.RECEIVER_IMPROVEMENT_Z
        fine_tune_receiver(
            networks, [0.2], self.fit_receiver, score, held_out.call_indices, tolerance
        )

    def fine_tune_on_real_blocks(self, replay: ReplayBuffer, held_out: ReplayBuffer) -> None:
        networks, score = self.loops.modem.networks, partial(self._score_clipped, held_out)
        for real_share, rate_scale in tuning.FINE_TUNING_STAGES if len(held_out) else ():
            rate_schedules = rate_scale * build_cosine_decay(3, self.loops.update_count)
            run_loop = partial(self.run_loop, replay, real_share)
            fine_tune_receiver(networks, rate_schedules, run_loop, score, held_out.call_indices)

    def _score_clipped(self, blocks: ReplayBuffer) -> NDArray:
        """Rewards [N], clipped so that one confident error cannot dominate.

        They separate two receivers with fewer blocks than error counts would need.
        """
        rewards = self.loops.scorer.score_real(blocks).rewards if len(blocks) else np.zeros(0)
        return np.maximum(rewards, tuning.MIN_REWARD)
