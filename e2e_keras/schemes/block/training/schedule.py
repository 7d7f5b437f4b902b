"""The rounds of the default trainer for short blocks."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from e2e_keras.channels.link import Link
from e2e_keras.codes import Code
from e2e_keras.core.error_log import ErrorLog
from e2e_keras.core.replay_buffer import ReplayBuffer
from e2e_keras.errors import UserError
from e2e_keras.models.pair import ModemNetworks
from e2e_keras.models.power import limit_complex_power
from e2e_keras.schemes.block import link_tests
from e2e_keras.schemes.block.networks.receiver import Projection
from e2e_keras.schemes.block.surrogate.model import BlockSurrogate
from e2e_keras.schemes.block.surrogate.model_selection import fit_linear_model, select_surrogate
from e2e_keras.schemes.block.surrogate.projection import fit_projection, should_project
from e2e_keras.schemes.block.training import calibration, ddpg_round, selection, starts, tuning
from e2e_keras.schemes.block.training.modem import TrainableModem
from e2e_keras.schemes.block.training.real_rewards import RealRewardPolicy
from e2e_keras.schemes.block.training.receiver_optimizer import ReceiverOptimizer
from e2e_keras.schemes.block.training.scorer import BlockScorer
from e2e_keras.schemes.block.training.simulator import BlockSimulator
from e2e_keras.schemes.block.training.updates import BlockUpdateLoops
from e2e_keras.settings import Settings
from e2e_keras.training.collector import BlockCollector
from e2e_keras.training.context import Initialisation, TrainingContext
from e2e_keras.training.rounds import MAX_SYMBOL_COUNT, ArrayLists, Record, Round, Schedule
from e2e_keras.training.trainer import TrainingResult


class BlockBatch(NamedTuple):
    blocks: ReplayBuffer
    z_score: float = 0.0  # of the learned modem over the start, in standard errors


class BlockSchedule(Schedule[BlockBatch]):
    """A survey, DDPG rounds, a comparison with the start, and the receiver's calibration."""

    modem: TrainableModem  # these three are rebuilt for each new form of surrogate
    loops: BlockUpdateLoops
    optimizer: ReceiverOptimizer

    def __init__(
        self,
        settings: Settings,
        link: Link,
        initialisation: Initialisation,
        journal_directory: Path | None = None,
    ) -> None:
        budget = settings.budget or tuning.get_default_budget(settings)
        if budget < tuning.MIN_BUDGET:
            raise UserError(
                f"ddpg needs a budget of at least {tuning.MIN_BUDGET} blocks; got {budget}"
            )
        budget = min(budget, MAX_SYMBOL_COUNT // settings.length)
        self.settings, self.initialisation = settings, initialisation
        self.sender = link_tests.build_sender(link, settings, budget, journal_directory)
        self.context, self.collector = TrainingContext(settings), BlockCollector(self.sender)
        self.ddpg_round_count = tuning.get_ddpg_round_count(settings, budget)
        self.policy = RealRewardPolicy()
        self.projection: Projection | None = None  # of a long output
        self.start_name, self.has_kept_start = "", False
        self.start_weights: list[NDArray] = []
        self.calibration = calibration.ReceiverCalibration()
        self.error_log: ErrorLog | None = None

    @property
    def rounds(self) -> list[Round[BlockBatch]]:
        max_survey_count = tuning.MAX_SURVEY_BLOCK_COUNT * max(self.settings.message_count / 256, 1)
        survey_share = min(0.42, max_survey_count / self.training_budget)
        shares = np.linspace(survey_share, 0.76, self.ddpg_round_count + 1)[1:].tolist()
        refit, duration = self.refit_surrogate, 16 / len(shares)
        return [
            Round(0.7 * survey_share, self.send_first, self.fit_linear_model, self.load_start, 1.5),
            Round(survey_share, self.send_survey, self.identify_surrogate, self.fit_start, 6),
            *(
                Round(share, self.send_exploration, refit, partial(self.run_ddpg, index), duration)
                for index, share in enumerate(shares)
            ),
            Round(0.88, self.send_comparison, refit, self.select_modem, 2),
            Round(1.0, self.send_codewords, refit, self.finish_receiver, 3),
        ]

    @property
    def training_budget(self) -> int:
        budget = int(self.sender.metered_link.budget)
        return budget - link_tests.get_test_block_count(budget)

    @property
    def networks(self) -> ModemNetworks:
        receiver = calibration.build_final_receiver(self.modem, self.calibration, self.projection)
        return ModemNetworks(self.modem.networks.transmitter, receiver)

    def adjust_block_count(self, block_count: int) -> int:
        return block_count if block_count >= tuning.MIN_BLOCK_COUNT else 0

    def check_noise(self) -> None:
        link_tests.check_noise(self.sender)

    # Collecting blocks.

    def send_first(self, max_count: int) -> BlockBatch:
        """Send random blocks: more of them if the output is long enough to need a projection."""
        collector = self.collector
        collector.send_random_blocks(min(max_count, tuning.FIRST_BLOCK_COUNT))
        if self._needs_projection():
            total = min(max_count, tuning.PROJECTION_BLOCK_COUNT, self._get_memory_budget() // 5)
            if extra_count := self.adjust_block_count(total - len(collector.replay_buffer)):
                collector.send_random_blocks(extra_count)
        return BlockBatch(collector.replay_buffer)

    def send_survey(self, block_count: int) -> BlockBatch:
        """Send random blocks, and blocks near and on the best codes, for a surrogate of all."""
        collector, codebook, count = self.collector, self.modem.codebook, block_count // 3
        finalists = [
            limit_complex_power(code.symbols, self.settings) for code in self._rank_starts()
        ]
        collector.send_random_blocks(count)
        collector.send_messages(codebook.__getitem__, count, tuning.EXPLORATION)
        collector.send_interleaved([each.__getitem__ for each in finalists], count)
        return BlockBatch(collector.replay_buffer)

    def send_exploration(self, block_count: int) -> BlockBatch:
        if self.initialisation.is_fixed:
            return self.send_codewords(block_count)
        return self.send_codewords(block_count, ddpg_round.compute_exploration(self.optimizer))

    def send_comparison(self, block_count: int) -> BlockBatch:
        return BlockBatch(
            *selection.compare_on_link(self.optimizer, self.start_weights, block_count)
        )

    def send_codewords(self, block_count: int, exploration: float = 0.0) -> BlockBatch:
        encode = self.modem.codebook.__getitem__
        return BlockBatch(self.collector.send_messages(encode, block_count, exploration))

    # Fitting the surrogate.

    def fit_linear_model(self, batch: BlockBatch | None = None) -> None:
        collector = self.collector
        if self._needs_projection():
            received = collector.replay_buffer.received
            projection = fit_projection(
                received[: tuning.PROJECTION_BLOCK_COUNT], self.settings.length
            )
            collector.replay_buffer = replace(
                collector.replay_buffer, received=projection.apply(received)
            )
            self._set_projection(projection)
        rng, is_projected = self.context.create_rng("sketch"), self.projection is not None
        surrogate = fit_linear_model(collector.replay_buffer, self.settings.seed, rng, is_projected)
        self.set_surrogate(surrogate, is_gaussian=True, is_compiled=False)

    def identify_surrogate(self, batch: BlockBatch | None = None) -> None:
        replay_buffer, create_rng = self.collector.replay_buffer, self.context.create_rng
        surrogate = select_surrogate(replay_buffer, self.settings.seed, create_rng("identify"))
        is_gaussian = not self.policy.has_model_mismatch and surrogate.is_gaussian(
            replay_buffer.split_holdout()[0], create_rng("tails")
        )
        self.set_surrogate(surrogate, is_gaussian, is_compiled=True)
        self.infer_latents()

    def refit_surrogate(self, batch: BlockBatch | None) -> None:
        context = self.context
        if batch:
            rng = context.create_rng("test")
            context.scalars |= self.policy.test_surrogate(self.loops.scorer, batch.blocks, rng)
        precedes_last_ddpg_round = context.round_index < len(self.rounds) - 3
        if self.policy.has_model_mismatch and self.modem.is_gaussian and precedes_last_ddpg_round:
            self.identify_surrogate()  # a closed form cannot learn from real blocks, so restart
            self.fit_start()
            return
        self.modem.surrogate.refit_weights(
            self.collector.replay_buffer.split_holdout()[0], context.create_rng("refit")
        )
        self.infer_latents()

    def set_surrogate(
        self, surrogate: BlockSurrogate, is_gaussian: bool, is_compiled: bool
    ) -> None:
        """Build new networks and update loops for `surrogate`."""
        self.modem = TrainableModem(self.settings, surrogate, is_gaussian)
        scorer = BlockScorer(self.modem, BlockSimulator(surrogate), is_compiled)
        # Repeats leave most messages out of an update, which weakens a fixed code's receiver.
        repeat_count = 1 if self.initialisation.is_fixed else tuning.get_repeat_count(self.settings)
        self.loops = BlockUpdateLoops(scorer, repeat_count)
        self.optimizer = ReceiverOptimizer(self.context, self.collector, self.loops, self.policy)

    def infer_latents(self) -> None:
        if not self.modem.is_gaussian:
            blocks = self.collector.replay_buffer.split_holdout()[0]
            self.loops.simulator.infer_latents(blocks, self.context.create_rng("latents"))

    # Updating the networks.

    def load_start(self, batch: BlockBatch | None = None) -> None:
        self.start_name = self._rank_starts()[0].name
        self.context.bler = self.loops.scorer.estimate_bler(self.context.create_rng("check"))

    def fit_start(self, batch: BlockBatch | None = None) -> None:
        """Fit a receiver to the best starting code. The learned modem has to beat this one."""
        self.load_start()
        self.optimizer.fit_receiver(2.0)
        self.start_weights = self.modem.networks.get_weights()

    def run_ddpg(self, index: int, batch: BlockBatch | None) -> None:
        if self.initialisation.is_fixed:
            ddpg_round.run_receiver_updates(self.optimizer, index, self.ddpg_round_count)
        else:
            ddpg_round.run_ddpg_updates(self.optimizer, index, self.ddpg_round_count)

    def select_modem(self, batch: BlockBatch | None) -> None:
        z_score = batch.z_score if batch else 0.0
        self.has_kept_start = selection.select_best_modem(
            self.optimizer, self.start_weights, z_score
        )

    def finish_receiver(self, batch: BlockBatch | None) -> None:
        modem, optimizer = self.modem, self.optimizer
        optimizer.update_closed_form()
        replay, held_out = optimizer.select_replay()
        if not optimizer.uses_closed_form:
            optimizer.fine_tune_on_surrogate(held_out)
        # All blocks of a fixed code use the final codebook, so they help even without a mismatch.
        if self.policy.should_fine_tune(modem) or (
            self.initialisation.is_fixed and not modem.is_gaussian
        ):
            optimizer.fine_tune_on_real_blocks(replay, held_out)
        is_exact = modem.is_gaussian and not self.policy.has_model_mismatch
        self.calibration = calibration.calibrate_receiver(
            modem,
            self.loops.simulator,
            None if is_exact else held_out,
            self.context.create_rng("finish"),
        )

    def run_final_test(self, last_batch: BlockBatch | None) -> None:
        self.error_log = link_tests.run_final_test(self.networks, self.sender)
        self.context.bler = self.error_log.reported_bler if self.error_log else None

    # State and result.

    def get_state(self) -> tuple[Record, ArrayLists]:
        modem, scorer = self.modem, self.loops.scorer
        record = {
            "surrogate": modem.surrogate.get_config(),
            "form": {"is_gaussian": modem.is_gaussian, "is_compiled": scorer.is_compiled},
            "policy": asdict(self.policy),
            "start": [self.start_name, self.has_kept_start],
            "calibration": self.calibration,
        }
        return record, {
            "variable": [each.numpy() for each in self.loops.list_variables()],
            "start_weights": self.start_weights,
            "latents": list(self.loops.simulator.latents),
            "projection": list(self.projection.to_arrays()) if self.projection else [],
            "error_log": list(vars(self.error_log).values()) if self.error_log else [],
        }

    def set_state(self, record: Record, arrays: ArrayLists) -> None:
        self.policy = replace(self.policy, **record["policy"])
        surrogate = BlockSurrogate.from_config(record["surrogate"], self.settings.seed)
        self.set_surrogate(surrogate, **record["form"])
        for variable, value in zip(self.loops.list_variables(), arrays["variable"], strict=True):
            variable.assign(value)
        self.start_name, self.has_kept_start = record["start"]
        self.calibration = calibration.ReceiverCalibration(*record["calibration"])
        self.start_weights = arrays["start_weights"]
        self.loops.simulator.latents = tuple(arrays["latents"])
        if arrays["projection"]:
            self._set_projection(Projection.from_arrays(*arrays["projection"]))
        self.error_log = ErrorLog(*arrays["error_log"]) if arrays["error_log"] else None

    def get_result(self) -> TrainingResult:
        outcome = "the codebook that DDPG learned replaced it"
        if self.has_kept_start:
            outcome = "DDPG did not improve on it, so it is kept"
        remarks = [f"Training started from {self.start_name}; {outcome}."]
        policy, codebook = self.policy, self.modem.codebook
        names = ["transmitter"] * policy.has_trained_actor + [
            "receiver"
        ] * policy.has_trained_receiver
        if names and not self.has_kept_start:
            remarks.append(
                "The fitted model of the link did not match the received blocks, so the "
                f"{' and '.join(names)} also learned from those blocks directly."
            )
        critic = self.loops.agent.critic.model
        return TrainingResult(codebook, codebook, critic, remarks, self.error_log)

    def _rank_starts(self) -> list[Code]:
        return starts.rank_starts(
            self.loops.scorer, self.collector.replay_buffer, self.initialisation
        )

    def _needs_projection(self) -> bool:
        link = self.sender.metered_link  # a fifth of the budget precedes `identify_surrogate`
        return should_project(link.spec.sample_count, self.settings.length, int(link.budget) // 5)

    def _get_memory_budget(self) -> int:
        link = self.sender.metered_link
        return int(min(link.budget, tuning.MAX_SAMPLE_COUNT // link.spec.sample_count))

    def _set_projection(self, projection: Projection) -> None:
        self.projection, self.collector.preprocess_output = projection, projection.apply
        self.sender.metered_link.budget = self._get_memory_budget()
