"""A file is split into groups of bursts, and each codeword spans its group.

Every burst has its own header, so its position is known even if other bursts are lost.
"""

import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from e2e_keras.codes.bicm import CodedModulation, code_for
from e2e_keras.codes.ldpc.graph import MAX_K, MAX_K_GRAPH_2
from e2e_keras.core.information import compute_bit_loss, compute_llr_margins
from e2e_keras.core.seeds import generate_keystream
from e2e_keras.core.units import Floats, Messages
from e2e_keras.errors import UserError
from e2e_keras.transfer.header import (
    CRC_BYTES,
    DIGEST_BYTES,
    MAX_DEPTH,
    MAX_FILE_BYTES,
    BurstHeader,
    append_crc,
)

VERSION = 3
RATE_STEPS = 1000
MIN_RATE, MAX_RATE = 0.05, 0.93
FIELDS = struct.Struct(f">BHBI5s3s{DIGEST_BYTES}s")
HEADER_BITS = 8 * (FIELDS.size + CRC_BYTES)
HEADER_LENGTHS = (768, 1024, 2048, 4608, 9216)  # code bits
# The header's maximum rate relative to the payload's: short codes need more margin.
MAX_HEADER_RATE_RATIO = 0.625
MIN_BURST_BITS = 2**14  # per burst, so that the longest header leaves space for a payload
CLASS_COUNT = 4  # reliability classes of the label bits
MIN_CODEWORDS_FOR_SPARE = 64  # from this many in a group, the last is the XOR of the others


class BurstCapacity(NamedTuple):
    """The space in a burst for its header and payload."""

    message_count: int
    bits: int  # per message


@lru_cache(16)
def _build_mapping(k: int, n: int, classes: tuple[int, ...]) -> CodedModulation:
    return CodedModulation(code_for(k / n, n), classes)


@cache
def _build_permutation(message_count: int) -> NDArray:
    """A permutation of a burst's messages, so that each codeword meets every frame position."""
    return np.random.RandomState(0).permutation(message_count)  # stable across NumPy versions


def _build_header_mapping(length: int, bits: int) -> CodedModulation:
    return _build_mapping(HEADER_BITS, length, (0,) * bits)


@dataclass(frozen=True)
class LdpcHeader(BurstHeader):
    burst_capacity: BurstCapacity  # not sent
    rate_steps: int  # the code rate is steps / RATE_STEPS
    classes: tuple[int, ...]  # the reliability class of each label bit; larger is more reliable

    @property
    def rate(self) -> float:
        return self.rate_steps / RATE_STEPS

    @property
    def header_length(self) -> int:
        lengths = (
            n for n in HEADER_LENGTHS if MAX_HEADER_RATE_RATIO * self.rate * n >= HEADER_BITS
        )
        return next(lengths, HEADER_LENGTHS[-1])

    @property
    def payload_message_count(self) -> int:
        """The number of payload messages in a burst."""
        return self.burst_capacity.message_count - math.ceil(
            self.header_length / self.burst_capacity.bits
        )

    @property
    def codeword_count(self) -> int:
        """The number of codewords in a group: the minimum that the code's largest k allows."""
        max_k = MAX_K if self.rate > 0.26 else MAX_K_GRAPH_2
        bits = self.depth * self.payload_message_count * self.burst_capacity.bits
        return -(-bits * self.rate_steps // (max_k * RATE_STEPS))

    @property
    def codeword_messages(self) -> int:
        return self.depth * self.payload_message_count // self.codeword_count

    @property
    def codeword_bytes(self) -> int:
        return (
            self.codeword_messages * self.burst_capacity.bits * self.rate_steps // (8 * RATE_STEPS)
        )

    @property
    def data_codeword_count(self) -> int:
        return self.codeword_count - (self.codeword_count >= MIN_CODEWORDS_FOR_SPARE)

    @property
    def capacity(self) -> int:
        return self.data_codeword_count * self.codeword_bytes - CRC_BYTES

    @property
    def group_count(self) -> int:
        """An empty file has one group."""
        return max(super().group_count, 1)

    @property
    def header_indices(self) -> NDArray:
        """The indices in a burst of the header's messages."""
        return _build_permutation(self.burst_capacity.message_count)[: -self.payload_message_count]

    @property
    def mapping(self) -> CodedModulation:
        return _build_mapping(
            8 * self.codeword_bytes, self.codeword_messages * self.burst_capacity.bits, self.classes
        )

    @property
    def _fields(self) -> bytes:
        classes = sum(each * CLASS_COUNT**n for n, each in enumerate(self.classes)).to_bytes(3)
        size = self.file_size.to_bytes(5)
        return FIELDS.pack(
            VERSION, self.rate_steps, self.depth, self.sequence, size, classes, self.digest
        )

    def encode_group(self, content: bytes) -> Messages:
        """[depth, messages]: the bursts that carry `content`. `self` is their first header."""
        size = self.data_codeword_count * self.codeword_bytes
        data = np.frombuffer(append_crc(content, self._fields).ljust(size, b"\0"), np.uint8)
        data = (data ^ self._generate_keystream(size)).reshape(self.data_codeword_count, -1)
        codewords = np.vstack([data, np.bitwise_xor.reduce(data)])[: self.codeword_count]
        interleaved = (
            self.mapping.messages(np.unpackbits(codewords, 1)).reshape(self.codeword_count, -1).T
        )
        payloads = np.resize(interleaved, (self.depth, self.payload_message_count))
        headers = [self.get_sibling(index).encode_header() for index in range(self.depth)]
        joined = np.hstack([headers, payloads])
        bursts = np.empty_like(joined)
        bursts[:, _build_permutation(self.burst_capacity.message_count)] = joined
        return bursts

    def _generate_keystream(self, size: int) -> NDArray:
        """Whitening makes every message equally likely, as in training, for any file content."""
        return generate_keystream(f"payload {self.sequence}", size)

    def encode_header(self) -> Messages:
        data = np.frombuffer(append_crc(self._fields), np.uint8) ^ generate_keystream(
            "header", HEADER_BITS // 8
        )
        return _build_header_mapping(self.header_length, self.burst_capacity.bits).messages(
            [np.unpackbits(data)]
        )

    @classmethod
    def from_llr(cls, llr: Floats, lengths: Iterable[int]) -> LdpcHeader | None:
        """Decode a burst's header from its LLRs [messages, bits], trying each of `lengths`."""
        burst_capacity, indices = BurstCapacity(*llr.shape), _build_permutation(len(llr))
        for length in lengths:
            header_llr = llr[indices[: math.ceil(length / burst_capacity.bits)]]
            data = np.packbits(
                _build_header_mapping(length, burst_capacity.bits).decode(header_llr, 1)
            )
            fields = (data ^ generate_keystream("header", len(data))).tobytes()
            if fields == append_crc(fields[: FIELDS.size]) and (
                header := cls._parse_fields(fields, burst_capacity)
            ):
                return header
        return None

    @classmethod
    def _parse_fields(cls, fields: bytes, burst_capacity: BurstCapacity) -> LdpcHeader | None:
        version, rate_steps, depth, sequence, size, classes, digest = FIELDS.unpack(
            fields[: FIELDS.size]
        )
        if version != VERSION:
            raise UserError(f"the bursts have format {version}; this e2e-keras reads {VERSION}")
        ranks = tuple(
            int.from_bytes(classes) // CLASS_COUNT**n % CLASS_COUNT
            for n in range(burst_capacity.bits)
        )
        header = cls(
            burst_capacity,
            rate_steps,
            ranks,
            file_size=int.from_bytes(size),
            depth=depth,
            digest=digest,
            sequence=sequence,
        )
        is_valid = MIN_RATE <= header.rate <= MAX_RATE and 0 < depth <= MAX_DEPTH
        return header if is_valid and header.file_size <= MAX_FILE_BYTES else None

    def extract_payload(self, llr: Floats) -> Floats:
        """The payload's rows of a burst's LLRs [messages, bits]."""
        return llr.take(_build_permutation(len(llr))[-self.payload_message_count :], 0)

    def decode_payload(self, payloads: Floats) -> tuple[bytes, float] | None:
        """Decode the group that this header starts, from LLRs [depth, messages, bits].

        Returns its bytes and its codewords' median GMI per label bit, or None if its CRC fails.
        """
        count, bits = self.codeword_count, self.burst_capacity.bits
        interleaved = payloads.reshape(-1, bits)[: count * self.codeword_messages].reshape(
            -1, count, bits
        )
        llr = interleaved.swapaxes(0, 1).reshape(-1, bits)
        data = self.mapping.decode(llr, count)
        losses = (
            compute_bit_loss(compute_llr_margins(llr, self.mapping.messages(data)))
            .reshape(count, -1)
            .mean(1)
        )
        codewords = np.packbits(data, 1)
        if count > self.data_codeword_count:  # rebuild the codeword that agrees least with its LLRs
            codewords[losses.argmax()] ^= np.bitwise_xor.reduce(codewords)
        whitened = codewords[: self.data_codeword_count].ravel()
        dewhitened = (whitened ^ self._generate_keystream(len(whitened))).tobytes()
        content = dewhitened[: len(self.byte_range)]
        if not dewhitened.startswith(append_crc(content, self._fields)):
            return None
        return content, 1 - float(np.median(losses))
