"""Rewards and errors of a receiver's output, given the messages that were sent."""

from collections.abc import Callable

import numpy as np

from e2e_keras.backend import tf
from e2e_keras.core.units import build_bit_table

RewardFunction = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]  # (scores, messages) to [batch]


def compute_reward(logits: tf.Tensor, messages: tf.Tensor) -> tf.Tensor:
    """[batch]: minus the receiver's cross-entropy, in nats, from its logits [batch, M]."""
    logits -= tf.stop_gradient(tf.reduce_max(logits, 1, keepdims=True))
    transmitted_logit = tf.reduce_sum(logits * tf.one_hot(messages, logits.shape[1]), 1)
    return transmitted_logit - tf.math.log(tf.reduce_sum(tf.exp(logits), 1))


def compute_bit_reward(llr: tf.Tensor, messages: tf.Tensor) -> tf.Tensor:
    """[batch, frame]: minus the bits' cross-entropy, in nats, from LLRs [batch, frame, bits]."""
    signs = 1 - 2 * build_bit_table(llr.shape[-1]).astype(np.float32)
    return -tf.reduce_sum(tf.nn.softplus(-tf.gather(signs, messages) * llr), -1)


def detect_errors(logits: tf.Tensor, messages: tf.Tensor) -> tf.Tensor:
    """bool [batch]: whether `messages` miss the unique maximum of `logits` [batch, M]."""
    is_transmitted = tf.one_hot(messages, logits.shape[1], True, False)
    transmitted_logit = tf.reduce_sum(tf.where(is_transmitted, logits, 0.0), 1)
    return tf.reduce_max(tf.where(is_transmitted, -np.inf, logits), 1) >= transmitted_logit
