"""Wall time and peak memory of whole commands, start-up included."""

import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.commands import ResourceUsage, measure_command
from benchmarks.soak import build_serve_arguments, start_server

SHAPES = [(4, 8), (8, 8), (12, 8), (4, 80), (8, 80), (12, 80)]  # (bits, uses)
GRID = "seed = [0, 1]"
COMMANDS = [
    "--help",
    "train --name default",
    "evaluate default --snr-db 10",
    "probe --channel rayleigh",
    "encode default 7 42 -o blocks.cf32",
    "decode default blocks.cf32",
    "send default blocks.cf32 sent.cf32",
    "receive default sent.cf32 copy.cf32",
    "export default --format c",
    "reproduce --help",
    *(f"train --bits {bits} --uses {uses} --no-evaluate" for bits, uses in SHAPES),
]


def measure_commands(directory: Path) -> Iterator[tuple[str, ResourceUsage]]:
    for command in COMMANDS:
        yield f"`{command}`", measure_command(directory, *shlex.split(command))
    (directory / "grid.toml").write_text(GRID)
    for title in ("`sweep` of two default runs", "The same `sweep` again"):
        yield title, measure_command(directory, "sweep", "grid.toml")
    start = time.perf_counter()
    with start_server(*build_serve_arguments(directory / "saved_models/default")) as (
        server,
        (address, _),
    ):
        resident_bytes = psutil.Process(server.pid).memory_info().rss
        yield (
            "`serve`, until it listens",
            ResourceUsage(time.perf_counter() - start, resident_bytes / 1e6),
        )
        arguments = ("decode", "default", "blocks.cf32", "--server", address)
        yield "`decode --server`", measure_command(directory, *arguments)


def build_tables() -> dict[str, str]:
    lines = ["| Command | Time | Memory |", "|---|--:|--:|"]
    with tempfile.TemporaryDirectory() as directory:
        for title, (seconds, peak_mb) in measure_commands(Path(directory)):
            lines.append(f"| {title} | {seconds:.1f} s | {peak_mb:,.0f} MB |")
            print(lines[-1], file=sys.stderr)
    return {"costs": "\n".join(lines)}


if __name__ == "__main__":
    print(*build_tables().values(), sep="\n\n")
