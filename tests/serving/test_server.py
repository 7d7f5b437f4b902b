"""What is particular to the embedded server: its model directories and life cycle."""

import shutil
import socket

import numpy as np
import pytest

from benchmarks.soak import run_soak_test
from e2e_keras.backend import tf
from e2e_keras.errors import UserError
from e2e_keras.export.savedmodel import WARM_UP_PATH, export
from e2e_keras.serving import config, model, rpc
from e2e_keras.serving import rest as rest_server
from e2e_keras.serving import server as server_module
from e2e_keras.serving.catalogue import Catalogue
from e2e_keras.serving.server import Server
from e2e_keras.serving.status import RequestError
from e2e_keras.transceivers.served import ServedTransceiver
from tests.serving.tools import (
    ONE,
    build_request,
    call_rest,
    create_stub,
    read_outputs,
)

# isort: split
from tensorflow_serving.apis.model_pb2 import ModelSpec


@pytest.fixture
def server(base, monkeypatch):
    monkeypatch.setattr(server_module, "POLL_SECONDS", 3600)
    with Server(config.watch_directory(base.parent), port=0, rest_port=0) as running:
        yield running


def poll_versions(catalogue):
    catalogue.poll_models()
    catalogue.poll_models()
    return sorted(catalogue.models["m"].available)


@pytest.mark.parametrize("name", ["old [1]", "a\\b"])
def test_a_directory_name_is_not_a_glob_pattern(transceiver, foreign, tmp_path, name):
    export(transceiver, tmp_path / name / "ours")
    shutil.copytree(foreign, tmp_path / name / "m/1")
    catalogue = Catalogue(config.watch_directory(tmp_path / name))
    assert catalogue.find_model(ModelSpec(name="ours")).version == 1
    assert (
        catalogue.find_model(ModelSpec(name="m")).get_signature("").run({"x": ONE}, (), 99)["y"]
        == 3
    )


def test_a_name_that_is_not_text_does_not_stop_polling(base, server):
    shutil.copytree(base, base.with_name("caf\udce9"))
    shutil.copytree(base / "1", base / "2")
    assert poll_versions(server.catalogue) == [1, 2]


def test_grpc_on_the_rest_port_logs_no_traceback(server, caplog):
    with pytest.raises(UserError, match="not a server's gRPC port"):
        ServedTransceiver(server.rest_address, "m")
    assert "Traceback" not in caplog.text


def test_a_misnamed_column_is_named(server):
    status, response = call_rest(
        server.rest_address, "/v1/models/m:predict", {"inputs": {"z": [1]}}
    )
    assert status == 400 and "got ['z']" in response["error"]


def test_any_saved_model_is_served(server):
    response = create_stub(server).Predict(build_request("m", x=np.ones(5000, np.float32)))
    np.testing.assert_array_equal(read_outputs(response)["y"], 3 * np.arange(1, 5001))
    assert response.model_spec.signature_name == "serving_default"
    response = create_stub(server).Predict(build_request("m", "join", a=[b"a\0"], b=[b"b"]))
    assert (read_outputs(response)["ab_bytes"], read_outputs(response)["n"]) == ([b"a\0b"], 1)
    body = {"signature_name": "join", "inputs": {"a": ["a"], "b": [{"b64": "/w=="}]}}
    _, response = call_rest(server.rest_address, "/v1/models/m:predict", body)
    assert response == {"outputs": {"ab_bytes": [{"b64": "Yf8="}], "n": 1}}
    body = {"signature_name": "join", "instances": [{"a": "a", "b": "b"}]}
    assert call_rest(server.rest_address, "/v1/models/m:predict", body)[0] == 400  # n has no rows


def test_rest_carries_bare_nan_and_infinity(server):
    body = b'\xef\xbb\xbf{"inputs": [1e-3, -Infinity, NaN]}'  # as Windows saves it
    _, response = call_rest(server.rest_address, "/v1/models/m:predict", body)
    np.testing.assert_allclose(response["outputs"], [3e-3, -np.inf, np.nan], rtol=1e-6)
    for body in (b"[" * 10**5, b"[" * 10**5 + b"NaN"):
        assert call_rest(server.rest_address, "/v1/models/m:predict", body)[0] == 400


def test_tf_servings_own_test_model(shared):
    with Server(config.watch_model("half", shared / "data/tf-serving"), port=0, rest_port=0) as own:
        response = create_stub(own).Predict(build_request("half", x=4 * ONE))
        assert (read_outputs(response)["y"], response.model_spec.version.value) == ([4], 123)
        response = call_rest(
            own.rest_address, "/v1/models/half:predict", {"instances": [1.0, 2.0, 5.0]}
        )
        assert response == (200, {"predictions": [2.5, 3.0, 4.5]})
        with pytest.raises(UserError, match="not a transceiver"):
            ServedTransceiver(own.address, "half")


@pytest.mark.parametrize(
    "damaged_file",
    ["saved_model.pb", "variables/variables.index", "variables/variables.data-00000-of-00001"],
)
def test_a_half_copied_version_waits_until_it_is_complete(base, foreign, damaged_file):
    catalogue = Catalogue(config.watch_model("m", base))
    shutil.copytree(foreign, base / "02")
    content = (foreign / damaged_file).read_bytes()
    (base / "02" / damaged_file).unlink()
    assert poll_versions(catalogue) == [1]
    (base / "02" / damaged_file).write_bytes(content[:3])
    assert poll_versions(catalogue) == [1]
    failed = catalogue.get_status(ModelSpec(name="m")).model_version_status[0]
    assert (failed.version, failed.state) == (2, failed.END)
    assert failed.status.error_message
    (base / "02" / damaged_file).write_bytes(content)
    assert poll_versions(catalogue) == [2]
    retired = catalogue.get_status(ModelSpec(name="m")).model_version_status[1]
    assert (retired.state, retired.status.error_message) == (retired.END, "")


def test_a_failing_warm_up_fails_the_load(base, foreign):
    shutil.copytree(foreign, base / "2")
    (base / "2" / WARM_UP_PATH).parent.mkdir()
    log = model.PredictionLog(predict_log={"request": build_request("m", other=ONE)})
    with tf.io.TFRecordWriter(str(base / "2" / WARM_UP_PATH)) as records:
        records.write(log.SerializeToString())
    assert poll_versions(Catalogue(config.watch_model("m", base))) == [1]
    shutil.rmtree(base / "1")
    with pytest.raises(UserError, match="could be loaded"):
        Catalogue(config.watch_model("m", base))


def test_models_are_added_and_removed(base, foreign):
    catalogue = Catalogue(config.watch_directory(base.parent))
    shutil.copytree(foreign, base.parent / "new/7")
    shutil.rmtree(base)
    assert poll_versions(catalogue) == []
    assert catalogue.find_model(ModelSpec(name="new")).version == 7
    with pytest.raises(RequestError, match=r"Servable not found for request: Latest\(m\)"):
        catalogue.find_model(ModelSpec(name="m"))


@pytest.mark.parametrize(
    ("policy", "loaded"),
    [
        ("all {}", [1, 2, 3]),
        ("latest { num_versions: 2 }", [2, 3]),
        ("specific { versions: 2 }", [2]),
    ],
)
def test_policies_and_labels(base, foreign, policy, loaded):
    for version in "23":
        shutil.copytree(foreign, base / version)
    path = base.parent / "models.config"
    path.write_text(
        f'model_config_list {{ config {{ name: "m" base_path: "{base}" model_platform: "tensorflow"'
        f' model_version_policy {{ {policy} }} version_labels {{ key: "stable" value: 2 }} }} }}'
    )
    with Server(config.watch_config_file(path), port=0) as server:
        assert sorted(server.catalogue.models["m"].available) == loaded
        for requested, expected in ((None, loaded[-1]), ("stable", 2), (2, 2)):
            response = create_stub(server).Predict(build_request("m", "", requested, x=ONE))
            assert response.model_spec.version.value == expected


def test_our_own_configuration_is_served_and_no_number_is_used_twice(transceiver, tmp_path):
    base = tmp_path / "saved_models" / "m"
    export(transceiver, base)
    shutil.rmtree(base)
    assert export(transceiver, base).name == "2"
    catalogue = Catalogue(config.watch_config_file(base.parent / "models.config"))
    assert catalogue.find_model(ModelSpec(name="m")).version == 2


def test_a_polled_configuration_moves_labels_and_survives_a_syntax_error(base, foreign):
    def write_config(version, name="m"):
        path.write_text(
            f'model_config_list {{ config {{ name: "{name}" base_path: "{base}" '
            f"model_version_policy {{ specific {{ versions: {version} }} }} "
            f'model_platform: "tensorflow" version_labels {{ key: "a" value: {version} }} }} }}'
        )

    def get_labelled_version():
        catalogue.poll_models()
        return catalogue.find_model(ModelSpec(name="m", version_label="a")).version

    path = base.parent / "models.config"
    shutil.copytree(foreign, base / "2")
    write_config(1)
    catalogue = Catalogue(config.watch_config_file(path, 1e-9))
    write_config(2)
    assert [get_labelled_version(), get_labelled_version()] == [
        1,
        2,
    ]  # the label moves once the new version has loaded
    path.write_text("model_config_list {")
    assert get_labelled_version() == 2
    write_config(2, "other")
    assert poll_versions(catalogue) == []


def test_details_follow_tf_serving(server):
    def send_prediction(body, name="m"):
        return call_rest(server.rest_address, f"/v1/models/{name}:predict", body)

    assert send_prediction({"inputs": [0.1, 1e-30]})[1] == {"outputs": [0.3, 0.3]}
    assert send_prediction({"inputs": []})[1] == {"outputs": []}
    assert send_prediction({"inputs": [1], "signature_name": "absent"})[0] == 400
    absent = {"error": "Servable not found for request: Specific(absent, 3)"}
    assert send_prediction({"inputs": [1]}, "absent/versions/3") == (404, absent)
    _, page = call_rest(server.rest_address, rest_server.METRICS_PATH)
    assert 'API="predict",entrypoint="REST"' in page
    assert 'model_name="m",status="INVALID_ARGUMENT"} 1' in page


def test_a_taken_port_is_an_error(server, base):
    ports = [int(each.split(":")[1]) for each in (server.address, server.rest_address)]
    for options in ({"port": ports[0]}, {"port": 0, "rest_port": ports[1]}):
        with pytest.raises(UserError, match=r"cannot listen on 127\.0\.0\.1"):
            Server(config.watch_directory(base.parent), **options)


def test_the_client_keeps_its_version_and_fits_the_limits(transceiver, tmp_path, monkeypatch):
    monkeypatch.setattr(server_module, "POLL_SECONDS", 3600)
    monkeypatch.setattr(rpc, "MAX_RESPONSE_BYTES", 50_000)
    first, blocks = export(transceiver, tmp_path / "m"), transceiver.codebook
    with (
        Server(config.watch_directory(tmp_path), port=0) as server,
        ServedTransceiver(server.address, "m") as served,
    ):
        shutil.copytree(first, tmp_path / "m/2")
        assert poll_versions(server.catalogue) == [1, 2]
        expected = transceiver.decode_soft(blocks).llr
        np.testing.assert_allclose(served.decode_soft(blocks).llr, expected, atol=1e-3)
        assert served.decide(blocks[:0]).confidence.shape == (0,)
        shutil.copytree(first, tmp_path / "m/3")
        assert poll_versions(server.catalogue) == [2, 3]
        with pytest.raises(UserError, match="no longer serves version 1"):
            served.encode([0])
        with pytest.raises(UserError, match="no model 'other'"):
            ServedTransceiver(server.address, "other")


def test_the_client_names_a_silent_or_absent_server():
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for end, timeout, cause in (
            (silent, 0.2, "did not answer within"),
            (closed, 30, "is down"),
        ):
            with pytest.raises(UserError, match=cause):
                ServedTransceiver(f"127.0.0.1:{end.getsockname()[1]}", "m", timeout=timeout)


def test_short_soak_of_the_serve_command(transceiver):
    result = run_soak_test(
        transceiver,
        seconds=1,
        client_count=8,
        swap_count=2,
        malformed_count=100,
        stalled_counts=(1, 140),
    )
    assert (result.failure_count, result.version_count, result.exit_code) == (0, 3, 0)
    assert result.final_mb < 1.1 * result.initial_mb
