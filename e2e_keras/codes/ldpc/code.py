"""The public LDPC class, which checks its inputs and splits the work among the cores."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from e2e_keras.codes.ldpc import encoder
from e2e_keras.codes.ldpc.graph import build_graph
from e2e_keras.errors import UserError
from e2e_keras.runtime import tiles

ENCODE_TILE_ROWS = 512
# SIMD lanes idle at the end of a tile, so tiles are as large as a prompt Ctrl-C allows.
MAX_DECODE_TILE_VALUES = 2**23
MIN_DECODE_TILE_ROWS = 32


class LDPC:
    """The 5G NR code that sends `k` bits as `n`: redundancy version 0, and no bit interleaver."""

    def __init__(self, k: int, n: int) -> None:
        self.graph = build_graph(k, n)
        self.k, self.n = int(k), int(n)
        self._checks = self.graph.list_checks()
        self._positions = np.unique(self.graph.sent_positions).astype(np.uint32)

    def __repr__(self) -> str:
        return f"LDPC(k={self.k}, n={self.n})"

    @property
    def rate(self) -> float:
        return self.k / self.n

    def check_decodable(self) -> None:
        """Raise `UserError` if the decoder could not recover every punctured data bit."""
        if not self._is_decodable:
            raise UserError(
                f"{self} sends too little parity to be decoded, even without noise; "
                "choose a longer code, or a rate of at most 0.9"
            )

    @cached_property
    def _is_decodable(self) -> bool:
        """Erasure decoding: a check with one unknown bit determines that bit."""
        offsets, bits = self._checks
        unknown = np.ones(bits.max() + 1, bool)
        unknown[self._positions] = False
        while unknown[: self.k].any():
            counts = np.add.reduceat(unknown[bits], offsets[:-1])
            if not (counts == 1).any():
                return False
            unknown[bits[np.repeat(counts == 1, np.diff(offsets))]] = False
        return True

    def encode(self, data: ArrayLike) -> NDArray[np.uint8]:
        """Bits [batch, k] to bits [batch, n]."""
        data = _validate_rows(data, self.k, "bits")
        ones = data == 1
        if np.count_nonzero(ones) != np.count_nonzero(data):
            raise UserError(f"{self} encodes bits that are 0 or 1; got other values")
        return tiles.map_tiles(
            lambda tile: [encoder.encode(self.graph, tile)], ones, ENCODE_TILE_ROWS
        )[0]

    def decode(self, llr: ArrayLike) -> NDArray[np.uint8]:
        """LLRs [batch, n], each log P(0)/P(1), to bits [batch, k].

        Rows are independent, and each may have any positive scale.
        """
        from e2e_keras.codes.ldpc import decoder

        def decode_tile(tile: NDArray) -> list[NDArray]:
            tile = _cast_to_float32(tile)
            if np.isnan(tile.max(initial=0)):
                raise UserError(f"{self} cannot decode LLRs that are NaN")
            return [decoder.decode(tile, self.k, self._positions, *self._checks)]

        llr = _validate_rows(llr, self.n, "LLRs")
        self.check_decodable()
        row_count = min(-(-len(llr) // tiles.CORE_COUNT), MAX_DECODE_TILE_VALUES // self.n)
        return tiles.map_tiles(decode_tile, llr, max(row_count, MIN_DECODE_TILE_ROWS))[0]


def _cast_to_float32(llr: NDArray) -> NDArray:
    """If a value is out of range, each row is first scaled by a power of two to a median near 1."""
    try:
        with np.errstate(over="raise", under="raise"):
            return np.ascontiguousarray(llr, np.float32)
    except FloatingPointError:
        exponents = np.ma.array(np.frexp(llr)[1], mask=(llr == 0) | ~np.isfinite(llr))
        shifts = np.ma.median(exponents, 1, keepdims=True).filled(0).astype(int)
        with np.errstate(over="ignore", under="ignore"):
            return np.ascontiguousarray(np.ldexp(llr, -shifts), np.float32)


def _validate_rows(values: ArrayLike, width: int, name: str) -> NDArray:
    array = np.asarray(values)
    if array.ndim != 2 or array.shape[1] != width or array.dtype.kind not in "biuf":
        raise UserError(
            f"the code takes real {name} of shape [batch, {width}]; "
            f"got {array.dtype} {list(array.shape)}"
        )
    return array
