"""The input and the output of `send`, for either outer code."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import BinaryIO, NamedTuple

from e2e_keras.errors import UserError
from e2e_keras.iq.raw import Samples
from e2e_keras.runs.directory import Run
from e2e_keras.transfer import ranges
from e2e_keras.transfer.header import CHUNK_BYTES, MAX_FILE_BYTES, BurstHeader, compute_digest


class SendRequest(NamedTuple):
    """The measurements of the run decide a `rate` or a `depth` of None."""

    file: BinaryIO  # seekable
    open_run: Callable[[], Run]
    rate: float | None = None
    depth: int | None = None
    byte_ranges: list[range] | None = None  # only the groups that overlap these are sent

    def load_measurement[Measurement](
        self, load: Callable[[Run], Measurement]
    ) -> Measurement | None:
        """None if `load` fails and `rate` is given, so that no measurement is needed."""
        with suppress(*[] if self.rate is None else [UserError]):
            return load(self.open_run())
        return None

    def measure_file(self) -> tuple[int, bytes]:
        """The file's size and digest."""
        if (size := self.file.seek(0, 2)) > MAX_FILE_BYTES:
            raise UserError(f"a file can have at most {MAX_FILE_BYTES:,} bytes; got {size:,}")
        if invalid := [each for each in self.byte_ranges or [] if each.stop > size]:
            raise UserError(
                f"byte range {ranges.format_ranges(invalid)} exceeds the file's {size:,} bytes"
            )
        self.file.seek(0)
        return size, compute_digest(iter(partial(self.file.read, CHUNK_BYTES), b""))

    def iterate_groups[Header: BurstHeader](self, first: Header) -> Iterable[Header]:
        """The first header of each group to send."""
        for group_index in range(first.group_count):
            header = first.get_sibling(group_index * first.depth)
            if not self.byte_ranges or ranges.has_overlap(self.byte_ranges, header.byte_range):
                yield header

    def read_content(self, header: BurstHeader) -> bytes:
        self.file.seek(header.byte_range.start)
        return self.file.read(len(header.byte_range))


class Transmission(NamedTuple):
    chunks: Iterable[Samples]
    use_count: int  # symbols transmitted
    byte_count: int  # of the file
    rate: float
    depth: int
