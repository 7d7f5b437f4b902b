"""Short blocks on the reference links, measured by a script that shares no code with the project.

The links and that script are in the shared directory beside the checkout.
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.commands import format_options, run_single_threaded
from benchmarks.hard_links import LARGE_BUDGET, REFERENCE_CASES, REFERENCE_LINKS
from e2e_keras.settings import Settings

SEED = 81
# For each of `REFERENCE_CASES`: the target BLER by SNR. The first SNR is the training SNR.
TARGET_BLERS = [
    {10: 0.0925},
    {20: 0.0103},
    {10: 0.072},
    {10: 0.0427},
    {10: 0.0323},
    {4: 0.0045},
    {10: 0.065, 20: 2e-4, 30: 2e-5},
    {6: 0.075},
    {18: 0.0041},
]
DISPERSIVE_FIBRE_OPTIONS = LARGE_BUDGET | {"uses": 4, "snr_db": 26, "budget": 32_768}


def train_run(directory: str, link: str, options: dict, *flags: str) -> None:
    all_options = options | {"name": "run", "channel": link, "seed": SEED}
    run_single_threaded(directory, "train", *format_options(all_options), *flags)


def measure_rows(name: str, options: dict, targets: dict[int, float]) -> list[str]:
    link, settings, lines = f"{REFERENCE_LINKS}:{name}", Settings(**options), []
    with tempfile.TemporaryDirectory() as directory:
        train_run(directory, link, options, "--no-evaluate")
        for snr_db, target in targets.items():
            command = [sys.executable, REFERENCE_LINKS.with_name("judge.py"), "saved_models/run/1"]
            command += [link, *format_options({"snr_db": snr_db, "bits": settings.bits})]
            stdout = subprocess.check_output(command, cwd=directory, stderr=subprocess.DEVNULL)
            bler = json.loads(stdout.splitlines()[-1])["bler"]
            snr_suffix = f", measured at {snr_db} dB" * (snr_db != settings.snr_db)
            lines.append(
                f"| `{name}` | {settings.bits} in {settings.uses} + {settings.pilots} "
                f"| {settings.snr_db:g} dB{snr_suffix} | {settings.budget:,} "
                f"| {f'{bler:#.3g}' if bler else 'No errors'} "
                f"| {target:g}{', **missed**' * (bler > target)} |"
            )
    print(*lines, sep="\n", file=sys.stderr, flush=True)
    return lines


def run_dispersive_fibre() -> str:
    """`train`'s own verdict, on a link with inter-block interference."""
    with tempfile.TemporaryDirectory() as directory:
        train_run(
            directory,
            f"{REFERENCE_LINKS.with_name('streams.py')}:short_reach",
            DISPERSIVE_FIBRE_OPTIONS,
        )
        result = json.loads(Path(directory, "runs/run/evaluation.json").read_bytes())
    return f"> {result['verdict']['sentence']}"


def build_tables() -> dict[str, str]:
    if not REFERENCE_LINKS.exists():
        return {}
    header = [
        "| Link | Bits in uses + pilots | SNR | Budget | BLER | Target |",
        "|---|---|--:|--:|--:|--:|",
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        verdict = pool.submit(run_dispersive_fibre)
        row_groups = pool.map(measure_rows, *zip(*REFERENCE_CASES, strict=True), TARGET_BLERS)
        table = "\n".join(header + [line for lines in row_groups for line in lines])
        return {"reference": table, "short_reach": verdict.result()}


if __name__ == "__main__":
    print(*build_tables().values(), sep="\n\n")
