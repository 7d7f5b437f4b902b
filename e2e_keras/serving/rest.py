"""TF Serving's REST API and Prometheus page, on aiohttp."""

import asyncio
import logging
import re
from typing import Any
from urllib.parse import unquote

from aiohttp import web
from aiohttp.http import HttpProcessingError
from google.protobuf import json_format
from grpc import StatusCode
from prometheus_client import generate_latest

from e2e_keras.serving import json_tensors, transfers
from e2e_keras.serving.catalogue import Catalogue
from e2e_keras.serving.metrics import ServerMetrics
from e2e_keras.serving.prediction_queue import PredictionQueue
from e2e_keras.serving.status import HTTP_STATUSES, InvalidArgumentError, RequestError

# isort: split
from tensorflow_serving.apis.get_model_metadata_pb2 import SignatureDefMap
from tensorflow_serving.apis.model_pb2 import ModelSpec

MAX_BODY_BYTES = 16 * 2**20  # also of a response's tensors; as Python objects they take 10x
MIN_TRANSFER_BYTES = 2**20  # reserved for each transfer, which bounds their count too
WRITE_CHUNK_BYTES = 2**18
METRICS_PATH = "/monitoring/prometheus/metrics"
MODEL_PATH = re.compile(
    r"/v1/models/(?P<name>[^/:]+)(/versions/(?P<version>[0-9]{1,18})|/labels/(?P<label>[^/:]+))?"
    r"(?P<call>|/metadata|:predict|:classify|:regress)",
    re.IGNORECASE,
)

# A gRPC or TLS client gets HTTP 400 on this port, which needs no traceback in the log.
log = logging.getLogger(__name__)
log.addFilter(
    lambda entry: not (entry.exc_info and isinstance(entry.exc_info[1], HttpProcessingError))
)


def _to_dict(message: Any) -> dict[str, Any]:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def _parse_spec(path: re.Match[str]) -> ModelSpec:
    spec = ModelSpec(name=unquote(path["name"]))
    if path["version"]:
        spec.version.value = int(path["version"])
    if path["label"]:
        spec.version_label = unquote(path["label"])
    return spec


class RestServer:
    def __init__(
        self, catalogue: Catalogue, queue: PredictionQueue, metrics: ServerMetrics
    ) -> None:
        self._catalogue, self._queue, self._metrics = catalogue, queue, metrics
        self._transfers = transfers.TransferLimiter(MAX_BODY_BYTES)
        self._handler_tasks: set[asyncio.Task] = set()

    async def start_listening(self, host: str, port: int) -> int:
        """Return the bound port, or raise OSError."""
        application = web.Application(client_max_size=MAX_BODY_BYTES)
        application.router.add_route("*", "/{path:.*}", self._handle_request)
        self._runner = web.AppRunner(
            application,
            logger=log,
            access_log=None,
            handler_cancellation=True,  # when the client disconnects
            shutdown_timeout=0.1,  # after SHUTDOWN_SECONDS; 0 would disable the timeout
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, host.strip("[]"), port).start()
        return self._runner.addresses[0][1]

    async def stop_listening(self) -> None:
        for site in self._runner.sites:
            await site.stop()
        if self._handler_tasks:  # cleanup() would stop reading the bodies that are still arriving
            await asyncio.wait(self._handler_tasks, timeout=transfers.SHUTDOWN_SECONDS)
        await self._runner.cleanup()

    async def _handle_request(self, request: web.Request) -> web.StreamResponse:
        if request.path == METRICS_PATH:
            return web.Response(text=generate_latest(self._metrics.registry).decode())
        task = asyncio.current_task()
        assert task
        self._handler_tasks.add(task)
        task.add_done_callback(self._handler_tasks.discard)
        try:
            if path := MODEL_PATH.fullmatch(request.rel_url.raw_path):
                spec = _parse_spec(path)
                match request.method, path["call"].lower():
                    case "POST", ":predict":
                        content = await self._run_prediction(request, spec)
                        return await self._send_response(request, content)
                    case "GET", "":
                        return web.json_response(_to_dict(self._catalogue.get_status(spec)))
                    case "GET", "/metadata":
                        return web.json_response(self._get_metadata(spec))
                    case "POST", ":classify" | ":regress":
                        raise RequestError(StatusCode.UNIMPLEMENTED, "use :predict")
            raise InvalidArgumentError(f"Malformed request: {request.method} {request.path}")
        except RequestError as error:
            status = HTTP_STATUSES.get(error.code, 500)
            return web.json_response({"error": str(error)}, status=status)

    async def _read_body(self, request: web.Request) -> bytes:
        size_bytes = max(request.content_length or MAX_BODY_BYTES, MIN_TRANSFER_BYTES)
        try:
            if size_bytes > MAX_BODY_BYTES:
                raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, size_bytes)
            async with self._transfers.limit_transfer(
                size_bytes, wait=size_bytes > MIN_TRANSFER_BYTES
            ):
                return await request.read()
        except web.HTTPRequestEntityTooLarge:
            message = f"the body exceeds {MAX_BODY_BYTES} bytes"
            raise RequestError(StatusCode.RESOURCE_EXHAUSTED, message) from None
        except (ConnectionError, web.RequestPayloadError) as error:
            raise InvalidArgumentError(f"the body could not be read: {error}") from None

    async def _run_prediction(self, request: web.Request, spec: ModelSpec) -> bytes:
        with self._metrics.record_prediction(spec.name, "REST"):
            body = await self._read_body(request)
            model = self._catalogue.find_model(spec)
            return await self._queue.run_prediction(
                lambda: json_tensors.predict_json(model, body, MAX_BODY_BYTES), model, len(body)
            )

    async def _send_response(self, request: web.Request, content: bytes) -> web.StreamResponse:
        """Write `content` with a timeout. aiohttp would wait indefinitely for a stalled client."""
        response = web.StreamResponse(headers={"Content-Type": "application/json; charset=utf-8"})
        response.content_length = len(content)
        size_bytes = max(len(content) + request.content.total_bytes, MIN_TRANSFER_BYTES)
        try:
            async with self._transfers.limit_transfer(size_bytes, wait=False):
                await response.prepare(request)
                for start in range(0, len(content), WRITE_CHUNK_BYTES):
                    await response.write(content[start : start + WRITE_CHUNK_BYTES])
                await response.write_eof()
        except RequestError, ConnectionError:
            if request.transport:
                request.transport.abort()
        return response

    def _get_metadata(self, spec: ModelSpec) -> dict[str, Any]:
        model = self._catalogue.find_model(spec)
        signatures = SignatureDefMap(signature_def=model.definitions)
        return {
            "model_spec": _to_dict(ModelSpec(name=spec.name, version={"value": model.version})),
            "metadata": {"signature_def": _to_dict(signatures)},
        }
