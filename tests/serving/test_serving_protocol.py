"""What any TF Serving does with one of our exports.

These run against a server that they start. To check another, name it:

    TEST_SERVER_GRPC=HOST:PORT TEST_SERVER_REST=HOST:PORT TEST_SERVER_MODEL=NAME pytest THIS_FILE

The model must decode its own noiseless blocks, as one trained on a built-in channel does.
"""

import os
import runpy
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from e2e_keras.export.savedmodel import export
from e2e_keras.serving.config import watch_directory
from e2e_keras.serving.server import Server
from e2e_keras.transceivers.served import ServedTransceiver
from tests.serving.tools import build_request, call_rest, get_error_code, read_outputs

# isort: split
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2
from tensorflow_serving.apis.model_service_pb2_grpc import ModelServiceStub
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub


@pytest.fixture(scope="module")
def addresses(request, tmp_path_factory):
    if address := os.environ.get("TEST_SERVER_GRPC"):
        yield address, os.environ.get("TEST_SERVER_REST"), os.environ["TEST_SERVER_MODEL"]
        return
    root = tmp_path_factory.mktemp("models")
    export(request.getfixturevalue("transceiver"), root / "my demo")
    with Server(watch_directory(root), port=0, rest_port=0) as server:
        yield server.address, server.rest_address, "my demo"


@pytest.fixture(scope="module")
def server(addresses):
    address, _, name = addresses
    with ServedTransceiver(address, name) as served, grpc.insecure_channel(address) as channel:
        stub, messages = PredictionServiceStub(channel), np.arange(2**served.bits, dtype=np.int32)
        encoded = stub.Predict(build_request(name, "encode", messages=messages), timeout=30)
        yield SimpleNamespace(
            address=address,
            name=name,
            channel=channel,
            stub=stub,
            served=served,
            messages=messages,
            iq=read_outputs(encoded)["iq"],
            call=lambda request: stub.Predict(request, timeout=30),
        )


@pytest.fixture
def call_model_rest(addresses):
    _, address, name = addresses
    if not address:
        pytest.skip("TEST_SERVER_REST names no address")
    prefix = f"/v1/models/{quote(name)}"
    return lambda path, body=None: call_rest(address, path.replace("~", prefix), body)


def test_stock_stubs_round_trip_every_message(server):
    response = server.call(build_request(server.name, "decode", iq=server.iq))
    np.testing.assert_array_equal(read_outputs(response)["messages"], server.messages)
    spec = response.model_spec
    assert (spec.name, spec.signature_name) == (server.name, "decode")
    assert spec.version.value == server.served.version
    assert len(response.outputs["confidence"].float_val) == len(server.messages)
    assert not response.outputs["messages"].tensor_content


def test_example_client(server):
    example = runpy.run_path(Path(__file__).parents[2] / "serving/client.py")
    assert example["round_trip"](server.address, server.name, [1, 0, 1]) == [1, 0, 1]


def test_our_client_splits_a_long_job(server):
    sent = np.resize(server.messages, 20_000)
    np.testing.assert_array_equal(server.served.decode(server.served.encode(sent)), sent)


@pytest.mark.parametrize(
    ("values", "expected"), [([1, 0, 1], [1, 0, 1]), ([0, 1], [0, 1, 1]), ([1, 0, 0, 1], [1, 0, 0])]
)
def test_typed_values_are_repeated_or_dropped_to_fit(server, values, expected):
    request = build_request(server.name, "encode", messages=np.zeros(3, np.int32))
    request.inputs["messages"].ClearField("tensor_content")
    request.inputs["messages"].int_val.extend(values)
    np.testing.assert_array_equal(read_outputs(server.call(request))["iq"], server.iq[expected])


def test_output_filter(server):
    request = build_request(server.name, "decode_soft", iq=server.iq[:2])
    assert set(server.call(request).outputs) == {"probabilities", "llr"}
    request.output_filter.append("llr")
    assert set(server.call(request).outputs) == {"llr"}
    for output_filter in (["llr", "llr"], ["other"]):
        request.output_filter[:] = output_filter
        assert get_error_code(server.stub.Predict, request) == "INVALID_ARGUMENT"


def test_status_codes(server):
    name, iq, one = server.name, server.iq[:2], np.ones(1, np.int32)
    short = build_request(name, "decode", iq=iq)
    short.inputs["iq"].tensor_content = b"1234"
    cases = {
        "NOT_FOUND": [
            build_request("no such model", "decode", iq=iq),
            build_request(name, "decode", 10**9, iq=iq),
        ],
        "FAILED_PRECONDITION": [build_request(name, "other", iq=iq), build_request(name, iq=iq)],
        "INVALID_ARGUMENT": [
            short,
            build_request("", "decode", iq=iq),
            build_request(name, "decode", "no such label", iq=iq),
            build_request(name, "decode"),
            build_request(name, "decode", other=iq),
            build_request(name, "decode", iq=iq, other=iq),
            build_request(name, "decode", iq=iq.astype(np.float64)),
            build_request(name, "decode", iq=iq.reshape(2, -1)),
            build_request(name, "decode", iq=iq * np.nan),
            build_request(name, "encode", messages=-one),
            build_request(name, "encode", messages=one * len(server.messages)),
        ],
    }
    for code, requests in cases.items():
        assert [get_error_code(server.stub.Predict, each) for each in requests] == [code] * len(
            requests
        )


def test_metadata(server):
    request = get_model_metadata_pb2.GetModelMetadataRequest(model_spec={"name": server.name})
    assert get_error_code(server.stub.GetModelMetadata, request) == "INVALID_ARGUMENT"
    request.metadata_field.append("signature_def")
    found = get_model_metadata_pb2.SignatureDefMap()
    assert server.stub.GetModelMetadata(request).metadata["signature_def"].Unpack(found)
    assert set(found.signature_def) == {"encode", "decode", "decode_soft", "__saved_model_init_op"}


def test_model_status(server):
    status = ModelServiceStub(server.channel).GetModelStatus
    request = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": server.name})
    states = {each.version: each.state for each in status(request).model_version_status}
    assert states[server.served.version] == get_model_status_pb2.ModelVersionStatus.AVAILABLE
    request.model_spec.version.value = 10**9
    assert get_error_code(status, request) == "NOT_FOUND"


@pytest.mark.parametrize("service", ["PredictionService", "ModelService"])
def test_health(server, service):
    check = health_pb2_grpc.HealthStub(server.channel).Check
    response = check(health_pb2.HealthCheckRequest(service=service))
    assert response.status == health_pb2.HealthCheckResponse.SERVING


def test_rest_rows_and_columns(server, call_model_rest):
    iq = server.iq[:2].tolist()
    for instances in (iq, [{"iq": block} for block in iq]):
        _, response = call_model_rest(
            "~:predict", {"signature_name": "decode", "instances": instances}
        )
        assert [row["messages"] for row in response["predictions"]] == [0, 1]
    for inputs in (iq, {"iq": iq}):
        path = f"~/versions/{server.served.version}:predict"
        _, response = call_model_rest(path, {"signature_name": "decode", "inputs": inputs})
        assert response["outputs"]["messages"] == [0, 1]
    for request_key, response_key in (("instances", "predictions"), ("inputs", "outputs")):
        _, response = call_model_rest(
            "~:predict", {"signature_name": "encode", request_key: [0, 1]}
        )
        np.testing.assert_allclose(response[response_key], iq, atol=1e-6)  # a sole, unnamed output


def test_rest_status_metadata_and_metrics(server, call_model_rest):
    version = str(server.served.version)
    good = {"error_code": "OK", "error_message": ""}
    entry = {"version": version, "state": "AVAILABLE", "status": good}
    assert call_model_rest(f"~/versions/{version}") == (200, {"model_version_status": [entry]})
    _, metadata = call_model_rest("~/metadata")
    assert metadata["model_spec"]["version"] == version
    encode = metadata["metadata"]["signature_def"]["signature_def"]["encode"]
    assert encode["inputs"]["messages"]["dtype"] == "DT_INT32"
    _, page = call_model_rest("/monitoring/prometheus/metrics")
    assert f':tensorflow:serving:request_count{{model_name="{server.name}",status="OK"}}' in page


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/models/absent", None, 404),
        ("/v2/other", None, 400),
        ("~/versions/1000000000:predict", {"signature_name": "encode", "inputs": [0]}, 404),
        ("~/labels/absent:predict", {"signature_name": "encode", "inputs": [0]}, 400),
        ("~:predict", b"{", 400),
        ("~:predict", [], 400),
        ("~:predict", {"signature_name": "other", "inputs": [0]}, 400),
        ("~:predict", {"signature_name": "encode", "inputs": [0], "instances": [0]}, 400),
        ("~:predict", {"signature_name": "encode", "instances": []}, 400),
        ("~:predict", {"signature_name": "encode", "instances": [{"other": 0}]}, 400),
        ("~:predict", {"signature_name": "encode", "inputs": {"other": [0]}}, 400),
        ("~:predict", {"signature_name": "encode", "inputs": [0.5]}, 400),
        ("~:predict", {"signature_name": "encode", "inputs": [True]}, 400),
        ("~:predict", {"signature_name": "encode", "inputs": ["0"]}, 400),
        ("~:predict", {"signature_name": "encode", "inputs": [2**40]}, 400),
        ("~:predict", {"signature_name": "encode", "inputs": [[0], [0, 1]]}, 400),
    ],
)
def test_rest_errors(call_model_rest, path, body, status):
    code, response = call_model_rest(path, body)
    assert (code, list(response)) == (status, ["error"])
