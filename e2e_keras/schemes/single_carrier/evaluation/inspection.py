"""A learned frame modem's constellations and its multiplication count, for the report."""

import math

import numpy as np

from e2e_keras.backend import keras, tf
from e2e_keras.core.units import Blocks, Messages, from_iq, to_iq
from e2e_keras.evaluation.results import Snapshot
from e2e_keras.models.pair import find_layer
from e2e_keras.schemes.single_carrier.modems.learned import LearnedFrameTransceiver
from e2e_keras.schemes.single_carrier.networks.receiver import Align

ELEMENTWISE_OPS = ("Mul", "RealDiv", "Square", "SquaredDifference")
MATMUL_OPS = {"MatMul": "transpose_a", "BatchMatMulV2": "adj_x"}  # and their transpose flags


def take_snapshot(
    modem: LearnedFrameTransceiver, messages: Messages, transmitted: Blocks, received: Blocks
) -> Snapshot:
    """From `messages` [N, frame], their frames [N, L] and the link's flat outputs."""
    align, demapper = find_layer(modem.receiver, Align), modem.receiver.get_layer("demapper")
    points = modem.receiver.get_layer("final_points").output
    probe = keras.Model(modem.receiver.input, [align.output, points])
    aligned, equalised = probe(to_iq(received).reshape(-1, *modem.output_shape, 2))
    table = from_iq(modem.transmitter.get_layer("table")(np.arange(2**modem.bits, dtype=np.int32)))
    start = align.start - align.delay - align.pilots
    window = np.s_[:, start : start + align.symbols]
    return Snapshot(
        messages.repeat(table.shape[1], 1)[window].ravel(),
        transmitted[:, align.pilots :][window].ravel(),
        (align.scale * from_iq(aligned[:, 1:, 0]) + complex(*align.offset)).ravel(),
        from_iq(np.reshape(equalised, (-1, 2))),
        table,
        from_iq(demapper.centres.numpy().reshape(*table.shape, 2)),
    )


def count_multiplications(modem: LearnedFrameTransceiver) -> dict[str, float]:
    """Real multiplications and divisions for each use of a frame, at each end of the link."""
    models = {"transmitter": modem.transmitter, "receiver": modem.receiver}
    return {
        name: round(_count_graph_multiplications(model) / modem.length, 1)
        for name, model in models.items()
    }


def _count_graph_multiplications(model: keras.Model) -> int:
    """Count the multiplications in the traced graph, except those that ignore the input."""
    input_spec = tf.TensorSpec((1, *model.input_shape[1:]), model.inputs[0].dtype)
    function = tf.function(lambda x: model(x), autograph=False)
    graph = function.get_concrete_function(input_spec).graph
    dependent_ops, count = {graph.inputs[0].op}, 0
    for op in graph.get_operations():
        if op.type == "Shape" or not any(tensor.op in dependent_ops for tensor in op.inputs):
            continue
        dependent_ops.add(op)
        if op.type in ELEMENTWISE_OPS:
            count += math.prod(op.outputs[0].shape)
        elif op.type in MATMUL_OPS:
            inner = op.inputs[0].shape[-2 if op.get_attr(MATMUL_OPS[op.type]) else -1]
            count += math.prod(op.outputs[0].shape) * inner
    return count
