"""Reload the user's code for each job, since one worker process runs many jobs."""

import importlib
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from e2e_keras.errors import UserError

LIBRARY_DIRECTORIES = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
)

_library_mtimes: dict[str, int] = {}  # of each library file that a job loaded


@contextmanager
def isolate_user_modules() -> Iterator[None]:
    """Unload the user's modules on exit. Libraries cannot be loaded twice, so they stay."""
    for file, loaded_mtime_ns in list(_library_mtimes.items()):
        if _get_mtime_ns(file) != loaded_mtime_ns:
            raise UserError(f"{file} has changed since a worker loaded it; restart the workers")
    loaded_modules, search_path = set(sys.modules), list(sys.path)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path[:] = search_path
        for name in sys.modules.keys() - loaded_modules:
            origin = getattr(getattr(sys.modules.get(name), "__spec__", None), "origin", None)
            if not isinstance(origin, str) or name.partition(".")[0] == "e2e_keras":
                continue
            if _is_user_source(origin):
                _unload_module(name)
            elif mtime_ns := _get_mtime_ns(origin):
                _library_mtimes[origin] = mtime_ns


def _is_user_source(file: str) -> bool:
    return file.endswith(".py") and not any(map(Path(file).is_relative_to, LIBRARY_DIRECTORIES))


def _unload_module(name: str) -> None:
    module = sys.modules.pop(name, None)
    parent, _, child = name.rpartition(".")
    if getattr(sys.modules.get(parent), child, None) is module:  # or `from parent import` finds it
        with suppress(KeyError):
            delattr(sys.modules[parent], child)


def _get_mtime_ns(file: str) -> int | None:
    with suppress(OSError):
        return Path(file).stat().st_mtime_ns
    return None
