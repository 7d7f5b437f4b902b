"""Drive a trainer to the end in a run directory: resume it, checkpoint it and store its models."""

import math
import shutil
import time
from collections.abc import Callable

import numpy as np

from e2e_keras.errors import DivergenceError, UserError
from e2e_keras.runs import checkpoints
from e2e_keras.runs.checkpoints import Checkpoint
from e2e_keras.runs.directory import HistoryEntry, Run, get_library_versions
from e2e_keras.runs.store import save_models
from e2e_keras.training.journal import Journal
from e2e_keras.training.tensorboard import TensorBoardLog
from e2e_keras.training.trainer import CheckpointVersionError, Progress, Trainer

CHECKPOINT_SECONDS = 3.0
CHECKPOINT_SHARE = 0.02  # of the time; slow disks and large states get fewer checkpoints


def train_run(
    run: Run, trainer: Trainer, on_progress: Callable[[Progress], None], log: Callable[[str], None]
) -> None:
    """Train until `run.trained`. `on_progress` gets each round's progress, and `log` notices."""
    history = _resume_trainer(run, trainer, log)
    with TensorBoardLog(run, history) as tensorboard:
        next_checkpoint_time = -math.inf
        while not trainer.is_finished:
            start_time = time.monotonic()
            progress = trainer.run_round()
            now = time.monotonic()
            seconds = now - start_time + (history[-1]["seconds"] if history else 0)
            history.append(_build_history_entry(progress, seconds))
            measured = trainer.metered_link.link.get_sync_statistics()
            history[-1]["scalars"] |= {f"link/{name}": value for name, value in measured.items()}
            if trainer.is_finished or now >= next_checkpoint_time:
                checkpoints.save_checkpoint(
                    run.checkpoint_directory, Checkpoint(trainer.get_state(), history)
                )
                cost = time.monotonic() - now
                next_checkpoint_time = now + max(CHECKPOINT_SECONDS, cost / CHECKPOINT_SHARE)
            tensorboard.add_entry(history[-1])
            on_progress(progress)

        networks, result = trainer.networks, trainer.get_result()
        if not all(np.isfinite(weight).all() for weight in networks.get_weights()):
            raise DivergenceError("training diverged: a weight is not finite")
        symbols = result.sample_blocks[:, run.settings.pilots :]
        tensorboard.add_constellation(symbols, history[-1]["step"])

    save_models(run.folder, **networks._asdict(), critic=result.critic)
    run.save_training_record(
        result.codebook, history, result.remarks, result.error_log, result.gmi_log
    )


def _resume_trainer(run: Run, trainer: Trainer, log: Callable[[str], None]) -> list[HistoryEntry]:
    """Load the newest checkpoint into `trainer`, and return the history up to it."""
    directory = run.checkpoint_directory
    if not (checkpoint := checkpoints.load_latest_checkpoint(directory, log)):
        return []
    try:
        trainer.set_state(checkpoint.state)
    except CheckpointVersionError:
        Journal(run.journal_directory).archive_calls()
        shutil.rmtree(directory)
        log(f"Another version began {run.folder}, so training restarts from its stored blocks.")
        return []
    except (KeyError, ValueError) as error:
        raise UserError(
            f"this version cannot resume from {directory}; delete it to restart the training"
        ) from error
    log(f"Resuming {run.folder} after {checkpoint.history[-1]['step']:,} updates.")
    if run.read_versions() != get_library_versions():
        log("Library versions changed since the run began, so the model may differ a little.")
    return checkpoint.history


def _build_history_entry(progress: Progress, seconds: float) -> HistoryEntry:
    for name, value in progress.scalars.items():
        if not math.isfinite(value):
            raise DivergenceError(f"training diverged: {name} is {value} at update {progress.step}")
    return {
        "step": int(progress.step),
        "blocks_sent": int(progress.blocks_sent),
        "seconds": seconds,
        "bler": None if progress.bler is None else float(progress.bler),
        "scalars": {name: float(value) for name, value in progress.scalars.items()},
    }
