"""Run named tasks on Dask workers."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from e2e_keras.core.display import open_progress_bar
from e2e_keras.errors import UserError
from e2e_keras.runtime import cluster

if TYPE_CHECKING:
    from distributed import Client, Future

MAX_TASKS_PER_WORKER = 10  # TensorFlow never frees all that it compiled
RESTART_TIMEOUT_SECONDS = 120
RELEASE_TIMEOUT_SECONDS = 5

Task = Callable[[], Any]


class WorkerPool(ExitStack):
    """Connects only when there is a task, so that a finished sweep returns at once."""

    def __init__(self, scheduler: str | None, worker_count: int) -> None:
        super().__init__()
        self.scheduler, self.worker_count = scheduler, worker_count
        self._task_counts = Counter[str]()

    @cached_property
    def client(self) -> Client:
        return self.enter_context(cluster.connect_client(self.scheduler, self.worker_count))

    def run_tasks(
        self,
        title: str,
        names: list[str],
        build_task: Callable[[str], Task],
        *,
        wait_for_workers: bool = True,
    ) -> Iterator[tuple[str, Any, str | None]]:
        """Yield (name, result, error message) as each task ends.

        Unless `wait_for_workers`, stop when a remote cluster has no workers.
        """
        if not names:
            return
        client, pending, done_count = self.client, list(names), 0
        from distributed import wait

        running: dict[Future, str] = {}
        with open_progress_bar(title) as update:
            while pending or running:
                slot_count = sum(client.nthreads().values())
                detail = f"{done_count} of {len(names)} runs, workers: {slot_count}"
                update(done_count / len(names), detail)
                if not slot_count and client.cluster:  # only remote workers may stay queued
                    client.wait_for_workers(1, timeout=RESTART_TIMEOUT_SECONDS)
                elif not slot_count and not wait_for_workers:
                    client.cancel(list(running))
                    return
                # Dask attributes a worker's death to every task on it, so none is queued there.
                while pending and len(running) < max(slot_count, 1):
                    name = pending.pop(0)
                    running[client.submit(build_task(name), pure=False)] = name
                with suppress(TimeoutError):  # poll again, since workers may have joined
                    for future in wait(list(running), 1, return_when="FIRST_COMPLETED").done:
                        yield running.pop(future), *_get_result(future)
                        self._release_future(future)
                        done_count += 1
            update(1, f"{done_count} of {len(names)} runs")

    def _release_future(self, future: Future) -> None:
        """Release a result, or Dask would rerun its task. Then restart a local worker if due."""
        key, deadline = str(future.key), time.monotonic() + RELEASE_TIMEOUT_SECONDS
        workers = self.client.who_has([future]).get(key, [])
        future.release()  # this reaches the scheduler asynchronously
        while any(key in keys for keys in self.client.has_what().values()):
            if time.monotonic() > deadline:
                break
            time.sleep(0.02)
        self._task_counts.update(workers)
        for worker in workers:
            if self.scheduler is None and self._task_counts[worker] == MAX_TASKS_PER_WORKER:
                self.client.restart_workers([worker], raise_for_error=False)


def _get_result(future: Future) -> tuple[Any, str | None]:
    from distributed import KilledWorker

    try:
        return future.result(), None
    except KilledWorker:
        return None, "every worker that ran this job died"
    except UserError as error:
        return None, str(error)
    except Exception as error:  # one job's failure must not stop the others
        return None, f"{type(error).__name__}: {error}"
