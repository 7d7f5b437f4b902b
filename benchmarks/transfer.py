"""Files through Rayleigh fading at 10 dB with the default model: goodput, speed and memory."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.commands import ResourceUsage, measure_command, train_default_run
from benchmarks.table import Comparison, format_comparisons
from e2e_keras import iq
from e2e_keras.core.units import compute_noise_variance, from_iq
from e2e_keras.runs.directory import Run

SNR_DB = 10
FULL_SCALE = 16.0  # of the received recording, far above any fade
CHUNK_BLOCK_COUNT = 2**16


class TransferResult(NamedTuple):
    size: int
    sample_count: int
    send: ResourceUsage
    receive: ResourceUsage


def apply_fading(transmitted_path: Path, length: int, rng: np.random.Generator):
    """Leading noise, then every block with its own fade."""

    def draw_gaussian(*shape: int) -> np.ndarray:
        return from_iq(rng.standard_normal((*shape, 2), np.float32)) * 0.5**0.5

    deviation = compute_noise_variance(SNR_DB) ** 0.5
    yield deviation * draw_gaussian(12_345)
    with transmitted_path.open("rb") as file:
        while len(chunk := np.fromfile(file, np.complex64, CHUNK_BLOCK_COUNT * length)):
            blocks = chunk.reshape(-1, length)
            yield (
                draw_gaussian(len(blocks), 1) * blocks + deviation * draw_gaussian(*blocks.shape)
            ).ravel()


def measure_transfer(workspace: Path, size: int) -> TransferResult:
    rng = np.random.default_rng(size)
    length = Run.open("default", workspace / "runs").settings.length
    with tempfile.TemporaryDirectory() as temporary:
        file, transmitted_path, received_path, output_path = (
            Path(temporary, n) for n in ("a", "b.cf32", "c.ci16", "d")
        )
        file.write_bytes(rng.bytes(size))
        send_usage = measure_command(workspace, "send", "default", file, transmitted_path)
        iq.write_stream(
            received_path, apply_fading(transmitted_path, length, rng), full_scale=FULL_SCALE
        )
        receive_usage = measure_command(workspace, "receive", "default", received_path, output_path)
        if output_path.read_bytes() != file.read_bytes():
            raise AssertionError("the received file differs from the transmitted file")
        return TransferResult(size, transmitted_path.stat().st_size // 8, send_usage, receive_usage)


def measure_comparisons(size: int = 1_000_000) -> list[Comparison]:
    small, large = (measure_transfer(train_default_run(), factor * size) for factor in (1, 10))
    small_label, large_label = (f"{result.size / 1e6:g} MB" for result in (small, large))
    goodput = 8 * small.size / small.sample_count
    rows = [
        Comparison(
            f"Goodput of {small_label}, intact", "the target", goodput, 0.6, "bit/use", 1, True
        )
    ]
    for label, result, target_ratio in ((small_label, small, None), (large_label, large, 1)):
        rate_msps = result.sample_count / result.receive.seconds / 1e6
        workload = f"`receive` of {label}, start-up included"
        rows.append(
            Comparison(workload, "a radio's pace", rate_msps, 2, "MS/s", target_ratio, True)
        )
    for command in ("send", "receive"):
        small_usage, large_usage = getattr(small, command), getattr(large, command)
        memory, duration = (
            f"{quantity} to `{command}` {large_label}" for quantity in ("Memory", "Time")
        )
        rows += [
            Comparison(
                memory, small_label, large_usage.peak_mb, small_usage.peak_mb, "MB", 0.9, False
            ),
            Comparison(
                duration,
                f"10 times {small_label}",
                large_usage.seconds,
                10 * small_usage.seconds,
                "s",
                1,
                False,
            ),
        ]
    return rows


def build_tables() -> dict[str, str]:
    return {"transfer": format_comparisons(measure_comparisons())}


if __name__ == "__main__":
    print(*build_tables().values(), sep="\n\n")
