"""A sweep's finished runs on disk. Nothing here is ever overwritten.

If a job's link changed, its new run is stored as NAME-2. If a pair is measured again, the new
points are stored as points-2.json.
"""

import io
import re
import zipfile
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from e2e_keras.errors import UserError
from e2e_keras.evaluation.results import Point
from e2e_keras.runs.directory import Run, read_json, write_json
from e2e_keras.schemes import get_scheme
from e2e_keras.settings import Settings
from e2e_keras.sweeps.fingerprint import LEVEL_CALL_COUNT, Fingerprint
from e2e_keras.sweeps.job import Job, JobResult

JOB_FILE, POINTS_FILE = "job.json", "points.json"
VERSIONED_NAME = re.compile(r"(.+)-(\d{1,6})")  # a digest has more digits


@dataclass(frozen=True)
class PointsFile:
    points: list[Point]
    fingerprint: Fingerprint | None = None  # None for a built-in link, or from release 0.1

    def write(self, path: Path) -> None:
        points, fingerprint = asdict(self).values()
        write_json(path, {"points": points, "answers": fingerprint})

    @classmethod
    def read(cls, path: Path, settings: Settings) -> PointsFile:
        stored, point_type = read_json(path, "points"), get_scheme(settings).metric.point_type
        with suppress(TypeError):
            points = [point_type(**point) for point in stored["points"]]
            fingerprint = Fingerprint(**stored["answers"]) if stored.get("answers") else None
            if points and (not fingerprint or len(fingerprint.levels) == LEVEL_CALL_COUNT):
                return cls(points, fingerprint)
        raise UserError(f"{path} is damaged")

    @property
    def digest(self) -> str | None:
        return self.fingerprint.digest if self.fingerprint else None


def load_result(job: Job, points_path: Path) -> JobResult:
    """The result in `points_path` and the run that contains it. Damage sets `error`."""
    directory = points_path.parent
    try:
        history = Run.open(directory.name, directory.parent).read_history()
        points = PointsFile.read(points_path, job.settings).points
    except (UserError, OSError) as error:
        return JobResult(job, directory.name, error=f"{error}; delete {directory} to run it again")
    return JobResult(job, directory.name, history, points)


def _parse_version(path: Path) -> tuple[Path, int]:
    """Split NAME-2 into NAME and 2. A path without a number is version 1."""
    match = VERSIONED_NAME.fullmatch(path.stem)
    return (path.with_stem(match[1]), int(match[2])) if match else (path, 1)


def group_versions(directory: Path) -> defaultdict[Path, list[Path]]:
    """The existing versions of each entry, newest first, keyed by the path of version 1."""
    versions = defaultdict(list)
    for path in sorted(directory.iterdir(), key=_parse_version, reverse=True):
        versions[_parse_version(path)[0]].append(path)
    return versions


def list_points_files(run_directory: Path) -> list[Path]:
    return group_versions(run_directory)[run_directory / POINTS_FILE]


def get_next_version(path: Path) -> Path:
    base, version = _parse_version(path)
    return base.with_stem(f"{base.stem}-{version + 1}")


def pack_run(directory: Path) -> bytes:
    """A ZIP archive of the run's top-level files, which suffice to measure it again."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path in filter(Path.is_file, directory.iterdir()):
            archive.write(path, path.name)
    return content.getvalue()


def unpack_run(content: bytes, directory: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        archive.extractall(directory)
