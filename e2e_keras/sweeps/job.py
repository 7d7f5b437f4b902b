"""One job of a sweep: its definition, what is sent to a worker, and its result."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field

from e2e_keras.channels.fading import BUILT_IN_CHANNELS
from e2e_keras.channels.open import is_external_channel
from e2e_keras.core.files import expand_home
from e2e_keras.errors import UserError
from e2e_keras.evaluation.results import Point
from e2e_keras.runs.directory import FORMAT, HistoryEntry
from e2e_keras.settings import Settings, read_toml

LINK_FILE = re.compile(r"(?!exec:)(.+\.py(?=:)|.+\.toml$)", re.IGNORECASE)


@dataclass(frozen=True)
class Job:
    """The field names are stored in job.json, and hashed into the run's name."""

    settings: Settings
    snrs: tuple[float, ...]  # at which the learned pair is measured, without baselines
    max_blocks: int  # per SNR
    precision: float  # a measurement stops once its interval is within this fraction

    def to_json(self) -> bytes:
        values = asdict(self) | {"settings": self.settings.to_record()}
        return json.dumps([FORMAT, values], sort_keys=True).encode()


@dataclass(frozen=True)
class JobPayload:
    """A job, with the path and content of the FILE.py or FILE.toml that its channel names."""

    job: Job
    link_file: str = ""
    link_source: bytes = b""

    @classmethod
    def from_job(cls, job: Job) -> JobPayload:
        if not (match := LINK_FILE.match(job.settings.channel)):
            return cls(job)
        if not (path := expand_home(match[0])).is_file():
            raise UserError(f"there is no file {match[0]}")
        return cls(job, match[0], path.read_bytes())

    @property
    def run_name(self) -> str:
        digest = hashlib.sha256(self.job.to_json() + self.link_source).hexdigest()
        return f"{self.job.settings.trainer}-{digest[:12]}"


@dataclass(frozen=True)
class JobResult:
    job: Job
    name: str  # of its directory under the sweep's runs/
    history: list[HistoryEntry] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    error: str | None = None


def is_built_in(channel: str) -> bool:
    """Whether the channel's name or TOML file fully defines the link."""
    if is_external_channel(channel):
        return False
    if channel.lower().endswith(".toml"):
        return "stage" in map(str.lower, read_toml(expand_home(channel)))
    return channel.partition(":")[0].lower() in BUILT_IN_CHANNELS
