import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from scipy import signal

from benchmarks import flowgraph
from e2e_keras import iq
from e2e_keras.cli import main
from e2e_keras.core.error_log import ErrorLog, plan_test_calls
from e2e_keras.core.units import from_iq
from e2e_keras.evaluation.results import Evaluation, Verdict
from e2e_keras.export.savedmodel import export
from e2e_keras.runs.directory import read_json, write_json
from tests.transfer.helpers import send_file
from tests.transfer.test_reed_solomon import CoherentModem

DATA = np.random.default_rng(0).bytes(30_000)
RATE = ("--rate", "0.7")


def run_cli(*arguments, **options):
    return CliRunner().invoke(main, arguments, catch_exceptions=False, **options)


def draw_noise(*shape):
    return from_iq(np.random.default_rng(shape).standard_normal((*shape, 2))) * 0.5**0.5


def apply_rayleigh(samples):
    blocks = samples.reshape(-1, 9)
    return (draw_noise(len(blocks), 1) * blocks + 0.1**0.5 * draw_noise(*blocks.shape)).ravel()


@pytest.fixture
def sent(stored_run):
    """The samples of a file of three bursts, which is stored as `in`."""
    Path("in").write_bytes(DATA)
    assert run_cli("send", "demo", "in", "sent.cf32", *RATE).exit_code == 0
    return iq.read("sent.cf32")


def store_evaluation(run, snr_db=10, **counts):
    point = {"snr_db": snr_db, "errors": 978, "blocks": 10_000, "high": 0.099, "method": "plain"}
    stored = {"points": [point | counts], "verdict": {"snr_db": snr_db}}
    write_json(run.folder / "evaluation.json", stored)


def store_log(run, errors=0, blocks=16_384):
    """Errors that are evenly spread, and have a confidence of 1."""
    flips = np.zeros(blocks, np.uint16)
    flips[np.linspace(0, blocks - 1, errors, dtype=int)] = 1
    log = ErrorLog(flips, np.ones(blocks, np.float32), np.array(plan_test_calls(blocks)))
    run.save_training_record(run.read_codebook(), run.read_history(), [], log)


def get_default_plan(*options, data=b""):
    stderr = run_cli("send", "demo", "-", "-", *options, input=data).stderr
    rate, depth = re.search(r"code rate (0\.\d+), depth (\d+)", stderr).groups()
    return float(rate), int(depth)


def get_default_rate():
    return get_default_plan()[0]


def test_a_megabyte_arrives_through_rayleigh_fading(stored_run):
    data = np.random.default_rng(1).bytes(1_000_000)
    Path("in").write_bytes(data)
    store_evaluation(stored_run)
    assert run_cli("send", "demo", "in", "sent.cf32").exit_code == 0
    samples = iq.read("sent.cf32")
    iq.write("received.ci16", np.concatenate([draw_noise(777), apply_rayleigh(samples)]) / 4)
    result = run_cli("receive", "demo", "received.ci16", "out")
    assert Path("out").read_bytes() == data
    assert 8e6 / len(samples) >= 0.6
    assert f"goodput of {8e6 / len(samples):.3f}" in result.stderr
    assert "Receiving" in result.stderr


def test_the_rate_follows_what_was_measured(stored_run):
    history = [stored_run.read_history()[0] | {"bler": bler} for bler in (0.5, 1e-4)]
    stored_run.save_training_record(
        stored_run.read_codebook(), history, []
    )  # estimates are ignored
    assert "run evaluate, or give --rate" in run_cli("send", "demo", "-", "-", input=b"").stderr
    store_evaluation(stored_run, unsure=950, sure_errors=220)
    rate_with_erasures = get_default_rate()
    store_evaluation(stored_run, unsure=0, sure_errors=978)
    assert get_default_rate() < 0.6 < 0.7 < rate_with_erasures < 0.75

    store_evaluation(stored_run, errors=0, blocks=30, high=0.116, unsure=0, sure_errors=0)
    assert get_default_rate() < rate_with_erasures  # few blocks give a high upper limit
    store_evaluation(stored_run, snr_db=30, errors=1, high=0.001)
    assert (
        "SNR; run evaluate, or give --rate" in run_cli("send", "demo", "-", "-", input=b"").stderr
    )
    store_log(stored_run, errors=1600)
    assert get_default_rate() < 0.6  # an evaluation at another SNR is ignored


def test_an_evaluation_corrects_the_limit_of_the_log(stored_run):
    store_log(stored_run, blocks=128)
    assert get_default_rate() < 0.85
    store_evaluation(stored_run, errors=0, high=0.0004)
    assert get_default_rate() == 0.937
    store_evaluation(stored_run)
    assert get_default_rate() < 0.6
    for number, channel, rate in [
        (9, "awgn", 0),
        (10, "rayleigh", 0.937),
    ]:  # the newest on its link
        point = {"snr_db": 10, "errors": 0, "blocks": 10_000, "high": 0.0004, "method": "plain"}
        path = stored_run.folder / f"evaluations/{number}/evaluation.json"
        write_json(path, {"channel": channel, "points": [point]})
        assert get_default_rate() == rate if rate else get_default_rate() < 0.6


def test_errors_of_unknown_order_are_assumed_to_be_bursty(stored_run):
    store_evaluation(stored_run, unsure=950, sure_errors=220)
    assert get_default_plan(data=b"short")[1] == 1  # the built-in links have no memory
    stored = read_json(stored_run.folder / "run.json")
    stored["settings"]["channel"] = "radio.py:link"
    write_json(stored_run.folder / "run.json", stored)
    assert get_default_plan(data=b"short")[1] > 4
    rate, depth = get_default_plan("--rate", "0.5", data=b"short")
    assert rate == 0.5 and depth > 4


def test_a_lost_group_is_reported_and_can_be_sent_again(stored_run):
    Path("in").write_bytes(DATA)
    received = run_cli("send", "demo", "in", "-", *RATE, "--depth", "2").stdout_bytes
    Path("received.cf32").write_bytes(received[: len(received) * 3 // 4])
    assert "ranges 22780-29999;" in run_cli("receive", "demo", "received.cf32", "out").stderr
    more = run_cli(
        "send", "demo", "in", "more.cf32", *RATE, "--depth", "2", "--only", "22780-29999"
    )
    assert "7,220 bytes" in more.stderr
    assert (
        run_cli("receive", "demo", "received.cf32", "-", "--also", "more.cf32").stdout_bytes == DATA
    )


@pytest.mark.parametrize("name", ["a.sigmf", "a.sigmf-meta", "a.ci16", "a.cu8"])
def test_every_format_has_the_same_drive_level(name, sent):
    assert run_cli("send", "demo", "in", name, *RATE).exit_code == 0
    written = iq.read(name)
    scale = iq.FULL_SCALE if iq.read_metadata(name).is_integer else 1
    assert np.abs(written * scale - sent).max() < 0.04
    assert run_cli("receive", "demo", name, "out").exit_code == 0
    assert Path("out").read_bytes() == DATA


@pytest.mark.parametrize("data", [b"", b"\r\n\0\xff"])
def test_both_commands_use_pipes(data, stored_run):
    recording = run_cli("send", "demo", "-", "-", "--format", "ci8", *RATE, input=data).stdout_bytes
    result = run_cli("receive", "demo", "-", "-", "--format", "ci8", input=recording)
    assert (result.exit_code, result.stdout_bytes) == (0, data)


def test_lost_bytes_are_reported_and_can_be_sent_again(sent):
    received = apply_rayleigh(sent)
    received[200_000:260_000] = np.nan
    Path("received.cf32").write_bytes(received.astype(np.complex64).tobytes()[:-3])
    result = run_cli("receive", "demo", "received.cf32", "out")
    assert result.exit_code == 1 and "ranges 11388-22775;" in result.stderr
    assert not Path("out").exists()

    assert run_cli("receive", "demo", "received.cf32", "part", "--partial").exit_code == 1
    assert Path("part").read_bytes() == DATA[:11388] + bytes(11388) + DATA[22776:]

    run_cli("send", "demo", "in", "more.cu8", "--only", "11388-22775", "--rate", "0.9")
    assert run_cli("receive", "demo", "received.cf32", "out", "--also", "more.cu8").exit_code == 0
    assert Path("out").read_bytes() == DATA


def test_bursts_of_another_file_are_never_mixed_in(sent):
    other = run_cli("send", "demo", "-", "-", *RATE, input=DATA[::-1]).stdout_bytes
    Path("both.cf32").write_bytes(sent[:200_000].tobytes() + other[len(other) * 3 // 32 * 8 :])
    result = run_cli("receive", "demo", "both.cf32", "-")
    assert (result.exit_code, result.stdout_bytes) == (1, b"")
    assert "another file" in result.stderr and "11388-29999" in result.stderr


def test_a_later_recording_of_another_complete_file_is_named(sent):
    iq.write("first.cf32", sent[:200_000])
    run_cli("send", "demo", "-", "other.cf32", *RATE, input=DATA[::-1])
    iq.write("tail.cf32", iq.read("other.cf32")[200_000:])
    also = ("--also", "other.cf32", "--also", "tail.cf32")
    result = run_cli("receive", "demo", "first.cf32", "out", *also)
    assert result.exit_code == 1 and not Path("out").exists()
    assert "other.cf32 holds a different, complete file" in result.stderr
    assert "tail.cf32" not in result.stderr


def test_receive_exits_while_its_pipe_is_open(sent):
    command = [sys.executable, "-m", "e2e_keras", "receive", "demo", "-", "out"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        process.stdin.write(sent[:-10].tobytes())  # a filter holds back the last samples
        process.stdin.flush()
        assert process.wait(300) == 0
    assert Path("out").read_bytes() == DATA


def test_the_frequency_offset_and_the_sample_rates_are_applied(stored_run):
    output = run_cli("send", "demo", "-", "-", *RATE, input=b"short").stdout_bytes
    sent = np.frombuffer(output, np.complex64)
    received = signal.resample(sent, 3 * len(sent)) * np.exp(
        0.5j * np.pi * np.arange(3 * len(sent))
    )
    iq.write_stream("a.sigmf-meta", [received.astype(np.complex64)], sample_rate_hz=3e6)
    iq.write("a.cf32", received)
    stated = run_cli("receive", "demo", "a.sigmf-meta", "-", "--frequency-offset", "750e3")
    assert stated.stdout_bytes == b"short"
    options = ("--frequency-offset", "36e3", "--send-rate", "48e3")
    assert "needs --sample-rate" in run_cli("receive", "demo", "a.cf32", "-", *options).stderr
    given = run_cli("receive", "demo", "a.cf32", "-", *options, "--sample-rate", "144e3")
    assert given.stdout_bytes == b"short"


@pytest.mark.parametrize("channel", ["__main__:lambda", "functools:partial", "radio:Radio.send"])
def test_only_an_evaluation_of_the_own_link_sets_the_rate(channel, stored_run):
    stored = read_json(stored_run.folder / "run.json")
    stored["settings"]["channel"] = channel
    write_json(stored_run.folder / "run.json", stored)
    store_evaluation(stored_run)
    expected = get_default_rate()
    point = {"snr_db": 10, "errors": 0, "blocks": 10_000, "high": 0.0004, "method": "plain"}
    path = stored_run.folder / "evaluations/1/evaluation.json"
    for keys in ({}, {"own_link": False}):
        write_json(path, {"channel": channel, "points": [point], **keys})
        assert get_default_rate() == expected < 0.8
    write_json(path, {"channel": channel, "points": [point], "own_link": True})
    assert get_default_rate() > expected


def test_own_link_is_stored_and_is_optional():
    evaluation = Evaluation("awgn", [], [], [], Verdict("alone", "", None), 0, own_link=True)
    stored = evaluation.to_dict()
    assert Evaluation.from_dict(stored).own_link and stored.pop("own_link")
    assert not Evaluation.from_dict(stored).own_link


def test_another_model_is_reported(sent):
    iq.write(
        "other.cf32", apply_rayleigh(send_file(CoherentModem(draw_noise(256, 9), 1), DATA, 0.7))
    )
    result = run_cli("receive", "demo", "other.cf32", "out")
    assert result.exit_code == 1 and "bursts that this model cannot read" in result.stderr


def test_wifi_holds_no_bursts(stored_run, shared):
    result = run_cli("receive", "demo", str(shared / "data/recordings/wifi.ci16"), "out")
    assert result.exit_code == 1 and "no bursts" in result.stderr


def test_nothing_is_overwritten_unasked(sent):
    assert "already exists" in run_cli("send", "demo", "in", "sent.cf32", *RATE).stderr
    assert "already exists" in run_cli("receive", "demo", "sent.cf32", "in").stderr
    assert (
        "both an input"
        in run_cli("receive", "demo", "sent.cf32", "sent.cf32", "--overwrite").stderr
    )
    run_cli("send", "demo", "in", "a.sigmf-meta", *RATE)
    other_half = run_cli("receive", "demo", "a.sigmf-meta", "a.sigmf-data", "--overwrite")
    assert "both an input" in other_half.stderr
    Path("in").write_bytes(b"old")
    assert run_cli("receive", "demo", "sent.cf32", "in", "--overwrite").exit_code == 0
    assert Path("in").read_bytes() == DATA


def test_send_needs_no_tensorflow(sent, stored_run):
    store_log(stored_run)  # which is read for the depth
    command = [sys.executable, "-X", "importtime", "-m", "e2e_keras", "send", "demo", "in", "-"]
    result = subprocess.run([*command, *RATE], capture_output=True, check=True)
    assert result.stdout == sent.tobytes() and b" tensorflow\n" not in result.stderr


def test_a_server_does_the_coding(sent, stored_run, transceiver):
    from e2e_keras.serving.config import watch_directory
    from e2e_keras.serving.server import Server

    export(transceiver, stored_run.export_directory)
    Path("runs").rename("elsewhere")
    iq.write("received.cf32", 500j * apply_rayleigh(sent))
    with Server(watch_directory(Path("saved_models")), port=0) as server:
        served = ("--server", server.address)
        assert "give --rate" in run_cli("send", "demo", "in", "-", *served).stderr
        assert run_cli("send", "demo", "in", "-", *RATE, *served).stdout_bytes == sent.tobytes()
        assert run_cli("receive", "demo", "received.cf32", "-", *served).stdout_bytes == DATA
        iq.write("cut.cf32", sent[: len(sent) // 2])
        advice = run_cli(
            "receive", "demo", "cut.cf32", "out", *served, "--model-version", "1"
        ).stderr
        assert f"send demo --server {server.address} --model-version 1 FILE" in advice


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_temporary_directory_is_reported(stored_run, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: Path("/dev/full").open("r+b"))  # noqa: SIM115
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: SimpleNamespace(free=0))
    result = run_cli("send", "demo", "-", "out.cf32", *RATE, input=b"short")
    assert result.exit_code == 1 and "is full; set TMPDIR" in result.stderr


def test_a_file_arrives_through_gnu_radio(sent):
    if not flowgraph.is_gnu_radio_installed():
        pytest.skip("needs GNU Radio")
    options = [
        "--snr-db",
        "5",
        "--frequency-offset",
        "1e-4",
        "--play",
        "sent.cf32",
        "received.cf32",
    ]
    subprocess.run([flowgraph.PYTHON, flowgraph.EXAMPLE, *options], check=True)
    assert run_cli("receive", "demo", "received.cf32", "-").stdout_bytes == DATA
