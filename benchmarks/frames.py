"""Frames: the reference links, a range of SNRs, Sionna's tutorial and a measured amplifier.

The links, the scoring script and the capture are in the shared directory beside the checkout.
"""

import json
import shlex
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import numpy as np

import e2e_keras
from benchmarks import links
from benchmarks.commands import ACCEPTANCE_DIRECTORY, measure_command
from benchmarks.ldpc import decode_with_sionna
from e2e_keras.codes.bicm import CodedModulation, code_for

AMPLIFIER_DIRECTORY = ACCEPTANCE_DIRECTORY.parent / "data" / "amplifier"
SEEDS = (71, 72, 73)
TUTORIAL_CODEWORD_COUNT, TUTORIAL_RL_SYMBOL_COUNT = 8192, 2.6e9


class Case(NamedTuple):
    link: str
    bits: int
    frame: int
    snr_db: float
    budget: int
    target_gmi: float
    pilots: int = 0

    @property
    def function_name(self) -> str:
        return self.link.partition(":")[2]

    def get_run_name(self, seed: int) -> str:
        return f"{self.function_name}-{self.bits}-{self.frame}-{seed}"

    def build_options(self, seed: int) -> list[str]:
        shape = f"--bits {self.bits} --uses 1 --pilots {self.pilots} --frame {self.frame}"
        training = f"--snr-db {self.snr_db} --budget {self.budget} --seed {seed}"
        identity = [
            "--name",
            self.get_run_name(seed),
            "--channel",
            f"{ACCEPTANCE_DIRECTORY}/{self.link}",
        ]
        return [*identity, *shlex.split(f"{shape} {training}")]


TUTORIAL = Case("links.py:awgn", 6, 250, 10.77, 1024, 3.54)
CASES = [
    Case("streams.py:optical", 2, 1024, 20, 512, 1.82),
    Case("streams.py:satellite", 4, 1024, 14, 512, 3.46),
    Case("streams.py:coarse", 4, 1024, 16, 512, 2.63),
    Case("links.py:awgn", 6, 1024, 15.003, 512, 4.785),
    Case("links.py:awgn", 8, 1024, 19.745, 512, 6.37),
    TUTORIAL,
    Case("links.py:rayleigh", 4, 8, 10, 65_536, 1.92, pilots=1),
]


def measure_export_gmi(directory: Path, case: Case, seed: int) -> float:
    """The export's GMI on a million messages, by a script that shares no code with the project."""
    model, link = f"saved_models/{case.get_run_name(seed)}/1", f"{ACCEPTANCE_DIRECTORY}/{case.link}"
    shape = f"--snr-db {case.snr_db} --bits {case.bits} --frame {case.frame}"
    command = [
        sys.executable,
        ACCEPTANCE_DIRECTORY / "judge_frames.py",
        model,
        link,
        *shlex.split(shape),
    ]
    stdout = subprocess.run(
        command, cwd=directory, check=True, capture_output=True, text=True
    ).stdout
    return json.loads(stdout.splitlines()[-1])["gmi"]


def train_with_evaluation(directory: Path, case: Case) -> dict:
    """Train the first seed. Returns the resource usage, its GMI and the best baseline's."""
    usage = measure_command(directory, "train", *case.build_options(SEEDS[0]))
    result = json.loads(
        (directory / "runs" / case.get_run_name(SEEDS[0]) / "evaluation.json").read_bytes()
    )
    baselines = (point for curve in result["baselines"] for point in curve["points"])
    baseline_gmi = max(point["gmi"] for point in baselines if point["snr_db"] == case.snr_db)
    return {
        "usage": usage,
        "baseline": baseline_gmi,
        "gmi": measure_export_gmi(directory, case, SEEDS[0]),
    }


def train_without_evaluation(directory: Path, case: Case, seed: int) -> float:
    measure_command(directory, "train", *case.build_options(seed), "--no-evaluate")
    return measure_export_gmi(directory, case, seed)


def format_reference_table(results: list[tuple[Case, dict, list[float]]]) -> str:
    lines = [
        "| Link | Bits × frame | SNR | Budget | Learned | Target | Best baseline | Time | Memory |",
        "|---|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for case, first, other_gmis in results:
        gmis, (seconds, peak_mb) = [first["gmi"], *other_gmis], first["usage"]
        missed = "" if min(gmis) >= case.target_gmi else ", **missed**"
        lines.append(
            f"| `{case.function_name}` | {case.bits} × {case.frame:,} | {case.snr_db:g} dB "
            f"| {case.budget:,} | {min(gmis):.3f} to {max(gmis):.3f} | {case.target_gmi}{missed} "
            f"| {first['baseline']:.3f} | {seconds:.0f} s | {peak_mb:,.0f} MB |"
        )
    return "\n".join(lines)


def build_tutorial_table(directory: Path) -> str:
    """Both decoders on the same LLRs of the `TUTORIAL` runs in `directory`."""
    code, rng = code_for(0.5, 1500), np.random.default_rng(0)
    lines = [
        "| Seed | Symbols sent | Times fewer than its RL | Sionna's decoder | Our decoder |",
        "|--:|--:|--:|--:|--:|",
    ]
    for seed in SEEDS:
        with chdir(directory):
            modem = e2e_keras.load(TUTORIAL.get_run_name(seed))

        def simulate_llrs(messages, modem=modem):
            transmitted = modem.encode(messages.reshape(-1, TUTORIAL.frame))
            return modem.llr(links.add_noise(transmitted, TUTORIAL.snr_db, rng)).reshape(
                -1, TUTORIAL.bits
            )

        reliability = np.abs(simulate_llrs(rng.integers(64, size=400 * TUTORIAL.frame))).mean(0)
        mapping = CodedModulation(code, reliability)
        data = rng.integers(0, 2, (TUTORIAL_CODEWORD_COUNT, code.k), np.uint8)
        llr = mapping.codeword_llrs(simulate_llrs(mapping.messages(data)), len(data))
        peer_error_count = decode_with_sionna(data, code.encode(data), llr)["errors"]
        error_count = (code.decode(llr) != data).any(1).sum()
        symbol_count = modem.run.read_history()[-1]["blocks_sent"] * modem.length
        lines.append(
            f"| {seed} | {symbol_count:,} | {TUTORIAL_RL_SYMBOL_COUNT / symbol_count:,.0f} "
            f"| {peer_error_count / len(data):#.2g} | {error_count / len(data):#.2g} |"
        )
    return "\n".join(lines)


def build_range_table(directory: Path, snrs=(8, 14, 20)) -> str:
    """On `satellite`: one model for all of `snrs`, beside a model for each."""
    cases = [CASES[1]._replace(snr_db=snr) for snr in snrs]
    range_case = CASES[1]._replace(snr_db=f"{snrs[0]}:{snrs[-1]}")
    measure_command(directory, "train", *range_case.build_options(0), "--no-evaluate")
    lines = ["| SNR | Trained on the range | Trained at this SNR |", "|--:|--:|--:|"]
    for seed, case in enumerate(cases, 1):
        gmis = (
            measure_export_gmi(directory, case, 0),
            train_without_evaluation(directory, case, seed),
        )
        lines.append(f"| {case.snr_db} dB | {gmis[0]:.3f} | {gmis[1]:.3f} |")
    return "\n".join(lines)


def build_amplifier_table(directory: Path, snr_db: float = 22) -> str:
    files = {"sent": "train_input", "received": "train_output"}
    files |= {"test_sent": "test_input", "test_received": "test_output"}
    paths = ",".join(f"{key}={AMPLIFIER_DIRECTORY / name}.csv" for key, name in files.items())
    with chdir(directory):
        shape = {"bits": 8, "uses": 1, "pilots": 0, "frame": 1024}
        result = e2e_keras.train(
            f"capture:{paths},oversampling=8", snr_db=snr_db, **shape
        ).evaluation
    points = sorted(
        ((curve.get_point(snr_db), curve.name) for curve in result.curves),
        key=lambda row: -row[0].gmi,
    )
    rows = [f"| {name} | {p.gmi:.3f} ({p.gmi_low:.3f} to {p.gmi_high:.3f}) |" for p, name in points]
    return "\n".join(
        ["| Modem | GMI (95% interval) |", "|---|--:|", *rows, "", str(result.verdict)]
    )


def build_tables() -> dict[str, str]:
    if not ACCEPTANCE_DIRECTORY.is_dir():
        return {}
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        results = [
            (
                case,
                train_with_evaluation(directory, case),
                [train_without_evaluation(directory, case, seed) for seed in SEEDS[1:]],
            )
            for case in CASES
        ]
        return {
            "frames": format_reference_table(results),
            "frames_tutorial": build_tutorial_table(directory),
            "frames_range": build_range_table(directory),
            "frames_amplifier": build_amplifier_table(directory),
        }


if __name__ == "__main__":
    print(*build_tables().values(), sep="\n\n")
