"""Reassemble files from their groups, and track which bytes are missing."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

from e2e_keras.transfer import ranges
from e2e_keras.transfer.header import CHUNK_BYTES, BurstHeader
from e2e_keras.transfer.reader import DecodedGroup


class PartialFile:
    """A file that is assembled in the temporary file `storage`, starting at `offset`."""

    def __init__(self, header: BurstHeader, storage: BinaryIO, offset: int) -> None:
        self.header, self._storage, self._offset = header, storage, offset
        self.lost_ranges = [range(header.file_size)] if header.file_size else []

    @property
    def lost_byte_count(self) -> int:
        return sum(map(len, self.lost_ranges))

    def write_group(self, header: BurstHeader, content: bytes) -> None:
        self._storage.seek(self._offset + header.byte_range.start)
        self._storage.write(content)
        self.lost_ranges = ranges.subtract_range(self.lost_ranges, header.byte_range)

    def iterate_content(self) -> Iterator[bytes]:
        """Lost bytes are zeros."""
        self._storage.seek(self._offset)
        for start in range(0, self.header.file_size, CHUNK_BYTES):
            size = min(CHUNK_BYTES, self.header.file_size - start)
            yield self._storage.read(size).ljust(size, b"\0")


class FileAssembler:
    """Assembles every file that it is given groups of, until one of them is complete."""

    def __init__(self, storage: BinaryIO) -> None:
        self._storage, self._end_offset = storage, 0
        self._files: dict[bytes, PartialFile] = {}
        self.digests: set[bytes] = set()  # of all files, including those that were not accepted
        self.is_complete = False
        self.has_rejected_complete_file = False  # set by `add_groups`, and cleared by its caller

    @property
    def best_file(self) -> PartialFile | None:
        """The complete file, or else the one with the most bytes recovered."""
        return max(
            self._files.values(),
            key=lambda file: (not file.lost_ranges, file.header.file_size - file.lost_byte_count),
            default=None,
        )

    def add_groups(
        self, groups: Iterable[DecodedGroup], has_closing_burst: bool, accepts_new_files: bool
    ) -> None:
        """Stop after a complete file and any closing burst, because a live stream has no end."""
        rejected: dict[bytes, list[range]] = {}  # the lost ranges of each file that is not accepted
        for header, content in groups:
            if self.is_complete:
                return
            self.digests.add(header.digest)
            if header.digest not in self._files and accepts_new_files:
                self._files[header.digest] = PartialFile(header, self._storage, self._end_offset)
                self._end_offset += header.file_size
            if file := self._files.get(header.digest):
                if content:
                    file.write_group(header, content)
                self.is_complete = not file.lost_ranges
            elif content:
                lost = rejected.get(header.digest, [range(header.file_size)])
                rejected[header.digest] = ranges.subtract_range(lost, header.byte_range)
                self.has_rejected_complete_file |= not rejected[header.digest]
            if self.is_complete and not (content and has_closing_burst):
                return
