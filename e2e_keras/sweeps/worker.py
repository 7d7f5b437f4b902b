"""The tasks that run on a worker. Their inputs and results refer to no shared disk."""

import gc
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

import numpy as np
from threadpoolctl import threadpool_limits

from e2e_keras.channels.link import Link
from e2e_keras.channels.metered import MeteredLink
from e2e_keras.channels.open import open_link
from e2e_keras.core.files import expand_home
from e2e_keras.evaluation.results import Point
from e2e_keras.runs.directory import RUNS_DIRECTORY, Run
from e2e_keras.runtime.cluster import SINGLE_THREAD_ENVIRONMENT
from e2e_keras.schemes import get_scheme
from e2e_keras.sweeps.fingerprint import (
    Fingerprint,
    FingerprintSpec,
    draw_test_blocks,
    has_level_change,
    has_score_change,
    measure_fingerprint,
)
from e2e_keras.sweeps.imports import isolate_user_modules
from e2e_keras.sweeps.job import Job, JobPayload, is_built_in
from e2e_keras.sweeps.storage import JOB_FILE, POINTS_FILE, PointsFile, unpack_run
from e2e_keras.transceivers.base import Transceiver

# By default, a link in TensorFlow or JAX would reserve the GPU's memory for the first worker.
GPU_DEFAULTS = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def train_job(name: str, payload: JobPayload) -> bytes:
    """Train and measure. Returns the run's directory as a ZIP archive."""
    job, fingerprint = payload.job, None
    with _open_job_link(payload) as (link, temporary):
        from e2e_keras import experiment

        run = Run.create(name, job.settings, temporary / RUNS_DIRECTORY)
        (run.folder / JOB_FILE).write_bytes(job.to_json())
        if not is_built_in(_resolve_channel(payload, temporary)):
            fingerprint = measure_fingerprint(link, FingerprintSpec.from_job(job))
        experiment.run_training(run, link)
        points = measure_points(experiment.load_modem(run), link, job)
        PointsFile(points, fingerprint).write(run.folder / POINTS_FILE)
        for subdirectory in ("checkpoints", "blocks"):
            shutil.rmtree(run.folder / subdirectory, ignore_errors=True)
        return Path(shutil.make_archive(f"{temporary}/run", "zip", run.folder)).read_bytes()


def measure_job_fingerprint(payload: JobPayload) -> Fingerprint:
    with _open_job_link(payload) as (link, _):
        return measure_fingerprint(link, FingerprintSpec.from_job(payload.job))


def verify_run(payload: JobPayload, archive: bytes, fingerprint: Fingerprint) -> PointsFile | None:
    """Measure a stored pair on the link that gave `fingerprint`. None if the link has changed.

    It is compared with the run's first measurement, so that small changes cannot accumulate.
    """
    job = payload.job
    with _open_job_link(payload) as (link, temporary):
        from e2e_keras import experiment

        unpack_run(archive, temporary / RUNS_DIRECTORY / "stored")
        run = Run.open("stored", temporary / RUNS_DIRECTORY)
        first = PointsFile.read(run.folder / POINTS_FILE, job.settings)
        if first.fingerprint and has_level_change(first.fingerprint, fingerprint):
            return None
        modem = experiment.load_modem(run)
        block = draw_test_blocks(job.settings, 1, np.random.default_rng(0))
        if MeteredLink(link).send_blocks(block, job.snrs[0], (0, 0)).size != modem.received_length:
            return None
        points = measure_points(modem, link, job)
        return None if has_score_change(first.points, points) else PointsFile(points, fingerprint)


def measure_points(modem: Transceiver, link: Link, job: Job) -> list[Point]:
    measure, seed = get_scheme(job.settings).metric.measure, job.settings.seed
    return [
        measure(modem, link, snr_db, max_blocks=job.max_blocks, precision=job.precision, seed=seed)
        for snr_db in (job.snrs if link.takes_snr else job.snrs[:1])
    ]


@contextmanager
def _open_job_link(payload: JobPayload) -> Iterator[tuple[Link, Path]]:
    """Yield the current version of the job's link, and a temporary directory."""
    with (
        # Windows cannot delete a file that is still open, which must not fail a finished job.
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name,
        _limit_resources(),
        isolate_user_modules(),
        open_link(_resolve_channel(payload, Path(name)), settings=payload.job.settings) as link,
    ):
        yield link, Path(name)
    gc.collect()  # graphs hold reference cycles, and a worker runs many jobs


@contextmanager
def _limit_resources() -> Iterator[None]:
    """Libraries read these variables at start-up. They are restored for a caller's own process."""
    original = {
        key: os.environ[key]
        for key in SINGLE_THREAD_ENVIRONMENT | GPU_DEFAULTS
        if key in os.environ
    }
    os.environ.update(GPU_DEFAULTS | original | SINGLE_THREAD_ENVIRONMENT)
    try:
        with threadpool_limits(1):
            yield
    finally:
        for key in SINGLE_THREAD_ENVIRONMENT | GPU_DEFAULTS:
            os.environ.pop(key, None)
        os.environ.update(original)


def _resolve_channel(payload: JobPayload, temporary: Path) -> str:
    """Use this machine's link file if it is identical, so that the files beside it are found."""
    channel, local = payload.job.settings.channel, expand_home(payload.link_file)
    if not payload.link_file or (local.is_file() and local.read_bytes() == payload.link_source):
        return channel
    copy = temporary / PureWindowsPath(payload.link_file).name  # the client may use / or \
    copy.write_bytes(payload.link_source)
    return str(copy) + channel.removeprefix(payload.link_file)
