"""A sweep's results as one table and one plot, with the spread over seeds."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table
from rich.text import Text

from e2e_keras.core import files
from e2e_keras.core.escapes import format_plot_label, format_spreadsheet_cell
from e2e_keras.evaluation.metric import Metric
from e2e_keras.evaluation.results import Point
from e2e_keras.schemes import get_scheme
from e2e_keras.settings import KEYS, Settings, format_value
from e2e_keras.sweeps.job import JobResult

TITLE = "mean over seeds, with the range from best to worst"
BOUND_LEGEND = "; ▽ upper bound (no errors)"


@dataclass(frozen=True)
class SeedGroup:
    """The runs that differ only in seed, at one SNR."""

    settings: Settings
    snr_db: float | None  # None on a link with one operating point
    results: list[JobResult]
    points: list[Point]

    @property
    def metric(self) -> Metric:
        return get_scheme(self.settings).metric

    @property
    def scores(self) -> list[float]:
        """Each seed's value of the metric."""
        return [point.score[0] for point in self.points]

    @property
    def extremes(self) -> tuple[Point, Point]:
        """The best and the worst point."""
        ranked = sorted(self.points, key=lambda point: point.rank)
        return ranked[0], ranked[-1]

    @property
    def upper_bound(self) -> float | None:
        """If every seed's value is 0: the upper 95% limit that holds for each of them."""
        return None if any(self.scores) else max(point.score[2] for point in self.points)

    def average_final_entry(self, key: str) -> float:
        return fmean(result.history[-1][key] for result in self.results)


def find_varying_keys(results: Sequence[JobResult]) -> list[str]:
    """The settings other than the seed that differ between the runs."""
    grid = [result.job.settings for result in results]
    keys = [key for key in KEYS if len({getattr(settings, key) for settings in grid}) > 1]
    return [key for key in keys if key != "seed"] or ["channel"]


def format_label(settings: Settings, keys: Sequence[str]) -> str:
    return ", ".join(f"{_get_heading(key)} {format_value(getattr(settings, key))}" for key in keys)


def _get_heading(key: str) -> str:
    return "trained_db" if key == "snr_db" else key


def group_results(results: Sequence[JobResult]) -> list[SeedGroup]:
    groups: dict[tuple, SeedGroup] = {}
    for result in results:
        settings = replace(result.job.settings, seed=0)
        for point in result.points:
            key = (settings, point.snr_db)
            group = groups.setdefault(key, SeedGroup(*key, [], []))
            group.results.append(result)
            group.points.append(point)
    return list(groups.values())


def _group_by_metric(groups: Sequence[SeedGroup]) -> list[list[SeedGroup]]:
    names = dict.fromkeys(group.metric.name for group in groups)
    return [[group for group in groups if group.metric.name == name] for name in names]


def print_table(groups: Sequence[SeedGroup], keys: Sequence[str]) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # do not wrap when writing to a file
    for metric_groups in _group_by_metric(groups):
        console.print(_build_table(metric_groups, keys))


def _build_table(groups: Sequence[SeedGroup], keys: Sequence[str]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in map(_get_heading, keys):
        table.add_column(heading, overflow="fold")
    mean = f"mean {groups[0].metric.name}"
    for heading in ("SNR dB", "seeds", mean, "best", "worst", "blocks sent"):
        table.add_column(heading, justify="right", no_wrap=True)
    for group in groups:
        spec = ".3g" if group.metric.axis_scale == "log" else ".3f"
        cells = (
            *(format_value(getattr(group.settings, key)) for key in keys),
            "-" if group.snr_db is None else format_value(group.snr_db),
            str(len(group.points)),
            _format_score(fmean(group.scores), group.upper_bound, spec),
            *(_format_score(point.score[0], point.score[2], spec) for point in group.extremes),
            f"{group.average_final_entry('blocks_sent'):,.0f}",
        )
        table.add_row(*map(Text, cells))
    return table


def _format_score(value: float, upper_bound: float | None, spec: str) -> str:
    return format(value, spec) if value else f"< {upper_bound:.2g}"


def write_summary(
    directory: Path, groups: Sequence[SeedGroup], keys: Sequence[str]
) -> tuple[Path, Path]:
    table, plot = directory / "results.csv", directory / "results.png"
    records = [_build_record(group) for group in groups]
    with (
        files.write_atomically(table, overwrite=True) as temporary,
        temporary.open("w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.DictWriter(file, list({key: None for record in records for key in record}))
        writer.writeheader()
        writer.writerows(records)
    with files.write_atomically(plot, overwrite=True) as temporary:
        _build_figure(groups, keys).savefig(temporary, dpi=150, bbox_inches="tight")
    return table, plot


def _build_record(group: SeedGroup) -> dict:
    values = {k: v for k, v in group.settings.to_record().items() if k not in ("seed", "init")}
    values["channel"] = format_spreadsheet_cell(group.settings.channel)
    if isinstance(group.settings.snr_db, tuple):
        # Spreadsheets read 0:20 as a time.
        values["snr_db"] = " to ".join(map(format_value, group.settings.snr_db))
    prefix, (best, worst) = group.metric.key, group.extremes
    return {_get_heading(key): value for key, value in values.items()} | {
        "snr_db": group.snr_db,
        "seeds": len(group.points),
        "errors": sum(point.errors for point in group.points),
        "blocks": sum(point.blocks for point in group.points),
        f"{prefix}_mean": fmean(group.scores),
        f"{prefix}_best": best.score[0],
        f"{prefix}_worst": worst.score[0],
        f"{prefix}_below": group.upper_bound,
        "ber_mean": fmean(point.ber for point in group.points),
        "blocks_sent": group.average_final_entry("blocks_sent"),
        "seconds": round(group.average_final_entry("seconds"), 1),
        "runs": " ".join(result.name for result in group.results),
    }


def _build_figure(groups: Sequence[SeedGroup], keys: Sequence[str]) -> Figure:
    """One panel for each metric."""
    panels, figure = _group_by_metric(groups), Figure()
    all_axes = figure.subplots(len(panels), squeeze=False, gridspec_kw={"hspace": 0.5})[:, 0]
    heights = [
        _draw_panel(axes, metric_groups, keys)
        for axes, metric_groups in zip(all_axes, panels, strict=True)
    ]
    figure.set_size_inches(7, max(heights) * len(panels))
    return figure


def _draw_panel(axes: Axes, groups: Sequence[SeedGroup], keys: Sequence[str]) -> float:
    """Plot curves against SNR, or else one range per group. Returns the height in inches."""
    name, scale = groups[0].metric.label, groups[0].metric.axis_scale
    is_matched = all(group.snr_db == group.settings.snr_db for group in groups)
    curve_keys = [key for key in keys if not (is_matched and key == "snr_db")] or ["channel"]
    curves = defaultdict(list)
    for group in groups:
        curves[format_label(group.settings, curve_keys)].append(group)
    if len(curves) < len(groups) and all(group.snr_db is not None for group in groups):
        height = 4.5
        axes.set(xlabel="Es/N0 (dB)", ylabel=name, yscale=scale)
        _draw_curves(axes, curves)
    else:
        height = min(1 + 0.4 * len(groups), 100)
        axes.set(xlabel=name, xscale=scale)
        _draw_ranges(axes, groups, keys)
    has_bounds = any(group.upper_bound for group in groups)
    axes.set_title(TITLE + BOUND_LEGEND * has_bounds, fontsize="small")
    axes.grid(which="both", alpha=0.25)
    return height


def _draw_curves(axes: Axes, curves: dict[str, list[SeedGroup]]) -> None:
    for index, (name, curve) in enumerate(curves.items()):
        colour, style = f"C{index}", ("-", "--", ":", "-.")[index // 10 % 4]
        by_snr = {group.snr_db or 0: group.scores for group in curve if not group.upper_bound}
        snrs = sorted(by_snr)
        scores = [by_snr[snr_db] for snr_db in snrs]
        axes.plot(
            snrs, list(map(fmean, scores)), f"{colour}o{style}", ms=4, label=format_plot_label(name)
        )
        low, high = list(map(min, scores)), list(map(max, scores))
        axes.fill_between(snrs, low, high, color=colour, alpha=0.2, linewidth=0)
        for group in curve:
            if group.upper_bound:
                axes.plot(group.snr_db or 0, group.upper_bound, f"{colour}v", fillstyle="none")
    axes.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))


def _draw_ranges(axes: Axes, groups: Sequence[SeedGroup], keys: Sequence[str]) -> None:
    names = []
    for index, group in enumerate(groups):
        snr_suffix = "" if group.snr_db is None else f", at {format_value(group.snr_db)} dB"
        names.append(format_plot_label(format_label(group.settings, keys) + snr_suffix))
        if group.upper_bound:
            axes.plot(group.upper_bound, index, "C0v", fillstyle="none")
        else:
            axes.plot([min(group.scores), max(group.scores)], [index, index], "C0|-")
            axes.plot(fmean(group.scores), index, "C0o")
    axes.set_yticks(range(len(groups)), names, fontsize="small")
    axes.set_ylim(len(groups) - 0.5, -0.5)
