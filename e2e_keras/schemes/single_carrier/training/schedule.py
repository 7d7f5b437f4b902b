"""The rounds of the default trainer for single-carrier frames."""

import math
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from e2e_keras.channels.link import Link
from e2e_keras.channels.metered import MeteredLink
from e2e_keras.channels.repeated_noise import check_frame_noise
from e2e_keras.core.gmi_log import GmiLog
from e2e_keras.core.replay_buffer import ReplayBuffer
from e2e_keras.core.statistics import MeanEstimate, estimate_mean
from e2e_keras.errors import UserError
from e2e_keras.models.pair import ModemNetworks
from e2e_keras.models.quantiser import Quantiser
from e2e_keras.schemes.single_carrier.networks.profile import ChannelProfile
from e2e_keras.schemes.single_carrier.networks.transmitter import sample_frames
from e2e_keras.schemes.single_carrier.surrogate.model import FrameLatents
from e2e_keras.schemes.single_carrier.surrogate.sounding import (
    count_branches,
    estimate_channel_profile,
)
from e2e_keras.schemes.single_carrier.training import starts, tuning
from e2e_keras.schemes.single_carrier.training.modem import SegmentModem
from e2e_keras.schemes.single_carrier.training.optimizer import SegmentOptimizer
from e2e_keras.schemes.single_carrier.training.rollback import RollbackPoint
from e2e_keras.schemes.single_carrier.training.scorer import SegmentScorer
from e2e_keras.schemes.single_carrier.training.simulator import SegmentSimulator
from e2e_keras.settings import Settings
from e2e_keras.training.collector import BlockCollector
from e2e_keras.training.context import Initialisation, TrainingContext
from e2e_keras.training.rounds import MAX_SYMBOL_COUNT, ArrayLists, Record, Round, Schedule
from e2e_keras.training.sender import TrainingSender
from e2e_keras.training.trainer import TrainingResult

MIN_BATCH = tuning.MIN_BATCH_FRAME_COUNT


class FrameBatch(NamedTuple):
    frames: ReplayBuffer
    reward: MeanEstimate | None = None  # of a message in nats, on frames without exploration
    init_reward: MeanEstimate | None = None  # the same for the modem of `--init`


class SingleCarrierSchedule(Schedule[FrameBatch]):
    """A survey, DDPG rounds, a comparison, and the receiver's fine-tuning on real frames."""

    modem: SegmentModem  # these four are built after the survey
    simulator: SegmentSimulator
    scorer: SegmentScorer
    optimizer: SegmentOptimizer

    def __init__(
        self,
        settings: Settings,
        link: Link,
        initialisation: Initialisation,
        journal_directory: Path | None = None,
    ) -> None:
        budget = settings.budget or tuning.get_default_budget(settings)
        if budget < (min_budget := tuning.get_min_budget(settings)):
            raise UserError(
                f"frames of this size need a budget of at least {min_budget:,} frames; got {budget}"
            )
        self.budget = min(budget, max(MAX_SYMBOL_COUNT // settings.length, min_budget))
        self.settings, self.initialisation = settings, initialisation
        self.link, self.metered_link = link, MeteredLink(link, budget=self.budget)
        sender = TrainingSender(
            self.metered_link,
            settings,
            journal_directory,
            lambda spec: count_branches(spec.output_shape, settings.length),
        )
        self.context, self.collector = TrainingContext(settings), BlockCollector(sender)
        self.rollback_point = RollbackPoint()
        self.start_name, self.has_trained_actor = "", False  # the latter on real rewards
        self.test_remarks: list[str] = []
        self.gmi_log: GmiLog | None = None

    @property
    def rounds(self) -> list[Round[FrameBatch]]:
        shares = np.linspace(tuning.SURVEY_SHARE, tuning.DDPG_SHARE, tuning.DDPG_ROUND_COUNT + 1)
        first = Round(shares[0], self.send_survey, self.identify_surrogate, self.select_start, 6)
        last = Round(1.0, self.measure_modem, lambda batch: None, self.finish_receiver, 1)
        if self.initialisation.is_fixed:
            return [first, last]
        refit = self.refit_surrogate
        return [
            first,
            *(
                Round(share, partial(self.send_exploration, i), refit, partial(self.run_ddpg, i), 1)
                for i, share in enumerate(shares[1:])
            ),
            Round(tuning.COMPARISON_SHARE, self.send_comparison, refit, self.select_modem, 0.5),
            last,
        ]

    @property
    def training_budget(self) -> int:
        return self.budget - tuning.get_test_frame_count(self.settings, self.budget)

    @property
    def networks(self) -> ModemNetworks:
        return self.modem.get_frame_networks()

    def adjust_block_count(self, block_count: int) -> int:
        """A round sends up to two batches, if the budget allows."""
        remaining_count = self.training_budget - self.metered_link.blocks_sent
        return max(block_count, MIN_BATCH) if remaining_count >= 2 * MIN_BATCH else 0

    def check_noise(self) -> None:
        if not self.link.independent_blocks:
            check_frame_noise(self.collector.sender.send_noise_check, self.settings.length)

    # Collecting frames.

    def send_survey(self, frame_count: int) -> FrameBatch:
        return FrameBatch(self.collector.send_random_blocks(frame_count))

    def send_exploration(self, index: int, frame_count: int) -> FrameBatch:
        measured = self.measure_modem(max(frame_count // tuning.MEASUREMENT_DIVISOR, MIN_BATCH))
        count = max(frame_count - len(measured.frames), MIN_BATCH)
        encode, exploration = self.modem.encode_frames, tuning.get_exploration(index)
        return measured._replace(frames=self.collector.send_messages(encode, count, exploration))

    def send_comparison(self, frame_count: int) -> FrameBatch:
        """Measure the learned modem and the unchanged one of `--init`, on half the frames each."""
        networks = self.modem.networks
        if not (weights := starts.get_compatible_weights(self.initialisation.networks, networks)):
            return self.measure_modem(frame_count)
        learned_weights = networks.get_weights()
        networks.set_weights(weights)
        earlier = self.measure_modem(max(frame_count // 2, MIN_BATCH))
        networks.set_weights(learned_weights)
        learned = self.measure_modem(max(frame_count - len(earlier.frames), MIN_BATCH))
        return learned._replace(init_reward=earlier.reward)

    def measure_modem(self, frame_count: int, snr_db: float | None = None) -> FrameBatch:
        """Send frames without exploration, and score them before anything is trained on them."""
        call_sizes = [1] * frame_count if frame_count < 4 else []  # the error needs several calls
        frames = self.collector.send_messages(
            self.modem.encode_frames, frame_count, snr_db=snr_db, call_sizes=call_sizes
        )
        rewards = -math.log(2) * self.modem.compute_bit_losses(frames).sum(2).mean(1)
        reward = estimate_mean(rewards, frames.call_indices)
        gmi = self._convert_to_gmi(reward.value)
        margin = self._convert_to_gmi(reward.value + reward.margin) - gmi
        self.context.scalars |= {"gmi/real": gmi, "check/gmi_margin": margin}
        return FrameBatch(frames, reward)

    # Fitting the surrogate.

    def identify_surrogate(self, batch: FrameBatch | None = None) -> None:
        frames, settings = self.collector.replay_buffer, self.settings
        output_shape = self.metered_link.spec.output_shape
        profile = estimate_channel_profile(
            frames.transmitted,
            frames.received,
            output_shape,
            settings.pilots,
            settings.is_pulse_shaped,
        )
        samples = (frames.received - complex(*profile.offset)) / profile.scale
        self._build_models(
            profile, Quantiser.detect_levels(samples.astype(np.complex64).view(np.float32))
        )
        self.simulator.initialise_surrogate(frames)

    def refit_surrogate(self, batch: FrameBatch | None) -> None:
        if batch:
            frames = self.collector.replay_buffer
            self.simulator.fit_surrogate(frames, batch.frames, tuning.REFIT_LOOP_COUNT)

    # Updating the networks.

    def select_start(self, batch: FrameBatch | None = None) -> None:
        """Run a trial of DDPG on each of the best starts, since a precoder can reorder them."""
        if code := self.initialisation.code:
            starts.load_constellation(self.scorer, code.symbols)
            self.start_name = code.name
            return
        networks, frames, trials = self.modem.networks, self.collector.replay_buffer, []
        finalists = starts.select_finalists(self.scorer, self.initialisation.networks)
        for name, weights in finalists.items():
            networks.set_weights(weights)
            self.optimizer.run_ddpg_updates(tuning.TRIAL_LOOP_COUNT, frames, is_explored=False)
            trials.append((self.scorer.estimate_reward(), name, networks.get_weights()))
        _, self.start_name, weights = max(trials, key=lambda each: each[0])
        networks.set_weights(weights)
        self._calibrate_and_log()

    def run_ddpg(self, index: int, batch: FrameBatch | None) -> None:
        frames, reward, _ = batch or FrameBatch(self.collector.replay_buffer)
        is_rolled_back = self.rollback_point.restore_if_better(self.scorer, reward)
        is_last = index == tuning.DDPG_ROUND_COUNT - 1
        self.has_trained_actor |= self.optimizer.run_ddpg_updates(
            tuning.LAST_ROUND_LOOP_COUNT if is_last else tuning.ROUND_LOOP_COUNT,
            frames,
            is_explored=bool(batch) and not is_rolled_back,
        )
        self._calibrate_and_log()

    def select_modem(self, batch: FrameBatch | None) -> None:
        """The modem of `--init` stays, unless real frames show that the learned one is better."""
        _, reward, init_reward = batch or FrameBatch(self.collector.replay_buffer)
        if reward and init_reward and not reward.is_above(init_reward, 1):
            networks = self.modem.networks
            networks.set_weights(
                starts.get_compatible_weights(self.initialisation.networks, networks)
            )
            self.start_name = f"{starts.INIT_NAME}, whose transmitter was kept"
        else:
            self.rollback_point.restore_if_better(self.scorer, reward)

    def finish_receiver(self, batch: FrameBatch | None) -> None:
        loop_count, rate_scale = tuning.FINE_TUNING_LOOP_COUNT, tuning.FINE_TUNING_RATE_SCALE
        if self.initialisation.is_fixed:  # a baseline gets the updates of the DDPG rounds too
            loop_count += tuning.TRIAL_LOOP_COUNT + tuning.LAST_ROUND_LOOP_COUNT
            loop_count += (tuning.DDPG_ROUND_COUNT - 1) * tuning.ROUND_LOOP_COUNT
            rate_scale = 1.0
        if batch:
            self.optimizer.fit_receiver(batch.frames, loop_count, rate_scale)

    def run_final_test(self, last_batch: FrameBatch | None) -> None:
        settings, scalars = self.settings, self.context.scalars
        if (frame_count := self.budget - self.metered_link.blocks_sent) < MIN_BATCH:
            return
        frames = self.measure_modem(frame_count, settings.middle_snr_db).frames
        self.test_remarks = [
            f"At the end of training, {frame_count:,} test frames had a GMI of "
            f"{scalars['gmi/real']:.3f} ± {scalars['check/gmi_margin']:.3f} bits per use."
        ]
        low, high = settings.snr_range
        if last_batch and (low == high or not self.link.takes_snr):
            # The same transmitter sent them at the same SNR, and the receiver changed little.
            frames = last_batch.frames + frames
        self.gmi_log = GmiLog.from_losses(
            self.modem.compute_bit_losses(frames), frames.call_indices, settings.uses
        )

    # State and result.

    def get_state(self) -> tuple[Record, ArrayLists]:
        quantiser = self.simulator.surrogate.quantiser
        record = {
            "profile": asdict(self.modem.profile),
            "levels": quantiser and quantiser.levels,
            "rollback_reward": self.rollback_point.reward,
            "remarks": [self.start_name, self.has_trained_actor, self.test_remarks],
            "gmi_log": self.gmi_log,
        }
        return record, {
            "variable": [each.numpy() for each in self.optimizer.loops.list_variables()],
            "rollback_weights": self.rollback_point.weights,
            "latents": list(self.simulator.latents),
        }

    def set_state(self, record: Record, arrays: ArrayLists) -> None:
        self._build_models(
            ChannelProfile(**record["profile"]), Quantiser.from_levels(record["levels"])
        )
        variables = self.optimizer.loops.list_variables()
        for variable, value in zip(variables, arrays["variable"], strict=True):
            variable.assign(value)
        self.simulator.latents = FrameLatents(*arrays["latents"])
        reward = record["rollback_reward"] and MeanEstimate(*record["rollback_reward"])
        self.rollback_point = RollbackPoint(arrays["rollback_weights"], reward)
        self.start_name, self.has_trained_actor, self.test_remarks = record["remarks"]
        self.gmi_log = record["gmi_log"] and GmiLog(*record["gmi_log"])

    def get_result(self) -> TrainingResult:
        remarks = [f"Training started from {self.start_name}."]
        if self.has_trained_actor:
            remarks.append(
                "The fitted model of the link did not match the received frames, so the "
                "transmitter also learned from those frames directly."
            )
        return TrainingResult(
            sample_frames(self.networks.transmitter),
            critic=self.optimizer.loops.agent.critic.model,
            remarks=remarks + self.test_remarks,
            gmi_log=self.gmi_log,
        )

    def _build_models(self, profile: ChannelProfile, quantiser: Quantiser | None) -> None:
        self.modem = SegmentModem(self.settings, profile)
        self.simulator = SegmentSimulator(self.context, self.modem, quantiser)
        self.scorer = SegmentScorer(self.simulator)
        self.optimizer = SegmentOptimizer(self.scorer)

    def _calibrate_and_log(self) -> None:
        self.modem.calibrate_power()
        reward = self.scorer.estimate_reward()
        self.context.scalars |= {"reward": reward, "gmi/simulated": self._convert_to_gmi(reward)}

    def _convert_to_gmi(self, reward: float) -> float:
        """Bits per use, including all overhead, from a message's mean reward in nats."""
        settings = self.settings
        use_count = settings.length * self.link.compute_overhead(settings.length)
        return (settings.bits + reward / math.log(2)) * settings.frame / use_count
