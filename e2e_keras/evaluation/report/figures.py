"""The plots and plotting helpers that all metrics and schemes share."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from e2e_keras.core.escapes import format_plot_label
from e2e_keras.core.units import Blocks
from e2e_keras.evaluation.results import Curve, Evaluation, format_snr

LEARNED_COLOUR = "#0b5cad"
BASELINE_COLOURS = [
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#882255",
    "#999933",
    "#666666",
]
LINE_STYLES = {"textbook": "--", "linear": "--", "Volterra": "-.", "pilot-only": ":"}
SNR_LABEL = "SNR (Es/N0 per use, dB)"
UPPER_BOUND_CAPTION = "A hollow triangle is an upper bound: no errors were seen there."
MAX_LABEL_LENGTH = 80  # characters
SMALL_SIZE, SQUARE_SIZE, WIDE_SIZE = (5.0, 3.6), (5.0, 4.6), (10, 5.4)  # inches
MAX_DECADES = 10  # on an error rate's axis
MAX_SYMBOL_COUNT = 20_000


class Plot(NamedTuple):
    title: str
    caption: str
    figure: Figure
    is_wide: bool = False  # whether it spans the page


def create_axes(size: tuple[float, float], **properties: str) -> tuple[Figure, Axes]:
    figure = Figure(size, layout="constrained")
    axes = figure.add_subplot(**properties)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def assign_styles(evaluation: Evaluation) -> list[tuple[Curve, dict[str, Any]]]:
    """A line style for each receiver, and a colour for each code, whatever its back-off."""
    learned, *baselines = evaluation.curves
    styles: list[tuple[Curve, dict[str, Any]]] = [
        (learned, {"color": LEARNED_COLOUR, "linewidth": 2.2, "zorder": 3, "label": learned.name})
    ]
    colour_indices: dict[str, int] = {}
    for curve in baselines:
        family = re.sub(r", (backed off|predistorted).*", "", curve.code)
        index = colour_indices.setdefault(family, len(colour_indices))
        style = {
            "color": BASELINE_COLOURS[index % len(BASELINE_COLOURS)],
            "linewidth": 1.1,
            "linestyle": LINE_STYLES.get(curve.receiver, "-"),
            "label": format_plot_label(curve.name, MAX_LABEL_LENGTH),
        }
        styles.append((curve, style))
    return styles


def plot_error_rates(
    evaluation: Evaluation, label: str, get_interval: Callable[[Any], tuple[float, float, float]]
) -> tuple[Figure, Axes]:
    """`get_interval` maps a point to its error rate and the ends of that rate's interval."""
    figure, axes = create_axes(WIDE_SIZE, xlabel=SNR_LABEL, ylabel=label, yscale="log")
    values: list[float] = []
    for curve, style in assign_styles(evaluation):
        snr, rate, low, high = np.array([(p.snr_db, *get_interval(p)) for p in curve.points]).T
        nonzero, colour = rate > 0, style["color"]
        axes.plot(snr, np.where(nonzero, rate, np.nan), marker=".", **style)
        axes.fill_between(snr, low, high, where=nonzero, color=colour, alpha=0.18, lw=0)
        axes.vlines(snr[nonzero], low[nonzero], high[nonzero], color=colour, linewidth=0.8)
        axes.plot(snr[~nonzero], high[~nonzero], "v", color=colour, fillstyle="none")
        values += np.where(nonzero, rate, high).tolist()
    top = min(max(values) * 2, 1)
    axes.set_ylim(max(min(values) / 2.5, top / 10**MAX_DECADES), top)
    return figure, axes


def plot_bound(axes: Axes, evaluation: Evaluation) -> None:
    if evaluation.bound:
        axes.plot(*zip(*evaluation.bound, strict=True), "k:", label=evaluation.BOUND_NAME)


def add_curve_legend(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(12, steps=[1, 2, 5, 10]))
    style: dict[str, Any] = {"fontsize": 9, "handlelength": 3.5, "ncols": 2, "frameon": False}
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), **style)  # below the curves


def plot_ranking(evaluation: Evaluation, metric_name: str) -> Plot:
    """Every modem at the verdict's SNR, where the curves are too close to distinguish."""
    snr_db = evaluation.verdict.snr_db
    rows = [(p, style) for c, style in assign_styles(evaluation) if (p := c.get_point(snr_db))]
    rows.sort(key=lambda row: row[0].rank, reverse=True)
    label = f"{metric_name}{format_snr(snr_db)}, with 95% intervals"
    figure, axes = create_axes((10, 0.9 + 0.3 * len(rows)), xlabel=label)
    for index, (point, style) in enumerate(rows):
        value, low, high = point.score
        axes.plot([low, high], [index] * 2, "|-", color=style["color"])
        axes.plot(value or high, index, "o" if value else "<", c=style["color"])
        if value:
            text = format(value, evaluation.VALUE_FORMAT)
            axes.annotate(text, (high, index), (7, -3), textcoords="offset points")
    axes.margins(x=0.12)
    axes.set_yticks(range(len(rows)), [style["label"] for _, style in rows])
    axes.set_ylim(-0.6, len(rows) - 0.4)
    caption = (
        "All have the same length, pilots and power limits. A difference counts only if the two "
        "intervals do not overlap."
    )
    return Plot("Against the baselines", caption, figure, is_wide=True)


def plot_constellation(symbols: Blocks) -> Figure:
    figure, axes = create_axes(SMALL_SIZE, xlabel="I", ylabel="Q")
    points = np.random.default_rng(0).permutation(symbols.ravel())[:MAX_SYMBOL_COUNT]
    size = float(np.clip(6000 / len(points), 1, 30))
    axes.scatter(points.real, points.imag, size, LEARNED_COLOUR, alpha=0.7, linewidths=0)
    plot_unit_circle(axes)
    return figure


def plot_unit_circle(axes: Axes) -> None:
    circle = np.exp(1j * np.linspace(0, 2 * np.pi, 100))
    axes.plot(circle.real, circle.imag, color="0.5", linewidth=0.8)
    axes.set_aspect("equal", "datalim")
