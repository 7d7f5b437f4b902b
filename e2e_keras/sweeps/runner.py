"""Get each job's result by reusing a stored run, measuring it again or training, in that order."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from e2e_keras.core import files
from e2e_keras.core.display import print_status
from e2e_keras.errors import UserError
from e2e_keras.runs.directory import RUNS_DIRECTORY, lock_directory
from e2e_keras.runtime.tiles import CORE_COUNT
from e2e_keras.sweeps import storage, worker
from e2e_keras.sweeps.fingerprint import Fingerprint, FingerprintSpec
from e2e_keras.sweeps.job import Job, JobPayload, JobResult, is_built_in
from e2e_keras.sweeps.pool import Task, WorkerPool
from e2e_keras.sweeps.storage import JOB_FILE, POINTS_FILE, PointsFile


def run_jobs(
    jobs: Sequence[Job], directory: Path, scheduler: str | None = None, workers: int | None = None
) -> list[JobResult]:
    """Each job's result, in order. A finished run is reused if its link has not changed."""
    if scheduler is not None and workers:
        raise UserError("give --workers or --scheduler, not both: a cluster has its own workers")
    payloads = [JobPayload.from_job(job) for job in jobs]
    (directory / RUNS_DIRECTORY).mkdir(parents=True, exist_ok=True)
    with (
        lock_directory(directory),
        WorkerPool(scheduler, min(workers or CORE_COUNT, len(jobs))) as pool,
    ):
        sweep = _Sweep(payloads, directory / RUNS_DIRECTORY, pool)
        sweep.reuse_runs()
        sweep.train_remaining()
    return [sweep.results[payload.run_name] for payload in payloads]


class _Sweep:
    """Every dictionary is keyed by `JobPayload.run_name`."""

    def __init__(self, payloads: list[JobPayload], root: Path, pool: WorkerPool) -> None:
        self.payloads = {payload.run_name: payload for payload in payloads}
        self.jobs = {name: payload.job for name, payload in self.payloads.items()}
        self.root, self.pool = root, pool
        stored = storage.group_versions(root)
        self.versions = {name: stored[root / name] for name in self.jobs if root / name in stored}
        self.results: dict[str, JobResult] = {}

    def reuse_runs(self) -> None:
        """Reuse finished runs whose links have not changed, and report how many are outdated."""
        for name, versions in self.versions.items():
            if is_built_in(self.jobs[name].settings.channel):
                self._load_result(name, versions[0] / POINTS_FILE)
        self.pool.worker_count = min(self.pool.worker_count, len(self.jobs) - len(self.results))
        fingerprints = self._measure_fingerprints(wait_for_workers=False)
        if any(name not in fingerprints for name in self._list_unverified()):
            self._match_digests(self._measure_fingerprints_locally())
            fingerprints = self._measure_fingerprints(wait_for_workers=True)
        verified_count = self._verify_runs(self._match_digests(fingerprints), fingerprints)
        if done_count := sum(not result.error for result in self.results.values()):
            detail = f" ({verified_count} measured again, to check the link)" * bool(verified_count)
            print_status(f"{done_count} of {len(self.jobs)} runs are done already{detail}.")
        if outdated := [*self._list_unverified(), *self._list_edited()]:
            channels = dict.fromkeys(self.jobs[name].settings.channel for name in outdated)
            print_status(
                f"{len(outdated)} of {len(self.jobs)} runs are repeated, because "
                f"{' and '.join(channels)} changed; the earlier runs stay in {self.root}."
            )

    def train_remaining(self) -> None:
        paths = {name: self.root / name for name in self.jobs if name not in self.results}
        for name in self._list_unverified():
            paths[name] = storage.get_next_version(self.versions[name][0])

        def build_task(name: str) -> Task:
            return partial(worker.train_job, paths[name].name, self.payloads[name])

        for name, archive, error in self.pool.run_tasks("Sweep", list(paths), build_task):
            if error:
                self._record_failure(name, error)
                continue
            with files.write_atomically(paths[name]) as temporary:
                storage.unpack_run(archive, temporary)
            self._load_result(name, paths[name] / POINTS_FILE)

    def _list_unverified(self) -> list[str]:
        return [name for name in self.versions if name not in self.results]

    def _list_edited(self) -> list[str]:
        """New jobs that were run before with a different version of their link's file."""
        new = [name for name in self.jobs if name not in self.versions]
        new = [name for name in new if self.payloads[name].link_file]
        stored = {path.read_bytes() for path in self.root.glob(f"*/{JOB_FILE}")} if new else set()
        return [name for name in new if self.jobs[name].to_json() in stored]

    def _group_unverified(self) -> dict[str, list[str]]:
        """The unverified jobs that share a fingerprint, keyed by the first of each group."""
        groups = defaultdict(list)
        for name in self._list_unverified():
            groups[FingerprintSpec.from_job(self.jobs[name])].append(name)
        return {names[0]: names for names in groups.values()}

    def _measure_fingerprints(self, *, wait_for_workers: bool) -> dict[str, Fingerprint]:
        groups, fingerprints = self._group_unverified(), {}
        for first, fingerprint, error in self.pool.run_tasks(
            "Checking links",
            list(groups),
            lambda name: partial(worker.measure_job_fingerprint, self.payloads[name]),
            wait_for_workers=wait_for_workers,
        ):
            for name in groups[first]:
                if error:
                    self._record_failure(name, error)
                else:
                    fingerprints[name] = fingerprint
        return fingerprints

    def _measure_fingerprints_locally(self) -> dict[str, Fingerprint]:
        """For links whose file is on this machine, instead of waiting for a cluster's workers."""
        fingerprints: dict[str, Fingerprint] = {}
        for first, names in self._group_unverified().items():
            if (payload := self.payloads[first]).link_file:
                with suppress(UserError):  # it may need something that only the workers have
                    fingerprints |= dict.fromkeys(names, worker.measure_job_fingerprint(payload))
        return fingerprints

    def _match_digests(self, fingerprints: dict[str, Fingerprint]) -> dict[str, Path]:
        """Reuse the runs that a digest verifies. Returns the points files that it cannot verify."""
        unresolved = {}
        for name, fingerprint in fingerprints.items():
            job = self.jobs[name]
            match = self._find_digest(name, fingerprint.digest)
            path = match or self.versions[name][0] / POINTS_FILE
            result, spec = storage.load_result(job, path), FingerprintSpec.from_job(job)
            if result.error or (match and all(map(spec.is_sufficient_for, result.points))):
                self.results[name] = result
            elif match or PointsFile.read(path, job.settings).digest is None:
                unresolved[name] = path
        return unresolved

    def _find_digest(self, name: str, digest: str | None) -> Path | None:
        """Search every version of the run, so that reverting an edit restores its run."""
        for directory in filter(Path.is_dir, self.versions[name]) if digest else ():
            for path in storage.list_points_files(directory):
                with suppress(UserError, OSError):  # damage matters only in the newest run
                    if PointsFile.read(path, self.jobs[name].settings).digest == digest:
                        return path
        return None

    def _verify_runs(self, paths: dict[str, Path], fingerprints: dict[str, Fingerprint]) -> int:
        """Measure again the runs that contain `paths`. Returns how many are still valid."""

        def build_task(name: str) -> Task:
            archive = storage.pack_run(paths[name].parent)
            return partial(worker.verify_run, self.payloads[name], archive, fingerprints[name])

        verified_count = 0
        for name, current, error in self.pool.run_tasks("Measuring again", list(paths), build_task):
            if error:
                self._record_failure(name, error)
            elif current:
                path = paths[name]
                if current != PointsFile.read(path, self.jobs[name].settings):
                    path = storage.get_next_version(storage.list_points_files(path.parent)[0])
                    current.write(path)
                self._load_result(name, path)
                verified_count += 1
        return verified_count

    def _load_result(self, name: str, points_path: Path) -> None:
        self.results[name] = storage.load_result(self.jobs[name], points_path)

    def _record_failure(self, name: str, error: str) -> None:
        self.results[name] = JobResult(self.jobs[name], name, error=error)
