"""How a run records its link, and when that record may be opened again."""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from e2e_keras.channels.link import Link
from e2e_keras.channels.open import is_external_channel
from e2e_keras.errors import UserError

Channel = str | Callable | Link


def get_channel_name(channel: Channel) -> str:
    """What a run stores of its link. A Python object is stored as MODULE:NAME, never pickled."""
    if isinstance(channel, str | Path):
        return str(channel)
    if not (callable(channel) or isinstance(channel, Link)):
        raise UserError(f"channel must be a name, a function or a Link; got {channel!r}")
    named: Any = channel if hasattr(channel, "__qualname__") else type(channel)
    return re.sub("[<>]", "", f"{named.__module__}:{named.__qualname__}")


def is_anonymous(channel: Channel | None) -> bool:
    """Whether different links could have this one's name, as lambdas, closures and objects can."""
    if channel is None or isinstance(channel, str | Path):
        return False
    return not inspect.isfunction(channel) or "<" in channel.__qualname__


def require_reopenable_channel(run_name: str, spec: str, alternative: str = "") -> str:
    """A run's link, if that is safe to open without the user naming it.

    `alternative` ends the error message, for a command that can do without the link.
    """
    if is_external_channel(spec):
        raise UserError(
            f"run {run_name!r} was trained through {spec!r}; a stored run never "
            "starts code or opens a connection by itself, so give the link again with --channel"
            f"{alternative}"
        )
    return spec
