"""Solve a graph's checks for its parity bits."""

import numpy as np
from numpy.typing import NDArray

from e2e_keras.codes.ldpc.graph import CORE_ROW_COUNT, Graph


def encode(graph: Graph, data: NDArray) -> NDArray:
    """Bits [batch, k] to the bits that are sent, uint8 [batch, n]."""
    packed = np.packbits(np.ascontiguousarray(data.T), axis=1)  # eight codewords to a byte
    flat = np.zeros((graph.column_count * graph.lifting, packed.shape[1]), np.uint8)
    flat[: graph.k] = packed
    codeword = flat.reshape(graph.column_count, graph.lifting, packed.shape[1])
    parity_column = graph.data_column_count

    def sum_entries(entries: NDArray) -> NDArray:
        """Columns that are not solved yet hold zeros, so they add nothing."""
        shifted = (np.arange(graph.lifting) + entries[:, 1:]) % graph.lifting
        return np.bitwise_xor.reduce(codeword[entries[:, :1], shifted])

    # Summing the core rows cancels all parity except one shift of the first parity column.
    core = np.concatenate(graph.rows[:CORE_ROW_COUNT])
    codeword[parity_column] = np.roll(
        sum_entries(core), np.bitwise_xor.reduce(core[core[:, 0] == parity_column, 1]), 0
    )
    # Each row now ends in one unknown column, unshifted. The core's last row has none left.
    for row in graph.rows[: CORE_ROW_COUNT - 1] + graph.rows[CORE_ROW_COUNT:]:
        codeword[row[-1, 0]] = sum_entries(row)
    return np.ascontiguousarray(
        np.unpackbits(flat[graph.sent_positions], axis=1, count=len(data)).T
    )
