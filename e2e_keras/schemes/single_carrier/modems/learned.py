"""A Keras transmitter and receiver for frames, used from NumPy.

The unused imports register the other Keras layers that a stored run may name.
"""

from functools import cached_property
from typing import Any

from numpy.typing import ArrayLike

from e2e_keras.backend import keras, tf
from e2e_keras.core.units import Blocks, from_iq
from e2e_keras.models.pair import find_layer
from e2e_keras.runtime.sessions import Runner, bind_tiled, create_session
from e2e_keras.runtime.tiles import Tiling, count_tile_messages
from e2e_keras.schemes.single_carrier.networks import critic  # noqa: F401
from e2e_keras.schemes.single_carrier.networks.receiver import Align, Demapper
from e2e_keras.schemes.single_carrier.networks.transmitter import PowerLimits  # noqa: F401
from e2e_keras.schemes.single_carrier.surrogate import model  # noqa: F401
from e2e_keras.transceivers import graphs
from e2e_keras.transceivers.base import SignalLevel
from e2e_keras.transceivers.networks import KerasTransceiver, Tensors
from e2e_keras.transceivers.validation import validate_messages

MAX_LOGIT_COUNT = 2**19  # of a frame at once; 8,192 messages of 12 bits would take 128 MiB a tensor


class LearnedFrameTransceiver(KerasTransceiver):
    """Any trained pair for frames.

    transmitter: int32 messages [batch, frame] to float32 [batch, L, 2].
    receiver: float32 [batch, *output_shape, 2] to LLRs [batch, frame, bits].
    """

    def __init__(self, transmitter: keras.Model, receiver: keras.Model) -> None:
        _, frame, bits = receiver.output_shape
        super().__init__(transmitter, receiver, bits, frame)
        self._transmitter = graphs.freeze_model(transmitter)
        self._receiver = graphs.freeze_model(receiver, _call_layer)

    def transmit_messages(self, messages: tf.Tensor) -> tf.Tensor:
        return self._transmitter(messages)

    def compute_scores(self, iq: tf.Tensor) -> tf.Tensor:
        # The receiver's limits can hide an overflow, so each block's energy is checked too.
        energy = tf.reduce_sum(tf.square(iq), list(range(1, iq.shape.rank)))
        with tf.control_dependencies(
            [tf.debugging.check_numerics(energy, graphs.OVERFLOW_MESSAGE)]
        ):
            return tf.debugging.check_numerics(self._receiver(iq), graphs.OVERFLOW_MESSAGE)

    def compute_decisions(self, scores: tf.Tensor) -> Tensors:
        return graphs.compute_bit_decisions(scores)

    def compute_soft_decisions(self, scores: tf.Tensor) -> Tensors:
        return {"llr": scores}

    def encode(self, messages: ArrayLike) -> Blocks:
        return from_iq(self._encoder(validate_messages(messages, self.bits, self.frame))[0])

    @property
    def input_level(self) -> SignalLevel:
        """The level with which the receiver standardises its input."""
        layer = find_layer(self.receiver, Align)
        return SignalLevel(complex(*layer.offset), layer.scale)

    @cached_property
    def _encoder(self) -> Runner:
        with tf.Graph().as_default() as graph:
            messages = tf.compat.v1.placeholder(tf.int32, (None, self.frame))
            transmitted = self.transmit_messages(messages)
        tiling = Tiling.from_transmitter(self.frame)
        return bind_tiled(create_session(graph), messages.name, [transmitted.name], tiling)


def _call_layer(layer: keras.Layer, inputs: Any) -> Any:
    """`layer(inputs)`, in less time or memory where a trained receiver allows it."""
    if isinstance(layer, Demapper) and inputs[0].shape[1] * 2**layer.bits > MAX_LOGIT_COUNT:
        return _demap_in_tiles(layer, inputs)
    if isinstance(layer, keras.layers.Activation) and layer.activation is keras.activations.silu:
        half = 0.5 * inputs  # the same function, but XLA's tanh is much faster than its sigmoid
        return half + half * tf.tanh(half)
    return layer(inputs)


def _demap_in_tiles(layer: Demapper, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """The layer scores every centre, so tiles of messages bound its memory."""
    points, size = inputs[0], count_tile_messages(layer.bits)
    _, frame, axes = points.shape
    count = tf.shape(points)[0] * frame
    widths = [shape[-1] for shape in layer.compute_output_shape([points.shape])]
    rows = tf.concat([tf.broadcast_to(tensor, tf.shape(points)) for tensor in inputs], -1)
    rows = tf.pad(tf.reshape(rows, [-1, 2 * axes]), [[0, -count % size], [0, 0]])
    tiles = tf.reshape(rows, [-1, 1, size, 2 * axes])

    # Not map_fn, whose tensor lists LiteRT's converter cannot always lower.
    def demap_tile(index: tf.Tensor, results: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        result = tf.concat(layer(tf.split(tf.gather(tiles, index), 2, -1)), -1)
        return index + 1, tf.tensor_scatter_nd_update(results, [[index]], result)

    empty = tf.zeros([tf.shape(tiles)[0], size, sum(widths)])
    _, results = tf.while_loop(
        lambda index, _: index < tf.shape(tiles)[0], demap_tile, (0, empty), parallel_iterations=1
    )
    results = tf.reshape(results, [-1, sum(widths)])[:count]
    return tf.split(tf.reshape(results, [-1, frame, sum(widths)]), widths, -1)
