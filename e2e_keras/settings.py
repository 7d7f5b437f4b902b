"""The settings of a run, and how they are parsed from options, TOML and JSON."""

import difflib
import math
import numbers
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from e2e_keras.errors import UserError

CHOICES = {
    "power": ("block", "average"),
    "trainer": ("ddpg", "ddpg-paper", "alternating", "backprop"),
    "networks": ("published", "ours"),
}
LIMITS: dict[str, tuple[float, float]] = {
    "bits": (1, 12),
    "uses": (1, 128),
    "pilots": (0, 1024),
    "frame": (1, 8192),
    "samples_per_symbol": (1, 16),
    "roll_off": (0.1, 1),
    "budget": (1, 10**10),
    "seed": (0, 2**63 - 1),
    "snr_db": (-50, 100),
    "peak_db": (-30, 60),
}
SHAPE_KEYS = ("bits", "uses", "pilots", "frame")
WAVEFORM_KEYS = ("samples_per_symbol", "roll_off")
FORMAT_2_KEYS = (("frame",), WAVEFORM_KEYS)
DEFAULT_ROLL_OFF = 0.35
MAX_FRAME_USES = 2**17  # uses
MAX_SNR_COUNT = 200


class SchemeOptions(NamedTuple):
    unit: str  # what messages to the user call its blocks
    default_power: str
    trainers: tuple[str, ...]


SCHEMES = {  # by the name of their package in `schemes`
    "block": SchemeOptions("blocks", "block", CHOICES["trainer"]),
    "single_carrier": SchemeOptions("frames", "average", ("ddpg",)),
}


@dataclass(frozen=True)
class Settings:
    """Everything that decides a run's model. A value out of range raises `UserError`."""

    channel: str = "rayleigh"
    bits: int = 8
    uses: int = 8
    pilots: int = 1
    snr_db: float | tuple[float, float] = 10.0  # Es/N0 per use, or a range drawn uniformly
    power: str = None  # type: ignore[assignment]  # "block" or, the default for frames, "average"
    peak_db: float | None = None  # cap on each symbol's energy, relative to 1
    trainer: str = "ddpg"
    networks: str = "published"  # for `alternating`: "published" or "ours"
    budget: int | None = None  # blocks; None takes the trainer's default
    seed: int = 0
    init: str | None = None  # an earlier run to start from
    frame: int = 1  # messages in a block
    samples_per_symbol: int = 1  # above 1, the link works on samples and a waveform wraps it
    roll_off: float = DEFAULT_ROLL_OFF  # of the waveform's pulses

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if value is not None or setting.default is not None:
                object.__setattr__(self, setting.name, _validate_setting(setting.name, value))
        object.__setattr__(self, "power", self.power or SCHEMES[self.scheme].default_power)
        if self.trainer not in SCHEMES[self.scheme].trainers:
            raise UserError(f"{self.trainer} learns short blocks only; frames need --trainer ddpg")
        if self.trainer == "backprop" and self.is_pulse_shaped:
            raise UserError(
                "backprop cannot differentiate the synchroniser that --samples-per-symbol adds"
            )
        if self.roll_off != DEFAULT_ROLL_OFF and not self.is_pulse_shaped:
            raise UserError("--roll-off shapes pulses, so it needs --samples-per-symbol 2 or more")
        if self.symbol_count > MAX_FRAME_USES:
            raise UserError(
                f"a frame holds up to {MAX_FRAME_USES:,} uses; got {self.frame:,} messages of "
                f"{self.uses} uses"
            )

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Settings:
        """Build settings from a user's keys and values. A mistyped key gets a suggestion."""
        check_keys(values, KEYS)
        return cls(**values)

    def to_record(self) -> dict[str, Any]:
        """The settings as run.json holds them. Unused frame and waveform keys are left out.

        That keeps a run of short blocks in format 1, which has neither.
        """
        values = asdict(self)
        for keys in FORMAT_2_KEYS:
            if all(values[key] == getattr(Settings, key) for key in keys):
                values = {key: value for key, value in values.items() if key not in keys}
        return values

    @property
    def is_pulse_shaped(self) -> bool:
        """Whether the link works on samples, and so has a waveform."""
        return self.samples_per_symbol > 1

    @property
    def message_shape(self) -> tuple[int, ...]:
        """The shape of the messages in one block."""
        return (self.frame,) if self.frame > 1 else ()

    @property
    def scheme(self) -> str:
        """The kind of modem, which names a directory of `schemes`."""
        return "single_carrier" if self.message_shape else "block"

    @property
    def message_count(self) -> int:
        return 2**self.bits

    @property
    def unit(self) -> str:
        """What messages to the user call this run's blocks."""
        return SCHEMES[self.scheme].unit

    @property
    def symbol_count(self) -> int:
        """Complex uses per block, without the pilots."""
        return self.frame * self.uses

    @property
    def length(self) -> int:
        """Complex uses per block, pilots included."""
        return self.pilots + self.symbol_count

    @property
    def snr_range(self) -> tuple[float, float]:
        return self.snr_db if isinstance(self.snr_db, tuple) else (self.snr_db, self.snr_db)

    @property
    def middle_snr_db(self) -> float:
        """The middle of the range of training SNRs, in dB."""
        return sum(self.snr_range) / 2

    @property
    def peak_amplitude(self) -> float | None:
        """Largest amplitude of a learned symbol and, with a waveform, of a sample."""
        return None if self.peak_db is None else 10 ** (self.peak_db / 20)


KEYS = tuple(setting.name for setting in fields(Settings))


def _validate_setting(key: str, value: Any) -> Any:
    """Check `value` and convert it to the plain Python type of the setting `key`."""
    if key == "snr_db":
        return _parse_snr(value)
    if key == "peak_db":
        return validate_decibels(key, value)
    if key == "roll_off":
        return _validate_range(key, value)
    if key in LIMITS:
        return validate_integer(key, value, *LIMITS[key])
    if not isinstance(value, str) or not value:
        raise UserError(f"{key} must be text that is not empty; got {value!r}")
    if key in CHOICES and value not in CHOICES[key]:
        raise UserError(f"{key} must be one of {', '.join(CHOICES[key])}; got {value!r}")
    return value


def _format_invalid_value(value: Any) -> str:
    return f"the text {value!r}" if isinstance(value, str) else repr(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def validate_integer(key: str, value: Any, low: float, high: float) -> int:
    if not (_is_number(value) and low <= value <= high and value == math.floor(value)):
        raise UserError(
            f"{key} must be a whole number from {low:,} to {high:,}; "
            f"got {_format_invalid_value(value)}"
        )
    return int(value)


def validate_decibels(key: str, value: Any) -> float:
    return _validate_range(key, value, " dB")


def _validate_range(key: str, value: Any, unit: str = "") -> float:
    low, high = LIMITS[key]
    if not (_is_number(value) and low <= value <= high):
        raise UserError(
            f"{key} must be a number from {low} to {high}{unit}; got {_format_invalid_value(value)}"
        )
    return float(value)


def _parse_snr(value: Any) -> float | tuple[float, float]:
    """Parse an SNR or a range of SNRs in dB, given as 10, "10", "0:20" or [0, 20]."""
    error = UserError(f"snr_db must be a number or a range LOW:HIGH such as 0:20; got {value!r}")
    if isinstance(value, str):
        try:
            value = [float(part) for part in value.split(":")]
        except ValueError:
            raise error from None
    given = value if isinstance(value, list | tuple) else [value]
    bounds = [validate_decibels("snr_db", end) for end in given]
    if len(bounds) not in (1, 2) or bounds[0] > bounds[-1]:
        raise error
    return bounds[0] if bounds[0] == bounds[-1] else (bounds[0], bounds[1])


def parse_snr_grid(value: Any) -> tuple[float, ...]:
    """The SNRs to evaluate at, from 10, [0, 10], "0,10" or "FIRST:LAST:STEP" (LAST included)."""
    if isinstance(value, str):
        value = _parse_grid_text(value)
    given = list(value) if isinstance(value, Iterable) else [value]
    if not 0 < len(given) <= MAX_SNR_COUNT:
        raise UserError(f"give from 1 to {MAX_SNR_COUNT} SNRs to evaluate at")
    return tuple(sorted({validate_decibels("snr_db", each) for each in given}))


def _parse_grid_text(text: str) -> list[float]:
    try:
        if ":" not in text:
            return [float(part) for part in text.split(",")]
        first, last, step = map(float, text.split(":"))
        count = math.floor((last - first) / step + 1e-9) + 1
    except ValueError, ArithmeticError:
        raise UserError(
            "SNRs are written as one value (10), a list (0,10,20) or FIRST:LAST:STEP (0:20:2); "
            f"got {text!r}"
        ) from None
    if count < 1:
        raise UserError(f"the step of {text!r} leads away from its last SNR")
    return [round(first + index * step, 9) for index in range(min(count, MAX_SNR_COUNT + 1))]


def format_value(value: Any) -> str:
    """A setting's value as it is typed after its option."""
    if isinstance(value, tuple):
        return ":".join(map(format_value, value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def check_keys(given: Iterable[str], known: Iterable[str]) -> None:
    """Reject a key that is not known, and suggest the nearest one."""
    known = list(known)
    for key in given:
        if key not in known:
            nearest = difflib.get_close_matches(key.lower(), known, n=1)
            hint = f"did you mean {nearest[0]}?" if nearest else f"use {', '.join(known)}"
            raise UserError(f"unknown setting {key!r}; {hint}")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from error


def read_options(path: Path, known: Iterable[str]) -> dict[str, Any]:
    """Read a TOML file, and reject keys that are not `known`."""
    table = read_toml(path)
    try:
        return normalise_keys(table, known)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def normalise_keys(table: Mapping[str, Any], known: Iterable[str]) -> dict[str, Any]:
    """Check that all keys are `known`. They may be spelled like options: snr-db for snr_db."""
    values = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(values) < len(table):
        raise UserError("a setting is given twice, in two spellings")
    check_keys(values, known)
    return values
