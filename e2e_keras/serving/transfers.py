"""Bounds the time and the memory that clients take to upload requests and to read responses."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from grpc import StatusCode

from e2e_keras.serving.status import RequestError

TIMEOUT_SECONDS, CONGESTED_TIMEOUT_SECONDS = 30, 2
MAX_TRANSFER_COUNT = 8  # of the largest size
SHUTDOWN_SECONDS = 5  # for the requests in progress; Docker sends SIGKILL after 10 s


class _Transfer(NamedTuple):
    timeout: asyncio.Timeout
    size_bytes: int
    admitted: asyncio.Event


class TransferLimiter:
    """Timeouts for the transfers of one port, each of at most `max_size_bytes`.

    Under congestion the oldest transfer times out early and the newest is admitted first, so
    stalled clients delay a new request by at most CONGESTED_TIMEOUT_SECONDS.
    """

    def __init__(self, max_size_bytes: int) -> None:
        self._free_bytes = MAX_TRANSFER_COUNT * max_size_bytes
        self._start_times: dict[_Transfer, float] = {}  # of admitted transfers, oldest first
        self._waiting: list[_Transfer] = []

    @asynccontextmanager
    async def limit_transfer(self, size_bytes: int, *, wait: bool) -> AsyncIterator[None]:
        """Reserve `size_bytes`, and raise `RequestError` if the block takes too long.

        wait: whether to wait for that capacity, or else to overcommit it.
        """
        deadline = asyncio.get_running_loop().time() + TIMEOUT_SECONDS
        try:
            async with asyncio.timeout_at(deadline) as timeout:
                transfer = _Transfer(timeout, size_bytes, asyncio.Event())
                if wait:
                    self._waiting.append(transfer)
                else:
                    self._admit_transfer(transfer)
                try:
                    self._update_schedule()
                    await transfer.admitted.wait()
                    yield
                finally:
                    if transfer.admitted.is_set():
                        del self._start_times[transfer]
                        self._free_bytes += size_bytes
                    else:
                        self._waiting.remove(transfer)
                    self._update_schedule()
        except TimeoutError:
            if (timeout.when() or deadline) < deadline:  # it may be healthy, so clients may retry
                raise RequestError(StatusCode.UNAVAILABLE, "too many slow transfers") from None
            raise RequestError(StatusCode.DEADLINE_EXCEEDED, "the transfer timed out") from None

    def _admit_transfer(self, transfer: _Transfer) -> None:
        self._start_times[transfer] = asyncio.get_running_loop().time()
        self._free_bytes -= transfer.size_bytes
        transfer.admitted.set()

    def _update_schedule(self) -> None:
        """Admit the waiting transfers that fit, and set the deadline of the oldest admitted one."""
        while self._waiting and self._waiting[-1].size_bytes <= self._free_bytes:
            self._admit_transfer(self._waiting.pop())
        if not self._start_times:
            return
        oldest, start_time = next(iter(self._start_times.items()))
        deadline = start_time + TIMEOUT_SECONDS
        if self._free_bytes < 0:
            deadline = start_time + CONGESTED_TIMEOUT_SECONDS
        elif self._waiting:  # a slow upload survives as long as others are being admitted
            newest_start_time = next(reversed(self._start_times.values()))
            deadline = min(deadline, newest_start_time + CONGESTED_TIMEOUT_SECONDS)
        if not oldest.timeout.expired():
            oldest.timeout.reschedule(deadline)
