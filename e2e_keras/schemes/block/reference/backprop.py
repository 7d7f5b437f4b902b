"""An oracle baseline: backpropagation through the channel, which a real link does not allow."""

from e2e_keras.backend import tf
from e2e_keras.channels.link import Link
from e2e_keras.errors import UserError
from e2e_keras.models.rewards import compute_reward
from e2e_keras.schemes.block.networks.receiver import Scaling
from e2e_keras.schemes.block.reference import own_networks
from e2e_keras.schemes.block.reference.stepped import (
    SteppedTrainer,
    Tensors,
    build_annealed_learner,
    compute_bler,
)
from e2e_keras.settings import Settings

TRANSMITTER_RATE = 1e-2


class BackpropTrainer(SteppedTrainer):
    scalars = ("reward", "losses/receiver")
    blocks_per_step = 512
    steps_per_round = 250

    def __init__(self, settings: Settings, link: Link) -> None:
        if not link.is_differentiable:
            raise UserError(
                f"backprop needs a differentiable built-in channel, and {settings.channel} is not "
                "one; use --trainer ddpg"
            )
        super().__init__(settings, link)

    def get_default_budget(self) -> int:
        return 6_000_000

    def build_networks(self, length: int, scaling: Scaling) -> None:
        transmitter, receiver = own_networks.build_networks(
            self.settings, self.link, length, scaling
        )
        self.transmitter = build_annealed_learner(transmitter, TRANSMITTER_RATE, self.step_count)
        self.receiver = build_annealed_learner(
            receiver, own_networks.get_receiver_rate(self.link), self.step_count
        )

    def run_step(self, seed: tf.Tensor) -> Tensors:
        message_seed, link_seed = tf.unstack(tf.random.split(seed))
        messages = self.sample_messages(self.blocks_per_step, message_seed)
        with tf.GradientTape(persistent=True) as tape:
            received = self.simulate_link(
                self.transmitter.model(messages, training=True), link_seed
            )
            logits = self.receiver.model(received, training=True)
            loss = -tf.reduce_mean(compute_reward(logits, messages))
        self.transmitter.minimise_loss(tape, loss)
        self.receiver.minimise_loss(tape, loss)
        return compute_bler(logits, messages), -loss, loss
