"""Bit-interleaved coded modulation: LDPC codewords carried by the label bits of messages."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from e2e_keras.codes.ldpc import LDPC, MAX_RATE, MIN_K, MIN_RATE
from e2e_keras.errors import UserError
from e2e_keras.runtime import tiles

__all__ = ["MAX_RATE", "MIN_RATE", "CodedModulation", "code_for"]

MAX_LABEL_BITS = MIN_K  # so that one codeword's data can pad a message


def code_for(rate: float, length: int) -> LDPC:
    """The code of `length` bits whose rate is nearest to `rate`."""
    if not MIN_RATE <= rate <= MAX_RATE:
        raise UserError(f"the code rate must be from {MIN_RATE:.3g} to {MAX_RATE}; got {rate}")
    # Rounding must not take an allowed rate out of the range.
    k = min(max(round(rate * length), math.ceil(MIN_RATE * length)), math.floor(MAX_RATE * length))
    try:
        code = LDPC(k, length)
        code.check_decodable()
    except UserError as error:
        raise UserError(f"no code has rate {rate:g} and length {length}: {error}") from None
    return code


class CodedModulation:
    """Maps consecutive codewords onto the label bits of a stream of messages.

    `reliability` [bits] scores each label bit, most significant first; larger is more reliable.
    Only the ranking matters. The transmitter and receiver must use the same one.
    """

    def __init__(self, code: LDPC, reliability: ArrayLike) -> None:
        scores = np.asarray(reliability, float)
        if scores.ndim != 1 or not 1 <= len(scores) <= MAX_LABEL_BITS or np.isnan(scores).any():
            raise UserError(
                f"reliability must hold a number for each of 1 to {MAX_LABEL_BITS} label bits; "
                f"got {scores.tolist()}"
            )
        self.code, self.bits = code, len(scores)
        # After this many codewords, one starts on a message's first bit again.
        period = self.bits // math.gcd(code.n, self.bits)
        self._positions = [
            _assign_positions(np.roll(scores, -i * code.n), code.n) for i in range(period)
        ]
        self._inverse_positions = [np.argsort(positions) for positions in self._positions]

    def message_count(self, codewords: int) -> int:
        return -(-codewords * self.code.n // self.bits)

    def messages(self, data: ArrayLike) -> NDArray[np.int32]:
        """Bits [codewords, k] to messages [message_count(codewords)]."""
        words = _permute_rows(self.code.encode(data), self._inverse_positions)
        # Zero padding would favour some messages, so pad with data bits that the code punctures.
        padding = np.asarray(data)[-1:, : -words.size % self.bits].astype(np.uint8)
        labels = np.concatenate([words.ravel(), padding.ravel()]).reshape(-1, self.bits)
        messages = np.zeros(len(labels), np.int32)
        for column in labels.T:
            messages <<= 1
            messages |= column
        return messages

    def decode(self, llr: ArrayLike, codewords: int) -> NDArray[np.uint8]:
        """LLRs [messages, bits] to bits [codewords, k]. Spare rows at the end are ignored."""
        return self.code.decode(self.codeword_llrs(llr, codewords))

    def codeword_llrs(self, llr: ArrayLike, codewords: int) -> NDArray:
        """The same LLRs as [codewords, n], in the code's own order, for another decoder."""
        llr, message_count = np.asarray(llr), self.message_count(codewords)
        if llr.ndim != 2 or llr.shape[1] != self.bits or not 0 <= message_count <= len(llr):
            raise UserError(
                f"{codewords} codewords need LLRs of shape [{message_count} or more, {self.bits}]; "
                f"got {list(llr.shape)}"
            )
        stream = llr.ravel()[: codewords * self.code.n].reshape(codewords, self.code.n)
        return _permute_rows(stream, self._positions)


def _assign_positions(scores: NDArray, n: int) -> NDArray:
    """[n]: where each bit of a codeword goes among n label bits whose `scores` repeat.

    Bits are sent as data, core parity, then extension parity, in falling order of importance.
    """
    # Ties are shuffled, which spreads fades and keeps the copies of a repeated bit apart.
    # RandomState, unlike Generator, gives the same values in every version of NumPy.
    shuffled = np.random.RandomState(0).permutation(n)
    return np.lexsort((shuffled, -np.resize(scores, n)))


def _permute_rows(rows: NDArray, orders: list[NDArray]) -> NDArray:
    """Row i of `rows` [codewords, n], taken in the order `orders[i % len(orders)]`."""
    period = len(orders)

    def permute_tile(tile: NDArray) -> list[NDArray]:
        result = np.empty_like(tile)
        for phase, order in enumerate(orders):
            result[phase::period] = tile[phase::period].take(order, 1)
        return [result]

    return tiles.map_tiles(
        permute_tile, rows, period * tiles.count_tile_rows(period * rows.shape[1])
    )[0]
