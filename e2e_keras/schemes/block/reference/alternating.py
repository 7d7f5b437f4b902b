"""Alternating training (Ait Aoudia and Hoydis), the paper's baseline.

Ten supervised receiver updates alternate with one REINFORCE update of the transmitter. The
transmitter is fixed during the receiver updates, so one call of the link carries all eleven
batches.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from e2e_keras.backend import tf
from e2e_keras.channels.link import Link
from e2e_keras.models.rewards import compute_reward
from e2e_keras.runtime.xla import sum_steps
from e2e_keras.schemes.block.link_tests import get_test_block_count
from e2e_keras.schemes.block.networks.receiver import Scaling
from e2e_keras.schemes.block.reference import own_networks
from e2e_keras.schemes.block.reference.networks import alternating
from e2e_keras.schemes.block.reference.stepped import (
    ModelFreeTrainer,
    Tensors,
    build_annealed_learner,
    compute_bler,
    estimate_codeword_spacing,
)
from e2e_keras.settings import Settings
from e2e_keras.training.ddpg import add_exploration

RECEIVER_UPDATES = 10
MIN_STEP_COUNT = 300  # a budget that would give fewer is spent in smaller batches
MIN_BATCH_SIZE = 16


@dataclass(frozen=True)
class Recipe:
    receiver_batch: int
    transmitter_batch: int
    receiver_rate: float
    transmitter_rate: float
    deviation: float  # σ: exploration sends √(1 − σ²)·x + w, where w has variance σ² per use
    centred: bool  # subtract the batch's mean reward, which lowers the gradient's variance

    @property
    def blocks_per_step(self) -> int:
        return RECEIVER_UPDATES * self.receiver_batch + self.transmitter_batch

    def fit_to_budget(self, budget: int) -> Recipe:
        if self.blocks_per_step * MIN_STEP_COUNT <= budget or self.receiver_batch <= MIN_BATCH_SIZE:
            return self
        halved = replace(
            self,
            receiver_batch=self.receiver_batch // 2,
            transmitter_batch=self.transmitter_batch // 2,
        )
        return halved.fit_to_budget(budget)


PUBLISHED = Recipe(256, 256, 5e-3, 1e-4, deviation=0.15, centred=False)


def build_tuned_recipe(settings: Settings, link: Link) -> Recipe:
    """The recipe for our networks."""
    return Recipe(
        128,
        1024,
        own_networks.get_receiver_rate(link),
        2e-2,
        estimate_codeword_spacing(settings),
        centred=True,
    )


class AlternatingTrainer(ModelFreeTrainer):
    scalars = ("reward", "losses/receiver")
    steps_per_round = 50

    @cached_property
    def recipe(self) -> Recipe:
        recipe = (
            build_tuned_recipe(self.settings, self.link) if self._uses_own_networks else PUBLISHED
        )
        return recipe.fit_to_budget(self.budget - get_test_block_count(self.budget))

    @property
    def _uses_own_networks(self) -> bool:
        return self.settings.networks == "ours"

    @property
    def blocks_per_step(self) -> int:
        return self.recipe.blocks_per_step

    def get_default_budget(self) -> int:
        return 4_000_000 if self._uses_own_networks else 10_000_000

    def build_networks(self, length: int, scaling: Scaling) -> None:
        settings, recipe = self.settings, self.recipe
        if self._uses_own_networks:
            transmitter, receiver = own_networks.build_networks(
                settings, self.link, length, scaling
            )
        else:
            transmitter = alternating.build_transmitter(settings)
            receiver = alternating.build_receiver(settings, length, scaling)
        self.transmitter = build_annealed_learner(
            transmitter, recipe.transmitter_rate, self.step_count
        )
        self.receiver = build_annealed_learner(
            receiver, recipe.receiver_rate, RECEIVER_UPDATES * self.step_count
        )

    def select_actions(self, seed: tf.Tensor) -> tuple[tf.Tensor, Tensors]:
        message_seed, noise_seed = tf.unstack(tf.random.split(seed))
        count, deviation = self.recipe.transmitter_batch, self.recipe.deviation
        messages = self.sample_messages(self.blocks_per_step, message_seed)
        blocks = self.transmitter.model(messages)
        noise = tf.random.stateless_normal(
            (count, self.settings.uses, 2), noise_seed, stddev=deviation / 2**0.5
        )
        explored = add_exploration(
            (1 - deviation**2) ** 0.5 * blocks[-count:], noise, self.settings
        )
        return tf.concat([blocks[:-count], explored], 0), (messages, noise)

    def update_networks(self, step_context: Tensors, received: tf.Tensor) -> Tensors:
        messages, noise = step_context
        count = self.recipe.transmitter_batch
        bler, loss = self._train_receiver(messages[:-count], received[:-count])
        rewards = compute_reward(self.receiver.model(received[-count:]), messages[-count:])
        self._train_transmitter(messages[-count:], noise, rewards)
        return bler, tf.reduce_mean(rewards), loss

    def _train_receiver(self, messages: tf.Tensor, received: tf.Tensor) -> Tensors:
        """The mean error rate and loss, each batch measured before it is learned."""
        messages = tf.reshape(messages, (RECEIVER_UPDATES, -1))
        received = tf.reshape(received, (RECEIVER_UPDATES, -1, *received.shape[1:]))

        def run_update(index: tf.Tensor) -> Tensors:
            labels, batch = tf.gather(messages, index), tf.gather(received, index)
            with tf.GradientTape() as tape:
                logits = self.receiver.model(batch, training=True)
                loss = -tf.reduce_mean(compute_reward(logits, labels))
            self.receiver.minimise_loss(tape, loss)
            return compute_bler(logits, labels), loss

        return tf.unstack(sum_steps(run_update, RECEIVER_UPDATES, 2) / RECEIVER_UPDATES)

    def _train_transmitter(self, messages: tf.Tensor, noise: tf.Tensor, rewards: tf.Tensor) -> None:
        """REINFORCE. The gradient of the log density of x + w with respect to x lies along w."""
        if self.recipe.centred:
            rewards -= tf.reduce_mean(rewards)
        with tf.GradientTape() as tape:
            symbols = self.transmitter.model(messages, training=True)[:, self.settings.pilots :]
            scores = tf.reduce_sum(noise * symbols, [1, 2]) * 2 / self.recipe.deviation**2
            loss = -tf.reduce_mean(rewards * scores)
        self.transmitter.minimise_loss(tape, loss)
