"""The bounded queue of predictions that gRPC and REST share."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from grpc import StatusCode

from e2e_keras.runtime.tiles import CORE_COUNT, cancellation
from e2e_keras.serving.model import ServedModel
from e2e_keras.serving.status import RequestError

MAX_REQUEST_COUNT, MAX_QUEUE_BYTES = 128, 256 * 2**20  # of requests that are running or waiting
WORKER_COUNT = 2 * CORE_COUNT  # more than the cores, so that short requests can overtake long ones
MAX_INLINE_BYTES = 2048  # up to this size, running an export costs less than waking a worker


class PredictionQueue:
    def __init__(self) -> None:
        self.executor = ThreadPoolExecutor(WORKER_COUNT, "prediction")
        # Requests wait here, because the executor's own queue retains those that are cancelled.
        self._idle_workers = asyncio.Semaphore(WORKER_COUNT)
        self._request_count = self._queue_bytes = 0

    async def run_prediction(
        self, predict: Callable[[], bytes], model: ServedModel, request_bytes: int
    ) -> bytes:
        """Return `predict()`, or raise UNAVAILABLE if the queue is full.

        Cancellation removes a waiting prediction, and stops a running one at its next tile.
        """
        if model.is_native_export and request_bytes <= MAX_INLINE_BYTES:
            return predict()
        if (
            self._request_count >= MAX_REQUEST_COUNT
            or self._queue_bytes + request_bytes > MAX_QUEUE_BYTES
        ):
            raise RequestError(
                StatusCode.UNAVAILABLE,
                f"the queue is full: {self._request_count} requests, {self._queue_bytes} bytes",
            )
        self._request_count += 1
        self._queue_bytes += request_bytes
        try:
            async with self._idle_workers:
                return await self._run_on_worker(predict)
        finally:
            self._request_count -= 1
            self._queue_bytes -= request_bytes

    async def _run_on_worker(self, predict: Callable[[], bytes]) -> bytes:
        context, cancelled = contextvars.Context(), threading.Event()
        context.run(cancellation.set, cancelled)
        future = asyncio.wrap_future(self.executor.submit(context.run, predict))
        try:
            await asyncio.wait([future])
            return future.result()
        except asyncio.CancelledError:
            cancelled.set()
            await asyncio.gather(future, return_exceptions=True)  # its memory counts until it stops
            raise
        finally:
            del future  # its exception refers to this frame, and the cycle would retain the request
