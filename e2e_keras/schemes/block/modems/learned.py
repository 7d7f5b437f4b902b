"""A Keras transmitter and receiver for short blocks, used from NumPy.

The unused imports register the other Keras layers that a stored run may name.
"""

from contextlib import suppress

import numpy as np
from numpy.typing import ArrayLike

from e2e_keras.backend import keras, tf
from e2e_keras.core.units import Blocks, Floats, Messages, to_iq
from e2e_keras.errors import UserError
from e2e_keras.models.codebook import compute_codebook
from e2e_keras.models.pair import find_layer
from e2e_keras.runtime.tiles import look_up_rows
from e2e_keras.schemes.block.networks import critic  # noqa: F401
from e2e_keras.schemes.block.reference.networks import paper  # noqa: F401
from e2e_keras.schemes.block.surrogate import simulator  # noqa: F401
from e2e_keras.transceivers import graphs
from e2e_keras.transceivers.base import SignalLevel, SoftDecisions
from e2e_keras.transceivers.networks import KerasTransceiver, Tensors
from e2e_keras.transceivers.validation import validate_messages


class LearnedBlockTransceiver(KerasTransceiver):
    """Any trained pair for short blocks.

    transmitter: int32 messages [batch] to float32 [batch, L, 2].
    receiver: float32 [batch, L', 2] to logits [batch, 2**bits].
    """

    codebook: Blocks

    def __init__(self, transmitter: keras.Model, receiver: keras.Model, bits: int) -> None:
        if receiver.output_shape[1:] != (2**bits,):
            raise UserError(
                f"a receiver of {bits} bits must give logits [batch, {2**bits}]; "
                f"this one gives {list(receiver.output_shape)}"
            )
        super().__init__(transmitter, receiver, bits, 1)
        self.codebook = compute_codebook(transmitter, bits)  # [M, L]
        self._receiver = graphs.freeze_model(receiver)

    def transmit_messages(self, messages: tf.Tensor) -> tf.Tensor:
        return tf.gather(to_iq(self.codebook), messages)

    def compute_scores(self, iq: tf.Tensor) -> tf.Tensor:
        return self._receiver(iq)

    def compute_decisions(self, scores: tf.Tensor) -> Tensors:
        return graphs.compute_decisions(scores)

    def compute_soft_decisions(self, scores: tf.Tensor) -> Tensors:
        return graphs.compute_soft_decisions(scores)

    def encode(self, messages: ArrayLike) -> Blocks:
        return look_up_rows(self.codebook, validate_messages(messages, self.bits))

    def decode(self, received: ArrayLike) -> Messages:
        return self._run_receiver(received, "scores", postprocess=_select_messages)[0]

    def decode_soft(self, received: ArrayLike) -> SoftDecisions:
        return SoftDecisions(*self._run_receiver(received, *SoftDecisions._fields))

    @property
    def input_level(self) -> SignalLevel:
        """The mean and standard deviation with which the receiver standardises its input."""
        with suppress(StopIteration):
            layer = find_layer(self.receiver, keras.layers.Rescaling)
            offset = complex(*np.broadcast_to(layer.offset, 2))
            return SignalLevel(-offset / layer.scale, 2**0.5 / layer.scale)
        return super().input_level


def _select_messages(logits: Floats) -> list[Messages]:
    """Hard decisions need no exponentials, and NumPy's argmax is vectorised."""
    messages = logits.argmax(1)
    max_logits = logits.take(messages + np.arange(0, logits.size, logits.shape[1]))
    if not np.isfinite(max_logits).all():
        raise UserError(graphs.OVERFLOW_MESSAGE)
    return [messages.astype(np.int32)]
