"""Keep the soft values of groups that failed to decode, to combine them with later ones."""

from collections import deque
from collections.abc import Hashable
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from e2e_keras.transfer.header import BurstHeader

MAX_UNIDENTIFIED_BURSTS = 8


class GroupStore:
    """Arrays are held in the temporary `file`, so that memory does not grow with their number."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets: dict[BurstHeader, dict[Hashable, int]] = {}
        # The soft values of the latest bursts whose header could not be decoded.
        self.unidentified: deque[NDArray] = deque(maxlen=MAX_UNIDENTIFIED_BURSTS)

    @property
    def headers(self) -> list[Any]:
        """The first header of each stored group."""
        return list(self._offsets)

    def save_array(self, header: BurstHeader, source: Hashable, values: NDArray) -> None:
        """Replace any earlier `values` of this group and `source`, which have the same shape."""
        offsets = self._offsets.setdefault(header.get_sibling(0), {})
        self._file.seek(offsets.setdefault(source, self._file.seek(0, 2)))
        np.save(self._file, values)

    def load_arrays(self, header: BurstHeader) -> dict[Hashable, NDArray]:
        """The group's arrays by source."""
        arrays = {}
        for source, offset in self._offsets.get(header.get_sibling(0), {}).items():
            self._file.seek(offset)
            arrays[source] = np.load(self._file)
        return arrays
