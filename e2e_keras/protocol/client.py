"""A gRPC client for one version of one model, on TF Serving or on the embedded server."""

import re
from collections.abc import Sequence
from typing import Any

import grpc
import numpy as np
from numpy.typing import NDArray

from e2e_keras.errors import UserError
from e2e_keras.protocol.schema import wire
from e2e_keras.protocol.tensors import get_shape, read_tensor, write_content
from e2e_keras.runtime.tiles import map_tiles

SERVICE = "/tensorflow.serving.PredictionService"
MAX_ROW_COUNT = 16_384  # in one request
MAX_VALUE_COUNT = 2**20  # in one request and its response
SIZE_ERROR_TEXT = "larger than max"  # text in the size errors of gRPC, TF Serving and our server


class RequestTooLargeError(UserError):
    """The request was too large. The server would accept the same rows in smaller requests."""


def check_address(address: str) -> None:
    match = re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:.]+\]):([0-9]{1,5})", address)
    if not match or not 0 < int(match[2]) < 2**16:
        raise UserError(f"a server's address is HOST:PORT, such as localhost:8500; got {address!r}")


class PredictionClient:
    """Uses one model version throughout: the one requested, or else the newest on connecting."""

    def __init__(self, address: str, name: str, version: int | str | None, timeout: float) -> None:
        check_address(address)
        for text in (name, str(version)):
            if not text.isprintable():
                raise UserError(f"a model's name and label must be printable text; got {text!r}")
        self.address, self.name, self.timeout = address, name, timeout
        self._channel = grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)])
        self._predict = self._build_method("Predict")
        self._max_row_count = MAX_ROW_COUNT
        request = wire.GetModelMetadataRequest(
            model_spec={"name": name}, metadata_field=["signature_def"]
        )
        if isinstance(version, str):
            request.model_spec.version_label = version
        elif version is not None:
            request.model_spec.version.value = version
        try:
            response = self._build_method("GetModelMetadata")(request, timeout=timeout)
        except grpc.RpcError as error:
            self.close()
            raise self._to_user_error(error) from None
        self.version: int = response.model_spec.version.value
        packed = response.metadata["signature_def"].value
        self.signatures = wire.SignatureDefMap.FromString(packed).signature_def

    def close(self) -> None:
        self._channel.close()

    def predict_outputs(
        self, signature: str, array: NDArray, outputs: Sequence[str]
    ) -> Sequence[NDArray]:
        """The `outputs` of a signature with one input and independent rows, for any row count."""
        definition = self.signatures[signature]
        (input_name,) = definition.inputs
        tensors = [definition.inputs[input_name], *(definition.outputs[name] for name in outputs)]
        values_per_row = sum(int(np.prod(get_shape(tensor)[1:])) for tensor in tensors)

        def predict_rows(part: NDArray) -> Sequence[NDArray]:
            if len(part) <= self._max_row_count:
                try:
                    return self._call_predict(signature, input_name, part, outputs)
                except RequestTooLargeError:
                    if len(part) <= 1:
                        raise
                    self._max_row_count = min(self._max_row_count, -(-len(part) // 2))
            halves = map(predict_rows, np.array_split(part, 2))
            return [np.concatenate(pair) for pair in zip(*halves, strict=True)]

        if not len(array):  # TF Serving's batcher is not known to accept zero rows
            zero_row = np.zeros((1, *array.shape[1:]), array.dtype)
            return [output[:0] for output in predict_rows(zero_row)]
        return map_tiles(
            predict_rows, array, max(1, min(self._max_row_count, MAX_VALUE_COUNT // values_per_row))
        )

    def _call_predict(
        self, signature: str, input_name: str, array: NDArray, outputs: Sequence[str]
    ) -> list[NDArray]:
        request = wire.PredictRequest(output_filter=outputs)
        spec = request.model_spec
        spec.name, spec.signature_name, spec.version.value = self.name, signature, self.version
        write_content(request.inputs[input_name], array)
        try:
            response = self._predict(request, timeout=self.timeout)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.NOT_FOUND:
                raise UserError(
                    f"{self.address} no longer serves version {self.version} of {self.name!r}, "
                    f"which this job began with ({error.details()})"
                ) from None
            raise self._to_user_error(error) from None
        return [read_tensor(response.outputs[name]) for name in outputs]

    def _build_method(self, name: str) -> Any:
        return self._channel.unary_unary(
            f"{SERVICE}/{name}",
            getattr(wire, f"{name}Request").SerializeToString,
            getattr(wire, f"{name}Response").FromString,
        )

    def _to_user_error(self, error: grpc.RpcError) -> UserError:
        code, details = error.code(), (error.details() or "").partition("\n")[0]
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return UserError(f"{self.address} did not answer within {self.timeout:g} s")
        if code == grpc.StatusCode.UNAVAILABLE:
            return UserError(
                f"{self.address} is down or busy, or is not a server's gRPC port ({details})"
            )
        if code == grpc.StatusCode.NOT_FOUND:
            version = " of that version" * ("Specific(" in details)
            return UserError(f"{self.address} has no model {self.name!r}{version} ({details})")
        error_type = RequestTooLargeError if SIZE_ERROR_TEXT in details else UserError
        return error_type(f"{self.address} answered {code.name} for model {self.name!r}: {details}")
