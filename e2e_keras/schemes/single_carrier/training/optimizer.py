"""The updates between two batches of real frames: DDPG, and the receiver's fine-tuning."""

from dataclasses import replace

from numpy.typing import NDArray

from e2e_keras.core.replay_buffer import ReplayBuffer, estimate_significant_slope
from e2e_keras.schemes.single_carrier.training import tuning
from e2e_keras.schemes.single_carrier.training.scorer import SegmentScorer
from e2e_keras.schemes.single_carrier.training.segments import Segments, split_frames
from e2e_keras.schemes.single_carrier.training.updates import SegmentUpdateLoops
from e2e_keras.training.context import build_cosine_decay
from e2e_keras.training.fine_tuning import fine_tune_receiver


class SegmentOptimizer:
    def __init__(self, scorer: SegmentScorer) -> None:
        self.scorer, self.modem, self.context = scorer, scorer.modem, scorer.simulator.context
        self.loops = SegmentUpdateLoops(scorer.simulator)

    def run_ddpg_updates(self, loop_count: int, frames: ReplayBuffer, is_explored: bool) -> bool:
        """Run DDPG with decaying learning rates. Returns whether real rewards moved the actor.

        They may do so only if the real `frames` were explored around the current transmitter.
        """
        context, loops, create_rng = self.context, self.loops, self.context.create_rng
        centres = self.modem.encode_frames(frames.messages) if is_explored else frames.transmitted
        training, held_out = split_frames(frames, self.modem)
        offsets, held_out_offsets = split_frames(
            replace(frames, transmitted=frames.transmitted - centres), self.modem
        )
        loops.reset_critic()
        trust, has_trusted, shape = 0.0, False, (loops.update_count, loops.replay_batch_size)
        for rate_schedule in build_cosine_decay(loop_count, loops.update_count):
            # Equal generators cut the same segments from both.
            replayed = training.sample_segments(shape, create_rng("replay"))
            exploration = offsets.sample_segments(shape, create_rng("replay")).transmitted
            losses = loops.run_ddpg_loop(
                replayed, exploration, rate_schedule, trust, create_rng("learn")
            )
            context.record_updates(rate_schedule, **losses._asdict())
            context.scalars["check/trust"] = trust
            has_trusted |= bool(trust)
            if is_explored and len(held_out.messages):
                exploration = held_out_offsets.list_segments().transmitted
                trust = self._estimate_trust(held_out.list_segments(), exploration)
        return has_trusted

    def fit_receiver(self, frames: ReplayBuffer, loop_count: int, rate_scale: float) -> None:
        """Train on real `frames`, keeping only gains that held-out ones confirm."""
        training, held_out = split_frames(frames, self.modem)
        segments = (held_out if len(held_out.messages) else training).list_segments()
        stride = -(-segments.messages.size // tuning.MAX_TEST_MESSAGE_COUNT)
        test_segments = Segments._make(each[::stride] for each in segments)

        def run_loop(rate_schedule: NDArray) -> None:
            shape = (len(rate_schedule), self.modem.batch_size)
            batches = training.sample_segments(shape, self.context.create_rng("batches"))
            loss = self.loops.run_receiver_loop(batches, rate_schedule)
            self.context.record_updates(rate_schedule, receiver=loss)

        fine_tune_receiver(
            self.modem.networks,
            rate_scale * build_cosine_decay(loop_count, self.loops.update_count),
            run_loop,
            lambda: self.scorer.compute_rewards(test_segments).ravel(),
        )

    def _estimate_trust(self, held_out: Segments, exploration: NDArray) -> float:
        """The fraction, from 0 to 1, of the critic's fitted slope that `held_out` confirms."""
        scorer = self.scorer
        offset, with_slope = (
            self.loops.residual(
                [held_out.messages, held_out.transmitted, share * exploration]
            ).numpy()
            for share in (0, 1)
        )
        aligned = scorer.simulate_output(held_out.transmitted, self.context.create_rng("trust"))
        simulated = scorer.compute_rewards(held_out._replace(aligned=aligned))
        measured = scorer.compute_rewards(held_out) - simulated - offset
        return estimate_significant_slope((with_slope - offset).ravel(), measured.ravel())
