"""Parse a sweep's TOML file into a list of jobs."""

import itertools
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from e2e_keras.errors import UserError
from e2e_keras.schemes import get_scheme
from e2e_keras.settings import (
    KEYS,
    LIMITS,
    SHAPE_KEYS,
    Settings,
    normalise_keys,
    parse_snr_grid,
    read_options,
    validate_integer,
)
from e2e_keras.sweeps.job import Job

MAX_RUN_COUNT = 10_000
AXIS_KEYS = (*(key for key in KEYS if key != "init"), "shape")
EVALUATE_KEYS = ("snr_db", "max_blocks", "precision")


def read_grid(path: Path) -> list[Job]:
    """One job for each combination of the listed values, with seeds varying fastest."""
    values = read_options(path, [*AXIS_KEYS, "evaluate"])
    try:
        evaluate = _check_table("evaluate", values.pop("evaluate", {}), *EVALUATE_KEYS)
        return _build_jobs(values, evaluate)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _build_jobs(values: dict[str, Any], evaluate: dict[str, Any]) -> list[Job]:
    if not values:
        raise UserError("there are no settings to sweep; add one, such as seed = [0, 1, 2]")
    if "shape" in values and any(
        key in values for shape in _expand_axis("shape", values["shape"]) for key in shape
    ):
        raise UserError("give each of bits, uses, pilots and frame either in shape or outside it")
    axes = [_expand_axis(key, values[key]) for key in sorted(values, key=lambda key: key == "seed")]
    if (run_count := math.prod(map(len, axes))) > MAX_RUN_COUNT:
        raise UserError(f"a sweep has at most {MAX_RUN_COUNT:,} runs; this one has {run_count:,}")
    grid = dict.fromkeys(map(_build_settings, itertools.product(*axes)))
    if "networks" in values and all(settings.trainer != "alternating" for settings in grid):
        raise UserError("networks is for the alternating trainer, which the grid does not list")
    return [_build_job(settings, evaluate) for settings in grid]


def _build_job(settings: Settings, evaluate: dict[str, Any]) -> Job:
    max_blocks, precision = get_scheme(settings).metric.get_sweep_limits(settings)
    max_blocks = validate_integer(
        "max_blocks", evaluate.get("max_blocks", max_blocks), *LIMITS["budget"]
    )
    precision = evaluate.get("precision", precision)
    if not (isinstance(precision, float) and 0 < precision < 1):
        raise UserError(f"precision must be above 0 and below 1, such as 0.05; got {precision!r}")
    return Job(
        settings, parse_snr_grid(evaluate.get("snr_db", settings.snr_range)), max_blocks, precision
    )


def _build_settings(choices: tuple[dict[str, Any], ...]) -> Settings:
    """Only `alternating` has a choice of networks, so that axis does not repeat the others."""
    settings = Settings(**{key: value for choice in choices for key, value in choice.items()})
    if settings.trainer == "alternating":
        return settings
    return replace(settings, networks=Settings.networks)


def _expand_axis(key: str, value: Any) -> list[dict[str, Any]]:
    """One partial settings dictionary for each value of `key`."""
    choices = value if isinstance(value, list) else [value]
    if not choices:
        raise UserError(f"{key} lists no values")
    return [
        _check_table(key, choice, *SHAPE_KEYS) if key == "shape" else {key: choice}
        for choice in choices
    ]


def _check_table(key: str, value: Any, *allowed_keys: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError(f"{key} must be a table of {', '.join(allowed_keys)}; got {value!r}")
    return normalise_keys(value, allowed_keys)
