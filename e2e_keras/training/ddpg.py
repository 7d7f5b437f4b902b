"""Deep deterministic policy gradient, after Zhang and Van Huynh (arXiv 2305.07448).

The state is the message, the action is the block, and the reward is minus the receiver's
cross-entropy. The agent never calls the link; the trainer gives it the received blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from e2e_keras.backend import keras, tf
from e2e_keras.models.learner import Learner
from e2e_keras.models.pair import find_layer
from e2e_keras.models.power import limit_power
from e2e_keras.models.rewards import RewardFunction
from e2e_keras.settings import Settings

DISCOUNT = 0.1  # γ
SOFT_UPDATE_RATE = 0.005  # τ


class Transitions(NamedTuple):
    """A batch from the replay buffer."""

    messages: tf.Tensor  # s: int32 [batch]
    actions: tf.Tensor  # a: [batch, L, 2]
    rewards: tf.Tensor  # r: [batch]
    next_messages: tf.Tensor  # s′: int32 [batch]
    draws: tuple[tf.Tensor, ...] = ()  # further inputs, for a critic that samples


class LabelledBatch(NamedTuple):
    """Received blocks with their messages, for the receiver to learn from."""

    messages: tf.Tensor  # int32 [batch]
    received: tf.Tensor  # [batch, L', 2]
    share: tf.Tensor | float = 1.0  # this batch's weight in the receiver's loss


class Losses(NamedTuple):
    critic: tf.Tensor
    actor: tf.Tensor
    receiver: tf.Tensor  # its cross-entropy on real blocks


def add_exploration(actions: tf.Tensor, noise: tf.Tensor, settings: Settings) -> tf.Tensor:
    """Add `noise` [batch, uses, 2] to blocks [batch, L, 2], within the power limits."""
    return limit_power(actions[:, settings.pilots :] + noise, settings)


@dataclass(frozen=True)
class Agent:
    """The networks of DDPG, and one update of them."""

    actor: Learner  # μ(s)
    critic: Learner  # Q([s, a, *draws]): [batch]
    receiver: Learner
    target_actor: keras.Model  # μ′
    target_critic: keras.Model  # Q′
    reward: RewardFunction  # r, from the receiver's output and the message

    def update_networks(
        self,
        replayed: Transitions,
        states: tf.Tensor,
        real: LabelledBatch | None,
        draws: tuple[tf.Tensor, ...] = (),
    ) -> Losses:
        """Update every network once. The actor is updated at `states`, with the critic's `draws`.

        A critic that simulates the link contains the receiver, which then learns from the simulated
        blocks too. They have weight 1 − `real.share` in its loss.
        """
        actor, critic = self.actor.model, self.critic.model

        # Critic: regress Q(s, a) on the Bellman target r + γ·Q′(s′, μ′(s′)).
        next_actions = self.target_actor(replayed.next_messages)
        next_values = self.target_critic([replayed.next_messages, next_actions, *replayed.draws])
        targets = replayed.rewards + DISCOUNT * next_values
        with tf.GradientTape() as tape:
            values = critic([replayed.messages, replayed.actions, *replayed.draws], training=True)
            values.shape.assert_is_compatible_with(replayed.rewards.shape)
            critic_loss = tf.reduce_mean(tf.square(values - targets))
        self.critic.minimise_loss(tape, critic_loss)

        # Actor: ascend ∇ₐQ(s, a) at a = μ(s). The same backward pass serves the receiver.
        with tf.GradientTape() as tape:
            actor_loss = -tf.reduce_mean(critic([states, actor(states, training=True), *draws]))
        weights = self.actor.variables, self.receiver.variables
        actor_gradients, receiver_gradients = tape.gradient(
            actor_loss, weights, unconnected_gradients="zero"
        )
        self.actor.apply_gradients(actor_gradients)

        # Receiver: supervised learning.
        receiver_loss = -tf.reduce_mean(replayed.rewards)
        if real is not None:
            receiver_loss, real_gradients = self.compute_receiver_gradients(
                [real._replace(share=1.0)]
            )
            pairs = zip(receiver_gradients, real_gradients, strict=True)
            receiver_gradients = [
                (1 - real.share) * simulated + real.share * measured
                for simulated, measured in pairs
            ]
        self.receiver.apply_gradients(receiver_gradients)

        # Targets: θ′ ← τθ + (1 − τ)θ′.
        self.update_targets(SOFT_UPDATE_RATE)
        return Losses(critic_loss, actor_loss, receiver_loss)

    def update_targets(self, rate: float) -> None:
        soft_update_target(self.target_actor, self.actor.model, rate)
        soft_update_target(self.target_critic, self.critic.model, rate)

    def list_variables(self, residual_type: type[keras.Layer]) -> list[keras.Variable]:
        """All that an update changes, if only the critic's `residual_type` layer is its own."""
        critics = self.critic.model, self.target_critic
        residuals = [find_layer(critic, residual_type) for critic in critics]
        owners = [self.actor.model, self.receiver.model, self.target_actor, *residuals]
        learners = self.actor, self.critic, self.receiver
        return [
            *(weight for owner in owners for weight in owner.weights),
            *(variable for learner in learners for variable in learner.optimizer.variables),
        ]

    def train_receiver(self, batches: Sequence[LabelledBatch]) -> tf.Tensor:
        """One step towards a higher reward on labelled blocks. Returns minus that reward."""
        loss, gradients = self.compute_receiver_gradients(batches)
        self.receiver.apply_gradients(gradients)
        return loss

    def compute_receiver_gradients(
        self, batches: Sequence[LabelledBatch]
    ) -> tuple[tf.Tensor, list]:
        """The receiver's loss on `batches`, and its gradient for each of the receiver's weights."""
        receiver = self.receiver.model
        with tf.GradientTape() as tape:
            loss = -sum(
                share * tf.reduce_mean(self.reward(receiver(received, training=True), messages))
                for messages, received, share in batches
            )
        return loss, tape.gradient(loss, self.receiver.variables, unconnected_gradients="zero")


def soft_update_target(target: keras.Model, model: keras.Model, rate: float) -> None:
    """Move the target's weights, batch-normalisation statistics included, towards the model's."""
    for target_weight, weight in zip(target.weights, model.weights, strict=True):
        if target_weight is not weight:
            target_weight.assign(rate * weight + (1 - rate) * target_weight)
