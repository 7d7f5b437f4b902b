"""The embedded server: gRPC and REST on one event loop, and a thread that polls for versions."""

import asyncio
import logging
import threading
from collections.abc import Coroutine
from contextlib import ExitStack
from typing import Any, Self

from e2e_keras.errors import UserError
from e2e_keras.serving.catalogue import Catalogue
from e2e_keras.serving.config import ConfigSource
from e2e_keras.serving.metrics import ServerMetrics
from e2e_keras.serving.prediction_queue import PredictionQueue
from e2e_keras.serving.rest import RestServer
from e2e_keras.serving.rpc import GrpcServer

POLL_SECONDS = 0.5  # a new version loads once two polls have listed the same files


class Server:
    """Serves from its creation until `close`, which gives requests SHUTDOWN_SECONDS to finish.

    A port of 0 selects a free one. `address` and `rest_address` hold the bound HOST:PORT.
    """

    def __init__(
        self,
        source: ConfigSource,
        *,
        port: int,
        rest_port: int | None = None,
        host: str = "127.0.0.1",
    ) -> None:
        self.catalogue = Catalogue(source)
        self._host, self._closing = host, threading.Event()
        self._frontends: list[GrpcServer | RestServer] = []
        self._loop = asyncio.new_event_loop()
        queue = PredictionQueue()
        shared = self.catalogue, queue, ServerMetrics(self.catalogue)
        with ExitStack() as stack:
            stack.callback(self._loop.close)
            stack.enter_context(queue.executor)
            for target in (self._poll_catalogue, self._loop.run_forever):
                thread = threading.Thread(target=target, daemon=True)
                thread.start()
                stack.callback(thread.join)
            stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            stack.callback(lambda: self._run_on_loop(self._stop_frontends()))
            stack.callback(self._closing.set)
            self.address, self.rest_address = self._start_frontend(GrpcServer(*shared), port), None
            if rest_port is not None:
                self.rest_address = self._start_frontend(RestServer(*shared), rest_port)
            self._cleanup = stack.pop_all()

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_on_loop(self, coroutine: Coroutine) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _start_frontend(self, frontend: GrpcServer | RestServer, port: int) -> str:
        host = f"[{self._host}]" if ":" in self._host else self._host
        try:
            port = self._run_on_loop(frontend.start_listening(host, port))
        except OSError as error:
            raise UserError(
                f"cannot listen on {host}:{port}: the port is in use or not permitted, "
                "or the host is not a local address"
            ) from error
        self._frontends.append(frontend)
        return f"{host}:{port}"

    async def _stop_frontends(self) -> None:
        await asyncio.gather(*(frontend.stop_listening() for frontend in self._frontends))
        remaining = asyncio.all_tasks() - {asyncio.current_task()}
        for task in remaining:
            task.cancel()
        await asyncio.gather(*remaining, return_exceptions=True)

    def _poll_catalogue(self) -> None:
        while not self._closing.wait(POLL_SECONDS):
            try:
                self.catalogue.poll_models()
            except OSError as error:
                logging.getLogger(__name__).warning("cannot list the models: %s", error)
