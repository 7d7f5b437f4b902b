"""What the headers of all burst formats have in common."""

import hashlib
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

MAX_DEPTH = 32  # bursts in a group
MAX_FILE_BYTES = 2**38  # a much larger file would overflow the sequence number
CRC_BYTES = 4
DIGEST_BYTES = 16
CHUNK_BYTES = 2**18  # read from a file at a time


def compute_digest(chunks: Iterable[bytes]) -> bytes:
    digest = hashlib.blake2b(digest_size=DIGEST_BYTES)
    for chunk in chunks:
        digest.update(chunk)
    return digest.digest()


def append_crc(data: bytes, context: bytes = b"") -> bytes:
    """The CRC also covers `context`, which is not included in the result."""
    return data + zlib.crc32(context + data).to_bytes(CRC_BYTES)


@dataclass(frozen=True, kw_only=True)
class BurstHeader:
    """Identifies a burst's file and its position there. Codewords span a group of bursts."""

    file_size: int
    depth: int = 1  # bursts in each group
    digest: bytes = bytes(DIGEST_BYTES)
    sequence: int = 0

    @property
    def capacity(self) -> int:
        """File bytes in a full group."""
        raise NotImplementedError

    @property
    def group_count(self) -> int:
        return -(-self.file_size // self.capacity)

    @property
    def burst_index(self) -> int:
        """Within the group, from 0."""
        return self.sequence % self.depth

    @property
    def byte_range(self) -> range:
        """The part of the file that this burst's group holds."""
        start = self.sequence // self.depth * self.capacity
        return range(start, min(start + self.capacity, self.file_size))

    def get_sibling(self, burst_index: int) -> Self:
        """The header of the burst at `burst_index`, counted from the start of this group."""
        return replace(self, sequence=self.sequence - self.burst_index + burst_index)
