"""Dask workers: processes on this machine, or a cluster that the user names."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from e2e_keras.errors import UserError, import_optional

if TYPE_CHECKING:
    from distributed import Client

CONNECT_SECONDS = 10

# Small networks gain little from threads, so each core is better spent on a job of its own.
SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    "1",
)


@contextmanager
def connect_client(scheduler: str | None, workers: int | None = None) -> Iterator[Client]:
    """A client of `scheduler` or, if that is None, of `workers` new processes on loopback."""
    distributed = import_optional("distributed", "dask")
    if scheduler is not None:
        try:
            client = distributed.Client(scheduler, timeout=CONNECT_SECONDS)
        except (OSError, ValueError) as error:
            raise UserError(f"cannot reach a Dask scheduler at {scheduler}: {error}") from error
        with client:
            yield client
        return
    with (
        # By default, a worker that is still restarting 15 s after a crash is removed permanently.
        import_optional("dask", "dask").config.set(
            {"distributed.deploy.lost-worker-timeout": "365d"}
        ),
        distributed.Client(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            memory_limit=0,
            silence_logs=logging.CRITICAL,
            env=SINGLE_THREAD_ENVIRONMENT,
        ) as client,
    ):
        yield client
