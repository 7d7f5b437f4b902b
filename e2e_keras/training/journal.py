"""Every call of the link and its output, on disk, so that no block need be sent twice."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from e2e_keras.channels.link import Link
from e2e_keras.core import files
from e2e_keras.core.seeds import Seed
from e2e_keras.core.units import Blocks
from e2e_keras.errors import UserError


class LinkCall(NamedTuple):
    """The field names are the keys in a journal file."""

    sent: Blocks  # [batch, L]
    snr_db: float
    seed: Seed
    received: Blocks  # [batch, *output_shape]


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file:
        try:
            return dict(np.load(file))
        except Exception as error:  # the exception's type depends on which byte is damaged
            raise UserError(f"{path} is damaged; delete it to send its blocks again") from error


class Journal:
    """A file for each call, named START-END by the counts of blocks sent before and after it."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.archive_directory = directory, directory / "archive"

    def read_call(self, start: int, end: int) -> LinkCall | None:
        path = self._get_path(start, end)
        return self._read_file(path) if path.exists() else None

    def read_calls(self) -> Iterator[LinkCall]:
        return (self._read_file(self._get_path(*span)) for span in self._list_spans())

    def write_call(self, start: int, call: LinkCall) -> None:
        with files.write_atomically(
            self._get_path(start, start + len(call.sent))
        ) as temporary_path:
            np.savez(temporary_path, **call._asdict())

    def delete_calls(self, start: int, end: float = np.inf) -> None:
        """Delete the calls whose first block is in the range [`start`, `end`)."""
        for span in self._list_spans():
            if start <= span[0] < end:
                self._get_path(*span).unlink()

    def archive_calls(self) -> None:
        """Exclude all calls from replay, since another version of the trainer requested them."""
        self.archive_directory.mkdir(parents=True, exist_ok=True)
        for path in self.directory.glob("[0-9]*.npz"):
            path.replace(self.archive_directory / path.name)

    def read_archive(self) -> Iterator[tuple[int, Blocks, Blocks]]:
        """(start, transmitted, received) of each archived call, which every format stores."""
        for path in sorted(self.archive_directory.glob("[0-9]*.npz")):
            arrays = read_arrays(path)
            yield int(path.stem.partition("-")[0]), arrays["sent"], arrays["received"]

    def verify_link(self, link: Link) -> bool:
        """Repeat every call, and return whether `link` gives identical outputs.

        If it does not, the journal ends at the first call that differs, with that call's new
        output.
        """
        spans = self._list_spans()
        for (start, _), call in zip(spans, self.read_calls(), strict=True):
            received = link.transmit_checked(call.sent, call.snr_db, call.seed)
            if not np.array_equal(received, call.received):
                self.delete_calls(start)
                self.write_call(start, call._replace(received=received))
                return False
        return bool(spans)

    def _read_file(self, path: Path) -> LinkCall:
        arrays = read_arrays(path)
        seed = tuple(arrays["seed"].tolist())
        return LinkCall(arrays["sent"], float(arrays["snr_db"]), seed, arrays["received"])

    def _get_path(self, start: int, end: int) -> Path:
        return self.directory / f"{start:010d}-{end:010d}.npz"

    def _list_spans(self) -> list[tuple[int, int]]:
        names = (path.stem.split("-") for path in self.directory.glob("[0-9]*-[0-9]*.npz"))
        return sorted((int(start), int(end)) for start, end in names)
