"""The base of every learned modem: Keras networks, run from NumPy in bounded memory."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from numpy.typing import ArrayLike, NDArray

from e2e_keras.backend import keras, tf
from e2e_keras.core.units import Floats, Messages
from e2e_keras.errors import UserError
from e2e_keras.runtime.sessions import Runner, bind_tiled, create_session
from e2e_keras.runtime.tiles import Tiling
from e2e_keras.transceivers import graphs
from e2e_keras.transceivers.base import Decisions, Transceiver, get_message_shape
from e2e_keras.transceivers.validation import validate_iq

Tensors = dict[str, tf.Tensor]


class Signature(NamedTuple):
    """One of the functions that every export of the networks holds."""

    spec: tf.TensorSpec
    function: Callable[[tf.Tensor], Tensors]


class KerasTransceiver(Transceiver):
    """A transmitter and a receiver. It copies the weights: after more training, make another.

    The receiver gives *scores*: logits [batch, 2**bits], or a frame's LLRs [batch, frame, bits].
    """

    def __init__(
        self, transmitter: keras.Model, receiver: keras.Model, bits: int, frame: int
    ) -> None:
        self.transmitter, self.receiver, self.bits, self.frame = transmitter, receiver, bits, frame
        self.length = transmitter.output_shape[1]
        self.output_shape = tuple(receiver.input_shape[1:-1])  # (L',), or (K, L') for K antennas
        self.received_length = math.prod(self.output_shape)
        self.tiling = Tiling.from_receiver(bits, frame)

    @abstractmethod
    def transmit_messages(self, messages: tf.Tensor) -> tf.Tensor:
        """Valid messages to float32 [batch, L, 2], in any graph."""

    @abstractmethod
    def compute_scores(self, iq: tf.Tensor) -> tf.Tensor:
        """The receiver's output for float32 [batch, *output_shape, 2], in any graph."""

    @abstractmethod
    def compute_decisions(self, scores: tf.Tensor) -> Tensors:
        """The outputs of the signature `decode`."""

    @abstractmethod
    def compute_soft_decisions(self, scores: tf.Tensor) -> Tensors:
        """The outputs of the signature `decode_soft`."""

    @property
    def signatures(self) -> dict[str, Signature]:
        messages = tf.TensorSpec([None, *get_message_shape(self.frame)], tf.int32, "messages")
        iq = tf.TensorSpec([None, *self.output_shape, 2], tf.float32, "iq")
        return {
            "encode": Signature(messages, lambda inputs: {"iq": self.transmit_messages(inputs)}),
            "decode": Signature(
                iq, lambda inputs: self.compute_decisions(self.compute_scores(inputs))
            ),
            "decode_soft": Signature(
                iq, lambda inputs: self.compute_soft_decisions(self.compute_scores(inputs))
            ),
        }

    def decode(self, received: ArrayLike) -> Messages:
        return self._run_receiver(received, "messages")[0]

    def decide(self, received: ArrayLike) -> Decisions:
        return Decisions(*self._run_receiver(received, *Decisions._fields))

    def llr(self, received: ArrayLike) -> Floats:
        return self._run_receiver(received, "llr")[0]

    @cached_property
    def _get_runner(self) -> Callable[[tuple[str, ...], Runner], Runner]:
        """Binds named outputs on first use. A function, since a session cannot be deep-copied."""
        with tf.Graph().as_default() as graph:
            iq = tf.compat.v1.placeholder(tf.float32, (None, *self.output_shape, 2))
            scores = self.compute_scores(iq)
            tensors = (
                {"scores": scores}
                | self.compute_decisions(scores)
                | self.compute_soft_decisions(scores)
            )
        session, tiling = create_session(graph), self.tiling

        @cache
        def get_runner(outputs: tuple[str, ...], postprocess: Runner) -> Runner:
            fetches = [tensors[name].name for name in outputs]
            return bind_tiled(session, iq.name, fetches, tiling, postprocess)

        return get_runner

    def _run_receiver(
        self, received: ArrayLike, *outputs: str, postprocess: Runner = lambda *fetched: fetched
    ) -> Sequence[NDArray]:
        """The named `outputs` for `received`, with `postprocess` applied to each tile."""
        iq = validate_iq(received, self.output_shape)
        try:
            return self._get_runner(outputs, postprocess)(iq)
        except tf.errors.InvalidArgumentError as error:
            if graphs.OVERFLOW_MESSAGE not in error.message:
                raise
            raise UserError(graphs.OVERFLOW_MESSAGE) from None
