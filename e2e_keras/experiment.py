"""From settings to a finished run: train, export, evaluate and report."""

import gc
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from e2e_keras.backend import use_cpu
from e2e_keras.channels.link import Link
from e2e_keras.channels.naming import Channel, get_channel_name, require_reopenable_channel
from e2e_keras.channels.open import DEFAULT_TIMEOUT, open_link
from e2e_keras.codes import Code
from e2e_keras.core import files
from e2e_keras.core.display import open_progress_bar, print_status
from e2e_keras.errors import UserError
from e2e_keras.evaluation import Evaluation
from e2e_keras.evaluation.evaluator import EvaluationJob
from e2e_keras.evaluation.gmi.metric import MEASURED_GMI_TAG, SIMULATED_GMI_TAG
from e2e_keras.evaluation.options import EvaluationOptions
from e2e_keras.evaluation.pipeline import evaluate_run
from e2e_keras.evaluation.planning import plan_evaluation
from e2e_keras.evaluation.user_modem import UserBaseline, open_user_baseline
from e2e_keras.export.savedmodel import UNPUBLISHED_PREFIX, export
from e2e_keras.models.pair import ModemNetworks
from e2e_keras.probe.frame_suggestion import suggest_frame_settings
from e2e_keras.protocol.model_repository import get_next_version, list_versions
from e2e_keras.runs.directory import Run, read_json, write_json
from e2e_keras.runs.store import load_modem_networks
from e2e_keras.schemes import get_scheme
from e2e_keras.settings import Settings
from e2e_keras.training.baseline_cache import BaselineCache
from e2e_keras.training.driver import train_run
from e2e_keras.training.journal import Journal
from e2e_keras.training.tensorboard import log_baseline
from e2e_keras.training.trainer import Progress
from e2e_keras.transceivers.networks import KerasTransceiver


def load(name: str) -> KerasTransceiver:
    return load_modem(Run.open(name))


@use_cpu()
def load_modem(run: Run) -> KerasTransceiver:
    modem = get_scheme(run.settings).build_modem(load_networks(run), run.settings)
    modem.waveform = run.waveform
    return modem


def load_networks(run: Run) -> ModemNetworks:
    run.require_trained()
    get_scheme(run.settings).register_layers()
    return load_modem_networks(run.folder)


@use_cpu()
def complete_run(
    run: Run, link: Link, *, should_evaluate: bool, max_blocks: int | None
) -> tuple[Evaluation, Path] | None:
    """Train, export and evaluate the locked `run`, skipping the steps that are already done.

    `max_blocks` limits the blocks that the evaluation sends.
    If `should_evaluate`, returns an evaluation of the link as it is now, and its report page.
    """
    # Only a built-in channel's evaluation is reused, since any other link may have changed.
    stored = load_evaluation(run) if link.statistics else None
    if should_evaluate:
        options = EvaluationOptions(max_blocks=max_blocks)
        job = _create_job(run, link, run.settings, options, own_link=True)
        if not stored:  # reject an insufficient cap before training starts
            plan_evaluation(job)
    if not run.is_trained:
        with open_progress_bar("Training") as update_bar:
            unit = run.settings.unit
            run_training(
                run, link, lambda each: update_bar(each.fraction, _format_progress(each, unit))
            )
        gc.collect()  # free the trainer's graphs, which hold cycles, before the evaluation
    modem = load_modem(run)
    _export_once(run, modem)
    if not should_evaluate:
        return None
    if stored:
        return stored, run.report_path
    return _run_job(run, modem, job, own_link=True)


@use_cpu()
def run_training(
    run: Run, link: Link, on_progress: Callable[[Progress], None] = lambda progress: None
) -> None:
    """Train `run` from its last checkpoint, or from the beginning."""
    settings = run.settings
    init_networks = None if settings.init is None else load_networks(Run.open(settings.init))
    trainer = get_scheme(settings).build_trainer(
        settings, link, init_networks, run.journal_directory
    )
    train_run(run, trainer, on_progress, print_status)


def suggest_frames_for_run(run: Run, link: Link) -> dict[str, int] | None:
    """Frame settings that would suit a short-block run's link, judged from its training blocks."""
    with suppress(UserError, OSError):  # a suggestion must not fail a finished run
        return suggest_frame_settings(
            run.settings, link, Journal(run.journal_directory).read_calls()
        )
    return None


def _format_progress(progress: Progress, unit: str) -> str:
    """The progress bar's text. The final BLER is left to the summary, which adds its interval."""
    quality = ""
    if progress.fraction < 1:
        if progress.bler is not None:
            quality = f"estimated BLER {progress.bler:#.3g}, "
        for tag, source in {SIMULATED_GMI_TAG: "estimated", MEASURED_GMI_TAG: "measured"}.items():
            if tag in progress.scalars:
                quality = f"{source} GMI {progress.scalars[tag]:.3f}, "
    return f"{quality}{progress.blocks_sent:,} {unit} sent"


def _export_once(run: Run, modem: KerasTransceiver) -> None:
    """Export the run, unless it was exported before an interruption.

    The version number is recorded first, so that a resumed run can see whether it was published.
    """
    record_path, newest = (
        run.folder / "export.json",
        max(list_versions(run.export_directory), default=0),
    )
    with suppress(FileNotFoundError, UserError, TypeError):  # no valid record: export again
        if read_json(record_path, "version")["version"] <= newest:
            return
    write_json(record_path, {"version": get_next_version(run.export_directory)})
    files.remove_stale_temporary_files(run.export_directory)
    for unpublished in run.export_directory.glob(f"{UNPUBLISHED_PREFIX}*"):
        shutil.rmtree(unpublished, ignore_errors=True)
    export(modem, run.export_directory)


def evaluate(
    run: Run,
    *,
    channel: Channel | None = None,
    is_other_link: bool = False,
    against: Sequence[Any] = (),
    timeout: float = DEFAULT_TIMEOUT,
    **options: Any,
) -> tuple[Evaluation, Path]:
    """Measure `run` on its own link or on `channel`. Returns the result and its report page.

    With `is_other_link`, the channel counts as another link, even if its name is that of the run's.
    `against` holds the user's own modems, as `open_user_baseline` takes them.
    `options` are the fields of `EvaluationOptions`.
    """
    evaluator, parsed_options = get_scheme(run.settings).evaluator, EvaluationOptions(**options)
    evaluator.metric.apply_options(parsed_options)  # fails before the link is opened
    channel = (
        require_reopenable_channel(run.name, run.settings.channel) if channel is None else channel
    )
    settings = replace(run.settings, channel=get_channel_name(channel))
    modem = load_modem(run)
    run.check_integrity()  # the report needs the run's files, so check before blocks are sent
    user_baselines = [
        open_user_baseline(spec, evaluator.user_modem_type, settings, modem.output_shape)
        for spec in against
    ]
    with open_link(channel, timeout=timeout, settings=settings) as link:
        own_link = settings == run.settings and not is_other_link
        job = _create_job(run, link, settings, parsed_options, own_link, user_baselines)
        return _run_job(run, modem, job, own_link)


def _create_job(
    run: Run,
    link: Link,
    settings: Settings,
    options: EvaluationOptions,
    own_link: bool,
    user_baselines: Sequence[UserBaseline] = (),
) -> EvaluationJob:
    scheme, cache_directory = get_scheme(settings), run.folder / "baselines" if own_link else None
    train_receiver = build_receiver_trainer(settings, link, cache_directory)
    budget = settings.budget or scheme.get_default_budget(settings)
    return EvaluationJob(
        scheme.evaluator, link, settings, options, train_receiver, budget, user_baselines
    )


@use_cpu()
def _run_job(
    run: Run, modem: KerasTransceiver, job: EvaluationJob, own_link: bool
) -> tuple[Evaluation, Path]:
    result, page = evaluate_run(run, modem, job, own_link)
    baseline = job.evaluator.metric.get_training_baseline(result, job.settings)
    if baseline and page == run.report_path:
        with suppress(UserError):  # the report shows this baseline too, so a failure is harmless
            log_baseline(run, *baseline)
    return result, page


def build_receiver_trainer(
    settings: Settings, link: Link, cache_directory: Path | None = None
) -> Callable[[Code | None], tuple[str, KerasTransceiver]]:
    """A function from a baseline's code to its name, and its modem with our trained receiver."""
    scheme = get_scheme(settings)
    cache = BaselineCache(
        link, partial(scheme.build_baseline_trainer, settings, link), cache_directory
    )

    @use_cpu()
    def train_receiver(code: Code | None) -> tuple[str, KerasTransceiver]:
        name, networks = cache.get_networks(code)
        return name, scheme.build_modem(networks, settings)

    return train_receiver


def load_evaluation(run: Run) -> Evaluation | None:
    """The run's first evaluation on its own link."""
    if not run.report_path.exists():
        return None
    path = run.folder / "evaluation.json"
    try:
        return Evaluation.from_dict(read_json(path))
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged: {error}") from error
