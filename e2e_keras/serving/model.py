"""One version of any SavedModel, loaded in a session and warmed up."""

import itertools
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from grpc import StatusCode
from numpy.typing import NDArray

from e2e_keras.backend import tf
from e2e_keras.export.savedmodel import WARM_UP_PATH, ExportMetadata, read_metadata
from e2e_keras.protocol.tensors import DATA_TYPES, get_shape, read_tensor
from e2e_keras.runtime.sessions import Runner, bind_session, bind_tiled, load_session
from e2e_keras.runtime.tiles import Tiling
from e2e_keras.serving.status import CODES_BY_NUMBER, InvalidArgumentError, RequestError

# isort: split
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

DEFAULT_SIGNATURE = "serving_default"
MAX_WARM_UP_COUNT = 1000

Arrays = dict[str, NDArray]


class SignatureRunner:
    """Checks requests against a SignatureDef, and runs it.

    tiling: how to split a request, if its rows are known to be independent.
    """

    def __init__(
        self, session: tf.compat.v1.Session, definition: Any, tiling: Tiling | None
    ) -> None:
        self.dtypes = {name: tensor.dtype for name, tensor in definition.inputs.items()}
        self._session, self._tiling = session, tiling
        self._feeds = [definition.inputs[name].name for name in self.dtypes]
        self._fetches = {name: tensor.name for name, tensor in definition.outputs.items()}
        self._row_bytes = {name: _get_row_bytes(info) for name, info in definition.outputs.items()}
        self._defaults = {name: read_tensor(value) for name, value in definition.defaults.items()}
        self._runners: dict[tuple[str, ...], Runner] = {}

    def read_inputs(self, request: PredictRequest) -> Arrays:
        self._check_names(request.inputs)
        arrays = {}
        for name, tensor in request.inputs.items():
            if tensor.dtype != self.dtypes[name]:
                dtype = tf.as_dtype(self.dtypes[name]).name
                raise InvalidArgumentError(
                    f"input {name!r} must be {dtype}; got DataType {tensor.dtype}"
                )
            try:
                arrays[name] = read_tensor(tensor)
            except ValueError as error:
                raise InvalidArgumentError(f"input {name!r}: {error}") from None
        return arrays

    def run(
        self, inputs: Arrays, output_filter: Sequence[str], max_response_bytes: float
    ) -> Arrays:
        self._check_names(inputs)
        outputs = tuple(sorted(output_filter or self._fetches))
        arrays = [inputs[name] if name in inputs else self._defaults[name] for name in self.dtypes]
        row_count = max((len(array) for array in arrays if array.ndim), default=0)
        try:
            runner = self._get_runner(outputs)
            size_bytes = row_count * sum(self._row_bytes[name] for name in outputs)
            if size_bytes > max_response_bytes:
                raise RequestError(
                    StatusCode.RESOURCE_EXHAUSTED,
                    "the response would be larger than max "
                    f"({size_bytes} vs. {max_response_bytes} bytes); send fewer rows",
                )
            results = runner(*arrays)
        except tf.errors.OpError as error:
            # Python puts a heading before the cause, where TF Serving starts with the cause.
            cause = error.message.removeprefix("Graph execution error:").lstrip()
            raise RequestError(CODES_BY_NUMBER[int(error.error_code)], cause) from None
        return dict(zip(outputs, results, strict=True))

    def _check_names(self, names: Collection[str]) -> None:
        if {*names, *self._defaults} != self.dtypes.keys():
            raise InvalidArgumentError(
                f"the inputs must be {sorted(self.dtypes)}; got {sorted(names)}"
            )

    def _get_runner(self, outputs: tuple[str, ...]) -> Runner:
        if outputs not in self._runners:
            if len(self._fetches.keys() & outputs) != len(outputs):
                raise InvalidArgumentError(
                    f"output_filter may name each of {sorted(self._fetches)} once; "
                    f"got {list(outputs)}"
                )
            fetches = [self._fetches[name] for name in outputs]
            self._runners[outputs] = (
                bind_tiled(self._session, self._feeds[0], fetches, self._tiling)
                if self._tiling
                else bind_session(self._session, self._feeds, fetches)
            )
        return self._runners[outputs]


def _get_row_bytes(tensor: Any) -> int:
    """The bytes that each input row adds to an output, from the output's declared shape."""
    shape = get_shape(tensor)
    if shape[:1] != [-1]:
        return 0
    return abs(math.prod(shape)) * np.dtype(DATA_TYPES[tensor.dtype].dtype).itemsize


def _is_dense(definition: Any) -> bool:
    tensors = [*definition.inputs.values(), *definition.outputs.values()]
    return all(tensor.name and tensor.dtype in DATA_TYPES for tensor in tensors)


def _choose_tiling(signature: str, metadata: ExportMetadata | None) -> Tiling | None:
    if metadata is None:  # the rows of another model may depend on each other
        return None
    return (
        Tiling.from_transmitter(metadata.frame)
        if signature == "encode"
        else Tiling.from_receiver(*metadata)
    )


class ServedModel:
    """One loaded version of a model. Its memory is freed when it is garbage-collected.

    Loading raises if `directory` is incomplete or a warm-up request fails.
    """

    def __init__(self, directory: Path) -> None:
        session, meta = load_session(directory)
        for asset in meta.asset_file_def:
            (directory / "assets" / asset.filename).stat()
        metadata = read_metadata(directory)
        self.version, self.is_native_export = int(directory.name), bool(metadata)
        self.definitions = dict(meta.signature_def)
        self._signatures = {
            name: SignatureRunner(session, definition, _choose_tiling(name, metadata))
            for name, definition in self.definitions.items()
            if _is_dense(definition)
        }
        if (directory / WARM_UP_PATH).exists():
            self._warm_up(directory / WARM_UP_PATH)

    def get_signature(
        self, name: str, error_code: StatusCode = StatusCode.FAILED_PRECONDITION
    ) -> SignatureRunner:
        name = name or DEFAULT_SIGNATURE
        if name not in self._signatures:
            raise RequestError(
                error_code, f"signature {name!r} is not in {sorted(self._signatures)}"
            )
        return self._signatures[name]

    def run_request(self, request: PredictRequest, max_response_bytes: float) -> Arrays:
        signature = self.get_signature(request.model_spec.signature_name)
        inputs = signature.read_inputs(request)
        return signature.run(inputs, request.output_filter, max_response_bytes)

    def _warm_up(self, path: Path) -> None:
        records = tf.compat.v1.io.tf_record_iterator(str(path))
        for record in itertools.islice(records, MAX_WARM_UP_COUNT):
            log = PredictionLog.FromString(record)
            if log.HasField("predict_log"):
                self.run_request(log.predict_log.request, math.inf)
