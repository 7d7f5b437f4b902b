"""Which run a `train` command means: a new one, or the one that it resumes."""

import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

from e2e_keras.errors import UserError
from e2e_keras.runs.directory import (
    RUNS_DIRECTORY,
    SAVED_MODELS_DIRECTORY,
    Run,
    check_name,
    parse_run_name,
)
from e2e_keras.settings import KEYS, SHAPE_KEYS, WAVEFORM_KEYS, Settings, format_value

INHERITED_KEYS = (*SHAPE_KEYS, "power", "peak_db", *WAVEFORM_KEYS)
DEFAULT_NAME_PATTERN = re.compile(r"run-(\d+)")


@contextmanager
def open_run_for_training(
    name: str | None,
    values: Mapping[str, Any],
    *,
    resume: bool,
    log: Callable[[str], None],
    is_anonymous_link: bool = False,
) -> Iterator[Run]:
    """Yield the locked run for the settings `values`.

    A new run is removed if it fails before it has stored any blocks or checkpoints.
    """
    if values.get("init") is not None:
        values = {**values, "init": parse_run_name(values["init"])}
    run = _find_run_to_resume(name, values) if resume else None
    if run and name is None and is_anonymous_link:
        raise UserError(
            f"{run.name} has these settings, but it may have been trained on a different lambda, "
            f"closure or object; pass name={run.name!r} to resume it, or another name for a new run"
        )
    is_new = run is None
    if run is None:
        run = _create_run(name, _build_settings(values))
        if resume:
            log(f"There is nothing to resume, so {run.folder} starts from the beginning.")
    with run.acquire_lock():
        try:
            yield run
        except BaseException:
            if is_new and not any(run.folder.glob("*/*.npz")):
                shutil.rmtree(run.folder)
            raise


def _build_settings(values: Mapping[str, Any]) -> Settings:
    if values.get("init") is None:
        settings = Settings.from_mapping(values)
    else:
        start = Run.open(values["init"])
        start.require_trained()
        inherited = {key: getattr(start.settings, key) for key in INHERITED_KEYS}
        if values.get("samples_per_symbol") == 1:  # there are no pulses to shape
            del inherited["roll_off"]
        settings = Settings.from_mapping({**inherited, **values})
        if differences := _describe_differences(start.settings, settings, SHAPE_KEYS):
            raise UserError(
                f"--init needs the same shape, but run {start.name!r} has {differences}"
            )
    if "networks" in values and settings.trainer != "alternating":
        raise UserError(f"--networks is for --trainer alternating; got {settings.trainer}")
    return settings


def _describe_differences(stored: Settings, requested: Settings, keys: tuple[str, ...]) -> str:
    pairs = {key: (getattr(stored, key), getattr(requested, key)) for key in keys}
    return "; ".join(
        f"{key} {format_value(old)}, not {format_value(new)}"
        for key, (old, new) in pairs.items()
        if old != new
    )


def _find_run_to_resume(name: str | None, values: Mapping[str, Any]) -> Run | None:
    if name is None:
        return _find_unnamed_run(_build_settings(values))
    if not (RUNS_DIRECTORY / check_name(name)).exists():
        return None
    run = Run.open(name)
    requested = Settings.from_mapping({**asdict(run.settings), **values})
    if differences := _describe_differences(run.settings, requested, KEYS):
        raise UserError(
            f"run {name!r} has {differences}; resume it as it was, or choose another --name"
        )
    return run


def _find_unnamed_run(settings: Settings) -> Run | None:
    """The newest unnamed run with these settings, unfinished if there is one."""
    matches = []
    for number in _list_used_numbers():
        with suppress(UserError):  # an unrelated directory must not block this run
            run = Run.open(f"run-{number}")
            if run.settings == settings:
                matches.append(run)
    return min(matches, key=lambda run: run.is_trained, default=None)


def _list_used_numbers() -> list[int]:
    """The numbers N of the runs and exports that are named run-N, highest first."""
    found = (
        DEFAULT_NAME_PATTERN.fullmatch(path.name)
        for root in (RUNS_DIRECTORY, SAVED_MODELS_DIRECTORY)
        for path in root.glob("*")
    )
    return sorted({int(match[1]) for match in found if match}, reverse=True)


def _create_run(name: str | None, settings: Settings) -> Run:
    if name is not None:
        if (RUNS_DIRECTORY / check_name(name)).exists():
            raise UserError(
                f"run {name!r} already exists; continue it with --resume, or choose another --name"
            )
        return Run.create(name, settings)
    while True:
        name = f"run-{max(_list_used_numbers(), default=0) + 1}"
        try:
            return Run.create(name, settings)
        except UserError, OSError:
            if not (
                RUNS_DIRECTORY / name
            ).exists():  # otherwise another process took the name first
                raise
