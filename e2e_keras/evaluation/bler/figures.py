"""The report's plots of the block error rate."""

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from e2e_keras.evaluation.report import figures
from e2e_keras.evaluation.report.figures import Plot
from e2e_keras.evaluation.results import Evaluation
from e2e_keras.runs.directory import HistoryEntry


def plot_bler_results(evaluation: Evaluation, history: list[HistoryEntry]) -> list[Plot]:
    plots = []
    if len(evaluation.points) > 1:
        caption = f"Bands are 95% intervals. {figures.UPPER_BOUND_CAPTION}"
        plots.append(Plot("Block error rate", caption, plot_bler_curves(evaluation), is_wide=True))
    if entries := [entry for entry in history if entry["bler"]]:
        caption = "Estimated during training, so it can differ from the measurement above."
        plots.append(Plot("Learning", caption, plot_learning_curve(entries)))
    return plots


def plot_bler_curves(evaluation: Evaluation) -> Figure:
    figure, axes = figures.plot_error_rates(evaluation, "BLER", lambda point: point.score)
    figures.plot_bound(axes, evaluation)
    figures.add_curve_legend(axes)
    return figure


def plot_learning_curve(entries: list[HistoryEntry]) -> Figure:
    labels = {"xlabel": "Updates", "ylabel": "BLER (the trainer's estimate)"}
    figure, axes = figures.create_axes(figures.SMALL_SIZE, **labels)
    steps, blers = [entry["step"] for entry in entries], [entry["bler"] for entry in entries]
    axes.plot(steps, blers, ".-", color=figures.LEARNED_COLOUR, markersize=4)
    axes.set_yscale("log" if max(blers) > 10 * min(blers) else "linear")
    count_axes = axes.twinx()
    count_axes.step(steps, [entry["blocks_sent"] for entry in entries], color="0.55", linewidth=1)
    count_axes.set_ylabel("Blocks sent", color="0.4")
    count_axes.set_ylim(bottom=0)
    count_axes.spines["top"].set_visible(False)
    for axis in (axes.xaxis, count_axes.yaxis):
        axis.set_major_formatter(EngFormatter(sep=""))
    return figure
