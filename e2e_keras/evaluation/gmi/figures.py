"""The report's plots of the GMI and of the bit and codeword error rates."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from e2e_keras.evaluation.gmi.metric import MEASURED_GMI_TAG, SIMULATED_GMI_TAG, GmiMetric
from e2e_keras.evaluation.report import figures
from e2e_keras.evaluation.report.figures import LEARNED_COLOUR, Plot
from e2e_keras.evaluation.results import GmiEvaluation, GmiPoint
from e2e_keras.runs.directory import HistoryEntry, Run

WATERFALL_CURVE_COUNT = 3  # the best curves, whose waterfalls set the plot's SNR range
GMI_CAPTION = (
    "The generalised mutual information (GMI) is the rate that a good binary code can reach with "
    "these LLRs, after pilot and preamble overhead. Bands are 95% intervals. The baselines are "
    "fitted or rescaled at each SNR; the learned pair is not."
)
WATERFALL_CAPTION = (
    "With the 5G LDPC code. Each modem maps the code's systematic bits to its most reliable label "
    "bits."
)
LEARNING_CAPTION = (
    "The GMI measured on the link with frames not yet used for training, and the GMI that the "
    "link model predicted. Bars are 95% intervals."
)


def plot_gmi_results(evaluation: GmiEvaluation, run: Run) -> list[Plot]:
    baseline = GmiMetric().get_training_baseline(evaluation, run.settings)
    learning_curve = plot_learning_curve(run.read_history(), baseline and baseline[1])
    plots = [Plot("Learning", LEARNING_CAPTION, learning_curve)]
    if len(evaluation.points) > 1:
        ber, axes = figures.plot_error_rates(evaluation, "Uncoded BER", lambda p: p.ber_interval)
        figures.add_curve_legend(axes)
        plots.append(Plot("Information rate", GMI_CAPTION, plot_gmi_curves(evaluation), True))
        plots.append(Plot("Uncoded bit error rate", figures.UPPER_BOUND_CAPTION, ber, True))
        if evaluation.code:
            waterfall = plot_waterfall(evaluation, evaluation.code)
            plots.append(Plot("Codeword error rate", WATERFALL_CAPTION, waterfall, True))
    return plots


def plot_gmi_curves(evaluation: GmiEvaluation) -> Figure:
    labels = {"xlabel": figures.SNR_LABEL, "ylabel": GmiMetric.label}
    figure, axes = figures.create_axes(figures.WIDE_SIZE, **labels)
    for curve, style in figures.assign_styles(evaluation):
        snr, gmi, low, high = np.array([(point.snr_db, *point.score) for point in curve.points]).T
        axes.plot(snr, gmi, marker=".", **style)
        axes.fill_between(snr, low, high, color=style["color"], alpha=0.18, lw=0)
    figures.plot_bound(axes, evaluation)
    figures.add_curve_legend(axes)
    axes.set_ylim(bottom=max(axes.get_ylim()[0], 0))  # overconfident LLRs give any negative GMI
    return figure


def plot_waterfall(evaluation: GmiEvaluation, code: dict[str, int]) -> Figure:
    label = "Codeword error rate (k = {k:,}, n = {n:,})".format(**code)
    figure, axes = figures.plot_error_rates(evaluation, label, lambda point: point.cer_interval)
    axes.set_ylim(top=1.3)
    curves = [curve for curve, _ in evaluation.ranking[:WATERFALL_CURVE_COUNT]]
    snrs = [
        point.snr_db or 0
        for curve in curves + evaluation.curves[:1]
        for point in curve.points
        if isinstance(point, GmiPoint) and 0 < point.cer_interval[0] < 1
    ]
    if snrs:
        axes.set_xlim(min(snrs) - 0.5, max(snrs) + 0.5)  # waterfalls are narrow
    figures.add_curve_legend(axes)
    return figure


def plot_learning_curve(history: list[HistoryEntry], baseline_gmi: float | None) -> Figure:
    labels = {"xlabel": "Frames sent", "ylabel": GmiMetric.label}
    figure, axes = figures.create_axes(figures.SQUARE_SIZE, **labels)
    styles: dict[str, dict[str, Any]] = {
        MEASURED_GMI_TAG: {"label": "real frames", "c": LEARNED_COLOUR, "marker": "o", "zorder": 3},
        SIMULATED_GMI_TAG: {"label": "link model", "c": "0.55", "marker": ".", "linewidth": 1},
    }
    for tag, style in styles.items():
        entries = [entry for entry in history if tag in entry["scalars"]]
        values = [entry["scalars"][tag] for entry in entries]
        axes.plot([entry["blocks_sent"] for entry in entries], values, markersize=4, **style)
    for entry in history:
        if (gmi := entry["scalars"].get(MEASURED_GMI_TAG)) is not None:
            margin = entry["scalars"].get("check/gmi_margin", 0)
            axes.errorbar(entry["blocks_sent"], gmi, margin, c=LEARNED_COLOUR, alpha=0.4, lw=1)
    if baseline_gmi is not None:
        colour = figures.BASELINE_COLOURS[0]
        axes.axhline(baseline_gmi, color=colour, linestyle="--", label="best baseline")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.legend(fontsize=9, loc="best")
    return figure
