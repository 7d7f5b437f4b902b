"""The compiled loops for frames: many DDPG steps on simulated and replayed segments."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from e2e_keras.backend import keras, tf
from e2e_keras.core.units import Floats
from e2e_keras.models.learner import Learner
from e2e_keras.models.pair import find_layer
from e2e_keras.models.rewards import compute_bit_reward
from e2e_keras.runtime.xla import compile_xla, sum_steps
from e2e_keras.schemes.single_carrier.networks.critic import (
    FrameCriticInputs,
    FrameResidual,
    build_critic,
)
from e2e_keras.schemes.single_carrier.training import tuning
from e2e_keras.schemes.single_carrier.training.segments import Segments
from e2e_keras.schemes.single_carrier.training.simulator import SegmentSimulator
from e2e_keras.training.ddpg import Agent, LabelledBatch, Losses, Transitions


class SegmentUpdateLoops:
    def __init__(self, simulator: SegmentSimulator) -> None:
        self.simulator, self.modem = simulator, simulator.modem
        settings, (transmitter, receiver) = self.modem.settings, self.modem.networks
        self.update_count = tuning.get_update_count(settings, self.modem.profile)
        self.actor_rate = tuning.get_actor_rate(self.modem.profile, self.update_count)
        self.replay_batch_size = max(tuning.REPLAY_MESSAGE_COUNT // self.modem.segment_length, 1)
        parts = simulator.surrogate.simulator, receiver, settings.uses
        critic, target_critic = build_critic(*parts), build_critic(*parts)
        self.residual = find_layer(critic, FrameResidual)
        self.agent = Agent(
            Learner.create_adam(
                transmitter, self.actor_rate, global_clipnorm=tuning.GRADIENT_CLIP_NORM
            ),
            Learner.create_adam(critic, tuning.CRITIC_RATE, self.residual.trainable_weights),
            Learner.create_adam(
                receiver, tuning.RECEIVER_RATE, global_clipnorm=tuning.GRADIENT_CLIP_NORM
            ),
            keras.models.clone_model(transmitter),
            target_critic,
            compute_bit_reward,
        )

    def list_variables(self) -> list[keras.Variable]:
        """Everything that training changes."""
        surrogate = self.simulator.surrogate
        own = self.agent.list_variables(FrameResidual)
        return [*surrogate.network.weights, *surrogate.learner.optimizer.variables, *own]

    def reset_critic(self) -> None:
        """Zero the critic's fitted slopes, and copy the current networks to the targets."""
        self.residual.slope.assign(tf.zeros_like(self.residual.slope))
        self.agent.update_targets(1.0)

    def run_ddpg_loop(
        self,
        real: Segments,
        exploration: Floats,
        rate_schedule: NDArray,
        trust: float,
        rng: np.random.Generator,
    ) -> Losses:
        """A DDPG update for each batch of `real`, whose symbols had `exploration` added."""
        self.residual.trust.assign(trust)
        modem, latents = self.modem, self.simulator.latents
        shape = (self.update_count, modem.batch_size)
        states = rng.integers(modem.settings.message_count, size=(*shape, modem.segment_length))
        rows = rng.integers(len(latents.gains), size=shape)
        next_messages = rng.integers(modem.settings.message_count, size=real.messages.shape)
        totals = self._ddpg_loop(
            (*real, exploration, next_messages.astype(np.int32)),
            states.astype(np.int32),
            rows.astype(np.int32),
            latents,
            self._scale_rates(rate_schedule),
        )
        return Losses(*(totals.numpy() / len(rate_schedule)).tolist())

    def run_receiver_loop(self, segments: Segments, rate_schedule: NDArray) -> float:
        """An update of the receiver alone for each batch of `segments`. Returns its mean loss."""
        scales = self._scale_rates(rate_schedule)
        return float(self._receiver_loop(segments.messages, segments.aligned, scales)[0]) / len(
            scales
        )

    def _scale_rates(self, rate_schedule: NDArray) -> Floats:
        """Lower the rates for more uses, since a step changes a wider network more."""
        return (self.modem.settings.uses**-0.5 * rate_schedule).astype(np.float32)

    @cached_property
    def _ddpg_loop(self) -> Callable:
        agent, count = self.agent, self.replay_batch_size

        def run_loop(
            real: tuple, states: tf.Tensor, rows: tf.Tensor, latents: tuple, scales: tf.Tensor
        ) -> tf.Tensor:
            def run_update(index: tf.Tensor) -> Losses:
                agent.actor.optimizer.learning_rate = self.actor_rate * scales[index]
                agent.receiver.optimizer.learning_rate = tuning.RECEIVER_RATE * scales[index]
                gains, noise = (tf.gather(each, rows[index]) for each in latents)
                messages, actions, aligned, exploration, next_messages = (x[index] for x in real)
                rewards = agent.reward(agent.receiver.model(aligned), messages)
                real_draws = FrameCriticInputs(gains[:count], noise[:count], exploration)
                replayed = Transitions(messages, actions, rewards, next_messages, real_draws)
                draws = FrameCriticInputs(
                    gains, noise, tf.zeros((self.modem.batch_size, *actions.shape[1:]))
                )
                return agent.update_networks(replayed, states[index], None, draws)

            return sum_steps(run_update, scales.shape[0], len(Losses._fields))

        return compile_xla(run_loop)

    @cached_property
    def _receiver_loop(self) -> Callable:
        agent = self.agent

        def run_loop(messages: tf.Tensor, aligned: tf.Tensor, scales: tf.Tensor) -> tf.Tensor:
            def run_update(index: tf.Tensor) -> list[tf.Tensor]:
                agent.receiver.optimizer.learning_rate = tuning.RECEIVER_RATE * scales[index]
                return [agent.train_receiver([LabelledBatch(messages[index], aligned[index])])]

            return sum_steps(run_update, scales.shape[0], 1)

        return compile_xla(run_loop)
