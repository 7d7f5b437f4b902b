"""The run directory: its name, its lock and the files in it. Nothing here needs TensorFlow."""

import io
import json
import platform
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import numpy as np

from e2e_keras.core import files
from e2e_keras.core.gmi_log import GmiLog
from e2e_keras.core.units import Blocks
from e2e_keras.errors import UserError
from e2e_keras.settings import FORMAT_2_KEYS, Settings

if TYPE_CHECKING:
    from e2e_keras.core.error_log import ErrorLog
    from e2e_keras.waveform.burst import Waveform

FORMAT, FRAME_FORMAT = 1, 2  # the second is for runs with frames or a waveform
RUNS_DIRECTORY = Path("runs")
SAVED_MODELS_DIRECTORY = Path("saved_models")
EXPORTS_DIRECTORY = Path("exports")  # for every export format except SavedModel
LIBRARIES = ("e2e-keras", "tensorflow", "keras", "tensorflow-probability", "numpy", "scipy")

HistoryEntry = dict[str, Any]
HISTORY_KEYS = {"step", "blocks_sent", "seconds", "bler", "scalars"}
SYNC_SNR_TAG = "link/snr_db"  # among the scalars of a run with a waveform
REBUILD_ADVICE = "delete the run's training.json and repeat its command with --resume"


def check_name(name: str) -> str:
    """A name must be valid as a directory, in a URL and as a TF Serving model name."""
    if not isinstance(name, str) or not re.fullmatch(r"\w([\w .+=-]{0,78}[\w+=-])?", name):
        raise UserError(
            "a run's name has up to 80 letters, digits, spaces and _.+=-, starts with a letter "
            f"or digit and does not end with a space or dot; got {name!r}"
        )
    return name


def parse_run_name(text: str, root: Path = RUNS_DIRECTORY) -> str:
    """The name in `text`, which may be a run's path, as shell completion gives it."""
    is_path = isinstance(text, str) and Path(text).parent.absolute() == root.absolute()
    return check_name(Path(text).name if is_path else text)


def write_json(path: Path, content: Any) -> None:
    with files.write_atomically(path, overwrite=True) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path, *keys: str) -> dict[str, Any]:
    """Read a JSON object, which must hold `keys`."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from error
    if not isinstance(content, dict) or not content.keys() >= set(keys):
        raise UserError(f"{path} is damaged: it must hold {', '.join(keys)}")
    return content


def is_record_list(stored: Any, keys: set[str]) -> bool:
    """Whether `stored` JSON is a list of at least one object, each of which holds `keys`."""
    if not (stored and isinstance(stored, list)):
        return False
    return all(isinstance(each, dict) and each.keys() >= keys for each in stored)


def get_library_versions() -> dict[str, str]:
    installed = {name: metadata.version(name) for name in LIBRARIES}
    return {"python": platform.python_version(), **installed}


@dataclass(frozen=True)
class Run:
    folder: Path
    settings: Settings

    @classmethod
    def create(cls, name: str, settings: Settings, root: Path = RUNS_DIRECTORY) -> Run:
        directory = root / check_name(name)
        with files.write_atomically(directory) as temporary_path:
            stored = {"settings": settings.to_record(), "versions": get_library_versions()}
            is_extended = any(keys[0] in stored["settings"] for keys in FORMAT_2_KEYS)
            version = FRAME_FORMAT if is_extended else FORMAT
            write_json(temporary_path / "run.json", {"format": version, **stored})
        return cls(directory, settings)

    @classmethod
    def open(cls, name: str, root: Path = RUNS_DIRECTORY) -> Run:
        """Open the run with this `name` or path."""
        name = parse_run_name(name, root)
        path = root / name / "run.json"
        if not path.exists():
            names = sorted(each.parent.name for each in root.glob("*/run.json"))
            hint = f"there are: {', '.join(names[-10:])}" if names else "train one first"
            raise UserError(f"there is no run {name!r} in {root.absolute()}; {hint}")
        stored = read_json(path, "format")
        if stored["format"] not in (FORMAT, FRAME_FORMAT):
            raise UserError(
                f"{path} has format {stored['format']!r}; this e2e-keras reads formats {FORMAT} "
                f"and {FRAME_FORMAT}"
            )
        try:
            return cls(path.parent, Settings.from_mapping(stored["settings"]))
        except (KeyError, TypeError, AttributeError, UserError) as error:
            raise UserError(f"{path} is damaged: {error}") from error

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def export_directory(self) -> Path:
        """saved_models/NAME, beside the runs directory."""
        return self.folder.parent.parent / SAVED_MODELS_DIRECTORY / self.name

    @property
    def checkpoint_directory(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def journal_directory(self) -> Path:
        return self.folder / "blocks"

    @property
    def report_path(self) -> Path:
        """The report of the first evaluation on the run's own link. It is written last."""
        return self.folder / "report.html"

    @property
    def waveform(self) -> Waveform | None:
        if not self.settings.is_pulse_shaped:
            return None
        from e2e_keras.waveform.burst import Waveform  # Numba is slow to load

        return Waveform.from_settings(self.settings)

    @property
    def is_trained(self) -> bool:
        """Whether the finished models are stored: training.json is written after them."""
        return (self.folder / "training.json").exists()

    def require_trained(self) -> None:
        if not self.is_trained:
            raise UserError(
                f"run {self.name!r} has not finished training; repeat its command with --resume"
            )

    def read_versions(self) -> dict[str, str]:
        """The versions of Python and the libraries when the run was created."""
        return read_json(self.folder / "run.json", "versions")["versions"]

    def read_history(self) -> list[HistoryEntry]:
        """One entry for each round of the finished training."""
        return self._read_training_record()["history"]

    def read_remarks(self) -> list[str]:
        """The trainer's remarks for the summary that `train` prints."""
        return self._read_training_record()["remarks"]

    def _read_training_record(self) -> dict[str, Any]:
        self.require_trained()
        path = self.folder / "training.json"
        with suppress(UserError):
            stored = read_json(path, "history", "remarks")
            if is_record_list(stored["history"], HISTORY_KEYS) and isinstance(
                stored["remarks"], list
            ):
                return stored
        raise UserError(f"{path} is damaged; {REBUILD_ADVICE}")

    @property
    def has_codebook(self) -> bool:
        return not self.settings.message_shape

    def check_integrity(self) -> None:
        """Raise `UserError` if a file that the report needs is damaged."""
        self.read_codebook() if self.has_codebook else self.read_history()

    def read_codebook(self) -> Blocks:
        """complex64 [M, L]: the block sent for each message."""
        if not self.has_codebook:
            raise UserError(
                f"this needs a codebook, and run {self.name!r} sends frames, which have none"
            )
        crc, path = self._read_training_record().get("codebook_crc"), self.folder / "codebook.npy"
        try:
            content = path.read_bytes()
            if crc not in (None, zlib.crc32(content)):  # .npy has no checksum of its own
                raise ValueError("checksum mismatch")
            codebook = np.load(io.BytesIO(content))
        except (FileNotFoundError, ValueError, EOFError) as error:
            raise UserError(f"{path} is missing or damaged; {REBUILD_ADVICE}") from error
        if codebook.shape != (self.settings.message_count, self.settings.length):
            raise UserError(f"{path} does not have the shape that run.json gives")
        return codebook

    def read_error_log(self) -> ErrorLog | None:
        """The errors in the test at the end of training. A run may have none."""
        from e2e_keras.core.error_log import ErrorLog  # SciPy is slow to load

        path = self.folder / "errors.npz"
        return ErrorLog.read(path) if path.exists() else None

    def gmi_log(self) -> GmiLog:
        """The GMI measured on the last frames of training."""
        try:
            return GmiLog(**self._read_training_record()["gmi"])
        except (KeyError, TypeError) as error:
            raise UserError(f"run {self.name!r} has no measured GMI; give --rate") from error

    def read_sync_snr_db(self) -> float | None:
        """The last SNR, in dB, that the waveform's synchroniser measured in training."""
        scalars = (entry["scalars"] for entry in reversed(self.read_history()))
        return next((each[SYNC_SNR_TAG] for each in scalars if SYNC_SNR_TAG in each), None)

    def save_training_record(
        self,
        codebook: Blocks | None,
        history: list[HistoryEntry],
        remarks: list[str],
        errors: ErrorLog | None = None,
        gmi: GmiLog | None = None,
    ) -> None:
        if errors is None:  # a restarted run may hold the test of its earlier networks
            (self.folder / "errors.npz").unlink(missing_ok=True)
        else:
            errors.write_file(self.folder / "errors.npz")
        stored: dict[str, Any] = {"history": history, "remarks": remarks}
        if gmi is not None:
            stored["gmi"] = gmi._asdict()
        if codebook is not None:
            with files.write_atomically(
                self.folder / "codebook.npy", overwrite=True
            ) as temporary_path:
                np.save(temporary_path, codebook)
                stored["codebook_crc"] = zlib.crc32(temporary_path.read_bytes())
        write_json(self.folder / "training.json", stored)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the run against other writers. The system frees the lock if this process dies."""
        with lock_directory(self.folder):
            yield


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory`, and remove the unfinished files of any writer that was killed."""
    lock = filelock.FileLock(directory / ".lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"{directory} is in use by another process") from None
    try:
        files.remove_stale_temporary_files(directory, recursive=True)
        yield
    finally:
        lock.release()
