"""The speed of training and of coded Monte Carlo, on the job of Sionna's Autoencoder tutorial."""

import json
import shlex
import subprocess
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import e2e_keras
from benchmarks.commands import ensure_peer_python, measure_command
from benchmarks.table import Comparison, format_comparisons
from e2e_keras.evaluation.results import GmiPoint

SNR_DB, TUTORIAL_CER = 10.77, 0.0153
TRAIN_OPTIONS = f"--bits 6 --uses 1 --pilots 0 --frame 250 --snr-db {SNR_DB} --budget 1024"
CODEWORD_COUNTS = (2**16, 2**19)
MODES = {False: "graph mode", True: "XLA mode"}


def measure_coded_throughput(codeword_count: int) -> tuple[float, GmiPoint]:
    """Codewords per second in a whole call of `evaluate`, and its result."""
    modem, start = e2e_keras.load("job"), time.perf_counter()
    point = modem.evaluate(
        SNR_DB, blocks=codeword_count, baselines=False, code_rate=0.5, code_length=1500
    ).point
    assert isinstance(point, GmiPoint) and point.codewords
    return point.codewords / (time.perf_counter() - start), point


def measure_comparisons() -> list[Comparison]:
    """Our times are those of whole calls, set-up included. Sionna's are of warm steps alone."""
    script = Path(__file__).with_name("tutorial_peer.py")
    peer = json.loads(subprocess.check_output([ensure_peer_python(), script]).splitlines()[-1])
    (peer_rate, xla, batch_size), (peer_seconds, training_xla) = peer["sim_ber"], peer["training"]
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        options = [
            "--name",
            "job",
            "--channel",
            "awgn",
            "--no-evaluate",
            *shlex.split(TRAIN_OPTIONS),
        ]
        training, rows = measure_command(Path(directory), "train", *options), []
        for rate, point in map(measure_coded_throughput, CODEWORD_COUNTS):
            workload = f"Coded Monte Carlo through `evaluate`, {point.codewords:,} codewords"
            baseline_name = f"Sionna `sim_ber`, {MODES[xla]}, batch {batch_size}"
            rows.append(
                Comparison(workload, baseline_name, rate, peer_rate, "codewords/s", 10, True)
            )
    if point.cer_high > TUTORIAL_CER:
        raise RuntimeError(f"our codeword error rate {point.cer} is not below {TUTORIAL_CER}")
    workload = f"`train`, to a codeword error rate of {point.cer:.2g}"
    baseline_name = f"Its RL recipe, to {TUTORIAL_CER}, {MODES[training_xla]}"
    return [
        *rows,
        Comparison(workload, baseline_name, training.seconds, peer_seconds, "s", 50, False),
    ]


def build_tables() -> dict[str, str]:
    return {"tutorial": format_comparisons(measure_comparisons())}


if __name__ == "__main__":
    print(*build_tables().values(), sep="\n\n")
