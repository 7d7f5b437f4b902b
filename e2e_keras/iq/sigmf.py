"""SigMF recordings: a metadata and data pair, or an archive of the two.

The `sigmf` library confuses the recordings in an archive, and reads the headers between capture
segments as samples, so this module computes the layout itself.
"""

import hashlib
import json
import lzma
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np

from e2e_keras.core.files import write_user_output
from e2e_keras.core.pipes import SIGMF_SUFFIXES, find_sigmf_pair, is_device
from e2e_keras.errors import UserError
from e2e_keras.iq import raw
from e2e_keras.iq.raw import Metadata, Samples

EXTENSIONS = ("sigmf-meta", "sigmf-data", "sigmf.gz", "sigmf.xz", "sigmf.zip")
DATATYPE = re.compile(r"([cr])(?:(f)(32|64)|([iu])(8|16|32))(?:_([lb])e)?")
ARCHIVE_ERRORS = (tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError)
METADATA_ERRORS = (ValueError, KeyError, TypeError, AttributeError)


def read_metadata(path: Path) -> Metadata:
    with _open_recording(path) as (metadata, _, size):
        encoding = _parse_datatype(metadata["global"]["core:datatype"])
        rate = float(metadata["global"].get("core:sample_rate") or 0)
        return Metadata(
            rate if 0 < rate < np.inf else None, size // encoding.sample_bytes, encoding.is_integer
        )


def stream_sigmf(path: Path, allow_damage: bool) -> Iterator[Samples]:
    with _open_recording(path) as recording:
        yield from _stream_segments(*recording, allow_damage)


@contextmanager
def _open_recording(path: Path) -> Iterator[tuple[Any, IO[bytes], int]]:
    path.stat()
    try:
        with ExitStack() as stack:
            yield (_open_pair if find_sigmf_pair(path) else _open_archive)(path, stack)
    except (*ARCHIVE_ERRORS, *METADATA_ERRORS) as error:
        reason = (
            f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        )
        raise UserError(f"it is not a whole SigMF recording ({reason})") from error


def _open_pair(path: Path, stack: ExitStack) -> tuple[Any, IO[bytes], int]:
    meta, data = find_sigmf_pair(path)
    metadata = json.loads(meta.read_bytes())
    if dataset_name := metadata["global"].get("core:dataset"):
        data = meta.with_name(dataset_name)
    return metadata, stack.enter_context(data.open("rb")), data.stat().st_size


def _open_archive(path: Path, stack: ExitStack) -> tuple[Any, IO[bytes], int]:
    open_member: Any
    if path.suffix.lower() == ".zip":
        zip_file = stack.enter_context(zipfile.ZipFile(path))
        sizes, open_member = {m.filename: m.file_size for m in zip_file.infolist()}, zip_file.open
    else:
        tar = stack.enter_context(tarfile.open(path))  # noqa: SIM115
        sizes, open_member = {m.name: m.size for m in tar if m.isfile()}, tar.extractfile
    # macOS adds a "._" AppleDouble file beside each file.
    members = {name.lower(): name for name in sizes if not Path(name).name.startswith("._")}
    meta_names = [name for name in members if name.endswith(SIGMF_SUFFIXES[0])]
    if len(meta_names) != 1:
        found = ", ".join(Path(members[name]).stem for name in meta_names[:5]) or "none"
        raise UserError(f"it holds {len(meta_names)} recordings ({found}); unpack it and name one")
    metadata = json.load(stack.enter_context(open_member(members[meta_names[0]])))
    directory, slash, meta = meta_names[0].rpartition("/")
    dataset_name = metadata["global"].get("core:dataset") or Path(meta).stem + SIGMF_SUFFIXES[1]
    data = members[directory + slash + dataset_name.lower()]
    return metadata, stack.enter_context(open_member(data)), sizes[data]


def _parse_datatype(datatype: str) -> raw.Encoding:
    """Integers are scaled so that full scale is 1."""
    if not (match := DATATYPE.fullmatch(datatype)):
        raise ValueError(f"its core:datatype is {datatype!r}")
    kind, bits, axis_count = match[2] or match[4], int(match[3] or match[5]), 1 + (match[1] == "c")
    dtype = np.dtype(f"{'>' if match[6] == 'b' else '<'}{kind}{bits // 8}")
    full_scale = 1.0 if kind == "f" else 2.0 ** (bits - 1)
    return raw.Encoding(dtype, full_scale * (kind == "u"), full_scale, axis_count)


def _stream_segments(
    metadata: Any, data: IO[bytes], size: int, allow_damage: bool
) -> Iterator[Samples]:
    fields = metadata["global"]
    encoding = _parse_datatype(fields["core:datatype"])
    if (channel_count := fields.get("core:num_channels", 1)) != 1:
        raise UserError(f"it holds {channel_count} channels; save one of them")

    def get_start_indices(entries: list[Any]) -> list[int]:
        """Each entry's first sample in the data file. Only some writers add `core:offset`."""
        indices = [each.get("core:sample_start", 0) for each in entries]
        offset = fields.get("core:offset", 0)
        return (
            [index - offset for index in indices] if min(indices, default=0) >= offset else indices
        )

    captures, annotations = metadata.get("captures", []), metadata.get("annotations", [])
    header_sizes = [0, *(each.get("core:header_bytes", 0) for each in captures)]
    starts = [0, *(index * encoding.sample_bytes for index in get_start_indices(captures))]
    trailing_bytes = fields.get("core:trailing_bytes", 0)
    if min(*header_sizes, trailing_bytes) < 0 or starts != sorted(starts):
        raise ValueError("its captures are out of order, or a count of bytes is negative")
    end, segment_count = size - trailing_bytes, 1  # `starts` and `end` exclude the header bytes
    # The specification says to ignore a segment that starts past the data.
    while segment_count < len(starts) and starts[segment_count] < end:
        end -= header_sizes[segment_count]
        segment_count += 1
    if not allow_damage:
        counts = [each.get("core:sample_count", 0) for each in annotations]
        stops = map(sum, zip(get_start_indices(annotations), counts, strict=True))
        if end % encoding.sample_bytes:
            raise ValueError("its data is not an integer number of samples")
        if end < max(stops, default=0) * encoding.sample_bytes:
            raise ValueError("its data ends before the last annotation")
        if expected_hash := fields.get("core:sha512"):
            if hashlib.file_digest(data, "sha512").hexdigest() != expected_hash.lower():  # type: ignore[call-overload]
                raise ValueError("its data does not match its hash")
            data.seek(0)
    for index, (start, stop) in enumerate(pairwise([*starts[:segment_count], end])):
        data.seek(header_sizes[index], 1)
        yield from raw.stream_raw(data, encoding, allow_damage, max(stop - start, 0))


def write_sigmf(
    path: Path, chunks: Iterable[Samples], sample_rate_hz: float, overwrite: bool
) -> None:
    """Write cf32 samples as a pair of files or, for NAME.sigmf, as an archive."""
    if any(map(is_device, find_sigmf_pair(path) or [path])):
        raise UserError(f"{path} is a pipe or a device, and SigMF needs regular files")
    if pair := find_sigmf_pair(path):
        with (
            write_user_output(pair[0], overwrite) as meta,
            write_user_output(pair[1], overwrite) as data,
        ):
            _write_pair(meta, data, chunks, sample_rate_hz)
    elif path.suffix.lower() == ".sigmf":
        with (
            write_user_output(path, overwrite) as temporary_path,
            tempfile.TemporaryDirectory(dir=temporary_path.parent) as staging_directory,
            tarfile.open(temporary_path, "w", format=tarfile.PAX_FORMAT) as archive,
        ):
            stem = Path(staging_directory, path.name)
            meta, data = stem.with_suffix(".sigmf-meta"), stem.with_suffix(".sigmf-data")
            _write_pair(meta, data, chunks, sample_rate_hz)
            archive.add(staging_directory, path.stem)
    else:
        raise UserError(f"to write SigMF, end {path} in .sigmf, .sigmf-meta or .sigmf-data")


def _write_pair(meta: Path, data: Path, chunks: Iterable[Samples], sample_rate_hz: float) -> None:
    with data.open("wb") as file:
        for chunk in chunks:
            file.write(chunk.astype("<c8").tobytes())
    fields = {
        "core:datatype": "cf32_le",
        "core:sample_rate": sample_rate_hz,
        "core:version": "1.2.0",
        "core:recorder": "e2e-keras",
    }
    metadata = {"global": fields, "captures": [{"core:sample_start": 0}], "annotations": []}
    meta.write_text(json.dumps(metadata, indent=2) + "\n")
