"""TF Serving's gRPC services."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from e2e_keras.backend import suppress_stderr
from e2e_keras.protocol.tensors import write_typed_values
from e2e_keras.serving import transfers
from e2e_keras.serving.catalogue import Catalogue
from e2e_keras.serving.metrics import ServerMetrics
from e2e_keras.serving.model import DEFAULT_SIGNATURE, ServedModel
from e2e_keras.serving.prediction_queue import PredictionQueue
from e2e_keras.serving.status import InvalidArgumentError, RequestError

# isort: split
from tensorflow_serving.apis.get_model_metadata_pb2 import (
    GetModelMetadataRequest,
    GetModelMetadataResponse,
    SignatureDefMap,
)
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest
from tensorflow_serving.apis.predict_pb2 import PredictRequest, PredictResponse

MAX_REQUEST_BYTES, MAX_RESPONSE_BYTES = 64 * 2**20, 128 * 2**20
MAX_CALL_COUNT = 1024

# From a request and its serialised size to a serialised response.
Handler = Callable[[Any, int], Awaitable[bytes]]


class GrpcServer:
    def __init__(
        self, catalogue: Catalogue, queue: PredictionQueue, metrics: ServerMetrics
    ) -> None:
        self._catalogue, self._queue, self._metrics = catalogue, queue, metrics
        self._uploads = transfers.TransferLimiter(MAX_REQUEST_BYTES)

    async def start_listening(self, host: str, port: int) -> int:
        """Return the bound port, or raise OSError."""
        options = {
            "grpc.max_receive_message_length": MAX_REQUEST_BYTES,
            "grpc.so_reuseport": 0,  # or two servers would silently share one port
            "grpc.http2.bdp_probe": 0,  # or each unread upload could buffer many megabytes
            # Disconnect a client that has stopped reading, to free its responses.
            "grpc.keepalive_time_ms": 1000 * transfers.TIMEOUT_SECONDS,
        }
        server = grpc.aio.server(options=[*options.items()], maximum_concurrent_rpcs=MAX_CALL_COUNT)
        services = {
            "PredictionService": {
                "Predict": self._build_method(PredictRequest, self._handle_predict),
                "GetModelMetadata": self._build_method(GetModelMetadataRequest, self._get_metadata),
            },
            "ModelService": {
                "GetModelStatus": self._build_method(GetModelStatusRequest, self._get_status)
            },
        }
        self._server, self._health = server, health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        for name, methods in services.items():
            server.add_registered_method_handlers(f"tensorflow.serving.{name}", methods)
            await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        try:
            with suppress_stderr():
                port = server.add_insecure_port(f"{host}:{port}")
        except RuntimeError as error:
            raise OSError(str(error)) from error
        await server.start()
        return port

    async def stop_listening(self) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(transfers.SHUTDOWN_SECONDS)

    def _build_method(self, request_type: Any, handler: Handler) -> grpc.RpcMethodHandler:
        """A unary method. It is registered as streaming, which lets it limit its own upload."""

        async def handle_call(_: object, context: grpc.aio.ServicerContext) -> bytes:
            try:
                return await handler(*await self._read_request(request_type, context))
            except RequestError as error:
                # abort() would retain the request in its exception's reference cycle.
                context.set_code(error.code)
                context.set_details(str(error))
                return b""

        return grpc.stream_unary_rpc_method_handler(handle_call)

    async def _read_request(
        self, request_type: Any, context: grpc.aio.ServicerContext
    ) -> tuple[Any, int]:
        # gRPC gives no size until the upload is complete.
        async with self._uploads.limit_transfer(MAX_REQUEST_BYTES, wait=True):
            data = await context.read()
        if data is grpc.aio.EOF:
            raise RequestError(grpc.StatusCode.UNIMPLEMENTED, "the call needs one request message")
        try:
            return request_type.FromString(data), len(data)
        except DecodeError:
            raise RequestError(grpc.StatusCode.INTERNAL, "the request is not protobuf") from None

    async def _handle_predict(self, request: PredictRequest, size_bytes: int) -> bytes:
        with self._metrics.record_prediction(request.model_spec.name, "GRPC"):
            model = self._catalogue.find_model(request.model_spec)
            return await self._queue.run_prediction(
                lambda: _run_request(model, request), model, size_bytes
            )

    async def _get_status(self, request: GetModelStatusRequest, _: int) -> bytes:
        return self._catalogue.get_status(request.model_spec).SerializeToString()

    async def _get_metadata(self, request: GetModelMetadataRequest, _: int) -> bytes:
        if set(request.metadata_field) != {"signature_def"}:
            raise InvalidArgumentError('metadata_field must be "signature_def"')
        model = self._catalogue.find_model(request.model_spec)
        spec = {"name": request.model_spec.name, "version": {"value": model.version}}
        response = GetModelMetadataResponse(model_spec=spec)
        response.metadata["signature_def"].Pack(SignatureDefMap(signature_def=model.definitions))
        return response.SerializeToString()


def _run_request(model: ServedModel, request: PredictRequest) -> bytes:
    response, spec = PredictResponse(), request.model_spec
    response.model_spec.name = spec.name
    response.model_spec.version.value = model.version
    response.model_spec.signature_name = spec.signature_name or DEFAULT_SIGNATURE
    for name, array in model.run_request(request, MAX_RESPONSE_BYTES).items():
        write_typed_values(response.outputs[name], array)
    return response.SerializeToString()
