"""The run directory, driven through `train` with a trainer that takes milliseconds."""

import errno
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import e2e_keras
from e2e_keras import experiment
from e2e_keras.backend import keras, tf
from e2e_keras.channels.metered import MeteredLink
from e2e_keras.cli import main
from e2e_keras.core import files
from e2e_keras.core.gaussian import Gaussians
from e2e_keras.core.units import to_iq
from e2e_keras.errors import LinkError, UserError
from e2e_keras.evaluation.evaluator import BaselineSet
from e2e_keras.models.codebook import compute_codebook, draw_random_symbols
from e2e_keras.models.pair import ModemNetworks
from e2e_keras.runs.directory import Run, check_name
from e2e_keras.runs.selection import open_run_for_training
from e2e_keras.schemes.block import BlockScheme
from e2e_keras.schemes.block.evaluation.baselines import TrainedBaselineBuilder
from e2e_keras.schemes.block.networks.receiver import Scaling, build_matched_receiver
from e2e_keras.schemes.block.networks.transmitter import build_transmitter
from e2e_keras.settings import Settings
from e2e_keras.training import driver
from e2e_keras.training.sender import TrainingSender
from e2e_keras.training.trainer import Progress, Trainer, TrainingResult

SMALL = ["--bits", "2", "--uses", "2", "--pilots", "0", "--no-evaluate"]
LINK = """
import os, pathlib, signal

def link(x, rng):
    with open("sent.txt", "a") as log:
        print(len(x), file=log)
    calls = len(pathlib.Path("sent.txt").read_text().split())
    fault = pathlib.Path(f"fault-{calls}").exists() and pathlib.Path(f"fault-{calls}").read_text()
    if fault == "raise":
        raise RuntimeError("cable fell out")
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "ctrl-c":
        os.kill(os.getpid(), signal.SIGINT)
    noise = rng.standard_normal(x.shape) + 1j * rng.standard_normal(x.shape)
    return x + 0.3 * noise + (float("nan") if fault == "nan" else 0)
"""


class DriftTrainer(Trainer):
    """Its codebook follows what the link returns, so a lost or repeated round changes the model."""

    def __init__(self, settings, link, init_networks=None, journal_directory=None):
        self.settings, self.metered_link = settings, MeteredLink(link)
        self.sender = TrainingSender(self.metered_link, settings, journal_directory)
        self.symbols = draw_random_symbols(settings, "drift")
        if init_networks:
            self.symbols = compute_codebook(init_networks.transmitter, settings.bits)

    @property
    def step(self):
        return self.metered_link.blocks_sent // len(self.symbols)

    @property
    def is_finished(self):
        return self.step == 3

    @property
    def networks(self):
        transmitter = build_transmitter(self.settings, self.symbols)
        mean = to_iq(compute_codebook(transmitter, self.settings.bits)).reshape(
            len(self.symbols), -1
        )
        gaussians = Gaussians(mean, 0 * mean[:, None], np.full_like(mean, 0.1))
        return ModemNetworks(transmitter, build_matched_receiver(gaussians, Scaling()))

    def run_round(self):
        self.symbols = 0.99 * self.symbols + 0.01 * self.sender.exchange_blocks(self.symbols)[1]
        scalars = {"reward": -1 / self.step, "losses/actor": 1.0}
        return Progress(self.step / 3, self.step, self.metered_link.blocks_sent, 0.5, scalars)

    def get_state(self):
        return {"symbols": self.symbols, "sent": np.array(self.metered_link.blocks_sent)}

    def set_state(self, state):
        self.symbols, self.metered_link.blocks_sent = state["symbols"], int(state["sent"])

    def get_result(self):
        codebook = compute_codebook(self.networks.transmitter, self.settings.bits)
        return TrainingResult(codebook, codebook, remarks=["It only drifted."])


@pytest.fixture
def drift(workdir, monkeypatch):
    """Runs use `DriftTrainer`. Call the fixture to choose another trainer."""

    def install_trainer(trainer_type):
        monkeypatch.setattr(BlockScheme, "build_trainer", staticmethod(trainer_type))

    install_trainer(DriftTrainer)
    monkeypatch.setattr(driver, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(driver, "CHECKPOINT_SHARE", np.inf)
    Path("link.py").write_text(LINK)
    return install_trainer


def run_train(*arguments, exit_code=0):
    result = CliRunner().invoke(main, ["train", *arguments], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def train_small(*arguments, **expected):
    return run_train(*SMALL, "--channel", "link.py:link", *arguments, **expected)


def list_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


def count_link_calls():
    return len(Path("sent.txt").read_text().split())


def test_a_kill_before_any_rename_resumes_to_the_same_model_and_one_export(
    drift, workdir, tmp_path_factory, monkeypatch
):
    snapshots = []

    def wrap_rename(rename):
        def copy_then_rename(source, target):
            if ".partial-" not in str(target):
                snapshots.append(tmp_path_factory.mktemp("killed"))
                shutil.copytree(workdir, snapshots[-1], dirs_exist_ok=True)
            return rename(source, target)

        return copy_then_rename

    with monkeypatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(Path, name, wrap_rename(getattr(Path, name)))
        train_small()
    unbroken = Run.open("run-1")
    codebook, steps = unbroken.read_codebook(), [entry["step"] for entry in unbroken.read_history()]

    assert len(snapshots) > 10
    for snapshot in snapshots:
        monkeypatch.chdir(snapshot)
        train_small("--resume")
        run = Run.open("run-1")
        np.testing.assert_array_equal(run.read_codebook(), codebook)
        assert [entry["step"] for entry in run.read_history()] == steps
        assert list_names("saved_models/run-1") == ["1"]
        assert not list(run.folder.rglob(".partial-*"))


@pytest.mark.long
def test_the_default_trainer_survives_kill_9_and_keeps_to_its_budget(workdir):
    Path("link.py").write_text(LINK)
    options = [*SMALL, "--channel", "link.py:link", "--budget", "2048"]
    run_train(*options, "--name", "unbroken")
    sent = [int(count) for count in Path("sent.txt").read_text().split()]
    assert sum(sent) == Run.open("unbroken").read_history()[-1]["blocks_sent"] <= 2048

    Path("sent.txt").unlink()
    Path(f"fault-{len(sent)}").write_text("kill")
    killed = subprocess.run([sys.executable, "-m", "e2e_keras", "train", *options])
    assert killed.returncode == -signal.SIGKILL
    assert "Resuming" in run_train(*options, "--resume").stderr
    assert count_link_calls() == len(sent) + 1
    unbroken, resumed = experiment.load("unbroken"), experiment.load("run-1")
    np.testing.assert_array_equal(resumed.codebook, unbroken.codebook)
    np.testing.assert_equal(resumed.receiver.get_weights(), unbroken.receiver.get_weights())


@pytest.mark.parametrize(
    ("fault", "message", "exit_code"),
    [("raise", "cable fell out", 1), ("nan", "NaN", 1), ("ctrl-c", "Stopped", 130)],
)
def test_a_stopped_run_keeps_its_checkpoint_and_says_how_to_go_on(drift, fault, message, exit_code):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    Path("fault-3").write_text(fault)
    stopped = train_small("--name", "a", exit_code=exit_code)
    assert message in stopped.stderr and "--resume" in stopped.stderr
    assert list_names("runs/a/checkpoints") == ["00000001.npz", "00000002.npz"]
    with pytest.raises(UserError, match="has not finished"):
        e2e_keras.load("a")


def test_damaged_checkpoints_cost_no_blocks_and_change_nothing(drift):
    train_small("--name", "unbroken")
    Path("fault-6").write_text("raise")
    train_small("--name", "a", exit_code=1)
    older, newer = sorted(Path("runs/a/checkpoints").iterdir())
    newer.write_bytes(newer.read_bytes()[:100])
    flipped = bytearray(older.read_bytes())
    flipped[200] ^= 1
    older.write_bytes(flipped)

    assert train_small("--name", "a", "--resume").stderr.count("is damaged") == 2
    assert count_link_calls() == 7
    np.testing.assert_array_equal(
        Run.open("a").read_codebook(), Run.open("unbroken").read_codebook()
    )


def test_divergence_never_displaces_a_good_checkpoint(drift):
    class DivergingTrainer(DriftTrainer):
        def run_round(self):
            progress = super().run_round()
            self.symbols *= np.nan if self.step == 2 else 1
            return progress

    drift(DivergingTrainer)
    assert "diverged" in train_small(exit_code=1).stderr
    assert list_names("runs/run-1/checkpoints") == ["00000001.npz"]


def test_a_full_disk_is_one_line_and_loses_nothing(drift, monkeypatch):
    def raise_disk_full(descriptor):
        if Path("runs/run-1/checkpoints/00000001.npz").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        assert "No space left" in train_small(exit_code=1).stderr.splitlines()[-1]
    assert "after 1 updates" in train_small("--resume").stderr


def test_runs_are_never_overwritten_or_resumed_differently(drift):
    train_small()
    train_small()
    assert list_names("runs") == ["run-1", "run-2"]
    assert "already exists" in train_small("--name", "run-1", exit_code=1).stderr
    changed = train_small("--name", "run-1", "--resume", "--seed", "4", exit_code=1)
    assert "seed 0, not 4" in changed.stderr
    assert "--channel" in run_train("--name", "run-1", "--resume", exit_code=1).stderr
    with Run.open("run-1").acquire_lock():
        assert "in use" in train_small("--name", "run-1", "--resume", exit_code=1).stderr
    train_small("--name", "run-1", "--resume")
    assert count_link_calls() == 6 and list_names("saved_models/run-1") == ["1"]


def test_a_run_that_could_not_start_leaves_its_name_free(drift):
    assert "no file" in run_train("--name", "a", "--channel", "typo.py:f", exit_code=1).stderr
    assert "cap is 5" in run_train("--name", "a", "--max-blocks", "5", exit_code=1).stderr
    assert "--trainer alternating" in run_train("--networks", "ours", exit_code=1).stderr
    assert list_names("runs") == []


def test_init_starts_from_the_earlier_pair_and_takes_its_shape(drift):
    train_small("--name", "old", "--seed", "1")
    run_train("--name", "new", "--init", "old", "--channel", "link.py:link", "--no-evaluate")
    np.testing.assert_allclose(
        Run.open("new").read_codebook(), Run.open("old").read_codebook(), atol=0.05
    )
    assert "bits 2, not 3" in run_train("--init", "old", "--bits", "3", exit_code=1).stderr


def test_a_command_with_the_path_of_its_init_run_can_be_repeated(drift):
    train_small("--name", "old")
    for path in ("runs/old/", "runs/old/", "./runs/old", "old"):
        train_small("--name", "new", "--init", path, "--resume")
    assert Run.open("new").settings.init == "old" and count_link_calls() == 6


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, (4, 0.5)), ({"roll_off": 0.2}, (4, 0.2)), ({"samples_per_symbol": 1}, (1, 0.35))],
)
def test_init_inherits_a_waveform_whose_options_may_change(workdir, given, expected):
    Run.create("old", Settings(samples_per_symbol=4, roll_off=0.5)).save_training_record(
        None, [], []
    )
    with open_run_for_training("new", {"init": "old", **given}, resume=False, log=print) as run:
        assert (run.settings.samples_per_symbol, run.settings.roll_off) == expected


def test_locking_a_run_spares_the_files_that_an_evaluation_is_writing(stored_run):
    path = stored_run.folder / "evaluations/1/report.html"
    with files.write_atomically(path) as draft:
        draft.write_text("report")
        with stored_run.acquire_lock():
            pass
    assert path.read_text() == "report"


def test_the_summary_the_settings_file_and_tensorboard(drift):
    Path("job.toml").write_text('name = "my run"\nchannel = "awgn"\nbits = 3\nuses = 2\npilots = 0')
    result = run_train(
        "--config", "job.toml", "--bits", "2", "--snr-db", "4", "--max-blocks", "50000"
    )
    run = Run.open("my run")
    assert run.settings == Settings(channel="awgn", bits=2, uses=2, pilots=0, snr_db=4)
    assert run.read_versions()["numpy"] == np.__version__

    found = json.loads((run.folder / "evaluation.json").read_text())
    lines = result.stdout.splitlines()
    assert lines[-1] == found["verdict"]["sentence"]
    assert "Eb/N0 4.0 dB" in result.stdout and "It only drifted." in lines
    assert ["evaluate", "my run"] in [shlex.split(line)[-2:] for line in lines if "'my" in line]
    assert "will send at most" in result.stderr and found["blocks_sent"] <= 50_000
    assert "\x1b" not in result.output

    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [tf.make_ndarray(event.tensor_proto) for event in events.Tensors("reward")][:2] == [
        -1,
        -0.5,
    ]
    assert [event.step for event in events.Tensors("bler/by_blocks_sent")] == [4, 8, 12]
    assert events.Tensors("constellation")[0].tensor_proto.string_val[2].startswith(b"\x89PNG")
    assert b"channel = awgn" in events.Tensors("settings")[0].tensor_proto.string_val[0]


def test_python_api(drift):
    def link(x, snr_db, rng):
        return x + 10 ** (-snr_db / 20) * rng.standard_normal(x.shape)

    modem = e2e_keras.train(channel=link, name="a", bits=2, uses=4, pilots=0, evaluate=False)
    assert modem.decode(modem.encode([3, 0, 2])).tolist() == [3, 0, 2]
    noisy, quiet = modem.evaluate([-10, 30], blocks=1000, baselines=False).points
    assert noisy.errors > 200 and quiet.errors == 0
    assert modem.evaluation.points == [noisy, quiet]
    assert modem.export().samefile("saved_models/a/2")
    assert modem.export(format="npz").samefile("exports/a/npz")

    loaded = e2e_keras.load("a")
    with pytest.raises(UserError, match="give the link again"):
        loaded.evaluate()
    with pytest.raises(LinkError):
        loaded.evaluate(channel=lambda x: x[:1], baselines=False)
    with pytest.raises(UserError, match="did you mean snr_db"):
        e2e_keras.train(snr=3)


def test_two_closures_are_not_taken_for_one_link(drift):
    def build_noisy_link(deviation):
        return lambda x, rng: x + deviation * rng.standard_normal(x.shape)

    @dataclass
    class Gains:
        gains: np.ndarray

        def __call__(self, x):
            return self.gains * x

    shape = {"bits": 2, "uses": 4, "pilots": 0, "evaluate": False, "resume": True}
    modem = e2e_keras.train(build_noisy_link(0.1), **shape)
    with pytest.raises(UserError, match="pass name='run-1'"):
        e2e_keras.train(build_noisy_link(2), **shape)
    assert e2e_keras.train(build_noisy_link(0.1), name="run-1", **shape).run == modem.run
    modem.evaluate(channel=build_noisy_link(2), blocks=1000, baselines=False)
    e2e_keras.load("run-1").evaluate(channel=build_noisy_link(2), blocks=1000, baselines=False)
    assert modem.evaluation is None
    modem.evaluate(blocks=1000, baselines=False)
    assert modem.evaluation.point.errors == 0
    modem = e2e_keras.train(Gains(np.ones(4)), **shape)
    modem.evaluate(channel=Gains(-np.ones(4)), blocks=1000, baselines=False)
    assert modem.evaluation is None


@pytest.mark.parametrize("trainer", ["alternating", "ddpg-paper"])
def test_a_dead_link_leaves_no_run(workdir, trainer):
    with pytest.raises(LinkError, match="same output for every block"):
        e2e_keras.train(lambda x: 0 * x, trainer=trainer)
    assert not list(workdir.glob("*/*"))


@pytest.mark.parametrize(
    "name", ["", ".", "..", "a/b", "../a", "a\\b", "-a", "[red]a", "<b>", "a\n", "a ", "a" * 300]
)
def test_a_name_that_is_no_safe_directory_is_refused(name):
    with pytest.raises(UserError, match="name"):
        check_name(name)


@pytest.mark.parametrize("file", ["run.json", "receiver.keras"])
def test_a_damaged_file_is_named(stored_run, file):
    (stored_run.folder / file).write_text("[1")
    with pytest.raises(UserError, match=f"{file} is .*damaged"):
        experiment.load("demo")


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("codebook.npy", lambda content: content[:-1] + bytes([content[-1] ^ 64])),
        ("training.json", lambda content: content.replace(b"blocks_sent", b"blocks_sant")),
        ("training.json", lambda content: b'{"history": null, "remarks": null}'),
    ],
)
def test_damage_is_found_before_anything_is_sent_and_can_be_repaired(drift, file, damage):
    train_small("--name", "a")
    run, calls = Run.open("a"), count_link_calls()
    codebook, path = run.read_codebook(), run.folder / file
    path.write_bytes(damage(path.read_bytes()))
    for command in ["encode a 1", "send a link.py -", "evaluate a --channel link.py:link"]:
        result = CliRunner().invoke(main, command, catch_exceptions=False)
        assert f"{file} is" in result.stderr and "delete the run's training.json" in result.stderr
    (run.folder / "training.json").unlink()
    (run.folder / "export.json").write_text("{")
    train_small("--name", "a", "--resume")
    np.testing.assert_array_equal(run.read_codebook(), codebook)
    assert count_link_calls() == calls


def test_a_model_file_runs_no_code(stored_run):
    layer = keras.layers.Lambda(lambda iq: __import__("pathlib").Path("ran").touch() or iq, (9, 2))
    keras.Sequential([keras.Input((9, 2)), layer]).save(stored_run.folder / "receiver.keras")
    Path("ran").unlink(missing_ok=True)
    with pytest.raises(UserError, match="Lambda"):
        experiment.load("demo")
    assert not Path("ran").exists()


def test_running_out_of_memory_is_one_line(drift):
    drift(lambda *arguments: np.empty(2**60, np.uint8))
    assert train_small(exit_code=1).stderr.startswith("Error: out of memory")


def test_a_newer_format_is_refused(stored_run):
    (stored_run.folder / "run.json").write_text('{"format": 3}')
    with pytest.raises(UserError, match="format 3"):
        Run.open("runs/demo/")


def test_help_and_option_errors_do_not_import_tensorflow(workdir):
    script = """
import sys
from click.testing import CliRunner
from e2e_keras.cli import COMMANDS, main

runner = CliRunner(catch_exceptions=False)
for command in ["", *COMMANDS]:
    assert runner.invoke(main, f"{command} --help").exit_code == 0, command
for bad in ["--bits 13", "--snr-db x", "--name a/b", "--init none", "--timeout nan", "--channel x"]:
    assert "Error" in runner.invoke(main, f"train {bad}").stderr, bad
assert not {"tensorflow", "keras"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_resuming_measures_the_link_as_it_is_now(drift, monkeypatch):
    monkeypatch.setattr(TrainedBaselineBuilder, "build_baselines", lambda *_: BaselineSet([], []))
    Path("own.py").write_text(
        "import pathlib\n"
        "def link(x, rng):\n"
        "    gain = float(pathlib.Path('gain').read_text())\n"
        "    return gain * x + 0.01 * rng.standard_normal(x.shape)\n"
    )
    options = {"name": "a", "bits": 2, "uses": 4, "pilots": 0, "budget": 512, "max_blocks": 20_000}
    Path("gain").write_text("1")
    assert e2e_keras.train("own.py:link", **options).evaluation.point.errors == 0
    Path("gain").write_text("-1")
    assert e2e_keras.train("own.py:link", resume=True, **options).evaluation.point.bler == 1
    output = run_train(
        "--name", "a", "--channel", "own.py:link", "--resume", "--max-blocks", "20000"
    )
    assert "is 1.00" in output.stdout and "evaluations/2/report.html" in output.stdout
