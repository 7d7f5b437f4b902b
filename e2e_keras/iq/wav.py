"""WAV files with I in the left channel and Q in the right, in PCM or float.

libsndfile trusts the size fields and rejects files with several data chunks, as KiwiSDR writes
them. This module therefore locates the samples, and libsndfile only decodes them.
"""

import io
import re
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from e2e_keras.core.units import from_iq
from e2e_keras.errors import UserError
from e2e_keras.iq.raw import CHUNK_SAMPLE_COUNT, Metadata, Samples

MAX_SAMPLE_COUNT = 2**29 - 2**10  # the size fields have 32 bits
FLOAT_TAG, EXTENSIBLE_TAG = 3, 0xFFFE
# Placeholder sizes that programs write when their output is a pipe.
UNKNOWN_SIZES = (range(2**31 - 2**13, 2**31 + 1), range(2**32 - 2**8, 2**32))


class WavLayout(NamedTuple):
    byte_order: str  # "<" or ">"
    format_chunk: bytes
    block_bytes: int
    data_ranges: list[range]  # byte offsets in the file
    metadata: Metadata
    damage: str | None  # why the size fields disagree with the file's length


def read_metadata(path: Path) -> Metadata:
    with path.open("rb") as file:
        return _read_layout(file).metadata


def stream_wav(path: Path, allow_damage: bool) -> Iterator[Samples]:
    """One channel gives real samples."""
    import soundfile  # it loads a C library

    with path.open("rb") as file:
        layout = _read_layout(file)
        if layout.damage and not allow_damage:
            raise UserError(layout.damage)
        for data_range in layout.data_ranges:
            step = CHUNK_SAMPLE_COUNT * layout.block_bytes
            for offset in data_range[::step]:
                file.seek(offset)
                data = file.read(min(step, data_range.stop - offset))
                header = _pack_header(layout.format_chunk, len(data), layout.byte_order)
                try:
                    values, _ = soundfile.read(io.BytesIO(header + data), dtype="float32")
                except soundfile.LibsndfileError as error:
                    raise UserError(f"its encoding is unknown ({error.error_string})") from error
                yield from_iq(values) if values.ndim == 2 else values.astype(np.complex64)


def write_wav(file: BinaryIO, chunks: Iterable[Samples], sample_rate_hz: float) -> None:
    """Write float32 samples to a seekable file."""
    rate = round(sample_rate_hz)
    format_chunk = struct.pack("<HHIIHHH", FLOAT_TAG, 2, rate, 8 * rate % 2**32, 8, 32, 0)
    file.write(_pack_header(format_chunk, 0))
    byte_count = 0
    for chunk in chunks:
        byte_count += file.write(chunk.astype("<c8").tobytes())
        if byte_count > 8 * MAX_SAMPLE_COUNT:
            raise UserError("a WAV file holds up to 4 GB; write cf32 or SigMF instead")
    file.seek(0)
    file.write(_pack_header(format_chunk, byte_count))


def _pack_header(format_chunk: bytes, data_bytes: int, byte_order: str = "<") -> bytes:
    pack = struct.Struct(f"{byte_order}4sI").pack
    body = b"WAVE" + pack(b"fmt ", len(format_chunk)) + format_chunk + pack(b"data", data_bytes)
    return pack(b"RIFF" if byte_order == "<" else b"RIFX", len(body) + data_bytes) + body


def _read_layout(file: BinaryIO) -> WavLayout:
    header, file_size = file.read(36), file.seek(0, io.SEEK_END)
    if not re.match(rb"(RIF[FX]|RF64|BW64)....WAVE.{24}", header, re.DOTALL):
        raise UserError("it is not a WAV file")
    byte_order = ">" if header.startswith(b"RIFX") else "<"
    format_chunk, data_ranges, damage, offset = b"", [], None, 12
    while offset + 4 <= file_size:  # fewer bytes are padding
        file.seek(offset)
        chunk_id, size = struct.unpack(f"{byte_order}4sI", file.read(8).ljust(8, b"\0"))
        start = offset + 8
        if chunk_id == b"data":
            if header[12:16] == b"ds64":  # RF64 stores the size in 64 bits
                size = int.from_bytes(header[28:36], "little")
            elif any(size in sizes for sizes in UNKNOWN_SIZES):
                size = min(size, file_size - start)
            data_ranges.append(range(start, min(start + size, file_size)))
            if start + size > file_size:
                damage = f"it was cut short: {start + size - file_size:,} bytes are missing"
        elif not re.fullmatch(rb"[ -~]{4}", chunk_id) or start + size > file_size:
            if data_ranges and not chunk_id.startswith((b"ID3", b"TAG")):  # not an appended tag
                data_ranges[-1] = range(data_ranges[-1].start, file_size)
                damage = (
                    f"its header does not count its last {file_size - offset:,} bytes, as when a "
                    "recorder is killed; repair it with sox --ignore-length"
                )
            break
        elif chunk_id == b"fmt ":
            format_chunk = file.read(size + size % 2)
        offset = start + size + size % 2
    if len(format_chunk) < 16 or not data_ranges:
        raise UserError("it is not a whole WAV file: it lacks a fmt or a data chunk")
    if len(data_ranges) > 1 and struct.unpack_from(f"{byte_order}I", header, 4)[0] > file_size:
        damage = damage or "it was cut short: it is smaller than its header states"
    tag, channel_count, rate, _, block_bytes = struct.unpack_from(
        f"{byte_order}HHIIH", format_chunk
    )
    if channel_count > 2:
        raise UserError(f"it holds {channel_count} channels; save only I and Q")
    if not block_bytes:
        raise UserError("it is not a whole WAV file: its block size is 0")
    if tag == EXTENSIBLE_TAG:
        tag = int.from_bytes(format_chunk[24:28], "little" if byte_order == "<" else "big")
    metadata = Metadata(rate or None, sum(map(len, data_ranges)) // block_bytes, tag != FLOAT_TAG)
    return WavLayout(byte_order, format_chunk, block_bytes, data_ranges, metadata, damage)
