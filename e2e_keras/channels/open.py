"""Opens the link that a --channel value describes."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from e2e_keras.channels.external.flowgraph import FlowgraphLink
from e2e_keras.channels.external.function import FunctionLink
from e2e_keras.channels.external.process import ProcessLink
from e2e_keras.channels.external.sample_flowgraph import SampleFlowgraphLink
from e2e_keras.channels.external.worker import DEFAULT_TIMEOUT
from e2e_keras.channels.fading import BUILT_IN_CHANNELS
from e2e_keras.channels.link import Link
from e2e_keras.channels.parameters import call_constructor, parse_parameters
from e2e_keras.core.files import expand_home
from e2e_keras.errors import UserError
from e2e_keras.settings import Settings, read_options

# These kinds run a user's code or open a connection, and so have a timeout.
EXTERNAL_KINDS: dict[str, Callable[..., Link]] = {
    "python": FunctionLink,
    "exec": ProcessLink,
    "zmq": FlowgraphLink,
}
FUNCTION_PATTERN = re.compile(r"((?:.+\.py|[\w.]+):(?!\d)[\w.]+)(?:,(.*))?")
SPEC_FORMS = "FILE.py:FUNCTION, MODULE:FUNCTION, FILE.toml, exec:COMMAND, zmq or capture:KEY=VALUE"


@dataclass(frozen=True)
class ChannelSpec:
    kind: str  # a key of EXTERNAL_KINDS, "capture", "stage" for a chain, or a built-in name
    parameters: Any
    directory: Path = Path()  # where its relative paths start


def open_link(
    spec: str | Callable | Link,
    *,
    timeout: float = DEFAULT_TIMEOUT,
    settings: Settings | None = None,
) -> Link:
    """The link that `spec` describes. Close it, or use it in a `with` block.

    `timeout` is the seconds that one batch may take, unless the spec gives its own.
    If the run's `settings` have a waveform, the link works on samples and the waveform wraps it.
    """
    if not (settings and settings.is_pulse_shaped):
        return _open_spec(spec, timeout, EXTERNAL_KINDS)
    from e2e_keras.channels.waveform_link import WaveformLink  # imports Numba
    from e2e_keras.waveform.burst import Waveform

    if isinstance(spec, WaveformLink):  # only the run's own waveform may wrap it
        spec = spec.link
    return WaveformLink(
        _open_spec(spec, timeout, EXTERNAL_KINDS | {"zmq": SampleFlowgraphLink}),
        Waveform.from_settings(settings),
    )


def _open_spec(
    spec: str | Callable | Link, timeout: float, external_kinds: dict[str, Callable[..., Link]]
) -> Link:
    if isinstance(spec, Link):
        return spec
    if callable(spec):
        return FunctionLink(spec, timeout)
    parsed = _parse_spec(str(spec))
    kind, parameters, directory = parsed.kind, parsed.parameters, parsed.directory
    if kind in external_kinds:
        return call_constructor(kind, external_kinds[kind], parameters, directory, timeout=timeout)
    if kind == "capture":
        from e2e_keras.channels.capture.link import CaptureLink  # imports SciPy

        return call_constructor(kind, CaptureLink, parameters, directory)
    if kind == "stage" and isinstance(parameters, list):
        from e2e_keras.channels.impairments import build_chain  # imports TensorFlow

        return build_chain(parameters)
    if kind not in BUILT_IN_CHANNELS:
        raise UserError(
            f"unknown channel {kind!r}; use {', '.join(BUILT_IN_CHANNELS)}, {SPEC_FORMS}"
        )
    return call_constructor(kind, BUILT_IN_CHANNELS[kind], parameters)


def is_external_channel(spec: str) -> bool:
    """Whether opening `spec` would run a user's code or open a connection."""
    return _parse_spec(spec).kind in EXTERNAL_KINDS


def _parse_spec(spec: str) -> ChannelSpec:
    name, _, rest = spec.partition(":")
    if name == "exec":
        return ChannelSpec(name, {"command": rest})
    if spec.lower().endswith(".toml"):
        return _read_spec_file(expand_home(spec))
    if match := FUNCTION_PATTERN.fullmatch(spec):
        return ChannelSpec("python", {"function": match[1], **parse_parameters(match[2] or "")})
    if name.endswith(".py"):
        raise UserError(f"name the function too, as {name}:FUNCTION")
    return ChannelSpec(name.lower(), parse_parameters(rest))


def _read_spec_file(path: Path) -> ChannelSpec:
    if not path.is_file():
        raise UserError(f"there is no file {path}")
    tables = read_options(path, ["stage", "exec", "zmq", "capture"])
    if len(tables) == 1:
        [(kind, parameters)] = tables.items()
        if isinstance(parameters, list if kind == "stage" else dict):
            return ChannelSpec(kind, parameters, path.parent)
    raise UserError(f"{path} must hold [[stage]] tables, or one of [exec], [zmq] and [capture]")
