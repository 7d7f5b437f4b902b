"""The training loop of the reference trainers, which send fresh blocks at every step."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from e2e_keras.backend import keras, tf
from e2e_keras.channels.link import Link, SimulatedLink
from e2e_keras.core import seeds
from e2e_keras.core.error_log import ErrorLog
from e2e_keras.core.units import Blocks, from_iq, to_iq
from e2e_keras.errors import LinkError, UserError
from e2e_keras.models.codebook import compute_codebook, draw_random_symbols
from e2e_keras.models.learner import Learner
from e2e_keras.models.pair import ModemNetworks
from e2e_keras.models.power import limit_power
from e2e_keras.models.rewards import detect_errors
from e2e_keras.runtime.xla import compile_xla, require_finite, sum_steps
from e2e_keras.schemes.block import link_tests
from e2e_keras.schemes.block.networks.receiver import Scaling
from e2e_keras.settings import Settings
from e2e_keras.training.sender import BLOCKS_PER_SNR
from e2e_keras.training.trainer import Progress, State, Trainer, TrainingResult

FIRST_BLOCK_COUNT = (
    256  # sent before training, to measure the length and scale of the link's output
)
TEST_KEYS = ("test_flips", "test_confidence", "test_calls")  # of the error log in a checkpoint

Tensors = Sequence[tf.Tensor]


class SteppedTrainer(Trainer):
    """Spends the budget in equal steps, and runs each round of them as one XLA loop."""

    scalars: tuple[str, ...]  # the names of what `run_step` returns after the error rate
    steps_per_round: int
    transmitter: Learner
    receiver: Learner
    critic: keras.Model | None = None
    error_log: ErrorLog | None = None  # of the final test

    def __init__(self, settings: Settings, link: Link) -> None:
        """No journal is kept: a resumed run sends the blocks since its checkpoint again."""
        self.settings, self.link = settings, link
        self.budget = self.get_default_budget() if settings.budget is None else settings.budget
        self.sender = link_tests.build_sender(link, settings, self.budget)
        self.metered_link = self.sender.metered_link
        training_blocks = self.budget - link_tests.get_test_block_count(self.budget)
        self.step_count = (training_blocks - FIRST_BLOCK_COUNT) // self.blocks_per_step
        if self.step_count < 1:
            min_budget = link_tests.compute_total_budget(FIRST_BLOCK_COUNT + self.blocks_per_step)
            raise UserError(
                f"the {settings.trainer} trainer needs a budget of at least {min_budget:,} blocks; "
                f"got {self.budget:,}"
            )
        self.completed_step_count = 0
        self._seed = tf.constant(seeds.derive_seed(settings.seed, "steps"))
        self._scaling: Scaling | None = None

    @property
    @abstractmethod
    def blocks_per_step(self) -> int: ...

    @abstractmethod
    def get_default_budget(self) -> int: ...

    @abstractmethod
    def build_networks(self, length: int, scaling: Scaling) -> None:
        """Make the learners, for a link that returns `length` samples per block."""

    @abstractmethod
    def run_step(self, seed: tf.Tensor) -> Tensors:
        """One step on a simulated link. Returns the block error rate, then the `scalars`."""

    def list_variables(self) -> list[keras.Variable]:
        """Everything that a step changes."""
        return [*list_learner_variables(self.transmitter), *list_learner_variables(self.receiver)]

    @property
    def is_finished(self) -> bool:
        return self.completed_step_count >= self.step_count

    @property
    def networks(self) -> ModemNetworks:
        return ModemNetworks(self.transmitter.model, self.receiver.model)

    def run_round(self) -> Progress:
        if self._scaling is None:
            self._measure_output()
        count = min(self.steps_per_round, self.step_count - self.completed_step_count)
        means = self.run_steps(self.completed_step_count, count) / count
        self.completed_step_count += count
        require_finite(self.completed_step_count, means, *self.networks.get_weights())
        bler, *values = means.tolist()
        if self.is_finished:
            self.error_log = link_tests.run_final_test(self.networks, self.sender)
            bler = self.error_log.reported_bler if self.error_log else None
        return Progress(
            self.completed_step_count / self.step_count,
            self.completed_step_count,
            self.metered_link.blocks_sent,
            bler,
            dict(zip(self.scalars, values, strict=True)),
        )

    def run_steps(self, first: int, count: int) -> NDArray:
        """The sum of what `count` steps return."""
        totals = self._loop(tf.constant(first), tf.constant(count)).numpy()
        self.metered_link.count_blocks(count * self.blocks_per_step)
        return totals

    def get_state(self) -> State:
        assert self._scaling is not None
        test_arrays = vars(self.error_log).values() if self.error_log else ()
        return (
            dict(zip(TEST_KEYS, test_arrays, strict=False))
            | {
                "counts": np.array([self.completed_step_count, self.metered_link.blocks_sent]),
                "received_length": np.array(self.receiver.model.input_shape[1]),
                "offset": np.array(self._scaling.offset),
                "scale": np.array(self._scaling.scale),
            }
            | {
                f"variable_{index}": each.numpy()
                for index, each in enumerate(self.list_variables())
            }
        )

    def set_state(self, state: State) -> None:
        self.completed_step_count, self.metered_link.blocks_sent = state["counts"].tolist()
        test_arrays = [state[key] for key in TEST_KEYS if key in state]
        self.error_log = ErrorLog(*test_arrays) if test_arrays else None
        if self._scaling is None:
            self._scaling = Scaling(complex(state["offset"]), float(state["scale"]))
            self.build_networks(int(state["received_length"]), self._scaling)
        for index, variable in enumerate(self.list_variables()):
            variable.assign(state[f"variable_{index}"])

    def get_result(self) -> TrainingResult:
        codebook = compute_codebook(self.transmitter.model, self.settings.bits)
        return TrainingResult(codebook, codebook, self.critic, error_log=self.error_log)

    def derive_seed(self, step: tf.Tensor) -> tf.Tensor:
        return tf.random.fold_in(self._seed, step)

    def sample_messages(self, count: int, seed: tf.Tensor) -> tf.Tensor:
        return tf.random.stateless_uniform([count], seed, 0, self.settings.message_count, tf.int32)

    def simulate_link(self, blocks: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """[blocks_per_step, L, 2] through a simulated link, drawing SNRs as the sender does."""
        link = self.link
        assert isinstance(link, SimulatedLink)
        low, high = self.settings.snr_range
        if low == high:
            return link.apply(blocks, tf.constant(low, tf.float32), seed)
        size = math.gcd(self.blocks_per_step, BLOCKS_PER_SNR)
        groups = tf.reshape(blocks, (-1, size, *blocks.shape[1:]))
        keys = tf.random.split(seed, groups.shape[0] + 1)
        snrs = tf.random.stateless_uniform(groups.shape[:1], keys[0], low, high)
        received = tf.map_fn(
            lambda group: link.apply(*group),
            (groups, snrs, keys[1:]),
            fn_output_signature="float32",
        )
        return tf.reshape(received, (self.blocks_per_step, -1, 2))

    def _measure_output(self) -> None:
        symbols = draw_random_symbols(self.settings, "first blocks")
        blocks = limit_power(
            to_iq(np.resize(symbols, (FIRST_BLOCK_COUNT, self.settings.uses))), self.settings
        )
        link_tests.check_noise(self.sender)  # charged to the final test's blocks
        received = self._send_blocks(from_iq(blocks))
        self._scaling = Scaling.from_received(received)
        self.build_networks(received.shape[1], self._scaling)

    def _send_blocks(self, blocks: Blocks) -> Blocks:
        received = self.sender.exchange_blocks(blocks)[1]
        # A resumed run has no earlier output to compare this one with.
        if self._scaling and received.shape[1] != (length := self.receiver.model.input_shape[1]):
            raise LinkError(
                f"the link returned {received.shape[1]} samples per block; expected {length}"
            )
        return received

    @cached_property
    def _loop(self) -> Callable:
        def run_loop(first: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
            result_count = 1 + len(self.scalars)
            return sum_steps(
                lambda index: self.run_step(self.derive_seed(first + index)), count, result_count
            )

        return compile_xla(run_loop)


class ModelFreeTrainer(SteppedTrainer):
    """A step selects actions, sends them and updates the networks, from the link's output alone."""

    @abstractmethod
    def select_actions(self, seed: tf.Tensor) -> tuple[tf.Tensor, Tensors]:
        """The blocks to send, [blocks_per_step, L, 2], and the tensors that the update needs."""

    @abstractmethod
    def update_networks(self, step_context: Tensors, received: tf.Tensor) -> Tensors:
        """Update from the link's output [blocks_per_step, L', 2]. Returns as `run_step` does."""

    def run_step(self, seed: tf.Tensor) -> Tensors:
        act_seed, link_seed = tf.unstack(tf.random.split(seed))
        blocks, step_context = self.select_actions(act_seed)
        return self.update_networks(step_context, self.simulate_link(blocks, link_seed))

    def run_steps(self, first: int, count: int) -> NDArray:
        if self.link.is_differentiable:
            return super().run_steps(first, count)
        select_actions, update_networks = self._phases
        totals = np.zeros(1 + len(self.scalars))
        for step in range(first, first + count):
            blocks, step_context = select_actions(tf.constant(step))
            blocks = from_iq(blocks)
            require_finite(step, totals, blocks)  # never pass NaN to a user's link
            totals += update_networks(step_context, to_iq(self._send_blocks(blocks))).numpy()
        return totals

    @cached_property
    def _phases(self) -> tuple[Callable, Callable]:
        return (
            compile_xla(lambda step: self.select_actions(self.derive_seed(step))),
            compile_xla(
                lambda step_context, received: tf.stack(
                    self.update_networks(step_context, received)
                )
            ),
        )


def build_annealed_learner(model: keras.Model, rate: float, updates: int) -> Learner:
    """Adam, with a rate that falls to zero on a cosine over `updates`."""
    return Learner.create_adam(model, keras.optimizers.schedules.CosineDecay(rate, updates))


def estimate_codeword_spacing(settings: Settings) -> float:
    """Roughly the distance per use between neighbouring codewords: the scale of exploration."""
    return min(0.85 * 2 ** (-settings.bits / (2 * settings.uses)), 0.7)


def list_learner_variables(learner: Learner) -> list[keras.Variable]:
    return [*learner.model.weights, *learner.optimizer.variables]


def compute_bler(logits: tf.Tensor, messages: tf.Tensor) -> tf.Tensor:
    """The BLER of `logits` [batch, M]. A tie counts as an error."""
    return tf.reduce_mean(tf.cast(detect_errors(logits, messages), tf.float32))
