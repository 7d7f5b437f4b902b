from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from threading import get_ident

import numpy as np
import pytest
from google.protobuf import text_format
from scipy.special import log_softmax, logsumexp
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from e2e_keras.backend import keras, tf
from e2e_keras.core.units import build_bit_table, from_iq, to_iq
from e2e_keras.errors import UserError
from e2e_keras.export import savedmodel
from e2e_keras.protocol.tensors import get_shape
from e2e_keras.runtime.sessions import bind_session, load_session
from e2e_keras.runtime.tiles import LOOKUP_BYTES
from e2e_keras.schemes.block.modems.learned import LearnedBlockTransceiver


def draw_noise(blocks):
    return from_iq(np.random.default_rng(1).normal(0, 0.6, (blocks, 9, 2)))


def build_convolutional_modem(transceiver, **options):
    iq = keras.Input((9, 2))
    hidden = keras.layers.Conv1D(4, 3, **options)(iq)
    hidden = keras.layers.BatchNormalization(moving_mean_initializer="ones")(hidden)
    logits = keras.layers.Dense(256)(keras.layers.Flatten()(keras.layers.ELU()(hidden)))
    return LearnedBlockTransceiver(transceiver.transmitter, keras.Model(iq, logits), 8)


@pytest.fixture(scope="module")
def directory(transceiver, tmp_path_factory):
    return savedmodel.export(transceiver, tmp_path_factory.mktemp("models") / "demo")


@pytest.fixture(scope="module")
def loaded(directory):
    return load_session(directory)


@pytest.mark.parametrize("kind", ["subspace", "convolutional"])
def test_local_decoding_follows_the_definitions(transceiver, kind):
    modem = transceiver if kind == "subspace" else build_convolutional_modem(transceiver)
    received = draw_noise(8500)  # compiled tiles, a plain one, and part of one
    logs = log_softmax(modem.receiver(to_iq(received)).numpy().astype(float), 1)
    decisions, soft = modem.decide(received), modem.decode_soft(received)
    for messages in (modem.decode(received), decisions.messages):
        np.testing.assert_allclose(logs[np.arange(8500), messages], logs.max(1), atol=1e-3)
    np.testing.assert_allclose(decisions.confidence, np.exp(logs.max(1)), atol=1e-3)
    np.testing.assert_allclose(soft.probabilities, np.exp(logs), atol=1e-3)
    for bit, ones in enumerate(build_bit_table(8).T == 1):
        llr = logsumexp(logs[:, ~ones], 1) - logsumexp(logs[:, ones], 1)
        np.testing.assert_allclose(soft.llr[:, bit], llr, atol=1e-3)


def test_a_long_encode_is_the_codebooks_rows(transceiver):
    count = 2 * LOOKUP_BYTES // transceiver.codebook[0].nbytes + 5  # two tiles and a short one
    messages = np.random.default_rng(0).integers(256, size=count)
    assert np.array_equal(transceiver.encode(messages), transceiver.codebook[messages])


def test_local_input_is_checked(transceiver):
    for messages in ([256], [-1], [0.5], [[1]], 3, [2**32], ["1"], [[1], [1, 2]]):
        with pytest.raises(UserError, match="messages must"):
            transceiver.encode(messages)
    overflowing = draw_noise(8500)
    overflowing[5000] = 1e30
    for method in (transceiver.decode, transceiver.decide, transceiver.decode_soft):
        for received in (
            np.ones(9),
            np.ones((1, 8)),
            np.full((1, 9), np.nan),
            [["a"] * 9],
            overflowing,
        ):
            with pytest.raises(UserError, match="received"):
                method(received)
    assert transceiver.decode(transceiver.encode([])).shape == (0,)


def test_signatures_are_as_documented(loaded):
    def describe_tensors(tensors):
        return {name: (tf.as_dtype(t.dtype).name, get_shape(t)) for name, t in tensors.items()}

    messages, iq = {"messages": ("int32", [-1])}, {"iq": ("float32", [-1, 9, 2])}
    assert {
        name: (describe_tensors(signature.inputs), describe_tensors(signature.outputs))
        for name, signature in loaded[1].signature_def.items()
        if not name.startswith("__")
    } == {
        "encode": (messages, iq),
        "decode": (iq, messages | {"confidence": ("float32", [-1])}),
        "decode_soft": (iq, {"probabilities": ("float32", [-1, 256]), "llr": ("float32", [-1, 8])}),
    }


def test_the_graph_refuses_bad_input_whichever_output_is_fetched(loaded):
    session, meta = loaded
    shapes = [(1, 18), (1, 2, 9), (2, 18, 1), (1, 18, 2), (9, 2), (1, 1, 9, 2), (), (0, 8, 2)]
    invalid_inputs = {
        "messages": [np.array(each, np.int32) for each in ([256], [0, -1], [[1]], 1)],
        "iq": [np.ones(shape, np.float32) for shape in shapes]
        + [np.full((1, 9, 2), value, np.float32) for value in (np.nan, -np.inf, 1e30)],
    }
    for name in ("encode", "decode", "decode_soft"):
        ((source, feed),) = meta.signature_def[name].inputs.items()
        for fetch in meta.signature_def[name].outputs.values():
            run = bind_session(session, [feed.name], [fetch.name])  # checks no shape in Python
            for array in invalid_inputs[source]:
                with pytest.raises(tf.errors.InvalidArgumentError):
                    run(array)


def test_metadata_and_warm_up(directory):
    assert (
        directory / savedmodel.METADATA_PATH
    ).read_text() == '{"format": 1, "bits": 8, "frame": 1}'
    records = tf.compat.v1.io.tf_record_iterator(str(directory / savedmodel.WARM_UP_PATH))
    requests = [savedmodel.PredictionLog.FromString(each).predict_log.request for each in records]
    names = {request.model_spec.signature_name for request in requests}
    assert names == {"encode", "decode", "decode_soft"}


def test_concurrent_exports_get_distinct_versions(transceiver, tmp_path, monkeypatch):
    root = tmp_path / "saved_models"
    counters = defaultdict(lambda: count(1))  # each thread sees none of the others' versions
    monkeypatch.setattr(
        savedmodel, "get_next_version", lambda base: next(counters[get_ident(), base])
    )
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: savedmodel.export(transceiver, root / name), ["a", "a", "b c"]))
    assert sorted(each.name for each in (root / "a").iterdir()) == ["1", "2"]
    config = text_format.Parse((root / "models.config").read_text(), ModelServerConfig())
    paths = [model.base_path for model in config.model_config_list.config]
    assert paths == ["/models/a", "/models/b c"]


def test_versions_increment_and_an_edited_configuration_is_kept(transceiver, tmp_path):
    (tmp_path / "saved_models/a/009").mkdir(parents=True)
    (tmp_path / "saved_models/models.config").write_text("mine")
    assert savedmodel.export(transceiver, tmp_path / "saved_models/a").name == "10"
    assert (tmp_path / "saved_models/models.config").read_text() == "mine"


def test_an_export_that_differs_from_keras_leaves_nothing(transceiver, tmp_path):
    modem = build_convolutional_modem(transceiver)
    modem.receiver.layers[-1].kernel.assign(-modem.receiver.layers[-1].kernel)
    with pytest.raises(UserError, match="differ"):
        savedmodel.export(modem, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_layer_that_needs_xla_is_refused(transceiver, tmp_path):
    with pytest.raises(UserError, match="XLA"):
        savedmodel.export(build_convolutional_modem(transceiver, groups=2), tmp_path)
