"""DDPG's replay buffer, as a ring of tensors that an XLA loop can write and sample."""

from e2e_keras.backend import tf
from e2e_keras.training.ddpg import Transitions


class TransitionBuffer:
    """Keeps the last `capacity` transitions, whose actions are blocks of `length` uses."""

    def __init__(self, capacity: int, length: int) -> None:
        self.capacity = capacity
        self.columns = (
            tf.Variable(tf.zeros(capacity, tf.int32)),
            tf.Variable(tf.zeros((capacity, length, 2))),
            tf.Variable(tf.zeros(capacity)),
            tf.Variable(tf.zeros(capacity, tf.int32)),
        )
        self.stored_count = tf.Variable(0, dtype=tf.int64)

    @property
    def variables(self) -> list[tf.Variable]:
        return [*self.columns, self.stored_count]

    def store_transitions(self, batch: Transitions) -> None:
        count = batch.messages.shape[0]
        rows = (self.stored_count + tf.range(count, dtype=tf.int64)) % self.capacity
        for column, values in zip(self.columns, batch, strict=False):  # `draws` are not kept
            column.scatter_nd_update(rows[:, None], values)
        self.stored_count.assign_add(count)

    def sample_transitions(self, count: int, seed: tf.Tensor) -> Transitions:
        """Uniformly, with replacement. An empty buffer gives zeros."""
        filled = tf.clip_by_value(self.stored_count, 1, self.capacity)
        rows = tf.random.stateless_uniform([count], seed, 0, 2**62, tf.int64) % filled
        return Transitions(*(tf.gather(column, rows) for column in self.columns))
