"""The compiled loops for short blocks: many DDPG steps on simulated and replayed blocks."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from e2e_keras.backend import keras, tf
from e2e_keras.core.replay_buffer import ReplayBuffer, estimate_significant_slope
from e2e_keras.core.units import Messages, to_iq
from e2e_keras.models.learner import Learner
from e2e_keras.models.pair import find_layer
from e2e_keras.models.rewards import compute_reward
from e2e_keras.runtime.xla import compile_xla, sum_steps
from e2e_keras.schemes.block.networks.critic import BlockCriticInputs, Residual, build_critic
from e2e_keras.schemes.block.networks.receiver import BLOCK_UNITS
from e2e_keras.schemes.block.training import tuning
from e2e_keras.schemes.block.training.scorer import BlockScorer
from e2e_keras.training.ddpg import Agent, LabelledBatch, Losses, Transitions

LINEAR_GAIN = 2**0.5  # of a link that only adds weak noise, after standardisation


class LoopParameters(NamedTuple):
    rate_schedule: NDArray  # [updates]: multiplies both learning rates, step by step
    actor_scale: float = 0.0  # multiplies the actor's learning rate
    receiver_scale: float = 1.0
    noise_scale: float = 1.0
    real_share: float = 0.0  # of the receiver's loss, that replayed real blocks give
    trust: float = 0.0  # the share of the critic's fitted slope that the actor ascends
    trust_radius: float = 1e3  # per axis: how far the actor may move in one round


class BlockUpdateLoops:
    """An update simulates each of its codewords `repeat_count` times, with different noise.

    Without `uses_surrogate`, the critic is only its fitted residual.
    """

    def __init__(self, scorer: BlockScorer, repeat_count: int, uses_surrogate: bool = True) -> None:
        self.scorer, self.modem, self.simulator = scorer, scorer.modem, scorer.simulator
        self.repeat_count, self.uses_surrogate = repeat_count, uses_surrogate
        modem, shape = self.modem, self.modem.surrogate.shape
        cost = len(shape.live) * (shape.rank + 1) + 40 + BLOCK_UNITS * (not modem.is_gaussian)
        cost += 100 * modem.component_count  # an exponential costs many multiply-adds
        count = tuning.LOOP_COST // (modem.settings.message_count * cost)
        self.update_count = int(np.clip(count, tuning.MIN_UPDATE_COUNT, tuning.MAX_UPDATE_COUNT))
        # Behind a quantiser the critic's slope is noisier, so DDPG takes more and larger steps.
        self.step_multiplier = 2 if shape.quantiser else 1
        is_small = modem.settings.message_count <= tuning.SMALL_ALPHABET
        self.batch_size = tuning.BATCH_SIZE // (2 if is_small and len(shape.live) > 2 else 1)
        # Each real block costs three passes of the receiver, which is slow with many messages.
        uses_full_replay_batch = is_small and not modem.is_gaussian
        self.replay_batch_size = tuning.REPLAY_BATCH_SIZE // (1 if uses_full_replay_batch else 2)
        self._trust_centre: list[NDArray] = []

    @cached_property
    def agent(self) -> Agent:
        transmitter, receiver = self.modem.networks
        parts = (self.simulator.network, receiver, self.uses_surrogate)
        critic, target_critic = build_critic(*parts), build_critic(*parts)
        return Agent(
            Learner.create_adam(transmitter, tuning.ACTOR_RATE),
            Learner.create_adam(
                critic, tuning.CRITIC_RATE, find_layer(critic, Residual).trainable_weights
            ),
            Learner.create_adam(receiver, tuning.RECEIVER_RATE),
            keras.models.clone_model(transmitter),
            target_critic,
            compute_reward,
        )

    def list_variables(self) -> list[keras.Variable]:
        """Everything that training changes."""
        return [*self.modem.surrogate.network.weights, *self.agent.list_variables(Residual)]

    def compute_rate_scales(self, noise_scale: float) -> tuple[float, float]:
        """Factors of up to 1 for the actor's and the receiver's learning rates.

        If the noise is weak, codewords lie close together and the steps must shrink in proportion.
        If the link amplifies small changes, the actor's steps shrink further, so that the receiver
        can track it.
        """
        modem = self.modem
        deviation, gain = modem.surrogate.measure_sensitivity(
            modem.codebook, np.random.default_rng(0)
        )
        scale = min(deviation * noise_scale / tuning.NOMINAL_DEVIATION, 1.0)
        return scale / max(gain / LINEAR_GAIN, 1.0), scale

    def reset_critic(self) -> None:
        """Centre the critic's fitted slopes and the trust region on the current codebook."""
        residual = find_layer(self.agent.critic.model, Residual)
        residual.anchor.assign(to_iq(self.modem.codebook))
        residual.slope.assign(tf.zeros_like(residual.slope))
        self.agent.update_targets(1.0)
        self._trust_centre = self.agent.actor.model.get_weights()

    def estimate_trust(self, held_out: ReplayBuffer, rng: np.random.Generator) -> float:
        """The fraction of the critic's fitted slope, 0 to 1, that held-out blocks confirm."""
        if len(held_out) < 2:
            return 0.0
        residual = find_layer(self.agent.critic.model, Residual)
        offset, with_slope = (
            residual(
                [held_out.messages, to_iq(held_out.transmitted), np.array([trust], np.float32)]
            )
            for trust in (0, 1)
        )
        real, simulated = self.scorer.compare_rewards(held_out, rng)
        measured = real - self.uses_surrogate * simulated - offset.numpy()
        return estimate_significant_slope(
            (with_slope - offset).numpy(), measured, held_out.call_indices
        )

    def run_ddpg_loop(
        self, replay: ReplayBuffer, parameters: LoopParameters, rng: np.random.Generator
    ) -> Losses:
        """Returns the mean losses."""
        totals = self._ddpg_loop(*self._sample_inputs(replay, parameters, rng), self._trust_centre)
        return Losses(*(totals.numpy() / len(parameters.rate_schedule)).tolist())

    def run_receiver_loop(
        self, replay: ReplayBuffer, parameters: LoopParameters, rng: np.random.Generator
    ) -> float:
        """Update only the receiver. Returns its mean loss."""
        totals = self._receiver_loop(*self._sample_inputs(replay, parameters, rng))
        return float(totals[0]) / len(parameters.rate_schedule)

    def _sample_inputs(
        self, replay: ReplayBuffer, parameters: LoopParameters, rng: np.random.Generator
    ) -> tuple:
        """For each update: real blocks, and messages with their rows in a pool of latents.

        They come from NumPy: XLA's random numbers are slow to compile and to run on a CPU.
        """
        update_count, batch_size = len(parameters.rate_schedule), self.replay_batch_size

        def sample_messages(size: int) -> Messages:
            """Permutations of all messages, since uneven counts add noise to the gradient."""
            alphabet = np.arange(self.modem.settings.message_count, dtype=np.int32)
            cycles = np.tile(alphabet, (-(-update_count * size // len(alphabet)), 1))
            return np.resize(rng.permuted(cycles, axis=1), (update_count, size))

        real = replay[rng.integers(len(replay), size=(update_count, batch_size))]
        next_messages = sample_messages(batch_size)
        replayed = (real.messages, to_iq(real.transmitted), to_iq(real.received), next_messages)
        pool_size = self.modem.surrogate.max_block_count
        pool = self.simulator.sample_latents(pool_size, rng, parameters.noise_scale)
        rows = rng.integers(pool_size, size=(update_count, self.batch_size), dtype=np.int32)
        tensors = LoopParameters(*(tf.constant(each, tf.float32) for each in parameters))
        return (
            replayed,
            (sample_messages(self.batch_size // self.repeat_count), rows, pool),
            tensors,
        )

    def _prepare_update(
        self, index: tf.Tensor, real: tuple, simulated: tuple, parameters: LoopParameters
    ) -> tuple[tf.Tensor, BlockCriticInputs, LabelledBatch | None]:
        """Set the receiver's rate, and return states, their latents and its real blocks."""
        scale = parameters.receiver_scale * parameters.rate_schedule[index]
        self.agent.receiver.optimizer.learning_rate = tuning.RECEIVER_RATE * scale
        states, rows, pool = simulated
        draws = BlockCriticInputs(*(tf.gather(each, rows[index]) for each in pool))
        draws = draws._replace(trust=tf.fill(states.shape[1:], parameters.trust))
        labelled = LabelledBatch(real[0][index], real[2][index], parameters.real_share)
        return states[index], draws, None if self.modem.is_gaussian else labelled

    @cached_property
    def _ddpg_loop(self) -> Callable:
        agent = self.agent

        def run_loop(
            real: tuple, simulated: tuple, parameters: LoopParameters, centres: list
        ) -> tf.Tensor:
            def run_update(index: tf.Tensor) -> Losses:
                scale = parameters.actor_scale * parameters.rate_schedule[index]
                agent.actor.optimizer.learning_rate = tuning.ACTOR_RATE * scale
                states, draws, labelled = self._prepare_update(index, real, simulated, parameters)
                messages, actions, received, next_messages = (each[index] for each in real)
                rewards = agent.reward(agent.receiver.model(received), messages)
                # Real blocks have the true noise level and the whole slope.
                count, ones = messages.shape[0], tf.ones(messages.shape)
                real_draws = BlockCriticInputs(draws.z[:count], draws.noise[:count], ones, ones)
                replayed = Transitions(messages, actions, rewards, next_messages, real_draws)
                losses = agent.update_networks(replayed, states, labelled, draws)
                radius = parameters.trust_radius
                for weight, centre in zip(agent.actor.model.weights, centres, strict=True):
                    weight.assign(tf.clip_by_value(weight, centre - radius, centre + radius))
                return losses

            return sum_steps(run_update, parameters.rate_schedule.shape[0], len(Losses._fields))

        return compile_xla(run_loop)

    @cached_property
    def _receiver_loop(self) -> Callable:
        agent = self.agent

        def run_loop(real: tuple, simulated: tuple, parameters: LoopParameters) -> tf.Tensor:
            def run_update(index: tf.Tensor) -> list[tf.Tensor]:
                states, draws, labelled = self._prepare_update(index, real, simulated, parameters)
                received = self.simulator.simulate_output(agent.actor.model(states), draws)
                messages = tf.tile(states, [self.repeat_count])
                batches = [LabelledBatch(messages, received, 1 - parameters.real_share)]
                return [agent.train_receiver([*batches, labelled] if labelled else batches)]

            return sum_steps(run_update, parameters.rate_schedule.shape[0], 1)

        return compile_xla(run_loop)
