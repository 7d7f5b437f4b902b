"""Calls that may never return, made on a thread that can be abandoned."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from e2e_keras.channels.parameters import check_range
from e2e_keras.errors import LinkError

DEFAULT_TIMEOUT = 30.0  # seconds that a link may take over one batch


class DaemonWorker:
    """Runs calls in order on a daemon thread, so that a hung call cannot block Python's exit."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future, Callable] | None] = queue.SimpleQueue()
        threading.Thread(target=self._run_calls, name="link", daemon=True).start()

    def submit_call(self, call: Callable[[], Any]) -> Future:
        future: Future = Future()
        self._calls.put((future, call))
        return future

    def close(self) -> None:
        self._calls.put(None)

    def _run_calls(self) -> None:
        for future, call in iter(self._calls.get, None):
            try:
                future.set_result(call())
            except BaseException as error:  # sys.exit() in a user's function is a failure too
                future.set_exception(error)


def validate_timeout(seconds: float) -> float:
    check_range("timeout", seconds, 0.01, 86_400)
    return seconds


def make_timeout_error(
    link_name: str, timeout: float, advice: str = "raise timeout if it is slow"
) -> LinkError:
    return LinkError(f"{link_name} did not answer within {timeout:g} s; {advice}")
