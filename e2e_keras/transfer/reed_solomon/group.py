"""A burst is a marker, training blocks, a header and a payload, each a whole number of blocks."""

import struct
from dataclasses import dataclass, replace

import numpy as np

from e2e_keras.codes import reed_solomon
from e2e_keras.core.seeds import generate_keystream
from e2e_keras.core.units import Messages
from e2e_keras.errors import UserError
from e2e_keras.transceivers.base import Decisions
from e2e_keras.transfer import packing
from e2e_keras.transfer.header import (
    CRC_BYTES,
    DIGEST_BYTES,
    MAX_DEPTH,
    MAX_FILE_BYTES,
    BurstHeader,
    append_crc,
)
from e2e_keras.transfer.packing import Codewords
from e2e_keras.transfer.reed_solomon import marker

VERSION = 2  # format 1 is the same with a depth of 1, and is written wherever that is enough
TRAINING_BLOCKS = 64
CODEWORD_BYTES = 255  # of a payload
CODEWORDS_PER_BIT = 8  # so that a full payload is 16,320 blocks, whatever their number of bits
PAYLOAD_BLOCKS = 8 * CODEWORDS_PER_BIT * CODEWORD_BYTES
BATCH_CODEWORDS = 96  # bounds the outer code's working memory
MAX_GROUP_SAMPLES = 2**24  # the receiver holds a group's samples, so long blocks get fewer bursts
SIZE_BITS = 56  # the width of the file size field; the byte above it holds depth − 1
FIELDS = struct.Struct(f">BBIQ{DIGEST_BYTES}s")
HEADER_PARITY = 126
HEADER_BYTES = FIELDS.size + CRC_BYTES + HEADER_PARITY


def build_training(bits: int) -> Messages:
    """Known messages, from which the receiver finds exact timing, scale and phase."""
    return packing.split_bytes(generate_keystream("training", TRAINING_BLOCKS * bits // 8), bits)


def count_header_blocks(bits: int) -> int:
    return packing.count_blocks(HEADER_BYTES, bits)


def get_max_depth(length: int) -> int:
    """The maximum number of bursts in a group, for blocks of `length` samples."""
    return min(max(MAX_GROUP_SAMPLES // (PAYLOAD_BLOCKS * length), 4), MAX_DEPTH)


@dataclass(frozen=True)
class ReedSolomonHeader(BurstHeader):
    bits: int  # per message; not sent
    parity: int  # check bytes in each payload codeword

    @property
    def capacity(self) -> int:
        return (
            self.depth * CODEWORDS_PER_BIT * self.bits * (CODEWORD_BYTES - self.parity) - CRC_BYTES
        )

    @property
    def closing(self) -> ReedSolomonHeader:
        """The header of the burst after the last group, which has no payload."""
        return replace(self, sequence=self.group_count * self.depth)

    @property
    def payload_burst_blocks(self) -> int:
        """The total number of blocks in the file's bursts, except the closing one."""
        count = self.closing.sequence
        first, last = replace(self, sequence=0), replace(self, sequence=count - 1)
        return (count - 1) * first.block_count + last.block_count if count else 0

    @property
    def codeword_count(self) -> int:
        """Codewords in the group. A deep group is padded, so that each spans all its bursts."""
        size = self.capacity if self.depth > 1 else len(self.byte_range)
        return -(-(size + CRC_BYTES) // (CODEWORD_BYTES - self.parity)) if self.byte_range else 0

    @property
    def payload_block_count(self) -> int:
        return packing.count_blocks(self.codeword_count // self.depth * CODEWORD_BYTES, self.bits)

    @property
    def block_count(self) -> int:
        """The number of blocks in this burst, including its marker, training and header."""
        known_count = marker.BLOCK_COUNT + TRAINING_BLOCKS + count_header_blocks(self.bits)
        return known_count + self.payload_block_count

    @property
    def code(self) -> reed_solomon.ReedSolomon:
        return reed_solomon.get_code(CODEWORD_BYTES, self.parity)

    @property
    def _fields(self) -> bytes:
        version, extent = min(self.depth, VERSION), (self.depth - 1) << SIZE_BITS | self.file_size
        return FIELDS.pack(version, self.parity, self.sequence, extent, self.digest)

    def encode_header(self) -> Messages:
        data = np.frombuffer(append_crc(self._fields), np.uint8)
        codeword = reed_solomon.get_code(HEADER_BYTES, HEADER_PARITY).encode(data[None])
        return packing.pack_codewords(codeword, self.bits, "header")

    @classmethod
    def from_decisions(cls, decisions: Decisions, bits: int) -> ReedSolomonHeader | None:
        received = packing.unpack_codewords(decisions, bits, "header", HEADER_BYTES, 1)
        codeword = reed_solomon.get_code(HEADER_BYTES, HEADER_PARITY).decode(*received)[0].tobytes()
        fields = codeword[: FIELDS.size]
        if not codeword.startswith(append_crc(fields)):
            return None
        version, parity, sequence, extent, digest = FIELDS.unpack(fields)
        if not 1 <= version <= VERSION:
            raise UserError(
                f"the bursts have format {version}; this e2e-keras reads up to {VERSION}"
            )
        extra_bursts, size = divmod(extent, 2**SIZE_BITS)
        depth = extra_bursts + 1
        if not (0 < parity < CODEWORD_BYTES and size <= MAX_FILE_BYTES and depth <= MAX_DEPTH):
            return None
        return cls(bits, parity, file_size=size, depth=depth, digest=digest, sequence=sequence)

    @property
    def _label(self) -> str:
        return f"payload {self.get_sibling(0).sequence}"

    def _append_crc(self, content: bytes) -> bytes:
        return append_crc(content, self.get_sibling(0)._fields)

    @property
    def _batches(self) -> list[slice]:
        return [
            slice(n, n + BATCH_CODEWORDS) for n in range(0, self.codeword_count, BATCH_CODEWORDS)
        ]

    def encode_payload(self, content: bytes) -> Messages:
        """[depth × payload_block_count]: the group's payloads, concatenated."""
        size = self.codeword_count * (CODEWORD_BYTES - self.parity)
        padded = self._append_crc(content).ljust(size, b"\0")
        data = np.frombuffer(padded, np.uint8).reshape(self.codeword_count, -1)
        codewords = np.concatenate([self.code.encode(data[batch]) for batch in self._batches])
        return packing.pack_codewords(codewords, self.bits, self._label)

    def unpack_payload(self, decisions: Decisions) -> Codewords:
        """The received codewords, from the decisions on the group's concatenated payloads."""
        return packing.unpack_codewords(
            decisions, self.bits, self._label, CODEWORD_BYTES, self.codeword_count
        )

    def decode_payload(self, received: Codewords) -> bytes | None:
        """The file's bytes, if the CRC confirms them."""
        data = b""
        for batch in self._batches:
            codewords, is_valid = self.code.decode(
                received.values[batch], received.confidence[batch]
            )
            data += codewords[:, : -self.parity].tobytes()
            if len(data) >= len(self.byte_range) + CRC_BYTES or not is_valid.all():
                break
        content = data[: len(self.byte_range)]
        return content if data.startswith(self._append_crc(content)) else None
