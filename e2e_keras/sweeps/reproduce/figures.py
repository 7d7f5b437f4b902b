"""The paper's Figures 4 to 10, from our runs."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from e2e_keras.core import files
from e2e_keras.runs.directory import HistoryEntry
from e2e_keras.schemes.block.reference.paper import BLOCKS_PER_EPISODE, STEPS_PER_EPISODE
from e2e_keras.sweeps.job import JobResult
from e2e_keras.sweeps.reproduce.cases import (
    CHANNELS,
    TRAINERS,
    TRAINING_SNRS,
    USES,
    Case,
    ResultsByCase,
)

COLOURS = dict(zip(TRAINERS, ("#d55e00", "#009e73", "#0b5cad"), strict=True))
LINE_STYLES = ("-", "--")


def write_figures(directory: Path, results: ResultsByCase) -> None:
    for number, (title, figure) in enumerate(_build_figures(results), 4):
        figure.suptitle(f"Figure {number}. {title}")
        handles, labels = figure.axes[0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
        with files.write_atomically(
            directory / f"figure-{number}.png", overwrite=True
        ) as temporary:
            figure.savefig(temporary, dpi=110)


def _build_figures(results: ResultsByCase) -> Iterator[tuple[str, Figure]]:
    yield "Reward in each episode, training at 20 dB", _plot_rewards(results)
    for channel, uses in product(CHANNELS, USES):
        yield f"{channel.title()} fading, {uses} uses", _plot_bler_curves(results, channel, uses)
    for channel in CHANNELS:
        yield (
            f"BLER against training time, {channel.title()} fading",
            _plot_training_times(results, channel),
        )


def _create_panels() -> tuple[Figure, list[Axes]]:
    figure = Figure((10, 4.6), layout="constrained")
    panels = list(figure.subplots(1, 2))
    for axes in panels:
        axes.grid(which="both", alpha=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _count_episodes(trainer: str, entries: list[HistoryEntry]) -> list[float]:
    """`alternating` has no episodes, so its blocks sent are converted to equivalent episodes."""
    if trainer == "alternating":
        return [entry["blocks_sent"] / BLOCKS_PER_EPISODE for entry in entries]
    return [entry["step"] / STEPS_PER_EPISODE for entry in entries]


def _plot_rewards(results: ResultsByCase) -> Figure:
    figure, panels = _create_panels()
    for axes, channel in zip(panels, CHANNELS, strict=True):
        for trainer, (uses, line_style) in product(TRAINERS, zip(USES, LINE_STYLES, strict=True)):
            run = results[trainer, Case(channel, uses, 20)]
            entries = [entry for entry in run.history if "reward" in entry["scalars"]]
            rewards = [entry["scalars"]["reward"] for entry in entries]
            label = f"{trainer}, {uses} uses"
            axes.plot(
                _count_episodes(trainer, entries),
                rewards,
                line_style,
                c=COLOURS[trainer],
                label=label,
            )
        axes.set_yscale("symlog", linthresh=0.1)
        axes.set_yticks([0, -0.025, -0.05, -0.075, -0.1, -0.3, -1, -3])
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set(title=channel.title(), xlabel="Episode", xlim=(0, None), ylim=(-6, 0))
    panels[0].set_ylabel("Mean reward (nats; logarithmic below −0.1)")
    return figure


def _plot_bler_curves(results: ResultsByCase, channel: str, uses: int) -> Figure:
    """The curves lie close together, so the right panel divides them by one of them."""
    figure, (absolute, relative) = _create_panels()
    reference = _get_columns(results["alternating", Case(channel, uses, TRAINING_SNRS[0])])[1]
    for trainer, (snr_db, line_style) in product(
        TRAINERS, zip(TRAINING_SNRS, LINE_STYLES, strict=True)
    ):
        snrs, bler, low, high = _get_columns(results[trainer, Case(channel, uses, snr_db)])
        colour, label = COLOURS[trainer], f"{trainer}, trained at {snr_db:g} dB"
        for axes, divisor in ((absolute, 1), (relative, reference)):
            axes.plot(snrs, bler / divisor, f".{line_style}", color=colour, label=label)
            axes.fill_between(snrs, low / divisor, high / divisor, color=colour, alpha=0.15, lw=0)
            axes.set(xlabel="SNR (Es/N0 per use, dB)", xticks=snrs)
    absolute.set(ylabel="BLER, with 95% intervals", yscale="log")
    relative.set(ylabel="Relative to alternating trained at 10 dB")
    return figure


def _get_columns(run: JobResult) -> np.ndarray:
    """SNR, BLER, low and high. A BLER with no errors is left out, and its interval stays."""
    rows = [(point.snr_db, point.bler or np.nan, point.low, point.high) for point in run.points]
    return np.array(rows).T


def _plot_training_times(results: ResultsByCase, channel: str) -> Figure:
    figure, panels = _create_panels()
    for axes, snr_db in zip(panels, TRAINING_SNRS, strict=True):
        for trainer, (uses, line_style) in product(TRAINERS, zip(USES, LINE_STYLES, strict=True)):
            history = results[trainer, Case(channel, uses, snr_db)].history
            seconds = [entry["seconds"] for entry in history]
            blers = [entry["bler"] or np.nan for entry in history]
            axes.plot(
                seconds, blers, line_style, c=COLOURS[trainer], label=f"{trainer}, {uses} uses"
            )
        axes.set(title=f"At {snr_db:g} dB", yscale="log", xlim=(0, None))
        axes.set_xlabel("Seconds on one core, compilation included")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set(major_formatter="{x:g}", minor_formatter="")
    panels[0].set_ylabel("BLER (each trainer's running estimate)")
    return figure
