"""A trainer's state and its history so far, as .npz files of plain arrays."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from e2e_keras.core import files
from e2e_keras.errors import DivergenceError
from e2e_keras.runs.directory import HistoryEntry

RETAINED_COUNT = 2  # so that training can fall back on the older one if the newest is damaged
HISTORY_KEY = "run/history"


class Checkpoint(NamedTuple):
    state: dict[str, NDArray]
    history: list[HistoryEntry]


def _list_newest_first(directory: Path) -> list[Path]:
    return sorted(directory.glob("*.npz"), reverse=True)


def save_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    """Store `checkpoint` and delete the oldest. A state that holds NaN is refused."""
    for name, array in checkpoint.state.items():
        if np.isnan(array).any():
            raise DivergenceError(f"training diverged: {name} holds NaN")
    arrays = checkpoint.state | {HISTORY_KEY: np.array(json.dumps(checkpoint.history).encode())}
    with files.write_atomically(
        directory / f"{len(checkpoint.history):08d}.npz", overwrite=True
    ) as temporary_path:
        np.savez(temporary_path, allow_pickle=False, **arrays)
    for old in _list_newest_first(directory)[RETAINED_COUNT:]:
        old.unlink()


def load_latest_checkpoint(directory: Path, warn: Callable[[str], None]) -> Checkpoint | None:
    """The newest checkpoint that can be read. Damaged ones are renamed to *.damaged."""
    for path in _list_newest_first(directory):
        with path.open("rb") as file:
            try:
                state = dict(np.load(file))  # reads every array, and so checks its CRC
                history = json.loads(state.pop(HISTORY_KEY).item())
            except Exception:  # the exception's type depends on which byte is damaged
                warn(f"{path} is damaged, so training resumes from an earlier point.")
            else:
                return Checkpoint(state, history)
        path.replace(path.with_suffix(".damaged"))
    return None
