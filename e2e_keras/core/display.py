"""Progress on standard error: a bar on a terminal, and plain lines otherwise."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

PLAIN_LINE_COUNT = 10

ProgressCallback = Callable[[float, str], None]  # (fraction complete, status text)


def print_status(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def open_progress_bar(title: str) -> Iterator[ProgressCallback]:
    """Yield `update(fraction, detail)`. The remaining time is appended to `detail`."""
    console = Console(stderr=True)
    if not (console.is_interactive or console.is_jupyter):
        yield _add_time_remaining(_create_line_printer(title))
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=None),
        TaskProgressColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
    )
    with Progress(*columns, console=console, refresh_per_second=4) as bar:
        task = bar.add_task(title, total=None, detail="")
        yield _add_time_remaining(
            lambda fraction, detail: bar.update(task, total=1, completed=fraction, detail=detail)
        )


def _add_time_remaining(callback: ProgressCallback) -> ProgressCallback:
    start: tuple[float, float] | None = None  # (time, fraction) at the first update

    def update_progress(fraction: float, detail: str) -> None:
        nonlocal start
        now = time.monotonic()
        start = start or (now, fraction)
        if start[1] < fraction < 1:
            remaining_s = (now - start[0]) * (1 - fraction) / (fraction - start[1])
            value, unit = (remaining_s, "s") if remaining_s < 120 else (remaining_s / 60, "min")
            detail += f", {value:.0f} {unit} left"
        callback(fraction, detail)

    return update_progress


def _create_line_printer(title: str) -> ProgressCallback:
    printed_index = -1

    def update_progress(fraction: float, detail: str) -> None:
        nonlocal printed_index
        if int(fraction * PLAIN_LINE_COUNT) > printed_index:
            printed_index = int(fraction * PLAIN_LINE_COUNT)
            print_status(f"{title} {fraction:4.0%} {detail}")

    return update_progress
