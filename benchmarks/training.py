"""Short-block training on the impaired links, beside version 0.1 from this repository's history."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import held_out_links, links
from benchmarks.commands import ROOT, format_options, run_single_threaded
from benchmarks.hard_links import TEST_BLOCK_COUNT
from benchmarks.table import Comparison, format_comparisons

RELEASE_COMMIT = "e994048"
CASES = [
    (module, name, options)
    for module in (links, held_out_links)
    for name, options in module.CASES.items()
    if "bits" not in options  # the others came after that release
]


class TrainingResult(NamedTuple):
    seconds: float
    bler: float
    low: float
    high: float


def train_and_measure(source: Path, channel: str, options: dict) -> TrainingResult:
    """Train with the package in `source`, on one thread, and measure the pair."""
    test_options = {"snr_db": options["snr_db"], "blocks": TEST_BLOCK_COUNT, "channel": channel}
    with tempfile.TemporaryDirectory() as directory:
        run_command = partial(run_single_threaded, directory, source=source)
        run_command(
            "train", "--name=run", "--no-evaluate", f"--channel={channel}", *format_options(options)
        )
        stdout = run_command(
            "evaluate", "run", "--json", "--no-baselines", *format_options(test_options)
        )
        (point,) = json.loads(stdout)["points"]
        history = json.loads(Path(directory, "runs/run/training.json").read_bytes())["history"]
    result = TrainingResult(history[-1]["seconds"], point["bler"], point["low"], point["high"])
    print(channel, source, result, file=sys.stderr, flush=True)
    return result


def format_table(results: dict[str, tuple[TrainingResult, TrainingResult]]) -> str:
    lines = [
        "| Link | Time | Time in 0.1 | Ratio | BLER | BLER in 0.1 |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for name, (current, released) in results.items():
        change = " (worse)" * (current.low > released.high) + " (better)" * (
            current.high < released.low
        )
        lines.append(
            f"| `{name}` | {current.seconds:.0f} s | {released.seconds:.0f} s "
            f"| {released.seconds / current.seconds:.2f}x | {current.bler:#.3g}{change} "
            f"| {released.bler:#.3g} |"
        )
    totals = (sum(item.seconds for item in side) for side in zip(*results.values(), strict=True))
    bler_ratio = statistics.geometric_mean(
        current.bler / released.bler for current, released in results.values()
    )
    workload = f"Training on all {len(results)} links, with {bler_ratio:.2f} times the BLER"
    workload += " as a geometric mean"
    return "\n".join(
        [
            *lines,
            "",
            format_comparisons([Comparison(workload, "Version 0.1", *totals, "s", 2, False)]),
        ]
    )


def build_tables() -> dict[str, str]:
    with tempfile.TemporaryDirectory() as release, ThreadPoolExecutor(os.cpu_count()) as pool:
        archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT, "e2e_keras"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=release, check=True)
        futures = {
            name: [
                pool.submit(train_and_measure, source, f"{module.__file__}:{name}", options)
                for source in (ROOT, Path(release))
            ]
            for module, name, options in CASES
        }
        results = {name: (new.result(), old.result()) for name, (new, old) in futures.items()}
    return {"training": format_table(results)}


if __name__ == "__main__":
    print(*build_tables().values(), sep="\n\n")
