"""Run a row-by-row function over a long array in tiles that fit in the CPU's cache."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CORE_COUNT = os.process_cpu_count() or 1
TILE_VALUES = 2**16
MIN_TILE_ROWS = 64  # below this, reading the weights costs more than the cache saves
COMPILED_TILE_FACTOR = (
    8  # in uncompiled tiles: fused operations leave fewer intermediates in the cache
)
MAX_TILE_MESSAGES = 2**12
COMPILED_MESSAGES = 2**22  # in frames; fewer do not amortise XLA's one-second compilation
LOOKUP_BYTES = 2**23  # of output; less is not worth waking a thread for

# Once the caller's event is set, tiled work raises CancelledError before its next tile.
cancellation: ContextVar[threading.Event | None] = ContextVar("cancellation", default=None)
_thread = threading.local()
thread_pool = ThreadPoolExecutor(
    CORE_COUNT, "tile", initializer=lambda: setattr(_thread, "pooled", True)
)


def count_tile_rows(values_per_row: int) -> int:
    """Rows in a tile, for a function whose widest intermediate has `values_per_row` floats."""
    return max(MIN_TILE_ROWS, TILE_VALUES // values_per_row)


def count_tile_messages(bits: int) -> int:
    """Messages in a tile of frames. Their networks have many small steps, so tiles are larger."""
    return min(4 * TILE_VALUES >> bits, MAX_TILE_MESSAGES)


class Tiling(NamedTuple):
    row_count: int  # in an uncompiled tile
    compiled_row_count: int  # in a compiled one
    compile_threshold_rows: int  # the minimum row count at which to compile
    is_cumulative: bool = False  # whether the rows of earlier calls count towards those

    @classmethod
    def from_receiver(cls, bits: int, frame: int = 1) -> Tiling:
        """For a receiver whose rows hold `frame` messages of `bits` each."""
        if frame == 1:
            rows = count_tile_rows(2**bits)
            return cls(rows, COMPILED_TILE_FACTOR * rows, 4 * COMPILED_TILE_FACTOR * rows)
        rows = max(count_tile_messages(bits) // frame, 1)
        return cls(rows, 2 * rows, COMPILED_MESSAGES // frame, is_cumulative=True)

    @classmethod
    def from_transmitter(cls, frame: int) -> Tiling:
        """For a transmitter, whose cost does not depend on the bits or improve with XLA."""
        rows = max(4 * MAX_TILE_MESSAGES // frame, 1)
        return cls(rows, rows, sys.maxsize)


def map_tiles(
    function: Callable[[NDArray], Sequence[NDArray]], array: NDArray, rows: int
) -> Sequence[NDArray]:
    """`function(array)`, computed `rows` at a time on every core. Rows must be independent."""
    if len(array) <= rows:
        return function(array)
    results: list[NDArray] = []
    allocation_lock = threading.Lock()

    def fill_tile(tile: slice) -> None:
        parts = function(array[tile])
        with allocation_lock:
            if not results:
                results.extend(np.empty((len(array), *p.shape[1:]), p.dtype) for p in parts)
        for result, part in zip(results, parts, strict=True):
            result[tile] = part

    _run_on_all_cores(fill_tile, len(array), rows)
    return results


def look_up_rows(table: NDArray, indices: NDArray) -> NDArray:
    """`table[indices]`, for a `table` [M, L] and `indices` [batch] known to be in range."""
    rows = LOOKUP_BYTES // table[0].nbytes
    if len(indices) <= rows:
        return table.take(indices, 0)
    result = np.empty((len(indices), table.shape[1]), table.dtype)
    # In its default mode, take() would fill a buffer and then copy it.
    _run_on_all_cores(
        lambda tile: table.take(indices[tile], 0, result[tile], "clip"), len(result), rows
    )
    return result


def _run_on_all_cores(fill_tile: Callable[[slice], object], count: int, rows: int) -> None:
    starts = iter(range(0, count, rows))  # shared: a free thread takes the next tile
    cancelled = cancellation.get()

    def process_tiles() -> None:
        for start in starts:
            if cancelled and cancelled.is_set():
                raise CancelledError
            fill_tile(slice(start, start + rows))

    # The pool's tasks already fill the cores, and a helper queued behind them would hold memory.
    helper_count = 0 if hasattr(_thread, "pooled") else CORE_COUNT - 1
    helpers = [thread_pool.submit(process_tiles) for _ in range(helper_count)]
    try:
        process_tiles()
    finally:
        for _ in starts:  # after an error or Ctrl-C, exhaust the iterator so that the helpers stop
            pass
    for helper in helpers:
        if not helper.cancel():
            helper.result()
