"""Binary files named on the command line, where "-" is standard input or output."""

import errno
import glob
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from e2e_keras.core.files import reject_existing_path, write_user_output
from e2e_keras.errors import UserError

STDIO_PATH = "-"
SIGMF_SUFFIXES = (".sigmf-meta", ".sigmf-data")


def split_variable(path: Path | str) -> tuple[Path, str | None]:
    """Split `capture.mat:name` into the file and the variable. Any other path has no variable."""
    match = re.fullmatch(r"(.+\.(?:mat|npz|h5|hdf5)):(.+)", str(path), re.IGNORECASE)
    return (Path(match[1]), match[2]) if match and not Path(path).exists() else (Path(path), None)


@contextmanager
def open_input(path: Path | str) -> Iterator[BinaryIO]:
    """Open `path` unbuffered, so that a read from a pipe returns the bytes that have arrived."""
    if str(path) == STDIO_PATH:
        yield getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
        return
    with Path(path).open("rb", buffering=0) as file:
        yield file


@contextmanager
def open_temporary_file() -> Iterator[BinaryIO]:
    """A temporary file. A full-disk error names the temporary directory, not the output."""
    directory, file = tempfile.gettempdir(), tempfile.TemporaryFile()  # noqa: SIM115
    try:
        yield file
    except OSError as error:
        if error.errno == errno.ENOSPC and shutil.disk_usage(directory).free < 2**20:
            raise UserError(f"the temporary directory {directory} is full; set TMPDIR") from error
        raise
    finally:
        with suppress(OSError):  # closing tries the failed write again
            file.close()


@contextmanager
def open_seekable_input(path: Path | str) -> Iterator[BinaryIO]:
    """Like `open_input`, but a pipe is first copied to a temporary file."""
    with open_input(path) as file:
        if str(path) != STDIO_PATH and file.seekable():
            yield file
            return
        with open_temporary_file() as copy:
            shutil.copyfileobj(file, copy)
            yield copy


def is_device(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device()


def find_sigmf_pair(path: Path) -> tuple[Path, ...]:
    """The metadata and the data file, if `path` is either. Their letter case may differ."""
    if path.suffix.lower() not in SIGMF_SUFFIXES:
        return ()

    def find_sibling(suffix: str) -> Path:
        if suffix == path.suffix.lower():
            return path
        pattern = glob.escape(path.stem) + suffix
        found = (p for p in path.parent.glob(pattern, case_sensitive=False) if p.stem == path.stem)
        return next(found, path.with_suffix(suffix.upper() if path.suffix.isupper() else suffix))

    return tuple(map(find_sibling, SIGMF_SUFFIXES))


def _list_existing_files(path: Path) -> list[Path]:
    """The files that `path` names and that exist. Either file of a SigMF pair names both."""
    return [each for each in find_sigmf_pair(path) or [path] if each.exists()]


def check_output_path(
    path: Path, overwrite: bool, sources: Iterable[Path], *, is_sigmf: bool = False
) -> None:
    """Fail before any work is done if `open_output` would reject `path`, or if it is a source.

    With `is_sigmf`, a recording will be written, so both files of a SigMF pair are checked.
    """
    if str(path) == STDIO_PATH or is_device(path):
        return
    inputs = [
        each for source in sources for each in _list_existing_files(split_variable(source)[0])
    ]
    for target in _list_existing_files(path):
        if any(map(target.samefile, inputs)):
            raise UserError(f"{target} is both an input and the output")
    if not overwrite:
        for target in (is_sigmf and find_sigmf_pair(path)) or [path]:
            reject_existing_path(target)


@contextmanager
def open_output(path: Path | str, *, overwrite: bool = False) -> Iterator[BinaryIO]:
    """Write a regular file atomically, and a pipe or a device directly."""
    if str(path) == STDIO_PATH:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif is_device(Path(path)):
        with Path(path).open("wb") as file:
            yield file
    else:
        with (
            write_user_output(Path(path), overwrite) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            yield file
