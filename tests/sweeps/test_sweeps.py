import csv
import json
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from synthetic_points import build_point

from e2e_keras.channels.external.function import FunctionLink
from e2e_keras.cli import main
from e2e_keras.errors import UserError
from e2e_keras.settings import Settings
from e2e_keras.sweeps import pool, summary, worker
from e2e_keras.sweeps.fingerprint import FingerprintSpec, has_level_change, measure_fingerprint
from e2e_keras.sweeps.grid import read_grid
from e2e_keras.sweeps.job import Job, JobPayload, JobResult, is_built_in
from e2e_keras.sweeps.runner import run_jobs
from e2e_keras.sweeps.storage import load_result

distributed = pytest.importorskip("distributed")

LINKS = """
import os, pathlib

def noisy(x, snr_db, rng):
    try:
        pathlib.Path(os.environ["KILL_FLAG"]).unlink()
        os._exit(1)
    except (KeyError, FileNotFoundError):
        return x + 10 ** (-snr_db / 20) * rng.standard_normal(x.shape)

def broken(x):
    raise RuntimeError("no radio")
"""
GRID = """
channel = ["links.py:noisy", "links.py:broken"]
shape = {bits = 2, uses = 2, pilots = 0}
trainer = "alternating"
networks = "ours"
budget = 8000
seed = [0, 1]

[evaluate]
snr_db = [0, 5]
max_blocks = 2000
"""


def build_job(settings):
    return Job(settings, (10.0,), 2000, 0.05)


def parse_grid(text):
    Path("grid.toml").write_text(text)
    return read_grid(Path("grid.toml"))


def read_csv(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def scheduler(tmp_path_factory, monkeypatch):
    """A scheduler on loopback, and two worker processes that start in empty directories."""
    kill_flag = tmp_path_factory.mktemp("kill_flag") / "kill_flag"
    kill_flag.touch()
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with ExitStack() as stack, monkeypatch.context() as patch:
        cluster = stack.enter_context(distributed.LocalCluster(n_workers=0, **options))
        patch.setenv("KILL_FLAG", str(kill_flag))
        command = [sys.executable, "-m", "dask", "worker", cluster.scheduler_address]
        command += ["--nthreads=1", "--no-nanny", "--no-dashboard", "--host=127.0.0.1"]
        command += ["--dashboard-address=127.0.0.1:0"]
        workers = [subprocess.Popen(command, cwd=tmp_path_factory.mktemp("w")) for _ in range(2)]
        patch.undo()
        for process in workers:
            stack.callback(process.wait)
            stack.callback(process.kill)
        cluster.wait_for_workers(2, timeout=120)
        yield cluster.scheduler_address, workers


@pytest.mark.long
def test_a_cluster_that_loses_a_worker_gives_what_one_process_gives(stored_run, scheduler):
    address, workers = scheduler
    Path("links.py").write_text(LINKS)
    Path("remote.toml").write_text(GRID)
    Path("local.toml").write_text(GRID)

    remote = CliRunner().invoke(main, ["sweep", "remote.toml", "--scheduler", address])
    assert remote.exit_code == 1 and "2 of 4 runs failed" in remote.stderr, remote.output
    assert remote.stderr.count("no radio") == 2
    assert sorted(process.poll() is None for process in workers) == [False, True]
    rows = read_csv("sweeps/remote/results.csv")
    assert [(row["snr_db"], row["seeds"]) for row in rows] == [("0.0", "2"), ("5.0", "2")]
    assert float(rows[0]["bler_best"]) < float(rows[0]["bler_mean"]) < float(rows[0]["bler_worst"])
    assert Path("sweeps/remote/results.png").read_bytes().startswith(b"\x89PNG")

    CliRunner().invoke(main, ["sweep", "local.toml", "--workers", "1"])
    local_rows = read_csv("sweeps/local/results.csv")
    assert [row | {"seconds": 0} for row in local_rows] == [row | {"seconds": 0} for row in rows]

    evaluate = ["evaluate", "demo", "--snr-db=10", "--blocks=300000", "--no-baselines", "--json"]
    local = CliRunner().invoke(main, evaluate)
    distributed_result = CliRunner().invoke(main, [*evaluate, "--scheduler", address])
    assert json.loads(distributed_result.stdout) == json.loads(local.stdout)

    Path("remote.toml").write_text(GRID.replace(', "links.py:broken"', ""))
    workers[0].kill(), workers[1].kill()
    repeated = CliRunner().invoke(main, ["sweep", "remote.toml", "--scheduler", address])
    assert repeated.exit_code == 0 and "2 of 2 runs are done" in repeated.stderr
    assert read_csv("sweeps/remote/results.csv") == rows


def test_a_grid_is_every_combination_once(workdir):
    jobs = parse_grid(
        'seed = [0, 1, 1]\nsnr-db = [10, "0:20"]\nshape = [{bits = 4, uses = 7}, {uses = 16}]'
    )
    assert len(jobs) == 8
    assert jobs[1] == Job(Settings(bits=4, uses=7, seed=1), (10,), 1_000_000, 0.05)
    assert jobs[-1] == Job(Settings(uses=16, snr_db=(0, 20), seed=1), (0, 20), 1_000_000, 0.05)
    mixed = parse_grid('trainer = ["ddpg", "alternating"]\nnetworks = ["published", "ours"]')
    assert [job.settings.trainer for job in mixed] == ["ddpg", "alternating", "alternating"]


@pytest.mark.parametrize("command", [["sweep", "grid.toml"], ["reproduce"]])
def test_a_cluster_has_its_own_workers(workdir, command):
    parse_grid("seed = 1")
    result = CliRunner().invoke(main, [*command, "--workers=2", "--scheduler=not an address"])
    assert "not both" in result.stderr and not Path("sweeps").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seeds = [1, 2]", "did you mean seed"),
        ("seed = []", "no values"),
        ("bits = [4, 40]", "bits must be"),
        ("bits = 4\nshape = [{bits = 2}]", "either in shape"),
        ("shape = [[8, 8]]", "must be a table"),
        ("seed = 1\n[evaluate]\nsnr = 3", "did you mean snr_db"),
        ("seed = 1\n[evaluate]\nprecision = 5", "precision must be"),
        ("", "no settings"),
        ('networks = "ours"', "alternating trainer"),
        (f"seed = {list(range(999))}\npilots = {list(range(999))}", "at most 10,000 runs"),
    ],
    ids=range(10),
)
def test_a_bad_grid_is_refused(workdir, text, message):
    with pytest.raises(UserError, match=message):
        parse_grid(text)


def test_no_errors_is_shown_as_a_bound_and_names_stay_text(workdir, capsys):
    point = build_point(None, 0.0, 0.0, 0.003)
    job = build_job(Settings(channel="=[red]$\\x$.py:f"))
    groups = summary.group_results(
        [JobResult(job, "a", [{"blocks_sent": 5, "seconds": 1}], [point])]
    )
    summary.print_table(groups, ["channel"])
    output = capsys.readouterr().out
    assert output.count("< 0.003") == 3 and job.settings.channel in output
    [record] = read_csv(summary.write_summary(workdir, groups, ["channel"])[0])
    assert record["channel"].startswith("'=") and record["bler_below"] == "0.003"


def test_restarting_a_worker_repeats_no_task(tmp_path, monkeypatch):
    log = tmp_path / "started"

    def log_task(name):
        with log.open("a") as file:
            print(name, file=file)
        return os.getpid()

    def submit_and_retain(*arguments, **options):
        """Futures outlive a long task, in the reference cycles of each wait that timed out."""
        futures.append(submit(*arguments, **options))
        return futures[-1]

    futures, submit, names = [], distributed.Client.submit, list("abcde")
    monkeypatch.setattr(distributed.Client, "submit", submit_and_retain)
    monkeypatch.setattr(pool, "MAX_TASKS_PER_WORKER", 3)
    with pool.WorkerPool(None, 1) as workers:
        results = list(workers.run_tasks("Test", names, lambda name: partial(log_task, name)))
    assert log.read_text().split() == names
    assert len({process_id for _, process_id, _ in results}) == 2


REPORTING_LINK = """
import os
raise OSError(" ".join(os.environ[key] for key in {keys}))
"""


def test_a_link_gets_one_thread_and_reserves_no_gpu_memory(workdir, monkeypatch):
    expected = {"OMP_NUM_THREADS": "1", "TF_NUM_INTRAOP_THREADS": "1"}
    expected |= {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    for key in expected:
        monkeypatch.delenv(key, raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    Path("link.py").write_text(REPORTING_LINK.format(keys=list(expected)))
    with pytest.raises(UserError, match=" ".join(expected.values())):
        worker.measure_job_fingerprint(JobPayload.from_job(build_job(Settings("link.py:link"))))
    assert [os.environ.get(key) for key in expected] == ["3", None, None, None]


@pytest.mark.parametrize("path", ["C:\\links\\radio.py", "/links/radio.py"])
def test_a_link_file_from_another_system_keeps_its_name(path):
    payload = JobPayload(build_job(Settings(f"{path}:link")), path, b"raise OSError(__file__)")
    with pytest.raises(UserError, match=r"\(radio\.py, line 1\)"):
        worker.measure_job_fingerprint(payload)


@pytest.mark.parametrize("name", ["absent.py", "~nobody-at-all/link.py"])
def test_a_missing_link_file_is_named(tmp_path, name):
    with pytest.raises(UserError, match=f"no file {name}"):
        run_jobs([build_job(Settings(channel=f"{name}:link"))], tmp_path)


@pytest.mark.parametrize("points", ["[", "[]", "3", "[3]", "[{}]"])
def test_a_damaged_result_fails_its_run(stored_run, points):
    (stored_run.folder / "points.json").write_text(f'{{"points": {points}}}')
    result = load_result(build_job(Settings()), stored_run.folder / "points.json")
    assert "points.json is damaged" in result.error and "to run it again" in result.error


ROTATING_LINK = """
import numpy as np
from rotating_angle import DEGREES

def link(x, snr_db, rng):
    noise = {generator}.standard_normal((*x.shape, 2)) @ [1, 1j] * 10 ** (-snr_db / 20) / 2**0.5
    return x * np.exp(1j * np.radians(DEGREES)) + noise
"""


@pytest.fixture
def sweep(workdir, monkeypatch, capsys):
    """Sweeps on one long-lived worker in this process. Training stores QPSK, and is counted."""
    from e2e_keras import experiment
    from e2e_keras.runtime import cluster
    from e2e_keras.transceivers.base import Decisions, Transceiver

    class Qpsk(Transceiver):
        bits, length, received_length, llr = 2, 1, 1, None
        codebook = np.complex64([[1], [1j], [-1], [-1j]])

        def encode(self, messages):
            return self.codebook[messages]

        def decode(self, received):
            return (received @ self.codebook.conj().T).real.argmax(1).astype(np.int32)

        def decide(self, received):
            return Decisions(self.decode(received), np.ones(len(received), np.float32))

    def record_training(run, link):
        trained.append(run.name)
        entry = {"step": 0, "blocks_sent": 0, "seconds": 0.0, "bler": None, "scalars": {}}
        run.save_training_record(Qpsk.codebook, [entry], [])

    def run_sweep(channel, max_blocks=2000):
        trained.clear()
        job = Job(Settings(channel, bits=2, uses=1, pilots=0), (6.0,), max_blocks, 0.05)
        [result] = run_jobs([job], workdir)
        return result, len(trained), capsys.readouterr().err

    trained = []
    monkeypatch.setattr(experiment, "run_training", record_training)
    monkeypatch.setattr(experiment, "load_modem", lambda run: Qpsk())
    monkeypatch.setattr(pool, "MAX_TASKS_PER_WORKER", None)
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(processes=False, protocol="tcp", host="127.0.0.1", **options) as client:
        monkeypatch.setattr(cluster, "connect_client", lambda *_: nullcontext(client))
        yield run_sweep


def set_rotation(degrees):
    path = Path("rotating_angle.py")
    path.write_text(f"DEGREES = {degrees:3}")
    os.utime(path, (1e9 + degrees,) * 2)  # a .pyc file records whole seconds


def test_a_run_is_repeated_when_something_that_its_link_imports_has_changed(sweep):
    Path("rotating.py").write_text(ROTATING_LINK.format(generator="rng"))
    set_rotation(0)
    first, _, _ = sweep("rotating:link")
    repeated, training_count, stderr = sweep("rotating:link")
    assert (repeated, training_count) == (first, 0) and "1 of 1 runs are done already." in stderr

    set_rotation(90)
    rotated, training_count, stderr = sweep("rotating:link")
    assert first.points[0].bler < 0.1 and rotated.points[0].bler > 0.9
    assert (rotated.name, training_count) == (
        f"{first.name}-2",
        1,
    ) and "rotating:link changed" in stderr

    set_rotation(0)
    assert sweep("rotating:link")[:2] == (first, 0)

    stored = Path("runs", first.name, "points.json")
    shutil.rmtree(Path("runs", rotated.name))
    stored.write_text(
        json.dumps({"points": [*map(asdict, first.points)]})
    )  # as release 0.1 wrote it
    assert sweep("rotating:link")[:2] == (first, 0)

    Path("rotating.py").write_text("raise OSError('no radio')")
    failed, _, _ = sweep("rotating:link")
    assert "no radio" in failed.error and not failed.points


RARE_FAULT_LINK = """
from pathlib import Path

def link(x, snr_db, rng):
    global block_count
    block_count += len(x)
    return -x if block_count > int(Path("onset").read_text()) else x

block_count = 0
"""


def test_a_change_that_the_fingerprint_misses_is_detected_if_it_affects_the_result(sweep):
    Path("fault.py").write_text(RARE_FAULT_LINK)
    Path("onset").write_text("10_000_000")
    first, _, _ = sweep("fault:link", max_blocks=200_000)
    assert sweep("fault:link", max_blocks=200_000)[:2] == (first, 0)
    assert not Path("runs", first.name, "points-2.json").exists()

    Path("onset").write_text("150_000")  # more blocks than the fingerprint sends
    changed, training_count, _ = sweep("fault:link", max_blocks=200_000)
    assert training_count == 1 and first.points[0].errors == 0 < changed.points[0].errors


def test_a_link_that_is_not_reproducible_is_measured_again(sweep):
    def write_unseeded_link(seed):
        header = f"\nimport numpy\nunseeded = numpy.random.default_rng({seed})\n"
        Path("rotating.py").write_text(header + ROTATING_LINK.format(generator="unseeded"))

    write_unseeded_link(1), set_rotation(0)
    first, _, _ = sweep("rotating:link")
    write_unseeded_link(2)
    repeated, training_count, stderr = sweep("rotating:link")
    assert (repeated.name, training_count) == (first.name, 0) and "measured again" in stderr
    assert repeated.points != first.points
    assert load_result(first.job, Path("runs", first.name, "points.json")) == first

    set_rotation(90)
    rotated, training_count, _ = sweep("rotating:link")
    assert training_count == 1 and rotated.points[0].bler > 0.9


def test_an_edited_script_is_detected_and_a_built_in_link_starts_no_worker(sweep, monkeypatch):
    script = """
import struct, sys, numpy as np
print("e2e-link 1", flush=True)
while header := sys.stdin.buffer.read(16):
    count, length = struct.unpack("<II", header[:8])
    x = np.frombuffer(sys.stdin.buffer.read(8 * count * length), "<c8")
    sys.stdout.buffer.write(header[:8] + (SIGN * x).tobytes())
    sys.stdout.flush()
"""
    for sign, bler in [("1", 0), ("-1", 1)]:
        Path("script.py").write_text(script.replace("SIGN", sign))
        assert sweep(f"exec:{shlex.quote(sys.executable)} script.py")[0].points[0].bler == bler
    first, _, _ = sweep("awgn")
    monkeypatch.setattr("e2e_keras.runtime.cluster.connect_client", None)
    assert sweep("awgn")[:2] == (first, 0)


def test_only_fully_specified_channels_are_built_in(workdir):
    Path("chain.toml").write_text('[[stage]]\nkind = "awgn"')
    Path("amplifier.toml").write_text('[capture]\nsent = "a.cf32"')
    assert all(map(is_built_in, ["awgn", "rician:k=3", "chain.toml"]))
    assert not any(map(is_built_in, ["amplifier.toml", "capture:sent=a", "awgn:link", "zmq"]))


@pytest.mark.parametrize("power", ["block", "average"])
def test_the_fingerprint_obeys_the_power_limits_and_detects_a_repaired_link(power):
    transmitted, rng = [], np.random.default_rng(0)
    spec = FingerprintSpec.from_job(Job(Settings(power=power, peak_db=3), (0.0,), 2000, 0.05))

    def measure_link(gain):
        def link(x):
            transmitted.append(x)
            return gain * x + (1 - gain**2) ** 0.5 * rng.standard_normal(x.shape)

        with FunctionLink(link) as opened:
            return measure_fingerprint(opened, spec)

    disconnected, working = measure_link(0), measure_link(0.9)
    assert has_level_change(disconnected, working) and not has_level_change(
        working, measure_link(0.9)
    )
    energy = np.abs(np.concatenate(transmitted)) ** 2
    assert energy.max() < 10**0.3 + 1e-4 and (energy[:, 0] == 1).all()
    assert (energy.mean(1).max() if power == "block" else energy.mean()) < 1 + 1e-4
