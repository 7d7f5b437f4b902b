"""A trained frame model through Python, the command line, gRPC and REST."""

import json
import shlex
import shutil
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from untrained import draw_traffic, get_frame_modem

import e2e_keras
from e2e_keras import iq
from e2e_keras.cli import main
from e2e_keras.core.units import from_iq, to_iq
from e2e_keras.export.savedmodel import export
from e2e_keras.serving.config import watch_directory
from e2e_keras.serving.server import Server


def run_cli(line, **options):
    return CliRunner().invoke(main, shlex.split(line), catch_exceptions=False, **options)


@pytest.fixture(scope="module")
def modem(frame_run):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(frame_run.folder.parents[1])
        return e2e_keras.load("frames")


@pytest.fixture(scope="module")
def server(modem, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    modem.export(root / "frames")
    export(get_frame_modem("antennas"), root / "antennas")
    with Server(watch_directory(root), port=0, rest_port=0) as server:
        yield server


@pytest.fixture
def stored_frame_run(frame_run, workdir):
    shutil.copytree(frame_run.folder, "runs/frames", ignore=shutil.ignore_patterns("blocks"))


@pytest.fixture(params=["local", "served"])
def server_options(request, stored_frame_run, server):
    return f"--server {server.address}" if request.param == "served" else ""


def test_a_loaded_run_is_a_modem(modem, workdir):
    assert isinstance(modem, e2e_keras.Modem)
    assert repr(modem) == "<Modem 'frames': 64 messages of 2 bits in 65 uses>"
    with pytest.raises(e2e_keras.UserError, match="holds a codebook"):
        modem.export(format="csv")
    assert not Path("exports").exists()


def test_messages_and_blocks_pass_through_files(modem, server_options):
    messages, received = draw_traffic(modem, 300)  # more than one chunk
    np.savetxt("sent.txt", messages.ravel())
    np.save("sent.npy", messages)
    for source in ("sent.txt", "sent.npy"):
        run_cli(f"encode frames -i {source} -o x.cf32 --overwrite {server_options}")
        np.testing.assert_allclose(iq.read("x.cf32"), modem.encode(messages).ravel(), atol=1e-5)
    run_cli(f"encode frames -i sent.npy -o x.ci16 {server_options}")
    np.testing.assert_allclose(iq.FULL_SCALE * iq.read("x.ci16"), iq.read("x.cf32"), atol=1e-3)

    iq.write("y.cf32", received)
    outputs = {
        show: np.loadtxt(
            run_cli(f"decode frames y.cf32 --show {show} {server_options}").stdout.split(),
            delimiter=",",
        )
        for show in ("messages", "confidence", "llr")
    }
    decided = modem.decide(received)
    assert (
        np.mean(outputs["messages"] == decided.messages.ravel()) > 0.999
    )  # a tie may go either way
    np.testing.assert_allclose(outputs["confidence"][:, 1], decided.confidence.ravel(), atol=1e-3)
    np.testing.assert_allclose(outputs["llr"], modem.llr(received).reshape(-1, 2), atol=0.01)


def test_a_partial_frame_is_filled_only_on_request(server_options):
    rejected = run_cli(f"encode frames 3 0 2 -o x.cf32 {server_options}")
    assert rejected.exit_code == 1 and "61 more, or --pad" in rejected.stderr
    assert not Path("x.cf32").exists()
    padded = run_cli(f"encode frames 3 0 2 --pad {server_options}")
    assert "61 random messages" in padded.stderr
    messages, samples = (part.split() for part in padded.stdout.split(":"))
    assert (messages[:3], len(messages), len(samples)) == (["3", "0", "2"], 64, 65)


def test_invalid_input_reports_one_line_and_writes_nothing(server_options):
    iq.write("cut.cf32", np.ones(66))
    iq.write("huge.cf32", np.full(65, 1e30))
    np.save("narrow.npy", np.zeros((2, 32), int))
    expected_errors = {
        f"encode frames 4 --pad -o out.cf32 {server_options}": "from 0 to 3",
        f"encode frames -i narrow.npy -o out.cf32 {server_options}": "[batch, 64]",
        f"decode frames cut.cf32 -o out.txt {server_options}": "66 samples, but a block has 65",
        f"decode frames huge.cf32 -o out.txt {server_options}": "too large",
        f"send frames cut.cf32 out.cf32 --rate 0.95 {server_options}": "may be up to 0.93",
        f"receive frames cut.cf32 out.txt {server_options}": "holds no bursts",
        "export frames --format mat --output out": "holds a codebook",
        "export frames --format c --fixed-point 8 --output out": "rounds a codebook",
    }
    for line, cause in expected_errors.items():
        result = run_cli(line)
        assert result.exit_code == 1 and cause in result.stderr, line
        assert len(result.stderr.splitlines()) == 1 and not list(Path().glob("out*")), line


def test_antennas_follow_one_another_in_a_file(server, workdir):
    _, received = draw_traffic(get_frame_modem("antennas"), 3)
    iq.write("y.cf32", received)
    lines = run_cli(f"decode antennas y.cf32 --show llr --server {server.address}").stdout.split()
    expected = get_frame_modem("antennas").llr(received).reshape(-1, 3)
    np.testing.assert_allclose(np.loadtxt(lines, delimiter=","), expected, atol=0.01)


def test_rest_accepts_frames(server):
    def post_predict(signature, array):
        body = json.dumps({"signature_name": signature, "instances": array.tolist()}).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(
            f"http://{server.rest_address}/v1/models/antennas:predict", body
        ) as response:
            return json.load(response)["predictions"]

    transceiver = get_frame_modem("antennas")
    messages, received = draw_traffic(transceiver, transceiver.tiling.row_count + 1)
    np.testing.assert_allclose(
        from_iq(post_predict("encode", messages)), transceiver.encode(messages), atol=1e-5
    )
    np.testing.assert_allclose(
        post_predict("decode_soft", to_iq(received)), transceiver.llr(received), atol=0.01
    )
    assert np.shape(post_predict("decode", to_iq(received[:2]))[1]["messages"]) == (24,)
    with pytest.raises(urllib.error.HTTPError, match="400") as caught:
        post_predict("decode", to_iq(received[:, 0]))
    caught.value.close()
