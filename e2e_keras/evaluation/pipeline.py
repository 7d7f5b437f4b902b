"""Evaluate a stored run, and write the report in its directory."""

import itertools
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from e2e_keras.core.display import open_progress_bar, print_status
from e2e_keras.errors import UserError
from e2e_keras.evaluation.comparison import evaluate_modem
from e2e_keras.evaluation.evaluator import EvaluationJob
from e2e_keras.evaluation.report.page import write_report
from e2e_keras.evaluation.report.tables import format_summary
from e2e_keras.evaluation.results import Evaluation
from e2e_keras.protocol.model_repository import list_versions
from e2e_keras.runs.directory import Run
from e2e_keras.transceivers.base import Transceiver


def evaluate_run(
    run: Run, modem: Transceiver, job: EvaluationJob, own_link: bool
) -> tuple[Evaluation, Path]:
    """The result and its report page. The first on the run's `own_link` goes in its directory."""
    with open_progress_bar("Evaluating") as on_progress:
        evaluation = replace(
            evaluate_modem(modem, job, print_status, on_progress), own_link=own_link
        )
    try:
        is_first = own_link and not run.report_path.exists()
        directory = run.folder if is_first else _create_numbered_directory(run)
        return evaluation, write_report(directory, evaluation, run, job.evaluator)
    except OSError as error:
        print_status(
            format_summary(evaluation)
        )  # a full disk must not lose a result that cost link time
        raise UserError(f"could not write the report in {run.folder}: {error}") from error


def _create_numbered_directory(run: Run) -> Path:
    parent = run.folder / "evaluations"
    for number in itertools.count(max(list_versions(parent), default=0) + 1):
        with suppress(FileExistsError):  # a concurrent evaluation took this number
            (parent / str(number)).mkdir(parents=True)
            break
    return parent / str(number)
