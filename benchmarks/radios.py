"""Files between two radios and through Rayleigh fading, with models of frames.

The links are in the shared directory beside the checkout.
"""

import runpy
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import signal

from benchmarks import flowgraph
from benchmarks.commands import ACCEPTANCE_DIRECTORY, ResourceUsage, measure_command
from benchmarks.frames import CASES, SEEDS
from e2e_keras import iq

TRAIN_OPTIONS = "--samples-per-symbol 4 --bits 4 --uses 1 --pilots 0 --frame 1024 --snr-db 14"
MEGABYTE, TRIAL_COUNT = 10**6, 20


class EmissionMetrics(NamedTuple):
    power: float
    line_db: float  # the highest of 4,096 bins, over the density in the band
    leak_db: float  # the fraction of the power beyond 0.75 of the symbol rate


def measure_emission(samples: np.ndarray, samples_per_symbol: int) -> EmissionMetrics:
    options = {"nperseg": 4096, "detrend": False, "return_onesided": False}
    frequency, density = signal.welch(samples, samples_per_symbol, **options)
    line = density.max() / np.median(density[np.abs(frequency) < 0.3])
    leakage = density[np.abs(frequency) > 0.75].sum() / density.sum()
    return EmissionMetrics(
        np.mean(np.abs(samples) ** 2, dtype=float), *10 * np.log10([line, leakage])
    )


def apply_radio_link(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return runpy.run_path(f"{ACCEPTANCE_DIRECTORY}/radio.py")["radio"](samples[None], 14, rng)[0]


def apply_rayleigh_link(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return runpy.run_path(f"{ACCEPTANCE_DIRECTORY}/links.py")["rayleigh"](
        samples.reshape(-1, 9), 10, rng
    )


def send_file(directory: Path, name: str, size_bytes: int) -> np.ndarray:
    (directory / "file").write_bytes(np.random.default_rng(size_bytes).bytes(size_bytes))
    measure_command(directory, "send", name, "file", "sent.cf32", "--overwrite")
    return iq.read(directory / "sent.cf32")


def receive_file(directory: Path, name: str) -> ResourceUsage | None:
    """Returns None if `receive` fails."""
    try:
        usage = measure_command(directory, "receive", name, "received.cf32", "copy", "--overwrite")
    except subprocess.CalledProcessError:
        return None
    if (directory / "copy").read_bytes() != (directory / "file").read_bytes():
        raise AssertionError("the received file differs from the transmitted file")
    return usage


def simulate_transfers(
    directory: Path, name: str, transmitted: np.ndarray, link: Callable, trial_count: int
) -> list[ResourceUsage]:
    """The resource usage of each successful `receive`."""
    usages = []
    for seed in range(trial_count):
        iq.write(
            directory / "received.cf32",
            link(transmitted, np.random.default_rng(seed)),
            overwrite=True,
        )
        usages.append(receive_file(directory, name))
    return [usage for usage in usages if usage]


def measure_radio_rows(directory: Path) -> list[tuple[str, str, str]]:
    """For the run `radios` in `directory`."""
    transmitted = send_file(directory, "radios", MEGABYTE)
    emission = measure_emission(transmitted, 4)
    usages = simulate_transfers(directory, "radios", transmitted, apply_radio_link, TRIAL_COUNT)
    seconds, peak_mb = np.median(usages, 0)
    large_transmitted = send_file(directory, "radios", 10 * MEGABYTE)
    (large_usage,) = simulate_transfers(directory, "radios", large_transmitted, apply_radio_link, 1)
    sustained = (len(large_transmitted) - len(transmitted)) / (large_usage.seconds - seconds)
    return [
        ("Goodput of 1 MB, in bits per symbol", f"{32 * MEGABYTE / len(transmitted):.3f}", "3.0"),
        ("Draws of the link in which it arrived", f"{len(usages)} of {TRIAL_COUNT}", "All"),
        ("Mean power", f"{emission.power:.3f}", "At most 1"),
        ("Highest line over the in-band density", f"{emission.line_db:.1f} dB", "3 dB"),
        ("Power beyond 0.75 of the symbol rate", f"{emission.leak_db:.0f} dB", "-45 dB"),
        (
            "`receive` of 1 MB",
            f"{len(transmitted) / seconds / 1e6:.1f} MS/s, {peak_mb:,.0f} MB",
            "",
        ),
        (
            "`receive` of 10 MB",
            f"{len(large_transmitted) / large_usage.seconds / 1e6:.1f} MS/s, "
            f"{large_usage.peak_mb:,.0f} MB",
            "",
        ),
        ("`receive`, sustained", f"{sustained / 1e6:.1f} MS/s", "4 MS/s"),
    ]


def measure_rayleigh_rows(directory: Path) -> list[tuple[str, str, str]]:
    name = CASES[-1].get_run_name(SEEDS[0])
    transmitted = send_file(directory, name, MEGABYTE)
    success_count, goodput = (
        len(simulate_transfers(directory, name, transmitted, apply_rayleigh_link, 5)),
        8 * MEGABYTE / len(transmitted),
    )
    return [
        ("Goodput of 1 MB on `rayleigh`, in bits per use", f"{goodput:.3f}", "1.65"),
        ("Draws of `rayleigh` in which it arrived", f"{success_count} of 5", "All"),
    ]


def measure_flowgraph_rows(directory: Path) -> list[tuple[str, str, str]]:
    options = ["--samples-per-symbol", "4", "--snr-db", "14"]
    with flowgraph.start_flowgraph(*options) as channel:
        measure_command(
            directory,
            "train",
            "--name",
            "gnuradio",
            "--channel",
            channel,
            *shlex.split(TRAIN_OPTIONS),
        )
    transmitted = send_file(directory, "gnuradio", MEGABYTE)
    (directory / "received.cf32").unlink(missing_ok=True)
    command = [
        flowgraph.PYTHON,
        flowgraph.EXAMPLE,
        *options,
        "--play",
        "sent.cf32",
        "received.cf32",
    ]
    subprocess.run(command, cwd=directory, check=True)
    result = (
        f"{32 * MEGABYTE / len(transmitted):.3f}" if receive_file(directory, "gnuradio") else "lost"
    )
    return [("Goodput of 1 MB through GNU Radio, in bits per symbol", result, "")]


def format_table(rows: list[tuple[str, str, str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join(["| Quantity | Measured | Goal |", "|---|--:|--:|", *lines])


def build_tables() -> dict[str, str]:
    if not ACCEPTANCE_DIRECTORY.is_dir():
        return {}
    with tempfile.TemporaryDirectory() as temporary:
        directory, channel = Path(temporary), f"{ACCEPTANCE_DIRECTORY}/radio.py:radio"
        measure_command(
            directory,
            "train",
            "--name",
            "radios",
            "--channel",
            channel,
            *shlex.split(TRAIN_OPTIONS),
        )
        measure_command(directory, "train", *CASES[-1].build_options(SEEDS[0]))
        rows = measure_radio_rows(directory) + measure_rayleigh_rows(directory)
        return {
            "radios": format_table(
                rows
                + (measure_flowgraph_rows(directory) if flowgraph.is_gnu_radio_installed() else [])
            )
        }


if __name__ == "__main__":
    print(*build_tables().values())
