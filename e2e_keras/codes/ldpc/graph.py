"""What TS 38.212 fixes for a (k, n) code: its base graph, its lifting and the bits to send."""

import functools
import math
from dataclasses import dataclass
from importlib import resources
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from e2e_keras.errors import UserError

MIN_K, MAX_K = 12, 8448
MAX_K_GRAPH_2 = 3840
MIN_RATE, MAX_RATE = 30 / 1024, 0.95  # the lowest in TS 38.214; the highest it must decode
MAX_SYMBOL_BITS = 12
CORE_ROW_COUNT = 4  # every later row of a base graph has a parity column to itself
PUNCTURED_COLUMN_COUNT = 2
DATA_COLUMN_COUNTS = {1: 22, 2: 10}
# Each lifting size of table 5.3.2-1, to the index of its set.
LIFTING_SETS = {
    base << doublings: index
    for index, base in enumerate((2, 3, 5, 7, 9, 11, 13, 15))
    for doublings in range(8)
    if base << doublings <= 384
}


@dataclass(frozen=True, eq=False)
class Graph:
    """A lifted base graph. A full codeword is the data, zero filler bits, then the parity."""

    base_graph: int
    k: int
    lifting: int
    rows: tuple[NDArray, ...]  # for each row in use, [entries, 2] of column and shift
    sent_positions: NDArray  # [n], the position in the word of each bit that is sent

    @property
    def data_column_count(self) -> int:
        return DATA_COLUMN_COUNTS[self.base_graph]

    @property
    def column_count(self) -> int:
        return self.data_column_count + len(self.rows)

    def list_checks(self) -> tuple[NDArray, NDArray]:
        """(offsets [checks + 1], positions [edges]): each useful check's bits, without fillers."""
        size, parity = self.lifting, self.data_column_count * self.lifting
        # Beyond the core, a check whose own parity bit is not sent gives no information.
        count = max(CORE_ROW_COUNT * size, int(self.sent_positions.max()) + 1 - parity)
        degrees, positions = [], []
        for index, row in enumerate(self.rows):
            offsets = np.arange(min(size, count - index * size))[:, None]
            lifted = row[:, 0] * size + (offsets + row[:, 1]) % size
            unknown = (lifted < self.k) | (lifted >= parity)
            degrees.append(unknown.sum(1))
            positions.append(lifted[unknown])
        starts = np.concatenate([[0], *degrees]).cumsum()
        return starts.astype(np.uint32), np.concatenate(positions).astype(np.uint32)


def build_graph(k: int, n: int) -> Graph:
    """The graph that carries `k` bits in `n`, by sections 5.2.2, 5.3.2, 5.4.2.1 and 7.2.2."""
    base_graph = _select_base_graph(k, n)
    used_column_count = (
        22 if base_graph == 1 else 10 if k > 640 else 9 if k > 560 else 8 if k > 192 else 6
    )
    size = min(size for size in LIFTING_SETS if used_column_count * size >= k)
    table, parity = _load_table(base_graph), DATA_COLUMN_COUNTS[base_graph] * size
    buffer = np.r_[PUNCTURED_COLUMN_COUNT * size : k, parity : parity + (table[-1, 0] + 1) * size]
    sent_positions = np.resize(buffer, n)
    entries = np.stack([table[:, 1], table[:, 2 + LIFTING_SETS[size]] % size], 1)
    row_count = max(CORE_ROW_COUNT, (sent_positions.max() - parity) // size + 1)
    rows = tuple(entries[table[:, 0] == row] for row in range(row_count))
    return Graph(base_graph, k, size, rows, sent_positions)


def _select_base_graph(k: int, n: int) -> int:
    if not (isinstance(k, Integral) and isinstance(n, Integral)):
        raise UserError(f"an LDPC code's k and n must be whole numbers; got {k!r} and {n!r}")
    if not MIN_K <= k <= MAX_K:
        raise UserError(f"a 5G LDPC codeword carries {MIN_K} to {MAX_K} data bits; got {k}")
    # A transmitter rounds the length at the lowest rate up to whole symbols.
    max_n = max(math.ceil(k / MIN_RATE / bits) * bits for bits in range(1, MAX_SYMBOL_BITS + 1))
    if not 1 <= n <= max_n or k / n > MAX_RATE:
        raise UserError(f"a 5G LDPC code's rate is from {MIN_RATE:.3g} to {MAX_RATE}; got {k}/{n}")
    if k / n <= 0.25 and k > MAX_K_GRAPH_2:
        raise UserError(
            f"at a rate of 0.25 or less, a 5G LDPC codeword carries at most {MAX_K_GRAPH_2} "
            f"data bits; got {k}"
        )
    return 2 if k <= 292 or (k <= 3824 and k / n <= 0.67) or k / n <= 0.25 else 1


@functools.cache
def _load_table(base_graph: int) -> NDArray:
    """[entries, 10]: row, column, and the shift for each lifting set."""
    text = resources.files(__package__).joinpath(f"base_graph_{base_graph}.txt").read_text("utf-8")
    return np.loadtxt(text.splitlines(), np.int64)
