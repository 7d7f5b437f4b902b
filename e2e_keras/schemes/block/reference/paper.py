"""Algorithm 1 of Zhang and Van Huynh, with their networks and hyper-parameters."""

from e2e_keras.backend import keras, tf
from e2e_keras.models.learner import Learner
from e2e_keras.models.rewards import compute_reward
from e2e_keras.schemes.block.link_tests import compute_total_budget
from e2e_keras.schemes.block.networks.receiver import Scaling
from e2e_keras.schemes.block.reference.networks import paper
from e2e_keras.schemes.block.reference.replay import TransitionBuffer
from e2e_keras.schemes.block.reference.stepped import (
    FIRST_BLOCK_COUNT,
    ModelFreeTrainer,
    Tensors,
    build_annealed_learner,
    compute_bler,
    estimate_codeword_spacing,
    list_learner_variables,
)
from e2e_keras.training.ddpg import Agent, LabelledBatch, Transitions, add_exploration

# Given by the paper, as are γ and τ in ddpg.py.
ACTOR_RATE = 2e-4
CRITIC_RATE = 1e-4
STEPS_PER_EPISODE = 500

# Left open by the paper.
EPISODES = 80
ACTIONS_PER_STEP = 128
GREEDY_ACTIONS = 32  # of those, the ones sent without exploration; progress is measured on them
AGENT_BATCH = 256
RECEIVER_BATCH = 256
RECEIVER_RATE = 5e-3
CAPACITY = 20_000

BLOCKS_PER_STEP = ACTIONS_PER_STEP + RECEIVER_BATCH
BLOCKS_PER_EPISODE = STEPS_PER_EPISODE * BLOCKS_PER_STEP


def compute_budget(episodes: int) -> int:
    return compute_total_budget(FIRST_BLOCK_COUNT + episodes * BLOCKS_PER_EPISODE)


class PaperTrainer(ModelFreeTrainer):
    """A round is an episode. A step sends new actions, and replayed ones for the receiver."""

    scalars = ("reward", "losses/critic", "losses/actor", "losses/receiver")
    steps_per_round = STEPS_PER_EPISODE
    blocks_per_step = BLOCKS_PER_STEP

    def get_default_budget(self) -> int:
        return compute_budget(EPISODES)

    def build_networks(self, length: int, scaling: Scaling) -> None:
        settings = self.settings
        receiver = paper.build_receiver(settings, length, scaling)
        self.critic = paper.build_critic(settings)
        # Plain SGD. Adam would follow even tiny errors in the critic at full step size, and
        # collapse the codewords together within an episode.
        actor, descent = paper.build_transmitter(settings), keras.optimizers.SGD(ACTOR_RATE)
        descent.build(actor.trainable_weights)
        self.transmitter = Learner(actor, actor.trainable_weights, descent)
        self.receiver = build_annealed_learner(receiver, RECEIVER_RATE, self.step_count)
        self.agent = Agent(
            actor=self.transmitter,
            critic=Learner.create_adam(self.critic, CRITIC_RATE),
            receiver=self.receiver,
            # Built from the same seed, the targets start equal to their networks.
            target_actor=paper.build_transmitter(settings),
            target_critic=paper.build_critic(settings),
            reward=compute_reward,
        )
        self.buffer = TransitionBuffer(CAPACITY, settings.length)
        self.states = tf.Variable(
            self.sample_messages(ACTIONS_PER_STEP, self.derive_seed(self.step_count))
        )

    def list_variables(self) -> list[keras.Variable]:
        agent = self.agent
        return [
            *super().list_variables(),
            *list_learner_variables(agent.critic),
            *agent.target_actor.weights,
            *agent.target_critic.weights,
            *self.buffer.variables,
            self.states,
        ]

    def select_actions(self, seed: tf.Tensor) -> tuple[tf.Tensor, Tensors]:
        noise_seed, replay_seed, learn_seed = tf.unstack(tf.random.split(seed, 3))
        shape = (ACTIONS_PER_STEP - GREEDY_ACTIONS, self.settings.uses, 2)
        noise = tf.random.stateless_normal(
            shape, noise_seed, stddev=estimate_codeword_spacing(self.settings) / 2
        )
        noise = tf.pad(noise, [[GREEDY_ACTIONS, 0], [0, 0], [0, 0]])
        actions = add_exploration(self.transmitter.model(self.states.value()), noise, self.settings)

        # The first step has nothing to replay but its own actions.
        replayed = self.buffer.sample_transitions(RECEIVER_BATCH, replay_seed)
        own_rows = tf.range(RECEIVER_BATCH) % ACTIONS_PER_STEP
        is_empty = self.buffer.stored_count == 0
        labels = tf.where(is_empty, tf.gather(self.states, own_rows), replayed.messages)
        replayed_actions = tf.where(is_empty, tf.gather(actions, own_rows), replayed.actions)
        return tf.concat([actions, replayed_actions], 0), (actions, labels, learn_seed)

    def update_networks(self, step_context: Tensors, received: tf.Tensor) -> Tensors:
        actions, labels, seed = step_context
        state_seed, replay_seed = tf.unstack(tf.random.split(seed))
        states, next_states = (
            self.states.value(),
            self.sample_messages(ACTIONS_PER_STEP, state_seed),
        )
        logits = self.receiver.model(received[:ACTIONS_PER_STEP])
        rewards = compute_reward(logits, states)
        self.buffer.store_transitions(Transitions(states, actions, rewards, next_states))
        self.states.assign(next_states)

        replayed = self.buffer.sample_transitions(AGENT_BATCH, replay_seed)
        batch = LabelledBatch(labels, received[ACTIONS_PER_STEP:])
        losses = self.agent.update_networks(replayed, replayed.messages, batch)
        greedy = slice(GREEDY_ACTIONS)
        return (
            compute_bler(logits[greedy], states[greedy]),
            tf.reduce_mean(rewards[greedy]),
            *losses,
        )
