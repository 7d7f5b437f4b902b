"""The subprocesses that benchmarks share: our CLI, and the interpreter that has Sionna."""

import functools
import itertools
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import psutil

from e2e_keras.runtime.cluster import SINGLE_THREAD_ENVIRONMENT

ROOT = Path(__file__).resolve().parents[1]
ACCEPTANCE_DIRECTORY = ROOT.parent / "shared" / "acceptance"  # reference links, scoring scripts
PEER_ENVIRONMENT = ROOT / ".venv-peers"


class ResourceUsage(NamedTuple):
    seconds: float  # wall time, including start-up
    peak_mb: float  # resident memory, including child processes


def measure_command(directory: Path, *arguments: object) -> ResourceUsage:
    """Run our CLI. Memory is polled, because a child inherits its parent's peak RSS."""
    command = [sys.executable, "-m", "e2e_keras", *map(str, arguments)]
    start, peak_bytes = time.perf_counter(), 0
    with psutil.Popen(command, cwd=directory, stdout=subprocess.DEVNULL) as process:
        for poll_index in itertools.takewhile(lambda _: process.poll() is None, itertools.count()):
            time.sleep(0.02)
            with suppress(psutil.Error):
                if poll_index % 25 == 0:  # at every poll, this would use a quarter of a core
                    process_tree = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(node.memory_info().rss for node in process_tree))
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return ResourceUsage(time.perf_counter() - start, peak_bytes / 1e6)


def format_options(values: dict) -> list[str]:
    return [f"--{key.replace('_', '-')}={value}" for key, value in values.items()]


def run_single_threaded(directory: str, *arguments: str, source: Path = ROOT) -> bytes:
    """Run the CLI of the package in `source`, and return its standard output."""
    environment = os.environ | SINGLE_THREAD_ENVIRONMENT | {"PYTHONPATH": str(source)}
    command = [sys.executable, "-m", "e2e_keras", *arguments]
    return subprocess.check_output(
        command, cwd=directory, env=environment, stderr=subprocess.DEVNULL
    )


@functools.cache
def _create_workspace() -> tempfile.TemporaryDirectory:
    workspace = tempfile.TemporaryDirectory()
    command = [sys.executable, "-m", "e2e_keras", "train", "--name", "default", "--no-evaluate"]
    subprocess.run(command, cwd=workspace.name, check=True, capture_output=True)
    return workspace


def train_default_run() -> Path:
    """Train once per process. Returns the directory with runs/default and saved_models/default."""
    return Path(_create_workspace().name)


def ensure_peer_python() -> Path:
    """The interpreter of a virtual environment with Sionna and our TensorFlow and NumPy."""
    python = PEER_ENVIRONMENT / "bin" / "python"
    if not list(PEER_ENVIRONMENT.glob("lib/*/site-packages/sionna_no_rt-*")):
        subprocess.run([sys.executable, "-m", "venv", PEER_ENVIRONMENT], check=True)
        pinned = [f"{name}=={metadata.version(name)}" for name in ("tensorflow", "numpy")]
        packages = ["sionna-no-rt==1.2.2", *pinned]  # the last release on TensorFlow and XLA
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    return python
