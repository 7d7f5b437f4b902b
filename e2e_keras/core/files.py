"""Atomic writes: a reader sees the complete old or new content, even after a crash."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path

import filelock

from e2e_keras.errors import UserError

TEMPORARY_DIRECTORY_PREFIX = ".partial-"  # the prefix of the temporary directory that holds a draft
LOCK_NAME = ".e2e-keras-writer"


def expand_home(name: str | Path) -> Path:
    """Expand ~ to the home directory. Unlike Path.expanduser, an unknown ~user does not raise."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def reject_existing_path(path: Path) -> None:
    if os.path.lexists(path):
        raise UserError(f"{path} already exists; choose another name or remove it")


@contextmanager
def write_atomically(path: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path with the same name. On success, its content becomes `path`.

    An overwritten file keeps its permissions. A symbolic link is replaced, not followed, so that
    one in a run directory cannot redirect the write to another file.
    """
    if not overwrite:
        reject_existing_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_once(path.parent.absolute())
    temporary_directory = Path(tempfile.mkdtemp(prefix=TEMPORARY_DIRECTORY_PREFIX, dir=path.parent))
    try:
        with filelock.FileLock(temporary_directory / LOCK_NAME):
            temporary_path = temporary_directory / path.name
            yield temporary_path
            for written in [temporary_path, *temporary_path.rglob("*")]:
                if written.is_file():
                    with written.open("rb+") as file:
                        os.fsync(file.fileno())
            if not overwrite:
                reject_existing_path(path)
            elif path.is_file():
                _copy_permissions(path, temporary_path)
            temporary_path.replace(path)
    except OSError as error:
        if error.errno == errno.ENOSPC and error.filename is None:  # a failed write names no file
            error.filename = str(path)
        raise
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def write_user_output(path: Path, overwrite: bool) -> AbstractContextManager[Path]:
    """Like `write_atomically`, but follows a symbolic link, since the user chose `path`."""
    return write_atomically(
        path.resolve() if overwrite and path.is_symlink() else path, overwrite=overwrite
    )


def _copy_permissions(old: Path, new: Path) -> None:
    if hasattr(os, "chown"):  # on Windows, a file inherits its directory's ACL
        status = old.stat()
        with suppress(OSError):  # only root may change the owner
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)
    with suppress(PermissionError):  # some file systems have no modes
        shutil.copymode(old, new)


def remove_stale_temporary_files(directory: Path, *, recursive: bool = False) -> None:
    """Remove the drafts of killed writers, whose locks the OS has released. Live drafts stay."""
    for lock in list(
        directory.glob(f"{'**/' * recursive}{TEMPORARY_DIRECTORY_PREFIX}*/{LOCK_NAME}")
    ):
        with suppress(OSError):  # includes filelock.Timeout, raised while the writer is alive
            # A writer creates its draft only after it has acquired the lock.
            if any(entry != lock for entry in lock.parent.iterdir()):
                with filelock.FileLock(lock, blocking=False):
                    pass  # Windows cannot delete an open lock file
                shutil.rmtree(lock.parent)


_remove_abandoned_once = cache(
    remove_stale_temporary_files
)  # a directory may get thousands of files
