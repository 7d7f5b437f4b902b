"""Keras models as TensorFlow operations, shared by local coding and the exports."""

from collections.abc import Callable

import numpy as np

from e2e_keras.backend import keras, tf
from e2e_keras.core.units import build_bit_table
from e2e_keras.transceivers.layer_graph import LayerFunction, LayerGraph

OVERFLOW_MESSAGE = "a received sample is too large for the receiver"
MIN_ODDS = 1e-35  # keeps a certain bit's LLR finite, near ±80


def freeze_model(
    model: keras.Model, apply: LayerFunction | None = None
) -> Callable[[tf.Tensor], tf.Tensor]:
    """The model, to be called in any graph, with its current weights as constants.

    TensorFlow then folds whatever depends on the weights alone, and an export holds no variable
    that TF Serving could fail to find. If given, `apply` makes the call of each layer.
    """
    weights = [(variable, variable.numpy()) for variable in model.variables]
    graph = LayerGraph.from_model(model) if apply else None

    def call(inputs: tf.Tensor) -> tf.Tensor:
        with keras.StatelessScope([(variable, tf.constant(value)) for variable, value in weights]):
            return (
                graph.run_layers(inputs, apply)
                if graph and apply
                else model(inputs, training=False)
            )

    return call


def _subtract_max(logits: tf.Tensor) -> tf.Tensor:
    maximum = tf.reduce_max(logits, 1, keepdims=True)
    return logits - tf.debugging.check_numerics(maximum, OVERFLOW_MESSAGE)


def compute_decisions(logits: tf.Tensor) -> dict[str, tf.Tensor]:
    """The most probable `messages` [batch] and the `confidence` [batch] in each."""
    confidence = 1 / tf.reduce_sum(tf.exp(_subtract_max(logits)), 1)
    with tf.control_dependencies([confidence]):  # which checks the logits
        return {"messages": tf.argmax(logits, 1, tf.int32), "confidence": confidence}


def compute_soft_decisions(logits: tf.Tensor) -> dict[str, tf.Tensor]:
    """Message `probabilities` [batch, M] and each bit's `llr` [batch, bits]."""
    ones = build_bit_table(logits.shape[1].bit_length() - 1).astype(np.float32)
    odds = tf.exp(_subtract_max(logits))
    zero, one = (tf.math.log(odds @ members + MIN_ODDS) for members in (1 - ones, ones))
    return {"probabilities": odds / tf.reduce_sum(odds, 1, keepdims=True), "llr": zero - one}


def compute_bit_decisions(llr: tf.Tensor) -> dict[str, tf.Tensor]:
    """LLRs [batch, frame, bits] to `messages` and their `confidence`, both [batch, frame]."""
    bit_weights = 1 << np.arange(llr.shape[-1], dtype=np.int32)[::-1]
    return {
        "messages": tf.reduce_sum(tf.cast(llr < 0, tf.int32) * bit_weights, -1),
        "confidence": 1 / tf.reduce_prod(1 + tf.exp(-tf.abs(llr)), -1),
    }
