"""IQ files: the only package that reads and writes them. A file's name gives its format."""

import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from e2e_keras.core.pipes import (
    STDIO_PATH,
    is_device,
    open_input,
    open_output,
    open_temporary_file,
    split_variable,
)
from e2e_keras.errors import UserError
from e2e_keras.iq import arrays, raw, sigmf, text, wav
from e2e_keras.iq.raw import Metadata, Samples
from e2e_keras.iq.signatures import HEADER_BYTES, check_signature

WRITABLE_FORMATS = (*raw.ENCODINGS, "sigmf", "wav", "npy", "mat", "csv")
FORMATS = (*WRITABLE_FORMATS, "npz", "hdf5")
FORMAT_BY_EXTENSION = {
    **{name: name for name in FORMATS},
    **raw.ALIASES,
    **dict.fromkeys(sigmf.EXTENSIONS, "sigmf"),
    **{"tsv": "csv", "txt": "csv", "h5": "hdf5"},
}
DEFAULT_SAMPLE_RATE_HZ = 1e6  # for the formats that must store one
# The link amplitude, on each axis, that an integer format's full scale represents. It is 12 dB
# above unit power, and matches the factor of 0.25 that a flowgraph applies before a radio's DAC.
FULL_SCALE = 4.0


def resolve_format(path: Path | str, file_format: str | None = None) -> str:
    """One of FORMATS: `file_format` if it is given, or else the one that the name implies."""
    if file_format is None and str(path) == STDIO_PATH:
        return "cf32"
    name = f".{file_format or split_variable(path)[0].name}".lower()
    for extension, candidate in FORMAT_BY_EXTENSION.items():
        if name.endswith(f".{extension}"):
            if str(path) == STDIO_PATH and candidate not in raw.ENCODINGS:
                raise UserError(f"a pipe carries raw samples ({', '.join(raw.ENCODINGS)}) only")
            return candidate
    if file_format:
        raise UserError(f"the format must be one of {', '.join(FORMATS)}; got {file_format!r}")
    words = set(re.findall("[a-z0-9]+", name)) - {"complex"}  # "complex" gives no sample width
    candidates = {raw.ALIASES.get(word, word) for word in words} & raw.ENCODINGS.keys()
    if len(candidates) == 1:
        return candidates.pop()
    if name.endswith("_fc.raw"):  # GQRX's "float complex"
        return "cf32"
    with add_path_to_errors(path):
        _check_file(Path(path), None)
    raise UserError(
        f"cannot tell the IQ format of {path}; give --format (format= in a capture), or end its "
        f"name in one of .{', .'.join(FORMATS)}"
    )


def stream_samples(
    path: Path | str, file_format: str | None = None, *, allow_damage: bool = False
) -> Iterator[Samples]:
    """A file's samples as complex64 chunks [n], in order.

    `allow_damage` is for callers with their own integrity checks. It accepts a truncated file, a
    wrong checksum and samples that are not finite.
    """
    file_format, offset = resolve_format(path, file_format), 0
    with add_path_to_errors(path):
        for chunk in _read_chunks(path, file_format, allow_damage):
            if not (allow_damage or (finite := np.isfinite(chunk)).all()):
                index = offset + finite.argmin()
                raise UserError(f"sample {index:,} is NaN or infinite when read as {file_format}")
            offset += len(chunk)
            yield chunk


def read(path: Path | str, file_format: str | None = None) -> Samples:
    """All of a file's samples, complex64 [n]. Raw integers are scaled so that full scale is 1."""
    chunks = list(stream_samples(path, file_format))
    if not sum(map(len, chunks)):
        raise UserError(f"{path} holds no samples")
    return np.concatenate(chunks)


def read_metadata(path: Path | str, file_format: str | None = None) -> Metadata:
    """The sample rate, count and type that a file states. It consumes nothing from a pipe."""
    file_format, file = resolve_format(path, file_format), Path(path)
    if encoding := raw.ENCODINGS.get(file_format):
        sample_count = file.stat().st_size // encoding.sample_bytes if file.is_file() else None
        return Metadata(None, sample_count, encoding.is_integer)
    with add_path_to_errors(path):
        _check_file(file, file_format)
        if file_format == "wav":
            return wav.read_metadata(file)
        return sigmf.read_metadata(file) if file_format == "sigmf" else Metadata()


def write_stream(
    path: Path | str,
    chunks: Iterable[Samples],
    file_format: str | None = None,
    *,
    full_scale: float = FULL_SCALE,
    sample_rate_hz: float = DEFAULT_SAMPLE_RATE_HZ,
    overwrite: bool = False,
) -> None:
    """Write atomically. Integer formats store the amplitude `full_scale` at their limit."""
    file_format = resolve_format(path, file_format)
    if file_format not in WRITABLE_FORMATS:
        raise UserError(f"{file_format} is read-only; write one of {', '.join(WRITABLE_FORMATS)}")
    if file_format == "sigmf":
        sigmf.write_sigmf(Path(path), chunks, sample_rate_hz, overwrite)
        return
    seeking_writers: dict[str, Callable[..., None]] = {
        "wav": partial(wav.write_wav, sample_rate_hz=sample_rate_hz),
        "npy": arrays.write_npy,
        "mat": arrays.write_mat,
    }
    with open_output(path, overwrite=overwrite) as file:
        if encoding := raw.ENCODINGS.get(file_format):
            for chunk in chunks:
                file.write(encoding.encode(chunk, full_scale))
        elif file_format == "csv":
            text.write_text(file, chunks)
        elif file.seekable():
            seeking_writers[file_format](file, chunks)
        else:
            with open_temporary_file() as spool:
                seeking_writers[file_format](spool, chunks)
                spool.seek(0)
                shutil.copyfileobj(spool, file)


def write(
    path: Path | str, samples: ArrayLike, file_format: str | None = None, *, overwrite: bool = False
) -> None:
    """Write samples of any shape, row by row. A peak above FULL_SCALE becomes the full scale."""
    flat = np.asarray(samples, np.complex64).ravel()
    full_scale = float(np.abs(flat).max(initial=FULL_SCALE))
    write_stream(path, [flat], file_format, full_scale=full_scale, overwrite=overwrite)


@contextmanager
def add_path_to_errors(path: Path | str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


def _check_file(path: Path, file_format: str | None) -> None:
    """Raise if the file cannot be read as `file_format`, which is not a raw format."""
    path, _ = split_variable(path)
    if path.is_file():
        with path.open("rb") as file:
            check_signature(file.read(HEADER_BYTES), file_format)
    elif is_device(path) and file_format not in (None, "csv"):
        raise UserError(f"{file_format} cannot be read from a pipe; use a raw format or csv")


def _read_chunks(path: Path | str, file_format: str, allow_damage: bool) -> Iterator[Samples]:
    if encoding := raw.ENCODINGS.get(file_format):
        with open_input(path) as file:
            yield from raw.stream_raw(file, encoding, allow_damage)
        return
    _check_file(path := Path(path), file_format)
    match file_format:
        case "sigmf":
            yield from sigmf.stream_sigmf(path, allow_damage)
        case "wav":
            yield from wav.stream_wav(path, allow_damage)
        case "npy":
            yield from arrays.stream_npy(path)
        case "csv":
            yield from text.stream_text(path)
        case _:
            yield arrays.read_signal(path, file_format)
