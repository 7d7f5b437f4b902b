"""Codewords to messages of any number of bits, and back: interleave, whiten, regroup."""

from typing import NamedTuple

import numpy as np

from e2e_keras.codes.reed_solomon import Bytes
from e2e_keras.core.seeds import generate_keystream
from e2e_keras.core.units import Floats, Messages, build_bit_table
from e2e_keras.transceivers.base import Decisions


class Codewords(NamedTuple):
    """Received codewords, with a confidence for each byte."""

    values: Bytes  # [words, length]
    confidence: Floats  # [words, length]


def count_blocks(size: int, bits: int) -> int:
    """The number of blocks that carry `size` bytes."""
    return -(-8 * size // bits)


def split_bytes(data: Bytes, bits: int) -> Messages:
    """Bytes [n] as messages, most significant bit first, ending with zero bits."""
    stream = np.unpackbits(data, count=count_blocks(len(data), bits) * bits).reshape(-1, bits)
    return stream @ (1 << np.arange(bits, dtype=np.int32)[::-1])


def pack_codewords(codewords: Bytes, bits: int, label: str) -> Messages:
    """Interleave `codewords` [words, length] byte by byte, whiten them, and return messages.

    Whitening makes every message equally likely, as in training, for any file content.
    """
    return split_bytes(codewords.T.ravel() ^ generate_keystream(label, codewords.size), bits)


def join_messages(decisions: Decisions, bits: int, size: int) -> tuple[Bytes, Floats]:
    """The first `size` bytes, and for each the probability that all its blocks are correct."""
    values = np.packbits(build_bit_table(bits).take(decisions.messages, axis=0))[:size]
    by_bit = np.ones(len(decisions.confidence) * bits, np.float32)
    by_bit[::bits] = decisions.confidence  # once for each block, and again where a byte cuts it
    by_bit[::8] = decisions.confidence[np.arange(0, len(by_bit), 8) // bits]
    return values, np.multiply.reduce([by_bit[bit : 8 * size : 8] for bit in range(8)])


def unpack_codewords(
    decisions: Decisions, bits: int, label: str, length: int, count: int
) -> Codewords:
    """The inverse of `pack_codewords`, for `count` codewords."""
    values, confidence = join_messages(decisions, bits, length * count)
    values = values ^ generate_keystream(label, len(values))
    return Codewords(values.reshape(length, count).T, confidence.reshape(length, count).T)
