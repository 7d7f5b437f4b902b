"""The wire format, and the deployment files in serving/."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from google.protobuf import text_format

from e2e_keras.backend import tf
from e2e_keras.errors import UserError
from e2e_keras.protocol import schema, tensors
from e2e_keras.protocol.model_repository import CONFIG_NAME, MOUNT_PATH
from e2e_keras.serving.config import watch_config_file
from e2e_keras.serving.rest import METRICS_PATH

# isort: split
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow_serving.apis import get_model_metadata_pb2, predict_pb2
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

SERVING = Path(__file__).parents[2] / "serving"

# tensorflow-serving-api leaves these out; they follow monitoring_config.proto.
unpublished = schema.build_message_classes(
    {
        "PrometheusConfig": {"enable": (1, "bool"), "path": (2, "string")},
        "MonitoringConfig": {"prometheus_config": (1, "PrometheusConfig")},
    }
)


def assert_subset(subset, official):
    for field in subset.fields:
        other = official.fields_by_name[field.name]
        kind = other.TYPE_INT32 if other.type == other.TYPE_ENUM else other.type
        assert (field.number, field.type, field.is_repeated) == (
            other.number,
            kind,
            other.is_repeated,
        )
        if field.message_type:
            assert_subset(field.message_type, other.message_type)


@pytest.mark.parametrize(
    "official",
    [
        predict_pb2.PredictRequest,
        predict_pb2.PredictResponse,
        get_model_metadata_pb2.GetModelMetadataRequest,
        get_model_metadata_pb2.GetModelMetadataResponse,
        get_model_metadata_pb2.SignatureDefMap,
    ],
)
def test_our_messages_match_the_official_ones(official):
    assert_subset(getattr(schema.wire, official.DESCRIPTOR.name).DESCRIPTOR, official.DESCRIPTOR)


@pytest.mark.parametrize("number", tensors.DATA_TYPES)
def test_tensors_agree_with_tensorflows_own_parser(number):
    dtype = tf.as_dtype(number).as_numpy_dtype
    for shape in ((), (0, 2), (3, 100)):
        values = np.random.default_rng(0).uniform(-100, 100, (2, *shape))
        if np.dtype(dtype).kind == "O":
            array = np.asarray(values[0]).astype(bytes).astype(object)
        elif np.dtype(dtype).kind == "c":
            array = np.asarray(values[0] + 1j * values[1], dtype)
        else:
            array = np.asarray(values[0]).astype(int).astype(dtype)
        written = TensorProto()
        tensors.write_typed_values(written, array)
        parsed = tf.io.parse_tensor(written.SerializeToString(), tf.as_dtype(number)).numpy()
        official = tf.make_tensor_proto(array)
        for result in (parsed, tensors.read_tensor(written), tensors.read_tensor(official)):
            assert np.array_equal(result, array)


def parse_config(name, kind):
    return text_format.Parse((SERVING / name).read_text(), kind())


def test_configurations_parse_and_agree_with_the_code():
    (model,) = parse_config("models.config", ModelServerConfig).model_config_list.config
    assert model.base_path == f"{MOUNT_PATH}/{model.name}"
    monitoring = parse_config("monitoring.config", unpublished.MonitoringConfig).prometheus_config
    assert (monitoring.enable, monitoring.path) == (True, METRICS_PATH)


def test_compose_and_kubernetes_run_the_same_server_privately():
    compose = yaml.safe_load((SERVING / "compose.yaml").read_text())["services"]["serving"]
    deployment, service = yaml.safe_load_all((SERVING / "kubernetes.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert compose["image"] == container["image"]
    assert not any(
        "batching" in flag for flag in compose["command"]
    )  # one bad row would fail a whole batch
    assert [each for each in compose["command"] if CONFIG_NAME not in each] == [
        each for each in container["args"] if CONFIG_NAME not in each
    ]
    assert all(port.startswith("127.0.0.1:") for port in compose["ports"])
    assert service["spec"]["type"] == "ClusterIP"
    (generated,) = yaml.safe_load((SERVING / "kustomization.yaml").read_text())[
        "configMapGenerator"
    ]
    for flags in (compose["command"], container["args"]):
        assert any(f"{MOUNT_PATH}/{CONFIG_NAME}" in flag for flag in flags)
        named = [flag.partition("=/config/")[2] for flag in flags if "=/config/" in flag]
        assert named == generated["files"]
        assert all((SERVING / name).exists() for name in named)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ("", "no models"),
        ('config { nme: "a" }', "nme"),
        ('config { name: "a" base_path: "/" }', "model_platform"),
        ('config { name: "a" base_path: "." model_platform: "tensorflow" }', "absolute"),
        ('config { name: "a" } config { name: "a" }', "unique name"),
    ],
)
def test_bad_model_configurations(tmp_path, entries, cause):
    (tmp_path / "config").write_text(f"model_config_list {{ {entries} }}")
    with pytest.raises(UserError, match=cause):
        watch_config_file(tmp_path / "config")
