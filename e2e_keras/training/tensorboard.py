"""A run as TensorBoard shows it."""

import html
import io
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from e2e_keras.backend import tf
from e2e_keras.core.units import Blocks
from e2e_keras.errors import UserError
from e2e_keras.evaluation.gmi.metric import MEASURED_GMI_TAG
from e2e_keras.evaluation.report.figures import plot_constellation
from e2e_keras.evaluation.report.page import format_settings
from e2e_keras.runs.directory import HistoryEntry, Run


def log_baseline(run: Run, name: str, gmi: float) -> None:
    """Plot the baseline's GMI as a flat line. TensorBoard needs a separate directory for it."""
    with TensorBoardLog(run, [], "baseline") as log:
        log.add_baseline_gmi(name, gmi, [entry["step"] for entry in run.read_history()])


class TensorBoardLog:
    """Writes runs/NAME/tensorboard again from `history`, so that a resume repeats no point."""

    def __init__(self, run: Run, history: list[HistoryEntry], subdirectory: str = "") -> None:
        self._directory = run.folder / "tensorboard" / subdirectory
        shutil.rmtree(self._directory, ignore_errors=True)
        with self._translate_errors():
            self._writer = tf.summary.create_file_writer(str(self._directory))
        if not subdirectory:
            lines = "\n".join(f"{key} = {value}" for key, value in format_settings(run).items())
            self._add_text("settings", lines)
        for entry in history:
            self.add_entry(entry)

    def add_entry(self, entry: HistoryEntry) -> None:
        step, blocks_sent = entry["step"], entry["blocks_sent"]
        self._write_summaries(
            tf.summary.scalar, entry["scalars"] | {"blocks_sent": blocks_sent}, step
        )
        if entry["bler"] is not None:
            self._write_summaries(tf.summary.scalar, {"bler/by_update": entry["bler"]}, step)
            self._write_summaries(
                tf.summary.scalar, {"bler/by_blocks_sent": entry["bler"]}, blocks_sent
            )

    def add_baseline_gmi(self, name: str, gmi: float, steps: list[int]) -> None:
        self._add_text("baseline", name)
        for step in steps:
            self._write_summaries(tf.summary.scalar, {MEASURED_GMI_TAG: gmi}, step)

    def _add_text(self, tag: str, text: str) -> None:
        self._write_summaries(tf.summary.text, {tag: f"<pre>{html.escape(text)}</pre>"}, 0)

    def add_constellation(self, symbols: Blocks, step: int) -> None:
        """`symbols`: complex [M, uses]."""
        png = io.BytesIO()
        plot_constellation(symbols).savefig(png)
        self._write_summaries(
            tf.summary.image, {"constellation": tf.io.decode_png(png.getvalue())[None]}, step
        )

    def _write_summaries(self, write: Callable, values: dict[str, Any], step: int) -> None:
        with self._translate_errors(), self._writer.as_default(step):
            for tag, value in values.items():
                write(tag, value)
            self._writer.flush()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """TensorFlow's writer does not raise OSError, on a full disk for example."""
        try:
            yield
        except tf.errors.OpError as error:
            raise UserError(f"could not write in {self._directory}: {error.message}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._translate_errors():
            self._writer.close()
