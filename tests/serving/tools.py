"""Calls to a server, made with the official stubs and the standard library."""

import http.client
import json

import grpc
import numpy as np
import pytest

from e2e_keras.backend import tf

# isort: split
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

ONE = np.ones(1, np.float32)


def create_stub(server):
    return PredictionServiceStub(grpc.insecure_channel(server.address))


def build_request(name, signature="", version=None, **inputs):
    request = PredictRequest(model_spec={"name": name, "signature_name": signature})
    if isinstance(version, str):
        request.model_spec.version_label = version
    elif version is not None:
        request.model_spec.version.value = version
    for key, value in inputs.items():
        request.inputs[key].CopyFrom(tf.make_tensor_proto(value))
    return request


def read_outputs(response):
    return {name: tf.make_ndarray(tensor) for name, tensor in response.outputs.items()}


def get_error_code(method, request):
    """The name of the status with which `method` rejects `request`."""
    with pytest.raises(grpc.RpcError) as caught:
        method(request, timeout=30)
    return caught.value.code().name


def call_rest(address, path, body=None):
    """The HTTP status and the response, parsed if it is JSON."""
    connection = http.client.HTTPConnection(address, timeout=30)
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    connection.request("GET" if body is None else "POST", path, data)
    response = connection.getresponse()
    text = response.read().decode()
    connection.close()
    return response.status, json.loads(text) if "json" in response.headers["Content-Type"] else text
