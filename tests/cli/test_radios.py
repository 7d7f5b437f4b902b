"""Train through a waveform, then send and receive files."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner
from scipy import signal

import e2e_keras
from benchmarks import flowgraph, links, stream_links
from e2e_keras import iq
from e2e_keras.channels.open import open_link
from e2e_keras.cli import main
from e2e_keras.schemes.single_carrier.training import tuning
from e2e_keras.serving.config import watch_directory
from e2e_keras.serving.server import Server
from examples import radios

DATA = np.random.default_rng(0).bytes(40_000)
LINK = "examples.radios:link"
pytestmark = pytest.mark.long


def run_cli(line, **options):
    return CliRunner().invoke(main, shlex.split(line), catch_exceptions=False, **options)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A directory with the run "radios", its export, the file `in` and its recording."""
    directory = tmp_path_factory.mktemp("radios")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr(tuning, "LOOP_UPDATE_COUNT", 30)
        shape = "--samples-per-symbol 4 --bits 4 --uses 1 --pilots 0 --frame 256 --snr-db 14"
        shape += " --budget 512"
        assert not run_cli(f"train --name radios --channel {LINK} {shape} --no-evaluate").exit_code
        Path("in").write_bytes(DATA)
        assert not run_cli("send radios in sent.cf32").exit_code
    return directory


@pytest.fixture
def sent(trained, workdir):
    shutil.copytree(trained, workdir, dirs_exist_ok=True, ignore=shutil.ignore_patterns("blocks"))
    return iq.read("sent.cf32")


def record_samples(samples, snr_db=14):
    received = radios.simulate_radios(samples, snr_db, np.random.default_rng(1))
    iq.write("received.cf32", received, overwrite=True)


def test_a_file_arrives_and_the_link_is_described(sent):
    record_samples(sent)
    result = run_cli("receive radios received.cf32 -")
    assert result.stdout_bytes == DATA
    goodput = 8 * len(DATA) / (len(sent) / 4)
    assert goodput > 2.4 and f"goodput of {goodput:.3f}" in result.stderr
    match = re.search(r"SNR (\S+) dB, carrier offset .* ppm; a margin of (\S+) bit", result.stderr)
    assert 11.5 < float(match[1]) < 14 and 0 < float(match[2]) < 1


def test_wav_and_sigmf_carry_the_sample_rate(sent):
    for name in ("a.wav", "a.sigmf-meta", "a.ci8"):
        run_cli(f"send radios in {name} --sample-rate 2.4e6")
        assert run_cli(f"receive radios {name} -").stdout_bytes == DATA
    assert soundfile.info("a.wav").samplerate == 2_400_000
    assert json.loads(Path("a.sigmf-meta").read_text())["global"]["core:sample_rate"] == 2.4e6


def test_a_server_provides_its_models_waveform(sent):
    record_samples(sent)
    Path("runs").rename("elsewhere")
    with Server(watch_directory(Path("saved_models")), port=0) as server:
        served = f"--server {server.address}"
        assert run_cli(f"receive radios received.cf32 - {served}").stdout_bytes == DATA
        piped = run_cli(f"send radios - - --rate 0.5 {served}", input=b"short").stdout_bytes
        assert run_cli(f"receive radios - - {served}", input=piped).stdout_bytes == b"short"


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: signal.resample_poly(x, 1, 2),  # filtered, since aliased noise would cost 3 dB
        lambda x: x * np.exp(0.4j * np.arange(len(x))),
        lambda x: np.delete(x, np.s_[100_000:100_004]),
        lambda x: np.where(abs(np.arange(len(x)) / len(x) - 0.4) < 0.01, np.nan, x),
    ],
    ids=["sample rate", "carrier", "dropped samples", "NaN"],
)
def test_a_learned_receiver_recovers_a_damaged_recording(sent, damage):
    damage(radios.simulate_radios(sent, 14, np.random.default_rng(1))).astype("c8").tofile("a.cf32")
    assert run_cli("receive radios a.cf32 -").stdout_bytes == DATA


@pytest.mark.parametrize(
    ("fault", "snr_db", "cause"),
    [
        (lambda x: x[::2], 14, "there are 2 samples per symbol, and the model needs 4"),
        (lambda x: x * np.exp(0.4j * np.arange(len(x))), 14, "carrier offset is about"),
        (lambda x: x, 6, "too weak: its SNR is"),
        (lambda x: x, -30, "too weak"),
    ],
)
def test_a_bad_stream_is_diagnosed(sent, fault, snr_db, cause):
    record_samples(fault(sent), snr_db)
    result = run_cli("receive radios - out", input=Path("received.cf32").read_bytes())
    assert result.exit_code == 1 and cause in result.stderr.splitlines()[-1]
    assert "another model" not in result.stderr and not Path("out").exists()


def test_the_evaluation_charges_the_waveform_and_the_report_shows_the_signal(sent, monkeypatch):
    monkeypatch.setattr(tuning, "LOOP_UPDATE_COUNT", 10)
    modem = e2e_keras.load("radios")
    result = modem.evaluate(40, channel=LINK, baselines=False, blocks=128)
    assert 3.5 < result.points[0].gmi <= 4 / (1 + 1 / 64 + 1 / 48) + 1e-3
    (page,) = Path("runs/radios").rglob("report.html")
    assert "pectrum" in page.read_text("utf-8")


def test_frames_without_a_waveform_carry_files_too(frame_run, workdir):
    shutil.copytree(frame_run.folder, "runs/frames", ignore=shutil.ignore_patterns("blocks"))
    samples = np.frombuffer(run_cli("send frames - -", input=DATA).stdout_bytes, np.complex64)
    received = stream_links.ringing(np.pad(samples, 500)[None], 8, np.random.default_rng(0))
    iq.write("received.cf32", 0.01j * received)
    assert run_cli("receive frames received.cf32 -").stdout_bytes == DATA


def test_short_blocks_take_a_waveform_too(workdir):
    shape = "--samples-per-symbol 4 --bits 4 --uses 2 --pilots 0 --snr-db 14 --budget 8192"
    assert not run_cli(f"train --name short --channel {LINK} {shape} --no-evaluate").exit_code
    record_samples(
        np.frombuffer(run_cli("send short - -", input=DATA[:9000]).stdout_bytes, np.complex64)
    )
    assert run_cli("receive short received.cf32 -").stdout_bytes == DATA[:9000]


@pytest.mark.skipif(not flowgraph.is_gnu_radio_installed(), reason="needs GNU Radio")
def test_gnu_radio_carries_bursts_and_a_file_with_both_offsets(sent):
    options = ["--samples-per-symbol", "4", "--snr-db", "14"]
    command = [
        flowgraph.PYTHON,
        flowgraph.EXAMPLE,
        *options,
        "--play",
        "sent.cf32",
        "received.cf32",
    ]
    subprocess.run(command, check=True)
    result = run_cli("receive radios received.cf32 -")
    assert result.stdout_bytes == DATA and "carrier offset +0.300%" in result.stderr

    blocks = links.draw_gaussian(np.random.default_rng(0), 200, 256).astype(np.complex64)
    settings = e2e_keras.load("radios").run.settings
    with (
        flowgraph.start_flowgraph(*options) as channel,
        open_link(channel, settings=settings) as link,
    ):
        error = np.var(link.transmit_checked(blocks, 14, (1, 2)) - blocks)
        assert abs(link.get_sync_statistics()["clock_ppm"]) == pytest.approx(50, abs=5)
    assert -10 * np.log10(error) == pytest.approx(14, abs=0.5)
