import ctypes
import json
import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from untrained import KINDS, build_perturbed_modem, draw_traffic, get_frame_modem

from e2e_keras.backend import tf
from e2e_keras.core.units import from_iq, to_iq
from e2e_keras.errors import UserError
from e2e_keras.export import c, c_layers, radio, savedmodel
from e2e_keras.export.golden import GoldenVectors
from e2e_keras.protocol.tensors import get_shape
from e2e_keras.runtime import tiles
from e2e_keras.runtime.sessions import bind_session, load_session
from e2e_keras.schemes.single_carrier.modems.learned import LearnedFrameTransceiver
from e2e_keras.schemes.single_carrier.networks.profile import ChannelProfile
from e2e_keras.settings import Settings

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wdouble-promotion", "-Werror"]
GUARD = 64  # floats after the workspace, which must not be written

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def assert_llrs_of_keras(modem, received, llr):
    expected = modem.receiver(to_iq(received)).numpy()
    assert expected.std() > 0.1
    np.testing.assert_allclose(llr.clip(-50, 50), expected.clip(-50, 50), rtol=2e-3, atol=2e-3)


def compile_library(modem, directory):
    """The C as a library, and the floats of its workspace."""
    c.generate_sources(modem, directory)
    command = ["cc", *STRICT, "-shared", "-fPIC", "modem.c", "golden.c", "-lm", "-o", "modem.so"]
    subprocess.run(command, cwd=directory, check=True)
    size = re.search(r"MODEM_WORKSPACE (\d+)", (directory / "modem.h").read_text())
    return ctypes.CDLL(directory / "modem.so"), int(size[1])


def call_c_llr(library, size, modem, block):
    work = np.full(size + GUARD, np.nan, np.float32)  # NaN exposes an uninitialised read
    llr = np.zeros((modem.frame, modem.bits), np.float32)
    assert library.modem_llr(block.ctypes, llr.ctypes, work.ctypes) == 0
    assert np.isnan(work[size:]).all()
    return llr


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return savedmodel.export(
        get_frame_modem("antennas"), tmp_path_factory.mktemp("models") / "demo"
    )


@pytest.mark.parametrize("kind", KINDS)
def test_local_coding_in_tiles_is_that_of_keras(kind):
    modem = get_frame_modem(kind)
    messages, received = draw_traffic(modem, modem.tiling.row_count + 2)
    np.testing.assert_allclose(
        modem.encode(messages), from_iq(modem.transmitter(messages)), atol=1e-5
    )
    assert_llrs_of_keras(modem, received, modem.llr(received))
    assert modem.llr(received[:0]).shape == (0, modem.frame, modem.bits)


def test_a_long_input_goes_through_xla_and_is_still_checked(monkeypatch):
    monkeypatch.setattr(tiles, "COMPILED_MESSAGES", 1)
    modem = LearnedFrameTransceiver(
        get_frame_modem("antennas").transmitter, get_frame_modem("antennas").receiver
    )
    _, received = draw_traffic(modem, modem.tiling.compiled_row_count + 3)
    assert_llrs_of_keras(modem, received, modem.llr(received))
    received[5, 1, 7] = 1e30
    with pytest.raises(UserError, match="too large"):
        modem.llr(received)


def test_signatures_and_metadata_are_as_documented(directory):
    signatures = load_session(directory)[1].signature_def
    messages, iq = {"messages": [-1, 24]}, {"iq": [-1, 2, 50, 2]}
    for name, expected in {
        "encode": (messages, {"iq": [-1, 50, 2]}),
        "decode": (iq, messages | {"confidence": [-1, 24]}),
        "decode_soft": (iq, {"llr": [-1, 24, 3]}),
    }.items():
        sides = signatures[name].inputs, signatures[name].outputs
        assert tuple({key: get_shape(t) for key, t in side.items()} for side in sides) == expected
    metadata = json.loads((directory / savedmodel.METADATA_PATH).read_text())
    assert metadata == {"format": 2, "bits": 3, "frame": 24}


def test_the_graph_refuses_bad_input_whichever_output_is_fetched(directory):
    session, meta = load_session(directory)
    shapes = [(1, 100, 2), (1, 50, 2, 2), (2, 50, 2), (2, 1, 50, 2), ()]
    invalid_inputs = {
        "messages": [np.zeros(shape, np.int32) for shape in [(24,), (2, 12), (1, 48)]]
        + [np.full((1, 24), value, np.int32) for value in (-1, 8)],
        "iq": [np.ones(shape, np.float32) for shape in shapes]
        + [np.full((1, 2, 50, 2), value, np.float32) for value in (np.nan, np.inf, 1e30)],
    }
    for name in ("encode", "decode", "decode_soft"):
        ((source, feed),) = meta.signature_def[name].inputs.items()
        for fetch in meta.signature_def[name].outputs.values():
            run = bind_session(session, [feed.name], [fetch.name])
            for array in invalid_inputs[source]:
                with pytest.raises(tf.errors.InvalidArgumentError):
                    run(array)


@pytest.mark.parametrize("kind", ["savedmodel", "litert"])
def test_an_export_that_differs_from_keras_leaves_nothing(kind, tmp_path):
    if kind == "litert":
        pytest.importorskip("ai_edge_litert")
    modem = build_perturbed_modem(
        Settings(bits=2, uses=1, pilots=0, frame=4), ChannelProfile((4,), 1)
    )
    modem.receiver.get_layer("equaliser").bias.assign_add([0.2, 0.2])
    with pytest.raises(UserError, match="differ"):
        if kind == "litert":
            radio.write(modem, kind, tmp_path / "out", 0)
        else:
            savedmodel.export(modem, tmp_path)
    assert not list(tmp_path.iterdir())


@needs_compiler
@pytest.mark.parametrize("kind", KINDS)
def test_c_gives_the_blocks_and_llrs_of_keras(kind, tmp_path):
    modem = get_frame_modem(kind)
    library, size = compile_library(modem, tmp_path)
    messages, received = draw_traffic(modem, 4)
    with ThreadPoolExecutor(4) as pool:
        llr = np.array([*pool.map(lambda block: call_c_llr(library, size, modem, block), received)])
    assert_llrs_of_keras(modem, received, llr)

    work, sent = np.full(size, np.nan, np.float32), np.zeros(modem.length, np.complex64)
    assert library.modem_encode(messages[0].ctypes, sent.ctypes, work.ctypes) == 0
    np.testing.assert_allclose(sent, modem.encode(messages)[0], atol=1e-5)
    assert library.modem_decode(received[1].ctypes, messages[1].ctypes, None, work.ctypes) == 0
    np.testing.assert_array_equal(messages[1], (llr[1] < 0) @ 2 ** np.arange(modem.bits)[::-1])
    for messages[0, -1] in (-1, 2**modem.bits):
        assert library.modem_encode(messages[0].ctypes, sent.ctypes, work.ctypes) == -1
    for received.flat[3] in (np.nan, 1e30):
        assert library.modem_llr(received.ctypes, llr.ctypes, work.ctypes) == -1


@needs_compiler
def test_c_takes_the_longest_frame_on_a_small_stack(tmp_path):
    settings = Settings(bits=2, uses=1, pilots=1, frame=8192, power="block")
    modem = build_perturbed_modem(settings, ChannelProfile((8193,), 1, memory=32, fades=True))
    (library, size), (_, received) = compile_library(modem, tmp_path), draw_traffic(modem, 1)
    assert size < 300 * modem.frame  # the equaliser's windows alone would take 258 a message
    default_size = threading.stack_size(2**17)
    try:
        with ThreadPoolExecutor(1) as pool:
            llr = pool.submit(call_c_llr, library, size, modem, received[0]).result()
    finally:
        threading.stack_size(default_size)
    assert_llrs_of_keras(modem, received, llr[None])


@needs_compiler
def test_c_that_disagrees_with_keras_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setitem(c_layers.ACTIVATIONS, "silu", c_layers.ACTIVATIONS["relu"])
    with pytest.raises(UserError, match="failed its check"):
        radio.write(get_frame_modem("antennas"), "c", tmp_path / "c", 0)
    assert not list(tmp_path.iterdir())


@needs_compiler
def test_a_receiver_for_a_noiseless_link_is_not_refused_for_its_rounding(tmp_path):
    modem = build_perturbed_modem(
        Settings(bits=8, uses=1, pilots=0, frame=512), ChannelProfile((512,), 1)
    )
    modem.receiver.get_layer("final_precision").bias.assign([14.0, 14.0])
    modem = LearnedFrameTransceiver(modem.transmitter, modem.receiver)
    assert (
        GoldenVectors.from_modem(modem).tolerances.llr
        > 2 * GoldenVectors.from_modem(get_frame_modem("echoes")).tolerances.llr
    )
    radio.write(modem, "c", tmp_path / "c", 0)


@pytest.mark.parametrize("kind", KINDS)
def test_litert_matches_keras_one_frame_at_a_time(kind, tmp_path):
    runtime = pytest.importorskip("ai_edge_litert.interpreter")
    modem = get_frame_modem(kind)
    radio.write(modem, "litert", tmp_path / "out", 0)
    run = runtime.Interpreter(str(tmp_path / "out/modem.tflite")).get_signature_runner
    messages, received = draw_traffic(modem, 2)
    assert_llrs_of_keras(modem, received[:1], run("decode_soft")(iq=to_iq(received[:1]))["llr"])
    sent = from_iq(run("encode")(messages=messages[:1])["iq"])
    np.testing.assert_allclose(sent, modem.encode(messages[:1]), atol=1e-5)
    with pytest.raises(RuntimeError):
        run("decode_soft")(iq=to_iq(received))
    assert np.load(tmp_path / "out/golden.npz")["format_version"] == 2
